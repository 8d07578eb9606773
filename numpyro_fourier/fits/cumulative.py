"""Each row's posterior cdf on the link scale, as a polynomial on each panel of its integral."""

import numpy as np
from numpy.polynomial import legendre

from numpyro_fourier.fits.quadrature import TO_LEGENDRE, Panels

# From values at a panel's nodes to the powers of x, from -1 to 1, in their integral.
_TO_POWERS = np.linalg.solve(
    np.vander(x := np.cos(np.linspace(0, np.pi, 10)), increasing=True),
    legendre.legvander(x, 9) @ legendre.legint(TO_LEGENDRE, lbnd=-1),
)
# Interpolating across the last bracket then leaves an error near 1e-9 of a panel.
_BISECTIONS = 15


def _horner(coefs: np.ndarray, x: np.ndarray) -> np.ndarray:
    total = coefs[-1].copy()
    for coef in coefs[-2::-1]:
        total *= x
        total += coef
    return total


class Cumulative:
    """Each method takes a vector of rows, which may repeat, and a value for each."""

    def __init__(self, panels: Panels) -> None:
        order = np.lexsort([panels.lower, panels.row])
        row, rows = panels.row[order], np.arange(len(panels.log_integral))
        self.lower, self.half = panels.lower[order], (panels.upper - panels.lower)[order] / 2
        self.coefs = _TO_POWERS @ (panels.values[order].T * self.half)
        self.first, self.stop = np.searchsorted(row, [rows, rows + 1])
        running = np.concatenate([[0.0], np.cumsum(panels.masses.sum(axis=1)[order])])
        self.before = running[:-1] - running[self.first[row]]

    def _panel(self, rows: np.ndarray, starts: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The last panel of each row that starts below its value, or else the row's first."""
        low, high = np.minimum(self.first[rows], len(starts) - 1), self.stop[rows]
        for _ in range(int((self.stop - self.first).max()).bit_length()):
            middle = np.maximum((low + high) // 2, low)
            started = starts[middle] < values
            low, high = np.where(started, middle, low), np.where(started, high, middle)
        return low

    def at(self, rows: np.ndarray, t: np.ndarray) -> np.ndarray:
        if not len(self.lower):
            return np.zeros(len(t))
        k = self._panel(rows, self.lower, t)
        x = np.clip((t - self.lower[k]) / self.half[k] - 1, -1, 1)
        return np.where(t > self.lower[k], self.before[k] + _horner(self.coefs[:, k], x), 0.0)

    def inverse(self, rows: np.ndarray, q: np.ndarray) -> np.ndarray:
        if not len(self.lower):
            return np.zeros(len(q))
        k = self._panel(rows, self.before, q)
        x, target, coefs = np.zeros(len(q)), q - self.before[k], np.take(self.coefs, k, axis=1)
        for step in 0.5 ** np.arange(1, _BISECTIONS + 1):
            x += np.copysign(step, target - _horner(coefs, x))
        below, above = _horner(coefs, x - step), _horner(coefs, x + step)
        share = np.clip((target - below) / np.maximum(above - below, 1e-300), 0, 1)
        return self.lower[k] + (x + step * (2 * share - 1) + 1) * self.half[k]
