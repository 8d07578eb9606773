"""L D L' of a sparse precision, by SuperLU, applied to many vectors at once on the host."""

import functools
import hashlib
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from numpyro_fourier.almond.model.sparsity import Pattern

_KEPT_FACTORS = 3  # a step uses the last factor and the new one
_SMALL_CORNER, _FULL_CORNER = 48, 0.1  # the rows, or the share of entries, of a dense last block


class _Matrix:
    """A sparse matrix that is known by its contents, so that its factor can be kept."""

    def __init__(self, pattern: Pattern, values: np.ndarray) -> None:
        self.pattern, self.values = pattern, np.ascontiguousarray(values)

    def __hash__(self) -> int:
        return hash(hashlib.sha1(self.values[:: 1 + len(self.values) // 512].copy()).digest())

    def __eq__(self, other: Any) -> bool:
        mine, theirs = ((x.values, x.pattern.columns, x.pattern.order) for x in (self, other))
        return all(a is b or np.array_equal(a, b) for a, b in zip(mine, theirs, strict=True))


class Factor:
    def __init__(self, lu: Any, pivots: np.ndarray) -> None:
        self._lu, self.pivots = lu, pivots

    @functools.cached_property
    def _lower(self) -> sparse.csr_array:
        return sparse.csr_array(sparse.tril(self._lu.L, -1))

    @functools.cached_property
    def _stages(self) -> tuple[list[tuple], np.ndarray]:
        """Runs of rows that read only earlier runs, and the inverse of the dense corner after them.

        The order of elimination makes those runs long. SuperLU's own solve takes one vector at a
        time, and is several times slower.
        """
        lower, size = self._lower, len(self.pivots)
        upper, (rows, columns) = sparse.csr_array(lower.T), lower.nonzero()
        reach, start, stages = np.full(size, -1), 0, []
        np.maximum.at(reach, rows, columns)
        reach = np.maximum.accumulate(reach)
        while start < size:
            left, end = size - start, int(np.searchsorted(reach, start))
            full = upper.nnz - upper.indptr[start] > _FULL_CORNER * left**2
            dense = left <= _SMALL_CORNER or (full and end - start < _SMALL_CORNER)
            end = size if dense else end
            stages.append((start, end, lower[start:end, :start], upper[start:end, end:]))
            start = end
        first = stages[-1][0] if dense else size
        corner = lower[first:, first:].toarray() + np.eye(size - first)
        return stages, linalg.lapack.dtrtri(corner, lower=1)[0] if dense else corner

    def solve(self, x: np.ndarray) -> np.ndarray:
        (stages, inverse), first = self._stages, len(x) - len(self._stages[1])
        for start, end, before, _ in stages[1:]:
            x[start:end] -= before @ x[:start]
        x[first:] = inverse @ x[first:]
        x /= self.pivots[:, None]
        x[first:] = inverse.T @ x[first:]
        for start, end, _, after in stages[-2::-1]:
            x[start:end] -= after @ x[end:]
        return x

    def root(self, x: np.ndarray) -> np.ndarray:
        x *= np.sqrt(self.pivots)[:, None]
        return x + self._lower @ x


@functools.lru_cache(_KEPT_FACTORS)
def _factorise(matrix: _Matrix) -> Factor | None:
    rows, columns, _, _, order = matrix.pattern
    place = np.argsort(order)
    permuted = sparse.csc_array((matrix.values, (place[rows], place[columns])))
    if not np.isfinite(matrix.values).all():
        return None
    try:
        lu = splu(permuted, "NATURAL", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    except RuntimeError:  # an exact zero among the pivots
        return None
    pivots, unmoved = lu.U.diagonal(), (lu.perm_r == np.arange(len(order))).all()
    return Factor(lu, pivots) if unmoved and (pivots > 0).all() else None


def factorise(pattern: Pattern, values: np.ndarray) -> Factor | None:
    """None if the matrix is not positive definite."""
    return _factorise(_Matrix(pattern, values))


def _in_order(method: str, x: np.ndarray, pattern: Pattern, values: np.ndarray) -> np.ndarray:
    if not (factor := factorise(pattern, values)) or not x.size:
        return np.zeros_like(x)  # no curvature has been measured yet
    columns = np.ascontiguousarray(x.reshape(-1, len(pattern.order)).T)
    found = np.empty_like(columns)
    found[pattern.order] = getattr(factor, method)(columns[pattern.order])
    return np.ascontiguousarray(found.T).reshape(x.shape)


solve, root = (functools.partial(_in_order, method) for method in ("solve", "root"))
