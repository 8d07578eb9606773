"""Fourier densities with unknown coefficients, for use inside a model."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers

from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.density.sites import global_param, global_sample


def fourier_param(
    name: str, num_freqs: int, base_dist: Any = None, *, smoothness: Any = None
) -> FourierBasis:
    """Return a FourierBasis whose coefficients are penalised params."""
    smoothness = 4.0 if smoothness is None else smoothness
    free = global_param(f"{name}_coefs", jnp.zeros((num_freqs, 2)), nuisance=True)
    penalty = smoothness / 2 * jnp.sum((jnp.arange(1, num_freqs + 1)[:, None] * free) ** 2)
    global_sample(
        f"{name}_penalty", dist.Unit(-penalty), jnp.empty((0,)), is_auxiliary=True, is_penalty=True
    )
    return FourierBasis(jnp.concatenate([jnp.array([[1.0, 0.0]]), free]), base_dist)


def fitted_distribution(model: Any, params: Any, site: str, /, *args: Any, **kwargs: Any) -> Any:
    """Return the distribution at a site, unexpanded."""
    model = handlers.substitute(handlers.seed(model, 0), params)
    fn = handlers.trace(model).get_trace(*args, **kwargs)[site]["fn"]
    while isinstance(fn, dist.ExpandedDistribution | dist.MaskedDistribution):
        fn = fn.base_dist
    return fn
