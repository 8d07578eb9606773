"""Climbing a computed likelihood: BFGS within a trust region.

The matrix starts as an information, so that the steps follow the units of the data.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond import countdown
from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.marginal import choice
from numpyro_fourier.almond.marginal.computed import CHEAP, Computed
from numpyro_fourier.almond.marginal.protocol import Directions, Information
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.optim import tolerances
from numpyro_fourier.almond.optim.analysis import Analysis, penalties_of, with_score_squares

_LONGEST = 1.0  # step in a logarithm or logit, or twice that if the first half gains as promised
_FAR = 2.0  # nats gained for each param, after which old curvature is worthless
_FAR_FOR_EACH = 0.1  # and for each unit, on large data
# The share of its promise that a step must gain. A long one that gains less may have crossed to
# another maximum, such as the mirror image of a factor model.
_LEAST_SHARE, _FAR_SHARE = 0.01, 0.25
_RIDGE = 0.02  # a step's gain over its squared length, where complete data would give 0.5
_FEW = 16  # params, whose curvature costs no more than a step
_UNITS_FOR_EACH = 3  # param, from which the squares of their scores give its curvature
_TRIALS = 24  # each a quarter as long as the last
_DOUBLINGS = 6
_IDLE = 4  # steps running that gain nothing beyond rounding
_FLATTER = 0.1  # Powell's bound on how far one step may lower the curvature along it
_ILL_CONDITIONED = 1e13  # as the matrix becomes where a param runs off
_MOST_STEPS = 150  # and five for each param
# Steps in a logarithm or logit: one that changes nothing, and one that heads for a boundary.
_SETTLED, _OUTWARD = 1e-3, 0.2


class Curvature(NamedTuple):
    """The information in the coordinates is ``inv(axes @ inv(matrix) @ axes.T)``."""

    axes: np.ndarray  # of about one standard error each
    matrix: np.ndarray
    lengths: np.ndarray  # of the axes, in complete-data standard errors

    @staticmethod
    def of(information: np.ndarray, scale: np.ndarray) -> "Curvature":
        values, vectors = np.linalg.eigh(np.nan_to_num(information / np.outer(scale, scale)))
        lengths = np.maximum(abs(values), epsilon() ** 0.75) ** -0.5
        return Curvature(vectors * lengths / scale[:, None], np.eye(len(scale)), lengths)

    def step(self, gradient: np.ndarray, bounded: np.ndarray, radius: float) -> np.ndarray:
        """Newton's along the axes, damped until it is within the trust region."""
        logs, own, damping = self.axes[bounded], 0.0, 0.0
        while True:
            matrix = self.matrix + own * logs.T @ logs + np.diag(damping * self.lengths**2)
            step = np.linalg.solve(matrix, gradient)
            curvature = step @ gradient
            if (length := np.linalg.norm(step * self.lengths)) > radius:
                damping = max(
                    2 * damping, curvature / length**2 * (length / radius - 1) / 2 + damping
                )
            elif (length := abs(logs @ step).max(initial=0.0)) > _LONGEST:
                own = max(2 * own, curvature / np.sum((logs @ step) ** 2) * 1e-3)
            else:
                return step

    def updated(self, step: np.ndarray, change: np.ndarray) -> "Curvature":
        """After the gradient has fallen by ``change`` over ``step``."""
        expected = self.matrix @ step
        old, new = step @ expected, step @ change
        if new < _FLATTER * old:
            share = (1 - _FLATTER) * old / (old - new)
            change, new = share * change + (1 - share) * expected, _FLATTER * old
        matrix = self.matrix - np.outer(expected, expected) / old + np.outer(change, change) / new
        # Each axis keeps its own standard error, however wrong the first guess at that was.
        unit = np.sqrt(matrix.diagonal())
        matrix /= np.outer(unit, unit)
        usable = np.isfinite(matrix).all() and np.linalg.cond(matrix) < _ILL_CONDITIONED
        return Curvature(self.axes / unit, matrix, self.lengths / unit) if usable else self

    def errors(self) -> np.ndarray:
        """Columns of one standard error each, in the coordinates."""
        values, vectors = np.linalg.eigh(self.matrix)
        found = vectors / np.sqrt(np.maximum(values, epsilon()))
        # A step across a kink can make it seem that the data say more than complete data would.
        lengths = np.linalg.norm(found * self.lengths[:, None], axis=0) * len(values) ** 0.5
        return self.axes @ found / np.minimum(lengths, 1.0)


def curvature_of(analysis: Analysis) -> Curvature:
    found, bounded = analysis.information, analysis.directions.all_bounded
    # No flatter than its own error, nor a logarithm so flat that a step would leave the region.
    matrix = found.matrix.mean(0) + np.diag(found.matrix.std(0).diagonal() + bounded / 10)
    return Curvature.of(matrix, found.scale)


def measured(marginal: Computed, directions: Directions, squares: bool = False) -> Curvature:
    """From the complete data, or under a penalty or if asked from the scores' ``squares``."""
    complete = marginal.complete(directions)
    penalties = penalties_of(marginal, directions.basis)
    matrix = complete.shifted
    if marginal.joint.packing.num_units > 1 and (squares or any(x.matrix.any() for x in penalties)):
        # Complete data would say far more of a series' coefficients than the observed do.
        guess = Information(matrix[None], matrix[:1], complete.scale)
        matrix = with_score_squares(guess, marginal, directions.basis, penalties).matrix[0]
    # Absolute values come first, or what is added could cancel a negative eigenvalue.
    inverse = np.linalg.inv(Curvature.of(matrix, complete.scale).axes)
    return Curvature.of(inverse.T @ inverse + np.diag(complete.extra), complete.scale)


