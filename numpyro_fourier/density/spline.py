"""A rising cubic spline, which warps a normal into a skewed, long-tailed or flat-topped base."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import constraints, transforms

# A normal has 2e-9 of its mass beyond the outer knots, where the spline goes on as a line.
_END, _SPACING = 6.0, 0.25
_KNOTS = np.arange(-_END, _END + _SPACING / 2, _SPACING)
CENTRES = (_KNOTS[1:] + _KNOTS[:-1]) / 2
_NEWTON_STEPS = 4  # from the chord to rounding error, if neighbouring slopes are within a factor 3


def _polynomials() -> np.ndarray:
    """From the slopes to each piece's cubic, in the fraction of the way along it."""
    count = len(CENTRES)
    own = np.eye(count)
    before, after = own[np.r_[0, : count - 1]], own[np.r_[1:count, count - 1]]
    powers = np.stack([(before + own) / 2, (own - before) / 2, (before - 2 * own + after) / 6], 1)
    starts = powers.sum(1).cumsum(0) - powers.sum(1)
    # Zero is in the middle, where a long tail must not cost digits.
    return _SPACING * np.concatenate([(starts - starts[count // 2])[:, None], powers], 1)


_POLYNOMIALS = _polynomials()


def _gain(piece: Array, t: Array) -> Array:
    return t * (piece[..., 1] + t * (piece[..., 2] + t * piece[..., 3]))


def _rise(piece: Array, t: Array) -> Array:
    return piece[..., 1] + t * (2 * piece[..., 2] + 3 * t * piece[..., 3])


@jax.custom_jvp
def _root(piece: Array, gain: Array) -> Array:
    def step(_: int, t: Array) -> Array:
        return t - (_gain(piece, t) - gain) / _rise(piece, t)

    return lax.fori_loop(0, _NEWTON_STEPS, step, gain / piece[..., 1:].sum(-1))


@_root.defjvp
def _root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    t = _root(*primals)
    return t, (tangents[1] - _gain(tangents[0], t)) / _rise(primals[0], t)


class SplineTransform(transforms.Transform):
    """The integral of a quadratic B-spline, so that it has two continuous derivatives."""

    domain = codomain = constraints.real
    sign = 1

    def __init__(self, pieces: Any) -> None:
        self.pieces = pieces

    @classmethod
    def with_slopes(cls, slopes: Array) -> "SplineTransform":
        """From the B-spline's positive coefficients, which are about its values at ``CENTRES``."""
        return cls(jnp.dot(_POLYNOMIALS.astype(slopes.dtype), slopes, precision="highest"))

    def _piece(self, index: Array) -> Array:
        """The pieces may have batch axes, as after ``scan``."""
        *batch, count, size = np.shape(self.pieces)
        first = count * np.arange(np.prod(batch, dtype=int)).reshape(batch)
        return jnp.reshape(self.pieces, (-1, size))[first + index]

    def _locate(self, x: Any) -> tuple[Array, Array, Array]:
        """The piece, the fraction of the way along it, and any excess beyond the outer knots."""
        index = jnp.clip(jnp.floor((x + _END) / _SPACING), 0, len(CENTRES) - 1)
        t = (x - (index * _SPACING - _END)) / _SPACING
        return self._piece(index.astype(int)), *_within(t, 1.0)

    def __call__(self, x: Any) -> Array:
        piece, t, excess = self._locate(x)
        return piece[..., 0] + _gain(piece, t) + _rise(piece, t) * excess

    def _inverse(self, y: Any) -> Array:
        index = jnp.sum(self.pieces[..., 1:, 0] <= jnp.expand_dims(y, -1), -1)
        piece = self._piece(index)
        within, excess = _within(y - piece[..., 0], piece[..., 1:].sum(-1))
        t = _root(piece, within)
        return (index * _SPACING - _END) + _SPACING * (t + excess / _rise(piece, t))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.log(_rise(*self._locate(x)[:2]) / _SPACING)

    def tree_flatten(self) -> Any:
        return (self.pieces,), (("pieces",), {})

    def eq(self, other: object, static: bool = False) -> Any:
        if not isinstance(other, SplineTransform):
            return False
        return self.pieces is other.pieces if static else jnp.array_equal(self.pieces, other.pieces)


def _within(x: Array, top: Any) -> tuple[Array, Array]:
    """The part of x from 0 to ``top``, and the rest. Clipping would halve the slope at a knot."""
    inside = jnp.where(x < 0, 0, jnp.where(x > top, top, x))
    return inside, x - inside
