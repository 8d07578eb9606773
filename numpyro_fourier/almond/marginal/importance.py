"""Small units of too many dimensions for a product rule, by quasi-Monte Carlo importance sampling.

The same points serve at every value of the params, so the estimate is as smooth as a quadrature.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from numpyro_fourier.almond.backend import namespace
from numpyro_fourier.almond.marginal import rules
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
_LAST_TURN = 100  # a seed that no move uses
_ALWAYS = 512  # points that a rule may have whatever it costs


@dataclass(frozen=True, eq=False)
class Importance(Quadrature):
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

    def placed(self, *args: float) -> Self:
        """And then all are turned, since a unit's points have also had a say in their staying."""
        series = self.theta[self.joint.programs.space.marks(lambda site: site.nuisance)]
        if self.joint.sites.has_series and not (series.any() or self.level):
            self = replace(self, placement=self._at_modes())  # better than so few points' moments
        if (found := Quadrature.placed(self, *args)) is not self:
            found = replace(found, placement=turned(found.placement, _LAST_TURN))
        vars(found)["_fresh"] = found._noise
        return found

    @cached_property
    def _fresh(self) -> float:
        """The noise when the points were placed."""
        return self._noise

    def at(self, theta: np.ndarray, rng: Rng) -> Self:
        found = self.nearby(theta)
        fewest = min(self.dim / 4, (1 + self._effective.min()) / 2)
        if not (found._noise < _OUTRUN * self._noise and found._effective.min() > fewest):
            return found.placed()
        vars(found)["_fresh"] = self._fresh
        return found

    def renewed(self) -> Self:
        stale = self._noise > _STALE * self._fresh
        return self.placed() if stale else self

    def _at_modes(self) -> Placement:
        return turned(super()._at_modes())

    def _first_level(self) -> int:
        """A series would fit the pattern of the fewest points."""
        return int(self.joint.sites.has_series and self.affords(2))

    def while_flat(self) -> Self:
        return replace(self, level=0)

    def resolutions(self) -> Resolutions:
        """Chains are a cheaper way to better curvature than more points are."""
        return super().resolutions()._replace(refinable=False)

    def _widened(self) -> None:
        return None

    def _shift(self, change: np.ndarray) -> float:
        """Noise has no direction of its own, so each of many estimates gets a small part of it."""
        return super()._shift(change) * min(1.0, _UNLUCKY / len(change) ** 0.5)

    def checked(self, axes: np.ndarray) -> Self | None:
        least = max(_TOO_FEW * self.dim, _EFFICIENCY * self.size(self.level + 1))
        found, last = super().checked(axes), not self.affords(self.level + 2)
        if last and self.joint.sites.has_series and self.error() < np.inf:
            # Chains are noisier still in a series' coefficients, and the verdict sees these errors.
            return self if (self.finer._effective > _TOO_FEW * self.dim).mean() > 1 - _FEW else None
        if found is self and not self.finer._effective.min() > least:
            return None if last else self.finer
        return found
