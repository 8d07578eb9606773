"""L D L' of a sparse precision, applied to many vectors at once on the host."""

import functools
import hashlib
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

from numpyro_fourier.almond.model.sparsity import MAX_DENSE, Pattern

_MOST_BORDER = 2**25  # entries of a dense block of the inverse
_SPARSEST_BAND = 2  # numbers in a band for each entry of the matrix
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
    """By SuperLU."""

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


class Bordered:
    """A diagonal block, and a dense Cholesky factor of its Schur complement."""

    def __init__(self, permuted: sparse.csc_array, first: int, entries: tuple) -> None:
        self._entries = entries
        self._diagonal, border = permuted.diagonal()[:first], permuted[first:, :first]
        self._lower = sparse.csr_array(border / self._diagonal)
        corner = permuted[first:, first:].toarray() - (self._lower @ border.T).toarray()
        self._corner = linalg.cholesky(corner, lower=True, check_finite=False)
        self.pivots = np.r_[self._diagonal, self._corner.diagonal() ** 2]

    def solve(self, x: np.ndarray) -> np.ndarray:
        head, tail = np.split(x, [len(self._diagonal)])
        tail = linalg.cho_solve((self._corner, True), tail - self._lower @ head, check_finite=False)
        return np.vstack([head / self._diagonal[:, None] - self._lower.T @ tail, tail])

    def root(self, x: np.ndarray) -> np.ndarray:
        head, tail = np.split(x, [len(self._diagonal)])
        head = head * np.sqrt(self._diagonal)[:, None]
        return np.vstack([head, self._lower @ head + self._corner @ tail])

    @functools.cached_property
    def inverse(self) -> np.ndarray:
        """Its entries where the matrix has them, by Takahashi's equations."""
        rows, columns = self._entries
        first, (low, high) = len(self._diagonal), np.sort([rows, columns], axis=0)
        corner = linalg.lapack.dpotri(self._corner, lower=1)[0]
        corner += np.tril(corner, -1).T
        upper = sparse.csr_array(self._lower.T)
        border, found = -(upper @ corner), np.empty(len(rows))
        diagonal = 1 / self._diagonal - (upper * border).sum(1)
        head, tail = high < first, low >= first
        found[head], found[tail] = (
            diagonal[low[head]],
            corner[low[tail] - first, high[tail] - first],
        )
        found[~head & ~tail] = border[low[~head & ~tail], high[~head & ~tail] - first]
        return found


class Banded:
    """LAPACK's Cholesky factor of a band, which suits a time series far better than SuperLU."""

    def __init__(self, order: np.ndarray, band: np.ndarray) -> None:
        self._order, self._place = order, np.argsort(order)
        self._band = linalg.cholesky_banded(band, lower=True, check_finite=False)
        self.pivots = self._band[0, self._place] ** 2

    def solve(self, x: np.ndarray) -> np.ndarray:
        found = linalg.cho_solve_banded((self._band, True), x[self._order], check_finite=False)
        return found[self._place]

    def root(self, x: np.ndarray) -> np.ndarray:
        lower = sparse.dia_array((self._band, -np.arange(len(self._band))), (len(x), len(x)))
        return (lower @ x[self._order])[self._place]


def _as_band(permuted: sparse.csc_array, entries: tuple, values: np.ndarray) -> tuple | None:
    """An order and the lower diagonals in it, if those are nearly full."""
    order = csgraph.reverse_cuthill_mckee(permuted, symmetric_mode=True)
    rows, columns = np.argsort(order)[np.array(entries)]
    depth, lower = (rows - columns).max() + 1, rows >= columns
    if depth * len(order) > _SPARSEST_BAND * len(values):
        return None
    band = np.zeros((depth, len(order)))
    band[(rows - columns)[lower], columns[lower]] = values[lower]
    return order, band


def _diagonal_block(permuted: sparse.csc_array) -> int:
    """The size of the leading one, if eliminating it leaves a small or dense corner, or else 0."""
    permuted.sort_indices()
    size = permuted.shape[0]
    first = int(np.argmax(np.r_[permuted.indices[permuted.indptr[:-1]] < np.arange(size), True]))
    fill, left = np.sum(np.diff(permuted.indptr)[:first].astype(float) ** 2), size - first
    dense = left <= _SMALL_CORNER or (left <= MAX_DENSE and fill > _FULL_CORNER * left**2)
    return first if left and dense and first * left <= _MOST_BORDER else 0


@functools.lru_cache(_KEPT_FACTORS)
def _factorise(matrix: _Matrix) -> Factor | Bordered | Banded | None:
    rows, columns, _, _, order = matrix.pattern
    place = np.argsort(order)
    entries = place[rows], place[columns]
    permuted = sparse.csc_array((matrix.values, entries))
    if not np.isfinite(matrix.values).all():
        return None
    try:
        if first := _diagonal_block(permuted):
            found = Bordered(permuted, first, entries)
            return found if (found.pivots > 0).all() else None
        if band := _as_band(permuted, entries, matrix.values):
            return Banded(*band)
    except linalg.LinAlgError:
        return None
    try:
        lu = splu(permuted, "NATURAL", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    except RuntimeError:  # an exact zero among the pivots
        return None
    pivots, unmoved = lu.U.diagonal(), (lu.perm_r == np.arange(len(order))).all()
    return Factor(lu, pivots) if unmoved and (pivots > 0).all() else None


def factorise(pattern: Pattern, values: np.ndarray) -> Factor | Bordered | Banded | None:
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
