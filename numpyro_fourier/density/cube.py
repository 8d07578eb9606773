"""The Fourier series as a density on a cube of side 1, on arrays alone.

A point is given by ``centred``, each coordinate's distance from the middle. The density there is
``|A|^2``, where ``A`` is the sum of ``a_k exp(-2 pi i k . centred)`` and ``a`` has unit norm.
"""

import itertools
import math
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from scipy import stats

from numpyro_fourier.density import polynomial, roots, series, standardized


class Frequencies:
    """Distinct integer vectors in rows. They shape the programs, so they are hashed, not traced."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = np.array(rows, np.int64, order="C")
        self.rows.flags.writeable = False
        self._key = (self.rows.shape, self.rows.tobytes())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frequencies) and self._key == other._key

    @cached_property
    def reach(self) -> int:
        """The highest frequency that the density has along any axis."""
        return int(np.ptp(self.rows, axis=0).max())


def axes_and_pairs(dim: int, order: int, pair_order: int) -> np.ndarray:
    """Vectors with one entry, of size up to ``order``, or two whose sizes sum to ``pair_order``.

    Lesser sums are included. Of a vector and its negative, only the one that starts positive is.
    """
    axes = np.eye(dim, dtype=int)
    single = [k * axis for axis in axes for k in range(1, order + 1)]
    pairs = [
        j * first + sign * k * second
        for first, second in itertools.combinations(axes, 2)
        for j in range(1, pair_order)
        for k in range(1, pair_order - j + 1)
        for sign in (1, -1)
    ]
    return np.array(single + pairs, int).reshape(-1, dim)


def with_negatives(half: np.ndarray) -> np.ndarray:
    """Zero, these vectors, and then their negatives."""
    return np.concatenate([np.zeros((1, half.shape[1]), int), half, -half])


def _angles(rows: Any, centred: Array) -> Array:
    """In turns, for each row along a first axis, so that XLA vectorises along the points."""
    columns = jnp.asarray(rows, centred.dtype).T.reshape(
        *rows.shape[::-1], *(1,) * (centred.ndim - 1)
    )
    return sum(
        (k * centred[..., j] for j, k in enumerate(columns[1:], 1)), columns[0] * centred[..., 0]
    )


@jax.custom_jvp
def _cosine(turn: Array) -> Array:
    """By one polynomial, which is several times faster than XLA's own cosine."""
    rest = 0.25 - abs(turn - jnp.floor(turn + 0.5))
    square, total = rest * rest, jnp.zeros_like(rest)
    for k in reversed(range(11 if turn.dtype == np.float64 else 7)):
        term = (-1) ** k * (2 * math.pi) ** (2 * k + 1) / math.factorial(2 * k + 1)
        total = total * square + term
    return total * rest


@_cosine.defjvp
def _cosine_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _cosine(*primals), 2 * math.pi * _cosine(primals[0] + 0.25) * tangents[0]


def _waves(rows: np.ndarray, centred: Array) -> Array:
    """The real parts for all the rows, and then the imaginary parts."""
    quarters = np.repeat([0.0, 0.25], len(rows)).reshape(-1, *(1,) * (centred.ndim - 1))
    return _cosine(_angles(np.tile(rows, (2, 1)), centred) + quarters.astype(centred.dtype))


def _sum(weights: Array, waves: Array) -> Array:
    return jnp.einsum("...ck,k...->c...", weights, waves, precision="highest")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _amplitude(frequencies: Frequencies, weights: Array, centred: Array) -> Array:
    """Its two parts along a first axis. Each has a row of ``weights`` for the waves."""
    return _sum(weights, _waves(frequencies.rows, centred))


