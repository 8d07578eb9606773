"""Right-censored observations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_fourier.density import bases, batching, inputs, supports
from numpyro_fourier.density.continuous import Continuous


class Censored(batching.Stackable):
    """The likelihood that :func:`censored` returns."""

    pytree_data_fields = ("base_dist", "censored")
    describes_rows = True  # and not the distribution, which `ALMONDFit.distribution` looks for

    def __init__(self, base_dist: dist.Distribution, censored: Any) -> None:
        shapes = {"censored": np.shape(censored), "the batch": base_dist.batch_shape}
        shape = inputs.broadcast(**shapes)
        while isinstance(base_dist, dist.ExpandedDistribution):
            base_dist = base_dist.base_dist
        self.base_dist = batching.pad(base_dist, len(shape))
        self.censored = batching.pad_array(censored, len(shape))
        super().__init__(shape)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return supports.support_of(self.base_dist)

    @property
    def has_rsample(self) -> bool:
        return self.base_dist.has_rsample

    def _shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.batch_shape, jnp.shape(self.censored))

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        value = inputs.as_real(value, "value")
        inputs.broadcast(**{"value": np.shape(value), "`censored`": self.batch_shape})
        if self._validate_args:
            inputs.check_not_nan(value, "value")
        return _log_prob(self, value)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.base_dist.expand(self.batch_shape).sample(key, sample_shape)


@jax.jit
def _log_prob(likelihood: Censored, value: Array) -> Array:
    base = likelihood.base_dist
    shape = jnp.broadcast_shapes(value.shape, likelihood._shape())
    value = jnp.broadcast_to(value, shape).astype(jnp.result_type(value, *jax.tree.leaves(base)))
    if isinstance(base, Continuous):
        return jnp.where(likelihood.censored, base.log_sf(value), base.log_prob(value))
    position = bases.locate(base, value)
    log_prob = jnp.where(likelihood.censored, bases.log_side(position, True), position.log_density)
    return jnp.where(jnp.isnan(value), jnp.nan, log_prob)


def censored(distribution: dist.Distribution, censored: ArrayLike) -> dist.Distribution:
    """Return the likelihood of observations of which some are only lower bounds.

    Where ``censored`` is true, ``log_prob`` is the log probability of exceeding the value, and
    elsewhere the log density. Draws are uncensored: they are the events themselves. For left- or
    interval-censored data, pass ``log_cdf`` or ``log_mass`` to ``numpyro.factor``.

    Args:
        distribution: A :class:`FourierBasis`, a truncation of one, or any other scalar continuous
            distribution with a cdf.
        censored: True, or 1, where the event had not yet happened. This is the opposite of the
            ``status`` or ``event`` column of most survival data.
    """
    inputs.check_base(distribution, "distribution")
    flags = inputs.as_array(censored, "censored")
    if inputs.is_concrete(flags):
        flags = np.asarray(flags)
        fix = "Give True where the value is only a lower bound, such as `status == 0`."
        inputs.refuse((flags != 0) & (flags != 1), "`censored` is neither true nor false", fix)
    return Censored(distribution, flags != 0)
