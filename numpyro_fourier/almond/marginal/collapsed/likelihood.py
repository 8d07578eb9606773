"""The marginal likelihood of a large unit in which most latents are one site's levels.

It is climbed by its evidence lower bound, which is smooth. Draws then measure the small gradient of
what the bound leaves out, and that is added as a linear term.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from numpyro_fourier.almond.backend import epsilon, finite
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import rules
from numpyro_fourier.almond.marginal.collapsed import weights
from numpyro_fourier.almond.marginal.collapsed.bound import Bound
from numpyro_fourier.almond.marginal.collapsed.inner import Slots
from numpyro_fourier.almond.marginal.collapsed.outer import MOST_DIRECTIONS, Frame
from numpyro_fourier.almond.marginal.complete import Complete, assembled
from numpyro_fourier.almond.marginal.computed import Computed, Sampler
from numpyro_fourier.almond.marginal.differences import Resolutions
from numpyro_fourier.almond.marginal.placement import Placement
from numpyro_fourier.almond.marginal.protocol import (
    GOAL,
    IMPOSSIBLE,
    Directions,
    Information,
    Integration,
    MarginalLikelihood,
    StoppingRule,
    Value,
)
from numpyro_fourier.almond.mcmc import curvature
from numpyro_fourier.almond.mcmc.chains import Tuning, new_tuning
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.mcmc.preconditioners import has_matrix

_MOST_DIM = 2  # of a level, for a product rule
_FIRST_LEVEL = 1
_NUDGE = 1e-3  # of the latents, far enough from zero for differences in float32
# In standard errors: the most that a finer rule may move the estimates, if there is one and if not,
_SHIFT, _LAST_SHIFT = 0.03, 0.1
# the noise in the correction that is aimed for, and that which is borne,
_NOISE, _MOST_NOISE = 0.02, 0.1
# and the distance over which a correction holds.
_NEAR = 1.0
_ROUGH = 0.5  # nats of error in a log-likelihood, which blur a likelihood ratio test
_WORSE = 10.0  # nats lost by new directions, which show that their curvature is not to be trusted
_UNCHANGED = 0.25  # the share of a coarse rule's error that may differ between draws and design


class Correction(NamedTuple):
    """The gradient of the likelihood less that of its bound, at ``theta``."""

    theta: np.ndarray
    gradient: np.ndarray
    noise: np.ndarray  # a typical error of that
    variance: float  # of the log weights


def suits(joint: Joint) -> bool:
    structure, sites = joint.structure, joint.sites
    if not (structure.components and structure.smooth) or sites.has_series:
        return False
    if has_matrix(structure) and not joint.programs.is_large:
        return False
    if any(site.masked or site.scaled or site.improper for site in sites.latents):
        return False
    *others, largest = sorted(structure.nodes, key=lambda x: len(x.units))
    sizes = [np.bincount(np.ravel(x.slots))[: len(x.units)] for x in (largest, *others)]
    vectors = sum(x.sum() for x in sizes[1:] if x.max() > 1)
    is_one_unit = np.bincount(largest.units).max() > len(largest.units) / 2
    even = sizes[0].min() == sizes[0].max() <= _MOST_DIM
    return bool(others and is_one_unit and even and vectors <= MOST_DIRECTIONS)


@dataclass(frozen=True, eq=False)
class Collapsed(Computed):
    bound: Bound
    slopes: np.ndarray  # (params, the bound's vector): how that follows them
    correction: Correction | None = None

    @property
    def integration(self) -> Integration:
        return "importance"

    @property
    def integrals(self) -> np.ndarray:
        return np.array([self.objective])

    @property
    def objective(self) -> float:
        if not (added := self.correction):
            return self.bound.value
        return self.bound.value + float(added.gradient @ (self.theta - added.theta))

    def _along_slopes(self, bound: Bound) -> np.ndarray:
        return bound.gradients[0] + self.slopes @ bound.gradients[1]

    @cached_property
    def gradient(self) -> np.ndarray:
        return self._along_slopes(self.bound) + (self.correction.gradient if self.correction else 0)

    @property
    def cost(self) -> float:
        passes = self.bound.passes
        return len(passes) * len(passes[0].rule.nodes) * self.joint.size

    def _with(self, bound: Bound) -> Self:
        return replace(self, bound=bound)

    def nearby(self, theta: np.ndarray) -> Self:
        # Slopes that were refined here, for the complete-data information, serve best.
        slopes = self._followed[0] if "_followed" in vars(self) else self.slopes
        vector = self.bound.vector + (theta - self.theta) @ slopes
        bound = replace(self.bound, theta=theta, vector=vector)
        return replace(self, theta=theta, bound=bound, slopes=slopes)

    def at(self, theta: np.ndarray, rng: Rng) -> Self:
        found = self.nearby(theta)
        return found._with(found.bound.maximised(self.bound.value))

    def of(self, joint: Joint) -> Self:
        bound = replace(self.bound, joint=joint).maximised()
        return replace(self, joint=joint, bound=bound, correction=None)

    def _hessian(self, basis: np.ndarray) -> curvature.Hessian:
        inputs = (self.joint, self.theta, self.position[:1], basis.T)
        return curvature.measure(*inputs, self.weights, np.zeros(0))

    @cached_property
    def _followed(self) -> tuple[np.ndarray, np.ndarray]:
        hessian = self._hessian(np.eye(len(self.theta)))
        scale = curvature.diagonal_scale(abs(hessian.information.diagonal()) + hessian.squares)
        # A scale near zero says nothing, and a standard error of it would be absurdly long.
        units = np.minimum(1 / scale, epsilon() ** -0.1 * (1 + abs(self.theta)))
        return self.bound.followed(self.slopes, units)

    def complete(self, directions: Directions) -> Complete:
        basis, hessian = directions.basis, self._hessian(directions.basis)
        missing = finite(hessian.information @ basis) - basis.T @ self._followed[1] @ basis
        return assembled(self.joint, self.theta, basis, directions.all_bounded, hessian, missing)

    def resolutions(self) -> Resolutions:
        here = replace(self, slopes=self._followed[0])
        return Resolutions([here], here, here)

    def information(self, directions: Directions, rng: Rng, rule: StoppingRule) -> Information:
        found = super().information(directions, rng, rule)
        if not self.correction:
            return found
        noise = np.outer([1.0, -1.0], self.correction.noise @ directions.basis)
        return found._replace(gradient=found.gradient + noise)

    def least_gains(
        self, basis: np.ndarray, information: Information, steps: np.ndarray, rng: Rng
    ) -> np.ndarray:
        found = (self.nearby(theta) for theta in self.theta + steps @ basis.T)
        return np.array([x._with(x.bound.placed()).objective for x in found]) - self.objective

    def _reframed(self) -> Self | None:
        slots, parts = self.bound.slots, self.joint.structure.components
        starts = np.array([np.isin(slots.outer, x.slots) for x in parts])
        if not (bound := self.bound.reframed(starts[starts.any(1)])):
            return None
        bound = bound.placed()
        bound = (bound if bound.value > self.bound.value - _WORSE else self.bound).maximised()
        slopes, kept = np.zeros((len(self.theta), len(bound.vector))), 3 * len(slots.outer)
        slopes[:, :kept] = self.nearby(self.theta).slopes[:, :kept]
        return replace(self, bound=bound, slopes=slopes, correction=None)

    @cached_property
    def _finer(self) -> Bound:
        return replace(self.bound, level=self.bound.level + 1).placed()

    def _is_corrected(self, axes: np.ndarray) -> bool:
        if not (self.correction and axes.size):
            return bool(self.correction)
        moved = np.linalg.lstsq(axes, self.theta - self.correction.theta)[0]
        return bool(np.linalg.norm(moved) < _NEAR)

    def checked(self, axes: np.ndarray) -> Self | None:
        if self.objective == -math.inf:
            return None
        if self._is_corrected(axes):
            return self
        shift = np.linalg.norm(
            (self._along_slopes(self._finer) - self._along_slopes(self.bound)) @ axes
        )
        last = self._finer.level + 1 == len(rules.HERMITE)
        if not shift < (_LAST_SHIFT if last else _SHIFT) + epsilon() ** 0.3:
            return None if last else self._with(self._finer.maximised())
        found = self._reframed()
        return found._corrected(axes) if found else None

    def _corrected(self, axes: np.ndarray) -> Self | None:
        if not axes.size:  # as for params that a user hands in
            count = len(self.theta)
            values, vectors = np.linalg.eigh(self._followed[1])
            axes = vectors / np.sqrt(np.maximum(abs(values), epsilon())) if count else axes
        found = replace(self, slopes=self._followed[0])
        if not (drawn := weights.scores(found.bound, found.slopes, axes, _NOISE)):
            return None
        rows, variance = drawn
        if not (rows @ axes).std(0).max(initial=0.0) / len(rows) ** 0.5 < _MOST_NOISE:
            return None
        gradient, noise = rows.mean(0) - found._along_slopes(found.bound), rows[::2] - rows[1::2]
        added = Correction(self.theta, gradient, noise.mean(0) / 2, variance)
        return replace(found, correction=added)

    def value(self, rng: Rng, goal: float = GOAL) -> Value:
        if self.objective == -math.inf:
            return Value(self, IMPOSSIBLE, 0.0, None)
        found, error = weights.log_likelihood(self.bound, goal, bool(self.correction))
        fine = self._finer
        first = change = fine.value - self.bound.value
        while abs(change) > max(goal, error / 2) and fine.level + 1 < len(rules.HERMITE):
            coarse, fine = fine, replace(fine, level=fine.level + 1)
            change = fine.value - coarse.value
        terms = self.joint.evaluate(self.theta, self.position[:1], terms=True).terms or {}
        penalty = sum(float(terms[site.name].sum()) for site in self.joint.sites.of_kind("penalty"))
        found += fine.value - self.bound.value - penalty
        error = math.hypot(error, change, _UNCHANGED * first)
        complaint = None
        if not error < _ROUGH:
            complaint = f"The log-likelihood is rough: its Monte Carlo error is {error:.2g} nats."
        return Value(self, MarginalLikelihood(found, error, None), penalty, complaint)

    def _packed(self, inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
        return self.bound.slots.packed(self.joint, inner, outer)

    @cached_property
    def position(self) -> np.ndarray:
        first, signs = self.bound.passes[0], np.random.default_rng(0).choice
        x = signs([-1.0, 1.0], first.placement.mean.shape)
        return self._packed(first.placement.own(x), first.outer)[None]

    @property
    def mean(self) -> np.ndarray:
        return np.mean([self._packed(x.mean, x.outer) for x in self._finer.passes], 0)

    def _drawn(self, theta: np.ndarray, rng: Rng) -> np.ndarray:
        bound = self.nearby(theta).bound
        variance = self.correction.variance if self.correction else 0.0
        return bound.given(weights.drawn(bound, variance, rng)).draw(rng)

    def draw(self, count: int, rng: Rng) -> np.ndarray:
        return np.array([self._drawn(self.theta, rng) for _ in range(count)])

    @property
    def has_sampler(self) -> bool:
        return True

    def sampler(self, directions: Directions) -> Sampler:
        return lambda steps, rng: np.array(
            [self._drawn(theta, rng) for theta in self.theta + steps @ directions.basis.T]
        )

    @property
    def tuning(self) -> Tuning:
        """Of chains that have yet to run, since their preconditioner costs more than a fit."""
        return new_tuning(self.joint.structure, 0)

    @classmethod
    def about(cls, joint: Joint, theta: np.ndarray, z: np.ndarray) -> Self | None:
        """From latents ``z``, with the scales that each has given all the others."""
        # Off zero, where kinks are put, since differences of gradients are to come.
        z = z + _NUDGE * np.random.default_rng(0).standard_normal(z.shape)
        slots, parts, flat = Slots.of(joint), joint.structure.components, z[0].ravel()
        along = np.zeros((len(parts), flat.size))
        for row, part in zip(along, parts, strict=True):
            row[part.slots] = 1.0
        found = joint.derivative(theta, z, along[:, :0], along.reshape(-1, *z.shape[1:])).grad_z
        scales = 1 / curvature.diagonal_scale(abs(found.reshape(along.shape) * along).sum(0))
        outer, (_, dim) = slots.outer, slots.inner.shape
        frame = Frame.of(np.zeros((len(outer), 0)), scales[outer])
        placement = Placement(flat[slots.inner], scales[slots.inner][..., None] * np.eye(dim))
        vector = np.r_[flat[outer], np.log(scales[outer]), np.zeros(len(outer))]
        placements = (placement,) * len(frame.design)
        bound = Bound(joint, slots, theta, frame, vector, placements, _FIRST_LEVEL).placed()
        if bound.value == -math.inf:
            return None
        return cls(joint, theta, bound, np.zeros((len(theta), len(vector))))._reframed()
