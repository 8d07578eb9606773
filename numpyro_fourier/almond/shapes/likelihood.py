"""The marginal likelihood as a function of a prior's values, without running the model.

Each unit's likelihood is tabulated once. A param that shifts or scales the latent moves the prior
in its place, which is exact. Whatever else a param does is kept to second order.
"""

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.backend import epsilon, finite, namespace
from numpyro_fourier.almond.marginal import prior, rules
from numpyro_fourier.almond.marginal.places import Grid
from numpyro_fourier.almond.marginal.quadrature import Quadrature
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.model.distributions import distribution
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.optim.analysis import Analysis

# By dimension. There are many nodes, since draws of the prior are rougher than its estimate.
_LEVEL = {1: len(rules.HERMITE) + 2, 2: len(rules.HERMITE) + 1}
_PLACES = {1: 192, 2: 40}  # on each axis: several to the shortest wave of the series
_PER_COEFFICIENT = 8  # places on a line
_REACH = {1: 20.0, 2: 5.0}  # sds that the places span at least, so that a draw keeps its mass
_NEGLIGIBLE = 1e-10  # a node's share of its unit's posterior
_EXACT_UNITS = 512  # the most informative. Each of the rest changes so little as to be quadratic
_ROUNDING = 100  # times epsilon
_AT_ONCE = 16  # nodes
_MOST_POINTS = 2**24  # of all units together, for each of which a dozen numbers are held


class Table(NamedTuple):
    """For steps ``x`` from the estimates in the columns of ``basis``, and the prior's masses q."""

    theta: np.ndarray
    basis: np.ndarray
    places: np.ndarray  # (count, dim)
    log_widths: np.ndarray
    centre: np.ndarray
    affine: (
        np.ndarray
    )  # from x to the latent's shift, and the log of its linear map about the centre
    rows: np.ndarray  # from q to the likelihoods of some units, over those at the estimates
    weights: np.ndarray
    linear: np.ndarray  # with `quadratic`, the expansion in q of all other units
    quadratic: np.ndarray
    cross: np.ndarray  # from q to the score that is left in x
    gradient: np.ndarray
    information: np.ndarray

    def latents(self, x: Any, places: Any) -> Any:
        """The values at which the likelihood under ``x`` is that of ``places`` at the estimates."""
        xp, dim = namespace(x), len(self.centre)
        found, identity = (self.affine @ x).reshape(1 + dim, dim), np.eye(dim, dtype=x.dtype)
        half, shear = xp.exp(-found[1:].diagonal() / 2), identity - found[1:] * (1 - identity)
        return self.centre + (
            (places - self.centre - found[0])[..., None] * (half[:, None] * shear * half)
        ).sum(-2)


