"""Adaptive quadrature of likelihood times prior, for many rows at once.

Every row starts from one shared mesh of panels on the link scale. A panel is halved, for that row
alone, until its Gauss-Lobatto rule resolves the integrand. Sharp, flat, multimodal and
discontinuous likelihoods are all treated this way.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import legendre

# Nine Lobatto nodes, which include the ends so that no jump can hide between panels.
POINTS = np.concatenate([[-1.0], legendre.Legendre.basis(8).deriv().roots().real, [1.0]])
RULE = 2 / (72 * legendre.Legendre.basis(8)(POINTS) ** 2)
TO_LEGENDRE = np.linalg.inv(legendre.legvander(POINTS, 8))
# Two more, just inside the ends, carry no weight. They show whether a peak lies within.
_PROBES = np.concatenate([[-1.0, -1 + 1e-5], POINTS[1:-1], [1 - 1e-5, 1.0]])
_WEIGHTED = [0, *range(2, 9), 10]
_MAX_DEPTH = 120
_MAX_PANELS_PER_ROW = 1500
# A variance may be this many times less accurate than the integral itself.
_VARIANCE_SLACK = 100.0

LogLikelihood = Callable[[np.ndarray, np.ndarray], np.ndarray]
LogDensity = Callable[[np.ndarray], np.ndarray]


def panel_nodes(lower: np.ndarray, upper: np.ndarray, points: np.ndarray = POINTS) -> np.ndarray:
    return np.outer(lower, (1 - points) / 2) + np.outer(upper, (1 + points) / 2)


@dataclass(frozen=True)
class Panels:
    """Resolved integrands. Panel k belongs to ``row[k]`` and lies in mesh panel ``parent[k]``.

    ``values`` holds the integrand at the nodes, divided by its row's integral.
    """

    row: np.ndarray
    parent: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    values: np.ndarray
    log_integral: np.ndarray
    error: np.ndarray

    @property
    def nodes(self) -> np.ndarray:
        return panel_nodes(self.lower, self.upper)

    @property
    def masses(self) -> np.ndarray:
        return self.values * np.outer((self.upper - self.lower) / 2, RULE)

    def total(self, terms: np.ndarray) -> np.ndarray:
        """Sum a number for each panel over each row."""
        return np.bincount(self.row, terms, len(self.log_integral))


def _assess(
    log_values: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each panel: the log of its size, its scaled values, mass and error, and a hidden peak."""
    columns = np.ascontiguousarray(log_values.T)
    top = np.maximum(columns.max(axis=0), -1e300)
    values = np.exp(np.maximum(columns[_WEIGHTED] - top, -700.0))
    # The last two Legendre coefficients bound the error of interpolation, and so of the rule.
    mass, first, second = np.vstack([RULE, TO_LEGENDRE[-2:]]) @ values
    log_half = np.log((upper - lower) / 2)
    # A peak between nodes can rise above them by about as much as they fall away from it.
    middle, left, right = columns[1:-1], columns[:-2], columns[2:]
    hidden = np.full(len(top), -np.inf)
    suspect = np.flatnonzero(((middle > left) & (middle >= right)).any(axis=0))
    near = np.pad(columns[:, suspect], [(1, 1), (0, 0)], mode="edge")
    here, sides = near[2:-2], np.stack([near[:-4], near[1:-3], near[3:-1], near[4:]])
    drop = here - np.where(np.isfinite(sides), sides, np.inf).min(axis=0)
    is_peak = (here > sides[1]) & (here >= sides[2]) & (drop > 6)
    hidden[suspect] = np.where(is_peak, here + drop, -np.inf).max(axis=0) + log_half[suspect]
    return top + log_half, values.T, np.stack([mass, np.abs(first) + np.abs(second)], 1), hidden


