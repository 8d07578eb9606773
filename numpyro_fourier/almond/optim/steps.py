"""Newton's step on the marginal likelihood, checked against the likelihood itself."""

import numpy as np

from numpyro_fourier.almond.marginal.langevin import grids
from numpyro_fourier.almond.marginal.langevin.likelihood import height, height_at
from numpyro_fourier.almond.mcmc import draws
from numpyro_fourier.almond.mcmc.draws import Chains, Rng
from numpyro_fourier.almond.optim import smoothness, verdict
from numpyro_fourier.almond.optim.analysis import SETTLED, Analysis, by_quadrature
from numpyro_fourier.almond.optim.surroundings import least_gains

SAFE_GAIN = 0.05  # nats promised by a step that is too short to need a check
SETTLED_GAIN = 0.03  # nats that the nuisances may still gain
# A step along a curved ridge leaves it, and may lose this many nats that the next one regains.
_DIP = 0.3
_DAMPINGS = (0.0, 1e-3, 0.01, 0.1, 1.0, 10.0)  # shares of the complete-data information
_FLATTEST = 1e-4  # likewise
_STEPS_ON_A_GRID = 100
_AT_RISK = 1.0  # nats that an unchecked step may lose by a bound, which overstates it many times


def is_safe(analysis: Analysis, step: np.ndarray) -> bool:
    """A step that is short in standard errors may yet be long where the likelihood seems flat."""
    return bool(least_gains(analysis, step[None])[0] > -_AT_RISK)


def newton_step(
    analysis: Analysis, rng: Rng, search: smoothness.Search | None = None
) -> Chains | None:
    """The chains after Newton's step, or part of it, or None if every part tried loses."""
    chains, solution = analysis.chains, analysis.solution
    if analysis.grid and (found := _on_grid(analysis, analysis.grid, search)):
        return draws.moved(found, found.theta, rng)
    if solution.gain < SAFE_GAIN and not analysis.penalties and is_safe(analysis, solution.step):
        return draws.moved(chains, analysis.theta_at(solution.step), rng)
    goal = max(0.1, solution.gain / 8)
    here = height(chains, rng, goal)
    for share in (1.0, 0.4, 0.1, 0.02):
        there = height_at(chains, analysis.theta_at(share * solution.step), rng, goal)
        if sum(there.gain_over(here)) > -_DIP * share**2:
            return there.chains
    return None


def _corrected(analysis: Analysis, extra: np.ndarray, damping: float) -> np.ndarray:
    """The step under Fisher's information, plus what the steps so far have shown it to miss."""
    information, solution = analysis.information, analysis.solution
    scale, bounded = information.moving.scale, analysis.directions.all_bounded
    values, vectors = np.linalg.eigh((information.matrix.mean(0) + extra) / np.outer(scale, scale))
    values = np.maximum(abs(values), _FLATTEST) + damping
    step = vectors / values @ vectors.T @ (information.gradient.mean(0) / scale) / scale
    step[: len(solution.boundary)][solution.boundary] = solution.step[: len(solution.boundary)][
        solution.boundary
    ]
    return step / max(1.0, abs(step[bounded]).max(initial=0.0))


def _secant(extra: np.ndarray, step: np.ndarray, before: Analysis, after: Analysis) -> np.ndarray:
    """Dennis, Gay and Welsch's update of the part of the information that Fisher's lacks."""
    change = before.information.gradient.mean(0) - after.information.gradient.mean(0)
    if not change @ step > 0:
        return extra
    missed = change - after.information.matrix.mean(0) @ step
    extra = extra * min(1.0, abs(missed @ step) / max(abs(step @ extra @ step), 1e-300))
    residual, change = missed - extra @ step, change / (change @ step)
    return (
        extra + np.outer(residual, change) + np.outer(change, residual - (residual @ step) * change)
    )


def _on_grid(
    analysis: Analysis, grid: grids.Grid, search: smoothness.Search | None
) -> Chains | None:
    """Several steps, for as long as one grid serves, since those need no new chains."""
    grid, level, found = grids.reweighted(analysis.chains, grid.first(2)), 0, None
    extra = 0 * analysis.solution.covariance
    for _ in range(_STEPS_ON_A_GRID):
        while level < len(_DAMPINGS):
            step = _corrected(analysis, extra, _DAMPINGS[level])
            chains = analysis.chains._replace(theta=analysis.theta_at(step))
            tried = grids.reweighted(chains, grid)
            if tried.objective > grid.objective - SETTLED_GAIN / 10:
                break
            level += 1
        else:
            break
        found, grid, level, before = chains, tried, max(0, level - 1), analysis
        if not grid.fine:
            break
        penalties, moving = [x.after(step) for x in before.penalties], before.information.moving
        analysis = by_quadrature(chains, before.directions, moving, penalties, grid.first(1))
        extra = _secant(extra, step, before, analysis)
        if search and (changed := search.retuned(analysis)):
            analysis, grid, found = changed, grids.reweighted(changed.chains, grid), changed.chains
        elif not verdict.still_to_go(analysis, SETTLED / 2, SETTLED_GAIN / 2):
            break
    return found
