"""Very many scalar units, where the params change nothing but a prior that they share.

The prior is interpolated from a grid, so that a pass over the units costs only their likelihood.
Units whose posteriors are alike then share one row of a table. That table has the value and the
gradient of the pass where it is made, and takes the same time for any number of units.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from numpyro_fourier.almond.backend import Array, fetched, finite, is_double
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import prior, rules
from numpyro_fourier.almond.marginal.complete import Complete
from numpyro_fourier.almond.marginal.differences import Resolutions
from numpyro_fourier.almond.marginal.passes import Streamed
from numpyro_fourier.almond.marginal.places import Grid, cubic_weights
from numpyro_fourier.almond.marginal.protocol import Directions, Information
from numpyro_fourier.almond.marginal.quadrature import Quadrature
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.model.packing import Packing
from numpyro_fourier.almond.model.programs import Programs

_MANY = 2**14  # units, from which a row for each would make a table slow
_PLACES, _REACH = 2048, 150.0  # the posterior sds that they span, beyond any node that has weight
_MOST_BINS = 4096
_SD_STEP = 0.05  # between bins, in the log of a posterior sd
# Kullback-Leibler divergences of a bin's posterior from the table's, up to which a Gauss-Hermite
# rule still covers it, and a trapezoidal one, and within which bins are as good as their units.
_COVERED, _WIDELY_COVERED, _SETTLED = 0.03, 5.0, 1e-3
_MOST_RENEWALS = 6
_ASTRAY = 12.0  # a mismatch of moments, up to which a trapezoidal rule covers a posterior
_EXCESS = 0.5  # nats that the units may gain from a prior whose mass seems to be over 1
_MISMATCH = 0.01  # the mean relative error of interpolated changes, past which priors differ
_IMPOSSIBLE = -1e4  # a log density that cubics can still pass through


class _Prior(NamedTuple):
    """At the places, and with the penalties."""

    logs: np.ndarray
    scores: np.ndarray  # (places, params)
    penalty: float
    penalty_score: np.ndarray


class Table(NamedTuple):
    grid: Grid
    logs: np.ndarray  # of the prior at the places, where it was made
    rows: sparse.csr_array  # each bin's mean posterior, as masses at the places
    weights: np.ndarray  # of the bins
    bins: np.ndarray  # of the units
    integrals: np.ndarray
    total: float


def _prior(programs: Programs, theta: Array, places: Array) -> tuple:
    def both(theta: Array) -> tuple:
        found = prior.log_density(prior.prior_at(programs, theta), places), programs.penalty(theta)
        return found, found

    slopes, values = jax.jacfwd(both, has_aux=True)(theta)
    return values[0], slopes[0], values[1], slopes[1]


def _stencil(line: Array, z: Any) -> tuple[Any, list]:
    """The first of the four places that each value reads, and Lagrange's weights."""
    middle, unit, start, spacing = line
    at: Any = jnp.clip(finite((jnp.arcsinh((z - middle) / unit) - start) / spacing), 0, _PLACES - 1)
    first = jnp.clip(at.astype(int) - 1, 0, _PLACES - 4)
    return first, cubic_weights(at - first)


def _line(grid: Grid) -> np.ndarray:
    return np.r_[grid.middle, grid.root[0], grid.ends[0], np.ptp(grid.ends) / (_PLACES - 1)]


def _terms(
    programs: Programs, packing: Packing, theta: Array, line: Array, logs: Array, z: Array
) -> Array:
    """Each unit's terms at rows of latents, with its prior interpolated."""
    site, params = programs.sites.latents[0], programs.space.unravel(theta)
    terms, _, scales = jax.vmap(lambda z: programs.terms(params, z))(packing.unpack(z))
    first, weights = _stencil(line, packing.unpack(z)[site.name].reshape(-1, *site.shape))
    own = sum(x * logs[first + k] for k, x in enumerate(weights))
    return packing.by_unit(terms | {site.name: own * scales.get(site.name, 1.0)})


@partial(jax.jit, donate_argnums=0)
def _tallied(masses: Any, line: Array, bins: Array, weights: Array, z: Array, shares: Array) -> Any:
    first, stencil = _stencil(line, z[..., 0])
    for k, x in enumerate(stencil):
        masses = masses.at[bins * _PLACES + first + k].add(x * shares * weights)
    return masses


