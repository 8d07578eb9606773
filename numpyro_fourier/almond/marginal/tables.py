"""A quadrature in which the params change nothing but a prior that all units share.

The likelihood at the nodes is then known once and for all. One evaluation of the model gives the
prior at as many places as there are units, and a sparse matrix takes those to the integrals.
In a plane, where nodes are many, a few other params may change the likelihood too. It is expanded
in those, and the table is renewed as they move.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from numpyro_fourier.almond.backend import finite, is_double
from numpyro_fourier.almond.marginal import prior
from numpyro_fourier.almond.marginal.computed import Computed, Sampler
from numpyro_fourier.almond.marginal.differences import Resolutions
from numpyro_fourier.almond.marginal.expansion import MOST_RENEWALS, SETTLED, TRUSTED, Expansion
from numpyro_fourier.almond.marginal.places import Grid
from numpyro_fourier.almond.marginal.protocol import Directions
from numpyro_fourier.almond.marginal.quadrature import Quadrature
from numpyro_fourier.almond.mcmc.draws import Rng

# On each axis in one and two dimensions, so that cubics follow a series' highest frequencies.
_PLACES = {1: 1000, 2: 112}
_NEGLIGIBLE = 1e-10  # a node's share of its unit's posterior
_MISMATCH = 0.01  # the mean relative error of interpolated changes, past which priors differ
_EXCESS = 0.5  # nats that the units may gain from a prior whose mass seems to be over 1
_MOST_ENTRIES = 2**26


class Table(NamedTuple):
    places: prior.Places  # a grid
    widths: np.ndarray  # of the trapezoidal rule on those
    matrix: sparse.csr_array  # from the prior at the places to each unit's integral
    offsets: np.ndarray  # the logarithms of what the matrix's rows were divided by
    position: np.ndarray
    free: np.ndarray
    renewals: int
    expansion: Expansion


@dataclass(frozen=True, eq=False, kw_only=True)
class Tabulated(Quadrature):
    """Its finer rule runs the model itself, and so checks the interpolation too."""

    table: Table

    @cached_property
    def _prior(self) -> tuple[np.ndarray, float]:
        """The density at the places, and the terms in no unit."""
        theta = self.table.expansion.held(self.theta)
        logs, rest = self.table.places.logs(self.joint, theta, self.weights)
        return finite(np.exp(logs)), rest

    @cached_property
    def integrals(self) -> np.ndarray:
        table = self.table
        held = np.log(table.matrix @ self._prior[0]) + table.offsets
        return held + table.expansion.integrals(self.theta)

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
        theta = table.expansion.held(self.theta)
        found = table.places.score(self.joint, theta, masses, self.weights)
        return table.expansion.gradient(self.theta, found)

    @property
    def cost(self) -> float:
        return len(self.table.places.rows) * self.joint.cost

    @property
    def position(self) -> np.ndarray:
        return self.table.position

    def placed(self, tolerance: float = 0.0) -> Self:
        return self

    def while_flat(self) -> Self:
        return self

    def sampler(self, directions: Directions) -> Sampler:
        return self._plain.sampler(directions)

    def at(self, theta: np.ndarray, rng: Rng) -> Quadrature:  # type: ignore[override]
        if self.table.expansion.size(theta) < TRUSTED:
            return self.nearby(theta)
        found = self._plain.at(theta, rng)
        return tabulated(found, self.table.free) if found.objective > -math.inf else found

    @cached_property
    def _plain(self) -> Quadrature:
        return Quadrature(self.joint, self.theta, self.placement, self.level, self.floor)

    @cached_property
    def finer(self) -> Quadrature:  # type: ignore[override]
        return self._plain.finer

    def unit_scores(self, basis: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return Computed.unit_scores(self, basis, steps)

    def resolutions(self) -> Resolutions:
        # The model itself would take a hundred times as long over the matrix as the table does.
        return Resolutions([self], self.finer, None)

    def checked(self, axes: np.ndarray) -> Quadrature | None:  # type: ignore[override]
        if self.table.expansion.size(self.theta) > SETTLED:
            return self._renewed()
        if (found := super().checked(axes)) is self:
            return self
        if self.dim > 1 and self._plain.error() < self.error() / 2:
            return self._renewed()  # the places have failed, and not the nodes
        return tabulated(self.finer, self.table.free) if found is self.finer else found

    def _renewed(self) -> Quadrature:
        """A table is exact where it is made."""
        plain, count = self._plain.placed(), self.table.renewals + 1
        return plain if count > MOST_RENEWALS else tabulated(plain, self.table.free, count)


def tabulated(marginal: Quadrature, free: np.ndarray, renewals: int = 0) -> Quadrature:
    """With a table, if the ``free`` params allow one."""
    joint, theta, z = marginal.joint, marginal.theta, marginal.position[:1]
    (_, units, dim), entries = z.shape, 4 * marginal.size(marginal.level) * z.shape[1]
    if dim not in _PLACES or units < 2 or not is_double() or entries > _MOST_ENTRIES:
        return marginal
    direct = prior.direct(joint, theta, z, free) if dim > 1 else np.zeros_like(free)
    other, actual, more = prior.nudged(joint, theta, z, free & ~direct)
    if more or 2 * direct.sum() > free.sum():
        return marginal

    nodes, shares = marginal.local.points(marginal.rule.nodes).swapaxes(0, 1), marginal.shares.T
    likely = shares > _NEGLIGIBLE
    # On a line, places beyond the least number are free until they fill a row of the units.
    count = units * -(-_PLACES[dim] // units) if dim == 1 else _PLACES[dim]
    grid = Grid.over(marginal.position.reshape(-1, dim), nodes[likely], count, 0.1, 1 / dim)
    places = prior.Places.rows_of(grid.places, units)
    there = joint.evaluate(theta, places, prior=True)
    logs = there.prior.ravel()[: grid.size]
    # Taking the prior out as it will be put back leaves the integrals here exactly as they are.
    # Beside a sharp edge the cubic may dip to nothing, which would inflate the likelihood.
    floor = np.exp(grid.read(logs, nodes[likely], cubic=False))
    density, likelihood = np.maximum(grid.read(np.exp(logs), nodes[likely]), floor / 2), 0 * shares
    likelihood[likely] = np.where(density > 0, shares[likely] / density, 0)
    table = Table(
        prior.Places(places, there.units - there.prior, grid.size),
        grid.volumes(grid.places),
        grid.sums(nodes, likelihood),
        marginal.integrals,
        marginal.position,
        free,
        renewals,
        Expansion(marginal, direct),
    )
    found = Tabulated(joint, theta, marginal.placement, marginal.level, marginal.floor, table=table)
    # The table must give the change that the model itself gives at one chain.
    after, before = (grid.read(x, z[0]) for x in (found.nearby(other)._prior[0], np.exp(logs)))
    # Far out in a tail, a cubic may dip below zero.
    shared = np.nanmean(abs(np.log(after / before) - actual)) <= _MISMATCH * abs(actual).mean()
    usable = np.isfinite(table.places.others).all() and found.objective > -math.inf
    return found if shared and usable else marginal
