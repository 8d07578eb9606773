"""Turning a sample into observations: ties merged, rounding detected, large samples binned."""

import numpy as np
from numpy.polynomial.legendre import leggauss
from scipy.ndimage import median_filter

from numpyro_fourier.fits.observations import Cells, Points
from numpyro_fourier.fits.supports import Support

_MAX_POINTS = 3000
_MAX_CELLS = 400
_NODES = 400
# With a smaller share of repeated rows, ties barely disturb a fit.
_FEW_TIES = 0.1
# Fewer gaps than this cannot show whether values lie on a grid.
_MIN_GAPS = 30


def weighted_quantile(values: np.ndarray, weights: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Quantiles by interpolation, the same for a weight of k as for k copies of a row."""
    values, index = np.unique(values, return_inverse=True)
    weights = np.bincount(index, weights)
    return np.interp(q, (np.cumsum(weights) - weights / 2) / weights.sum(), values)


def are_copies(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether ties are copies of rows, as in a resample, which rounding could not have made.

    Rounding that ties a share r of the rows also closes every gap below about 2 r of the usual
    one. Among unrounded values, a share near 0.7 x of the gaps is below x times the median.
    """
    tied = np.maximum(counts - 1, 0).sum() / counts.sum()
    if tied < _FEW_TIES or len(values) <= _MIN_GAPS:
        return False
    gaps, x = np.diff(values), min(tied, 0.25)
    # The lower of the medians on each side, since a grid's step may change.
    usual = np.minimum(*(median_filter(gaps, 9, origin=side, mode="mirror") for side in (-4, 4)))
    return bool(np.mean(gaps < x * usual) > 0.25 * x)


def rounding_step(values: np.ndarray, counts: np.ndarray) -> float:
    """The typical gap from a repeated value to its nearest neighbour, or 0 if none repeats.

    Read as exact, ties are spikes of infinite density, and the evidence would chase them.
    """
    repeats = np.maximum(counts - 1, 0)
    if repeats.sum() < _FEW_TIES * counts.sum() or len(values) > _MAX_POINTS:
        return 0.0
    if are_copies(values, counts):
        return 0.0
    gaps = np.diff(values)
    nearest = np.minimum(np.append(gaps, np.inf), np.insert(gaps, 0, np.inf))
    order = np.argsort(nearest)
    return nearest[order[np.searchsorted(np.cumsum(repeats[order]), repeats.sum() * 0.499)]]


def cell_ends(values: np.ndarray, counts: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The interval that was rounded to each value.

    Where the values are well filled, their own gaps replace ``step``, since rounding to
    significant digits is coarser for large values. A lone long gap is just empty space.
    """
    gaps = np.diff(values)
    beside = np.pad(gaps, 1)
    local = np.minimum(gaps, np.maximum(np.maximum(beside[:-2], beside[2:]), step))
    fewer, more = np.sort([counts[:-1], counts[1:]], axis=0)
    widths = np.where((more >= 4) & (20 * fewer >= more), local, step)
    widths = np.where(more < 4, np.minimum(gaps, step), widths) * (step > 0)
    widths = np.pad(widths, 1, mode="edge")
    return values - widths[:-1] / 2, values + widths[1:] / 2


def as_cells(
    values: np.ndarray, counts: np.ndarray, step: float, support: Support
) -> Cells | Points:
    """Each value stands for the interval that was rounded to it."""
    if len(values) > _MAX_CELLS:
        # The cells are then far narrower than any feature of the series.
        return Points(support.link(values), counts)
    lower, upper = cell_ends(values, counts, step)
    if support.kind != "circle":
        lower, upper = np.maximum(lower, support.low), np.minimum(upper, support.high)
    # The series varies fastest where the data are densest, so those cells get the most nodes.
    sizes = np.clip(np.ceil(_NODES * counts / counts.sum()).astype(int), 2, 40)
    rules = {size: leggauss(size) for size in set(sizes.tolist())}
    points, rule = np.concatenate([rules[size] for size in sizes], axis=1)
    cell = np.repeat(np.arange(len(values)), sizes)
    rule = rule / 2
    nodes = support.link(lower[cell] + (upper - lower)[cell] * (points + 1) / 2)
    if len(values) < 4:
        # So few masses leave the shape free, so each count is spread evenly over its cell.
        return Points(nodes, counts[cell] * rule)
    log_rule = np.log(rule * (upper - lower)[cell]) - support.log_jacobian(nodes)
    ends = np.stack([lower, upper])
    return Cells(
        ends if support.kind == "circle" else support.link(ends), cell, nodes, log_rule, counts
    )


def as_points(t: np.ndarray, counts: np.ndarray, centre: float, scale: float) -> Points:
    """Sorted values as they are, or as the centroids of bins narrow in both rank and distance."""
    if len(t) <= _MAX_POINTS:
        return Points(t, counts)
    total = np.cumsum(counts)
    starts = [
        np.searchsorted(measure, np.linspace(measure[0], measure[-1], _MAX_POINTS // 3))
        for measure in (total, np.arcsinh((t - centre) / scale), np.clip(t, *t[[9, -10]]))
    ]
    first = np.unique(np.minimum(np.concatenate(starts), len(t) - 1))
    weights = np.add.reduceat(counts, first)
    return Points(centre + np.add.reduceat(counts * (t - centre), first) / weights, weights)
