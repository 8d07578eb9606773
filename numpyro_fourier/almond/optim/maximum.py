"""Fitting until the estimates have settled.

ALMOND's steps bring the params near. Then each further step runs the chains for as long as it takes
to know the observed information and the gradient, and is Newton's.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.langevin.likelihood import GOAL, Height, height
from numpyro_fourier.almond.mcmc import draws
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing, Rng
from numpyro_fourier.almond.mcmc.kernels import MALA, ULA
from numpyro_fourier.almond.model.arguments import Call
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.structure import pack_units
from numpyro_fourier.almond.optim import smoothness, verdict
from numpyro_fourier.almond.optim.analysis import SETTLED, Goal, analyse, is_projected
from numpyro_fourier.almond.optim.loop import Course
from numpyro_fourier.almond.optim.newton import NewtonState
from numpyro_fourier.almond.optim.step import Settings
from numpyro_fourier.almond.optim.steps import SAFE_GAIN, SETTLED_GAIN, is_safe, newton_step
from numpyro_fourier.almond.optim.surroundings import Surroundings, explore
from numpyro_fourier.almond.state import resume, sharding, start
from numpyro_fourier.almond.state.state import ALMONDState, History

_FIRST_STEPS, _FIRST_COMPILED_STEPS = 100, 250
_LEAST_STEPS = 6
_NEAR = 0.5  # nats that ALMOND's step promises when Newton's takes over, and a tenth for each param
_PATIENCE = 3  # steps within the verdict's tolerance, after which no more is asked
_MAX_NEWTON_STEPS, _MAX_SETBACKS = 60, 3
_MOST_EFFORT = 8.0  # times the usual work, for a gradient too noisy to confirm convergence


class Maximum(NamedTuple):
    """What is known at the estimates."""

    surroundings: Surroundings
    here: Height
    mixing: Mixing


def num_chains(joint: Joint, least: int) -> int:
    """Chains for a report: as many as one call takes anyway."""
    return max(4, least, joint.programs.width) if joint.sites.latents else 1


def _after(state: ALMONDState, chains: Chains) -> tuple[ALMONDState, list[float]]:
    """The state one step later, at these chains, and the loss."""
    joint, theta, z, tuning = chains
    loss, size = -float(np.nanmean(joint.evaluate(theta, z[:4]).total)), state.space.newton.size
    means = (x.mean() if x.size else np.nan for x in (tuning.acceptance, np.exp(tuning.log_step)))
    length = state.history.chain_length.max()
    row = History._make((state.step + 1, loss, *means, length, theta[:size], theta[:size]))
    optim, rest = state.optim_state, np.zeros(size)
    return replace(
        state,
        step=np.asarray(state.step + 1),
        theta=theta,
        average=theta,
        strengths=joint.programs.strengths,
        optim_state=optim._replace(velocity=rest, travelled=rest),
        position=z[: len(state.position)],
        tuning=tuning._replace(cross=state.tuning.cross, anchor=0 * tuning.anchor),
        next_refresh=np.zeros((), np.int32),
        history=state.history.with_row(row, np.True_),
    ), [loss]


class _Search:
    def __init__(
        self,
        course: Course,
        joint: Joint,
        spread: Call,
        settings: Settings,
        max_steps: int,
        rng: Rng,
    ) -> None:
        self.course, self.joint, self.spread, self.settings = course, joint, spread, settings
        self.last_step, self.rng, space = course.steps + max_steps, rng, joint.programs.space
        self.on_host = (
            settings.optim is None
            and type(settings.kernel) in (MALA, ULA)
            and space.newton.size == space.size
            and not (joint.sites.batching or sharding.is_spread(spread))
        )
        nuisance = course.state.free & space.marks(lambda site: site.nuisance)
        # A series' score is too noisy for single Newton steps, unless a grid integrates it.
        noisy = joint.structure.pattern is not None and any(s.series for s in joint.sites.samples)
        default = isinstance(course.state.optim_state, NewtonState)
        # In a network's weights the likelihood is too far from quadratic, however few they are.
        network = (course.state.free & space.marks(lambda site: site.module)).any()
        self.newton = default and not (noisy or network or is_projected(nuisance))
        self.stretch = _FIRST_STEPS if self.on_host else _FIRST_COMPILED_STEPS

    @property
    def steps_left(self) -> int:
        return self.last_step - self.course.steps

    def travel(self, least: int = _LEAST_STEPS) -> Chains:
        """Take ALMOND's own steps, twice as many each time."""
        course, count, calm = self.course, min(self.stretch, self.steps_left), 0
        joint = self.joint = self.joint.with_programs(strengths=course.state.strengths)
        self.stretch, near = 2 * self.stretch, _NEAR + len(course.state.theta) / 10
        for k in range(count if self.on_host else 0):
            course.advance(joint, self.settings, 1)
            calm = calm + 1 if course.state.optim_state.remaining < near else 0
            if calm >= 2 and k + 1 >= least and self.newton:
                break
        if not self.on_host:
            course.record(resume.to_device(course.state, self.spread))
            course.advance(resume.joint_of(self.spread, course.state), self.settings, count)
            course.record(resume.to_host(course.state))
        if self.on_host and self.newton:  # so few iterates are not worth averaging
            course.record(replace(course.state, average=course.state.theta))
        return self.chains()

    def chains(self) -> Chains:
        state, joint = self.course.state, self.joint
        chains = Chains(joint, state.average, state.position, state.tuning)
        chains = chains.copies(num_chains(joint, len(state.position)))
        if self.on_host and self.settings.kernel == MALA() and state.tuning.visits.all():
            return draws.moved(chains, chains.theta, self.rng)
        return draws.started(*chains[:3], self.rng)

    def record(self, chains: Chains) -> Chains:
        self.course.record(*_after(self.course.state, chains))
        return chains

    def recoupled(self, theta: np.ndarray) -> bool:
        """Whether latents are coupled here that were not at the start. The state then knows it."""
        joint, course = self.joint, self.course
        if joint.packing.num_units < 2 or joint.sites.batching:
            return False
        if pack_units(Probe(joint.programs, theta))[0].num_units >= joint.packing.num_units:
            return False
        self.joint, state = start.for_new_data(joint.programs, replace(course.state, theta=theta))
        course.record(state)
        return True


