"""Integrals over large units, by a bridge between their chains and a Gaussian approximation.

Draws go from the Gaussian to the posterior and back, through as many stages between as make the
two overlap. Bennett's estimator then weighs the two directions, and unlike a mean of importance
weights has a finite variance.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import special

from numpyro_fourier.almond.marginal.langevin.importance import Integral
from numpyro_fourier.almond.mcmc.draws import Chains, Rng, swept
from numpyro_fourier.almond.mcmc.kernels import Particles, choose, metropolis, split_hmc
from numpyro_fourier.almond.mcmc.preconditioners import Gaussian

_OVERLAP = 0.08  # below which more stages pay better than more draws
_FIRST_DRAWS = 32
_STEP = 0.2  # of the moves between stages, where the chains' own step is for another kind of move


def _work(
    chains: Chains, about: Gaussian, centre: np.ndarray, z: np.ndarray, betas: np.ndarray, rng: Rng
) -> np.ndarray:
    """The log ratio of the posterior to the Gaussian, averaged along the path through ``betas``."""
    large = chains.joint.structure.pattern is not None
    step = np.exp(chains.tuning.log_step) if large else np.array([_STEP])

    def ends(z: np.ndarray) -> tuple[Particles, Particles]:
        found, pull = chains.joint.evaluate(chains.theta, z), -about.times(z - centre)
        return Particles(z, (pull * (z - centre)).sum(-1) / 2, pull), Particles(z, *found[:2])

    def between(pair: tuple[Particles, Particles], beta: float) -> Particles:
        mixed = ((1 - beta) * a + beta * b for a, b in zip(pair[0][1:], pair[1][1:], strict=True))
        return Particles(pair[0].position, *mixed)

    pair, work, tried = ends(z), np.zeros(()), []
    for last, beta in zip(betas[:-1], betas[1:], strict=True):
        work = work + abs(beta - last) * (pair[1].log_density - pair[0].log_density)
        if beta != betas[-1]:

            def evaluate(z: np.ndarray, beta: float = beta) -> Particles:
                tried.append(ends(z))
                return between(tried[-1], beta)

            log_ratio = split_hmc(rng, between(pair, beta), evaluate, about, centre, step)[1]
            accept, new = metropolis(rng, log_ratio)[0], tried.pop()
            pair = choose(accept, new[0], pair[0]), choose(accept, new[1], pair[1])
    return np.where(work < np.inf, work, -np.inf)


def _bennett(up: np.ndarray, down: np.ndarray) -> Integral:
    """From the work of each direction, of shape (draws, chains, units)."""
    low, high = (
        np.median(np.maximum(up, down.min((0, 1)) - 1e3), (0, 1)) - 30,
        down.max((0, 1)) + 30,
    )
    for _ in range(50):
        middle = (low + high) / 2
        rises = (special.expit(up - middle) - special.expit(middle - down)).mean((0, 1)) > 0
        low, high = np.where(rises, middle, low), np.where(rises, high, middle)
    a, b = special.expit(up - middle), special.expit(middle - down)
    overlap = (a * (1 - a) + b * (1 - b)).mean((0, 1))
    # The Gaussian's draws are independent. A chain's are not, so they count in four stretches.
    stretches = np.concatenate([x.mean(0) for x in np.array_split(b, min(4, len(b)))])
    spread = a.var((0, 1)) / a[..., 0].size + stretches.var(0, ddof=1) / len(stretches)
    return Integral(middle, spread / overlap**2, 2 * overlap * a[..., 0].size)


def integrals(
    chains: Chains, about: Gaussian, centre: np.ndarray, rng: Rng
) -> Iterator[tuple[Integral, int]]:
    """Ever better estimates, each at about twice the cost, with the evaluations so far."""
    count, _, dim = chains.position.shape
    constant = (dim * math.log(2 * math.pi) - about.log_det()) / 2
    stages, spent = 1, 0
    works: list[list[np.ndarray]] = []
    while True:
        # Short stages at both ends, where the tails of one density or the other are found.
        betas = np.sin(np.linspace(0, np.pi / 2, stages + 1)) ** 2
        for _ in range(len(works) or math.ceil(_FIRST_DRAWS / count)):
            chains, spent = swept(chains, rng)[0], spent + count * (2 * stages + 4)
            z = centre + about.scaled(rng.standard_normal(chains.position.shape))
            paths = ((z, betas), (chains.position, betas[::-1]))
            works.append([_work(chains, about, centre, z, way, rng) for z, way in paths])
        found = _bennett(*np.array(works).swapaxes(0, 1))
        yield found._replace(value=found.value + constant), spent
        if not found.draws.min() > _OVERLAP * count * len(works):
            stages, works = 4 * stages, []
