"""From the evidence lower bound to the likelihood itself, by importance sampling.

The approximation is the proposal. Its log weights are sums of very many small terms, so they are
nearly normal, and their variance says how much work an estimate takes.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from numpyro_fourier.almond.countdown import counted
from numpyro_fourier.almond.joint import standard_normal
from numpyro_fourier.almond.marginal.collapsed.bound import Bound
from numpyro_fourier.almond.mcmc.draws import Rng

MOST_VARIANCE = 60.0  # of the log weights, past which the approximation is no guide
_FEWEST = 16  # draws, for a variance
_PLAIN = 1.5  # the variance up to which weights need no annealing
_USUAL_WORK = 128  # draws, past which only an error above `_ROUGH` nats is worth more
_ROUGH = 0.3
_MOST_DRAWS = 256  # for a gradient
_UNNOTICED = 5e-4  # that variance for each latent, at which its sd is off by about 1%
_MOVES = 2
_LEAP = 8.0  # the variance for which one leapfrog step a move is mostly accepted


class Point(NamedTuple):
    x: np.ndarray
    log_weight: float
    slope: np.ndarray  # of that in x
    score: np.ndarray  # and in the params and the vector


def _at(bound: Bound, x: np.ndarray, slopes: bool = True) -> Point:
    outer, jacobians = bound.frame.mapped(bound.vector, x[None])
    inner = bound.given(outer[0])
    found = inner.value + jacobians[0] - standard_normal(x).sum()
    if not slopes:
        return Point(x, found, x[:0], x[:0])
    by_vector, by_x = bound.frame.pulled(bound.vector, x[None], inner.gradients[1][None])
    return Point(x, found, by_x[0] + x, np.r_[inner.gradients[0], by_vector[0]])


def _drawn(bound: Bound, count: int, rng: Rng, slopes: bool) -> list[Point]:
    size = len(bound.slots.outer)
    return [_at(bound, rng.standard_normal(size), slopes) for _ in counted(range(count), "draws")]


def _moved(bound: Bound, here: Point, power: float, steps: int, rng: Rng) -> Point:
    """A quarter turn of Hamiltonian Monte Carlo that is exact for the proposal (Shahbaba, 2014)."""

    def energy(point: Point, momentum: np.ndarray) -> float:
        return (point.x @ point.x + momentum @ momentum) / 2 - power * point.log_weight

    there, angle, p = here, math.pi / 2 / steps, rng.standard_normal(len(here.x))
    before, kick, cos, sin = energy(here, p), power * angle / 2, math.cos(angle), math.sin(angle)
    for _ in range(steps):
        p = p + kick * there.slope
        there, p = _at(bound, cos * there.x + sin * p), cos * p - sin * there.x
        p = p + kick * there.slope
    return there if before - energy(there, p) > -rng.exponential() else here


def _steps(variance: float) -> int:
    return max(1, math.ceil((variance / _LEAP) ** 0.25))


def drawn(bound: Bound, variance: float, rng: Rng) -> np.ndarray:
    """Outer latents from the approximation, moved to the posterior if that is noticeably other."""
    x = rng.standard_normal(len(bound.slots.outer))
    if variance > _UNNOTICED * len(x):
        here = _at(bound, x)
        for _ in range(_MOVES):
            here = _moved(bound, here, 1.0, _steps(variance), rng)
        x = here.x
    return bound.frame.mapped(bound.vector, x[None])[0][0]


def _annealed(bound: Bound, variance: float, rng: Rng) -> float:
    """One log weight of Neal's (2001) annealed importance sampling, with a variance of about 1."""
    stages, steps = math.ceil(variance), _steps(variance)
    logs = [(here := _at(bound, rng.standard_normal(len(bound.slots.outer)))).log_weight]
    for k in range(1, stages):
        logs.append((here := _moved(bound, here, k / stages, steps, rng)).log_weight)
    return float(np.mean(logs))


def _mean(logs: list[float]) -> tuple[float, float]:
    """The log of the mean weight, and its error. Few draws may miss the large weights."""
    weights = special.softmax(logs) * len(logs)
    variance = max(weights.var(ddof=1), np.expm1(min(np.var(logs, ddof=1), MOST_VARIANCE)))
    return special.logsumexp(logs) - math.log(len(logs)), math.sqrt(variance / len(logs))


def log_likelihood(bound: Bound, goal: float, checked: bool) -> tuple[float, float]:
    """With its standard error. Unless ``checked`` and found good, the bound stands for it."""
    rng = np.random.default_rng(0)
    logs = [x.log_weight for x in _drawn(bound, _FEWEST, rng, False)]
    if not ((variance := float(np.var(logs, ddof=1))) < 2 * MOST_VARIANCE and checked):
        error = abs(float(np.mean(logs)) - bound.value) + variance / 2
        return bound.value, float(np.fmin(error, MOST_VARIANCE))
    work = 1 if variance < _PLAIN else 3 * math.ceil(variance)

    def more(count: int) -> list[float]:
        if work == 1:
            return [x.log_weight for x in _drawn(bound, count, rng, False)]
        return [_annealed(bound, variance, rng) for _ in counted(range(count), "annealed draws")]

    logs = logs if work == 1 else more(_FEWEST)
    while (error := _mean(logs)[1]) > (goal if len(logs) * work < _USUAL_WORK else _ROUGH):
        if error < goal or len(logs) >= 4 * _MOST_DRAWS:
            break
        logs += more(len(logs) // 2)
    return _mean(logs)


def scores(bound: Bound, slopes: np.ndarray, axes: np.ndarray, goal: float) -> tuple | None:
    """Rows whose mean is the likelihood's gradient, to ``goal`` along each of ``axes`` if it can.

    That is the gradient of the log weights' mean plus half their variance, as the vector follows.
    With the rows comes that variance.
    """
    rng, points = np.random.default_rng(0), list[Point]()
    while True:
        points += _drawn(bound, max(_FEWEST, len(points)), rng, True)
        logs = np.array([x.log_weight for x in points])
        if not logs.var() < MOST_VARIANCE:
            return None
        rows = np.array([x.score for x in points]) @ np.c_[np.eye(len(slopes)), slopes].T
        rows += (rows - rows.mean(0)) * (logs - logs.mean())[:, None] * len(logs) / (len(logs) - 1)
        noise = (rows @ axes).std(0).max(initial=0.0) / math.sqrt(len(rows))
        if not noise > goal or len(rows) >= _MOST_DRAWS:
            return rows, float(logs.var(ddof=1))
