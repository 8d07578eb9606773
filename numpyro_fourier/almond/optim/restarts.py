"""Points of a computed likelihood from which its gradient leads nowhere, and ways out of them."""

import functools
from dataclasses import replace

import numpy as np

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.marginal import prior
from numpyro_fourier.almond.marginal.computed import CHEAP, Computed
from numpyro_fourier.almond.marginal.importance import Importance
from numpyro_fourier.almond.marginal.protocol import Directions, Value
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.optim import cholesky, quasi_newton, tolerances
from numpyro_fourier.almond.optim.analysis import Analysis
from numpyro_fourier.almond.optim.boundaries import is_higher, scales_among, walk

_NO_SLOPE = 1e-3  # nats for a factor of e in a scale. In the data's units each row gives about 1
_FAR_OFF = 20.0  # the factor by which a scale is too small, beyond which climbing is unsafe
_ACCURATE = 0.1  # nats. A scale that runs off leaves any rule behind
_FALL = 1.0  # nats lost at e times a scale, which show that a climb will reach its maximum
_MOST_WALKS = 8
_WIDER = 4.0  # times a prior's scales, from which a climb comes down in a few steps
_CLEAR = 1.0  # a correlation of about 0.7, on its unconstrained scale
_ASIDE = 3.0  # complete-data standard errors, at which terms of fourth order have a gradient
# Each row that is fitted exactly gains a nat as its scale falls by e, or half for a variance.
_EXACT_SLOPE = 0.45
_TINY = 1e-8  # of the largest param: a scale that is worth looking into
_VANISHED = 1e-60  # whose square and reciprocal are still far from overflow


def _walked(marginal: Computed, direction: np.ndarray, rng: Rng) -> Computed:
    found = walk(marginal.value(rng, 1.0), direction, rng)[0].marginal
    assert isinstance(found, Computed)
    return found


def _soon_falls(marginal: Computed, direction: np.ndarray, rng: Rng) -> bool:
    """By the rule as it is, for a small part of what a walk's checked values cost."""
    costly = marginal.cost > CHEAP or marginal.joint.programs.is_large
    steps = (1.0, np.log(_FAR_OFF) - 0.5)[: 1 + costly]
    found = (marginal.at(marginal.theta + x * direction, rng).objective for x in steps)
    return any(x < marginal.objective - _FALL for x in found)


def in_the_datas_units(
    marginal: Computed, directions: Directions, rng: Rng, together: bool = True
) -> Computed:
    """Beside data in large units a scale of 1 has an enormous gradient, or as good as none.

    The first kind go first, since rounding hides all else while they last. Unless they go
    ``together``, one takes all the spread and may leave the others trapped near zero.
    """
    basis, huge = directions.basis[:, : directions.reported], _FAR_OFF**2 * marginal.joint.size
    if not (directions.bounded & (marginal.gradient @ basis > -_NO_SLOPE)).any():
        return marginal
    scales = scales_among(marginal, directions)

    slopes = marginal.gradient @ basis
    if steep := [j for j in np.argsort(-slopes) if scales[j] and slopes[j] > huge]:
        for direction in [basis[:, steep].sum(1)] if together else basis.T[steep[:_MOST_WALKS]]:
            marginal = _walked(marginal, direction, rng)
    slopes = marginal.gradient @ basis
    small = scales & (slopes > -_NO_SLOPE) & ((slopes < _NO_SLOPE) | together)
    for j in [j for j in np.argsort(-slopes) if small[j]][:_MOST_WALKS]:
        if slopes[j] >= _NO_SLOPE and _soon_falls(marginal, basis[:, j], rng):
            continue
        found = _walked(marginal, basis[:, j], rng)
        far = (found.theta - marginal.theta) @ basis[:, j] > np.log(_FAR_OFF)
        if slopes[j] < _NO_SLOPE or (far and found.error() < _ACCURATE):
            marginal = found
    return marginal


def of_the_prior(marginal: Computed, directions: Directions) -> tuple[np.ndarray, np.ndarray]:
    """The logarithms and logits that act through the latents' prior alone, and its scales."""
    axes = directions.basis[:, : directions.reported]
    bounded = axes[:, directions.bounded].any(1)
    direct = prior.direct(marginal.joint, marginal.theta, marginal.position, bounded)
    own = directions.bounded & ~axes[direct].any(0)
    return own, own & scales_among(marginal, directions)


def widened(marginal: Importance, directions: Directions) -> Importance | None:
    """With a wider prior that has no correlations.

    A prior that is too narrow often turns singular on its way up. Importance sampling's noise
    there hides the way out, and a climb from above avoids it.
    """
    theta, axes = marginal.theta, directions.basis[:, : directions.reported]
    own, scales = of_the_prior(marginal, directions)
    step = axes @ (own * np.where(scales, np.log(_WIDER), -theta @ axes))
    found = replace(marginal, renewal=None).nearby(theta + step).placed()
    return found if found.objective > -np.inf else None


def _climbed(
    start: Computed,
    directions: Directions,
    here: Value,
    rng: Rng,
    margin: float = tolerances.SAFE_GAIN,
) -> Value | None:
    if start.objective == -np.inf:
        return None
    for state in quasi_newton.climb(start, directions, rng):
        start = state.marginal
    there = start.value(rng)
    return there if is_higher(there, here, margin) else None


