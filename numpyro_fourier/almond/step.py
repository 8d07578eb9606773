"""One step of ALMOND, and the compiled loop of many."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from numpyro_fourier.almond import chains, curvature, optimiser, schedules
from numpyro_fourier.almond.arguments import compiled
from numpyro_fourier.almond.chains import Tuning
from numpyro_fourier.almond.kernels import Kernel, Particles, colour
from numpyro_fourier.almond.sites import Params
from numpyro_fourier.almond.state import ALMONDState, History, history_row
from numpyro_fourier.almond.target import Target

MAX_STEPS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Settings:
    kernel: Kernel
    chain_length: schedules.Schedule | None
    optim: Any  # a NumPyro optimiser, or None for the default

    def newton_params(self, small: tuple[str, ...]) -> tuple[str, ...]:
        return small if self.optim is None else ()


class _Sums(NamedTuple):
    """Sums over moves and over the chains that are finite."""

    draws: jax.Array
    objective: jax.Array
    score: Params
    slope: jax.Array
    latest: jax.Array  # each chain's objective after its last move
    weight: jax.Array  # the factor by which subsampling or frequency weights inflate the noise


class _Local(NamedTuple):
    """What a step works on: the units of one batch, and the optimiser."""

    position: jax.Array
    tuning: Tuning
    optim_state: Any


def _all_finite(tree: Any) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool))


def _select(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def _follow(tuning: Tuning, change: jax.Array) -> jax.Array:
    """How far each unit's posterior mean moves when the params change by this much."""
    pull = jnp.sum(tuning.cross * change, axis=-1)
    return colour(tuning.factor, colour(tuning.factor, pull, transpose=True))


def _observer(target: Target, theta: Params, like: jax.Array) -> tuple[Any, _Sums]:
    def observe(sums: _Sums, particles: Particles) -> _Sums:
        score, parts = jax.vmap(target.score, (None, 0))(theta, particles.position)
        healthy = jax.vmap(_all_finite)((score, parts.total))
        slope = particles.slope * parts.weights[..., None]
        new = (jnp.ones(len(like)), parts.total, score, jnp.where(jnp.isfinite(slope), slope, 0.0))
        added: tuple[Any, Any, Any, Any] = jax.tree.map(
            lambda s, x: s + chains.by_row(healthy, x, 0.0).sum(0), sums[:4], new
        )
        weight = jnp.maximum(target.scale, parts.weights[0].max(initial=1.0) / len(like))
        return _Sums(*added, jnp.where(healthy, parts.total, jnp.nan), weight)

    zero, zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, theta)
    return observe, _Sums(zero, zero, zeros, jnp.zeros_like(like[0]), jnp.zeros(len(like)), zero)


def _refresh(target: Target, settings: Settings, state: ALMONDState, local: _Local) -> _Local:
    """Measure curvature at the chains as they stand, for the kernel and the optimiser."""
    structure, z = target.layout.structure, local.position
    names = settings.newton_params(state.small)
    x, params_at = optimiser.flatten(state.theta, names)
    dense = curvature.is_dense(structure)
    hessian = curvature.measure(target, params_at, x, z[: curvature.chains_needed(target, len(z))])
    if not (dense and structure.smooth):
        hessian = hessian._replace(cross=jnp.zeros_like(hessian.cross))
    weight = schedules.forgetting(state.step)
    # A unit seen once an epoch must not hold on to what it learned many steps ago.
    unit_weight = schedules.forgetting(8 * local.tuning.visits) if target.scale > 1 else weight
    tuning = chains.learn(local.tuning, hessian, z, dense, unit_weight)
    optim_state = local.optim_state
    if settings.optim is None:
        shift = curvature.response(local.tuning.factor, local.tuning.cross)
        is_bounded = optimiser.bounded(state.constraints, state.theta, names)
        optim_state = optimiser.learn(optim_state, hessian, shift, is_bounded, weight)
    return _Local(z, tuning, optim_state)


