"""The bin in which a continuous value falls."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_fourier.density import batching, inputs


def _take(table: Array, index: Array) -> Array:
    """Index the last axis, broadcasting the others without copying the table."""
    rank = max(table.ndim, index.ndim + 1)
    table, index = batching.pad_array(table, rank), batching.pad_array(index[..., None], rank)
    return jnp.take_along_axis(table, index, -1, mode="clip")[..., 0]


def _checked_edges(edges: Any, period: Any) -> Any:
    edges = inputs.as_real(edges, "edges")
    if np.ndim(edges) == 0 or edges.shape[-1] < 2:
        raise ValueError(
            f"`edges` has shape {np.shape(edges)}. Give the K + 1 edges of K bins along the last "
            "axis, such as numpy.linspace(low, high, K + 1)."
        )
    if inputs.is_concrete(edges):
        known = np.asarray(edges, jnp.result_type(edges))
        problem = f"`edges` is not strictly increasing in {known.dtype}"
        inputs.refuse(~(known[..., 1:] > known[..., :-1]), problem, "Sort it and drop repeats.")
        if period is not None and inputs.is_concrete(period):
            too_long = known[..., -1] - known[..., 0] > np.asarray(period) * (1 + 1e-6)
            inputs.refuse(too_long, "`edges` spans more than the circle", "Check its units.")
    return edges


class Binned(batching.Stackable):
    """The distribution over bins 0 to K - 1 made by :meth:`FourierBasis.binned`.

    Attributes:
        base_dist: The continuous distribution.
        edges: The K + 1 edges. The outer two are nominal, as the outer bins take the tails.
    """

    pytree_data_fields = ("base_dist", "edges")
    has_enumerate_support = True

    def __init__(
        self, base_dist: Any, edges: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        checked = _checked_edges(edges, base_dist.period)
        shapes = {"`edges`' batch": checked.shape[:-1], "the batch": base_dist.batch_shape}
        shape = inputs.broadcast(**shapes)
        covering = base_dist._covering(checked[..., 0], checked[..., -1])
        self.base_dist = batching.pad(covering, len(shape))
        self.edges = batching.pad_array(jnp.asarray(checked), len(shape) + 1)
        super().__init__(shape, validate_args=validate_args)

    @property
    def num_bins(self) -> int:
        """K, the number of bins."""
        return self.edges.shape[-1] - 1

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        """The integers 0 to K - 1."""
        return constraints.integer_interval(0, self.num_bins - 1)

    @property
    def has_rsample(self) -> bool:
        """False, as bins are discrete."""
        return False

    def _shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.batch_shape, self.edges.shape[:-1])

    def _open_edges(self) -> Array:
        return self.edges.at[..., 0].set(-jnp.inf).at[..., -1].set(jnp.inf)

    def _log_masses(self, bins: Array) -> Array:
        edges = self._open_edges()
        ends = self.base_dist._align(_take(edges, bins), _take(edges, bins + 1))
        return self.base_dist._log_between(*ends)

    @property
    def logits(self) -> Array:
        """The log masses, of shape ``batch_shape + (K,)``."""
        return _logits(self)

    @property
    def probs(self) -> Array:
        """The masses, of shape ``batch_shape + (K,)``."""
        return jnp.exp(self.logits)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """Return the log masses of the bins with these indices."""
        index = inputs.as_array(value, "value")
        inputs.broadcast(**{"value": np.shape(index), "the batch": self.batch_shape})
        if self._validate_args and inputs.is_concrete(index):
            inputs.check_not_nan(index, "value")
            fix = "Give bin indices, from numpy.digitize(data, edges[1:-1])."
            inputs.refuse(np.asarray(index) % 1 != 0, "`value` is not a whole number", fix)
            self._validate_sample(np.asarray(index))
        return _log_prob(self, index)

    def cdf(self, value: ArrayLike) -> Array:
        """Return the probability of this bin or an earlier one."""
        after = jnp.clip(jnp.floor(inputs.as_real(value, "value")) + 1, 0, self.num_bins)
        return self.base_dist.cdf(_take(self._open_edges(), after.astype(int)))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw bin indices."""
        shape = tuple(sample_shape) + self._shape()
        return _find_bins(self.edges, self.base_dist.expand(shape).sample(key))

    def enumerate_support(self, expand: bool = True) -> Array:
        """Return every bin index, along a new first axis."""
        bins = jnp.arange(self.num_bins).reshape((-1,) + (1,) * len(self._shape()))
        return jnp.broadcast_to(bins, (self.num_bins, *self._shape())) if expand else bins

    @property
    def mean(self) -> Array:
        """The mean bin index."""
        return jnp.sum(self.probs * jnp.arange(self.num_bins), -1)

    @property
    def variance(self) -> Array:
        """The variance of the bin index."""
        return jnp.sum(self.probs * (jnp.arange(self.num_bins) - self.mean[..., None]) ** 2, -1)

    def entropy(self) -> Array:
        """Return the entropy in nats: over log 2, the bits that an ideal coder needs a symbol."""
        logits = self.logits
        return -jnp.sum(jnp.exp(logits) * jnp.where(logits > -jnp.inf, logits, 0), -1)


@jax.jit
def _logits(binned: Binned) -> Array:
    return jnp.moveaxis(binned._log_masses(binned.enumerate_support()), 0, -1)


@jax.jit
def _log_prob(binned: Binned, value: Array) -> Array:
    value = value * 1  # Booleans index the first two bins.
    valid = (value >= 0) & (value < binned.num_bins) & (value % 1 == 0)
    bins = jnp.where(valid, value, 0).astype(int)
    size = math.prod(jnp.broadcast_shapes(bins.shape, binned._shape()))
    shared = binned.num_bins * math.prod(binned._shape()) <= size
    log_masses = _take(_logits(binned), bins) if shared else binned._log_masses(bins)
    return jnp.where(valid, log_masses, jnp.where(jnp.isnan(value), jnp.nan, -jnp.inf))


@jax.jit
def _find_bins(edges: Array, values: Array) -> Array:
    last = edges.shape[-1] - 2
    bins = jnp.zeros(values.shape, int)
    for level in reversed(range(last.bit_length())):
        ahead = bins + 2**level
        bins = jnp.where((ahead <= last) & (_take(edges, ahead) <= values), ahead, bins)
    return bins
