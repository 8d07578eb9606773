"""The persistent chains: their state, a sweep of moves, and adaptation to each unit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from numpyro_fourier.almond import schedules
from numpyro_fourier.almond.curvature import Hessian, is_dense, preconditioner
from numpyro_fourier.almond.kernels import Kernel, Particles, choose, colour, metropolis, subkey
from numpyro_fourier.almond.layout import Structure
from numpyro_fourier.almond.sites import Params
from numpyro_fourier.almond.target import Target

_CATCH_UP_JUMPS = 4


class Tuning(NamedTuple):
    """What has been learned of each unit. Every array has one row for each."""

    visits: jax.Array
    acceptance: jax.Array  # a running mean
    log_step: jax.Array
    spread: jax.Array  # the variance between chains
    squares: jax.Array  # the mean squared gradient
    precision: jax.Array
    factor: jax.Array  # a square root of the preconditioner
    cross: jax.Array  # mixed second derivatives, in latents and params
    anchor: jax.Array  # how far the params had shifted this unit when it last moved


def new_tuning(structure: Structure, num_params: int) -> Tuning:
    count, dim = structure.num_units, structure.dim
    matrix = (count, dim, dim) if dim > 1 and is_dense(structure) else (count, dim)
    return Tuning(
        visits=jnp.zeros(count, jnp.int32),
        acceptance=jnp.zeros(count),
        log_step=jnp.zeros(count) - jnp.log(dim) / 3,
        spread=jnp.zeros((count, dim)),
        squares=jnp.zeros((count, dim)),
        precision=jnp.zeros(matrix),
        factor=jnp.zeros(matrix),
        cross=jnp.zeros((count, dim, num_params)),
        anchor=jnp.zeros((count, dim)),
    )


def by_row(condition: jax.Array, new: jax.Array, old: Any) -> jax.Array:
    return jnp.where(condition.reshape(condition.shape + (1,) * (new.ndim - 1)), new, old)


def learn(tuning: Tuning, hessian: Hessian, z: jax.Array, dense: bool, weight: Any) -> Tuning:
    """Blend newly measured curvature into each unit's preconditioner."""
    weight = jnp.where(tuning.visits > 0, weight, 1.0)

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        share = weight.reshape(weight.shape + (1,) * (old.ndim - 1))
        return jnp.where(jnp.isfinite(new), (1 - share) * old + share * new, old)

    spread = blend(tuning.spread, jnp.var(z, axis=0, ddof=min(1, len(z) - 1)))
    precision = blend(tuning.precision, hessian.precision)
    squares = blend(tuning.squares, hessian.squares)
    return tuning._replace(
        spread=spread,
        squares=squares,
        precision=precision,
        factor=preconditioner(precision, squares, spread, dense),
        cross=blend(tuning.cross, hessian.cross),
    )


def adapt(tuning: Tuning, acceptance: jax.Array) -> Tuning:
    """Move each unit's step towards its best acceptance rate, by ever smaller amounts."""
    goal = 0.68 + 0.1 / tuning.spread.shape[1]
    change = 2 * (tuning.visits + 2.0) ** -0.6 * (acceptance - goal)
    # A unit that has stopped moving altogether cannot wait for those.
    change = jnp.where(acceptance < 0.02, -1.0, change)
    share = jnp.maximum(0.02, 1 / (tuning.visits + 1.0))
    return tuning._replace(
        visits=tuning.visits + 1,
        acceptance=tuning.acceptance + share * (acceptance - tuning.acceptance),
        log_step=jnp.clip(tuning.log_step + change, -40.0, 40.0),
    )


def moves_for(dim: int) -> float:
    """How many more moves a unit of this dimension needs than a scalar does."""
    return dim ** (1 / 3)


