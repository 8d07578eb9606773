"""Vectors under one learned prior, where each unit says so little that all can share their points.

A matrix holds every unit's likelihood at every point, so a step evaluates the prior once for each
point. Its masses there are scaled to sum to 1, which cancels the error that all units would share.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import special

from numpyro_fourier.almond.backend import finite, is_double
from numpyro_fourier.almond.marginal import pools, prior, terms
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.differences import Resolutions
from numpyro_fourier.almond.marginal.expansion import MOST_RENEWALS, SETTLED, TRUSTED, Expansion
from numpyro_fourier.almond.marginal.importance import has_enough_draws, share_of_noise
from numpyro_fourier.almond.marginal.likelihoods import Likelihoods
from numpyro_fourier.almond.marginal.placement import Placement, turned
from numpyro_fourier.almond.marginal.protocol import GOAL, IMPOSSIBLE, Integration, Value
from numpyro_fourier.almond.marginal.quadrature import Accuracy, Quadrature
from numpyro_fourier.almond.marginal.tables import tabulated
from numpyro_fourier.almond.mcmc.chains import Tuning
from numpyro_fourier.almond.mcmc.draws import Rng

_LEVELS, _MOST_ENTRIES = 6, 1.7e8  # the largest matrix takes 0.7 GB
# Numbers that the model may evaluate for a matrix and its expansion. In a plane a table is at hand.
_WORK_IN_A_PLANE, _WORK = 2e8, 1e10
_ACCURATE, _TOLERABLE = Accuracy(0.05, 0.1), 0.3  # the last in nats, if there is no finer grid
_NOISY = 1.0  # nats of draws' error, from which a climb would follow their pattern
_TYPICAL = 4  # draws of each unit
# Points serve a prior while they hold its mass to this share, and their effective number has not
# fallen by this factor. With so many times the slack they still show where the posteriors are.
_MASS, _THINNED, _SLACK = 0.15, 5.0, 3.0
_FAR_LOWER = 10.0  # nats lost, at which points that no longer serve still rule out a step


@dataclass(frozen=True, eq=False)
class Pooled(Computed):
    source: Quadrature  # a method with nodes for each unit, placed where the points were made
    free: np.ndarray
    direct: np.ndarray  # the free params that act otherwise than through the prior
    level: int
    likelihoods: Likelihoods
    log_weights: np.ndarray
    expansion: Expansion | None = None  # without one, the matrix follows the direct params
    spread: float = 0.0  # the prior's effective number of points, when they were made
    renewals: int = 0
    redrawn: bool = False  # whether the most draws that can be afforded have had a second try

    @property
    def _in_a_plane(self) -> bool:
        return self.source.dim == 2

    @property
    def integration(self) -> Integration:
        return "quadrature" if self._in_a_plane else "importance"

    @property
    def cost(self) -> float:
        return (1 + len(self.log_weights) / len(self.weights)) * self.joint.cost

    @property
    def weights(self) -> np.ndarray:  # type: ignore[override]
        return self.likelihoods.weights

    @property
    def position(self) -> np.ndarray:
        return self.likelihoods.typical

    def _held(self, theta: np.ndarray) -> np.ndarray:
        return self.expansion.held(theta) if self.expansion else theta

    def _masses_at(self, theta: np.ndarray) -> tuple[np.ndarray, float, float]:
        """The prior's, the log of their sum before scaling, and the terms in no unit."""
        logs, rest = self.likelihoods.places.logs(self.joint, self._held(theta), self.weights)
        logs = np.where(logs < np.inf, logs, -np.inf) + self.log_weights
        total = float(special.logsumexp(logs))
        return finite(np.exp(logs - total)), total, rest

    @cached_property
    def _prior(self) -> tuple[np.ndarray, float, float]:
        return self._masses_at(self.theta)

    @cached_property
    def _sums(self) -> np.ndarray:
        return self.likelihoods.over_points(self._prior[0])

    @cached_property
    def integrals(self) -> np.ndarray:
        held = np.log(self._sums) + self.likelihoods.offsets
        return held + self.expansion.integrals(self.theta) if self.expansion else held

    @property
    def objective(self) -> float:
        found = float(self.weights @ self.integrals + self._prior[2])
        return found if math.isfinite(found) else -math.inf

    @cached_property
    def _influences(self) -> np.ndarray:
        """The objective's derivative in the log of each point's weight."""
        wanted = self.likelihoods.over_units(self.weights / self._sums)
        return self._prior[0] * (wanted - self.weights.sum())

    @cached_property
    def gradient(self) -> np.ndarray:
        likelihoods, theta = self.likelihoods, self._held(self.theta)
        found = likelihoods.places.score(self.joint, theta, self._influences, self.weights)
        if self.expansion:
            return self.expansion.gradient(self.theta, found)
        if self.direct.any():
            found += self.direct * likelihoods.score(self._prior[0], self._sums, self._influences)
        return found

    def unit_scores(self, basis: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if self.direct.any() and not self.expansion:
            return self._expanded().unit_scores(basis, steps)
        thetas = self.theta + (basis * steps).T
        changes = np.array([self._masses_at(theta)[0] - self._prior[0] for theta in thetas])
        found = self.likelihoods.over_points(changes) / self._sums
        if self.expansion:
            here = self.expansion.integrals(self.theta)
            found += np.array(
                [self.expansion.integrals(x) - here + 0 * self.weights for x in thetas]
            )
        return finite(found) / steps[:, None]

    @cached_property
    def _effective(self) -> np.ndarray:
        return self._sums**2 / self.likelihoods.over_points(self._prior[0] ** 2, 2)

    @cached_property
    def _placement(self) -> Placement:
        """At each posterior's moments, as far as its points can tell them."""
        old, dim = self.source.local, self.source.dim
        x = self.likelihoods.points - (middle := old.mean.mean(0))
        powers = np.concatenate([x.T, (x.T * x.T[:, None]).reshape(dim**2, -1)])
        found = finite(self.likelihoods.over_points(powers * self._prior[0]) / self._sums).T
        mean, effective = found[:, :dim], finite(self._effective)
        covariance = found[:, dim:].reshape(-1, dim, dim) - mean[:, None] * mean[..., None]
        share = (effective / (effective + dim))[:, None, None]
        covariance = share * covariance + (1 - share) * old.factor @ old.factor.mT
        return Placement(mean + middle, np.linalg.cholesky(covariance))

    @cached_property
    def _own(self) -> Quadrature:
        """The source's method, here."""
        placement = self._placement if self._in_a_plane else turned(self._placement)
        return replace(self.source, joint=self.joint, theta=self.theta, placement=placement)

    def _serves(self, slack: float = 1.0) -> bool:
        masses, log_total, _ = self._prior
        return abs(log_total) < slack * _MASS and self.spread * (masses @ masses) < slack * _THINNED

    def _remade(self, theta: np.ndarray) -> Self:
        """On the same points, with the matrix at these params and no expansion."""
        likelihoods = replace(self.likelihoods, theta=theta)
        return replace(self, theta=theta, likelihoods=likelihoods, expansion=None)

    def _expanded(self) -> Self:
        return replace(self, expansion=Expansion(self, self.direct)) if self.direct.any() else self

    def nearby(self, theta: np.ndarray) -> Self:
        if self.expansion or not (theta - self.theta)[self.direct].any():
            return replace(self, theta=theta)
        return self._remade(theta)

    def at(self, theta: np.ndarray, rng: Rng) -> Any:
        found = self.nearby(theta)
        if self.expansion and not self.expansion.size(theta) < TRUSTED:
            found = self._remade(theta)._expanded()
        if found._serves() or found.objective < self.objective - _FAR_LOWER:
            return found
        if found._serves(_SLACK) and found.objective > -math.inf:
            own = found._own
        elif (own := self._own.at(theta, rng)).objective == -math.inf:
            return own
        return self._about(own)

    def _about(self, own: Quadrature) -> Computed:
        found = _anew(own, self.free, self.direct, self.level, again=True)
        return replace(found, redrawn=True) if self.redrawn and isinstance(found, Pooled) else found

    def renewed(self) -> Any:
        """Well before a step would need it, since new points' noise could hide that step's gain."""
        return self if self._serves(1 / 2) else self._about(self._own)

    def value_at(self, theta: np.ndarray, rng: Rng, goal: float) -> Value:
        """Far away, the units' own nodes cost less than new points."""
        if self.nearby(theta)._serves():
            return super().value_at(theta, rng, goal)
        return self._own.value_at(theta, rng, goal)

    @cached_property
    def finer(self) -> "Pooled":
        typical = self.likelihoods.draw(
            self._prior[0], self._levels(_TYPICAL, np.random.default_rng(0))
        )
        return _made(self._own, typical, self.free, self.direct, self.level + 1)

    def _levels(self, count: int, rng: Rng) -> np.ndarray:
        return rng.random((count, len(self.weights)))

    def error(self) -> float:
        """Of the finer points' log-likelihood. For draws, it is that of independent ones."""
        if self._in_a_plane:
            change = self.weights * (self.finer.integrals - self.integrals)
            found = max(abs(change.sum()), np.linalg.norm(change))
        else:
            found = np.linalg.norm(self.finer._influences)
        return float(found) if np.isfinite(found) else math.inf

    def value(self, rng: Rng, goal: float = GOAL) -> Value:
        if self.objective == -math.inf or self.error() == math.inf:
            return Value(self, IMPOSSIBLE, 0.0, None)
        return terms.total(self, self.finer.integrals, self.error(), None)

    def _is_accurate(self, axes: np.ndarray) -> bool:
        change = (self.finer.gradient - self.gradient) @ axes
        near = np.linalg.norm(change) * share_of_noise(len(change)) < _ACCURATE.shift
        return near and self.error() < (_ACCURATE.nats if self._in_a_plane else _TOLERABLE)

    def _better(self, axes: np.ndarray) -> "Pooled | None":
        """Points that would serve better here, if any are needed and affordable."""
        if self._is_accurate(axes) or self.error() == math.inf:
            return None
        if _affords(self.source, self.direct, self.level + 2):
            return self.finer._expanded()
        if self._in_a_plane or self.redrawn:
            return None
        # These were placed by coarser ones, at params that had gained from those ones' pattern.
        found = _made(self.finer._own, self.finer.position, self.free, self.direct, self.level)
        return replace(found, redrawn=True)._expanded()

    def checked(self, axes: np.ndarray) -> Any:
        if self.objective == -math.inf:
            return None
        unsettled = self.expansion and self.expansion.size(self.theta) > SETTLED
        if unsettled and self.renewals < MOST_RENEWALS:
            # Draws have far more error than an expansion, and new ones bring a new expansion.
            better = None if self._in_a_plane or self.redrawn else self._better(axes)
            return (
                better or replace(self._remade(self.theta), renewals=self.renewals + 1)._expanded()
            )
        if self._is_accurate(axes):
            return self
        if better := self._better(axes):
            return better
        # No other method would do better than the last points, and the verdict sees their error.
        if self._in_a_plane:
            return self if self.error() < _TOLERABLE else tabulated(self._own.placed(), self.free)
        enough = has_enough_draws(self.finer._effective, self.source.dim)
        return self if enough else self._own.placed()

    def resolutions(self) -> Resolutions:
        # The last grid serves only a pair of gradients, and so needs no expansion.
        if self._in_a_plane and _affords(self.source, 0 * self.direct, self.level + 2):
            return Resolutions([self], self.finer._expanded(), self.finer.finer)
        return Resolutions([self], self.finer, None)

    @property
    def mean(self) -> np.ndarray:
        return self.finer._placement.mean

    def draw(self, count: int, rng: Rng) -> np.ndarray:
        return self.finer.likelihoods.draw(self.finer._prior[0], self._levels(count, rng))

    @property
    def tuning(self) -> Tuning:
        return self.source.tuning


def _affords(source: Quadrature, direct: np.ndarray, level: int) -> bool:
    size, most = pools.size(level), _WORK_IN_A_PLANE if source.dim == 2 else _WORK
    held = level < _LEVELS and size * len(source.weights) < _MOST_ENTRIES
    return held and size * source.joint.size * (1 + direct.sum()) < most


def _made(
    source: Quadrature, typical: np.ndarray, free: np.ndarray, direct: np.ndarray, level: int
) -> Pooled:
    joint, theta = source.joint, source.theta
    points, log_weights = (pools.on_grid if source.dim == 2 else pools.drawn)(source.local, level)
    likelihoods = Likelihoods(joint, theta, points, typical, source.weights)
    found = Pooled(joint, theta, source, free, direct, level, likelihoods, log_weights)
    return replace(found, spread=1 / (found._prior[0] @ found._prior[0]))


def _anew(
    source: Quadrature, free: np.ndarray, direct: np.ndarray, least: int, again: bool = False
) -> Computed:
    """At the first level that serves, or else the source itself.

    Less is asked of the most draws when they are made ``again``. Each unit's own would be far
    slower and no better, and the check at the maximum has the last word.
    """
    if not pools.has_volume(source.local):
        return source
    draws, resolves = source.dim > 2, pools.draws_resolve if source.dim > 2 else pools.grid_resolves
    levels = [k for k in range(least, _LEVELS) if _affords(source, direct, k + 1)]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_TYPICAL, *source.local.mean.shape))
    for level in levels:
        lenient = again and draws and level == levels[-1]
        if lenient or resolves(source.local, level):
            found = _made(source, source.local.own(signs), free, direct, level)
            if not (found._serves(1 / 2 if lenient else 1 / 4) and found.objective > -math.inf):
                continue
            if not draws or level == levels[-1] or np.linalg.norm(found._influences) < _NOISY:
                return found._expanded()
    return source


def pooled(source: Quadrature, free: np.ndarray) -> Computed:
    """On shared points, if the model, the ``free`` params and the posteriors allow them."""
    joint, theta = source.joint, source.theta
    plain = joint.spare is None and not any(site.masked for site in joint.sites.latents)
    on_host = is_double() and not joint.programs.is_spread
    if not (source.dim > 1 and len(source.weights) > 1 and plain and on_host):
        return source
    if not prior.is_shared(joint, theta):
        return source
    direct = prior.direct(joint, theta, source.local.mean[None] + source.local.factor.sum(2), free)
    return source if 2 * direct.sum() > free.sum() else _anew(source, free, direct, 0)