def _step_sizes(kernel: Kernel, tuning: Tuning, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The preconditioner's factor and the step size. A user's step size is taken as it is."""
    if kernel.step_size is not None:
        return jnp.ones(tuning.spread.shape[1:])[None], schedules.at(kernel.step_size, step)
    default = kernel.default_step_size(step)
    return tuning.factor, jnp.exp(tuning.log_step) if default is None else default


def _newton_step(
    target: Target, state: ALMONDState, old: Tuning, local: _Local, sums: _Sums, slope: jax.Array
) -> tuple[Params, Params, Any, jax.Array]:
    """The default optimiser's step: new params, the gradient, its state, and whether it was cut."""
    names, theta, newton = state.small, state.theta, local.optim_state
    fresh = newton
    if target.scale > 1:
        # Curvature from this batch is correlated with its gradient, which would bias the fit.
        earlier = _select(state.step > 20, state.optim_state, fresh)
        newton = newton._replace(inverse=earlier.inverse, trust=earlier.trust)
    share = jnp.clip(newton.trust, 0.0, 1.0)
    score, score_at = optimiser.flatten(sums.score, names)
    # The latents' gradient has mean zero, and cancels the part of the score that is linear in it.
    pull = colour(old.factor, slope)
    score += share * jnp.sum(old.cross * pull[..., None], axis=(0, 1))
    gradient = jax.tree.map(lambda x: x / sums.draws, score_at(score))
    is_bounded = optimiser.bounded(state.constraints, theta, names)
    change, newton = optimiser.propose(
        newton, gradient, names, is_bounded, state.step, target.scale > 1
    )
    carried = share * optimiser.flatten(change, names)[0]
    shift = _follow(local.tuning, carried)
    healthy = jnp.isfinite(sums.latest)

    def moved(fraction: jax.Array) -> Params:
        return jax.tree.map(lambda x, dx: x + fraction * dx, theta, change)

    def improvement(fraction: jax.Array) -> jax.Array:
        z = local.position + fraction * shift
        total = jax.vmap(target.parts, (None, 0))(moved(fraction), z).total
        gain = jnp.sum(jnp.where(healthy, total - sums.latest, 0.0)) / healthy.sum()
        return jnp.where(gain < jnp.inf, gain, -jnp.inf)

    # The slack is far above the noise at convergence: a search that bit there would bias the fit.
    size = sum(x.size for x in jax.tree.leaves(theta))
    rounding = 8 * jnp.finfo(shift.dtype).eps * jnp.abs(sums.objective / sums.draws)
    fraction = optimiser.backtrack(improvement, -(2 + size / 2) * sums.weight - rounding)
    newton = newton._replace(
        inverse=fresh.inverse,
        trust=fresh.trust,
        velocity=jnp.where(fraction < 1, 0.0, newton.velocity),
        travelled=newton.travelled + fraction * carried,
    )
    return moved(fraction), gradient, newton, fraction < 1


def step(
    target: Target, state: ALMONDState, settings: Settings
) -> tuple[ALMONDState, jax.Array, Params]:
    """Returns the next state, the loss, and the params tried. A failed step has a NaN loss."""
    kernel, structure, theta = settings.kernel, target.layout.structure, state.theta
    next_key, key = jax.random.split(state.key)
    local, cursor = _Local(state.position, state.tuning, state.optim_state), state.cursor
    if batching := target.outline.batching:
        places = (cursor + jnp.arange(batching.batch_size, dtype=jnp.int32)) % batching.size
        target = replace(target, rows=state.order[places])
        cursor = (cursor + batching.batch_size) % batching.size
    batched = batching and structure.num_units
    if batched:
        tuning = jax.tree.map(lambda x: x[target.rows], local.tuning)
        local = _Local(local.position[:, target.rows], tuning, local.optim_state)
    old = local.tuning
    if settings.optim is None:
        shift = _follow(old, local.optim_state.travelled) - old.anchor
        local = local._replace(position=local.position + jnp.where(jnp.isfinite(shift), shift, 0.0))

    due = state.step >= state.next_refresh
    if batched:  # every step, since each meets other units
        z = chains.catch_up(target, kernel, theta, local.position, key)
        local = _refresh(target, settings, state, local._replace(position=z))
    elif settings.optim is None or (structure.num_units and kernel.step_size is None):
        local = jax.lax.cond(
            due, lambda x: _refresh(target, settings, state, x), lambda x: x, local
        )
    # Moving by curvature measured at this very position would bias the chain, so it waits a step.
    current = old._replace(factor=chains.by_row(old.visits > 0, old.factor, local.tuning.factor))
    factor, step_size = _step_sizes(kernel, current, state.step)
    length = chains.chain_length(kernel, settings.chain_length, state.step, structure.dim)
    observe, sums = _observer(target, theta, local.position)
    if structure.num_units:
        z, acceptance, sums = chains.sweep(
            target, kernel, theta, local.position, key, factor, step_size, length, observe, sums
        )
        local = local._replace(position=z, tuning=chains.adapt(local.tuning, acceptance.mean(0)))
    else:
        z, acceptance = local.position, jnp.ones(())
        sums = observe(sums, Particles(z, z[..., 0], z))

    loss = -sums.objective / sums.draws
    if settings.optim is None:
        slope = sums.slope if kernel.step_size is None else colour(old.factor, sums.slope, True)
        tried, gradient, optim_state, cut = _newton_step(target, state, old, local, sums, slope)
        anchor = _follow(local.tuning, local.optim_state.travelled)
        local = local._replace(tuning=local.tuning._replace(anchor=anchor))
        ok = _all_finite((loss, gradient, tried))
    else:
        gradient = jax.tree.map(lambda x: -x / sums.draws, sums.score)
        optim_state = settings.optim.update(gradient, local.optim_state, value=loss)
        tried, cut = settings.optim.get_params(optim_state), jnp.asarray(False)
        after = jax.vmap(target.parts, (None, 0))(tried, z).total
        ok = _all_finite((loss, gradient, tried)) & jnp.isfinite(after).any()

    if batched:
        z = state.position.at[:, target.rows].set(z, unique_indices=True)
        tuning = jax.tree.map(
            lambda x, y: x.at[target.rows].set(y, unique_indices=True), state.tuning, local.tuning
        )
    else:
        tuning = local.tuning
    theta = _select(ok, tried, theta)
    weight = ok * schedules.averaging_weight(state.step)
    average = jax.tree.map(
        lambda a, x: a + (weight * (x - a)).astype(a.dtype), state.average, theta
    )
    loss = jnp.where(ok, loss, jnp.nan)
    vectors = (optimiser.flatten(x, state.small)[0] for x in (theta, average))
    mean_step = jnp.mean(step_size) if structure.num_units else jnp.asarray(jnp.nan)
    record = History(state.step + 1, loss, acceptance.mean(), mean_step, length, *vectors)
    row = history_row(state.step)
    history = jax.tree.map(
        lambda x, y: x.at[row].set(jnp.where(ok, y, x[row]).astype(x.dtype)), state.history, record
    )
    directions = tuning.cross.shape[-1] + structure.dim * curvature.is_dense(structure)
    wait = schedules.refresh_period(state.step, directions)
    state = replace(
        state,
        step=state.step + ok,
        key=next_key,
        theta=theta,
        average=average,
        optim_state=_select(ok, optim_state, local.optim_state),
        position=z,
        tuning=tuning,
        next_refresh=jnp.where(cut, 0, jnp.where(due, state.step + wait, state.next_refresh)),
        cursor=cursor,
        history=history,
    )
    return state, loss, tried


class Advanced(NamedTuple):
    state: ALMONDState
    attempts: jax.Array
    losses: jax.Array  # padded to MAX_STEPS_AT_ONCE
    tried: Params  # the params of the last attempt


@compiled
def advance(
    target: Target, state: ALMONDState, count: Any, skip_failures: Any, *, settings: Settings
) -> Advanced:
    """Take up to ``count`` steps, stopping after one that fails unless told to skip those."""

    def unfinished(carry: Advanced) -> jax.Array:
        failed = jnp.isnan(carry.losses[carry.attempts - 1]) & (carry.attempts > 0)
        return (carry.attempts < count) & (skip_failures | ~failed)

    def take(carry: Advanced) -> Advanced:
        state, loss, tried = step(target, carry.state, settings)
        return Advanced(state, carry.attempts + 1, carry.losses.at[carry.attempts].set(loss), tried)

    start = Advanced(state, jnp.int32(0), jnp.zeros(MAX_STEPS_AT_ONCE), state.theta)
    return jax.lax.while_loop(unfinished, take, start)
