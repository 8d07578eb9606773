"""A support whose ends may be infinite, for when it cannot be known in advance which are.

NumPyro has one constraint for each case, and so must guess where a bound or a sign is traced.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit
from numpyro.distributions import constraints, transforms


class Span(constraints.interval):
    """An interval, a half-line or the real line, element by element."""

    def __call__(self, x: Any) -> Any:
        return (self.lower_bound <= jnp.asarray(x)) & (jnp.asarray(x) <= self.upper_bound)

    def __repr__(self) -> str:
        return f"Span(lower_bound={self.lower_bound}, upper_bound={self.upper_bound})"

    def feasible_like(self, prototype: Any) -> Any:
        return _OntoSpan(self)(jnp.zeros(jnp.shape(prototype)))


@transforms.biject_to.register(Span)
class _OntoSpan(transforms.Transform):
    """For each element, the map that ``biject_to`` gives for its kind of support."""

    domain = constraints.real

    def __init__(self, span: Span) -> None:
        self.span = span

    @property
    def codomain(self) -> Span:  # type: ignore[override]
        return self.span

    def _parts(self) -> tuple[Array, Array, Array, Array]:
        """Return where both ends are finite and where one is, then an origin and a signed unit."""
        low, high = self.span.lower_bound, self.span.upper_bound
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        low, high = jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)
        unit = jnp.where(has_high, jnp.where(has_low, high - low, -1), 1)
        return has_low & has_high, has_low ^ has_high, jnp.where(has_low, low, high), unit

    def __call__(self, x: Any) -> Array:
        both, one, origin, unit = self._parts()
        unbounded = jnp.where(one, jnp.exp(jnp.where(one, x, 0)), x)
        return origin + unit * jnp.where(both, transforms.SigmoidTransform()(x), unbounded)

    def _inverse(self, y: Any) -> Array:
        both, one, origin, unit = self._parts()
        z = (y - origin) / unit
        unbounded = jnp.where(one, jnp.log(jnp.where(one, z, 1)), z)
        return jnp.where(both, logit(jnp.where(both, z, 0.5)), unbounded)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        both, one, _, unit = self._parts()
        bounded = jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x)
        return jnp.log(jnp.abs(unit)) + jnp.where(both, bounded, jnp.where(one, x, 0))

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(shape, *map(jnp.shape, jax.tree.leaves(self.span)))

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.forward_shape(shape)

    def tree_flatten(self) -> Any:
        return (self.span,), (("span",), {})

    def eq(self, other: object, static: bool = False) -> Any:
        return isinstance(other, _OntoSpan) and self.span.eq(other.span, static=static)
