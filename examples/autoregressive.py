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
# Penalties that do not grow with the data: they hold a small sample back, and let a large one go.
ON_FIRST, ON_HIDDEN, ON_BASE, ON_COEFS = 1.0, 0.1, 10.0, 0.05
# Training blurs x and y by this many standard deviations, over the cube root of the sample size.
# Otherwise the network threads a narrow ridge through single points.
BLUR = np.array([0.5, 0.75])
RADIUS, WIDTH = 2.0, 0.2


def simulate(seed, size):
    """Return points on a blurred ring, and their true log density."""
    rng = np.random.default_rng(seed)
    radius, angle = rng.normal(RADIUS, WIDTH, size), rng.uniform(0, 2 * np.pi, size)
    log_density = dist.Normal(RADIUS, WIDTH).log_prob(radius) - np.log(2 * np.pi * radius)
    return radius * np.cos(angle), radius * np.sin(angle), log_density


def penalised(name, start, weight):
    """Declare a param with a ridge penalty."""
    value = numpyro.param(name, start)
    numpyro.factor(f"{name}_penalty", -jnp.sum(weight * value**2) / 2)
    return value


def model(size, x=None, y=None):
    # `fit` holds these at the data's mean and spread, so that no setting depends on the units.
    centre, spread = numpyro.param("frame", np.array([[0.0, 0.0], [1.0, 1.0]]))
    base = dist.Normal(centre[0], spread[0])
    first = nf.fourier_param("first", NUM_FREQS, base, smoothness=ON_FIRST)

    start = np.random.default_rng(0).normal(0, 1.5, (2, HIDDEN))
    slope, shift = penalised("hidden", start, ON_HIDDEN)
    to_base = penalised("to_base", jnp.zeros((HIDDEN, 2)), ON_BASE)
    intercept, trend, log_spread = numpyro.param("line", jnp.zeros(3))
    # As in fourier_param, frequency k costs k^2.
    roughness = ON_COEFS * np.arange(1, NUM_FREQS + 1)[:, None] ** 2
    to_coefs = penalised("to_coefs", jnp.zeros((HIDDEN, NUM_FREQS, 2)), roughness)

    with numpyro.plate("points", size):
        x = numpyro.sample("x", first, obs=x)
        score = (x - centre[0]) / spread[0]
        hidden = jnp.tanh(score[:, None] * slope + shift)
        bend, stretch = (hidden @ to_base).T
        loc, scale = intercept + trend * score + bend, jnp.exp(log_spread + stretch)
        base = dist.Normal(centre[1] + spread[1] * loc, spread[1] * scale)
        coefs = jnp.pad(jnp.tensordot(hidden, to_coefs, 1), ((0, 0), (1, 0), (0, 0)))
        numpyro.sample("y", nf.FourierBasis(coefs.at[:, 0, 0].set(1.0), base), obs=y)


def fit(x, y, num_steps=1500):
    """With no latents, SVI with an empty guide is penalised maximum likelihood."""
    points = np.array([x, y], float)
    frame = {"frame": np.array([points.mean(1), points.std(1)])}
    framed = numpyro.handlers.block(numpyro.handlers.substitute(model, frame), hide=["frame"])
    blur = BLUR * points.std(1) / len(x) ** (1 / 3)

    def blurred(points):
        noise = jax.random.normal(numpyro.prng_key(), points.shape)
        framed(len(x), *(points + blur[:, None] * noise))

    optimiser = optax.adam(optax.cosine_decay_schedule(0.02, num_steps))
    svi = SVI(blurred, lambda *_: None, optimiser, Trace_ELBO())
    return svi.run(jax.random.key(0), num_steps, points, progress_bar=False).params | frame


def log_density(params, x, y):
    x, y = np.array([x, y], float)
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
