"""The persistent chains: a sweep of moves, and adaptation to each unit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from numpyro_fourier.almond import backend
from numpyro_fourier.almond.backend import Array, Count, Key, finite, namespace, select, subkey
from numpyro_fourier.almond.joint import Evaluation, Joint
from numpyro_fourier.almond.mcmc import kernels
from numpyro_fourier.almond.mcmc.curvature import Hessian
from numpyro_fourier.almond.mcmc.kernels import MALA, ULA, Kernel, Particles, choose, metropolis
from numpyro_fourier.almond.mcmc.preconditioners import (
    apply_factor,
    diagonal_of,
    gaussian,
    has_matrix,
    matrix_shape,
    precondition,
)
from numpyro_fourier.almond.mcmc.site_moves import move_hub, move_nodes
from numpyro_fourier.almond.model.structure import BLIND_DIM, Structure

_CATCH_UP_JUMPS = 4
_SHORT_STEP = 0.2  # of every fourth move, which frees a chain where the density is sharp
_STALLED = 0.02  # an acceptance rate at which the step is cut at once
_LONG_TURN = 0.2  # a step that turns a large unit by about 36 degrees
POOR_FIT = 0.8  # a step short enough to show that a large unit is not near its Gaussian
_MAX_LOG_STEP = 40.0


class Tuning(NamedTuple):
    """What has been learned of each unit. All but a sparse matrix has one row for each."""

    visits: Array
    acceptance: Array  # a running mean
    log_step: Array
    centre: Array  # of the Gaussian approximation, for large units
    spread: Array  # the variance between chains
    squares: Array  # the mean squared gradient
    precision: Array
    factor: Array  # the preconditioner, as `gaussian` takes it
    cross: Array  # (units, dim, params): mixed second derivatives
    anchor: Array  # how far the params had shifted this unit when it last moved


def new_tuning(structure: Structure, num_params: int, dtype: Any = float) -> Tuning:
    count, dim = structure.packing.num_units, structure.packing.dim
    exact = structure.pattern is not None and has_matrix(structure)
    shapes = [(count,), *[(count, dim)] * 3, *[matrix_shape(structure)] * 2]
    rates, *rest = (np.zeros(s, dtype) for s in (*shapes, (count, dim, num_params), (count, dim)))
    log_step = np.full(count, -1.0 if exact else -np.log(dim) / 3, dtype)
    return Tuning(np.zeros(count, np.int32), rates, log_step, *rest)


def learn(
    structure: Structure, tuning: Tuning, hessian: Hessian, z: Array, grad_z: Array, weight: Array
) -> Tuning:
    """Blend newly measured curvature into each unit's preconditioner."""
    xp = namespace(z)
    weight = xp.where(tuning.visits > 0, weight, 1.0)

    def blend(old: Array, new: Array) -> Array:
        share = weight.reshape(-1, *[1] * (old.ndim - 1)) if old.ndim > 1 else weight.max()
        return xp.where(xp.isfinite(new), (1 - share) * old + share * new, old)

    spread = blend(tuning.spread, z.var(0, ddof=min(1, len(z) - 1)))
    precision = blend(tuning.precision, hessian.precision)
    squares = blend(tuning.squares, (grad_z**2).mean(0))
    factor, centre = precondition(structure, precision, squares, spread), tuning.centre
    if structure.pattern is not None:
        # A Newton step removes the noise in the chains' mean, entirely so for a Gaussian.
        newton = gaussian(structure, factor).solve(finite(grad_z).mean(0))
        centre = blend(centre, z.mean(0) + newton * has_matrix(structure))
    return tuning._replace(
        centre=centre,
        spread=spread,
        squares=squares,
        precision=precision,
        factor=factor,
        cross=blend(tuning.cross, xp.moveaxis(hessian.cross, 0, -1)),
    )


def adapt(structure: Structure, tuning: Tuning, acceptance: Array) -> Tuning:
    """Move each unit's step towards its best acceptance rate, by ever smaller amounts."""
    xp, goal = namespace(acceptance), 0.68 + 0.1 / structure.packing.dim
    change = xp.where(
        acceptance < _STALLED, -1, 2 * (tuning.visits + 2.0) ** -0.6 * (acceptance - goal)
    )
    share = xp.maximum(0.02, 1 / (tuning.visits + 1.0))
    most = _MAX_LOG_STEP if structure.pattern is None else float(np.log(kernels.QUARTER_TURN))
    return tuning._replace(
        visits=tuning.visits + 1,
        acceptance=tuning.acceptance + share * (acceptance - tuning.acceptance),
        log_step=xp.clip(tuning.log_step + change, -_MAX_LOG_STEP, most),
    )


