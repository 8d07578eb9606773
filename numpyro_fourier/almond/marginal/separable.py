"""Units whose log density is a sum over their coordinates, as a Dirichlet's is in its sticks.

The integral is then a product of integrals along the axes through any one point.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from numpyro_fourier.almond.backend import epsilon, finite
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import rules
from numpyro_fourier.almond.marginal.placement import Placement
from numpyro_fourier.almond.marginal.quadrature import Pass, Quadrature
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.model.probe import Probe

_ROUNDING = 1e3  # times epsilon, relative to the largest value of the density
_NUDGE = 0.3  # of the params, since a correlation may start at zero


def _separates(joint: Joint, theta: np.ndarray, centre: np.ndarray, widths: np.ndarray) -> bool:
    """Whether a move in every coordinate gains the sum of what each gains alone."""
    dim = centre.shape[1]
    move = widths * np.random.default_rng(0).standard_normal(centre.shape)
    which = np.vstack([np.eye(dim), np.zeros(dim), np.ones(dim)])
    values = joint.evaluate(theta, centre + which[:, None] * move).units
    gains = values - values[dim]
    rounding = _ROUNDING * epsilon() * dim * (1 + abs(values).max(0))
    return bool((abs(gains[-1] - gains[:dim].sum(0)) < rounding).all())


@dataclass(frozen=True, eq=False)
class Separable(Quadrature):
    """The nodes are those of each axis in turn, and last the centre. Each axis' shares sum to 1."""

    @property
    def rule(self) -> rules.Rule:
        nodes, logs = rules.quadrature(self.level, 1)
        on_axes = np.vstack([np.kron(np.eye(self.dim), nodes), np.zeros(self.dim)])
        return rules.Rule(on_axes, np.append(np.tile(logs, self.dim), 0.0))

    def size(self, level: int) -> int:
        return self.dim * rules.quadrature_size(level, 1) + 1

    def _by_axis(self, values: np.ndarray) -> np.ndarray:
        return values[:-1].reshape(self.dim, -1, values.shape[1])

    @cached_property
    def _pass(self) -> Pass:
        logs, rest = self._at_nodes()
        lines = self._by_axis(logs - logs[-1])
        totals = special.logsumexp(lines, axis=1, keepdims=True)
        shares = np.vstack([*np.exp(lines - totals), np.zeros(logs.shape[1])])
        return Pass(logs[-1] + totals.sum((0, 1)) + self.placement.log_volume(), shares, rest)

    @cached_property
    def gradient(self) -> np.ndarray:
        shares = self.shares.copy()
        shares[-1] = 1 - self.dim
        return self._score(shares)

    def _raw_moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean, covariance = super()._raw_moments()
        return mean, covariance * np.eye(self.dim)

    def _at_modes(self) -> Placement:
        mean, factor = super()._at_modes()
        return Placement(mean, np.linalg.norm(factor, axis=2)[..., None] * np.eye(self.dim))

    def _drawn(self, count: int, rng: Rng) -> np.ndarray:
        sums = self._by_axis(finite(self.shares)).cumsum(1)
        levels = rng.random((count, self.dim, 1, sums.shape[2]))
        index = np.array([(sums >= row * sums[:, -1:]).argmax(1).T for row in levels])
        return self.placement.own(rules.quadrature(self.level, 1).nodes[index, 0])

    def checked(self, axes: np.ndarray) -> Self | None:
        mean, factor = self.placement
        holds = _separates(self.joint, self.theta, mean, factor.sum(2))
        return super().checked(axes) if holds else None

    @classmethod
    def about(cls, joint: Joint, theta: np.ndarray, z: np.ndarray) -> Self | None:
        nudged = Probe(joint.programs, theta).nudged(theta, _NUDGE)
        holds = _separates(joint, nudged, z[0], np.ones_like(z[0]))
        return super().about(joint, theta, z) if holds else None
