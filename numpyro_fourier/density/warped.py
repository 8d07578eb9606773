"""A multivariate normal with a skew and a radial profile of its own, as a learned prior's base.

A standard normal vector is stretched along its radius, bent in one direction, and mapped linearly.
Neither warp favours an axis. Its margins may also be skewed. All have closed forms each way.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, random
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import constraints
from scipy import special
from scipy.stats import qmc

from numpyro_fourier.density import cube

# Mean squares of a vector's entries, about which each stretch acts: the body's and the tails'.
_KNEES = (1.0, 6.0)
# From the radial coefficients to those stretches. Their difference does less, so it counts more.
_MIXING = ((2.0, -3.0), (2.0, 3.0))
NUM_RADIAL = len(_KNEES)
_ROUNDED = 1.5  # the radius over which the bend sets in
# Above 1, so that no bend folds over. A strong one then makes a crescent, and not a longer tail.
_ACROSS = 2.0
_FARTHEST = 1e6  # sds, whose fourth power does not overflow
# The rules for moments: a grid in a plane, with its reach, and otherwise a wide normal's points.
_SIDE, _REACH, _POINTS, _WIDER = 65, 5.5, 4096, 1.2


class SkewedMargins(NamedTuple):
    """A bend of each entry of ``root @ y``, given as a map of the whitened ``y`` itself.

    An entry's slope goes from ``1 - skew`` in its lower tail to ``1 + skew`` in its upper one.
    """

    skew: Array
    root: Array  # of the entries' correlation matrix

    def _shift(self, entries: Array) -> Array:
        shift = self.skew * (jnp.sqrt(_ROUNDED**2 + entries**2) - math.hypot(_ROUNDED, 1))
        return _dot(_inverse(self.root, shift.dtype), shift[..., None, :])

    def bent(self, y: Array) -> Array:
        return y + self._shift(_dot(self.root, y[..., None, :]))

    def unbent(self, y: Array) -> tuple[Array, Array]:
        """And the log of this map's Jacobian determinant."""
        moved = _dot(self.root, y[..., None, :]) + self.skew * math.hypot(_ROUNDED, 1)
        share = 1 - self.skew**2
        height = jnp.sqrt(moved**2 + _ROUNDED**2 * share)
        entries = (moved - self.skew * height) / share
        slopes = (1 - self.skew * moved / height) / share
        return y - self._shift(entries), jnp.log(slopes.prod(-1))


class WarpedNormal(dist.Distribution):
    """The zeros of ``skew`` and ``radial``, with no ``margins``, give a multivariate normal."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "scale_tril": constraints.lower_cholesky,
        "skew": constraints.real_vector,
        "radial": constraints.real_vector,
    }
    reparametrized_params = list(arg_constraints)
    pytree_data_fields = (*arg_constraints, "margins")
    support = constraints.real_vector

    def __init__(
        self,
        loc: Any,
        scale_tril: Any,
        skew: Any,
        radial: Any,
        margins: SkewedMargins | None = None,
    ) -> None:
        self.loc, self.scale_tril, self.skew, self.radial = loc, scale_tril, skew, radial
        self.margins = margins
        super().__init__(np.shape(loc)[:-1], np.shape(loc)[-1:], validate_args=False)

    def _stretches(self) -> list[tuple[Array, Array, Array]]:
        """Each takes a mean square q to ``n q (1 + a q) / (1 + b q)``, and 1 to 1."""
        found = []
        for row, knee in zip(_MIXING, _KNEES, strict=True):
            log = sum(x * self.radial[..., k] for k, x in enumerate(row)) / 2
            a, b = jnp.exp(log) / knee, jnp.exp(-log) / knee
            found.append(((1 + b) / (1 + a), a, b))
        return found

    def _bend(self) -> tuple[Array, Array]:
        """A vector moves along ``skew`` by its height, less a typical one.

        This gives the share of the squared distance along ``skew`` that counts in a height, and
        that typical height.
        """
        share = 1 / (1 + _ACROSS * _dot(self.skew, self.skew))
        return share, jnp.sqrt(_ROUNDED**2 + self.event_shape[0] - 1 + share)

    def _squared_height(self, y: Array, share: Array) -> tuple[Array, Array]:
        """And half of its slope along ``skew``."""
        along = _dot(self.skew, y)
        return _ROUNDED**2 + _dot(y, y) - _ACROSS * share * along**2, share * along

    def to_normal(self, value: Array) -> tuple[Array, Array]:
        """The standard normal vector, and the log of this map's Jacobian determinant."""
        (y, log_det), (share, typical) = whitened(self, value), self._bend()
        y, dim = jnp.clip(y, -_FARTHEST, _FARTHEST), y.shape[-1]
        if self.margins:
            y, log_slope = self.margins.unbent(y)
            log_det += log_slope
        square, rise = self._squared_height(y, share)
        height = jnp.sqrt(square)
        y -= self.skew * (height - typical)[..., None]
        start, ratio, slope = _dot(y, y) / dim, jnp.ones((), y.dtype), 1 - rise / height
        for n, a, b in self._stretches():
            q = start * ratio
            under = 1 / (1 + b * q)
            slope *= n * (1 + a * q * (2 + b * q)) * under * under
            ratio *= n * (1 + a * q) * under
        factor = jnp.sqrt(ratio)
        return y * factor[..., None], log_det + jnp.log(slope * factor ** (dim - 2))

    def from_normal(self, z: Any) -> Array:
        start, ratio = _dot(z, z) / z.shape[-1], jnp.ones((), z.dtype)
        for n, a, b in self._stretches()[::-1]:
            q = start * ratio / n
            ratio *= _solved(a * q, 1 - b * q) / n
        share, typical = self._bend()
        y = z * jnp.sqrt(ratio)[..., None] - self.skew * typical[..., None]
        square, rise = self._squared_height(y, share)
        height = square * _solved((1 - share * _dot(self.skew, self.skew)) * square, -2 * rise)
        y += self.skew * height[..., None]
        y = self.margins.bent(y) if self.margins else y
        return self.loc + _dot(self.scale_tril, y[..., None, :])

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        z, log_det = self.to_normal(jnp.asarray(value))
        return log_det - (z * z + math.log(2 * math.pi)).sum(-1) / 2

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.from_normal(random.normal(key, self.shape(sample_shape)))


