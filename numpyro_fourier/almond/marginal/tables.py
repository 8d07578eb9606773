"""A quadrature in which the params change nothing but a scalar prior that all units share.

The likelihood at the nodes is then known once and for all. One evaluation of the model gives the
prior at as many places as there are units, and a sparse matrix takes those to the integrals.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from numpyro_fourier.almond.backend import epsilon, finite, is_double
from numpyro_fourier.almond.marginal.differences import Resolutions
from numpyro_fourier.almond.marginal.quadrature import Quadrature

_PLACES = 1000  # at least, so that cubic interpolation follows a series' highest frequencies
_NEGLIGIBLE = 1e-10  # a node's share of its unit's posterior
# Of every free param at once, to see what it changes. In small units, the first are too far.
_NUDGES = 0.01 ** np.arange(1, 7)
_NEARBY = 1.0  # nats of change in a unit's prior, within which the nodes still cover it
_MISMATCH = 0.01  # the mean relative error of interpolated changes, past which priors differ
_EXCESS = 0.5  # nats that the units may gain from a prior whose mass seems to be over 1
_ROUNDING = 100  # times epsilon
_MOST_ENTRIES = 2**26


class Table(NamedTuple):
    places: np.ndarray  # (rows, units, 1), ascending when flattened
    widths: np.ndarray  # of the trapezoidal rule on those
    others: np.ndarray  # the log density there, less the prior
    matrix: sparse.csr_array  # from the prior at the places to each unit's integral
    offsets: np.ndarray  # the logarithms of what the matrix's rows were divided by
    position: np.ndarray
    free: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Tabulated(Quadrature):
    """Its finer rule runs the model itself, and so checks the interpolation too."""

    table: Table

    @cached_property
    def _prior(self) -> tuple[np.ndarray, float]:
        """The density at the places, and the terms in no unit."""
        table, programs = self.table, self.joint.programs
        units, rest = programs.at_nodes(self.joint.packing, self.theta, table.places)
        return finite(np.exp(units / self.weights - table.others)).ravel(), float(rest[0])

    @cached_property
    def integrals(self) -> np.ndarray:
        return np.log(self.table.matrix @ self._prior[0]) + self.table.offsets

    @property
    def objective(self) -> float:
        found = float(self.weights @ self.integrals + self._prior[1])
        # A peak narrower than the places can seem to have any mass, and a climb would seek it.
        excess = (self.table.widths @ self._prior[0] - 1) * self.weights.sum()
        return found if math.isfinite(found) and excess < _EXCESS else -math.inf

    @cached_property
    def gradient(self) -> np.ndarray:
        table, density = self.table, self._prior[0]
        masses = density * (table.matrix.T @ (self.weights / (table.matrix @ density)))
        z = np.where(masses != 0, table.places.ravel(), table.places.flat[masses.argmax()])
        weights = masses.reshape(table.places.shape[:2]) / self.weights
        return self.joint.programs.weighted_score(
            self.joint.packing, self.theta, z.reshape(table.places.shape), weights
        )

    @property
    def cost(self) -> float:
        return len(self.table.places) * self.joint.cost

    @property
    def position(self) -> np.ndarray:
        return self.table.position

    def placed(self, tolerance: float = 0.0) -> Self:
        return self

    @cached_property
    def finer(self) -> Quadrature:  # type: ignore[override]
        return Quadrature(self.joint, self.theta, self.placement, self.level, self.floor).finer

    def resolutions(self) -> Resolutions:
        # The model itself would take a hundred times as long over the matrix as the table does.
        return Resolutions([self], self.finer, None)

    def checked(self, axes: np.ndarray) -> Quadrature | None:  # type: ignore[override]
        if (found := super().checked(axes)) is self:
            return self
        return tabulated(self.finer, self.table.free) if found is self.finer else found


def _cubic(at: np.ndarray, weights: np.ndarray, count: int) -> sparse.csr_array:
    """For each row, the weighted sum of Lagrange's interpolations at fractional indices."""
    first = np.clip(np.floor(at).astype(int) - 1, 0, count - 4)
    t = at - first
    a, b, c = t - 1, t - 2, t - 3
    values = np.stack([-a * b * c / 6, t * b * c / 2, -t * a * c / 2, t * a * b / 6], -1)
    entries = (values * weights[..., None]).ravel(), (first[..., None] + np.arange(4)).ravel()
    found = sparse.csr_array((*entries, 4 * at.shape[1] * np.arange(len(at) + 1)), (len(at), count))
    found.eliminate_zeros()
    return found


