"""Gaussian approximations to the units' posteriors: a small matrix for each, or one sparse one.

Both kinds act on arrays whose last two axes are (units, dim).
"""

from typing import Any, NamedTuple, cast

import jax
import numpy as np
from scipy import sparse

from numpyro_fourier.almond.backend import (
    Array,
    Flag,
    epsilon,
    finite,
    loop,
    namespace,
    segment_sum,
)
from numpyro_fourier.almond.mcmc import factors
from numpyro_fourier.almond.model.sparsity import Pattern
from numpyro_fourier.almond.model.structure import Structure
from numpyro_fourier.threads import one_blas_thread

_MAX_BLOCK_DIM, _MAX_BLOCK_NUMBERS = 1024, 2**25  # beyond these, matrices would fill memory
_UNROLLED_DIM = 8  # up to here, many tiny matrix products are far slower than a sum of columns
_MAX_TRACED = 512  # latents, up to which a dense factor costs less than calling the host
_RIDGES = (0.0, 1e-6, 1e-4, 0.003, 0.03, 0.1, 0.3, 1.0, 4.0, 30.0)  # shares of the diagonal
_TRACE_STEP = 1e-4  # the most by which a finite difference changes any eigenvalue


def has_matrix(structure: Structure) -> bool:
    """Whether the whole Hessian of each unit is measured, and not just a diagonal."""
    count, dim = structure.packing.num_units, structure.packing.dim
    if structure.pattern is not None:
        return len(structure.pattern.directions) > 0
    return dim == 1 or (dim <= _MAX_BLOCK_DIM and count * dim**2 <= _MAX_BLOCK_NUMBERS)


def matrix_shape(structure: Structure) -> tuple[int, ...]:
    count, dim = structure.packing.num_units, structure.packing.dim
    if structure.pattern is not None:
        return structure.pattern.rows.shape
    return (count, dim, dim) if dim > 1 and has_matrix(structure) else (count, dim)


def apply_factor(factor: Array, x: Array, transpose: bool = False) -> Array:
    """Multiply each unit's vector by its ``factor``, which is a matrix or a diagonal."""
    if factor.ndim == 2:
        return factor * x
    factor = factor.mT if transpose else factor
    if isinstance(x, np.ndarray):
        rows = x.reshape(-1, *x.shape[-2:]).swapaxes(0, 1)
        return (rows @ np.asarray(factor).mT).swapaxes(0, 1).reshape(x.shape)
    if factor.shape[-1] > _UNROLLED_DIM:
        return jax.numpy.einsum("uij,...uj->...ui", factor, x)
    return sum(factor[..., j] * x[..., j, None] for j in range(factor.shape[-1]))


def times(pattern: Pattern | None, matrix: Array, x: Array) -> Array:
    """Multiply by a matrix of either kind."""
    if pattern is None:
        return apply_factor(matrix, x)
    flat = x.reshape(-1, len(pattern.order))
    if isinstance(x, jax.Array):
        found = segment_sum(matrix * flat[:, pattern.columns], pattern.rows, flat.shape[1])
        return found.reshape(x.shape)
    starts = np.searchsorted(pattern.rows, np.arange(flat.shape[1] + 1))
    return (sparse.csr_array((matrix, pattern.columns, starts)) @ flat.T).T.reshape(x.shape)


class Blocks(NamedTuple):
    """``factor`` is a square root of each unit's covariance. Only ``solve`` is ever traced."""

    factor: Array

    def solve(self, x: Array) -> Array:
        return apply_factor(self.factor, apply_factor(self.factor, x, transpose=True))

    def root(self, noise: np.ndarray) -> np.ndarray:
        """Standard normal noise, given the precision as its covariance."""
        return apply_factor(self.inverse, noise, transpose=True)

    def scaled(self, noise: np.ndarray) -> np.ndarray:
        """Standard normal noise, given the covariance."""
        return apply_factor(self.factor, noise)

    def times(self, x: np.ndarray) -> np.ndarray:
        return self.root(apply_factor(self.inverse, x))

    def log_det(self) -> np.ndarray:
        """Of each unit's precision."""
        if self.factor.ndim == 2:
            return -2 * np.log(self.factor).sum(-1)
        return -2 * np.linalg.slogdet(self.factor)[1]

    def trace_of_solve(self, matrix: np.ndarray) -> np.ndarray:
        """Of each unit's covariance times its part of ``matrix``."""
        if self.factor.ndim == 2:
            return (self.factor**2 * matrix).sum(-1)
        return (matrix @ self.factor * self.factor).sum((1, 2))

    @property
    def inverse(self) -> np.ndarray:
        return 1 / self.factor if self.factor.ndim == 2 else np.linalg.inv(self.factor)


