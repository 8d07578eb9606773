"""The marginal likelihood to second order in a few params, beside a table that serves the rest."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numpyro_fourier.almond.backend import epsilon, finite
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.protocol import Directions

MOST_RENEWALS = 6
# Nats in the terms of second order: for a step to trust, and for standard errors.
TRUSTED, SETTLED = 2.0, 0.005


@dataclass(frozen=True, eq=False)
class Expansion:
    """What the ``direct`` params add, from their values in the ``source``."""

    source: Computed
    direct: np.ndarray  # a mask of the params that act otherwise than through the prior

    def held(self, theta: np.ndarray) -> np.ndarray:
        return np.where(self.direct, self.source.theta, theta)

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """For each direct param, its row of the Hessian and each unit's score."""
        source, columns = self.source, np.eye(len(self.direct))[:, self.direct]
        bounded = source.joint.programs.space.bounded(source.theta, columns.T)
        steps = epsilon() ** 0.25 / source.complete(Directions(columns, bounded, False)).scale
        moved = map(source.nearby, source.theta + (columns * steps).T)
        changes = [(x.gradient - source.gradient, x.integrals - source.integrals) for x in moved]
        rows, scores = (finite(np.array(x)) / steps[:, None] for x in zip(*changes, strict=True))
        rows[:, self.direct] = (rows[:, self.direct] + rows[:, self.direct].T) / 2
        return rows, scores

    def _quadratic(self, theta: np.ndarray) -> tuple[float, float]:
        """Twice the term in the direct params alone, and the one that couples them to the rest."""
        step = theta - self.source.theta
        if not step[self.direct].any():
            return 0.0, 0.0
        terms = step[self.direct] @ self._derivatives[0] * step
        return terms[self.direct].sum(), terms[~self.direct].sum()

    def size(self, theta: np.ndarray) -> float:
        """Of the terms of second order, in nats."""
        own, coupling = self._quadratic(theta)
        return abs(own) / 2 + abs(coupling)

    def integrals(self, theta: np.ndarray) -> np.ndarray | float:
        """Only their weighted sum is right to second order."""
        if not (step := (theta - self.source.theta)[self.direct]).any():
            return 0.0
        (own, coupling), weights = self._quadratic(theta), self.source.weights
        found, total = step @ self._derivatives[1], step @ self.source.gradient[self.direct]
        return found + (total + own / 2 + coupling - weights @ found) / weights.sum()

    def gradient(self, theta: np.ndarray, held: np.ndarray) -> np.ndarray:
        """From the table's gradient, with the direct params ``held``."""
        if not self.direct.any():
            return held
        found, step = np.where(self.direct, self.source.gradient, held), theta - self.source.theta
        if step.any():
            rows = self._derivatives[0]
            found += step[self.direct] @ rows * ~self.direct
            found[self.direct] += rows @ step
        return found
