"""Bringing the params near the maximum, and keeping the state in step with them.

A computed likelihood is climbed. Any other is approached by ALMOND's stochastic approximation.
"""

from dataclasses import replace

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import choice
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.langevin.likelihood import Langevin
from numpyro_fourier.almond.marginal.protocol import Marginal, Value
from numpyro_fourier.almond.mcmc import draws, positions
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing, Rng
from numpyro_fourier.almond.mcmc.kernels import MALA, ULA
from numpyro_fourier.almond.model.arguments import Call
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.structure import pack_units
from numpyro_fourier.almond.optim import quasi_newton, restarts, smoothness, tolerances
from numpyro_fourier.almond.optim.analysis import (
    directions_of,
    is_projected,
)
from numpyro_fourier.almond.optim.loop import Progress
from numpyro_fourier.almond.optim.quasi_newton import Curvature
from numpyro_fourier.almond.optim.step import Settings
from numpyro_fourier.almond.state import resume, sharding, start
from numpyro_fourier.almond.state.newton import NewtonState
from numpyro_fourier.almond.state.state import History

_FIRST_STEPS, _FIRST_COMPILED_STEPS, _FIRST_NETWORK_STEPS = 100, 250, 125
_LEAST_STEPS = 6
_NEAR = 0.5  # nats that ALMOND's step promises when Newton's takes over, and a tenth for each param


def num_chains(joint: Joint, least: int) -> int:
    """Chains for a report: as many as one call takes anyway."""
    return max(4, least, joint.programs.width) if joint.sites.latents else 1