def jump(target: Target, theta: Params, z: jax.Array, key: jax.Array) -> jax.Array:
    """Propose a draw from the prior for each unit, accepted on the likelihood ratio."""
    keys = jax.vmap(subkey, (None, 0))(key, jnp.arange(len(z)))
    old = jax.vmap(target.parts, (None, 0))(theta, z)
    proposal, new = jax.vmap(target.redraw, (None, 0, 0))(theta, z, keys)
    log_ratio = (new.units - new.prior) - (old.units - old.prior)
    usable = jnp.isfinite(new.units + new.prior + proposal.sum(-1))
    accept, _ = metropolis(key, jnp.where(usable, log_ratio, jnp.nan), target.together)
    return jnp.where(accept[..., None], proposal, z)


def catch_up(
    target: Target, kernel: Kernel, theta: Params, z: jax.Array, key: jax.Array
) -> jax.Array:
    """Refresh chains that last moved a whole pass ago, under other params.

    Left in a trough that the prior has since dug, they would show a huge curvature, and so stall
    the optimiser.
    """
    if not (kernel.prior_proposals and target.can_jump):
        return z
    return jax.lax.fori_loop(
        0, _CATCH_UP_JUMPS, lambda i, z: jump(target, theta, z, subkey(key, 2**29 + 2**20 * i)), z
    )


def _rescue(particles: Particles) -> Particles:
    """Give each unit whose density or gradient is not finite the place of a healthy twin."""
    healthy = jnp.isfinite(particles.log_density + (particles.slope + particles.position).sum(-1))

    def borrow() -> Particles:
        twin = jnp.argmax(healthy, axis=0)[None]
        spare = jax.tree.map(
            lambda x: jnp.take_along_axis(x, twin.reshape(twin.shape + (1,) * (x.ndim - 2)), 0),
            particles,
        )
        return choose(healthy, particles, spare)

    return jax.lax.cond(healthy.all(), lambda: particles, borrow)


class Swept(NamedTuple):
    position: jax.Array
    acceptance: jax.Array  # (chains, units), averaged over the moves
    observed: Any


def sweep(
    target: Target,
    kernel: Kernel,
    theta: Params,
    z: jax.Array,
    key: jax.Array,
    factor: jax.Array,
    step_size: jax.Array,
    num_moves: Any,
    observe: Callable[[Any, Particles], Any] = lambda so_far, _: so_far,
    observed: Any = None,
) -> Swept:
    """Move every unit ``num_moves`` times, a number that may be traced, folding in each state."""

    def evaluate(position: jax.Array) -> Particles:
        value, slope = jax.vmap(target.value_and_slope, (None, 0))(theta, position)
        return Particles(position, value, colour(factor, slope, transpose=True))

    if kernel.prior_proposals and target.can_jump:
        z = jump(target, theta, z, subkey(key, 2**30))
    adaptive = kernel.adjusted and kernel.step_size is None
    phase = (jax.random.key_data(key)[0] % 4).astype(jnp.int32)

    def move(index: jax.Array, carry: tuple) -> tuple:
        particles, acceptance, observed = carry
        # Some short steps free a chain that sits where the density is sharper than elsewhere.
        size = step_size * jnp.where(adaptive & ((index + phase) % 4 == 0), 0.2, 1.0)
        move_key = subkey(key, 16 * index)
        particles, rate = kernel.move(move_key, particles, evaluate, factor, size, target.together)
        return particles, acceptance + rate, observe(observed, particles)

    start = (_rescue(evaluate(z)), jnp.zeros(z.shape[:2]), observed)
    particles, acceptance, observed = jax.lax.fori_loop(0, num_moves, move, start)
    return Swept(particles.position, acceptance / num_moves, observed)


def chain_length(kernel: Kernel, schedule: Any, step: jax.Array, dim: int) -> jax.Array:
    if schedule is not None:
        length = schedules.at(schedule, step)
    else:
        length = kernel.default_chain_length(step) * (moves_for(dim) if kernel.adjusted else 1)
    return jnp.maximum(1, jnp.floor(length)).astype(jnp.int32)
