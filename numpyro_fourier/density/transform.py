"""The increasing map from a base distribution to its Fourier reshaping."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms

from numpyro_fourier.density import bases, inputs, inversion, series, special
from numpyro_fourier.density.distribution import FourierBasis

# Beyond this tail probability the series is constant, and logs take over before it underflows.
_FAR = 1e-18


@jax.jit
def _forward(target: FourierBasis, x: Array) -> Array:
    (x,) = target._align(x)
    position = bases.locate(target.base_dist, x)
    coefs, upper = target.coefs, position.upper
    inside, far = position.log_tail > -jnp.inf, position.log_tail < math.log(_FAR)

    # In a far tail the distance is in proportion to the mass, so scale the answer at _FAR.
    distance = inversion.distance_from_end(coefs, jnp.where(far, _FAR, position.tail), upper)
    beyond = jnp.where(far & inside, position.log_tail - math.log(_FAR), 0)
    crossed = distance > 0.5
    log_tail = special.log_positive(jnp.where(crossed, 1 - distance, distance)) + beyond
    log_tail = jnp.where(log_tail > -jnp.inf, log_tail, math.log(series.floor(x.dtype)))
    return jnp.where(inside, bases.quantile(target.base_dist, upper ^ crossed, log_tail), x)


@jax.jit
def _backward(target: FourierBasis, y: Array) -> Array:
    (y,) = target._align(y)
    log_tails = target._log_tails(y)
    inside = (log_tails[0] > -jnp.inf) & (log_tails[1] > -jnp.inf)
    safe = (jnp.where(inside, log_tail, -math.log(2)) for log_tail in log_tails)
    return jnp.where(inside, bases.quantile_from_logs(target.base_dist, *safe), y)


@jax.jit
def _log_slope(target: FourierBasis, x: Array, y: Array) -> Array:
    x, y = target._align(x, y)
    before, after = bases.locate(target.base_dist, x).log_density, target._log_density(y)
    # Outside the support the map is the identity.
    inside = jnp.isfinite(before) & jnp.isfinite(after)
    return jnp.where(inside, before, 0) - jnp.where(inside, after, 0)


class FourierBasisTransform(transforms.Transform):
    """The increasing map that takes ``base_dist`` to ``FourierBasis(coefs, base_dist)``.

    It is the Fourier density's quantile function applied to the base's cdf. Use it as a layer of
    a flow, or with ``TransformReparam`` to sample a latent on the base's scale.

    Args:
        coefs: As for :class:`FourierBasis`.
        base_dist: As for :class:`FourierBasis`. Its support is the domain and the codomain.
    """

    def __init__(self, coefs: ArrayLike, base_dist: dist.Distribution) -> None:
        self.distribution = FourierBasis(coefs, base_dist)

    @property
    def domain(self) -> constraints.Constraint:  # type: ignore[override]
        return self.distribution.support

    @property
    def codomain(self) -> constraints.Constraint:  # type: ignore[override]
        return self.distribution.support

    @property
    def sign(self) -> int:
        return 1

    def __call__(self, x: Any) -> Array:
        return _forward(self.distribution, inputs.as_real(x, "x"))

    def _inverse(self, y: Any) -> Array:
        return _backward(self.distribution, inputs.as_real(y, "y"))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        """Return the log of the map's slope at ``x``, given its image ``y``."""
        return _log_slope(self.distribution, inputs.as_real(x, "x"), inputs.as_real(y, "y"))

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(shape, self.distribution.batch_shape)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.forward_shape(shape)

    def tree_flatten(self) -> Any:
        return (self.distribution,), (("distribution",), {})

    def eq(self, other: object, static: bool = False) -> Any:
        if not isinstance(other, FourierBasisTransform):
            return False
        kind: Any
        (mine, kind), (theirs, other_kind) = map(jax.tree.flatten, (self, other))
        pairs = list(zip(mine, theirs, strict=False))
        if kind != other_kind or any(np.shape(a) != np.shape(b) for a, b in pairs):
            return False
        if inputs.is_concrete(pairs):
            return all(np.array_equal(a, b) for a, b in pairs)
        if static:
            return all(a is b for a, b in pairs)
        return jnp.all(jnp.array([jnp.array_equal(a, b) for a, b in pairs]))
