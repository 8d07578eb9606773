"""The posterior of a Fourier prior for normal means, by NUTS, without the package.

The model is ``learned_prior.normal_means``. Its latents are summed over a grid.
"""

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


def _model(grid, kernel, counts, mean, sd):
    log_smoothness = numpyro.sample("log_smoothness", dist.Uniform(*np.log([4 / 243, 4 * 243])))
    noise = numpyro.sample("noise", dist.Normal(np.zeros((2, len(_FREQUENCIES)))))
    real, imaginary = noise * jnp.exp(-log_smoothness / 2) / _FREQUENCIES
    loc = mean + sd * numpyro.sample("shift", dist.Normal())
    scale = sd * jnp.exp(numpyro.sample("stretch", dist.Normal(0.0, 0.5)))
    scores = (grid - loc) / scale
    angles = np.pi * jnp.outer(2 * jax.scipy.special.ndtr(scores) - 1, _FREQUENCIES)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    series = (1 + cos @ real + sin @ imaginary) ** 2 + (cos @ imaginary - sin @ real) ** 2
    masses = series * jnp.exp(-(scores**2) / 2)
    masses = numpyro.deterministic("masses", masses / masses.sum())
    numpyro.factor("data", counts @ jnp.log(kernel @ masses))


@functools.cache
def _sampler(count):
    kernel = NUTS(_model, max_tree_depth=7)
    return MCMC(kernel, num_warmup=500, num_samples=count, progress_bar=False, jit_model_args=True)


def densities(x, key, count=1500):
    """An even grid, and draws of the prior's density on it."""
    (counts, edges), grid = np.histogram(x, _BINS), np.linspace(x.min() - 2, x.max() + 2, 256)
    kernel = stats.norm.pdf((edges[1:] + edges[:-1])[:, None] / 2, grid)
    with jax.enable_x64(True):
        (sampler := _sampler(count)).run(key, grid, kernel, counts, x.mean(), x.std())
        return grid, np.asarray(sampler.get_samples()["masses"]) / (grid[1] - grid[0])