def whitened(base: Any, value: Array) -> tuple[Array, Array]:
    """With the ``loc`` and ``scale_tril`` undone, and the log of that map's determinant."""
    root = jnp.asarray(base.scale_tril, value.dtype)
    log_det = -jnp.log(jnp.diagonal(root, 0, -2, -1)).sum(-1)
    return _dot(_inverse(root, value.dtype), (value - base.loc)[..., None, :]), log_det


def _inverse(root: Array, dtype: Any) -> Array:
    identity = jnp.broadcast_to(jnp.eye(root.shape[-1], dtype=dtype), root.shape)
    return solve_triangular(jnp.asarray(root, dtype), identity, lower=True)


def _dot(x: Any, y: Any) -> Any:
    return (x * y).sum(-1)


@jax.custom_jvp
def _solved(a: Array, b: Array) -> Array:
    """The positive root of ``a x^2 + b x = 1``, by whichever form does not cancel."""
    total = abs(b) + jnp.sqrt(b * b + 4 * a)
    return jnp.where(b > 0, 2 / total, total / (2 * a))


@_solved.defjvp
def _solved_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, b), x = primals, _solved(*primals)
    return x, -x * (x * tangents[0] + tangents[1]) / (2 * a * x + b)


@functools.lru_cache(8)
def _rule(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights for a standard normal."""
    if dim == 2:
        axis = np.linspace(-_REACH, _REACH, _SIDE)
        z = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
        z = z[_dot(z, z) <= _REACH**2]
        return z, special.softmax(-(z * z).sum(1) / 2)
    z = _WIDER * special.ndtri(qmc.Sobol(dim, seed=0).random(_POINTS))
    return z, special.softmax(-(z * z).sum(1) / 2 * (1 - _WIDER**-2))


def moments(base: WarpedNormal, coefs: Array, frequencies: cube.Frequencies) -> tuple[Array, Array]:
    """The mean and covariance of a series on the base, by a fixed rule.

    Beyond a plane the exact moments without the warps are control variates, so that a weak warp
    leaves little error.
    """
    dim, rank = base.event_shape[0], max(coefs.ndim - 2, np.ndim(base.loc) - 1)
    z, weights = _rule(dim)
    masses = cube.density_at(coefs, frequencies, special.ndtr(z) - 0.5)
    masses *= weights.astype(coefs.dtype)
    masses = (masses / masses.sum(-1, keepdims=True))[..., None]
    z = z.astype(coefs.dtype)
    y = jnp.moveaxis(base.from_normal(z.reshape(-1, *(1,) * rank, dim)) - base.loc, 0, -2)
    y = y if dim == 2 else jnp.concatenate(jnp.broadcast_arrays(y, z), -1)
    product = functools.partial(jnp.matmul, precision="highest")
    mean = product(masses.mT, y)[..., 0, :]
    covariance = product((masses * y).mT, y) - mean[..., None] * mean[..., None, :]
    if dim == 2:
        return base.loc + mean, covariance
    exact, own = cube.normal_moments(coefs, frequencies), covariance[..., dim:, dim:]
    slopes = jnp.linalg.solve(own, covariance[..., dim:, :dim])
    shift = (slopes * (exact[0] - mean[..., dim:])[..., None]).sum(-2)
    more = product(slopes.mT, product(exact[1] - own, slopes))
    return base.loc + mean[..., :dim] + shift, covariance[..., :dim, :dim] + more