@partial(_amplitude.defjvp, symbolic_zeros=True)
def _amplitude_jvp(frequencies: Frequencies, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The slopes are sums of the same waves, which spares a derivative of each wave at each point.
    (weights, centred), (d_weights, d_centred), rows = primals, tangents, frequencies.rows
    waves = _waves(rows, centred)
    if isinstance(d_centred, SymbolicZero):
        return _sum(weights, waves), _sum(d_weights, waves)
    of_real, of_imag = jnp.split(weights[..., None, :, :], 2, -1)
    rates = (2 * math.pi * np.tile(rows.T, 2)[:, None]).astype(weights.dtype)
    slopes = jnp.concatenate([-of_imag, of_real], -1) * rates
    found = _sum(jnp.concatenate([weights, *jnp.unstack(slopes, axis=-3)], -2), waves)
    value, *along = jnp.split(found, 1 + rows.shape[1])
    tangent: Any = sum(slope * d_centred[..., j] for j, slope in enumerate(along))
    if not isinstance(d_weights, SymbolicZero):
        tangent += _sum(d_weights, waves)
    return value, tangent


def _weights(coefs: Array, frequencies: Frequencies) -> tuple[Frequencies, Array]:
    """What ``_amplitude`` takes. A vector and its negative share one cosine and one sine."""
    rows = frequencies.rows
    signs = np.sign(rows[np.arange(len(rows)), (rows != 0).argmax(1)])
    distinct, index = np.unique(rows * signs[:, None], axis=0, return_inverse=True)
    unit = series.unit_norm(coefs)
    odd = unit[..., ::-1] * (signs[:, None] * np.array([-1, 1])).astype(unit.dtype)
    zero = jnp.zeros((*unit.shape[:-2], 2 * len(distinct), 2), unit.dtype)
    places = np.r_[index.ravel(), index.ravel() + len(distinct)]
    return Frequencies(distinct), zero.at[..., places, :].add(jnp.concatenate([unit, odd], -2)).mT


def log_density(coefs: Array, frequencies: Frequencies, centred: Array) -> Array:
    return series.log_modulus(*_amplitude(*_weights(coefs, frequencies), centred))


def density_at(coefs: Array, frequencies: Frequencies, centred: np.ndarray) -> Array:
    """Along a last axis, at fixed rows, whose waves are then constants."""
    distinct, weights = _weights(coefs, frequencies)
    angles = 2 * math.pi * distinct.rows @ centred.T
    waves = np.concatenate([np.cos(angles), -np.sin(angles)]).astype(weights.dtype)
    return (jnp.matmul(weights, waves, precision="highest") ** 2).sum(-2)


def _squares(rows: np.ndarray, axis: int) -> np.ndarray:
    """Integrating out the later coordinates leaves one square for each value of their frequencies.

    This numbers each row's square from 1. A square of one term is a constant, and those get 0.
    """
    _, index, sizes = np.unique(
        rows[:, axis + 1 :], axis=0, return_inverse=True, return_counts=True
    )
    return (np.cumsum(sizes > 1) * (sizes > 1))[index.ravel()]


def _conditional(turned: Array, degree: Array, square: Array, shape: tuple[int, int]) -> Array:
    """The terms, as in ``series``, of the squares that with a constant make a coordinate's density.

    ``turned`` holds the coefficients times the earlier coordinates' waves. The result has shape
    ``(N + 1, 2, squares, *batch)``.
    """
    signs, alone = (
        x.reshape(-1, *(1,) * (turned.ndim - 1)) for x in (1 - 2 * (degree % 2), square == 0)
    )
    table = jnp.zeros((*shape, *turned.shape[1:]), turned.dtype)
    table = table.at[degree, square].add(turned * signs.astype(turned.dtype))[:, 1:].swapaxes(1, 2)
    total = (table**2).sum((0, 1, 2)) + (alone * turned**2).sum((0, 1))
    return table * lax.rsqrt(jnp.maximum(total, series.floor(turned.dtype)))


def _distance_from_end(terms: Array, mass: Array, upper: Array) -> Array:
    integrated, side = series.integrate(terms).sum(2), jnp.where(upper, -1, 1).astype(mass.dtype)
    eps = float(jnp.finfo(mass.dtype).eps)

    def excess(distance: Array) -> Array:
        return side * series.evaluate_integral(integrated, side * distance) - mass

    def probe(distance: Array) -> tuple[Array, Array, Array]:
        residual, slope = jax.jvp(excess, (distance,), (jnp.ones_like(distance),))
        return residual, slope, 2 * eps * (mass + distance)

    def solve() -> Array:
        # The density never exceeds N + 1.
        return roots.newton(probe, mass, mass / (len(terms) + 1), jnp.ones_like(mass))

    return roots.implicit_root(excess, solve, mass, eps**2)


def invert(
    coefs: Array, frequencies: Frequencies, mass: Array, upper: Array
) -> tuple[Array, Array]:
    """Each coordinate's quantile given the earlier ones, which is Rosenblatt's transform undone.

    ``mass <= 1/2`` lies below the quantile, or above it where ``upper``. The result is how far the
    quantile is from the nearer end, and whether that end is the upper one.
    """
    rows, batch = frequencies.rows, mass.shape[:-1]
    degrees = (rows - rows.min(0)).T
    squares = np.array([_squares(rows, axis) for axis in range(len(degrees))])
    shape = (degrees.max() + 1, max(squares.max(), 1) + 1)

    def next_coordinate(turned: Array, axis: Any) -> tuple[Array, Array]:
        column, degree, square, mass, upper = axis
        found = _distance_from_end(_conditional(turned, degree, square, shape), mass, upper)
        angles = _angles(column[:, None], jnp.where(upper, 0.5 - found, found - 0.5)[..., None])
        wave = _cosine(angles), _cosine(angles + 0.25)
        product = polynomial.multiply_add((turned[:, 0], turned[:, 1]), wave, (0 * angles,) * 2)
        return jnp.stack(product, 1), found

    unit = jnp.broadcast_to(series.unit_norm(coefs), batch + coefs.shape[-2:])
    axes = (rows.T, degrees, squares, jnp.moveaxis(mass, -1, 0), jnp.moveaxis(upper, -1, 0))
    found = lax.scan(next_coordinate, jnp.moveaxis(unit, (-2, -1), (0, 1)), axes)[1]
    distances = jnp.moveaxis(found, 0, -1)
    crossed = distances > 0.5
    tail = jnp.where(crossed, 1 - distances, distances)
    return jnp.maximum(tail, jnp.finfo(tail.dtype).tiny), upper ^ crossed


def _products(coefs: Array, frequencies: Frequencies, count: int) -> tuple[Array, Any, Any]:
    """What multiplies the density's waves along exactly ``count`` axes, those axes, and the lags.

    Each stands for its conjugate too, and has a positive lag on its first axis.
    """
    lags = frequencies.rows[:, None] - frequencies.rows
    leading = np.take_along_axis(lags, (lags != 0).argmax(-1)[..., None], -1)[..., 0]
    left, right = np.nonzero(((lags != 0).sum(-1) == count) & (leading > 0))
    unit, lags = lax.complex(*jnp.unstack(series.unit_norm(coefs), axis=-1)), lags[left, right]
    axes, sizes = (x.reshape(-1, count).T for x in (np.nonzero(lags)[1], lags[lags != 0]))
    return unit[..., left] * unit[..., right].conj(), axes, sizes


def _tally(values: Array, index: np.ndarray, size: int) -> Array:
    return jnp.zeros((*values.shape[:-1], size), values.dtype).at[..., index].add(values)


def resultants(coefs: Array, frequencies: Frequencies) -> Array:
    """The mean of ``exp(2 pi i centred)``, for each coordinate."""
    products, (axis,), (lag,) = _products(coefs, frequencies, 1)
    return _tally(products * (lag == 1), axis, frequencies.rows.shape[1])


def moments(coefs: Array, frequencies: Frequencies, waves: Any) -> tuple[Array, Array]:
    """The mean and covariance of a vector whose entries each depend on their own coordinate.

    ``waves``, of shape ``(..., d, 2, reach + 1)``, holds the integrals of each entry and of its
    square against ``exp(-2 pi i n centred)``, for n from 0. Each entry's own integral is zero.
    """
    dim, first, second = frequencies.rows.shape[1], waves[..., 0, :], waves[..., 1, :]
    products, (axis,), (lag,) = _products(coefs, frequencies, 1)
    mean, squares = (
        _tally(2 * (products * x[..., axis, lag]).real, axis, dim) for x in (first, second)
    )
    products, (i, j), (lag, other) = _products(coefs, frequencies, 2)
    wave = first[..., j, abs(other)]
    products = products * first[..., i, lag] * jnp.where(other < 0, wave.conj(), wave)
    above = _tally(2 * products.real, dim * i + j, dim**2).reshape(*mean.shape, dim)
    matrix = jnp.where(
        np.eye(dim, dtype=bool), (squares + second[..., 0].real)[..., None], above + above.mT
    )
    return mean, matrix - mean[..., None] * mean[..., None, :]


def normal_moments(coefs: Array, frequencies: Frequencies) -> tuple[Array, Array]:
    """As ``moments``, on a standard normal."""
    reach, dtype = frequencies.reach, np.result_type(coefs.dtype, np.complex64)
    waves = standardized.wave_moments(stats.norm(), reach) * (-1.0) ** np.arange(reach + 1)
    each = np.broadcast_to(waves, (frequencies.rows.shape[1], *waves.shape))
    return moments(coefs, frequencies, each.astype(dtype))