def _leverage(
    row: np.ndarray, shares: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Each panel's squared distance from its row's mean, over the row's variance, roughly."""
    middle = (lower + upper) / 2
    squares = (middle - np.bincount(row, shares * middle)[row]) ** 2 + (upper - lower) ** 2 / 12
    return squares / np.bincount(row, shares * squares)[row]


@np.errstate(all="ignore")
def integrate(
    log_likelihood: LogLikelihood,
    log_prior: LogDensity,
    edges: np.ndarray,
    hints: np.ndarray,
    tolerance: float = 1e-6,
    breaks: np.ndarray | None = None,
) -> Panels:
    """Integrate each row over the mesh with these edges, split also at the row's hint.

    ``log_likelihood(rows, t)`` takes one row of nodes for each entry of ``rows``. A hint is a
    guess at a row's peak, which reveals a spike or a narrow support that no node would touch.
    ``breaks`` is for a posterior's summaries: no panel of a row then straddles its entry, and a
    faint, distant peak is resolved as well as the variance needs.
    """
    num_rows, num_panels = len(hints), len(edges) - 1
    row, parent = np.divmod(np.arange(num_rows * num_panels), num_panels)
    lower, upper = edges[parent], edges[parent + 1]
    shared = panel_nodes(edges[:-1], edges[1:], _PROBES)
    log_values = log_likelihood(row, np.tile(shared, (num_rows, 1))).reshape(-1, *shared.shape)
    log_values = (log_values + log_prior(shared)).reshape(len(row), -1)
    state = [row, parent, lower, upper, *_assess(log_values, lower, upper)]

    def divided(state: list[np.ndarray], split: np.ndarray, cuts: np.ndarray) -> list[np.ndarray]:
        if not split.any():
            return state
        row, parent = (np.tile(x[split], 2) for x in state[:2])
        lower = np.concatenate([state[2][split], cuts])
        upper = np.concatenate([cuts, state[3][split]])
        t = panel_nodes(lower, upper, _PROBES)
        halves = [row, parent, lower, upper]
        halves += _assess(log_likelihood(row, t) + log_prior(t), lower, upper)
        return [np.concatenate([x[~split], y]) for x, y in zip(state, halves, strict=True)]

    if breaks is not None:
        split = (lower < breaks[row]) & (breaks[row] < upper)
        state = divided(state, split, breaks[row[split]])
        row, _, lower, upper = state[:4]

    # A hint counts only where it stands clear of every node.
    at_hint = log_likelihood(np.arange(num_rows), hints[:, None])[:, 0] + log_prior(hints)
    best = log_values.reshape(num_rows, num_panels, -1)[
        np.arange(num_rows), np.clip(np.searchsorted(edges, hints) - 1, 0, num_panels - 1)
    ].max(axis=1)
    split = (at_hint > best + 1)[row] & (lower < hints[row]) & (hints[row] < upper)
    cuts = hints[row[split]]

    finished = []
    log_integral, error = np.full(num_rows, -np.inf), np.zeros(num_rows)
    for depth in range(_MAX_DEPTH + 1):
        state = divided(state, split, cuts)

        # A row's panels are all judged afresh, since its total may have been far too high.
        row, parent, lower, upper, log_size, values, sums, hidden = state
        shift = np.full(num_rows, -np.inf)
        np.maximum.at(shift, row, log_size)
        size = np.exp(np.maximum(log_size - shift[row], -700.0))
        total = np.bincount(row, size * sums[:, 0], num_rows)
        log_total = np.where(shift > -1e299, shift + np.log(total), -np.inf)
        errors = size * sums[:, 1] / total[row]
        middle = (lower + upper) / 2
        split = (errors > tolerance) | (hidden > log_total[row] - 30)
        if breaks is not None:
            leverage = _leverage(row, size * sums[:, 0] / total[row], lower, upper)
            split |= errors * leverage > _VARIANCE_SLACK * tolerance
        split &= (lower < middle) & (middle < upper) & np.isfinite(log_total[row])
        split &= (np.bincount(row)[row] < _MAX_PANELS_PER_ROW) & (depth < _MAX_DEPTH)

        done = (np.bincount(row, split, num_rows) == 0)[row]
        log_integral[row[done]] = log_total[row[done]]
        error += np.bincount(row[done], errors[done], num_rows)
        keep = done & (size > 1e-40) & np.isfinite(log_total[row])
        scale = 2 * size[keep] / (total[row[keep]] * (upper - lower)[keep])
        finished.append([x[keep] for x in state[:4]] + [values[keep] * scale[:, None]])
        if done.all():
            break
        state = [x[~done] for x in state]
        cuts, split = middle[split], split[~done]

    row, parent, lower, upper, values = (np.concatenate(x) for x in zip(*finished, strict=True))
    return Panels(row, parent, lower, upper, values, log_integral, error)


def refine_mesh(log_density: LogDensity, edges: np.ndarray, tolerance: float) -> np.ndarray:
    """Add edges until the mesh resolves a density."""
    flat = integrate(lambda _, t: np.zeros(t.shape), log_density, edges, edges[:1], tolerance)
    return np.unique(np.concatenate([edges, flat.lower, flat.upper]))
