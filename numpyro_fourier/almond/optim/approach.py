"""Bringing the params near the maximum, and keeping the state in step with them.

A computed likelihood is climbed. Any other is approached by ALMOND's stochastic approximation.
"""

from dataclasses import replace
from typing import cast

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import choice
from numpyro_fourier.almond.marginal.binned import binned
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.importance import Importance
from numpyro_fourier.almond.marginal.langevin.likelihood import Langevin
from numpyro_fourier.almond.marginal.pooled import pooled
from numpyro_fourier.almond.marginal.protocol import Marginal, Value
from numpyro_fourier.almond.marginal.quadrature import Quadrature
from numpyro_fourier.almond.marginal.tables import tabulated
from numpyro_fourier.almond.mcmc import draws, positions
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing, Rng
from numpyro_fourier.almond.mcmc.kernels import MALA, ULA
from numpyro_fourier.almond.model.arguments import Call
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.structure import pack_units
from numpyro_fourier.almond.optim import cholesky, quasi_newton, restarts, smoothness, tolerances
from numpyro_fourier.almond.optim.analysis import (
    Analysis,
    by_score_squares,
    directions_of,
    is_projected,
)
from numpyro_fourier.almond.optim.boundaries import check_boundaries
from numpyro_fourier.almond.optim.loop import Progress
from numpyro_fourier.almond.optim.quasi_newton import Curvature, curvature_of
from numpyro_fourier.almond.optim.step import Settings
from numpyro_fourier.almond.state import resume, sharding, start
from numpyro_fourier.almond.state.newton import NewtonState
from numpyro_fourier.almond.state.state import History

_FIRST_STEPS, _FIRST_COMPILED_STEPS, _FIRST_NETWORK_STEPS = 100, 250, 125
_LEAST_STEPS = 6
_WIDENINGS = 6
_RETRIES = 3  # climbs from fresh curvature, after one that has stopped short on a ridge
_ALIKE = 0.2  # the spread of posterior means, in posterior sds, when the data say next to nothing
_NEAR = 0.5  # nats that ALMOND's step promises when Newton's takes over, and a tenth for each param


def num_chains(joint: Joint, least: int) -> int:
    """Chains for a report: as many as one call takes anyway."""
    return max(4, least, joint.programs.width) if joint.sites.latents else 1


