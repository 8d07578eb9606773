"""Boundary and separation checks: whether the likelihood really falls away from the estimates."""

from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.marginal.protocol import Directions, Marginal, Value
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.optim.analysis import Analysis

_MANY = 4  # coordinates, from which one step in all of them saves looking along each
_LEVEL = 0.25  # nats lost at three standard errors, in place of 4.5, that count as none
_FAR_SHORT = 1.0  # nats gained at three standard errors, which show that a fit is unfinished
_CLIFF = 25.0  # nats lost at one standard error, in place of 0.5, that mean a curved ridge
_HIGHER = 0.01  # nats by which another point must win, beyond the noise
_STRIDE, _STRIDES = 1.5, 64  # in a logarithm or logit, enough to return from e^-80
_MAX_WALKS, _DOUBLINGS = 4, 3
_PERFECT = -0.01  # the log probability from which a row counts as predicted perfectly
_ENORMOUS = 1e10  # times the estimate, beyond which a param counts as infinite


class Findings(NamedTuple):
    analysis: Analysis  # with any curved ridge counted as singular
    infinite: np.ndarray  # the reported coordinates that run off
    higher: Value | None = None
    trapped: int | None = None  # the coordinate whose boundary was left to get there
    separated: bool = False  # whether rows that are predicted perfectly explain those that run off
    unbounded: np.ndarray | None = None  # scales, towards whose zero the likelihood has no limit


def _profiles(analysis: Analysis) -> tuple[np.ndarray, np.ndarray]:
    """The unbounded coordinates, and for each a step of one standard error that the rest follow."""
    chosen = np.flatnonzero(~analysis.directions.bounded)
    scale = analysis.information.scale
    block = (analysis.information.matrix.mean(0) / np.outer(scale, scale))[np.ix_(chosen, chosen)]
    values, vectors = np.linalg.eigh(block)
    covariance = vectors / np.maximum(abs(values), epsilon() ** 0.75) @ vectors.T
    steps = covariance / np.sqrt(covariance.diagonal())[:, None]
    return chosen, steps @ np.eye(len(scale))[chosen] / scale


def _is_quadratic(analysis: Analysis, chosen: np.ndarray, rng: Rng) -> bool:
    """Whether two standard errors along every eigenvector at once lose about what they should.

    Under separation some standard error is so huge that one way along it loses far more.
    """
    scale = analysis.information.scale
    block = (analysis.information.matrix.mean(0) / np.outer(scale, scale))[np.ix_(chosen, chosen)]
    values, vectors = np.linalg.eigh(block)
    step = np.zeros(len(scale))
    step[chosen] = 2 * vectors @ np.maximum(abs(values), epsilon()) ** -0.5 / scale[chosen]
    up, down = analysis.least_gains(np.array([step, -step]), rng) / (-2 * len(chosen))
    return bool(0.5 < min(up, down) and max(up, down) < 2)


def _separated(analysis: Analysis, here: Value, rng: Rng) -> np.ndarray:
    """Coordinates along which the likelihood falls on one side, and never on the other."""
    found = np.zeros(analysis.directions.reported, bool)
    chosen, steps = _profiles(analysis)
    if len(chosen) > _MANY and _is_quadratic(analysis, chosen, rng):
        return found

    def is_level(step: np.ndarray, level: float) -> bool:
        if analysis.least_gains(step[None], rng)[0] > -level:
            return True
        there = here.marginal.value_at(analysis.theta_at(step), rng, 0.05)
        return level >= _LEVEL and there.gain_over(here)[0] > -level

    def passes_a_peak(step: np.ndarray) -> bool:
        """As from a fit that stopped far short of an ordinary maximum."""
        near = here.marginal.value_at(analysis.theta_at(step), rng, 0.3)
        if not is_higher(near, here, _FAR_SHORT):
            return False
        far = near.marginal.value_at(analysis.theta_at(8 * step), rng, 0.3)
        return sum(far.gain_over(near)) < -_FAR_SHORT

    # Far out, standard errors are so huge that whole ones would overflow.
    for distance in (3.0, 3e-2, 3e-4):
        up, down = (analysis.least_gains(sign * distance * steps, rng) for sign in (1, -1))
        level = _LEVEL * (distance / 3) ** 2
        likely = (np.maximum(up, down) > -8 * level) & (np.minimum(up, down) < -10)
        for k in np.flatnonzero(likely & ~found[chosen]):
            step = distance * steps[k] * (1 if up[k] > down[k] else -1)
            level_twice = is_level(step, level) and is_level(2 * step, 4 * level)
            found[chosen[k]] = level_twice and not passes_a_peak(step)
        left = np.minimum(up, down) < -1e3
        chosen, steps = chosen[left], steps[left]
    return found


