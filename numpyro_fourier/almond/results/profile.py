"""Profile-likelihood intervals."""

import math
import warnings

import numpy as np

from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.protocol import Marginal, Value
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.optim import quasi_newton
from numpyro_fourier.almond.optim.analysis import Analysis, analyse, directions_of
from numpyro_fourier.almond.optim.boundaries import has_run_off, inwards, walk
from numpyro_fourier.almond.optim.newton_steps import newton_step
from numpyro_fourier.almond.optim.tolerances import ROUGH
from numpyro_fourier.almond.state.state import ConvergenceWarning

_GOAL = 0.02  # nats of error in each point, which moves an end by about 0.01 standard errors
_QUADRATIC = 0.15  # nats still to gain, which can be added without taking the step
_CLOSE = 0.12  # in the signed root of the deviance, from where the end is interpolated
_MAX_POINTS, _MAX_STEPS = 80, 12
_STRIDE = 1.5  # in a logarithm or logit


def _best_at(
    marginal: Marginal, free: np.ndarray, edges: np.ndarray, top: Value, rng: Rng
) -> tuple[float, Marginal, np.ndarray]:
    """The root of the deviance with the ``free`` params at their best, and where those are.

    ``edges`` are the directions of any that were near a boundary, which no gradient leads out of.
    """
    for direction in edges:
        here = marginal.value(rng, _GOAL)
        marginal = walk(here, inwards(marginal, direction), rng)[0].marginal
    if isinstance(marginal, Computed):
        for state in quasi_newton.climb(marginal, directions_of(marginal, free, rng), rng):
            marginal = state.marginal
        gain, best = 0.0, marginal.theta
    else:
        for _ in range(_MAX_STEPS):
            analysis = analyse(marginal, free, rng, ROUGH, only_if_near=True)
            if analysis.solution.gain < _QUADRATIC or not (stepped := newton_step(analysis, rng)):
                break
            marginal = stepped
        gain = min(analysis.solution.gain, _QUADRATIC)
        best = analysis.theta_at(analysis.solution.step * (gain < _QUADRATIC))
    loss = -marginal.value(rng, _GOAL).gain_over(top)[0] - gain
    return math.sqrt(2 * max(loss, 0.0)), marginal, best


def profile_end(
    analysis: Analysis, top: Value, j: int, sign: int, level: float, rng: Rng
) -> np.ndarray:
    """The params at which the profile of coordinate ``j`` has fallen to ``level`` on one side."""
    (basis, bounded, _), covariance = analysis.directions, analysis.solution.covariance
    direction, theta, marginal = sign * basis[:, j], top.marginal.theta, top.marginal
    free = basis.any(1) & (direction == 0)
    near = (analysis.solution.boundary | analysis.vague) & bounded & (np.arange(len(bounded)) != j)
    edges = basis.T[: len(bounded)][near]
    error = math.sqrt(covariance[j, j]) or 1 / analysis.information.scale[j]
    # The others follow as the covariance says, and later as they have been seen to.
    tangent = sign * basis @ covariance[j] / error**2 if covariance[j, j] else direction
    tangent = tangent - tangent @ edges.T @ edges
    close = _CLOSE / (4 if isinstance(marginal, Computed) else 1)
    longest = _STRIDE if bounded[j] else np.inf
    last, distance, inside, outside = (0.0, 0.0, theta), min(level * error, longest), 0.0, np.inf
    for _ in range(_MAX_POINTS):
        at = last[2] + (distance - last[0]) * tangent
        root, best = np.inf, at
        if np.isfinite(marginal.joint.evaluate(at, marginal.position).total).any():
            root, later, best = _best_at(marginal.at(at, rng), free, edges, top, rng)
            marginal = later if root < np.inf else marginal
        inside, outside = (distance, outside) if root < level else (inside, distance)
        slope = (root - last[1]) / (distance - last[0])
        guess = distance + (level - root) / slope if 0 < slope < np.inf else np.inf
        if (abs(root - level) < close and guess < np.inf) or outside - inside < 1e-3 * error:
            return theta + min(guess, outside) * direction
        if outside == np.inf and has_run_off(top, best, direction, error * (not bounded[j])):
            return np.where(direction != 0, sign * np.inf, theta)
        if np.isfinite(root):
            tangent, last = (best - last[2]) / (distance - last[0]), (distance, root, best)
        if outside == np.inf:
            # Where the profile is level, nothing is stepped over by going faster.
            distance = min(guess, distance + min(2 * distance, longest * (1 + (abs(slope) < 0.01))))
        else:
            distance = guess if inside < guess < outside else (inside + outside) / 2
    warnings.warn(
        "The profile is too noisy for one end of its interval to be found, so that end is NaN. "
        "Raise num_chains.",
        ConvergenceWarning,
        stacklevel=3,
    )
    return theta + np.nan
