"""The Fourier series as a density on [0, 1], on arrays alone.

The density of ``v = (x + 1) / 2`` is ``f = 2 p``. It has period 1, so a point near the upper end
is written as a small negative ``turn = v - 1`` and both tails keep their relative accuracy.
Functions here take the coefficients in the form that :func:`normalise` returns.
"""

import math
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from numpyro_fourier.density import polynomial, special

MAX_NUM_FREQS = 1024

# Quadrature nodes are visited in groups of about this many evaluations, to bound memory.
_EVALUATIONS_AT_ONCE = 2**17


def _alternate(terms: Array) -> Array:
    return terms * (1 - 2 * (polynomial.degrees(terms) % 2))


def unit_norm(coefs: Array) -> Array:
    """Scale each series of pairs so that its squares sum to 1."""
    # Dividing by the largest first keeps the squares in range for coefficients of any size.
    coefs = coefs / lax.stop_gradient(jnp.max(jnp.abs(coefs), (-2, -1), keepdims=True))
    return coefs / jnp.sqrt(jnp.sum(coefs * coefs, (-2, -1), keepdims=True))


def normalise(coefs: Array) -> Array:
    """Turn pairs ``(*batch, N + 1, 2)`` into the terms ``(N + 1, 2, *batch)`` of ``A``.

    The terms have unit norm and multiply powers of ``exp(-2 pi i v)``, so that ``f = |A|^2``.
    """
    return _alternate(jnp.moveaxis(unit_norm(coefs), (-2, -1), (0, 1)))


def _lag_products(terms: Array) -> Array:
    """Return the terms ``rho`` of ``f = 1 + 2 Re sum_{n > 0} rho_n exp(-2 pi i n v)``."""
    size = len(terms)
    parts = terms[:, 0], terms[:, 1]
    padded = [jnp.concatenate([part, jnp.zeros_like(part)]) for part in parts]

    # Products are summed directly: on a batch of short series an FFT is slower and less exact.
    @partial(jax.checkpoint, prevent_cse=False)
    def add_products(total: polynomial.Pair, step: Any) -> tuple[polynomial.Pair, None]:
        start, real, imag = step
        ahead = [lax.dynamic_slice_in_dim(part, start, size) for part in padded]
        return polynomial.multiply_add((ahead[0], ahead[1]), (real, -imag), total), None

    zero = jnp.zeros_like(parts[0])
    return jnp.stack(
        lax.scan(add_products, (zero, zero), (jnp.arange(size), *parts), unroll=3)[0], 1
    )


@jax.jit
def autocorrelation(coefs: Array) -> Array:
    """Return the complex ``r_0..r_N`` of pairs ``(*batch, N + 1, 2)``."""
    lags = _alternate(_lag_products(normalise(coefs)))
    return jnp.moveaxis(lax.complex(lags[:, 0], -lags[:, 1]), 0, -1).at[..., 0].set(1)


def roughness(coefs: Array) -> Array:
    """Return the integral of ``p'(x)^2`` for pairs ``(*batch, N + 1, 2)``."""
    r = autocorrelation(coefs)
    return math.pi**2 * jnp.sum(jnp.arange(r.shape[-1]) ** 2 * (r.real**2 + r.imag**2), -1)


def floor(dtype: Any) -> float:
    """Return the value that stands for zero density, chosen so that Hessians stay finite."""
    return 1e-280 if dtype == np.float64 else 1e-30


def density(terms: Array, turn: Array) -> Array:
    """Return ``f``."""
    real, imag = polynomial.evaluate(terms, turn, jnp.ones((), turn.dtype))
    return real * real + imag * imag


@jax.custom_jvp
def _reciprocal(real: Array, imag: Array) -> polynomial.Pair:
    """Return ``1 / A``, or zero where the density vanishes."""
    squared = real * real + imag * imag
    scale = jnp.where(squared < floor(real.dtype), 0, 1 / squared)
    return real * scale, -imag * scale


@_reciprocal.defjvp
def _reciprocal_jvp(primals: Any, tangents: Any) -> tuple[polynomial.Pair, polynomial.Pair]:
    # The quotient rule would square the density, and underflow near a zero.
    real, imag = value = _reciprocal(*primals)
    slope = (imag - real) * (imag + real), -2 * real * imag
    return value, (
        slope[0] * tangents[0] - slope[1] * tangents[1],
        slope[0] * tangents[1] + slope[1] * tangents[0],
    )


@jax.custom_jvp
def log_modulus(real: Array, imag: Array) -> Array:
    """Return ``log |A|^2``."""
    return jnp.log(jnp.maximum(real * real + imag * imag, floor(real.dtype)))


@log_modulus.defjvp
def _log_modulus_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    real, imag = _reciprocal(*primals)
    return log_modulus(*primals), 2 * (real * tangents[0] - imag * tangents[1])


@jax.custom_jvp
def log_density(terms: Array, turn: Array, flip: Array) -> Array:
    """Return ``log f`` at ``turn``, or half a turn further where ``flip`` is -1."""
    return log_modulus(*polynomial.evaluate(terms, turn, flip))


