"""The marginal likelihood in closed form: without latents, or where their posterior is Gaussian."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.joint import Evaluation, Joint
from numpyro_fourier.almond.marginal import terms
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.protocol import (
    GOAL,
    IMPOSSIBLE,
    Directions,
    Information,
    Integration,
    StoppingRule,
    Value,
)
from numpyro_fourier.almond.mcmc import curvature, factors, kernels
from numpyro_fourier.almond.mcmc.chains import Tuning, new_tuning
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.mcmc.preconditioners import Gaussian, diagonal_of, gaussian
from numpyro_fourier.almond.model.probe import Probe

_REFINEMENTS = 3  # Newton steps, of which the later only undo rounding
_REACHES = (1.0, 30.0)  # posterior sds, at which the density must be quadratic
_NUDGE = 0.3  # of the params, since a term may start with a size of zero
_ROUNDING = 1e3  # times epsilon, relative to the largest value of the density
_CANCELLING = 100  # times epsilon and the variance inflation, with room for the derivatives
_NOTICEABLE = 1e-3  # nats of rounding, from which the value no longer counts as exact
_INFLATED = 1e4  # the variance inflation from which rounding shows in the information
_SAME = 1e-4  # nats, within which two points are too near for their information to differ
_AT_ONCE = 2**22  # numbers
_CHANGE = 1e-4  # share by which a difference changes the precision
_TRACE_PRICE = 4  # evaluations that cost as much as one colour of a Hessian at two params


@dataclass(frozen=True, eq=False)
class Plain(Computed):
    """A model with no latents, or with discrete ones alone, which its terms have summed out."""

    @property
    def integration(self) -> Integration:
        return "exact"

    @property
    def position(self) -> np.ndarray:
        return np.zeros((1, 0, 1))

    @cached_property
    def _here(self) -> Evaluation:
        return self.joint.evaluate(self.theta, self.position)

    @property
    def integrals(self) -> np.ndarray:
        return np.zeros(0)

    @property
    def objective(self) -> float:
        return float(
            np.nan_to_num(self._here.total[0], nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        )

    @property
    def gradient(self) -> np.ndarray:
        return self._here.score[0]

    @property
    def cost(self) -> float:
        return self.joint.cost

    @property
    def tuning(self) -> Tuning:
        return new_tuning(self.joint.structure, 0)

    def gradients(self, thetas: np.ndarray) -> np.ndarray:
        return self.joint.evaluate(thetas, self.position.repeat(len(thetas), 0)).score

    @property
    def mean(self) -> np.ndarray:
        return self.position[0]

    def draw(self, count: int, rng: Rng) -> np.ndarray:
        return self.position

    def checked(self, axes: np.ndarray) -> Self:
        return self

    def at(self, theta: np.ndarray, rng: Rng) -> Self:
        return self.nearby(theta)

    def value(self, rng: Rng, goal: float = GOAL) -> Value:
        return terms.total(self, self.integrals, 0.0, None)


class _Posterior(NamedTuple):
    precision: np.ndarray
    factor: np.ndarray  # as `gaussian` takes it
    about: Gaussian
    mode: np.ndarray  # (1, units, dim)
    here: Evaluation  # at the mode


def _factor(joint: Joint, precision: np.ndarray) -> np.ndarray | None:
    """None unless the precision is positive definite."""
    if (pattern := joint.structure.pattern) is not None:
        return precision if factors.factorise(pattern, precision) else None
    if precision.ndim == 2:
        return precision**-0.5 if ((precision > 0) & (precision < np.inf)).all() else None
    try:
        found = np.linalg.inv(np.linalg.cholesky(precision)).mT
    except np.linalg.LinAlgError:
        return None
    return found if np.isfinite(found).all() else None


@dataclass(frozen=True, eq=False)
class Exact(Computed):
    """Where the log density is quadratic in the latents, Laplace's approximation has no error."""

    start: np.ndarray  # (1, units, dim): any value of the latents

    @property
    def integration(self) -> Integration:
        return "exact"

    def _precision(self, theta: np.ndarray, z: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return curvature.quadratic_precision(self.joint, theta, z, weights)

    @cached_property
    def _posterior(self) -> _Posterior | None:
        joint, z = self.joint, self.start
        here = joint.evaluate(self.theta, z)
        precision = self._precision(self.theta, z, here.weights[0])
        if (factor := _factor(joint, precision)) is None:
            return None
        about, last = gaussian(joint.structure, factor), np.inf
        for _ in range(_REFINEMENTS):
            step = about.solve(here.grad_z)
            if not epsilon() ** 1.5 < (left := np.sum(step * here.grad_z)) < last / 100:
                break
            z, here, last = z + step, joint.evaluate(self.theta, z + step), left
            if left < 1:  # so short a step has no rounding to undo
                break
        return _Posterior(precision, factor, about, z, here)

    @property
    def posterior(self) -> _Posterior:
        assert self._posterior, "only a finite likelihood has one"
        return self._posterior

    @cached_property
    def integrals(self) -> np.ndarray:
        if not (found := self._posterior):
            return np.full(self.start.shape[1], -np.inf)
        constant = self.start.shape[2] * math.log(2 * math.pi)
        return found.here.units[0] + (constant - found.about.log_det()) / 2

    @cached_property
    def objective(self) -> float:
        if not (found := self._posterior):
            return -np.inf
        value = found.here.total[0] + found.here.weights[0] @ (self.integrals - found.here.units[0])
        return float(value) if np.isfinite(value) else -np.inf

    @cached_property
    def _inflation(self) -> np.ndarray:
        """Each unit's largest variance inflation factor, among latents with a dense precision."""
        if not (found := self._posterior) or found.precision.ndim < 3:
            return np.zeros(self.start.shape[1])
        return (found.precision.diagonal(axis1=1, axis2=2) * (found.factor**2).sum(2)).max(1)

    @cached_property
    def rounding(self) -> float:
        """As a correlation nears 1, the precision's determinant is a small difference."""
        if not self._inflation.any():
            return 0.0
        return float(_CANCELLING * epsilon() * self._inflation @ self.posterior.here.weights[0])

    def information(self, directions: Directions, rng: Rng, rule: StoppingRule) -> Information:
        """A correlation of 1 is first drawn back from its end, as far as costs nothing."""
        near = self
        for axis in directions.basis.T[directions.all_bounded]:
            while (inflation := near._inflation.max(initial=0.0)) > _INFLATED:
                other = near.nearby(near.theta - np.sign(near.theta @ axis) * axis)
                if other.objective < self.objective - _SAME:
                    break
                if other._inflation.max() > inflation / 2:
                    break
                near = other
        found = Computed.information(near, directions, rng, rule)
        shift = (self.gradient - near.gradient) @ directions.basis
        return found._replace(gradient=found.gradient + shift)

    @cached_property
    def gradient(self) -> np.ndarray:
        if not (found := self._posterior):
            return self.theta + np.nan
        if self._by_traces:
            return found.here.score[0] - self._log_det_gradient() / 2
        # The score is quadratic in the latents, so two points on each axis give its mean exactly.
        (_, units, dim), total = self.start.shape, np.zeros(len(self.theta))
        at_once = max(1, _AT_ONCE // self.start.size)
        for first in range(0, dim, at_once):
            noise = np.eye(min(at_once, dim - first), dim, first)[:, None].repeat(units, 1)
            offsets = dim**0.5 * self.posterior.about.scaled(noise)
            z = found.mode + np.concatenate([offsets, -offsets])
            total += self.joint.evaluate(self.theta, z).score.sum(0)
        return total / (2 * dim)

    @property
    def _by_traces(self) -> bool:
        passes = curvature.passes_for_precision(self.joint.structure)
        large = self.joint.structure.pattern is not None
        return large and self.start.shape[2] > _TRACE_PRICE * passes * min(len(self.theta), 8)

    def _log_det_gradient(self) -> np.ndarray:
        """By differences of the precision, in each param that it depends on."""
        joint, found, theta = self.joint, self.posterior, self.theta
        pattern = joint.structure.pattern
        assert pattern is not None
        weights, offsets = found.here.weights[0], _REACHES[-1] * found.about.scaled(self._signs)
        # A score that is linear in the latents shows a param that the precision does not read.
        ends = joint.evaluate(theta, found.mode + np.concatenate([offsets, -offsets])).score
        bend = abs(ends.mean(0) - found.here.score[0])
        sds = diagonal_of(joint.structure, found.precision).ravel() ** -0.5
        result, share = np.zeros(len(theta)), max(_CHANGE, epsilon() ** (1 / 3))
        for j in np.flatnonzero(bend > epsilon() ** 0.5 * abs(ends).max(0)):
            step = share
            for _ in range(_REFINEMENTS):  # in case the param has units
                move = step * (np.arange(len(theta)) == j)
                above, below = (
                    self._precision(theta + x, found.mode, weights) for x in (move, -move)
                )
                change = (above - below) / (2 * step)
                size = step * abs(change * sds[pattern.rows] * sds[pattern.columns]).max()
                if size == 0 or share / 1e4 < size < 10 * share:
                    break
                step = min(step * share / size, 1e4 * step)
            result[j] = weights @ found.about.trace_of_solve(change)
        return result

    @property
    def cost(self) -> float:
        passes = curvature.passes_for_precision(self.joint.structure)
        more = _TRACE_PRICE * passes * len(self.theta) if self._by_traces else self.start.shape[2]
        return 2 * (passes + more) * self.joint.cost

    @property
    def _signs(self) -> np.ndarray:
        return np.random.default_rng(0).choice([-1.0, 1.0], self.start.shape)

    @cached_property
    def position(self) -> np.ndarray:
        if not self._posterior:
            return self.start
        return self.posterior.mode + np.array([[[1.0]], [[-1.0]]]) * self.posterior.about.scaled(
            self._signs
        )

    @property
    def tuning(self) -> Tuning:
        structure, found = self.joint.structure, self.posterior
        squares, tuning = diagonal_of(structure, found.precision), new_tuning(structure, 0)
        if structure.pattern is not None:  # a quarter turn draws a Gaussian afresh
            tuning = tuning._replace(log_step=0 * tuning.log_step + np.log(kernels.QUARTER_TURN))
        return tuning._replace(
            centre=found.mode[0],
            spread=1 / squares,
            squares=squares,
            precision=found.precision,
            factor=found.factor,
        )

    @property
    def mean(self) -> np.ndarray:
        return self.posterior.mode[0]

    def draw(self, count: int, rng: Rng) -> np.ndarray:
        noise = rng.standard_normal((count, *self.start.shape[1:]))
        return self.posterior.mode + self.posterior.about.scaled(noise)

    def nearby(self, theta: np.ndarray) -> Self:
        return replace(
            self, theta=theta, start=self.posterior.mode if self._posterior else self.start
        )

    def at(self, theta: np.ndarray, rng: Rng) -> Self:
        return self.nearby(theta)

    def value(self, rng: Rng, goal: float = GOAL) -> Value:
        if self.objective == -np.inf:
            return Value(self, IMPOSSIBLE, 0.0, None)
        error = self.rounding if self.rounding > _NOTICEABLE else 0.0
        return terms.total(self, self.integrals, error, None)

    def checked(self, axes: np.ndarray) -> Self | None:
        if self.objective == -np.inf:
            return None
        rng, mode = np.random.default_rng(0), self.posterior.mode
        noise = rng.standard_normal((len(_REACHES), *mode.shape[1:]))
        far = mode + np.reshape(_REACHES, (-1, 1, 1)) * self.posterior.about.scaled(noise)
        return self if is_quadratic(self.joint, self.theta, mode, far) else None


def is_quadratic(joint: Joint, theta: np.ndarray, start: np.ndarray, ends: np.ndarray) -> bool:
    """Whether the log density is a parabola along the line through ``start`` and each end."""
    # Uneven stops, since a density that is symmetric about the start would pass on even ones.
    stops = np.array([0.0, 1.0, -0.6, 0.3])
    lines = ends - start
    found = joint.evaluate(theta, np.concatenate(start + stops[:, None, None, None] * lines))
    values = found.units.reshape(len(stops), len(ends), -1)
    slopes = found.grad_z.reshape(len(stops), *ends.shape)
    along, t = (slopes * lines).sum(-1), stops[:, None, None]
    bend = along[1] - along[0]
    off = abs(values - values[0] - t * along[0] - t**2 * bend / 2) + abs(
        along - along[0] - t * bend
    )
    # A latent is itself rounded, by a share of its size.
    size = (abs(values) + (abs(slopes) * (abs(start) + abs(ends))).sum(-1)).max(0)
    return bool((off <= _ROUNDING * epsilon() * (1 + size) + epsilon() ** 0.5).all())


def gaussian_posterior(joint: Joint, theta: np.ndarray, start: np.ndarray) -> Exact | None:
    """If the density is quadratic at far draws, under these params and under others nearby."""
    probe = Probe(joint.programs, theta)
    ends = joint.packing.pack(probe.draw(theta), start) + probe.rng.standard_normal(start.shape)
    for at in (theta, probe.nudged(theta, _NUDGE)):
        if np.isfinite(joint.evaluate(at, ends).total).all() and not is_quadratic(
            joint, at, start, ends
        ):
            return None
    return Exact(joint, theta, start).checked(np.zeros((len(theta), 0)))