def _shrunk(marginal: Computed, directions: Directions, rng: Rng) -> Computed:
    """Under a scale that is far too large, locations drift until rounding hides the way back."""
    basis, scales = directions.basis, scales_among(marginal, directions)
    if (large := scales & (marginal.gradient @ basis < -1)).any():
        for direction in [basis @ large, *basis.T[large][:_MOST_WALKS]]:
            marginal = _walked(marginal, -direction, rng)
    return in_the_datas_units(marginal, directions, rng)


def from_other_starts(
    given: Computed, used: np.ndarray, analysis: Analysis, here: Value, rng: Rng
) -> Value | None:
    """A higher point than a singular one, to which the start that was ``used`` may have led."""
    directions, tried = analysis.directions, [used]
    if directions.has_nuisances or not analysis.solution.singular.any():
        return None
    singly = functools.partial(in_the_datas_units, together=False)
    for move in (singly, None, _shrunk):
        start = move(given, directions, rng) if move else given
        if all(abs(start.theta - x).max() > np.log(_FAR_OFF) for x in tried):
            tried.append(start.theta)
            if found := _climbed(start, directions, here, rng):
                return found
    return None


def off_a_saddle(analysis: Analysis, here: Value, rng: Rng) -> Value | None:
    """A higher point, from beside a singular one such as a mixture of equal components.

    The way up from there is curved, and is level to second order, so that only a climb finds it.
    """
    solution, directions, marginal = analysis.solution, analysis.directions, here.marginal
    if directions.has_nuisances or not (isinstance(marginal, Computed) and solution.flat.size):
        return None
    axes = (
        solution.flat / np.linalg.norm(solution.flat * analysis.information.scale, axis=1)[:, None]
    )
    mixed = np.random.default_rng(0).uniform(0.5, 1.0, len(axes))
    step = _ASIDE * mixed @ axes / np.linalg.norm(mixed)
    step /= max(1.0, abs(step[directions.bounded]).max(initial=0.0))
    return _climbed(marginal.at(analysis.theta_at(step), rng), directions, here, rng)


def mirrored(analysis: Analysis, here: Value, rng: Rng) -> Value | None:
    """A higher point, where correlations of the wrong sign or none hold their scale at zero."""
    solution, directions, marginal = analysis.solution, analysis.directions, here.marginal
    loose = directions.bounded & (solution.boundary | solution.singular | analysis.vague)
    if directions.has_nuisances or not (isinstance(marginal, Computed) and loose.sum() > 1):
        return None
    scales = scales_among(marginal, directions)
    if not (loose & scales).any():
        return None
    axes = directions.basis[:, : directions.reported].T
    now = axes[loose & ~scales] @ marginal.theta
    weak, uphill = abs(now) < _CLEAR, np.copysign(_CLEAR, axes[loose & ~scales] @ marginal.gradient)
    for sign in (1, -1)[: 1 + weak.any()]:  # beside so small a scale, the slope may be rounding
        start, moves = marginal, np.where(weak, sign * uphill, -now) - now
        for move in axes[loose & ~scales] * moves[:, None]:
            other = start.at(start.theta + move, rng)
            start = other if other.objective > marginal.objective - tolerances.SAFE_GAIN else start
        if start is marginal:
            continue
        for axis in axes[loose & scales][:_MOST_WALKS]:
            start = _walked(start, axis, rng)
        if found := _climbed(start, directions, here, rng, _NO_SLOPE):
            return found
    return None


def along_a_ridge(analysis: Analysis, here: Value, rng: Rng) -> Value | None:
    """A higher point, where the data fix little but a small scale times its correlation.

    In the Cholesky factor that ridge is straight.
    """
    directions, marginal = analysis.directions, here.marginal
    if (analysis.solution.singular & directions.bounded).sum() < 2:
        return None
    if not isinstance(marginal, Computed):
        return None
    path = list(cholesky.climb(marginal, directions, rng, guess=True))
    return _climbed(path[-1], directions, here, rng, _NO_SLOPE) if path else None


def collapsed(marginal: Computed, directions: Directions) -> np.ndarray | None:
    """Scales that still gain by shrinking, where rounding is all that is left of the residuals."""
    joint, theta, basis = marginal.joint, marginal.theta, directions.basis[:, : directions.reported]
    falling = directions.bounded & (marginal.gradient @ basis < -_EXACT_SLOPE) & (theta @ basis < 0)
    if not falling.any():
        return None
    largest = abs(joint.programs.space.entries(theta[None])[0]).max(initial=1.0)
    sizes = np.exp(np.where(falling, theta @ basis, np.inf))
    if not (tiny := sizes < _TINY * largest).any():
        return None
    # Within a few more steps, rounding would put a false maximum in the way.
    z, nudge = marginal.position[:1], 1 + epsilon() ** 0.7
    still, moved = joint.evaluate(
        np.array([theta, theta * nudge]), np.concatenate([z, z * nudge])
    ).total
    exact = abs(moved - still) > 1 or sizes.min() < _VANISHED
    return tiny if exact and (tiny := tiny & scales_among(marginal, directions)).any() else None