def _without_ridges(analysis: Analysis, here: Value, rng: Rng) -> Analysis:
    """Near a curved ridge, such as that of a product of params, the information is small, not 0."""
    while analysis.solution.least < 0.01:
        chosen, steps = _profiles(analysis)
        steps = steps[~analysis.solution.singular[chosen]]
        bound = np.maximum(analysis.least_gains(steps, rng), analysis.least_gains(-steps, rng))
        if not (bound < -_CLIFF).any():
            break
        ends = analysis.theta_at(np.outer([1, -1], steps[bound.argmin()]))
        if any(here.marginal.value_at(x, rng, 1.0).gain_over(here)[0] > -_CLIFF for x in ends):
            break
        before, analysis = analysis.solution, analysis.solved(floor=2 * analysis.solution.least)
        if analysis.marginal.integration == "importance":  # whose BHHH cannot show its own error
            error = max(before.mc_error, analysis.solution.mc_error)
            analysis = analysis._replace(solution=analysis.solution._replace(mc_error=error))
    return analysis


def is_higher(there: Value, here: Value, margin: float) -> bool:
    gain, noise = there.gain_over(here)
    return gain > margin + noise


def _further(here: Value, there: Value, rng: Rng) -> Value:
    """Double a step that has gained, for as long as that gains too."""
    for _ in range(_DOUBLINGS):
        beyond = there.marginal.value_at(2 * there.marginal.theta - here.marginal.theta, rng, 0.1)
        if not is_higher(beyond, there, _HIGHER):
            break
        there = beyond
    return there


def walk(here: Value, direction: np.ndarray, rng: Rng) -> tuple[Value, bool]:
    """The highest point along a line, and whether the likelihood falls beyond it."""
    best = there = here
    theta, stride = here.marginal.theta, _STRIDE / 3
    for _ in range(_STRIDES):
        theta = theta + stride * direction
        there = there.marginal.value_at(theta, rng, 0.01 if best is here else 0.3)
        best = there if is_higher(there, best, _HIGHER) else best
        gain, noise = there.gain_over(best)
        if gain < -1 - noise:
            return best, True
        # Short strides where the likelihood begins to change, so as not to step over a low peak.
        stride = _STRIDE if abs(gain) < _HIGHER / 5 + noise or best is there else _STRIDE / 3
        # Data may be in units that are themselves enormous.
        if best is not there and has_run_off(here, theta - _STRIDE * 6 * direction, direction):
            break
    return best, False


def has_run_off(here: Value, theta: np.ndarray, direction: np.ndarray, unit: float = 0.0) -> bool:
    """Whether a walk has gone as far as makes any difference. An unbounded one has a ``unit``."""
    if unit:
        return bool((theta - here.marginal.theta) @ direction > _ENORMOUS**0.5 * unit)
    space = here.marginal.joint.programs.space
    values, slopes = space.entries(np.array([here.marginal.theta, theta]), direction)
    size, (first, last) = abs(values[0][slopes[0] != 0]).max(initial=0.0), abs(slopes).max(1)
    return bool(last > _ENORMOUS * max(size, 1.0) or last < first / _ENORMOUS**0.5)


def scales_among(marginal: Marginal, directions: Directions) -> np.ndarray:
    """A scale's slope grows with it, and that of a probability or a correlation does not."""
    space, rows = marginal.joint.programs.space, directions.basis.T[: directions.reported]
    far = np.where(rows != 0, np.maximum(marginal.theta, 0.0) + 20, marginal.theta)
    return directions.bounded & (abs(space.entries(far, rows)[1]).max(1, initial=0.0) > 1)