def _shares_nodes(marginal: Quadrature) -> bool:
    mean, factor = marginal.local
    return marginal.dim == 1 and len(mean) > 1 and mean.std() < _ALIKE * abs(factor).mean()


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
        self._units: np.ndarray | None = None  # of the coordinates, while a smoothness is sought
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

    def first(self) -> Marginal:
        state = self.progress.state
        joint = self.joint = self.joint.with_programs(strengths=state.strengths)
        if not (self.compute and self.newton):
            return self.by_chains()
        if not (found := choice.computed(joint, state.average, state.position)):
            self.compute = False
            return self.by_chains()
        flat = self.nuisance.any() and not state.average[self.nuisance].any()
        given, directions = found, directions_of(found, state.free, self.rng)
        if isinstance(found, Quadrature):
            found = binned(found.while_flat() if flat else found, state.free)
        found = restarts.in_the_datas_units(found, directions, self.rng)
        self.starts = given, found.theta
        if isinstance(found, Importance):
            found = self._from_above(found, state.free & ~(self.nuisance * flat))
        if flat:
            return self._from_flat_series(found, getattr(given, "level", 0))
        for later in cholesky.climb(found, directions, self.rng):
            if not self.steps_left:
                break
            self.record(found := later)
        return self.by_climbing(self._tabulated(found))

    def _from_above(self, marginal: Importance, free: np.ndarray) -> Computed:
        """Climb, and then again from a wider prior for as long as that gains."""
        directions = directions_of(marginal, free, self.rng)
        if not restarts.of_the_prior(marginal, directions)[1].any():
            return marginal
        best = cast(Importance, self.unchecked(marginal, free)).placed()
        for _ in range(_WIDENINGS):
            if not (self.steps_left and (start := restarts.widened(best, directions))):
                break
            other = cast(Importance, self.unchecked(start, free)).placed()
            gain, noise = other.objective - best.objective, 2 * other.scatter
            best = other if gain > -noise else best
            if gain < noise:
                break
        self.record(best)
        return best

    def _tabulated(self, marginal: Computed, level: int = 0) -> Computed:
        """With the likelihood kept apart from a series' prior. A quadrature gets this ``level``."""
        if not isinstance(marginal, Quadrature):
            return marginal
        finer = replace(marginal, level=level) if marginal.level < level else marginal
        series = self.joint.sites.has_series
        if series and (found := pooled(finer, self.progress.state.free)) is not finer:
            return found
        marginal = marginal if finer is marginal else finer.placed()
        if type(marginal) is Quadrature and series:
            # On a line, more nodes cost a table next to nothing.
            source = marginal.finer if marginal.dim == 1 else marginal
            later = tabulated(source, self.progress.state.free)
            return later if later is not source else marginal
        return marginal

    def _from_flat_series(self, marginal: Computed, level: int) -> Marginal:
        """The other params go first, or a series would do their work and end at a poor maximum.

        From then on a quadrature has at least this ``level``.
        """
        free, rng, curvature = self.progress.state.free & ~self.nuisance, self.rng, None
        while True:
            marginal = self.unchecked(marginal, free)
            if not (directions := directions_of(marginal, free, rng)).bounded.any():
                break
            if not (analysis := by_score_squares(marginal, directions)).solution.boundary.any():
                break
            # In large units a scale of 1 is as good as zero, where it has no gradient.
            higher = check_boundaries(analysis, marginal.value(rng), rng).higher
            if not (higher and self.steps_left):
                if isinstance(marginal, Quadrature) and _shares_nodes(marginal):
                    return self.by_climbing(self._without_spread(marginal))
                break
            assert isinstance(higher.marginal, Computed)
            self.record(marginal := higher.marginal)
        if marginal.joint.programs.flat:
            marginal = replace(marginal, joint=marginal.joint.with_programs(flat=False))
        marginal = self._tabulated(marginal, level)
        # Either of a pair can do the other's work, so each has a maximum with the other flat.
        for group in self._stages():
            ends = (self._smoothed(marginal, held) for held in group)
            best, self.smoothing = max(ends, key=lambda end: smoothness.log_evidence(end[0]))
            assert isinstance(best.marginal, Computed)
            self.record(marginal := best.marginal)
            curvature = curvature_of(best)
        return self.by_climbing(marginal, curvature)

    def _stages(self) -> list[tuple[int | None, ...]]:
        """For each, the penalty sites to hold flat in turn. The best of their maxima is kept."""
        joint, rivals = self.joint, smoothness.rivals(self.joint)
        # A check of the rule may be too costly to spend on a passing smoothness.
        whole: list[tuple[int | None, ...]] = [(None,)] * smoothness.is_chosen(joint)
        if joint.packing.dim > 1:  # the base goes first, or the series would do its work at a cost
            return [*((series,) for series, _ in rivals), *whole]
        # Either of a pair can do the other's work, so each has a maximum with the other flat.
        return [*rivals] or whole * joint.programs.is_large

    def _without_spread(self, marginal: Quadrature) -> Computed:
        """For a scale of zero, where all units share their nodes and so the errors of the rule.

        A series has then nothing to gain but those errors, so it starts flat and on a finer rule.
        """
        joint = marginal.joint
        chosen = [bool(x.series and x.series.auto) for x in joint.sites.samples]
        strengths = np.where(chosen, smoothness.STRONGEST, joint.programs.strengths)
        self.set_strengths(strengths)
        return marginal.finer.finer.of(joint.with_programs(strengths=strengths))

    def _smoothed(self, marginal: Computed, flat: int | None) -> tuple[Analysis, smoothness.Search]:
        """The maximum under the best smoothness, with the strongest at any site ``flat``."""
        joint, free, search = marginal.joint, self.progress.state.free, smoothness.Search()
        strengths = np.array(joint.programs.strengths)
        if flat is not None:
            strengths[flat] = smoothness.STRONGEST
        else:
            for series, _ in smoothness.rivals(joint):
                strengths[series] = self.joint.programs.strengths[series]
        marginal = marginal.of(joint.with_programs(strengths=strengths))
        directions, vectors = directions_of(marginal, free, self.rng), joint.packing.dim > 1

        def analysed(marginal: Computed) -> Analysis:
            found = by_score_squares(marginal, directions, self._units)
            self._units = found.information.scale if vectors else None  # which are costly there
            return found

        marginal = self.unchecked(
            marginal, free, curvature_of(analysed(marginal)) if vectors else None
        )
        if flat is None:  # so many params outrun the climb's own idea of their curvature
            marginal = self.unchecked(marginal, free, curvature_of(analysed(marginal)))
        analysis, retries = analysed(marginal), _RETRIES * (flat is None)
        while (changed := search.retuned(analysis, flat)) or (
            retries and not smoothness.is_near(analysis)
        ):
            retries, changed = retries - (not changed), changed or analysis
            assert isinstance(changed.marginal, Computed)
            marginal = self.unchecked(changed.marginal, free, curvature_of(changed))
            analysis = analysed(marginal)
        return analysis, search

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
