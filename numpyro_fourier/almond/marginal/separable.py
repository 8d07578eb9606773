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
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.passes import Moments, Pass
from numpyro_fourier.almond.marginal.placement import Placement
from numpyro_fourier.almond.marginal.quadrature import Quadrature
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


def _by_axis(values: np.ndarray, dim: int) -> np.ndarray:
    return values[:-1].reshape(dim, -1, values.shape[1])


class _AlongAxes(Pass):
    """Each axis' shares sum to 1."""

    @cached_property
    def summed(self) -> tuple[np.ndarray, np.ndarray, float]:
        logs, rest = self.at_nodes()
        lines = _by_axis(logs - logs[-1], self.joint.packing.dim)
        totals = special.logsumexp(lines, axis=1, keepdims=True)
        shares = np.vstack([*np.exp(lines - totals), np.zeros(logs.shape[1])])
        return logs[-1] + totals.sum((0, 1)), shares, rest

    def gradient(self) -> np.ndarray:
        shares = self.shares().copy()
        shares[-1] = 1 - self.joint.packing.dim
        return self.score(shares)

    @cached_property
    def moments(self) -> Moments:
        found = super().moments
        return found._replace(covariance=found.covariance * np.eye(self.joint.packing.dim))


@dataclass(frozen=True, eq=False)
class Separable(Quadrature):
    """The nodes are those of each axis in turn, and last the centre."""

    @property
    def rule(self) -> rules.Rule:
        nodes, logs = rules.quadrature(self.level, 1)
        on_axes = np.vstack([np.kron(np.eye(self.dim), nodes), np.zeros(self.dim)])
        return rules.Rule(on_axes, np.append(np.tile(logs, self.dim), 0.0))

    def size(self, level: int) -> int:
        return self.dim * rules.quadrature_size(level, 1) + 1

    @property
    def streams(self) -> bool:
        return False

    @cached_property
    def _pass(self) -> Pass:
        inputs = (self.joint, self.theta, self.placement, self.rule, self.weights, self.refitted)
        return _AlongAxes(*inputs)

    def while_flat(self) -> Self:
        return self

    def unit_scores(self, basis: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return Computed.unit_scores(self, basis, steps)

    def _at_modes(self) -> Placement:
        mean, factor = super()._at_modes()
        return Placement(mean, np.linalg.norm(factor, axis=2)[..., None] * np.eye(self.dim))

    def _drawn(self, count: int, rng: Rng) -> np.ndarray:
        sums = _by_axis(finite(self.shares), self.dim).cumsum(1)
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
