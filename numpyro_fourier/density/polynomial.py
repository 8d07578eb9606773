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

# With this many cells to a cycle, a cubic about each cell's centre is exact in float32.
_CELLS_PER_CYCLE = 64
# A gradient adds up the points of a cell one by one; this bounds the rounding in that sum.
_POINTS_PER_TALLY = 2**14


def on_one_cpu() -> bool:
    """Return whether to use tables and chunks, which suit a cache but not shards or a GPU."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


@jax.jit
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


def multiply_add(a: Pair, z: Pair, b: Pair) -> Pair:
    """Return ``a z + b``."""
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
        terms = [multiply_add(odd, z, even) for even, odd in pairs] + leftover
        power *= 2
        # Squaring doubles the rounding error, so start again from the angle once.
        z = phasor(power * turn) if power == 8 else _square(z)
    return terms[0]


def _argument(coefs: Array, turn: Array, flip: Array) -> tuple[Pair, Array]:
    """Return z, and zeros in the shape of the result."""
    real, imag = phasor(turn)
    shape = jnp.broadcast_shapes(coefs.shape[2:], turn.shape, flip.shape)
    return (flip * real, flip * imag), jnp.zeros(shape, turn.dtype)


def _sum_terms(coefs: Array, turn: Array, flip: Array) -> Pair:
    z, zero = _argument(coefs, turn, flip)
    if len(coefs) <= _MAX_UNROLLED:
        real, imag = _estrin(_terms(coefs), turn, z)
        return jnp.broadcast_to(real, zero.shape), jnp.broadcast_to(imag, zero.shape)

    stride = phasor(_BLOCK * turn)

    def add_block(total: Pair, block: Array) -> tuple[Pair, None]:
        return multiply_add(total, stride, _estrin(_terms(block), turn, z)), None

    padding = [(0, -len(coefs) % _BLOCK)] + [(0, 0)] * (coefs.ndim - 1)
    padded = jnp.pad(coefs, padding)
    blocks = padded.reshape(len(padded) // _BLOCK, _BLOCK, *coefs.shape[1:])
    return lax.scan(add_block, (zero, zero), blocks, reverse=True)[0]


def _horner(coefs: Array, turn: Array, flip: Array) -> Pair:
    """Sum term by term. Transposed, this holds one power of z at a time, and compiles quickly."""
    z, zero = _argument(coefs, turn, flip)

    def add_term(total: Pair, term: Array) -> tuple[Pair, None]:
        return multiply_add(total, z, (term[0], term[1])), None

    return lax.scan(add_term, (zero, zero), coefs, reverse=True)[0]


def _table_size(coefs: Array, turn: Array) -> int:
    """Return the number of cells to tabulate, or 0 unless one polynomial serves many points."""
    cells = _CELLS_PER_CYCLE * 2 ** max(len(coefs) - 2, 0).bit_length()
    shared = coefs.size == 2 * len(coefs) and coefs.ndim - 2 <= turn.ndim
    pays = len(coefs) > 8 and turn.size >= 32 * cells and turn.dtype == np.float32
    return cells if shared and pays and on_one_cpu() else 0


def _tabulate(summer: Any, coefs: Array, cells: int) -> Pair:
    """Return Taylor's terms about each cell's centre, of shape ``(order, cells)``."""
    rate = 2 * math.pi * np.arange(len(coefs)) / cells
    factors = np.stack([rate**order / math.factorial(order) for order in range(4)])
    scaled = coefs.reshape(-1, 2) * factors[..., None].astype(coefs.dtype)
    centres, one = jnp.arange(cells, dtype=coefs.dtype) / cells, jnp.ones((), coefs.dtype)
    # Without the loop, XLA would fuse the table into its readers and rebuild it for each point.
    return lax.map(lambda terms: summer(terms, centres, one), scaled)


def _find_cell(turn: Array, flip: Array, cells: int) -> tuple[Array, Array]:
    """Return each point's cell, and its offset from the centre in cell widths."""
    nearest = jnp.floor(turn * cells + 0.5)
    index = nearest.astype(np.int32) + jnp.where(flip < 0, np.int32(cells // 2), 0)
    return (index & (cells - 1))[..., None], turn * cells - nearest


def _taylor_step(total: Pair, rows: Pair, index: Array, offset: Array) -> Pair:
    # Each derivative brings a factor of -i.
    return read(rows[0], index) + offset * total[1], read(rows[1], index) - offset * total[0]


def read(table: Array, index: Array) -> Array:
    """Return ``table[index[..., 0]]``, without the bounds checks that stop it from vectorising."""
    axes = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(table, index, axes, (1,), mode="promise_in_bounds")


@jax.jit
def _value(coefs: Array, turn: Array, flip: Array) -> Pair:
    cells = _table_size(coefs, turn)
    if not cells or len(coefs) <= _MAX_UNROLLED:
        return _sum_terms(coefs, turn, flip)
    real, imag = _tabulate(_sum_terms, coefs, cells)
    index, offset = _find_cell(turn, flip, cells)
    total = read(real[-1], index), read(imag[-1], index)
    for order in reversed(range(len(real) - 1)):
        total = _taylor_step(total, (real[order], imag[order]), index, offset)
    return total


@jax.jit
def linear_sum(coefs: Array, turn: Array, flip: Array) -> Pair:
    """Return :func:`evaluate`, arranged so that its transpose in ``coefs`` is fast."""
    cells = _table_size(coefs, turn)
    if not cells:
        return _horner(coefs, turn, flip)
    index, offset = _find_cell(turn, flip, cells)
    tally = jnp.arange(turn.size, dtype=np.int32).reshape(index.shape) // _POINTS_PER_TALLY
    index, tallies = index + tally * cells, math.ceil(turn.size / _POINTS_PER_TALLY)

    def add_order(total: Pair, rows: Pair) -> tuple[Pair, None]:
        copies = jnp.tile(rows[0], tallies), jnp.tile(rows[1], tallies)
        return _taylor_step(total, copies, index, offset), None

    zero = jnp.zeros_like(offset)
    return lax.scan(add_order, (zero, zero), _tabulate(_horner, coefs, cells), reverse=True)[0]


def degrees(coefs: Array) -> np.ndarray:
    """Return 0, 1, 2, ... shaped to multiply the terms."""
    return np.arange(len(coefs), dtype=coefs.dtype).reshape((-1,) + (1,) * (coefs.ndim - 1))


@jax.custom_jvp
def evaluate(coefs: Array, turn: Array, flip: Array) -> Pair:
    """Return the real and imaginary parts of ``sum_k coefs[k] z^k``."""
    return _value(coefs, turn, flip)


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
