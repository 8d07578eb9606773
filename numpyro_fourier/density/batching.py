"""Batch shapes: padding for ``scan``, and expansion that keeps the probability methods."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions.batch_util import promote_batch_shape


def pad_array(array: Any, rank: int) -> Any:
    """Prepend axes of length 1, up to ``rank`` axes."""
    shape = (1,) * (rank - np.ndim(array)) + np.shape(array)
    if shape == np.shape(array):
        return array
    return jnp.reshape(array, shape) if isinstance(array, jax.Array) else np.reshape(array, shape)


def pad(distribution: Any, rank: int) -> Any:
    """Give every array in a distribution at least ``rank`` batch axes.

    ``scan`` and ``vmap`` stack a new axis in front of each array, and those axes line up only
    if the arrays had one rank before.
    """
    if rank == 0:
        return distribution
    extra = rank - len(distribution.batch_shape)
    padded = jax.tree.map(lambda x: pad_array(x, max(np.ndim(x) + extra, rank)), distribution)
    padded._batch_shape = (1,) * extra + distribution.batch_shape
    return padded


class Stackable(dist.Distribution):
    """A distribution that can read its batch shape off its padded arrays."""

    def _shape(self) -> tuple[int, ...]:
        """The batch shape, with any axes that ``vmap`` or ``scan`` has stacked onto the arrays."""
        raise NotImplementedError


@promote_batch_shape.register
def _after_scan(stacked: Stackable) -> Stackable:
    promoted = copy.copy(stacked)
    promoted._batch_shape = stacked._shape()
    return promoted


class Expanded(dist.ExpandedDistribution):
    """What ``expand`` and plates return: NumPyro's expansion, with the methods it would drop."""

    base_dist: Any

    def _spread(self, result: Array) -> Array:
        return jnp.broadcast_to(result, jnp.broadcast_shapes(result.shape, self.batch_shape))

    def _expand_like(self, derived: dist.Distribution) -> Any:
        return derived.expand(jnp.broadcast_shapes(derived.batch_shape, self.batch_shape))

    def expand(self, batch_shape: Sequence[int]) -> dist.Distribution:
        shape = tuple(batch_shape)
        return self if shape == self.batch_shape else Expanded(self, shape)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        return self._spread(self.base_dist.log_prob(value))

    def cdf(self, value: ArrayLike) -> Array:
        return self._spread(self.base_dist.cdf(value))

    def icdf(self, q: ArrayLike) -> Array:
        return self._spread(self.base_dist.icdf(q))

    def log_cdf(self, value: ArrayLike) -> Array:
        return self._spread(self.base_dist.log_cdf(value))

    def log_sf(self, value: ArrayLike) -> Array:
        return self._spread(self.base_dist.log_sf(value))

    def log_mass(self, low: ArrayLike, high: ArrayLike) -> Array:
        return self._spread(self.base_dist.log_mass(low, high))

    def truncated(self, low: ArrayLike | None = None, high: ArrayLike | None = None) -> Any:
        return self._expand_like(self.base_dist.truncated(low, high))

    def binned(self, edges: ArrayLike) -> Any:
        return self._expand_like(self.base_dist.binned(edges))

    @property
    def coefs(self) -> Array:
        coefs = self.base_dist.coefs
        return jnp.broadcast_to(coefs, self.batch_shape + coefs.shape[-2:])

    @property
    def autocorrelation(self) -> Array:
        r = self.base_dist.autocorrelation
        return jnp.broadcast_to(r, self.batch_shape + r.shape[-1:])

    @property
    def roughness(self) -> Array:
        return self._spread(self.base_dist.roughness)