class Ascent(NamedTuple):
    marginal: Computed
    curvature: Curvature
    radius: float = np.inf  # of the trust region
    idle: int = 0
    fresh: bool = True  # whether the curvature was measured here


def _gradient(state: Ascent, directions: Directions) -> np.ndarray:
    return state.marginal.gradient @ directions.basis @ state.curvature.axes


def _is_finished(state: Ascent, directions: Directions, least: float) -> bool:
    gradient = _gradient(state, directions)
    step, marginal = np.linalg.solve(state.curvature.matrix, gradient), state.marginal
    logs = abs(state.curvature.axes @ step)[: directions.reported][directions.bounded]
    # A weak variance's curvature, and so the degrees of freedom, change by the share that it moves.
    weak = marginal.integration == "exact" and _SETTLED < logs.max(initial=0.0) < _OUTWARD
    cheap, gain = marginal.cost < CHEAP, gradient @ step / 2
    countdown.to_gain(gain)
    least = least or (tolerances.NO_GAIN if cheap or weak else tolerances.LITTLE_GAIN)
    return not least < gain < np.inf or state.idle >= _IDLE


def _step(state: Ascent, directions: Directions, rng: Rng) -> Ascent:
    """One step that gains, or else a state that is idle."""
    here, curvature, radius = state[:3]
    gradient, bounded = _gradient(state, directions), directions.all_bounded
    moves, rounding = directions.basis @ curvature.axes, 16 * epsilon() * abs(here.objective)
    distant = _FAR * (1 + len(gradient))
    if here.joint.programs.is_large:
        distant = max(distant, _FAR_FOR_EACH * here.joint.packing.num_units)
    for trial in range(_TRIALS):
        step = curvature.step(gradient, bounded, radius)
        promised = step @ (gradient - curvature.matrix @ step / 2)
        there = here.at(here.theta + moves @ step, rng)
        gain, length = there.objective - here.objective, np.linalg.norm(step * curvature.lengths)
        share = _FAR_SHARE if gain > distant else _LEAST_SHARE
        least = share * promised - rounding + max(there.rounding - here.rounding, 0.0)
        passing = directions.has_nuisances or here.lacks_points
        if least < gain < _RIDGE * length**2 and not passing:
            least += max(there.error() - here.error(), 0.0)  # or that alone would lead along it
        if gain > least and np.isfinite(there.gradient).all():
            break
        radius = float(length / 4)
        if promised < tolerances.NO_GAIN or trial == _TRIALS - 1:
            return state._replace(idle=_IDLE)
        if trial == 3 and not state.fresh and promised > tolerances.SAFE_GAIN:
            return Ascent(here, measured(here, directions), idle=state.idle + 1)
    far, ratio = gain > distant, gain / promised
    # Down an exponential, each of Newton's steps covers only a fixed distance.
    for _ in range(_DOUBLINGS if far and ratio > 1.15 else 0):
        if abs(curvature.axes[bounded] @ step).max(initial=0.0) > _LONGEST:
            break
        beyond = there.at(here.theta + 2 * moves @ step, rng)
        if not (beyond.objective > there.objective and np.isfinite(beyond.gradient).all()):
            break
        there, step = beyond, 2 * step
    radius = 4 * radius if ratio > 0.5 else radius
    if far and (len(step) <= _FEW or not 0.5 < ratio < 2):
        return Ascent(there, measured(there, directions), radius)
    curvature = curvature.updated(step, gradient - there.gradient @ moves)
    idle = state.idle + 1 if gain < rounding + tolerances.NO_GAIN / 10 else 0
    return Ascent(there, curvature, radius, idle, False)


def climb(
    marginal: Computed,
    directions: Directions,
    rng: Rng,
    curvature: Curvature | None = None,
    least: float = 0.0,
) -> Iterator[Ascent]:
    """The state after each step, until none is worth taking or promises the ``least`` gain."""
    if not directions.basis.size or not np.isfinite(marginal.gradient).all():
        return
    state = Ascent(marginal, curvature or measured(marginal, directions), fresh=not curvature)
    if not (marginal.theta @ directions.basis).all():
        # Zero is where kinks are put. NumPyro's Bernoulli has the wrong gradient at a logit of 0.
        moves = directions.basis @ state.curvature.axes
        nudge = epsilon() ** 0.5 * moves @ np.random.default_rng(0).standard_normal(moves.shape[1])
        state = state._replace(marginal=marginal.nearby(marginal.theta + nudge))
    yield state
    many = marginal.joint.packing.num_units > _UNITS_FOR_EACH * directions.basis.shape[1]
    for _ in range(_MOST_STEPS + 5 * directions.basis.shape[1]):
        if _is_finished(state, directions, least):
            return
        before, state = state.marginal, _step(state, directions, rng)
        state = state._replace(marginal=state.marginal.renewed())
        if many and not state.fresh and state.marginal.is_redrawn(before):
            # The gradient's change is then largely noise, which on a ridge leads BFGS astray.
            state = state._replace(curvature=measured(state.marginal, directions, True), fresh=True)
        yield state


def ascend(
    marginal: Computed,
    directions: Directions,
    rng: Rng,
    curvature: Curvature | None = None,
    least: float = 0.0,
) -> Iterator[Computed | None]:
    """As ``climb``, and then on with finer methods until one passes its check at its own maximum.

    The last is None if no method does.
    """
    while True:
        for state in climb(marginal, directions, rng, curvature, least):
            marginal, curvature = state[:2]
            yield marginal
        axes = directions.basis @ curvature.errors() if curvature else directions.basis[:, :0]
        if (later := choice.successor(marginal, axes)) is marginal:
            return
        yield later
        if later is None:
            return
        marginal = later
