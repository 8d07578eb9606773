"""Endless draws of the latents: at the estimates, or each at a draw of the params of its own."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.marginal.computed import Sampler
from numpyro_fourier.almond.marginal.langevin.information import transport_for
from numpyro_fourier.almond.marginal.langevin.transport import Transport
from numpyro_fourier.almond.mcmc.chains import sweep
from numpyro_fourier.almond.mcmc.draws import Chains, Rng, draws, swept
from numpyro_fourier.almond.mcmc.kernels import MALA, Particles, choose, metropolis, split_hmc
from numpyro_fourier.almond.mcmc.preconditioners import absolute
from numpyro_fourier.almond.optim.analysis import Analysis
from numpyro_fourier.almond.shapes.posterior import Draws, ShapePosterior

_SWEEPS = 2  # that correct a draw which has been carried to other params
_MOVES = 2  # after which few draws are left on the nodes of a quadrature
_RESAMPLED = 64  # draws from the nodes at a time, which share its preparation


class Draw(NamedTuple):
    """One row for each chain."""

    theta: np.ndarray
    position: np.ndarray
    acceptance: np.ndarray


def root_of(covariance: np.ndarray) -> np.ndarray:
    """A square root that is exactly zero for a coordinate that has no variance."""
    sd = np.sqrt(covariance.diagonal())
    return (
        absolute(covariance, np.where(sd > 0, sd, 1.0), 1) * (sd > 0)[:, None]
        if sd.size
        else covariance
    )


def conditional(chains: Chains, rng: Rng) -> Iterator[Draw]:
    theta = np.broadcast_to(chains.theta, (len(chains.position), len(chains.theta)))
    for later, acceptance in draws(chains, rng):
        yield Draw(theta, later.position, acceptance.mean(1))


def by_sampler(
    sampler: Sampler, basis: np.ndarray, chains: Chains, root: np.ndarray, rng: Rng
) -> Iterator[Draw]:
    """Independent draws: the params from a normal with this root, and the latents given those."""
    while True:
        steps = rng.standard_normal((len(chains.position), len(root))) @ root.T
        yield Draw(chains.theta + steps @ basis.T, sampler(steps, rng), np.ones(len(steps)))


def _corrected(
    moving: Transport, chains: Chains, theta: np.ndarray, x: np.ndarray, rng: Rng
) -> tuple:
    """Moves of large units before they are carried, where one Gaussian suits all the params."""
    joint, tuning = chains.joint, chains.tuning

    def evaluate(z: np.ndarray) -> Particles:
        found = joint.evaluate(theta, moving.carried(x, z))
        return Particles(z, found.units, moving.pulled(x, found.grad_z))

    old, about = (
        evaluate(chains.position),
        (chains.gaussian, tuning.centre, np.exp(tuning.log_step)),
    )
    for _ in range(_SWEEPS):
        new, log_ratio = split_hmc(rng, old, evaluate, *about)
        accept, rate = metropolis(rng, log_ratio)
        old = choose(accept, new, old)
    return moving.carried(x, old.position), rate


def by_shapes(shapes: ShapePosterior, chains: Chains, count: int, rng: Rng) -> Iterator[Draw]:
    """Independent draws from the nodes, which a few moves then spread between them."""
    joint, tuning, kernel = chains.joint, chains.tuning, MALA(prior_proposals=False)
    drawn, width = shapes.sample(count * len(chains.position), rng), len(chains.position)
    for first in range(0, len(drawn.steps), at_once := -(-_RESAMPLED // width) * width):
        part = Draws(*(x[first : first + at_once] for x in drawn))
        theta, z = shapes.thetas(part.steps), shapes.latents(part, rng)
        z, acceptance, _ = sweep(
            joint, kernel, theta, z, rng, tuning, np.exp(tuning.log_step), _MOVES
        )
        yield from map(
            Draw, *(np.split(x, len(z) // width) for x in (theta, z, acceptance.mean(1)))
        )


def carrier(analysis: Analysis, chains: Chains, rng: Rng) -> Transport | None:
    """How to draw the latents at params other than the estimates, if there are both."""
    directions, moving = analysis.directions, analysis.information.moving
    if not (directions.basis.size and chains.position.size):
        return None
    return moving or transport_for(chains, directions.basis, directions.all_bounded, rng)


def by_transport(
    moving: Transport | None, basis: np.ndarray, chains: Chains, root: np.ndarray, rng: Rng
) -> Iterator[Draw]:
    """The params from a normal with this root, and the latents from their posterior given those."""
    source = draws(chains, rng)
    at_once = max(1, chains.joint.programs.width // len(chains.position))
    while True:
        found, rates = zip(*itertools.islice(source, at_once), strict=True)
        later = chains._replace(position=np.concatenate([x.position for x in found]))
        acceptance = np.concatenate(rates)
        steps = rng.standard_normal((len(later.position), len(root))) @ root.T
        theta, z = chains.theta + steps @ basis.T, later.position
        if moving and chains.joint.structure.pattern is not None:
            z, acceptance = _corrected(moving, later, theta, steps @ moving.back.T, rng)
        elif moving:
            x = steps @ moving.back.T
            # In two halves, since a whole step of a linear stretch can overshoot through zero.
            z = moving.carried(x / 2, moving.carried(x / 2, z))
            usable = np.isfinite(chains.joint.evaluate(theta, z).units)[..., None]
            there = later._replace(theta=theta, position=np.where(usable, z, later.position))
            for _ in range(_SWEEPS):
                there, acceptance = swept(there, rng)
            z = there.position
        yield from map(Draw, *(np.split(x, at_once) for x in (theta, z, acceptance.mean(1))))
