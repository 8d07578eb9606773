"""Posteriors of one-dimensional units as weighted points, far less noisy than a chain's draws."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from numpyro_fourier.almond.backend import finite
from numpyro_fourier.almond.marginal.langevin.importance import fit_proposal, log_sums
from numpyro_fourier.almond.marginal.tables import Table, tabulate
from numpyro_fourier.almond.mcmc.draws import Chains, Rng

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
    table: Table | None = None
    rest: np.ndarray | None = None  # the log density less the prior, if the params leave it alone

    def first(self, groups: int) -> "Grid":
        names = ("points", "log_proposal", "weights") + ("rest",) * (self.rest is not None)
        return self._replace(**{name: getattr(self, name)[:groups] for name in names})


def _log_density(chains: Chains, points: np.ndarray) -> np.ndarray:
    found = chains.joint.evaluate(chains.theta, points.reshape(-1, points.shape[2], 1))
    return np.where(found.units < np.inf, found.units, -np.inf).reshape(points.shape)


def _weighted(
    chains: Chains, points: np.ndarray, log_proposal: np.ndarray, units: np.ndarray
) -> Grid:
    here = chains.joint.evaluate(chains.theta, chains.position[:1])
    totals, counts = log_sums((units - log_proposal).swapaxes(0, 1))[0], here.weights[0]
    objective = totals.mean(0) @ counts + here.total[0] - here.units[0] @ counts
    fine = totals.var(0, ddof=1) @ counts / counts.sum() ** 0.5 < _BIAS
    weights = np.exp(units - log_proposal - totals[:, None])
    return Grid(points, log_proposal, weights, float(objective), bool(fine))


def reweighted(chains: Chains, grid: Grid) -> Grid:
    """The same points at the chains' params."""
    if grid.table and grid.rest is not None:
        units = grid.rest + grid.table.log_prior(chains, len(grid.points))
    else:
        units = _log_density(chains, grid.points)
    return _weighted(chains, *grid[:2], units)._replace(table=grid.table, rest=grid.rest)


def with_table(chains: Chains, grid: Grid, basis: np.ndarray, scale: np.ndarray) -> Grid:
    table = tabulate(chains, grid.points, grid.weights, basis, scale)
    if not (table and table.covered.all()):
        return grid._replace(table=table)
    # Each unit's total is left out, which changes the objective by a constant.
    rest = np.log(grid.weights) + grid.log_proposal - table.log_prior(chains, len(grid.points))
    return grid._replace(table=table, rest=np.where(rest < np.inf, rest, -np.inf))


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
        grid = _weighted(chains, z[..., 0], log_proposal, _log_density(chains, z[..., 0]))
        if grid.fine:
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


def resampled(chains: Chains, grid: Grid, steps: np.ndarray, rng: Rng) -> np.ndarray:
    """A draw of every unit after each row of steps, in params that only the shared prior reads."""
    assert grid.table and grid.rest is not None
    likelihood, table = grid.rest - grid.log_proposal, grid.table
    # With the points on the last axis, along which sums are far quicker.
    likelihood = np.exp(likelihood - likelihood.max(1, keepdims=True)).mT.copy()
    nearest, found = (table.left + (table.share > 0.5)).mT.copy(), []
    groups = rng.integers(len(grid.points), size=len(steps))
    for k, density in zip(groups, table.densities(chains, steps), strict=True):
        sums = (density.take(nearest[k]) * likelihood[k]).cumsum(1)
        places = (sums >= sums[:, -1:] * rng.random((len(sums), 1))).argmax(1, keepdims=True)
        found.append(np.take_along_axis(grid.points[k].T, places, 1))
    return np.stack(found)


def unit_scores(chains: Chains, grid: Grid, basis: np.ndarray) -> np.ndarray:
    """The gradient of each unit's log marginal likelihood, of shape (groups, directions, units)."""
    found = np.zeros((len(grid.points), basis.shape[1], grid.points.shape[2]))
    others = ~grid.table.covered if grid.table else np.ones(basis.shape[1], bool)
    if grid.table:
        found[:, ~others] = grid.table.scores(chains, basis, grid.weights)
    for k, points in enumerate(grid.points if others.any() else ()):
        scores = chains.joint.unit_scores(chains.theta, points[..., None], basis.T[others])
        found[k, others] = np.einsum("npu,nu->pu", finite(scores), grid.weights[k]) / chains.weights
    return found
