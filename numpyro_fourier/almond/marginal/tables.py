"""A prior that all units share, tabulated once and interpolated at the nodes of their quadrature.

One evaluation of the model gives the prior at as many places as there are units. So the params
that only the prior reads, such as a series' coefficients, need no pass over the nodes.
"""

from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import epsilon, finite
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.quadrature import Quadrature
from numpyro_fourier.almond.mcmc.draws import Rng

_PLACES = 768  # at least; linear interpolation then blurs the prior by a few thousandths of its sd
_NEGLIGIBLE = 1e-6  # a node's share of its unit's posterior
_MISMATCH = 0.01  # the mean relative error of interpolated scores, past which priors differ
_ROUNDING = 100  # times epsilon


def _densities(joint: Joint, places: np.ndarray, thetas: np.ndarray) -> np.ndarray:
    """The prior at the places, for each row of params."""
    z = np.tile(places, (len(thetas), 1, 1))
    found = joint.evaluate(thetas.repeat(len(places), 0), z, prior=True)
    return finite(np.exp(found.prior)).reshape(len(thetas), -1)


class Table(NamedTuple):
    """Arrays with the nodes on the last axis, along which sums are far quicker."""

    joint: Joint
    places: np.ndarray  # (rows, units, 1), ascending when flattened
    nodes: np.ndarray  # (units, nodes)
    nearest: np.ndarray  # the place nearest to each node
    likelihood: np.ndarray  # its weight, with the prior left out

    def draws(self, thetas: np.ndarray, rng: Rng) -> np.ndarray:
        """A draw of every unit for each row of params."""
        found = []
        for density in _densities(self.joint, self.places, thetas):
            sums = (density.take(self.nearest) * self.likelihood).cumsum(1)
            chosen = (sums >= sums[:, -1:] * rng.random((len(sums), 1))).argmax(1, keepdims=True)
            found.append(np.take_along_axis(self.nodes, chosen, 1))
        return np.stack(found)


def tabulate(marginal: Quadrature, basis: np.ndarray, scale: np.ndarray) -> Table | None:
    """None unless each direction changes nothing but a shared scalar prior."""
    joint, theta, z = marginal.joint, marginal.theta, marginal.position[:1]
    units = z.shape[1]
    if marginal.dim > 1 or units < 2:
        return None
    nodes, shares = marginal.placement.points(marginal.rule.nodes)[..., 0].T, marginal.shares.T
    count, likely = units * -(-_PLACES // units), nodes[shares > _NEGLIGIBLE]
    # Half follow the nodes, and the rest are even, for the sake of outlying units.
    crowded = np.quantile(likely, np.linspace(0, 1, min(_PLACES, count // 2)))
    line = np.sort(np.r_[crowded, np.linspace(likely.min(), likely.max(), count - len(crowded))])
    nudges = epsilon() ** (1 / 3) * np.sqrt(marginal.weights.sum()) / scale
    nudges = np.maximum(nudges, 1e3 * epsilon() * abs(theta @ basis))
    rows, places = np.vstack([theta, theta + nudges[:, None] * basis.T]), line.reshape(-1, units, 1)

    # The table must give the scores that the model itself gives at one chain.
    guess = np.array([np.interp(z.ravel(), line, x) for x in _densities(joint, places, rows)])
    found = joint.evaluate(rows, z.repeat(len(rows), 0), prior=True)
    actual, rest = np.expm1(found.prior[1:] - found.prior[0]), found.units - found.prior
    size = 1 + abs(found.units[0]) + abs(found.prior[0])
    shared = abs(guess[1:] / guess[0] - 1 - actual).mean(1) <= _MISMATCH * abs(actual).mean(1)
    if not (shared.all() and (abs(rest[1:] - rest[0]) <= _ROUNDING * epsilon() * size).all()):
        return None
    prior = joint.evaluate(theta, nodes.T[..., None], prior=True).prior.T
    nearest = np.searchsorted((line[1:] + line[:-1]) / 2, nodes)
    inside = (line[0] <= nodes) & (nodes <= line[-1])
    return Table(joint, places, nodes, nearest, inside * finite(shares * np.exp(-prior)))
