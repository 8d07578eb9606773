"""Posteriors of one-dimensional units as weighted points, far less noisy than a chain's draws."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from numpyro_fourier.almond.backend import finite
from numpyro_fourier.almond.report.draws import Chains, Rng
from numpyro_fourier.almond.report.importance import fit_proposal, log_sums

_NUMBERS, _FINEST = 2**24, 8192
# A mean over a grid is biased by about the variance of its sum of weights. Over all units, that may
# come to this many standard errors.
_BIAS = 0.003


class Grid(NamedTuple):
    """Arrays of shape (groups, points, units). Each group and unit has its own random shift."""

    points: np.ndarray
    log_proposal: np.ndarray
    weights: np.ndarray
    objective: float  # the log-likelihood less the penalty, up to a constant
    fine: bool  # whether the groups agree


def weighted(chains: Chains, points: np.ndarray, log_proposal: np.ndarray) -> Grid:
    """The grid of these points at the chains' params."""
    found = chains.joint.evaluate(chains.theta, points.reshape(-1, points.shape[2], 1))
    units = np.where(found.units < np.inf, found.units, -np.inf).reshape(points.shape)
    totals, counts = log_sums((units - log_proposal).swapaxes(0, 1))[0], found.weights[0]
    here = chains.joint.evaluate(chains.theta, chains.position[:1])
    objective = totals.mean(0) @ counts + here.total[0] - here.units[0] @ counts
    fine = totals.var(0, ddof=1) @ counts / counts.sum() ** 0.5 < _BIAS
    weights = np.exp(units - log_proposal - totals[:, None])
    return Grid(points, log_proposal, weights, float(objective), bool(fine))


def fit_grid(chains: Chains, groups: int, size: int, rng: Rng) -> Grid | None:
    """Of at least ``size`` points. None if that is too costly, or not for smooth scalars."""
    _, units, dim = chains.position.shape
    if not units or dim > 1 or not chains.joint.structure.smooth:
        return None
    finest = min(_FINEST, _NUMBERS / (groups * units))
    if size > finest or not (proposal := fit_proposal(chains, rng)).complete:
        return None
    while size <= finest:
        levels = (np.arange(size)[:, None, None] + rng.random((groups, 1, units, 1))) / size
        z, log_proposal = proposal.at(levels)
        if (grid := weighted(chains, z[..., 0], log_proposal)).fine:
            return grid
        size *= 2
    return None


def stratified(grid: Grid, count: int, rng: Rng) -> Iterator[np.ndarray]:
    """Batches of shape (groups, count, units, 1), with one draw from each slice of a posterior.

    Later batches fall between the earlier ones.
    """
    groups, _, units = grid.points.shape
    # Every group and unit has a stretch of its own on one ascending line.
    offsets = 2 * np.arange(groups * units).reshape(groups, units, 1)
    line, points = (grid.weights.cumsum(1).mT + offsets).ravel(), grid.points.mT.ravel()
    sobol, shifts = qmc.Sobol(1, scramble=False), rng.random(offsets.shape)
    while True:
        levels = (np.arange(count) + (shifts + sobol.random(1)) % 1) / count * (1 - 1e-8)
        places = np.searchsorted(line, levels + offsets)
        # Shuffled, so that the units of one draw are independent.
        yield points[rng.permuted(places, axis=2)].mT[..., None]


def unit_scores(chains: Chains, grid: Grid, basis: np.ndarray) -> np.ndarray:
    """The gradient of each unit's log marginal likelihood, of shape (groups, directions, units)."""
    joint, counts, found = chains.joint, chains.weights, []
    for points, weights in zip(grid.points, grid.weights, strict=True):
        scores = joint.unit_scores(chains.theta, points[..., None], basis.T)
        found.append(np.einsum("npu,nu->pu", finite(scores), weights) / counts)
    return np.array(found)
