"""Mixtures of normal or logistic distributions as bases, taken one component at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_fourier.density import families
from numpyro_fourier.density.families import Position

# Distances from a component's centre, in scales, that cut it into pieces on which it is smooth.
# Beyond the last, it holds less than float64's rounding error.
_KNOTS = {dist.Normal: (1.0, 3.0, 5.5, 8.5), dist.Logistic: (1.5, 4.0, 10.0, 22.0, 38.0)}


def is_mixture(family: Any) -> bool:
    """Return whether this module serves a family. Other mixtures are known by their cdf alone."""
    same = isinstance(family, dist.MixtureSameFamily)
    return same and type(family.component_distribution) in _KNOTS


def each(family: Any, function: Callable[[Any], Any]) -> tuple[Array, Any]:
    """Return the log weights and ``function`` of each component, stacked on a last axis."""
    log_weights = jax.nn.log_softmax(family.mixing_distribution.logits)
    components = jax.tree.map(
        lambda leaf: leaf + jnp.zeros(family.mixture_size, jnp.result_type(float, leaf)),
        family.component_distribution,
    )
    return log_weights, jax.vmap(function, -1, -1)(components)


def total(log_weights: Array, log_terms: Array) -> Array:
    """Return the log of a weighted sum, with finite gradients even if every term is zero."""
    terms = log_weights.astype(log_terms.dtype) + log_terms
    empty = jnp.all(terms == -jnp.inf, axis=-1)
    return jnp.where(empty, -jnp.inf, logsumexp(jnp.where(empty[..., None], 0, terms), axis=-1))


def position(family: Any, x: Array) -> Position:
    """Locate ``x``, from sums of the components' tails, in which nothing cancels."""
    log_weights, found = each(family, lambda component: families.position(component, x))
    far = jnp.log1p(-found.tail)
    log_cdf = total(log_weights, jnp.where(found.upper, far, found.log_tail))
    log_sf = total(log_weights, jnp.where(found.upper, found.log_tail, far))
    upper = log_sf < log_cdf
    log_tail = jnp.where(upper, log_sf, log_cdf)
    tail = jnp.exp(log_tail)
    return Position(upper, tail, log_tail, 0.5 - tail, total(log_weights, found.log_density))


def knots(family: Any, like: Array, divisions: int = 1) -> Array:
    """Return values, along a new first axis, between which every component is smooth."""
    components = family.component_distribution
    half = np.array(_KNOTS[type(components)])
    z = np.concatenate([-half[::-1], half])
    z = np.interp(np.arange(divisions * (len(z) - 1) + 1) / divisions, np.arange(len(z)), z)
    shape = (len(z), *like.shape, family.mixture_size)
    values = components.loc + components.scale * z.reshape((-1,) + (1,) * (like.ndim + 1))
    values = jnp.moveaxis(jnp.broadcast_to(values, shape), -1, 0).astype(like.dtype)
    return jax.lax.stop_gradient(values.reshape(-1, *like.shape))
