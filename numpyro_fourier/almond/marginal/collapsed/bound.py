"""The evidence lower bound of the outer latents' approximation, and its maximum at given params."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.joint import Joint, standard_normal
from numpyro_fourier.almond.marginal.collapsed.inner import Inner, Slots
from numpyro_fourier.almond.marginal.collapsed.outer import Frame, stretched
from numpyro_fourier.almond.marginal.placement import Placement

_MOST_STEPS, _HALVINGS, _MEMORY = 40, 12, 8
_LONGEST = 0.5  # step in a log scale or a skewness
_SAFE = 0.1  # nats promised by a step that is too short to need a check
_LEFT = 1e-3  # nats still to gain, whose gradient the slopes allow for
_SHARE = 0.003  # or else this share of what the params' own step has changed
_FOLLOWED = 3e-3  # the share of the information that inexact slopes may add to it
_ROUNDS = 6


@dataclass(frozen=True, eq=False)
class Bound:
    """It is a smooth function of ``theta`` and ``vector``, so long as the placements stay."""

    joint: Joint
    slots: Slots
    theta: np.ndarray
    frame: Frame
    vector: np.ndarray
    placements: tuple[Placement, ...]  # for each point of the design
    level: int

    @cached_property
    def _mapped(self) -> tuple[np.ndarray, np.ndarray]:
        return self.frame.mapped(self.vector, self.frame.design)

    @cached_property
    def passes(self) -> list[Inner]:
        rows = zip(self._mapped[0], self.placements, strict=True)
        return [Inner(self.joint, self.slots, self.theta, *row, self.level) for row in rows]

    @cached_property
    def value(self) -> float:
        entropy = self._mapped[1].mean() - standard_normal(self.frame.design).sum(1).mean()
        found = np.mean([x.value for x in self.passes]) + entropy
        return float(found) if math.isfinite(found) else -math.inf

    @cached_property
    def gradients(self) -> tuple[np.ndarray, np.ndarray]:
        """In the params and in the vector."""
        scores, slopes = map(np.array, zip(*(x.gradients for x in self.passes), strict=True))
        return scores.mean(0), self.frame.pulled(self.vector, self.frame.design, slopes)[0].mean(0)

    @cached_property
    def middle(self) -> Placement:
        """A placement from which to start at other outer latents."""
        return Placement(*(np.mean(x, 0) for x in zip(*self.placements, strict=True)))

    def given(self, outer: np.ndarray) -> Inner:
        return Inner(self.joint, self.slots, self.theta, outer, self.middle, self.level).placed()

    def placed(self) -> Self:
        passes = [self.passes[0].placed()]
        # Where the nodes have far to go, the first point shows the others the way.
        lead = passes[0] is not self.passes[0]
        for x in self.passes[1:]:
            passes.append((replace(x, placement=passes[0].placement) if lead else x).placed())
        found = replace(self, placements=tuple(x.placement for x in passes))
        vars(found)["passes"] = passes  # which have their values already
        return found

    def _natural(self, gradient: np.ndarray, pairs: list) -> np.ndarray:
        """L-BFGS's step, from pairs of earlier steps and falls in the gradient."""
        if not pairs:
            return self.frame.preconditioned(self.vector, gradient)
        *earlier, (step, fall) = pairs
        share = step @ gradient / (step @ fall)
        found = self._natural(gradient - share * fall, earlier)
        return found + (share - fall @ found / (step @ fall)) * step

    def maximised(self, before: float | None = None) -> Self:
        """In the vector. ``before`` is the value at the params from which these are a step."""
        self, pairs = self.placed(), list[tuple]()
        for _ in range(_MOST_STEPS if self.value > -math.inf else 0):
            gradient = self.gradients[1]
            step = self._natural(gradient, pairs[-_MEMORY:])
            enough = 0.0 if before is None else _SHARE * abs(self.value - before)
            if not max(_LEFT, enough) < (promised := gradient @ step / 2) < np.inf:
                break
            step[len(self.slots.outer) :].clip(-_LONGEST, _LONGEST, step[len(self.slots.outer) :])
            for _ in range(_HALVINGS):
                there = replace(self, vector=self.vector + step).placed()
                if there.value > self.value - _SAFE * (promised < _SAFE):
                    break
                step /= 2
            else:
                break
            if step @ (fall := gradient - there.gradients[1]) > 0:
                pairs.append((step, fall))
            self = there
        return self

    def reframed(self, starts: np.ndarray) -> Self | None:
        """With the directions in which the posterior is far from its scales, if they are few."""
        mean, logs, skew, _ = self.frame.parts(self.vector)
        centre, scales, step = self.given(mean), np.exp(logs), epsilon() ** 0.25

        def product(x: np.ndarray) -> np.ndarray:
            there = replace(centre, outer=mean + step * scales * x)
            return scales * (centre.gradients[1] - there.gradients[1]) / step

        if not np.isfinite(centre.gradients[1]).all():
            return self
        if not (found := stretched(product, starts / scales)):
            return None
        values, directions = found
        frame = Frame.of(directions, scales)
        vector = np.r_[mean, logs, skew, np.diag(-np.log(values) / 2).ravel()]
        placements = (centre.placement,) * len(frame.design)
        return replace(self, frame=frame, vector=vector, placements=placements)

    def _product(self, direction: np.ndarray) -> np.ndarray:
        """Minus the Hessian in the params and the vector, times about one standard error."""
        step = epsilon() ** 0.25
        theta, vector = np.split(step * direction, [len(self.theta)])
        there = replace(self, theta=self.theta + theta, vector=self.vector + vector)
        return (np.concatenate(self.gradients) - np.concatenate(there.gradients)) / step

    def followed(self, slopes: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Better ``slopes`` of the best vector in the params, and the information along them.

        The method is Galerkin's, on the space of the preconditioned residuals so far.
        """
        count = len(units)
        rows = np.c_[np.eye(count), slopes] * units[:, None]
        images = np.array([self._product(x) for x in rows])
        for turn in range(_ROUNDS + 1):
            matrix = np.nan_to_num(rows @ images.T + images @ rows.T) / 2
            taken = matrix[:count, count:] @ np.linalg.pinv(matrix[count:, count:], hermitian=True)
            mixing = np.c_[np.eye(count), -taken]
            information = mixing @ matrix @ mixing.T
            values, vectors = np.linalg.eigh(information)
            axes = vectors / np.sqrt(np.maximum(abs(values), epsilon() ** 0.4))
            residuals = np.nan_to_num(axes.T @ mixing @ images[:, count:])
            steps = np.array([self.frame.preconditioned(self.vector, x) for x in residuals])
            sizes, vectors = np.linalg.eigh(steps @ residuals.T)
            if not (due := sizes > _FOLLOWED).any() or turn == _ROUNDS:
                break
            more = np.pad((vectors[:, due] / sizes[due] ** 0.5).T @ steps, ((0, 0), (count, 0)))
            rows, images = np.r_[rows, more], np.r_[images, [self._product(x) for x in more]]
        return (mixing @ rows)[:, count:] / units[:, None], information / np.outer(units, units)