class Sparse(NamedTuple):
    """``values`` are the entries of a positive definite precision."""

    pattern: Pattern
    values: Array
    num_units: int

    def solve(self, x: Array) -> Array:
        return _on_host(factors.solve, x, self.pattern, self.values)

    def root(self, noise: Array) -> Array:
        return _on_host(factors.root, noise, self.pattern, self.values)

    def scaled(self, noise: Array) -> Array:
        return self.solve(self.root(noise))

    def times(self, x: Array) -> Array:
        return times(self.pattern, self.values, x)

    def log_det(self) -> np.ndarray:
        found, factor = (
            np.full(len(self.pattern.order), np.nan),
            factors.factorise(self.pattern, self.values),
        )
        if factor:
            found[self.pattern.order] = np.log(factor.pivots)
        return found.reshape(self.num_units, -1).sum(1)

    def _by_unit(self, entries: np.ndarray) -> np.ndarray:
        dim = len(self.pattern.order) // self.num_units
        return np.bincount(self.pattern.rows // dim, entries, self.num_units)

    def trace_of_solve(self, matrix: np.ndarray) -> np.ndarray:
        """The derivative of ``log_det`` along ``matrix``, since the inverse would be dense."""
        if not matrix.any():
            return np.zeros(self.num_units)
        if isinstance(factor := factors.factorise(self.pattern, self.values), factors.Bordered):
            return self._by_unit(factor.inverse * matrix)
        # Short beside every eigenvalue that the matrix can change, and far above rounding.
        probe = np.random.default_rng(0).standard_normal(
            (self.num_units, len(self.pattern.order) // self.num_units)
        )
        for _ in range(2):
            probe = self.solve(times(self.pattern, matrix, probe / np.linalg.norm(probe)))
        step = _TRACE_STEP / np.linalg.norm(probe)
        above, below = (self._replace(values=self.values + x * matrix) for x in (step, -step))
        return (above.log_det() - below.log_det()) / (2 * step)


class Dense(NamedTuple):
    """Stands in for a small ``Sparse`` under a trace. ``lower`` is its precision's root."""

    lower: Array

    def solve(self, x: jax.Array) -> jax.Array:
        found = jax.scipy.linalg.cho_solve((self.lower, True), x.reshape(-1, len(self.lower)).T)
        # Before any curvature has been measured there is no factor, and the answer is zero.
        return jax.numpy.where(self.lower[-1, -1] > 0, found, 0.0).T.reshape(x.shape)

    def root(self, noise: jax.Array) -> jax.Array:
        return (noise.reshape(-1, len(self.lower)) @ self.lower.T).reshape(noise.shape)

    def times(self, x: jax.Array) -> jax.Array:
        return self.root(x.reshape(-1, len(self.lower)) @ self.lower).reshape(x.shape)


Gaussian = Blocks | Sparse


def gaussian(structure: Structure, factor: Array) -> Gaussian:
    if structure.pattern is None:
        return Blocks(factor)
    if _stays_traced(factor, structure.pattern):
        return cast(Sparse, Dense(_cholesky(factor, structure.pattern)))
    return Sparse(structure.pattern, factor, structure.packing.num_units)


def _stays_traced(values: Array, pattern: Pattern) -> bool:
    return isinstance(values, jax.Array) and len(pattern.order) <= _MAX_TRACED


def _cholesky(values: Array, pattern: Pattern) -> Array:
    """Zero unless the matrix is positive definite."""
    matrix = jax.numpy.zeros((len(pattern.order),) * 2, values.dtype)
    matrix = matrix.at[pattern.rows, pattern.columns].set(values, unique_indices=True)
    return finite(jax.numpy.linalg.cholesky(matrix, symmetrize_input=False))


def _on_host(fn: Any, x: Array, pattern: Pattern, *others: Array) -> Array:
    if not isinstance(x, jax.Array):
        return fn(x, pattern, *others)

    # Floats travel as their bits. XLA may call from a thread of its own, where a surrounding
    # ``jax.enable_x64`` does not hold, and JAX would round them to float32 there.
    dtype = x.dtype
    words = [jax.numpy.asarray(y, dtype).view(np.uint32) for y in (x, *others)]

    def call(rows: Array, columns: Array, order: Array, *words: Array) -> Array:
        pattern = Pattern(np.asarray(rows), np.asarray(columns), None, None, np.asarray(order))
        x, *others = (np.asarray(y).view(dtype).astype(float) for y in words)
        with np.errstate(all="ignore"), one_blas_thread():
            return np.ascontiguousarray(fn(x, pattern, *others), dtype).view(np.uint32)

    inputs = (pattern.rows, pattern.columns, pattern.order, *words)
    result = jax.ShapeDtypeStruct(words[0].shape, np.uint32)
    return jax.pure_callback(call, result, *inputs, vmap_method="sequential").view(dtype)


def _definite(values: Array, pattern: Pattern) -> Array:
    """The matrix with the least ridge that makes it positive definite, or else its diagonal."""
    xp, last = namespace(values), len(_RIDGES)
    diagonal = xp.where(pattern.rows == pattern.columns, values, 0.0)

    def raised(k: Array) -> Array:
        return values + xp.asarray(_RIDGES, values.dtype)[k % last] * diagonal

    def fails(k: Array) -> Flag:
        if xp is np:
            return k < last and not factors.factorise(pattern, raised(k))
        return (k < last) & (_cholesky(raised(k), pattern)[-1, -1] == 0)

    k = loop(fails, lambda k: k + 1, xp.zeros((), int))
    return xp.where(k < last, raised(k), diagonal)


def absolute(matrix: Array, scale: Array, power: float) -> Array:
    """A factor F with F F' = |matrix|^power, for power 1 or -1.

    Eigenvalues are taken in units of ``scale``, so that the result follows the units of the data.
    """
    xp = namespace(matrix)
    scaled = matrix / scale[..., None] / scale[..., None, :]
    values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(scaled), scaled, xp.eye(scale.shape[-1])))
    values = xp.maximum(abs(values), epsilon() ** 0.75)
    return scale[..., None] ** power * vectors * values[..., None, :] ** (power / 2)