def log_likelihood(programs: Programs, table: Table, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Up to a constant and without penalties, and the prior's masses."""
    here = prior.prior_at(programs, table.theta + table.basis @ x)
    logs = prior.log_density(here, table.latents(x, table.places))
    q = jax.nn.softmax(logs + table.log_widths)
    units = table.weights @ jnp.log(table.rows @ q) + q @ (table.linear - table.quadratic @ q / 2)
    return units + x @ (table.gradient + table.cross @ q - table.information @ x / 2), q


class Nodes(NamedTuple):
    """Of shape (units, nodes). A node's posterior weight is its likelihood times the mass there."""

    values: np.ndarray  # with a last axis for the coordinates
    grid: Grid
    likelihood: np.ndarray

    def spread(self, weights: np.ndarray) -> np.ndarray:
        """For each unit, these weights shared between the places beside each node."""
        return self.grid.sums(self.values, weights, cubic=False).toarray()

    def draws(self, masses: np.ndarray, rng: Rng) -> np.ndarray:
        """A node of every unit, for each row of the prior's masses."""
        nearest, likelihood = self.grid.nearest(self.values).T.copy(), self.likelihood.T.copy()
        units, found = np.arange(len(self.values)), []
        for q in masses:
            sums = q.take(nearest) * likelihood
            for before, row in itertools.pairwise(sums):  # twice as fast as cumsum
                row += before
            chosen = (sums < sums[-1] * rng.random(len(units))).sum(0)
            found.append(self.values[units, chosen])
        return np.stack(found)


class Tabulation(NamedTuple):
    table: Table  # with no `gradient` or `information` yet
    nodes: Nodes
    direct: np.ndarray  # the columns of the basis that act otherwise than through the prior
    quadrature: Quadrature  # without penalties, and to check the table against


def _quadrature(analysis: Analysis) -> Quadrature | None:
    """None unless the latents are scalars or pairs under one prior that a series shapes."""
    marginal = analysis.marginal
    joint, theta, programs = marginal.joint, marginal.theta, marginal.joint.programs
    site, *others = joint.sites.latents
    if (
        others
        or (dim := joint.packing.dim) not in _PLACES
        or not site.drawable
        or joint.packing.num_units < 2
    ):
        return None
    params = programs.space.params(theta)
    try:
        priors = [distribution(programs, params, site.name)]
    except ValueError:  # it depends on discrete latents
        return None
    for series in (site.series for site in joint.sites.samples if site.series):
        params[f"{series.name}_coefs"] = params[f"{series.name}_coefs"] + 1
    priors.append(distribution(programs, params, site.name))
    shared = not priors[0].batch_shape and math.prod(priors[0].event_shape) == dim
    if not shared or all(map(np.array_equal, *map(jax.tree.leaves, priors))):
        return None
    if joint.packing.num_units * rules.quadrature_size(_LEVEL[dim], dim, dim == 2) > _MOST_POINTS:
        return None
    found = marginal if isinstance(marginal, Quadrature) else None
    if not (found := found or Quadrature.about(joint, theta, marginal.position[:1])):
        return None
    kept = [site.kind != "penalty" for site in joint.sites.samples]
    joint = joint.with_programs(strengths=programs.strengths * kept)
    found = Quadrature(joint, theta, found.placement, max(found.level, _LEVEL[dim]), found.floor)
    return found.placed() if found.affords(found.level) else None


def _likelihoods(marginal: Quadrature, theta: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, Any]:
    """Each unit's log-likelihood given rows of latents, and the terms in no unit."""
    parts = np.array_split(z, -(-len(z) // _AT_ONCE))
    found = [marginal.joint.evaluate(theta, part, prior=True) for part in parts]
    rest = found[0].total[0] - found[0].units[0] @ found[0].weights[0]
    return np.concatenate([x.units - x.prior for x in found]).T, rest


def _is_direct(marginal: Quadrature, step: np.ndarray) -> tuple[bool, bool]:
    """Whether a step changes the units' likelihoods, and whether the terms in no unit."""
    z, size = marginal.position[:1], abs(marginal.weights * marginal.integrals) + 1
    (old, rest), (new, later) = (_likelihoods(marginal, marginal.theta + x, z) for x in (0, step))
    limit = _ROUNDING * epsilon()
    in_units = not (abs(new - old)[:, 0] <= limit * (size + abs(old[:, 0]))).all()
    return in_units, not abs(later - rest) <= limit * (size.sum() + abs(rest))


def _grid(marginal: Quadrature, values: np.ndarray, coefficients: int) -> Grid:
    dim, likely = marginal.dim, values[marginal.shares.T > _NEGLIGIBLE]
    count = max(_PLACES[dim], _PER_COEFFICIENT * coefficients * (dim == 1))
    grid = Grid.over(marginal.position.reshape(-1, dim), likely, count, 0.16, 0.5)
    least = np.arcsinh(_REACH[dim])
    return replace(
        grid, ends=np.array([np.minimum(grid.ends[0], -least), np.maximum(grid.ends[1], least)])
    )


def tabulate(analysis: Analysis, chosen: np.ndarray) -> Tabulation | None:
    """For the ``chosen`` coordinates of the analysis, if the model allows it."""
    if not (marginal := _quadrature(analysis)):
        return None
    theta, weights, basis = marginal.theta, marginal.weights, analysis.directions.basis[:, chosen]
    z, size = marginal.local.points(marginal.rule.nodes), basis.shape[1]
    values, shares, logs = z.swapaxes(0, 1), marginal.shares.T, _likelihoods(marginal, theta, z)[0]
    grid, dim = _grid(marginal, values, len(chosen) - analysis.directions.reported), marginal.dim
    offsets = marginal.local.log_volume() - marginal.integrals
    likelihood = np.exp(logs + marginal.rule.log_weights + offsets[:, None]) / grid.volumes(values)
    nodes = Nodes(values, grid, finite(likelihood) * grid.holds(values))
    rows = nodes.spread(nodes.likelihood)

    mean = np.average((shares[..., None] * values).sum(1), 0, weights)
    # A model's own scale stretches about zero, unless the latents lie far from there.
    centre = mean * (abs(mean) > marginal.position.std((0, 1)))
    scale = analysis.information.scale[chosen]
    steps = epsilon() ** 0.3 / scale
    direct = np.array([_is_direct(marginal, x) for x in (basis / scale).T])
    affine, cross = np.zeros((dim + dim**2, size)), np.zeros((size, grid.size))
    if direct[:, 0].any():
        nudges = epsilon() ** 0.3 * np.linalg.norm(marginal.local.factor, axis=2).T[..., None]
        moved = (_likelihoods(marginal, theta, z + x)[0] for x in nudges * np.eye(dim)[:, None])
        moving = finite(np.array(list(moved)) - logs) / nudges
        features = np.concatenate(
            [moving, *(moving * x for x in np.moveaxis(values - centre, -1, 0))]
        )
        heavy = (features * shares * weights[:, None]).reshape(len(affine), -1)
        squares = heavy @ features.reshape(len(affine), -1).T
        regression = np.linalg.pinv(squares, hermitian=True) @ heavy
    for k in np.flatnonzero(direct[:, 0]):
        there = _likelihoods(marginal, theta + steps[k] * basis[:, k], z)[0]
        score = finite(there - logs) / steps[k]
        affine[:, k] = regression @ score.ravel()
        score -= np.tensordot(affine[:, k], features, 1)
        score -= (shares * score).sum(1, keepdims=True)
        cross[k] = weights @ nodes.spread(nodes.likelihood * score)

    # A unit says the more, the further its posterior is from the prior.
    order = np.argsort(-(shares * nodes.likelihood).sum(1))
    exact, rest = order[:_EXACT_UNITS], order[_EXACT_UNITS:]
    table = Table(
        theta,
        basis,
        grid.places,
        np.log(grid.volumes(grid.places)),
        centre,
        affine,
        rows[exact],
        weights[exact],
        2 * weights[rest] @ rows[rest],
        rows[rest].T * weights[rest] @ rows[rest],
        cross,
        np.zeros(size),
        np.zeros((size, size)),
    )
    return Tabulation(table, nodes, direct.any(1), marginal)
