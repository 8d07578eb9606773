"""One step of ALMOND, and the compiled loop of many."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond import backend
from numpyro_fourier.almond.backend import Array, Count, Flag, finite, namespace, select
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc import chains, curvature, schedules
from numpyro_fourier.almond.mcmc.chains import Tuning
from numpyro_fourier.almond.mcmc.kernels import Kernel
from numpyro_fourier.almond.mcmc.preconditioners import gaussian, has_matrix
from numpyro_fourier.almond.optim import newton
from numpyro_fourier.almond.state.state import ALMONDState, History

MAX_STEPS_AT_ONCE = 1024
_SETTLING_STEPS = 20  # after which a minibatch's own curvature is kept out of its step
_FAR = 2.0  # nats for each param still to gain, at which old curvature is worthless


@dataclass(frozen=True, eq=False)
class Settings:
    kernel: Kernel
    chain_length: schedules.Schedule | None
    optim: Any  # a NumPyro optimiser, or None for the default


class _Sums(NamedTuple):
    """Sums over moves and over the chains that are finite."""

    draws: Array
    objective: Array
    score: Array
    grad_z: Array
    latest: Array  # each chain's objective after its last move
    weight: Array  # the factor by which subsampling or frequency weights inflate the noise


class _Batch(NamedTuple):
    """What a step works on: the units of one batch, and the optimiser."""

    position: Array
    tuning: Tuning
    optim_state: Any


def _all_finite(*arrays: Array) -> Array:
    xp = namespace(arrays[0])
    return xp.stack([xp.isfinite(x).all() for x in arrays]).all()


def _follow(joint: Joint, tuning: Tuning, change: Array) -> Array:
    """How far each unit's posterior mean moves when the params change by this much."""
    return finite(gaussian(joint.structure, tuning.factor).solve((tuning.cross * change).sum(-1)))


def _observer(joint: Joint, theta: Array, like: Array) -> tuple[Any, _Sums]:
    xp = namespace(theta)

    def observe(sums: _Sums, z: Array) -> _Sums:
        found = joint.evaluate(theta, z)
        healthy = xp.isfinite(found.total + found.score.sum(1))
        grad_z = finite(found.grad_z) * found.weights[..., None]
        new = (xp.ones(len(z)), found.total, found.score, grad_z)
        new = select(healthy, new, tuple(map(xp.zeros_like, new)))
        draws, objective, score, grad_z = (s + x.sum(0) for s, x in zip(sums, new, strict=False))
        weight = xp.maximum(joint.subsampling, found.weights[0].max(initial=1.0) / len(z))
        return _Sums(
            draws, objective, score, grad_z, xp.where(healthy, found.total, np.nan), weight
        )

    zero, zeros = xp.zeros(()), (xp.zeros_like(theta), xp.zeros_like(like[0]), xp.zeros(len(like)))
    return observe, _Sums(zero, zero, *zeros, zero)


def _is_far(state: ALMONDState, settings: Settings) -> Flag:
    if settings.optim is not None:
        return False
    return state.optim_state.remaining > _FAR * (1 + len(state.optim_state.trust))


def _refresh(joint: Joint, settings: Settings, state: ALMONDState, batch: _Batch) -> _Batch:
    """Measure curvature at the chains as they stand, for the kernel and the optimiser."""
    xp, z, old = namespace(state.theta), batch.position, batch.tuning
    found = joint.evaluate(state.theta, z)
    weights, directions = found.weights[0], xp.eye(old.cross.shape[-1])
    hessian = curvature.measure(joint, state.theta, z, directions, weights)
    weight = unit_weight = schedules.forgetting(state.step)
    if joint.subsampling > 1:
        # A unit seen once an epoch must not hold on to what it learned many steps ago.
        unit_weight = schedules.forgetting(8 * old.visits)
    elif joint.structure.pattern is not None:
        unit_weight = xp.where(_is_far(state, settings), 1.0, weight)
    tuning = chains.learn(joint.structure, old, hessian, z, found.grad_z, unit_weight)
    optim_state = batch.optim_state
    if settings.optim is None:
        shift = gaussian(joint.structure, old.factor).solve(xp.moveaxis(old.cross, -1, 0))
        at = (joint, state.theta, state.free)
        optim_state = newton.learn(optim_state, *at, hessian, shift, weights, weight)
    return _Batch(z, tuning, optim_state)


