"""Posteriors of a Fourier prior by NUTS, without the package, and with the latents on a grid."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy import stats

_FREQUENCIES = np.arange(1, 13)
_BINS = 128  # of the data, each far narrower than the noise


def _series(scores):
    """The masses at even normal scores, with the smoothness free."""
    log_smoothness = numpyro.sample("log_smoothness", dist.Uniform(*np.log([4 / 243, 4 * 243])))
    noise = numpyro.sample("noise", dist.Normal(np.zeros((2, len(_FREQUENCIES)))))
    real, imaginary = noise * jnp.exp(-log_smoothness / 2) / _FREQUENCIES
    angles = np.pi * jnp.outer(2 * jax.scipy.special.ndtr(scores) - 1, _FREQUENCIES)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    series = (1 + cos @ real + sin @ imaginary) ** 2 + (cos @ imaginary - sin @ real) ** 2
    masses = series * jnp.exp(-(scores**2) / 2)
    return numpyro.deterministic("masses", masses / masses.sum())


def _on_a_normal(grid, kernel, counts, mean, sd):
    loc = mean + sd * numpyro.sample("shift", dist.Normal())
    scale = sd * jnp.exp(numpyro.sample("stretch", dist.Normal(0.0, 0.5)))
    numpyro.factor("data", counts @ jnp.log(kernel @ _series((grid - loc) / scale)))


def _learned(base_smoothness):
    """The masses of ``learned_prior`` at some values, its mean and sd, and the values' spacing."""
    scores = np.linspace(-4.5, 4.5, 121)
    skew, tail = numpyro.sample("base", dist.Normal(np.zeros(2))) / jnp.sqrt(base_smoothness)
    z = 4 * np.tanh(scores / 4)
    bend = 1.2 * jnp.tanh((tail - skew**2) / 2.4)
    widths, masses = 0.05 + jnp.exp(skew * z + bend * z**2 / 2), _series(scores)
    values = widths.cumsum() - widths / 2
    values -= masses @ values
    own = jnp.sqrt(masses @ values**2)
    mean, sd = (
        numpyro.sample("mean", dist.Normal(0, 10)),
        numpyro.sample("sd", dist.LogNormal(0, 2)),
    )
    numpyro.deterministic("widths", widths / own)
    return masses, mean + sd * numpyro.deterministic("values", values / own)


def _learned_means(base_smoothness, centres, counts):
    masses, u = _learned(base_smoothness)
    variance = 1 + (centres[1] - centres[0]) ** 2 / 12  # Sheppard's correction
    kernel = jnp.exp(-((centres[:, None] - u) ** 2) / (2 * variance))
    numpyro.factor("data", counts @ jnp.log(kernel @ masses + 1e-300))


def _learned_logistic(base_smoothness, patterns, counts):
    masses, u = _learned(base_smoothness)
    logits = u + numpyro.sample("slope", dist.Normal(0, 10)) * np.array([[-1], [1]])
    kernel = jnp.exp(patterns @ jax.nn.log_sigmoid(jnp.concatenate([logits, -logits])))
    numpyro.factor("data", counts @ jnp.log(kernel @ masses + 1e-300))


@functools.cache
def _sampler(model, count):
    """One program for any data of one shape."""

    def run(key, *args):
        sampler = MCMC(
            NUTS(model, max_tree_depth=7), num_warmup=400, num_samples=count, progress_bar=False
        )
        sampler.run(key, *args)
        return sampler.get_samples()

    return jax.jit(run)


def _draws(model, key, count, *args):
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, _sampler(model, count)(key, *args))


def densities(x, key, count=1500):
    """For ``learned_prior.normal_means``: an even grid, and draws of the prior's density on it."""
    (counts, edges), grid = np.histogram(x, _BINS), np.linspace(x.min() - 2, x.max() + 2, 256)
    kernel = stats.norm.pdf((edges[1:] + edges[:-1])[:, None] / 2, grid)
    draws = _draws(_on_a_normal, key, count, grid, kernel, counts, x.mean(), x.std())
    return grid, draws["masses"] / (grid[1] - grid[0])


def _on_grid(grid, draws, mean, sd):
    rows = zip(mean + sd * draws["values"], draws["masses"] / draws["widths"] / sd, strict=True)
    return np.array([np.interp(grid, values, density, 0, 0) for values, density in rows])


def learned_means(x, base_smoothness, grid, key, count=800):
    """Draws of the prior's density on a grid, for the model of this name in ``learned_prior``."""
    counts, edges = np.histogram(x, _BINS // 2)
    draws = _draws(
        _learned_means, key, count, base_smoothness, (edges[1:] + edges[:-1]) / 2, counts
    )
    return _on_grid(grid, draws, draws["mean"][:, None], draws["sd"][:, None])


def learned_logistic(x, y, base_smoothness, grid, key, count=800):
    """Likewise, where half of each group's x are -1 and half are 1."""
    half = len(x) // 2
    ones = np.indices((half + 1, half + 1)).reshape(2, -1).T
    seen = np.stack([(y * (x == side)).sum(0) for side in (-1, 1)], -1)
    counts, patterns = (seen[:, None] == ones).all(-1).sum(0), np.hstack([ones, half - ones])
    draws = _draws(_learned_logistic, key, count, base_smoothness, patterns, counts)
    return _on_grid(grid, draws, 0.0, 1.0)