def _scaled_up(analysis: Analysis, here: Value, rng: Rng) -> np.ndarray:
    """Params that run off together, as a slope and a scale do when the latents decide each row."""
    joint, theta = analysis.marginal.joint, analysis.marginal.theta
    solution, (basis, bounded, _) = analysis.solution, analysis.directions
    count = len(bounded)
    # The likelihood is flat in a scale that is huge, as well as in one that is near zero.
    vanished = solution.boundary & (theta @ basis[:, :count] < 0)
    vague = bounded & (solution.covariance.diagonal()[:count] > 0.25)
    loose = solution.singular | vague | (solution.boundary & ~vanished)
    discrete = all(site.counted for site in joint.sites.samples if site.kind == "observed")
    if not (discrete and any(site.counted for site in joint.sites.samples)):
        return np.zeros(count, bool)
    if here.likelihood.value > -_LEVEL:  # every row is fitted perfectly
        return ~bounded if not bounded.all() else bounded
    if not ((loose & bounded).any() and _has_perfect_rows(analysis.marginal)):
        return np.zeros(count, bool)
    scales = scales_among(analysis.marginal, analysis.directions) & ~vanished
    for chosen in (
        (loose & (scales | ~bounded), scales | ~bounded) if (loose & scales).any() else ()
    ):

        def gain(factor: float, chosen: np.ndarray = chosen) -> tuple[float, float]:
            x = np.where(bounded, np.log(factor), (factor - 1) * (theta @ basis[:, :count]))
            return here.marginal.value_at(
                theta + basis[:, :count] @ (x * chosen), rng, 0.05
            ).gain_over(here)

        if sum(gain(5.0)) > -_HIGHER and any(sum(gain(x)) < -1 for x in (0.1, 1e-3, 1e-6)):
            return chosen
    return np.zeros(count, bool)


def _has_perfect_rows(marginal: Marginal) -> bool:
    joint = marginal.joint
    terms = joint.evaluate(marginal.theta, marginal.position[:1], terms=True).terms or {}
    return any(
        bool(joint.sites.discrete) or ((x > _PERFECT) & ((x != 0) | (not site.masked))).any()
        for site in joint.sites.samples
        if site.counted and (x := terms[site.name]).size
    )


def _running_off(analysis: Analysis, infinite: np.ndarray) -> Findings:
    solution, linked = analysis.solution, not analysis.directions.bounded[infinite].all()
    if linked and _has_perfect_rows(analysis.marginal):
        return Findings(analysis, infinite, separated=True)
    if not (linked and any(site.inflated for site in analysis.marginal.joint.sites.samples)):
        return Findings(analysis, infinite)
    # An inflation of zero is the end of its range, on whatever scale the model declares it.
    kept = np.pad(~infinite, (0, len(solution.step) - len(infinite)), constant_values=True)
    solution = solution._replace(
        covariance=solution.covariance * np.outer(kept, kept),
        boundary=solution.boundary | infinite,
        singular=solution.singular & ~infinite,
        rank=solution.rank + int((solution.singular & infinite).sum()),
    )
    return Findings(analysis._replace(solution=solution), np.zeros_like(infinite))


def inwards(marginal: Marginal, direction: np.ndarray) -> np.ndarray:
    """That is where the param changes faster, unless it is huge and at its other end."""
    space, theta = marginal.joint.programs.space, marginal.theta
    slopes = abs(space.entries(theta + np.outer([1, -1], direction), direction)[1]).max(1)
    return direction * (1 if slopes[0] > slopes[1] or slopes[0] == 0 > theta @ direction else -1)


def check_boundaries(analysis: Analysis, here: Value, rng: Rng, climb: bool = True) -> Findings:
    """Look for params that run off, and unless told not to ``climb``, for a higher point."""
    if not analysis.directions.basis.size:
        return Findings(analysis, np.zeros(0, bool))
    infinite = _separated(analysis, here, rng) | _scaled_up(analysis, here, rng)
    if infinite.any():
        return _running_off(analysis, infinite)
    analysis = _without_ridges(analysis, here, rng)
    if not climb:
        return Findings(analysis, infinite)
    solution, directions = analysis.solution, analysis.directions
    # A network can always fit a little more of the noise.
    for step in solution.suspects[: 0 if directions.projected else _MAX_WALKS]:
        for multiple in (1.0, -1.0, 0.25, -0.25):
            there = here.marginal.value_at(analysis.theta_at(multiple * step), rng, 0.02)
            if is_higher(there, here, 5 * _HIGHER):
                return Findings(analysis, infinite, _further(here, there, rng))

    # Near zero a scale's gradient vanishes whether or not zero is best, so look further out.
    doubtful = solution.boundary | (
        solution.singular & directions.bounded & (not solution.absorbed)
    )
    may_run_off = solution.boundary & scales_among(analysis.marginal, directions)
    for j in np.flatnonzero(doubtful)[:_MAX_WALKS]:
        direction = inwards(analysis.marginal, directions.basis[:, j])
        best, falls = walk(here, direction, rng)
        if may_run_off[j] and not falls and walk(here, -direction, rng)[1]:
            infinite[j] = True
        elif best is not here:
            return Findings(analysis, infinite, best, int(j))
    return Findings(analysis, infinite)