class Approach:
    """``compute`` is whether any method may be used but the chains."""

    def __init__(
        self,
        progress: Progress,
        joint: Joint,
        spread: Call,
        settings: Settings,
        max_steps: int,
        compute: bool,
        rng: Rng,
    ) -> None:
        self.progress, self.joint, self.spread, self.settings = progress, joint, spread, settings
        self.last_step, self.rng, space = progress.steps + max_steps, rng, joint.programs.space
        self.compute, free = compute or not joint.sites.latents, progress.state.free
        self.on_host = (
            settings.optim is None
            and type(settings.kernel) in (MALA, ULA)
            and space.newton.size == space.size
            and not (joint.sites.batching or sharding.is_spread(spread))
        )
        self.nuisance = free & space.marks(lambda site: site.nuisance)
        # In a network's weights the likelihood is too far from quadratic, however few they are.
        self.network = bool((free & space.marks(lambda site: site.module)).any())
        default = isinstance(progress.state.optim_state, NewtonState)
        self._newton = default and not (self.network or is_projected(self.nuisance))
        self._stretch = _FIRST_STEPS if self.on_host else _FIRST_COMPILED_STEPS
        self.smoothing = smoothness.Search()
        self.units: np.ndarray | None = None  # of the coordinates, while a smoothness is sought
        # With a network: the likelihood, and what the last doubling of steps gained beyond drift.
        self.recent_gain: float | None = None
        self.value: Value | None = None
        self.unbounded: np.ndarray | None = None  # as in `Findings`
        self.starts: tuple[Computed, np.ndarray] | None = None  # given and used, for a second try

    @property
    def steps_left(self) -> int:
        return self.last_step - self.progress.steps

    @property
    def newton(self) -> bool:
        """Whether Newton's steps serve. In a large unit, a series' score is too noisy for them."""
        return self._newton and not (
            self.joint.sites.has_series and self.joint.structure.pattern is not None
        )

    def unchecked(
        self, marginal: Computed, free: np.ndarray, curvature: Curvature | None = None
    ) -> Computed:
        """Climb to a maximum that is only a stage on the way."""
        directions, least = directions_of(marginal, free, self.rng), tolerances.STAGE_GAIN
        if marginal.integration == "importance":  # whose noise is far more than that
            least = tolerances.SAFE_GAIN
        elif self.joint.packing.dim > 1 and (free & self.nuisance).any():
            least = tolerances.RIDGE_GAIN
        for ascent in quasi_newton.climb(marginal, directions, self.rng, curvature, least):
            if not self.steps_left:
                break
            self.record(marginal := ascent.marginal)
        return marginal

    def by_climbing(self, marginal: Computed, curvature: Curvature | None = None) -> Marginal:
        directions = directions_of(marginal, self.progress.state.free, self.rng)
        for later in quasi_newton.ascend(marginal, directions, self.rng, curvature):
            if later is None:
                self.compute = False
                self.keep(marginal, False)
                return self.by_chains()
            if not self.steps_left:
                break
            self.record(marginal := later)
            self.unbounded = restarts.collapsed(marginal, directions)
            if self.unbounded is not None:
                break
        return marginal

    def by_chains(self, again: bool = False) -> Marginal:
        """Take ALMOND's own steps, twice as many each time."""
        state = self.progress.state
        if message := start.too_dense(self.joint):
            raise ValueError(message)
        put_off = self.joint.programs.is_large and not self.joint.sites.batching  # by `fit`
        if put_off and not state.step:
            z = positions.approach(self.joint, state.theta, state.position, self.rng)
            self.progress.record(replace(state, position=z))
        # A user's optimiser may only seem to have levelled off, because its steps are short.
        if self.network and self.settings.optim is None:
            return self._until_level()
        stretch, self._stretch = self._stretch, 2 * self._stretch
        return self._stepped(stretch, again)

    def _until_level(self) -> Marginal:
        """A network's weights never settle, so go on until the likelihood does."""
        while True:
            stretch = max(_FIRST_NETWORK_STEPS, int(self.progress.state.step) * bool(self.value))
            before = self.value if stretch <= self.steps_left else None
            marginal, self.recent_gain = self._stepped(stretch, True), None
            self.value = marginal.value(self.rng, tolerances.NETWORK_NOISE)
            if before:
                gain, noise = self.value.gain_over(before)
                units = self.joint.weights(marginal.theta, marginal.position).sum()
                self.recent_gain = abs(gain) - noise - tolerances.NETWORK_DRIFT * units
                if (
                    self.recent_gain
                    < tolerances.NETWORK_SLACK * tolerances.SETTLED_BY_AVERAGING.nuisances
                ):
                    return marginal
            if not self.steps_left:
                return marginal

    def _stepped(self, stretch: int, again: bool) -> Marginal:
        progress, count, calm = self.progress, min(stretch, self.steps_left), 0
        joint = self.joint = self.joint.with_programs(strengths=progress.state.strengths)
        least, near = stretch // 4 if again else _LEAST_STEPS, _NEAR + len(self.nuisance) / 10
        for k in range(count if self.on_host else 0):
            progress.advance(joint, self.settings, 1)
            calm = calm + 1 if progress.state.optim_state.remaining < near else 0
            if calm >= 2 and k + 1 >= least and self.newton:
                break
        if not self.on_host:
            progress.record(resume.to_device(progress.state, self.spread))
            progress.advance(resume.joint_of(self.spread, progress.state), self.settings, count)
            progress.record(resume.to_host(progress.state))
        if self.on_host and self.newton:  # so few iterates are not worth averaging
            progress.record(replace(progress.state, average=progress.state.theta))
        state = progress.state
        if self.compute and (found := choice.verified(joint, state.average, state.position)):
            return found
        chains = Chains(joint, state.average, state.position, state.tuning)
        chains = chains.copies(num_chains(joint, len(state.position)))
        if self.on_host and self.settings.kernel == MALA() and state.tuning.visits.all():
            return Langevin.on(draws.moved(chains, chains.theta, self.rng))
        return Langevin.on(draws.started(*chains[:3], self.rng))

    def record(self, marginal: Marginal) -> Marginal:
        """Count a step to these params, unless the state is there already."""
        state, theta = self.progress.state, marginal.theta
        if isinstance(marginal, Langevin):
            self._put(marginal.source)
            loss = -np.nanmean(marginal.joint.evaluate(theta, marginal.position[:4]).total)
        elif self.progress.steps and (theta == state.theta).all():
            return marginal
        else:
            assert isinstance(marginal, Computed)
            loss = -marginal.objective
            if not marginal.joint.streams:  # whose chains catch up once, at the end
                z = marginal.position
                z = z[np.arange(len(state.position)) % len(z)]
                self.progress.record(replace(state, position=z))
        state, size = self.progress.state, state.space.newton.size
        tuning, rest = state.tuning, np.zeros(size)
        rates = (tuning.acceptance, np.exp(tuning.log_step))
        means = (x.mean() if tuning.visits.any() else np.nan for x in rates)
        length = state.history.chain_length.max()
        row = History._make((state.step + 1, loss, *means, length, theta[:size], theta[:size]))
        state = replace(
            state,
            step=np.asarray(state.step + 1),
            theta=theta,
            average=theta,
            strengths=marginal.joint.programs.strengths,
            optim_state=state.optim_state._replace(velocity=rest, displacement=rest),
            tuning=tuning._replace(anchor=0 * tuning.anchor),
            next_refresh=np.zeros((), np.int32),
            history=state.history.with_row(row, np.True_),
        )
        self.progress.record(state, [loss])
        return marginal

    def set_strengths(self, strengths: np.ndarray) -> None:
        self.progress.record(replace(self.progress.state, strengths=strengths))

    def _put(self, chains: Chains) -> None:
        state = self.progress.state
        tuning = chains.tuning._replace(cross=state.tuning.cross, anchor=0 * state.tuning.anchor)
        position = chains.position[: len(state.position)]
        self.progress.record(replace(state, position=position, tuning=tuning))

    def keep(self, marginal: Marginal, own: bool) -> tuple[Chains, Mixing]:
        """Chains for a report. The state gets them too, unless it has run its ``own``."""
        count = num_chains(marginal.joint, len(self.progress.state.position))
        chains, mixing = marginal.chains(count, self.rng)
        if not own:
            self._put(chains)
        return chains, mixing

    def recoupled(self, theta: np.ndarray) -> bool:
        """Whether latents are coupled here that were not at the start. The state then knows it."""
        joint, progress = self.joint, self.progress
        if joint.packing.num_units < 2 or joint.sites.batching:
            return False
        probe = Probe(joint.programs, theta)
        if joint.programs.is_large:  # other params were tried at the start
            probe.points = probe.points[:1]
        if pack_units(probe)[0].num_units >= joint.packing.num_units:
            return False
        self.joint, state = start.for_new_data(joint.programs, replace(progress.state, theta=theta))
        progress.record(state)
        return True