def tabulated(marginal: Quadrature, free: np.ndarray) -> Quadrature:
    """With a table, if the ``free`` params allow one."""
    joint, theta, z = marginal.joint, marginal.theta, marginal.position[:1]
    units, shares = z.shape[1], marginal.shares.T
    if marginal.dim > 1 or units < 2 or not is_double() or 4 * shares.size > _MOST_ENTRIES:
        return marginal
    direction = free * np.random.default_rng(0).standard_normal(len(theta))
    for nudge in _NUDGES:
        other = theta + nudge * direction
        pair = joint.evaluate(np.array([theta, other]), z.repeat(2, 0), prior=True)
        if abs(np.diff(pair.prior, axis=0)).mean() < _NEARBY:
            break
    rest, size = pair.units - pair.prior, 1 + abs(pair.units[0]) + abs(pair.prior[0])
    if not (abs(rest[1] - rest[0]) <= _ROUNDING * epsilon() * size).all():
        return marginal

    nodes, likely = marginal.placement.points(marginal.rule.nodes)[..., 0].T, shares > _NEGLIGIBLE
    count, (low, middle, high) = units * -(-_PLACES // units), np.quantile(z, [0.1, 0.5, 0.9])
    # Evenly on a sinh scale, for the sake of outlying units.
    ends = np.arcsinh(
        (np.array([nodes[likely].min(), nodes[likely].max()]) - middle) / (high - low)
    )
    even, spacing = np.linspace(ends[0], ends[1], count, retstep=True)
    places = (middle + (high - low) * np.sinh(even)).reshape(-1, units, 1)

    def index(x: np.ndarray) -> np.ndarray:
        found = (np.arcsinh((x - middle) / (high - low)) - ends[0]) / (ends[1] - ends[0])
        return np.clip(finite(found), 0, 1) * (count - 1)

    there = joint.evaluate(theta, places, prior=True)
    at, prior = index(nodes), np.exp(there.prior).ravel()
    # Taking the prior out as it will be put back leaves the integrals here exactly as they are.
    reader = _cubic(at.reshape(-1, 1), np.ones((at.size, 1)), count)
    # Beside a sharp edge the cubic may dip to nothing, which would inflate the likelihood.
    floor = np.exp(np.interp(at.ravel(), np.arange(count), there.prior.ravel()))
    density = np.maximum(reader @ prior, floor / 2)
    likelihood = np.where(
        likely & (density > 0).reshape(at.shape), shares / density.reshape(at.shape), 0
    )
    table = Table(
        places,
        (high - low) * spacing * np.cosh(even),
        there.units - there.prior,
        _cubic(at, likelihood, count),
        marginal.integrals,
        marginal.position,
        free,
    )
    found = Tabulated(joint, theta, marginal.placement, marginal.level, marginal.floor, table=table)
    # The table must give the change that the model itself gives at one chain.
    read = _cubic(index(z[0]), np.ones((units, 1)), count)
    guess, actual = (
        np.log(read @ found.nearby(other)._prior[0] / (read @ prior)),
        np.diff(pair.prior, axis=0),
    )
    shared = abs(guess - actual).mean() <= _MISMATCH * abs(actual).mean()
    usable = np.isfinite(table.others).all() and found.objective > -math.inf
    return found if shared and usable else marginal
