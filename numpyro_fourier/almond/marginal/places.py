"""A grid on which a prior that all units share is tabulated, and interpolation from it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from numpyro_fourier.almond.backend import finite

_AT_ONCE = 2**22  # entries of a matrix, before those that fall together are summed


def _linear(t: np.ndarray) -> list[np.ndarray]:
    return [1 - t, t]


def cubic_weights(t: np.ndarray) -> list[np.ndarray]:
    a, b, c = t - 1, t - 2, t - 3
    return [-a * b * c / 6, t * b * c / 2, -t * a * c / 2, t * a * b / 6]


@dataclass(frozen=True, eq=False)
class Grid:
    """Along each column of ``root``, ``count`` places that are even on a sinh scale.

    That scale is for the sake of outlying units.
    """

    middle: np.ndarray  # (dim,)
    root: np.ndarray  # (dim, dim)
    ends: np.ndarray  # (2, dim), on the sinh scale
    count: int

    @staticmethod
    def over(
        typical: np.ndarray, extreme: np.ndarray, count: int, tail: float, share: float
    ) -> "Grid":
        """From rows of values. Its unit is a ``share`` of their range without either ``tail``."""
        turn = typical.std(0)[:, None] * np.linalg.cholesky(np.atleast_2d(np.corrcoef(typical.T)))
        low, middle, high = np.quantile(np.linalg.solve(turn, typical.T), [tail, 0.5, 1 - tail], 1)
        grid = Grid(turn @ middle, turn * (high - low) * share, np.zeros((2, len(turn))), count)
        scaled = grid.scaled(extreme)
        return replace(grid, ends=np.array([scaled.min(0), scaled.max(0)]))

    def scaled(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - self.middle) @ np.linalg.inv(self.root).T)

    @property
    def size(self) -> int:
        return self.count ** len(self.middle)

    @property
    def places(self) -> np.ndarray:
        """Of shape (size, dim)."""
        axes = np.meshgrid(*np.linspace(self.ends[0], self.ends[1], self.count).T, indexing="ij")
        return self.middle + np.sinh(np.stack(axes, -1).reshape(self.size, -1)) @ self.root.T

    def volumes(self, values: np.ndarray) -> np.ndarray:
        """Of a cell at each value. At the places, they are a trapezoidal rule's weights."""
        spacing = np.diff(self.ends, axis=0)[0] / (self.count - 1)
        return abs(np.linalg.det(self.root)) * (spacing * np.cosh(self.scaled(values))).prod(-1)

    def index(self, values: np.ndarray) -> np.ndarray:
        """Along each axis, with a fraction. It may be off the grid."""
        return (self.scaled(values) - self.ends[0]) / np.diff(self.ends, axis=0) * (self.count - 1)

    def holds(self, values: np.ndarray) -> np.ndarray:
        index = self.index(values)
        return ((index >= 0) & (index <= self.count - 1)).all(-1)

    def nearest(self, values: np.ndarray) -> np.ndarray:
        index = np.rint(np.clip(finite(self.index(values)), 0, self.count - 1)).astype(np.intp)
        return index @ self.count ** np.arange(len(self.middle))[::-1]

    def _stencils(self, values: np.ndarray, cubic: bool) -> tuple[np.ndarray, np.ndarray]:
        """The places that each value reads, along a new last axis, and Lagrange's weights."""
        width, shape = 4 if cubic else 2, (*values.shape[:-1], -1)
        columns, weights = np.zeros(values[..., :1].shape, int), np.ones(values[..., :1].shape)
        for at in np.moveaxis(np.clip(finite(self.index(values)), 0, self.count - 1), -1, 0):
            first = np.clip(at.astype(int) - cubic, 0, self.count - width)
            own = np.stack((cubic_weights if cubic else _linear)(at - first), -1)
            weights = (weights[..., None] * own[..., None, :]).reshape(shape)
            own = first[..., None] + np.arange(width)
            columns = (self.count * columns[..., None] + own[..., None, :]).reshape(shape)
        return columns, weights

    def _blocks(self, values: np.ndarray) -> list[slice]:
        rows = max(1, _AT_ONCE // (values[0].size * 4 ** len(self.middle)))
        return [slice(first, first + rows) for first in range(0, len(values), rows)]

    def read(self, table: np.ndarray, values: np.ndarray, cubic: bool = True) -> np.ndarray:
        """Interpolate a function that is known at the places."""
        stencils = (self._stencils(values[rows], cubic) for rows in self._blocks(values))
        return np.concatenate([(table[columns] * weights).sum(-1) for columns, weights in stencils])

    def sums(self, values: np.ndarray, weights: np.ndarray, cubic: bool = True) -> sparse.csr_array:
        """From a function at the places to each row's weighted sum of it at that row's values."""
        found = []
        for rows in self._blocks(values):
            columns, own = self._stencils(values[rows], cubic)
            count, entries = len(own), (own * weights[rows, :, None]).ravel()
            cells = (columns + self.size * np.arange(count)[:, None, None]).ravel()
            if count * self.size <= 4 * _AT_ONCE:  # far quicker than sorting
                part = np.bincount(cells, entries, count * self.size).reshape(count, -1)
                found.append(sparse.csr_array(part))
            else:
                at = np.divmod(cells[entries != 0], self.size)
                found.append(sparse.csr_array((entries[entries != 0], at), (count, self.size)))
        return sparse.vstack(found, "csr")
