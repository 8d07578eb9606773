"""Integrals over small units, by quasi-Monte Carlo from a heavy-tailed fit to their chains."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.stats import qmc

from numpyro_fourier.almond.joint import standard_normal
from numpyro_fourier.almond.mcmc.draws import Chains, Rng, draws, has_narrow_modes
from numpyro_fourier.almond.mcmc.preconditioners import Blocks, apply_factor

HEAVY_DIM = 3  # heavy tails are safe, but their cost multiplies over dimensions
_AT_ONCE = 2**21  # numbers
_PILOT_WORK, _COVERING_DRAWS = 2e7, 64
_MISSED = 0.005  # nats that may lie beyond a proposal's reach


class Integral(NamedTuple):
    """Each unit's log marginal likelihood, the variance of that, and its effective draws."""

    value: np.ndarray
    variance: np.ndarray
    draws: np.ndarray


class Proposal(NamedTuple):
    """``mean + factor @ x`` for each unit, where x has independent entries."""

    mean: np.ndarray
    factor: np.ndarray
    complete: bool = True  # whether draws from the prior found nothing that it misses

    def at(self, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points, and their log density."""
        p = np.clip(uniform, 1e-15, 1 - 1e-15)
        if p.shape[-1] <= HEAVY_DIM:
            x = (2 * p - 1) / np.sqrt(2 * p * (1 - p))  # Student's t with 2 degrees of freedom
        else:
            x = 0.6 * special.logit(p)
        return self.mean + apply_factor(self.factor, x), self._log_prob(x)

    def log_prob(self, z: np.ndarray) -> np.ndarray:
        return self._log_prob(apply_factor(Blocks(self.factor).inverse, z - self.mean))

    def _log_prob(self, x: np.ndarray) -> np.ndarray:
        if x.shape[-1] <= HEAVY_DIM:
            each = -1.5 * np.log(2 + x**2)
        else:
            each = -2 * np.logaddexp(x / 1.2, -x / 1.2) - math.log(0.6)
        return each.sum(-1) + Blocks(self.factor).log_det() / 2


def fit_proposal(chains: Chains, rng: Rng) -> Proposal:
    (count, _, dim), root = chains.position.shape, chains.tuning.factor
    narrow = has_narrow_modes(chains)
    if narrow and dim == 1:  # evenly spaced points then find even the modes that no chain has met
        z = np.concatenate([chains.position, _from_prior(chains, _COVERING_DRAWS, rng)])
        return Proposal(z.mean(0), z.std(0))
    wanted = np.clip(_PILOT_WORK / chains.joint.cost, 16, 64 if dim == 1 else 32 * dim)
    origin, first, second = chains.position[0], np.zeros(()), np.zeros(())
    total = count * math.ceil(wanted / count)
    for later, _ in itertools.islice(
        itertools.chain([(chains, 0)], draws(chains, rng)), total // count
    ):
        z = (later.position - origin).swapaxes(0, 1)
        first, second = first + z.sum(1), second + z.mT @ z
    mean = first / total
    root = root if root.ndim == 3 else root[..., None] * np.eye(dim)
    # A few pseudo-draws from the curvature keep the covariance of few real ones invertible.
    scatter = second - total * mean[..., None] * mean[:, None] + 2 * dim * root @ root.mT
    covariance = np.where(np.isfinite(scatter), scatter / (total + 2 * dim), np.eye(dim))
    covariance *= 1 + 1e-12 * np.eye(dim)  # rounding can leave a thin ellipse indefinite
    factor = np.sqrt(covariance[..., 0]) if dim == 1 else np.linalg.cholesky(covariance)
    proposal = Proposal(origin + mean, factor)
    return proposal._replace(complete=not narrow and _missed(later, proposal, total, rng) < _MISSED)


def _evaluated(chains: Chains, z: np.ndarray, prior: bool) -> tuple[np.ndarray, np.ndarray]:
    """The log density, and that of ``_from_prior`` if asked."""
    joint = chains.joint
    found = joint.evaluate(chains.theta, z, prior=prior)
    units = np.where(found.units < np.inf, found.units, -np.inf)
    if not prior:
        return units, units
    marks = {s.name: np.full((1, *s.shape, *s.event), s.drawable) for s in joint.sites.latents}
    drawn = joint.packing.pack(marks, np.zeros(z[:1].shape, bool))
    density = found.prior + np.where(drawn, 0.0, standard_normal(z)).sum(-1)
    return units, np.where(density < np.inf, density, -np.inf)


def _from_prior(chains: Chains, count: int, rng: Rng) -> np.ndarray:
    noise = rng.standard_normal((count, *chains.position.shape[1:]))
    return chains.joint.redraw(chains.theta, noise, rng)


def _missed(chains: Chains, proposal: Proposal, count: int, rng: Rng) -> float:
    """About how many nats lie where the prior reaches and a few hundred proposals would not."""
    if not chains.joint.can_jump:
        return 0.0
    here, z = chains.position, _from_prior(chains, count, rng)
    level = np.median(_evaluated(chains, here, False)[0] - proposal.log_prob(here), axis=0)
    units, prior = _evaluated(chains, z, True)
    beyond = units - proposal.log_prob(z) > level + math.log(20)
    share = np.where(beyond & np.isfinite(prior), np.exp(units - prior - level), 0.0).mean(0)
    return float(np.log1p(share) @ chains.weights)


def _log_weights(
    chains: Chains, proposal: Proposal, uniform: np.ndarray, rng: Rng | None
) -> np.ndarray:
    """With ``rng``, a quarter as many points again come from the prior."""
    z, density = proposal.at(uniform)
    if rng:
        z = np.concatenate([z, _from_prior(chains, len(z) // 4, rng)])
    units, prior = _evaluated(chains, z, rng is not None)
    if rng:
        density = np.logaddexp(proposal.log_prob(z), prior - math.log(4))
    return np.where(np.isfinite(density), units - density, -np.inf)


def log_sums(log_weights: np.ndarray) -> np.ndarray:
    """The logs of the sum of the weights and of their squares."""
    top = np.maximum(log_weights.max(0), -1e300)
    weights = np.exp(log_weights - top)
    return np.array([top + np.log(weights.sum(0)), 2 * top + np.log((weights**2).sum(0))])


def integrals(chains: Chains, proposal: Proposal, rng: Rng) -> Iterator[tuple[Integral, int]]:
    """Ever better estimates, each from twice the points, with the number of points so far."""
    shape = proposal.mean.shape
    copies = 16 if shape[0] < 32 else 8  # few units say little of each other's errors
    shifts = rng.random((copies, *shape))  # by unit, so that their errors are independent
    sobol, sums = qmc.Sobol(shape[1], scramble=False), np.full((2, copies, shape[0]), -np.inf)
    chunk = 2 ** max(2, int(math.log2(_AT_ONCE / proposal.mean.size)))
    mixing = None if proposal.complete else rng
    while True:
        points = sobol.random(sobol.num_generated or (32 if chunk > 16 else 8))[:, None]
        at_once = max(1, min(chunk, chains.joint.programs.capacity) // len(points))
        for k, first in itertools.product(range(0, copies, at_once), range(0, len(points), chunk)):
            some = slice(k, k + at_once)
            uniform = (points[first : first + chunk, None] + shifts[some]) % 1.0
            found = _log_weights(chains, proposal, uniform.reshape(-1, *shape), mixing)
            found = log_sums(found.reshape(-1, *uniform.shape[1:3]))
            sums[:, some] = np.logaddexp(sums[:, some], found)
        total, squares = np.logaddexp.reduce(sums, axis=1)
        variance = np.var(np.exp(sums[0] - total) * copies, axis=0, ddof=1) / copies
        count = copies * sobol.num_generated
        # The log of an unbiased estimate is low by half its variance, which adds up over units.
        value = total - math.log(count) + variance / 2
        yield Integral(value, variance, np.exp(2 * total - squares)), count
