"""Small units of too many dimensions for a product rule, by quasi-Monte Carlo importance sampling.

The same points serve at every value of the params, so the estimate is as smooth as a quadrature.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from numpyro_fourier.almond.backend import namespace
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import rules
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.differences import Resolutions
from numpyro_fourier.almond.marginal.placement import Placement, turned
from numpyro_fourier.almond.marginal.protocol import Integration
from numpyro_fourier.almond.marginal.quadrature import Accuracy, Quadrature
from numpyro_fourier.almond.mcmc.draws import Rng

# Effective draws for each dimension: below the first, moments are noise; below the second, the
# weights are too uneven for their variance to show it.
_ENOUGH, _TOO_FEW = 4, 10
_EFFICIENCY = 0.02  # likewise, as a share of the draws
_FEW = 0.02  # the share of the units that may fall short of that, under a series
_UNLUCKY = 3.0  # times its typical size that the noise along one direction may be
# How many times more noise a unit's points may have on average: than when they were placed, and
# than a step before. New points bring new noise, which would hide what a short step gains.
_STALE, _OUTRUN = 1.3, 2.0
_MOST_IDLE = 3  # renewals that change nothing beyond their noise, after which the points stay
_LAST_TURN = 100  # a seed that no move uses
_ALWAYS = 512  # points that a rule may have whatever it costs


def has_enough_draws(effective: np.ndarray, dim: int) -> bool:
    """Under a series, where chains would be noisier still."""
    return bool((effective > _TOO_FEW * dim).mean() > 1 - _FEW)


def share_of_noise(count: int) -> float:
    """Noise has no direction of its own, so each of many estimates gets a small part of it."""
    return min(1.0, _UNLUCKY / max(count, 1) ** 0.5)


class Renewal(NamedTuple):
    """Of the points, when they were last placed."""

    noise: float
    objective: float
    idle: int  # renewals running between which no more changed than their noise explains


@dataclass(frozen=True, eq=False)
class Importance(Quadrature):
    renewal: Renewal | None = None

    overstatement: ClassVar = 2.0  # since four times the points at least halve the error

    @property
    def accuracies(self) -> tuple[Accuracy, ...]:
        least = Accuracy(0.3, 0.1)
        # The information of a series' many coefficients is never cheap.
        series = self.joint.sites.has_series
        return (least,) * 3 if series else (Accuracy(0.01, 0.01), Accuracy(0.05, 0.04), least)

    @property
    def integration(self) -> Integration:
        return "importance"

    @property
    def rule(self) -> rules.Rule:
        return rules.importance(self.level, self.dim)

    def size(self, level: int) -> int:
        return rules.importance_size(level, self.dim)

    @property
    def _effective(self) -> np.ndarray:
        return self._pass.moments.effective

    @property
    def _always(self) -> int:
        return _ALWAYS

    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Shrunk towards the present ones, as far as their noise could explain the difference."""
        (mean, covariance, mismatch), dim = super()._moments(), self.dim
        xp, effective = namespace(mean), self._effective
        noise = dim * (dim + 3) / 2 / xp.maximum(effective, _ENOUGH * dim)
        belief, identity = xp.maximum(1 - noise / mismatch, 0.0), np.eye(dim)
        share = xp.minimum(belief, effective / (effective + dim))  # a few points span no volume
        covariance = identity + share[:, None, None] * (covariance - identity)
        return belief[:, None] * mean, covariance, xp.maximum(mismatch - 3 * noise, 0.0)

    def _is_lost(self, mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        # Under a series, one mode says less of a posterior than even a few points do.
        enough = self.dim * (0.5 if self.joint.sites.has_series else _ENOUGH)
        return ~(self._effective > min(enough, self.size(self.level) / 8))

    def _moved(self, placement: Placement, due: np.ndarray, attempt: int) -> Self:
        """Only the units that need it, and turned: points fitted to their weights are biased."""
        return replace(self, placement=turned(placement, 1 + attempt).where(due, self.placement))

    @property
    def _noise(self) -> float:
        return float((1 / self._effective).mean())

    @property
    def scatter(self) -> float:
        """The objective's Monte Carlo error, were the points independent."""
        return float((1 / self._effective).sum()) ** 0.5

    def placed(self, *args: float) -> Self:
        """And then all are turned, since a unit's points have also had a say in their staying."""
        nuisances = self.theta[self.joint.programs.space.marks(lambda site: site.nuisance)]
        if self.joint.sites.has_series and not (nuisances.any() or self.level):
            self = replace(self, placement=self._at_modes())  # better than so few points' moments
        if (found := Quadrature.placed(self, *args)) is not self:
            found = replace(found, placement=turned(found.placement, _LAST_TURN))
        before = self.renewal
        level = before and not abs(found.objective - before.objective) > 2 * found.scatter
        idle = before.idle + 1 if before and level else 0
        return found._with(Renewal(found._noise, found.objective, idle))

    def _with(self, renewal: Renewal) -> Self:
        found = replace(self, renewal=renewal)
        vars(found)["_pass"] = self._pass  # which is the same
        return found

    @property
    def _is_settled(self) -> bool:
        """A climb could chase the noise of each new set of points for ever."""
        return bool(self.renewal and self.renewal.idle >= _MOST_IDLE)

    def at(self, theta: np.ndarray, rng: Rng) -> Self:
        found = self.nearby(theta)
        if self._is_settled:
            return found if found._noise < _OUTRUN**2 * self._noise else found.placed()
        fewest = min(self.dim / 4, (1 + self._effective.min()) / 2)
        serves = found._noise < _OUTRUN * self._noise and found._effective.min() > fewest
        return found if serves else found.placed()

    def renewed(self) -> Self:
        stale = not self.renewal or self._noise > _STALE * self.renewal.noise
        return self.placed() if stale and not self._is_settled else self

    def is_redrawn(self, before: Computed) -> bool:
        return not (isinstance(before, Importance) and before.placement is self.placement)

    def of(self, joint: Joint) -> Self:
        return Quadrature.of(replace(self, renewal=None), joint)

    def _at_modes(self) -> Placement:
        return turned(super()._at_modes())

    def _first_level(self) -> int:
        """A series would fit the pattern of the fewest points."""
        return int(self.joint.sites.has_series and self.affords(2))

    def while_flat(self) -> Self:
        return replace(self._without_series(), level=0)

    def resolutions(self) -> Resolutions:
        """Chains are a cheaper way to better curvature than more points are."""
        return super().resolutions()._replace(refinable=False)

    def _widened(self) -> None:
        return None

    def _shift(self, change: np.ndarray) -> float:
        return super()._shift(change) * share_of_noise(len(change))

    def checked(self, axes: np.ndarray) -> Self | None:
        least = max(_TOO_FEW * self.dim, _EFFICIENCY * self.size(self.level + 1))
        found, last = super().checked(axes), not self.affords(self.level + 2)
        if last and self.joint.sites.has_series and self.error() < np.inf:
            # The verdict sees these errors.
            return self if has_enough_draws(self.finer._effective, self.dim) else None
        if found is self and not self.finer._effective.min() > least:
            return None if last else self.finer
        return found
