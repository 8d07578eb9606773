"""The integral over a large unit that no Gaussian fits, if it is one site and a few other latents.

Given the few, the site's elements are independent, and each is integrated by quadrature. What is
left has so few dimensions that importance sampling serves.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from scipy import special, stats

from numpyro_fourier.almond.marginal.langevin.importance import Integral, Proposal, log_sums
from numpyro_fourier.almond.mcmc.draws import Chains, Rng, draws, is_poorly_fitted
from numpyro_fourier.almond.mcmc.preconditioners import diagonal_of
from numpyro_fourier.almond.mcmc.site_moves import by_node, given_the_rest
from numpyro_fourier.almond.model.crossed import Nodes
from numpyro_fourier.almond.model.structure import BLIND_DIM

_FEW = 48  # latents, beyond which a pilot cannot place a proposal well enough
_PILOT_DRAWS, _PILOT_DRAWS_A_LATENT = 64, 8
_DEGREES = 6  # of the proposal for the few, a Student's t
_ALIKE = 3.0  # a ratio of variances that the noise of a pilot can explain
_POINTS, _FIRST_DRAWS = 24, 64


def site_to_collapse(chains: Chains) -> Nodes | None:
    joint, size = chains.joint, chains.joint.packing.dim
    if joint.packing.num_units > 1 or joint.spare is not None:
        return None
    for nodes in joint.structure.nodes if is_poorly_fitted(chains) else ():
        count = len(nodes.units)
        if np.sum(nodes.slots < count) == count and 0 < size - count <= min(_FEW, count):
            return nodes
    return None


class _Quadrature:
    """The log density of the few latents, with the site integrated out, as an unbiased estimate."""

    def __init__(self, chains: Chains, nodes: Nodes, pilot: np.ndarray) -> None:
        self.chains, self.nodes, self.mine = chains, nodes, nodes.slots < len(nodes.units)
        self.width = diagonal_of(chains.joint.structure, chains.tuning.factor) ** -0.5
        mean, sd = self._given(pilot)
        standard = (pilot - mean) / sd
        # In a funnel an element's place follows the few. If it has several modes, it does not.
        self.follows = np.log(sd * standard.std(0)).mean(0) < np.log(pilot.std(0))
        chosen = np.where(self.follows, standard, pilot)
        self.middle, self.spread = chosen.mean(0), np.where(chosen.std(0) > 0, chosen.std(0), 1.0)

    def _given(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        joint, theta, _, tuning = self.chains
        return given_the_rest(joint, theta, z, self.mine, tuning.centre, self.width)[1:]

    def __call__(self, z: np.ndarray, mean: np.ndarray, sd: np.ndarray, rng: Rng) -> float:
        mean, sd = np.where(self.follows, mean, 0.0), np.where(self.follows, sd, 1.0)
        proposal = Proposal(
            *(x[self.mine, None] for x in (mean + sd * self.middle, sd * self.spread))
        )
        levels = (np.arange(_POINTS)[:, None, None] + rng.random(proposal.mean.shape)) / _POINTS
        (points, density), rows = proposal.at(levels), np.repeat(z[None], _POINTS, 0)
        rows[:, self.mine] = points[..., 0]
        found = self.chains.joint.evaluate(self.chains.theta, rows, terms=True)
        terms = by_node(self.nodes, found.terms or {})[:, self.nodes.slots[self.mine]]
        terms, central = terms / found.weights, _POINTS // 2
        each = log_sums(np.where(terms < np.inf, terms - density, -np.inf))[0] - math.log(_POINTS)
        return found.units[central, 0] - terms[central].sum() + each.sum()

    def at(self, z: np.ndarray, rng: Rng) -> np.ndarray:
        return np.array([self(*row, rng) for row in zip(z, *self._given(z), strict=True)])


def _proposal(chains: Chains, few: np.ndarray, offsets: np.ndarray, unit: np.ndarray) -> Any:
    """A Student's t for the few, in these units, from pilot draws about their mean."""
    size, rows = len(unit), np.arange(few.size) == np.flatnonzero(few)[:, None]
    # A few pseudo-draws keep the correlations of few real ones invertible.
    shape = (offsets.T @ offsets + 4 * np.eye(size)) / (len(offsets) + 4)
    laplace = chains.gaussian.solve(1.0 * rows[:, None])[:, few] / np.outer(unit, unit)
    # Outside a funnel Laplace's covariance is right, and free of the pilot's noise.
    ratios = np.linalg.eigvals(np.linalg.solve(laplace, shape)).real
    if size > BLIND_DIM and (abs(np.log(ratios)) < np.log(_ALIKE)).all():
        return stats.multivariate_t(np.zeros(size), laplace * ratios.mean(), _DEGREES + 2 * size)
    return stats.multivariate_t(np.zeros(size), shape, _DEGREES)


def integrals(chains: Chains, nodes: Nodes, rng: Rng) -> Iterator[tuple[Integral, int]]:
    """Ever better estimates, each from twice the draws, with the evaluations so far."""
    few, count = nodes.slots == len(nodes.units), len(chains.position)
    sweeps = math.ceil((_PILOT_DRAWS + _PILOT_DRAWS_A_LATENT * few.sum()) / count)
    pilot = np.concatenate([x.position for x, _ in islice(draws(chains, rng), sweeps)])
    quadrature = _Quadrature(chains, nodes, pilot)
    middle, unit = pilot[:, few].mean(0), pilot[:, few].std(0)
    unit = np.where(unit > 0, unit, quadrature.width[few])
    proposal, log_weights = (
        _proposal(chains, few, (pilot[:, few] - middle) / unit, unit),
        np.zeros(0),
    )
    while True:
        for _ in range(max(_FIRST_DRAWS, len(log_weights)) // count + 1):
            x, z = proposal.rvs(count, rng).reshape(count, -1), chains.position.copy()
            z[:, few] = middle + unit * x
            found = quadrature.at(z, rng) - proposal.logpdf(x) + np.log(unit).sum()
            log_weights = np.r_[log_weights, np.where(found < np.inf, found, -np.inf)]
        total, drawn = special.logsumexp(log_weights), len(log_weights)
        effective = 1 / np.sum(np.exp(2 * (log_weights - total)))
        variance = 1 / effective - 1 / drawn
        value = total - math.log(drawn) + variance / 2
        yield Integral(*np.array([[value], [variance], [effective]])), drawn * (_POINTS + 3)
