"""The maximiser: a state, a step, and a stopping rule.

Once the params are near, each round measures the information and the gradient, and steps by them.
At a stop the boundaries are checked, and the search goes on if they show a higher point.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.langevin.likelihood import Langevin
from numpyro_fourier.almond.marginal.protocol import GOAL, Marginal, Value
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing
from numpyro_fourier.almond.optim import restarts, smoothness, stages, tolerances, verdict
from numpyro_fourier.almond.optim.analysis import Analysis, analyse, by_score_squares, directions_of
from numpyro_fourier.almond.optim.approach import Approach
from numpyro_fourier.almond.optim.boundaries import Findings, check_boundaries
from numpyro_fourier.almond.optim.newton_steps import last_step, newton_step
from numpyro_fourier.almond.optim.quasi_newton import curvature_of
from numpyro_fourier.almond.optim.tolerances import Distance, Goal

_ROUNDS_A_RESTART = 5


class Stop(Enum):
    SETTLED = "the estimates have settled"
    NO_NEARER = "the estimates are near, and further steps bring them no nearer"
    STALLED = "no step gains"
    UNBOUNDED = "the likelihood has no maximum"
    OUT_OF_STEPS = "max_steps is reached"


class Search(NamedTuple):
    analysis: Analysis
    goal: Goal
    retuned: bool = False  # whether the analysis is under a smoothness that has just been changed
    rounds: int = 0
    setbacks: int = 0  # steps that gained nothing
    tolerable: int = 0  # rounds that ended near the maximum


class Maximum(NamedTuple):
    """What is known at the estimates."""

    findings: Findings
    here: Value
    chains: Chains
    mixing: Mixing
    stop: Stop | None = None


def stopping_reason(
    search: Search, settled: Distance, steps_left: int, confirm: bool
) -> Stop | None:
    """None to go on. With ``confirm``, a gradient too noisy to show convergence is a reason to."""
    analysis = search.analysis
    noisy = confirm and search.goal.effort < tolerances.MOST_EFFORT
    if not (search.retuned or (noisy and verdict.is_unconfirmed(analysis))):
        if not analysis.is_beyond(settled):
            return Stop.SETTLED
        if search.tolerable > tolerances.PATIENCE:
            return Stop.NO_NEARER
    if steps_left <= 0:
        return Stop.OUT_OF_STEPS
    stalled = search.setbacks > tolerances.MAX_SETBACKS or search.rounds >= tolerances.MAX_ROUNDS
    return Stop.STALLED if stalled else None


class _Maximiser:
    """A ``refit`` is for data that are simulated, and skips the checks of chains."""

    def __init__(self, approach: Approach, refit: bool) -> None:
        self.approach, self.refit, self.rng = approach, refit, approach.rng
        self.progress = approach.progress

    def settled(self, marginal: Marginal) -> Distance:
        if not self.approach.newton:
            return tolerances.SETTLED_BY_AVERAGING
        if marginal.lacks_points:
            return tolerances.TOLERABLE  # about their noise, and each round is costly
        computed = isinstance(marginal, Computed)
        return tolerances.SETTLED_BY_COMPUTING if computed else tolerances.SETTLED_BY_NEWTON

    def analysed(self, marginal: Marginal, goal: Goal, only_if_near: bool = False) -> Analysis:
        gain = self.approach.recent_gain
        found = analyse(marginal, self.progress.state.free, self.rng, goal, only_if_near)
        return found if gain is None else found.gaining(gain)

    def examined(self, marginal: Marginal, goal: Goal, before: Search | None = None) -> Search:
        self.progress.phase("standard errors")
        free, going, analysis = self.progress.state.free, self.approach.steps_left > 0, None
        rounds, setbacks, tolerable = before[3:] if before else (0, 0, 0)
        going &= rounds < tolerances.MAX_ROUNDS and setbacks <= tolerances.MAX_SETBACKS
        if isinstance(marginal, Computed) and smoothness.is_chosen(marginal.joint) and going:
            choosing = by_score_squares(marginal, directions_of(marginal, free, self.rng))
        else:
            choosing = analysis = self.analysed(marginal, goal, going)
        if going and (changed := self.approach.smoothing.retuned(choosing)):
            self.approach.set_strengths(changed.marginal.joint.programs.strengths)
            return Search(changed, goal, True, rounds, setbacks)
        if not analysis and before and before.retuned and isinstance(marginal, Computed):
            marginal = self.approach.by_climbing(marginal, curvature_of(choosing))
        analysis = analysis or self.analysed(marginal, goal)
        tolerable += not analysis.is_beyond(tolerances.TOLERABLE)
        return Search(analysis, goal, False, rounds, setbacks, tolerable)

    def step(self, search: Search) -> Search:
        analysis, goal, approach = search.analysis, search.goal, self.approach
        if not (search.retuned or analysis.is_beyond(self.settled(analysis.marginal))):
            goal = goal._replace(effort=2 * goal.effort)
        marginal: Marginal | None = None
        if approach.newton and isinstance(start := analysis.marginal, Computed):
            if search.retuned:
                marginal = approach.unchecked(
                    start, self.progress.state.free, curvature_of(analysis)
                )
            else:
                marginal = approach.by_climbing(start, curvature_of(analysis))
            failed = not search.retuned and (marginal.theta == start.theta).all()
        else:
            marginal = newton_step(analysis, self.rng) if approach.newton else None
            failed = approach.newton and not marginal
            marginal = approach.record(marginal) if marginal else approach.by_chains(again=True)
        search = search._replace(rounds=search.rounds + 1, setbacks=search.setbacks + bool(failed))
        if marginal is analysis.marginal and not search.retuned:  # so its analysis stands
            return search._replace(
                tolerable=search.tolerable + (not analysis.is_beyond(tolerances.TOLERABLE))
            )
        return self.examined(marginal, goal, search)

    def finish(self, search: Search, stop: Stop) -> Maximum | Marginal:
        """The maximum, or a point from which to search again."""
        approach, analysis, rng = self.approach, search.analysis, self.rng
        marginal, settled = analysis.marginal, self.settled(analysis.marginal)
        allowed = approach.steps_left > 0 and search.rounds < tolerances.MAX_ROUNDS
        going = allowed and stop in (Stop.SETTLED, Stop.NO_NEARER)
        drawn = isinstance(marginal, Langevin)
        if search.retuned or (drawn and not self.refit and analysis.is_beyond(settled)):
            analysis = self.analysed(marginal, search.goal)
        if not self.refit and approach.recoupled(marginal.theta) and going:
            return stages.first(approach)
        chains, mixing = None, Mixing(np.nan, None)
        if drawn and not self.refit:
            chains, mixing = approach.keep(marginal, own=True)
            marginal = Langevin.on(chains)

        self.progress.phase("likelihood")
        if going and approach.newton and not analysis.is_beyond(tolerances.TOLERABLE):
            marginal = approach.record(marginal.at(last_step(analysis, rng), rng))
        if approach.value and approach.value.likelihood.mcse > tolerances.NETWORK_NOISE:
            here = approach.value  # which took all the work allowed, and would hardly repay more
        else:
            here = marginal.value(rng, GOAL * (3 if self.refit else 1))
        if approach.unbounded is None:
            found = check_boundaries(analysis, here, rng)
        else:
            found = Findings(analysis, approach.unbounded, unbounded=approach.unbounded)
        other = None
        # A poor start may also have led to where rounding stalls every step.
        if (going or (allowed and stop is Stop.STALLED)) and approach.newton:
            if not (found.infinite.any() or (going and found.higher)):
                starts, approach.starts = approach.starts, None
                other = starts and restarts.from_other_starts(*starts, found.analysis, here, rng)
        if going and approach.newton and not (found.higher or found.infinite.any()):
            for restart in (restarts.mirrored, restarts.along_a_ridge, restarts.off_a_saddle):
                other = other or restart(found.analysis, here, rng)
        if other := other or (found.higher if going and approach.newton else None):
            higher = approach.record(other.marginal)
            return (
                approach.by_climbing(higher)
                if isinstance(higher, Computed)
                else approach.by_chains()
            )
        if isinstance(marginal, Langevin):
            chains = marginal.source
        elif self.refit and isinstance(marginal, Computed):  # whose chains nobody reads
            chains = Chains(marginal.joint, marginal.theta, marginal.position, marginal.tuning)
        else:
            chains, mixing = approach.keep(marginal, own=not approach.newton)
        return Maximum(found, here, chains, mixing, stop)


def maximise(approach: Approach, goal: Goal, refit: bool = False) -> Maximum:
    """Go on from the approach's state, on the host."""
    maximiser = _Maximiser(approach, refit)
    search = maximiser.examined(stages.first(approach), goal)
    while True:
        marginal = search.analysis.marginal
        confirm = not refit and isinstance(marginal, Langevin)
        stop = stopping_reason(search, maximiser.settled(marginal), approach.steps_left, confirm)
        stop = stop if approach.unbounded is None else Stop.UNBOUNDED
        if stop is None:
            search = maximiser.step(search)
        elif isinstance(found := maximiser.finish(search, stop), Maximum):
            return found
        else:
            again = search._replace(rounds=search.rounds + _ROUNDS_A_RESTART, tolerable=0)
            again = again._replace(setbacks=0) if stop is Stop.STALLED else again
            search = maximiser.examined(found, search.goal, again)