@dataclass(frozen=True, eq=False)
class Binned(Quadrature):
    table: Table | None = None  # from other params, or None for a pass at these
    renewals: int = 0

    @cached_property
    def _grid(self) -> Grid:
        if self.table:
            return self.table.grid
        mean, sd = self.local.mean, abs(self.local.factor[:, 0])
        typical = (mean + sd * np.resize([-1.0, 1.0], mean.shape))[:: len(mean) // _MANY * 2 + 1]
        extreme = np.array([(mean - _REACH * sd).min(0), (mean + _REACH * sd).max(0)])
        return Grid.over(typical, extreme, _PLACES, 0.1, 0.5)

    @cached_property
    def _prior(self) -> _Prior:
        found = self.joint.programs.on_device(_prior, self.theta, self._grid.places)
        logs, scores, penalty, slopes = map(fetched, found)
        return _Prior(np.fmax(logs, _IMPOSSIBLE), finite(scores), float(penalty), slopes)

    def _terms_at(self, z: Any) -> tuple[Any, Any]:
        joint, grid, found = self.joint, self._grid, self._prior
        inputs = (joint.packing.on_device, self.theta, _line(grid), found.logs, z)
        return joint.programs.on_device(_terms, *inputs), np.array([found.penalty])

    @cached_property
    def _pass(self) -> Streamed:
        # By way of a copy, or the two would refer to each other and outlive their use.
        inputs = (self.joint, self.theta, self.placement, self.rule, self.weights, True)
        return Streamed(*inputs, replace(self)._terms_at)

    def _bins(self) -> np.ndarray:
        place = self._grid.index(self.local.mean)[:, 0]
        width = finite(self.local.log_volume()) / _SD_STEP
        keys = np.array([finite(2 * place).clip(0, 2 * _PLACES), width - width.min()], np.intp)
        while True:
            cells = keys[0] + (2 * _PLACES + 1) * keys[1]
            if (used := np.bincount(cells) > 0).sum() <= _MOST_BINS:
                return (used.cumsum() - 1)[cells]
            keys //= 2

    @cached_property
    def _table(self) -> Table:
        if self.table:
            return self.table
        bins, masses = self._bins(), jnp.zeros(_MOST_BINS * _PLACES)
        inputs = jax.device_put((_line(self._grid), bins, self.weights))
        for z, shares in self._pass.weighted():
            masses = _tallied(masses, *inputs, z, shares)
        weights = np.bincount(bins, self.weights)
        rows = fetched(masses).reshape(-1, _PLACES)[: len(weights)] / weights[:, None]
        found = (sparse.csr_array(rows), weights, bins, self.integrals)
        return Table(self._grid, self._prior.logs, *found, self._pass.total - self._prior.penalty)

    @cached_property
    def _ratios(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the prior to the table's, at the places and as each bin's mean."""
        ratios = np.exp(np.minimum(self._prior.logs - self._table.logs, -_IMPOSSIBLE / 20))
        return ratios, self._table.rows @ ratios

    @cached_property
    def integrals(self) -> np.ndarray:
        if not self.table:
            return self._pass.integrals
        return self.table.integrals + np.log(self._ratios[1])[self.table.bins]

    @cached_property
    def objective(self) -> float:
        if table := self.table:
            found = table.total + table.weights @ np.log(self._ratios[1]) + self._prior.penalty
        else:
            found = self._pass.total
        # A peak narrower than the places can seem to have any mass, and a climb would seek it.
        mass = self._grid.volumes(self._grid.places) @ np.exp(self._prior.logs)
        usable = math.isfinite(found) and (mass - 1) * self.weights.sum() < _EXCESS
        return float(found) if usable else -math.inf

    def _means(self, columns: np.ndarray) -> np.ndarray:
        """Under each bin's posterior, of functions at the places."""
        ratios, means = self._ratios
        return self._table.rows @ (ratios[:, None] * columns) / means[:, None]

    @cached_property
    def _masses(self) -> np.ndarray:
        """The units' posteriors, summed."""
        ratios, means = self._ratios
        return ratios * (self._table.weights / means @ self._table.rows)

    @cached_property
    def gradient(self) -> np.ndarray:
        return self._masses @ self._prior.scores + self._prior.penalty_score

    @property
    def cost(self) -> float:
        return _PLACES * len(self.theta)

    def score_squares(self, basis: np.ndarray, information: Information) -> np.ndarray:
        scores = self._means(self._prior.scores @ basis)
        return scores.T * self._table.weights @ scores

    def complete(self, directions: Directions) -> Complete:
        scores = self._prior.scores @ directions.basis
        squares = self._means(scores)
        return Complete.from_scores(
            scores.T * np.maximum(self._masses, 0) @ scores,
            squares.T * self._table.weights @ squares,
            directions.all_bounded,
        )

    def follower(self, directions: Directions) -> Any:
        scores, places = self._prior.scores @ directions.basis, self._grid.places
        slopes = self._means(scores * places) - self._means(scores) * self._means(places)
        return lambda steps: (steps @ slopes.T)[:, self._table.bins, None]

    @property
    def _drift(self) -> float:
        change = self._table.rows @ (self._prior.logs - self._table.logs)
        return float(np.max(np.log(self._ratios[1]) - change))

    def nearby(self, theta: np.ndarray) -> Self:
        return replace(self, theta=theta, table=self._table)

    def of(self, joint: Joint) -> Self:
        if joint.programs.call is not self.joint.programs.call:  # other data
            return replace(self, joint=joint).placed()
        return replace(self, joint=joint, table=self._table)

    def at(self, theta: np.ndarray, rng: Rng) -> Self:
        found = self.nearby(theta)
        limit = _COVERED if self.level < len(rules.HERMITE) else _WIDELY_COVERED
        # A step that even the table rejects is not worth a pass.
        rejected = -math.inf < found.objective < self.objective
        return found if rejected or found._drift < limit else found.placed()

    def placed(self, *args: float) -> Self:
        """Nodes that followed a series' peaks would gather there, and a climb would fit them."""
        args = args if args or self.level < len(rules.HERMITE) else (_ASTRAY,)
        return Quadrature.placed(replace(self, table=None) if self.table else self, *args)

    @cached_property
    def finer(self) -> Self:
        return replace(self, level=self.level + 1, table=None).placed()

    @cached_property
    def position(self) -> np.ndarray:
        return self._one_sd_away()

    @cached_property
    def _interpolation_error(self) -> float:
        """In the log-likelihood, from the model itself at one point of each unit."""
        z = self.position[:1]
        own = fetched(self._terms_at(z.repeat(self.joint.programs.nodes_at_once, 0))[0])[0]
        return abs(float((own - self.weights * self.joint.evaluate(self.theta, z).units[0]).sum()))

    def error(self) -> float:
        found = math.hypot(super().error(), self._interpolation_error)
        return found if math.isfinite(found) else math.inf

    def resolutions(self) -> Resolutions:
        return Resolutions([self], self.finer, None)

    def checked(self, axes: np.ndarray) -> Quadrature | None:  # type: ignore[override]
        if self._drift > _SETTLED and self.renewals < _MOST_RENEWALS:
            return replace(self, renewals=self.renewals + 1).placed()
        if not self._interpolation_error < self.accuracies[1].nats:
            return Quadrature(self.joint, self.theta, self.placement, self.level, self.floor)
        return super().checked(axes)

    def _widened(self) -> Self | None:
        return Quadrature._widened(replace(self, table=None))


def binned(marginal: Quadrature, free: np.ndarray) -> Quadrature:
    """With bins, if the model and the ``free`` params allow them."""
    joint, theta, packing = marginal.joint, marginal.theta, marginal.joint.packing
    sites = (site for site in joint.sites.samples if site.kind != "penalty")
    if not (
        type(marginal) is Quadrature
        and joint.sites.has_series
        and joint.structure.smooth
        and is_double()
        and packing.dim == 1
        and packing.num_units > _MANY
        and all((packing.units_of(site.name, site.shape) >= 0).all() for site in sites)
        and prior.is_shared(joint, theta)
    ):
        return marginal
    found = Binned(joint, theta, marginal.placement, marginal.level, marginal.floor)
    other, actual, more = prior.nudged(joint, theta, found.position, free)
    if more:
        return marginal
    # The grid must give the change that the model itself gives at one chain.
    change = replace(found, theta=other)._prior.logs - found._prior.logs
    off = abs(found._grid.read(change, found.position[0]) - actual).mean()
    return found if off <= _MISMATCH * abs(actual).mean() else marginal
