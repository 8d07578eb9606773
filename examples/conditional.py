"""A regression whose noise turns bimodal: a network gives each row its own Fourier density.

Run ``python examples/conditional.py``; it saves ``conditional.png``.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, Trace_ELBO

import numpyro_fourier as nf

NUM_FREQS, HIDDEN = 6, 16


def truth(x):
    """Around a line, noise that splits in two as x passes 0."""
    gap = 1.5 * jnp.maximum(x, 0)[..., None] * jnp.array([-1, 1])
    return dist.MixtureSameFamily(
        dist.Categorical(jnp.full(2, 0.5)), dist.Normal(x[..., None] + gap, 0.3)
    )


def simulate(key, size):
    x_key, y_key = jax.random.split(key)
    x = jax.random.uniform(x_key, (size,), minval=-1, maxval=1)
    return x, truth(x).sample(y_key)


def model(x, y=None, num_freqs=NUM_FREQS):
    start = np.random.default_rng(0).normal(size=(2, HIDDEN))
    slope, shift = numpyro.param("hidden", start * [[2.0], [1.0]])
    weights = numpyro.param("output", jnp.zeros((HIDDEN, 2 + 2 * num_freqs)))
    outputs = jnp.tanh(x[:, None] * slope + shift) @ weights / HIDDEN**0.5

    free = outputs[:, 2:].reshape(len(x), num_freqs, 2)
    numpyro.factor(
        "penalty", -2 * jnp.sum((jnp.arange(1, num_freqs + 1)[:, None] * free) ** 2) / len(x)
    )
    coefs = jnp.concatenate([jnp.broadcast_to(jnp.array([1.0, 0.0]), (len(x), 1, 2)), free], 1)
    noise = nf.FourierBasis(coefs, dist.Normal(outputs[:, 0], jnp.exp(outputs[:, 1])))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", noise, obs=y)


def fit(x, y, num_freqs=NUM_FREQS, num_steps=1500):
    """With no latents, SVI with an empty guide is maximum likelihood."""
    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, num_steps))
    svi = SVI(model, lambda *_: None, optimiser, Trace_ELBO())
    return svi.run(jax.random.key(0), num_steps, x, y, num_freqs, progress_bar=False).params


def main():
    import matplotlib.pyplot as plt

    x, y = simulate(jax.random.key(1), 3000)
    new_x, new_y = simulate(jax.random.key(2), 3000)
    print(f"held-out log density, truth: {truth(new_x).log_prob(new_y).mean():.3f}")
    _, axes = plt.subplots(1, 3, figsize=(10, 3.4), sharey=True, layout="constrained")
    panels = {"data": new_y}
    for name, num_freqs in (("normal noise", 0), ("Fourier noise", NUM_FREQS)):
        fitted = nf.fitted_distribution(model, fit(x, y, num_freqs), "y", new_x, None, num_freqs)
        print(f"held-out log density, {name}: {fitted.log_prob(new_y).mean():.3f}")
        panels[f"draws with {name}"] = fitted.sample(jax.random.key(3))
    for ax, (title, values) in zip(axes, panels.items(), strict=True):
        ax.scatter(new_x, values, s=3, alpha=0.5)
        ax.set(title=title, xlabel="x")
    axes[0].set(ylabel="y")
    plt.savefig("conditional.png", dpi=120)


if __name__ == "__main__":
    main()