@partial(log_density.defjvp, symbolic_zeros=True)
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    d_terms, d_turn, _ = tangents
    # d log f = 2 Re(dA / A)
    amplitude = polynomial.evaluate(*primals)
    if not isinstance(d_terms, SymbolicZero):
        # The reverse pass reads A several times, and XLA would otherwise sum it again for each.
        amplitude = lax.optimization_barrier(amplitude)
    real, imag = _reciprocal(*amplitude)
    tangent = jnp.zeros_like(real)
    if not isinstance(d_terms, SymbolicZero):
        change = polynomial.linear_sum(2 * d_terms, *primals[1:])
        tangent = real * change[0] - imag * change[1]
    if not isinstance(d_turn, SymbolicZero):
        slope = polynomial.derivative(*primals)
        tangent = tangent + 2 * (real * slope[0] - imag * slope[1]) * d_turn
    return log_modulus(*amplitude), tangent


def integrate(terms: Array) -> Array:
    """Return the terms of ``Q``, where ``f`` integrates to ``turn + Re((z - 1) Q(z))``.

    Taking out the factor ``z - 1`` keeps relative accuracy as ``turn`` goes to zero.
    """
    lags = _lag_products(terms)[1:]
    if len(lags) == 0:
        return jnp.zeros_like(terms)
    lags = jnp.stack([-lags[:, 1], lags[:, 0]], 1) / (math.pi * (polynomial.degrees(lags) + 1))
    # On a batch, this loop is several times faster than XLA's cumulative sum.
    return lax.scan(lambda total, lag: (total + lag,) * 2, lags[0] * 0, lags, reverse=True)[1]


def evaluate_integral(integrated: Array, turn: Array) -> Array:
    """Return the integral of ``f`` from 0 to ``turn``, given the result of :func:`integrate`."""
    real, imag = polynomial.evaluate(integrated, turn, jnp.ones((), turn.dtype))
    cos, minus_sin = polynomial.phasor(turn / 2)
    return turn - 2 * minus_sin * (minus_sin * real + cos * imag)


@jax.custom_jvp
def integral(terms: Array, turn: Array) -> Array:
    """Return the integral of ``f`` from 0 to ``turn``: the cdf, or minus the upper tail."""
    return evaluate_integral(integrate(terms), turn)


@partial(integral.defjvp, symbolic_zeros=True)
def _integral_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The slope is f itself, which unlike the derivative of the sum never rounds below zero.
    (terms, turn), (d_terms, d_turn) = primals, tangents
    if isinstance(d_terms, SymbolicZero):
        value = integral(terms, turn)
        tangent = jnp.zeros_like(value)
    else:
        value, tangent = jax.jvp(
            lambda terms: evaluate_integral(integrate(terms), turn), (terms,), (d_terms,)
        )
    if not isinstance(d_turn, SymbolicZero):
        tangent = tangent + density(terms, turn) * d_turn
    return value, tangent


@cache
def gauss_legendre(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of the Gauss-Legendre rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(size)
    return (nodes + 1) / 2, weights / 2


def _average(terms: Array, start: Array, width: Array, cycles: float) -> Array:
    """Average ``f`` over intervals that hold at most ``cycles`` of the highest frequency."""
    # Enough nodes to interpolate A to rounding error, by the decay of Bessel functions.
    bandwidth = math.pi * cycles / 2
    margin = 6.5 if start.dtype == np.float64 else 3.5
    size = math.ceil(bandwidth + margin * bandwidth ** (1 / 3)) + 2
    groups = math.ceil(size / max(_EVALUATIONS_AT_ONCE // max(start.size, 1), 1))
    shape = (groups, math.ceil(size / groups)) + (1,) * start.ndim
    rule = [jnp.asarray(a.reshape(shape), start.dtype) for a in gauss_legendre(math.prod(shape))]

    def group_sum(nodes: Array, weights: Array) -> Array:
        # Written as a sum, this is miscompiled for large batches by JAX 0.10's CPU fusions.
        heights = density(terms, start + width * nodes)
        return jnp.tensordot(weights.ravel(), heights, 1, precision="highest")

    if groups == 1:
        return group_sum(rule[0][0], rule[1][0])
    add_group = jax.checkpoint(lambda total, group: (total + group_sum(*group), None))
    return lax.scan(add_group, jnp.zeros_like(start), rule)[0]


def log_mean_density(terms: Array, start: Array, width: Array) -> Array:
    """Return the log of the mean of ``f`` from ``start`` to ``start + width``, ``|width| <= 1``.

    A sum of squares cannot cancel, so the result holds where ``f`` is nearly zero and a
    difference of cdfs would be rounding noise. It costs about ``2 N`` evaluations of ``f``.
    """
    shape = jnp.broadcast_shapes(terms.shape[2:], start.shape, width.shape)
    start, width = jnp.broadcast_to(start, shape), jnp.broadcast_to(width, shape)
    if shape and shape[-1] < max(shape):
        # XLA vectorises along the last axis, which may hold only a few series.
        axis = shape.index(max(shape)) - len(shape)
        terms = jnp.expand_dims(terms, range(2, 2 + len(shape) - len(terms.shape[2:])))
        moved = (jnp.moveaxis(array, axis, -1) for array in (terms, start, width))
        return jnp.moveaxis(log_mean_density(*moved), -1, axis)
    num_freqs = len(terms) - 1
    if num_freqs > 4 and start.size * num_freqs > _EVALUATIONS_AT_ONCE:
        rules = partial(_average, cycles=1), partial(_average, cycles=num_freqs)
        mean = lax.cond(jnp.all(jnp.abs(width) * num_freqs <= 1), *rules, terms, start, width)
    else:
        mean = _average(terms, start, width, num_freqs)
    return special.log_positive(jnp.maximum(mean, floor(mean.dtype)))