def diagonal_of(structure: Structure, matrix: Array) -> Array:
    if (pattern := structure.pattern) is None:
        return matrix if matrix.ndim == 2 else matrix.diagonal(axis1=1, axis2=2)
    on_diagonal = namespace(matrix).where(pattern.rows == pattern.columns, matrix, 0.0)
    found = segment_sum(on_diagonal, pattern.rows, len(pattern.order))
    return found.reshape(-1, structure.packing.dim)


def precondition(structure: Structure, precision: Array, squares: Array, spread: Array) -> Array:
    """What ``gaussian`` takes, from a measured Hessian that need not be definite.

    The squared gradient and ``spread``, the variance between chains, stand in where the Hessian is
    missing or blind, as it is to the kink of a Laplace prior. The first misleads for chains far
    from the mode and the second for chains that start together, so neither is believed alone.
    """
    xp, diagonal = namespace(precision), diagonal_of(structure, precision)
    inverse = xp.where(spread > 0, 1 / spread, squares)
    least = xp.sqrt(squares) * xp.sqrt(inverse)
    if has_matrix(structure):
        least = 0.1 * xp.minimum(squares, inverse)
    if (pattern := structure.pattern) is not None and has_matrix(structure):
        # A few chains make that noisy, and among thousands of latents every false raise is costly.
        # It is worth that where some curve upwards, since others then come near zero by chance.
        blind = xp.where(abs(diagonal) > least / 100, 0.0, least)
        least = xp.where((diagonal < 0).any(), 5 * least, blind)
    safe = xp.maximum(abs(diagonal), least)
    safe = xp.where((safe > 0) & (safe < np.inf), safe, 1.0)
    if pattern is not None:
        values = xp.where(
            pattern.rows == pattern.columns, safe.reshape(-1)[pattern.rows], precision
        )
        if _stays_traced(values, pattern):
            return _definite(values, pattern)
        return _on_host(_definite, values, pattern)
    if precision.ndim == 2:
        return 1 / xp.sqrt(safe)
    # Raising a negative diagonal can leave a matrix near singular, which its spread belies.
    raised = safe - diagonal + xp.where(diagonal < 0, safe, 0.0)
    return absolute(precision + raised[..., None] * xp.eye(safe.shape[-1]), xp.sqrt(safe), -1)
