"""Integrals over large units, by a bridge between their chains and a Gaussian approximation.

Draws go from the Gaussian to the posterior and back, through as many stages between as make the
two overlap. Bennett's estimator then weighs the two directions, and unlike a mean of importance
weights has a finite variance.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from scipy import special, stats

from numpyro_fourier.almond.fit.chains import POOR_FIT
from numpyro_fourier.almond.fit.kernels import Particles, choose, metropolis, rotate
from numpyro_fourier.almond.fit.preconditioners import Blocks, Gaussian, diagonal_of
from numpyro_fourier.almond.fit.site_moves import given_the_rest
from numpyro_fourier.almond.model.structure import SMALL_UNIT
from numpyro_fourier.almond.report.draws import Chains, Rng, draws, swept
from numpyro_fourier.almond.report.importance import Integral

_OVERLAP = 0.08  # below which more stages pay better than more draws
_FIRST_DRAWS = 32
_STEP = 0.2  # of the moves between stages, where the chains' own step is for another kind of move
_PILOT_DRAWS, _DEGREES = 256, 8  # for the hubs' proposal, a Student's t

Target = Callable[[np.ndarray], Particles]
# The two ends of a bridge, from the chains: for each, the posterior and a draw to start from.
Ends = Callable[[np.ndarray], list[tuple[Target, np.ndarray]]]


def _plain(chains: Chains, about: Gaussian, centre: np.ndarray, rng: Rng) -> Ends:
    def target(z: np.ndarray) -> Particles:
        return Particles(z, *chains.joint.evaluate(chains.theta, z)[:2])

    def ends(z: np.ndarray) -> list[tuple[Target, np.ndarray]]:
        fresh = centre + about.solve(about.root(rng.standard_normal(z.shape)))
        return [(target, fresh), (target, z)]

    return ends


def _funnel(chains: Chains) -> np.ndarray | None:
    """The slots of a site that is all of a unit but for a few hubs, if no Gaussian fits it."""
    structure = chains.joint.structure
    if structure.packing.num_units == 1 and np.exp(chains.tuning.log_step[0]) < POOR_FIT:
        for nodes in structure.followers:
            if np.sum(nodes.slots == len(nodes.units)) <= SMALL_UNIT:
                return nodes.slots < len(nodes.units)
    return None


def _straightened(chains: Chains, mine: np.ndarray, rng: Rng) -> Ends:
    """With the site standardised given its hubs, which stay put along the bridge.

    Standard normals take the hubs' slots, so that the Gaussian end is standard throughout.
    """
    joint, theta, z, tuning = chains
    width = diagonal_of(joint.structure, tuning.factor) ** -0.5
    later = islice(draws(chains, rng), math.ceil(_PILOT_DRAWS / len(z)))
    pilot = np.concatenate([x.position[:, ~mine] for x, _ in later])
    middle, unit = pilot.mean(0), np.maximum(pilot.std(0), width[~mine])
    shape = np.atleast_2d(np.cov(pilot / unit, rowvar=False)) + np.diag((width[~mine] / unit) ** 2)
    proposal = stats.multivariate_t(0 * middle, shape, _DEGREES)
    spares = np.sum(~mine) * math.log(2 * math.pi) / 2

    def given(z: np.ndarray) -> tuple[Target, np.ndarray]:
        _, mean, sd = given_the_rest(joint, theta, z, mine, tuning.centre, width)
        hubs = proposal.logpdf((z[:, ~mine] - middle) / unit) - np.log(unit).sum()
        constant = np.log(sd).sum(-1) - hubs[:, None] - spares

        def target(u: np.ndarray) -> Particles:
            found = joint.evaluate(theta, np.where(mine, mean + sd * u, z))
            density = found.units + constant - np.where(mine, 0.0, u**2).sum(-1) / 2
            return Particles(u, density, np.where(mine, sd * found.slope, -u))

        return target, np.where(mine, (z - mean) / sd, rng.standard_normal(z.shape))

    def ends(z: np.ndarray) -> list[tuple[Target, np.ndarray]]:
        fresh = z.copy()
        fresh[:, ~mine] = middle + unit * proposal.rvs(len(z), rng).reshape(len(z), -1)
        return [(given(fresh)[0], rng.standard_normal(z.shape)), given(z)]

    return ends


def _work(target: Target, z: np.ndarray, betas: np.ndarray, move: tuple, rng: Rng) -> np.ndarray:
    """The log ratio of the posterior to the Gaussian, averaged along the path through ``betas``."""
    about, centre, step = move

    def ends(z: np.ndarray) -> tuple[Particles, Particles]:
        pull = -about.times(z - centre)
        return Particles(z, (pull * (z - centre)).sum(-1) / 2, pull), target(z)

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

            log_ratio = rotate(rng, between(pair, beta), evaluate, about, centre, step)[1]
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
    large = chains.joint.structure.pattern is not None
    step = np.exp(chains.tuning.log_step) if large else np.array([_STEP])
    if (mine := _funnel(chains)) is None:
        ends = _plain(chains, about, centre, rng)
    else:
        ends, about, centre = _straightened(chains, mine, rng), Blocks(1 + 0 * centre), 0 * centre
    constant = (dim * math.log(2 * math.pi) - about.log_det()) / 2
    stages, spent = 1, 0
    works: list[list[np.ndarray]] = []
    while True:
        # Short stages at both ends, where the tails of one density or the other are found.
        betas = np.sin(np.linspace(0, np.pi / 2, stages + 1)) ** 2
        for _ in range(len(works) or math.ceil(_FIRST_DRAWS / count)):
            chains, spent = swept(chains, rng)[0], spent + count * (2 * stages + 4)
            paths = zip(ends(chains.position), (betas, betas[::-1]), strict=True)
            works.append([_work(*end, way, (about, centre, step), rng) for end, way in paths])
        found = _bennett(*np.array(works).swapaxes(0, 1))
        yield found._replace(value=found.value + constant), spent
        if not found.draws.min() > _OVERLAP * count * len(works):
            stages, works = 4 * stages, []
