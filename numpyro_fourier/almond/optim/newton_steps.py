"""Newton's step on the marginal likelihood, checked against the likelihood itself."""

import numpy as np

from numpyro_fourier.almond.marginal.protocol import Marginal
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.optim.analysis import Analysis
from numpyro_fourier.almond.optim.tolerances import SAFE_GAIN

# A step along a curved ridge leaves it, and may lose this many nats that the next one regains.
_DIP = 0.3
_AT_RISK = 1.0  # nats that an unchecked step may lose by a bound, which overstates it many times


def _is_safe(analysis: Analysis, step: np.ndarray, rng: Rng, at_risk: float = _AT_RISK) -> bool:
    """A step that is short in standard errors may yet be long where the likelihood seems flat."""
    return bool(analysis.least_gains(step[None], rng)[0] > -at_risk)


def newton_step(analysis: Analysis, rng: Rng) -> Marginal | None:
    """After Newton's step, or part of it, or None if every part tried loses."""
    marginal, step, gain = analysis.marginal, analysis.solution.step, analysis.solution.gain
    if not analysis.penalties and _is_safe(
        analysis, step, rng, _AT_RISK if gain < SAFE_GAIN else _DIP
    ):
        return marginal.at(analysis.theta_at(step), rng)
    goal = max(0.1, gain / 8)
    here = marginal.value(rng, goal)
    for share in (1.0, 0.4, 0.1, 0.02):
        there = marginal.value_at(analysis.theta_at(share * step), rng, goal)
        if sum(there.gain_over(here)) > -_DIP * share**2:
            return there.marginal
    return None


def last_step(analysis: Analysis, rng: Rng) -> np.ndarray:
    """The params after a step that is too short to change the information."""
    step = analysis.solution.step.copy()
    step[: analysis.directions.reported][analysis.solution.boundary] = 0.0
    safe = analysis.solution.gain < 4 * SAFE_GAIN and _is_safe(analysis, step, rng)
    return analysis.theta_at(step * safe)