def _chain_length(joint: Joint, settings: Settings, step: Array) -> Array:
    kernel, structure = settings.kernel, joint.structure
    if settings.chain_length is not None:
        length = schedules.at(settings.chain_length, step)
    elif kernel.adjusted and (structure.pattern is None or not has_matrix(structure)):
        length = kernel.default_chain_length(step) * structure.packing.dim ** (1 / 3)
    else:
        length = kernel.default_chain_length(step)
    xp = namespace(step)
    return xp.maximum(1, xp.floor(length)).astype(np.int32)


def _newton_step(
    joint: Joint, state: ALMONDState, old: Tuning, batch: _Batch, sums: _Sums
) -> tuple[Array, Array, Any, Array]:
    """The default optimiser's step: new params, the gradient, its state, and whether it was cut."""
    xp, theta, fresh = namespace(state.theta), state.theta, batch.optim_state
    used, size = fresh, len(fresh.trust)
    if joint.subsampling > 1:
        # Curvature from this batch is correlated with its gradient, which would bias the fit.
        earlier = select(state.step > _SETTLING_STEPS, state.optim_state, fresh)
        used = used._replace(inverse=earlier.inverse, trust=earlier.trust)
    share = xp.clip(used.trust, 0.0, 1.0)
    # The latents' gradient has mean zero, and cancels the part of the score that is linear in it.
    pull = gaussian(joint.structure, old.factor).solve(sums.grad_z)
    control = share * (old.cross * pull[..., None]).sum((0, 1))
    gradient = xp.concatenate([sums.score[:size] + control, sums.score[size:]]) / sums.draws
    change, used = newton.propose(used, gradient, state.step, joint.subsampling > 1)
    change = xp.where(state.free, change, 0.0)
    carried = share * change[:size]
    shift, healthy = _follow(joint, batch.tuning, carried), xp.isfinite(sums.latest)

    def gain(multiple: Array) -> Array:
        total = joint.evaluate(theta + multiple * change, batch.position + multiple * shift).total
        return xp.where(healthy, total - sums.latest, 0.0).sum() / healthy.sum()

    # The slack is far above the noise at convergence: a search that bit there would bias the fit.
    rounding = 8 * backend.epsilon() * abs(sums.objective / sums.draws)
    slack = (2 + len(theta) / 2) * sums.weight + rounding
    # A logarithm moves by 2 at most, and one batch or Adam's rate is no reason to go further.
    longest = 2 / xp.where(fresh.bounded, abs(change[:size]), 0.0).max(initial=0.0)
    multiple = newton.search(
        gain, slack, longest if joint.subsampling == 1 and size == len(theta) else 1.0
    )
    used = used._replace(
        inverse=fresh.inverse,
        trust=fresh.trust,
        velocity=xp.where(multiple != 1, 0.0, used.velocity),
        displacement=used.displacement + multiple * carried,
    )
    return theta + multiple * change, gradient, used, multiple != 1


