"""A prior that all units share, tabulated once and interpolated at the points of their grids.

One evaluation of the model gives the prior at as many places as there are units. So the params
that only the prior reads, such as a series' coefficients, need no pass over a grid.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from numpyro_fourier.almond.backend import epsilon, finite
from numpyro_fourier.almond.mcmc.draws import Chains

_NODES = 768  # at least; linear interpolation then blurs the prior by a few thousandths of its sd
_NEGLIGIBLE = 1e-6  # a point's share of its unit's posterior
_MISMATCH = 0.01  # the mean relative error of interpolated scores, past which priors differ
_ROUNDING = 100  # times epsilon


class Table(NamedTuple):
    nodes: np.ndarray  # (rows, units, 1), ascending when flattened
    left: np.ndarray  # (groups, points, units): the node below each point
    share: np.ndarray  # and how far the point lies towards the next
    nudges: np.ndarray  # for each direction of the basis, the step of a finite difference
    covered: np.ndarray  # the directions in which nothing changes but the shared prior

    def densities(self, chains: Chains, steps: np.ndarray) -> np.ndarray:
        """The prior at the nodes, after each row of steps in the params."""
        rows, z = len(self.nodes), np.tile(self.nodes, (len(steps), 1, 1))
        found = chains.joint.evaluate((chains.theta + steps).repeat(rows, 0), z, prior=True)
        return finite(np.exp(found.prior)).reshape(len(steps), -1)

    def at_points(self, density: np.ndarray, groups: int) -> np.ndarray:
        left = self.left[:groups]
        return density[left] + self.share[:groups] * np.diff(density)[left]

    def log_prior(self, chains: Chains, groups: int) -> np.ndarray:
        density = self.densities(chains, np.zeros((1, len(chains.theta))))[0]
        return np.log(self.at_points(density, groups))

    def scores(self, chains: Chains, basis: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Means of the prior's score under these weights, of shape (groups, covered, units).

        The density is interpolated, and not its logarithm, which has poles at a series' zeros.
        """
        nudges = self.nudges[self.covered, None]
        steps = np.vstack([0 * chains.theta, nudges * basis.T[self.covered]])
        density = self.densities(chains, steps)
        slopes, (groups, count, units) = ((density[1:] - density[0]) / nudges).T, weights.shape
        ratio, share = finite(weights / self.at_points(density[0], groups)), self.share[:groups]
        places = (self.left[:groups].mT.ravel(), count * np.arange(groups * units + 1))
        shape = (groups * units, len(slopes) - 1)
        found = sum(
            sparse.csr_array(((ratio * part).mT.ravel(), *places), shape) @ ends
            for part, ends in ((1 - share, slopes[:-1]), (share, slopes[1:]))
        )
        return np.reshape(found, (groups, units, -1)).mT


def _placed(nodes: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    line = nodes.ravel()
    left = np.clip(np.searchsorted(line, points) - 1, 0, len(line) - 2)
    return left, np.clip(finite((points - line[left]) / np.diff(line)[left]), 0.0, 1.0)


def tabulate(
    chains: Chains, points: np.ndarray, weights: np.ndarray, basis: np.ndarray, scale: np.ndarray
) -> Table | None:
    """For a grid, or None if no direction is covered. ``scale`` is the root of the information."""
    (joint, theta), z, units = chains[:2], chains.position[:1], points.shape[2]
    count, likely = units * -(-_NODES // units), points[weights > _NEGLIGIBLE]
    # Half follow the points, and the rest are even, for the sake of outlying units.
    crowded = np.quantile(points[0], np.linspace(0, 1, min(_NODES, count // 2)))
    even = np.linspace(likely.min(), likely.max(), count - len(crowded))
    nodes = np.sort(np.r_[crowded, even]).reshape(-1, units, 1)
    nudges = epsilon() ** (1 / 3) * np.sqrt(chains.weights.sum()) / scale
    nudges = np.maximum(nudges, 1e3 * epsilon() * abs(theta @ basis))

    # The table must give the scores that the model itself gives at one chain.
    trial = Table(nodes, *_placed(nodes, z.mT), nudges, np.ones(len(nudges), bool))
    guess = trial.scores(chains, basis, np.ones((1, 1, units)))[0]
    rows = np.vstack([theta, theta + nudges[:, None] * basis.T])
    found = joint.evaluate(rows, z.repeat(len(rows), 0), prior=True)
    actual = np.expm1(found.prior[1:] - found.prior[0]) / nudges[:, None]
    rest, size = found.units - found.prior, 1 + abs(found.units[0]) + abs(found.prior[0])
    covered = (abs(rest[1:] - rest[0]) <= _ROUNDING * epsilon() * size).all(1)
    covered &= abs(guess - actual).mean(1) <= _MISMATCH * abs(actual).mean(1)
    return Table(nodes, *_placed(nodes, points), nudges, covered) if covered.any() else None