def maximise(
    course: Course,
    joint: Joint,
    spread: Call,
    settings: Settings,
    max_steps: int,
    goal: Goal,
    rng: Rng,
    refit: bool = False,
) -> Maximum:
    """Go on from the course's state, on the host. A ``refit`` skips the checks of chains."""
    search = _Search(course, joint, spread, settings, max_steps, rng)
    chains, mixing, smoothing = search.travel(), None, smoothness.Search()
    newton_steps = setbacks = tolerable = 0
    while True:
        course.phase("standard errors")
        going = (
            search.steps_left > 0 and setbacks <= _MAX_SETBACKS and newton_steps < _MAX_NEWTON_STEPS
        )
        analysis = analyse(chains, course.state.free, rng, goal, going)
        if changed := going and smoothing.retuned(analysis):
            analysis, tolerable = changed, 0
            course.record(replace(course.state, strengths=analysis.chains.joint.programs.strengths))
        strict = (SETTLED, SETTLED_GAIN) if search.newton else (verdict.TOLERANCE / 3, 0.5)
        unsettled = verdict.still_to_go(analysis, *strict) and tolerable < _PATIENCE
        if going and not (changed or unsettled or refit) and verdict.is_unconfirmed(analysis):
            unsettled = goal.effort < _MOST_EFFORT
            goal = goal._replace(effort=2 * goal.effort)
        tolerable += not verdict.still_to_go(analysis, verdict.TOLERANCE / 2, 0.3)
        if going and (changed or unsettled):
            stepped = newton_step(analysis, rng, smoothing) if search.newton else None
            newton_steps, setbacks = newton_steps + 1, setbacks + (search.newton and not stepped)
            chains = search.record(stepped) if stepped else search.travel(search.stretch // 4)
            continue
        if (
            going
            and not refit
            and (analysis.is_provisional or verdict.still_to_go(analysis, *strict))
        ):
            analysis = analyse(chains, course.state.free, rng, goal)
        chains = analysis.chains
        if analysis.redrawn:  # nothing rests on the chains' crossing between modes
            mixing = Mixing(np.nan, None)
        if mixing is None:
            later, mixing = (chains, Mixing(np.nan, None)) if refit else draws.mixed(chains, rng)
            if not refit and search.recoupled(chains.theta) and going:
                chains, mixing = search.travel(), None
                continue
            chains = later

        course.phase("likelihood")
        last = going and search.newton and not verdict.still_to_go(analysis, *strict)
        if last:  # too short a step to change the information
            step = analysis.solution.step.copy()
            step[: analysis.directions.reported][analysis.solution.boundary] = 0.0
            step *= analysis.solution.gain < 4 * SAFE_GAIN and is_safe(analysis, step)
            chains = search.record(draws.moved(chains, analysis.theta_at(step), rng))
        here = height(chains, rng, GOAL * (3 if refit else 1))
        found = explore(analysis, here, rng)
        if not (found.higher and going and search.newton and search.steps_left > 0):
            return Maximum(found, here, mixing)
        search.record(found.higher.chains)
        chains, mixing, newton_steps, tolerable = search.travel(), None, newton_steps + 5, 0