def jump(
    joint: Joint, theta: Array, z: Array, key: Key, parity: Array | None = None
) -> tuple[Array, Evaluation]:
    """Propose a leap for each unit. Returns the new chains, with densities and gradients.

    A leap is a draw from the prior. With ``parity``, half of the chains instead add the difference
    between two of the other half, which carries them between modes too narrow for the prior to hit.
    """
    xp, count = namespace(z), len(z)
    proposal, drawn = joint.redraw(theta, z, key), xp.ones((count, 1), bool)
    # With rows of params, the other chains have other targets.
    if parity is not None and count >= 4 and theta.ndim == 1:
        index, picks = xp.arange(count), backend.uniform(subkey(key, 1), (2, count))
        half, drawn = count // 2, (index % 2 == parity)[:, None]
        first = (picks[0] * half).astype(int) % half
        second = (first + 1 + (picks[1] * (half - 1)).astype(int) % (half - 1)) % half
        difference = z[2 * first + parity] - z[2 * second + parity]
        proposal = xp.where(drawn[..., None], proposal, z + difference)
    old, new = joint.evaluate_both(theta, z, proposal, prior=True)
    log_ratio = new.units - old.units - xp.where(drawn, new.prior - old.prior, 0.0)
    usable = kernels.is_finite(Particles(proposal, new.units, new.grad_z))
    accept, _ = metropolis(subkey(key, 2), xp.where(usable, log_ratio, np.nan), joint.together)
    z, units, grad_z = select(accept, (proposal, new.units, new.grad_z), (z, old.units, old.grad_z))
    return z, old._replace(units=units, grad_z=grad_z)


def catch_up(joint: Joint, theta: Array, z: Array, key: Key) -> Array:
    """Refresh chains that last moved a whole pass ago, under other params.

    Left in a trough that the prior has since dug, they would show a huge curvature, and so stall
    the optimiser.
    """
    return backend.repeat(
        _CATCH_UP_JUMPS, lambda i, z: jump(joint, theta, z, subkey(key, 2**29 + 16 * i))[0], z
    )


def _rescue(particles: Particles) -> Particles:
    """Give each unit whose density or gradient is not finite the place of a healthy twin."""
    xp, healthy = namespace(particles.position), kernels.is_finite(particles)

    def borrow() -> Particles:
        # A masked sum, since indexing would send every unit to every device.
        twin = xp.arange(len(healthy))[:, None] == healthy.argmax(0)
        alone = select(twin, particles, Particles(*map(xp.zeros_like, particles)))
        return choose(healthy, particles, Particles(*(x.sum(0, keepdims=True) for x in alone)))

    return backend.cond(healthy.all(), lambda: particles, borrow)


class Swept(NamedTuple):
    position: Array
    acceptance: Array  # (chains, units), averaged over the moves
    observed: Any


def sweep(
    joint: Joint,
    kernel: Kernel,
    theta: Array,
    z: Array,
    key: Key,
    tuning: Tuning,
    step_size: Array,
    num_moves: Count,
    observe: Callable[[Any, Array], Any] = lambda so_far, _: so_far,
    observed: Any = None,
) -> Swept:
    """Move every unit ``num_moves`` times, which may be traced, folding in each position."""
    xp, structure, factor = namespace(z), joint.structure, tuning.factor
    large = structure.pattern is not None
    splits = large and kernel.step_size is None and type(kernel) in (MALA, ULA)
    if kernel.step_size is not None or large:
        # A user's step size is taken as it is, and a user's kernel knows no sparse matrix.
        factor = diagonal_of(structure, factor) ** -0.5 if large else xp.ones((1, z.shape[2]))
        width, factor = factor, factor if kernel.step_size is None else xp.ones_like(factor)

    def particles(z: Array, found: Evaluation) -> Particles:
        grad_z = found.grad_z if splits else apply_factor(factor, found.grad_z, transpose=True)
        return Particles(z, found.units, grad_z)

    def evaluate(z: Array) -> Particles:
        return particles(z, joint.evaluate(theta, z))

    phase = (backend.words(subkey(key, 2**28))[0] % 4).astype(np.int32)
    for k, nodes in enumerate(structure.nodes if kernel.prior_proposals else ()):
        # Where long turns are accepted the posterior is near its Gaussian, and these add little.
        due = (phase == k % 4) | (xp.min(step_size) < _LONG_TURN)
        at = (joint, theta, z, subkey(key, 2**27 + 16 * k), nodes, tuning.centre, width)
        z = backend.cond(due, partial(move_nodes, *at), partial(xp.asarray, z))
    for k, nodes in enumerate(structure.followers if kernel.prior_proposals else ()):
        at = (joint, theta, z, subkey(key, 2**26 + 64 * k), nodes, tuning.centre, width)
        due = xp.min(step_size) < POOR_FIT
        z = backend.cond(due, partial(move_hub, *at), partial(xp.asarray, z))
    if kernel.prior_proposals and joint.sites.latents and joint.packing.dim <= BLIND_DIM:
        start = particles(*jump(joint, theta, z, subkey(key, 2**30), phase % 2))
    else:
        start = evaluate(z)
    adaptive = kernel.adjusted and kernel.step_size is None
    about = gaussian(structure, tuning.factor)

    def move(index: Count, carry: tuple) -> tuple:
        old, acceptance, observed = carry
        size = step_size * xp.where(adaptive & ((index + phase) % 4 == 0), _SHORT_STEP, 1.0)
        move_key = subkey(key, 16 * index)
        if splits:
            new, log_ratio = kernels.split_hmc(move_key, old, evaluate, about, tuning.centre, size)
            log_ratio = log_ratio if kernel.adjusted else 0 * log_ratio
            accept, rate = metropolis(subkey(move_key, 0), log_ratio, joint.together)
            new = choose(accept, new, old)
        else:
            new, rate = kernel.move(move_key, old, evaluate, factor, size, joint.together)
        return new, acceptance + rate, observe(observed, new.position)

    carry = (_rescue(start), xp.zeros(z.shape[:2]), observed)
    end, acceptance, observed = backend.repeat(num_moves, move, carry)
    return Swept(end.position, acceptance / num_moves, observed)
