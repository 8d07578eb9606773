"""The marginal likelihood of small units, as a weighted sum over nodes about each posterior."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from numpyro_fourier.almond.backend import epsilon, fetched, finite, namespace
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import prior, rules, terms
from numpyro_fourier.almond.marginal.computed import CHEAP, Computed, Sampler
from numpyro_fourier.almond.marginal.differences import Resolutions
from numpyro_fourier.almond.marginal.jitter import Jitter
from numpyro_fourier.almond.marginal.passes import Pass, Streamed
from numpyro_fourier.almond.marginal.placement import (
    COLLAPSED,
    LOST,
    Placement,
    at_modes,
    mismatch_of,
)
from numpyro_fourier.almond.marginal.protocol import (
    GOAL,
    IMPOSSIBLE,
    Directions,
    Integration,
    Value,
)
from numpyro_fourier.almond.mcmc.chains import Tuning, new_tuning
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.model.probe import Probe

# A rule may have this many nodes whatever it costs, and more within this many numbers a pass.
_ALWAYS, _WORK, _MOST_NODES = 512, 1e8, 2**16
_ALWAYS_IF_LARGE = 4096  # since no other method would reach that accuracy with less work
_MOST_POINTS = 2**26  # to hold on the host at once
_FREE = 2**16  # numbers in a pass whose time is all overhead
# Mismatches of the nodes' moments, as twice a Kullback-Leibler divergence, that call for a move.
_LOOSE, _TIGHT = 0.05, 0.005
_EACH = 1e-5  # nats of error for each unit of large data, which leave the information as it is
_MANY, _WORST = 2**14, 10  # units, among which the worst may have so many times the mismatch
_PATIENCE = 2  # moves, before the lost among so many are searched for
_MOVES = 8  # of the nodes, at one value of the params
_WORTH_COMPILING = 3e7  # numbers in a pass for each param, which take about a second
_OTHER_MODE = 1e-4  # the share of a unit's mass that a mode must have to matter
# Posterior sds within which a series' ripples in a plane are under the nodes, and not other modes.
_COVERED = 6.0
_SEARCHES, _FEW_SEARCHES = 16, 4  # for other modes, from draws of the prior
_ENOUGH_SEARCHES = 2**16  # over all units, which share whatever gives them other modes


class Accuracy(NamedTuple):
    """How much a finer rule may change the answer."""

    nats: float
    shift: float  # of the estimates, in standard errors


@dataclass(frozen=True, eq=False)
class Quadrature(Computed):
    placement: Placement
    level: int
    floor: np.ndarray | None = None  # (units, dim): sds to add, so as to reach other modes
    refitted: bool = False  # whether this is one of many fits of the model

    overstatement: ClassVar = 1.0  # of a rule's error, by its difference from the one before

    @property
    def accuracies(self) -> tuple[Accuracy, ...]:
        """If a finer rule is cheap, if it is not, and if there is none."""
        if self._is_joint_series:
            # The shift is spread over many coefficients. No other method would do better than the
            # last rule, and the verdict sees its error.
            return Accuracy(0.05, 0.1), Accuracy(0.05, 0.1), Accuracy(0.3, math.inf)
        return Accuracy(1e-3, 1e-3), Accuracy(0.05, 0.03), Accuracy(0.3, 0.1)

    @property
    def _is_joint_series(self) -> bool:
        return self.dim == 2 and self.joint.sites.has_series

    @property
    def integration(self) -> Integration:
        return "quadrature"

    @property
    def dim(self) -> int:
        return self.joint.packing.dim

    @property
    def rule(self) -> rules.Rule:
        return rules.quadrature(self.level, self.dim, self._is_joint_series)

    def size(self, level: int) -> int:
        return rules.quadrature_size(level, self.dim, self._is_joint_series)

    @property
    def cost(self) -> float:
        return self.size(self.level) * self.joint.cost

    @property
    def streams(self) -> bool:
        return self.joint.streams

    @property
    def _always(self) -> int:
        return _ALWAYS_IF_LARGE if self.joint.programs.is_large else _ALWAYS

    def fits_on_host(self, level: int) -> bool:
        return self.size(level) * self.placement.mean.size <= _MOST_POINTS

    def affords(self, level: int) -> bool:
        size = self.size(level)
        within = size <= _MOST_NODES and (self.streams or self.fits_on_host(level))
        return within and (size <= self._always or size * self.joint.cost <= _WORK)

    @cached_property
    def local(self) -> Placement:
        return self.placement.on_host()

    @cached_property
    def weights(self) -> np.ndarray:
        if any(site.scaled for site in self.joint.sites.latents):
            return self.joint.weights(self.theta, self.local.mean[None])
        return np.broadcast_to(self.joint.subsampling, len(self.placement.mean))

    @cached_property
    def _pass(self) -> Pass:
        kind = Streamed if self.streams else Pass
        return kind(self.joint, self.theta, self.placement, self.rule, self.weights, self.refitted)

    @property
    def shares(self) -> np.ndarray:
        return self._pass.shares()

    @property
    def integrals(self) -> np.ndarray:
        return self._pass.integrals

    @property
    def objective(self) -> float:
        return self._pass.total if math.isfinite(self._pass.total) else -math.inf

    @cached_property
    def gradient(self) -> np.ndarray:
        return self._pass.gradient()

    def unit_scores(self, basis: np.ndarray, steps: np.ndarray) -> np.ndarray:
        joint, theta = self.joint, self.theta
        series = joint.sites.has_series and not joint.programs.flat
        costly = series and basis.shape[1] * self.cost > _WORTH_COMPILING
        if not (costly and self.fits_on_host(self.level) and prior.is_shared(joint, theta)):
            return super().unit_scores(basis, steps)
        shares = self.shares
        found = basis.T @ finite(
            prior.unit_scores(joint, theta, self._pass.weighted_points(shares), shares)
        )
        direct = basis[prior.direct(joint, theta, self.position, basis.any(1))].any(0)
        if direct.any():
            found[direct] = super().unit_scores(basis[:, direct], steps[direct])
        return found

    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean and covariance of each unit's nodes, and their mismatch beyond any noise."""
        (mean, covariance, _), identity = self._pass.moments, np.eye(self.dim)
        if self.floor is not None:
            added = namespace(mean).linalg.solve(
                self.placement.factor, self.floor[..., None] * identity
            )
            covariance = covariance + added @ added.mT
        return mean, covariance, mismatch_of(mean, covariance)

    def _is_lost(self, mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """The units whose weights no longer say where the posterior is."""
        least = covariance.diagonal(axis1=1, axis2=2).min(1)
        return ~(((mean**2).sum(1) < LOST) & (least > COLLAPSED))

    def _at_modes(self) -> Placement:
        return at_modes(self.joint, self.theta, self.local.mean[None])[0]

    def _moved(self, placement: Placement, due: np.ndarray, attempt: int) -> Self:
        return replace(self, placement=placement)

    def placed(self, tolerance: float = _LOOSE) -> Self:
        """With the nodes where they are if they serve, and otherwise moved until they do."""
        many, searched = len(self.placement.mean) > _MANY, False
        for attempt in range(_MOVES):
            mean, covariance, mismatch = self._moments()
            if not (due := ~(mismatch < tolerance)).any():
                break
            if many and mismatch.mean() < tolerance / 2 and mismatch.max() < _WORST * tolerance:
                break
            xp = namespace(mean)
            lost, usable = self._is_lost(mean, covariance) & due, xp.isfinite(mismatch)
            covariance = xp.where(usable[:, None, None], covariance, np.eye(self.dim))
            placement = self.placement.moved(finite(mean), covariance)
            # A search runs on all units, and among many a few moves cost less.
            overdue = attempt == many * _PATIENCE or not (attempt or usable.all())
            if lost.any() and overdue and not searched:
                placement, searched = self._at_modes().where(lost, placement), True
            elif not usable.all():
                break
            self = self._moved(placement, due, attempt)
        return self

    def at(self, theta: np.ndarray, rng: Rng) -> Self:
        return self.nearby(theta).placed()

    def of(self, joint: Joint) -> Self:
        return replace(self, joint=joint, refitted=True).placed()

    @cached_property
    def finer(self) -> Self:
        mean, covariance, mismatch = self._moments()
        placement = self.placement
        if _TIGHT < mismatch.max() < np.inf:
            placement = placement.moved(mean, covariance)
        return replace(self, placement=placement, level=self.level + 1).placed()

    def error(self) -> float:
        """Of the finer rule's log-likelihood. The units' errors may cancel by chance."""
        change = self.weights * (self.finer.integrals - self.integrals)
        found = max(abs(change.sum()), np.linalg.norm(change)) / self.overstatement
        return float(found) if np.isfinite(found) else math.inf

    def value(self, rng: Rng, goal: float = GOAL) -> Value:
        if self.objective == -math.inf:
            return Value(self, IMPOSSIBLE, 0.0, None)
        found = self
        while found.error() > goal and found._repays_refining():
            found = found.finer
        if found.error() == math.inf:
            return Value(self, IMPOSSIBLE, 0.0, None)
        return terms.total(self, found.finer.integrals, found.error(), None)

    def _repays_refining(self) -> bool:
        if self.joint.programs.is_large and self.accuracies[1].nats < self.error() < math.inf:
            return self.affords(self.level + 2)
        return self._is_cheap(self.level + 2)

    def _is_cheap(self, level: int) -> bool:
        return self.affords(level) and self.size(level) * self.joint.cost <= CHEAP

    def _shift(self, change: np.ndarray) -> float:
        """The most standard errors by which this error in the gradient moves any estimate."""
        return float(np.linalg.norm(change))

    def checked(self, axes: np.ndarray) -> Self | None:
        if self.objective == -math.inf:
            return None
        if self.floor is None and not self.joint.structure.smooth:
            return self._widened()  # no climb can be trusted to find what lies beyond a jump
        more, rounding = self.level + 2, 16 * epsilon() * abs(self.weights * self.integrals).sum()
        nats, shift = self.accuracies[1 - self._is_cheap(more - 1) if self.affords(more) else 2]
        if self.joint.programs.is_large:  # where only the last value need take a finer rule
            nats = max(nats, _EACH * len(self.weights))
        accurate = self.error() < nats + rounding
        if accurate and axes.size:
            change = self._shift((self.finer.gradient - self.gradient) @ axes)
            accurate = change / self.overstatement < shift + epsilon() ** 0.3
        if not accurate:
            return self.finer if self.affords(more) else None
        return (
            self if self.floor is not None or not self.finer._misses_a_mode() else self._widened()
        )

    def _from_prior(self, count: int) -> np.ndarray:
        drawn = Probe(self.joint.programs, self.theta).draw(self.theta, count)
        return self.joint.packing.pack(drawn, np.zeros((count, *self.placement.mean.shape)))

    def _misses_a_mode(self) -> bool:
        """Whether a climb from the prior finds mass where the nodes give next to none."""
        joint, dim = self.joint, self.dim
        count = _SEARCHES if _SEARCHES * joint.cost < _FREE else _FEW_SEARCHES
        count = min(count, -(-_ENOUGH_SEARCHES // joint.packing.num_units))
        modes = at_modes(joint, self.theta, self._from_prior(count))
        peaks = joint.evaluate(self.theta, np.array([x.mean for x in modes])).units
        near = _COVERED**2 if self._is_joint_series else 4 + dim
        for mode, peak in zip(modes, peaks, strict=True):
            # Flatter than the whole posterior, a climb has stopped on a ledge, not at a mode.
            volume = np.minimum(mode.log_volume(), self.local.log_volume() + dim)
            mass = np.exp(peak + volume + dim / 2 * math.log(2 * math.pi) - self.integrals)
            offset = np.linalg.solve(self.local.factor, (mode.mean - self.local.mean)[..., None])
            squares = (offset**2).sum((1, 2))
            if len(units := np.flatnonzero((mass > _OTHER_MODE) & (squares > near))):
                beyond = self.rule.nodes @ offset[units, :, 0].T > 0.7 * squares[units]
                seen = (self._pass.shares(units) * beyond).sum(0)
                if (seen < np.minimum(mass[units], 1.0) / 10).any():
                    return True
        return False

    def _widened(self) -> Self | None:
        """With nodes as far as the prior reaches, which a trapezoidal rule then fills in."""
        level, z = max(self.level, len(rules.HERMITE)), self._from_prior(_SEARCHES)
        if not self.affords(level + 1):
            return None
        floor = np.sqrt(np.median((z - self.local.mean) ** 2, 0))
        placement = Placement(self.local.mean, floor[..., None] * np.eye(self.dim))
        return replace(self, placement=placement, level=level, floor=floor).placed()

    def resolutions(self) -> Resolutions:
        fine = self.finer
        coarse = [replace(fine, level=k) for k in range(self.level + 1) if self._may_serve(k)]
        check = self.level + 2 if self.affords(self.level + 2) else self.level
        return Resolutions(coarse, fine, replace(fine, level=check))

    def _may_serve(self, level: int) -> bool:
        """Gauss-Hermite rules are no use where the fit has needed more."""
        return level == self.level or (level < len(rules.HERMITE)) == (
            self.level < len(rules.HERMITE)
        )

    def _one_sd_away(self) -> np.ndarray:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], self.placement.mean.shape)
        return self.local.own(np.array([signs, -signs]))

    @cached_property
    def position(self) -> np.ndarray:
        if self.level < len(rules.HERMITE):
            return self._one_sd_away()
        # A posterior that needs so many nodes may have next to no mass one sd from its mean.
        return self._drawn(4, np.random.default_rng(0))

    def _drawn(self, count: int, rng: Rng) -> np.ndarray:
        index = self._pass.drawn(rng.random((count, len(self.placement.mean))))
        return self.local.own(self.rule.nodes[index])

    @property
    def mean(self) -> np.ndarray:
        return self.finer.local.own(fetched(self.finer._pass.moments.mean))

    def draw(self, count: int, rng: Rng) -> np.ndarray:
        return self.finer._drawn(count, rng)

    def follower(self, directions: Directions) -> Callable[[np.ndarray], np.ndarray]:
        """From rows of short steps in the params to how far the latents' posterior means move."""
        shift = self.complete(directions).shift
        return lambda steps: np.tensordot(steps, shift, 1)

    @property
    def has_sampler(self) -> bool:
        suited = self.joint.programs.is_large and self.joint.structure.smooth
        return suited and self.streams and self.integration == "quadrature"

    def sampler(self, directions: Directions) -> Sampler:
        level = max(self.level, len(rules.HERMITE) - self.dim)
        source = replace(self, level=level).placed(_TIGHT)
        jitter = Jitter.of(source.rule.nodes, source._pass.shares(dtype=np.float32))
        follower, placement = self.follower(directions), source.local
        return lambda steps, rng: placement.own(jitter.draws(len(steps), rng)) + follower(steps)

    @property
    def tuning(self) -> Tuning:
        factor = self.local.factor
        spread, precision = (factor**2).sum(2), np.linalg.inv(factor @ factor.mT)
        squares = precision.diagonal(axis1=1, axis2=2)
        if self.dim == 1:
            factor, precision = np.sqrt(spread), squares
        return new_tuning(self.joint.structure, 0)._replace(
            spread=spread, squares=squares, precision=precision, factor=factor
        )

    @classmethod
    def about(cls, joint: Joint, theta: np.ndarray, z: np.ndarray) -> Self | None:
        """From the modes uphill from ``z``, at the coarsest level that is worth trying."""
        if joint.programs.is_large:  # off zero, where a kink would waste the first search
            z = z + epsilon() ** 0.5
        found = cls(joint, theta, Placement(z[0], z[0, ..., None] * np.eye(z.shape[2])), 0)
        level = found._first_level()
        if not found.affords(level + 1):
            return None
        joint.programs.prepare_nodes(joint.packing, found.size(level + 1))
        found = replace(found, placement=found._without_series()._at_modes(), level=level)
        # A series starts flat, and on large data a pass of all its nodes would be wasted.
        first = (found.while_flat() if joint.programs.is_large else found).placed()
        if first.objective == -math.inf:
            return None
        same = first.level == level and first.joint is joint
        return first if same else replace(first, joint=joint, level=level)

    def _first_level(self) -> int:
        rough = not self.joint.structure.smooth or self.joint.sites.has_series
        return len(rules.HERMITE) if rough else self._level_for_smooth()

    def _level_for_smooth(self) -> int:
        levels = range(1, len(rules.HERMITE))
        return max(1, sum(self.size(k) * self.joint.cost < _FREE for k in levels))

    def _without_series(self) -> Self:
        """While all are flat. Beyond a plane, that saves far more than its compilation costs."""
        nuisances = self.theta[self.joint.programs.space.marks(lambda site: site.nuisance)]
        if self.dim < 3 or not self.joint.sites.has_series or nuisances.any():
            return self
        return replace(self, joint=self.joint.with_programs(flat=True))

    def while_flat(self) -> Self:
        """With the fewer nodes that serve while every series is held flat."""
        if (self.dim == 1 and not self.joint.programs.is_large) or not self.joint.structure.smooth:
            return self
        return replace(self._without_series(), level=min(self.level, self._level_for_smooth() + 1))
