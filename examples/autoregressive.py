"""A density in two dimensions as p(x) p(y | x), each a Fourier density, with sampling.

Run ``python examples/autoregressive.py``; it saves ``autoregressive.png``.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, Predictive, Trace_ELBO

import numpyro_fourier as nf

NUM_FREQS, HIDDEN = 12, 24
RADIUS, WIDTH = 2.0, 0.2


def simulate(seed, size):
    """Return points on a blurred ring, and their true log density."""
    rng = np.random.default_rng(seed)
    radius, angle = rng.normal(RADIUS, WIDTH, size), rng.uniform(0, 2 * np.pi, size)
    log_density = dist.Normal(RADIUS, WIDTH).log_prob(radius) - np.log(2 * np.pi * radius)
    return radius * np.cos(angle), radius * np.sin(angle), log_density


def model(size, x=None, y=None):
    base = dist.Normal(0.0, 1.8)
    start = np.random.default_rng(0).normal(size=(2, HIDDEN))
    slope, shift = numpyro.param("hidden", start * [[1.0], [1.5]])
    weights = numpyro.param("output", jnp.zeros((HIDDEN, NUM_FREQS + 1, 2)))
    with numpyro.plate("points", size):
        x = numpyro.sample("x", nf.fourier_param("first", NUM_FREQS, base), obs=x)
        hidden = jnp.tanh(x[:, None] * slope + shift) / HIDDEN**0.5
        coefs = jnp.tensordot(hidden, weights, 1).at[:, 0, 0].add(1.0)
        numpyro.sample("y", nf.FourierBasis(coefs, base), obs=y)


def fit(x, y, num_steps=1500):
    """With no latents, SVI with an empty guide is maximum likelihood."""
    optimiser = optax.adam(optax.cosine_decay_schedule(0.02, num_steps))
    svi = SVI(model, lambda *_: None, optimiser, Trace_ELBO())
    return svi.run(jax.random.key(0), num_steps, len(x), x, y, progress_bar=False).params


def log_density(params, x, y):
    first, second = (nf.fitted_distribution(model, params, site, len(x), x, y) for site in "xy")
    return first.log_prob(x) + second.log_prob(y)


def draw(params, key, size):
    """Running the model forward draws x, and then y given x."""
    draws = Predictive(model, params=params, num_samples=1)(key, size)
    return draws["x"][0], draws["y"][0]


def main():
    import matplotlib.pyplot as plt

    x, y, _ = simulate(1, 4000)
    params = fit(x, y)
    new_x, new_y, truth = simulate(2, 4000)
    print(f"held-out log density, truth: {truth.mean():.3f}")
    print(f"held-out log density, fitted: {log_density(params, new_x, new_y).mean():.3f}")
    _, axes = plt.subplots(1, 2, figsize=(7.5, 3.8), sharex=True, sharey=True, layout="constrained")
    panels = {"data": (x, y), "draws from the fit": draw(params, jax.random.key(3), len(x))}
    for ax, (title, points) in zip(axes, panels.items(), strict=True):
        ax.scatter(*points, s=3, alpha=0.5)
        ax.set(title=title, xlabel="x", ylabel="y", aspect="equal")
    plt.savefig("autoregressive.png", dpi=120)


if __name__ == "__main__":
    main()
