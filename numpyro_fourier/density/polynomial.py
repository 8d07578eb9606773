"""Complex polynomials on the unit circle, in real arithmetic that XLA vectorises.

Coefficients come as ``(terms, 2, *batch)``. The argument is ``z = flip * exp(-2 pi i turn)`` with
``flip`` either 1 or -1, so that a small ``turn`` can name a point near either end of a diameter
without rounding.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

Pair = tuple[Array, Array]

# Longer polynomials loop over blocks, which keeps the compile time flat in the degree.
_MAX_UNROLLED = 40
_BLOCK = 16


def phasor(turn: Array) -> Pair:
    """Return the real and imaginary parts of ``exp(-2 pi i turn)``.

    Reducing turns, unlike radians, is exact; and older XLA does not vectorise its own sine.
    """
    quarters = jnp.floor(4 * turn + 0.5)
    rest = turn - quarters / 4
    square = rest * rest
    cos = sin = jnp.zeros_like(rest)
    for k in reversed(range(9 if turn.dtype == np.float64 else 5)):
        term = (-1) ** k * (2 * math.pi) ** (2 * k) / math.factorial(2 * k)
        cos = cos * square + term
        sin = sin * square + term * 2 * math.pi / (2 * k + 1)
    sin = sin * rest
    quadrant = quarters - 4 * jnp.floor(quarters / 4)
    odd = (quadrant == 1) | (quadrant == 3)
    sign = jnp.where(quadrant >= 2, -1, 1).astype(turn.dtype)
    return sign * jnp.where(odd, -sin, cos), -sign * jnp.where(odd, cos, sin)


def _multiply_add(a: Pair, z: Pair, b: Pair) -> Pair:
    return b[0] + a[0] * z[0] - a[1] * z[1], b[1] + a[0] * z[1] + a[1] * z[0]


def _square(z: Pair) -> Pair:
    return (z[0] - z[1]) * (z[0] + z[1]), 2 * z[0] * z[1]


def _terms(coefs: Array) -> list[Pair]:
    parts = jnp.unstack(coefs.reshape(2 * len(coefs), *coefs.shape[2:]))
    return list(zip(parts[::2], parts[1::2], strict=True))


def _estrin(terms: list[Pair], turn: Array, z: Pair) -> Pair:
    """Sum neighbours in pairs: Horner's operations, without each waiting for the last."""
    power = 1
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        leftover = terms[-1:] if len(terms) % 2 else []
        terms = [_multiply_add(odd, z, even) for even, odd in pairs] + leftover
        power *= 2
        # Squaring doubles the rounding error, so start again from the angle once.
        z = phasor(power * turn) if power == 8 else _square(z)
    return terms[0]


def _sum_terms(coefs: Array, turn: Array, flip: Array) -> Pair:
    shape = jnp.broadcast_shapes(coefs.shape[2:], turn.shape, flip.shape)
    zero = jnp.zeros(shape, turn.dtype)
    real, imag = phasor(turn)
    z = flip * real, flip * imag
    if len(coefs) <= _MAX_UNROLLED:
        real, imag = _estrin(_terms(coefs), turn, z)
        return jnp.broadcast_to(real, shape), jnp.broadcast_to(imag, shape)

    stride = phasor(_BLOCK * turn)

    def add_block(total: Pair, block: Array) -> tuple[Pair, None]:
        return _multiply_add(total, stride, _estrin(_terms(block), turn, z)), None

    padding = [(0, -len(coefs) % _BLOCK)] + [(0, 0)] * (coefs.ndim - 1)
    padded = jnp.pad(coefs, padding)
    blocks = padded.reshape(len(padded) // _BLOCK, _BLOCK, *coefs.shape[1:])
    return lax.scan(add_block, (zero, zero), blocks, reverse=True)[0]


# Under jit the unrolled sum is traced once, however many derivative rules call it.
linear_sum = jax.jit(_sum_terms)


def degrees(coefs: Array) -> np.ndarray:
    """Return 0, 1, 2, ... shaped to multiply the terms."""
    return np.arange(len(coefs), dtype=coefs.dtype).reshape((-1,) + (1,) * (coefs.ndim - 1))


@jax.custom_jvp
def evaluate(coefs: Array, turn: Array, flip: Array) -> Pair:
    """Return the real and imaginary parts of ``sum_k coefs[k] z^k``."""
    return linear_sum(coefs, turn, flip)


def derivative(coefs: Array, turn: Array, flip: Array) -> Pair:
    """Return the derivative of :func:`evaluate` in ``turn``."""
    real, imag = evaluate(2 * math.pi * degrees(coefs) * coefs, turn, flip)
    return imag, -real


@partial(evaluate.defjvp, symbolic_zeros=True)
def _evaluate_jvp(primals: Any, tangents: Any) -> tuple[Pair, Pair]:
    # Differentiating the sum term by term would keep every partial sum for the reverse pass.
    d_coefs, d_turn, _ = tangents
    value = evaluate(*primals)
    real = imag = jnp.zeros_like(value[0])
    if not isinstance(d_coefs, SymbolicZero):
        real, imag = linear_sum(d_coefs, *primals[1:])
    if not isinstance(d_turn, SymbolicZero):
        slope = derivative(*primals)
        real, imag = real + slope[0] * d_turn, imag + slope[1] * d_turn
    return value, (real, imag)