def step(joint: Joint, state: ALMONDState, settings: Settings) -> tuple[ALMONDState, Array, Array]:
    """Returns the next state, the loss, and the params tried. A failed step has a NaN loss."""
    xp, kernel, structure, theta = (
        namespace(state.theta),
        settings.kernel,
        joint.structure,
        state.theta,
    )
    next_key, seed = backend.words(backend.as_key(state.key), 2)
    key, has_units = backend.as_key(seed), structure.packing.num_units > 0
    batch, cursor = _Batch(state.position, state.tuning, state.optim_state), state.cursor
    if batching := joint.sites.batching:
        rows = state.order[
            (cursor + xp.arange(batching.batch_size, dtype=np.int32)) % batching.size
        ]
        joint, cursor = joint.with_programs(rows=rows), (cursor + len(rows)) % batching.size
    if batched := batching and has_units:
        tuning = jax.tree.map(lambda x: x[rows], batch.tuning)
        batch = _Batch(batch.position[:, rows], tuning, batch.optim_state)
    old = batch.tuning
    if settings.optim is None:
        shift = _follow(joint, old, batch.optim_state.displacement) - old.anchor
        moved = old._replace(centre=old.centre + shift) if structure.pattern is not None else old
        batch = _Batch(batch.position + shift, moved, batch.optim_state)

    due = state.step >= state.next_refresh
    if batched:  # every step, since each meets other units
        if kernel.prior_proposals and joint.can_jump:
            batch = batch._replace(position=chains.catch_up(joint, theta, batch.position, key))
        batch = _refresh(joint, settings, state, batch)
    elif settings.optim is None or has_units:
        before = batch
        batch = backend.cond(due, lambda: _refresh(joint, settings, state, before), lambda: before)
    current = batch.tuning
    if structure.pattern is None:
        # Moving by curvature measured at this very position would bias a small unit's chain.
        current = current._replace(factor=select(old.visits > 0, old.factor, current.factor))
    step_size = kernel.default_step_size(state.step)
    if kernel.step_size is not None:
        step_size = schedules.at(kernel.step_size, state.step)
    step_size = xp.exp(old.log_step) if step_size is None else step_size
    length = _chain_length(joint, settings, state.step)
    observe, sums = _observer(joint, theta, batch.position)
    if has_units:
        z, acceptance, sums = chains.sweep(
            joint, kernel, theta, batch.position, key, current, step_size, length, observe, sums
        )
        batch = _Batch(z, chains.adapt(structure, batch.tuning, acceptance.mean(0)), batch[2])
    else:
        z, acceptance, sums = batch.position, xp.ones(()), observe(sums, batch.position)

    loss, tuning = -sums.objective / sums.draws, batch.tuning
    if settings.optim is None:
        tried, gradient, optim_state, cut = _newton_step(joint, state, old, batch, sums)
        tuning = tuning._replace(anchor=_follow(joint, tuning, batch.optim_state.displacement))
        ok = _all_finite(loss, gradient, tried)
    else:
        gradient, cut = xp.where(state.free, -sums.score / sums.draws, 0.0), xp.asarray(False)
        optim_state = settings.optim.update(state.space.unravel(gradient), batch[2], value=loss)
        tried = state.space.ravel(settings.optim.get_params(optim_state))
        tried = xp.where(state.free, tried, theta).astype(theta.dtype)
        ok = _all_finite(loss, gradient, tried) & xp.isfinite(joint.evaluate(tried, z).total).any()

    if batched:
        z = backend.put(state.position, (slice(None), rows), z)
        tuning = jax.tree.map(lambda x, y: backend.put(x, rows, y), state.tuning, tuning)
    theta, loss, size = (
        xp.where(ok, tried, theta),
        xp.where(ok, loss, np.nan),
        state.space.newton.size,
    )
    average = state.average + ok * schedules.averaging_weight(state.step) * (theta - state.average)
    mean_step = xp.mean(step_size) if has_units else xp.asarray(np.nan)
    record = (loss, acceptance.mean(), mean_step, length, theta[:size], average[:size])
    columns = structure.packing.dim * has_matrix(structure)
    if structure.pattern is not None:
        columns = len(structure.pattern.directions)
    wait = schedules.refresh_period(state.step, tuning.cross.shape[-1] + columns)
    state = replace(
        state,
        step=state.step + ok,
        key=next_key,
        theta=theta,
        average=average.astype(theta.dtype),
        optim_state=backend.cond(ok, lambda: optim_state, lambda: batch.optim_state),
        position=z,
        tuning=tuning,
        cursor=cursor,
        history=state.history.with_row(History(state.step + 1, *record), ok),
    )
    stale = cut | (_is_far(state, settings) & (joint.subsampling == 1))
    next_refresh = xp.where(stale, 0, xp.where(due, state.step - ok + wait, state.next_refresh))
    return replace(state, next_refresh=next_refresh), loss, tried


class Advanced(NamedTuple):
    state: ALMONDState
    attempts: Array
    losses: Array  # padded to MAX_STEPS_AT_ONCE
    tried: Array  # the params of the last attempt


def advance(
    joint: Joint, state: ALMONDState, count: Count, skip_failures: Flag, *, settings: Settings
) -> Advanced:
    """Take up to ``count`` steps, stopping after one that fails unless told to skip those."""
    xp = namespace(state.theta)

    def unfinished(carry: Advanced) -> Array:
        failed = xp.isnan(carry.losses[carry.attempts - 1]) & (carry.attempts > 0)
        return (carry.attempts < count) & (skip_failures | ~failed)

    def take(carry: Advanced) -> Advanced:
        state, loss, tried = step(joint, carry.state, settings)
        if xp is jnp:  # a loop's state keeps its types
            state = jax.tree.map(lambda new, old: new.astype(old.dtype), state, carry.state)
        losses = backend.put(carry.losses, carry.attempts, loss)
        return Advanced(state, carry.attempts + 1, losses, tried)

    start = Advanced(state, xp.int32(0), xp.zeros(MAX_STEPS_AT_ONCE), state.theta)
    return backend.loop(unfinished, take, start)
