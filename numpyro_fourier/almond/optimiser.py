"""The default optimiser: damped Newton steps with momentum, and Adam for networks.

Newton's matrix is the complete-data information with the latents carried along by the params. It
has the units of the data, so no step size needs tuning, and carrying the latents removes most of
the missing information that makes EM and plain gradients crawl.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from numpyro_fourier.almond import schedules
from numpyro_fourier.almond.curvature import Hessian, absolute, shift_terms
from numpyro_fourier.almond.sites import Outline, Params, constrain

MAX_NEWTON_PARAMS = 256
_MAX_NEWTON_WEIGHTS = 32
_ADAM = optax.adam(schedules.learning_rate, b2=0.99)


class NewtonState(NamedTuple):
    information: jax.Array  # positive definite, averaged over refreshes
    inverse: jax.Array  # a square root of its inverse
    trust: jax.Array  # for each param, how much of the latents' predicted response is real
    velocity: jax.Array
    travelled: jax.Array  # the sum of the steps that the latents have been asked to follow
    adam: optax.OptState


def small_params(outline: Outline) -> tuple[str, ...]:
    """The params that take Newton steps and are recorded in the trace: the smallest first."""
    chosen, room = [], MAX_NEWTON_PARAMS
    for site in sorted(outline.params, key=lambda site: (site.nuisance, site.size)):
        if site.size <= min(room, _MAX_NEWTON_WEIGHTS if site.module else room):
            chosen.append(site.name)
            room -= site.size
    return tuple(sorted(chosen))


def flatten(theta: Params, names: tuple[str, ...]) -> tuple[jax.Array, Callable[..., Params]]:
    """The named params as a vector, and the function that puts one back among the others."""
    x, unravel = ravel_pytree({name: theta[name] for name in names})
    return x.astype(float), lambda x, others=theta: {**others, **unravel(x)}


def bounded(constraints: Params, theta: Params, names: tuple[str, ...]) -> jax.Array:
    """Which coordinates act here as logarithms or logits, and so are free of the data's units."""
    x, params_at = flatten(theta, names)

    def value(x: jax.Array) -> jax.Array:
        return flatten(constrain(constraints, params_at(x)), names)[0]

    def bends(direction: jax.Array) -> jax.Array:
        below, here, above = (
            jax.jvp(value, (x + t * direction,), (direction,))[1] for t in (-1, 0, 1)
        )
        change = jnp.maximum(jnp.abs(below - here), jnp.abs(above - here)).max(initial=0.0)
        return change >= 0.1 * jnp.abs(here).max(initial=0.0)

    return jax.vmap(bends)(jnp.eye(len(x)))


def _others(theta: Params, names: tuple[str, ...]) -> Params:
    return {name: value for name, value in theta.items() if name not in names}


def init(theta: Params, names: tuple[str, ...]) -> NewtonState:
    size = len(flatten(theta, names)[0])
    matrix, vector = jnp.zeros((size, size)), jnp.zeros(size)
    return NewtonState(matrix, matrix, vector, vector, vector, _ADAM.init(_others(theta, names)))


def learn(
    state: NewtonState, hessian: Hessian, shift: jax.Array, is_bounded: jax.Array, weight: jax.Array
) -> NewtonState:
    """Blend in new curvature. ``shift`` predates it, so noise in the shift earns it no trust."""
    if not state.trust.size:
        return state
    gained, paid = shift_terms(hessian, shift)
    best = jnp.where(jnp.diag(paid) > 0, jnp.diag(gained) / jnp.diag(paid), 0.0)
    trust = state.trust + weight * (jnp.clip(best, -1.0, 2.0) - state.trust)
    share = jnp.clip(trust, 0.0, 1.0)
    gained, paid = share[:, None] * gained, share[:, None] * paid * share
    plain = jnp.abs(jnp.diag(hessian.information))
    # A kink has no curvature to show. A log-scale that claims none would run off to the boundary.
    extra = jnp.where(plain == 0, hessian.fisher, 0.0) + is_bounded
    sample = hessian.information - gained - gained.T + paid
    # Rounding swamps what is left after cancelling to less than this.
    scale = _scale(jnp.abs(jnp.diag(sample)) + extra + 1e-4 * plain)
    # Taking absolute values before averaging keeps each eigenvalue above its own noise.
    root = absolute(sample, scale, 1)
    information = (1 - weight) * state.information + weight * (root @ root.T + jnp.diag(extra))
    inverse = absolute(information, _scale(jnp.diag(information)), -1)
    usable = jnp.isfinite(inverse).all() & jnp.isfinite(trust).all()
    new = state._replace(information=information, inverse=inverse, trust=trust)
    return jax.tree.map(lambda a, b: jnp.where(usable, a, b), new, state)


def _scale(diagonal: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1.0))


def propose(
    state: NewtonState,
    gradient: Params,
    names: tuple[str, ...],
    is_bounded: jax.Array,
    step: jax.Array,
    subsampled: bool,
) -> tuple[Params, NewtonState]:
    """The change in the params that this gradient of the log-likelihood calls for."""
    score, params_at = flatten(gradient, names)
    gain, momentum = schedules.gain(step, subsampled)

    def limited(change: jax.Array) -> jax.Array:
        return jnp.where(is_bounded, jnp.clip(change, -1.0, 1.0), change)

    newton = gain * state.inverse @ (state.inverse.T @ score)
    velocity = limited(momentum * state.velocity + newton)
    change, adam = _ADAM.update(jax.tree.map(jnp.negative, _others(gradient, names)), state.adam)
    change = params_at(limited(momentum * velocity + newton), change)
    return change, state._replace(velocity=velocity, adam=adam)


def backtrack(objective: Callable[[jax.Array], jax.Array], least: jax.Array) -> jax.Array:
    """The first of 1, 1/2, 1/4, ... at which the objective is at least ``least``, or else 0."""

    def halve(carry: tuple) -> tuple:
        fraction = carry[0] / 2
        return fraction, objective(fraction) >= least

    def unfinished(carry: tuple) -> jax.Array:
        return ~carry[1] & (carry[0] > 2.0**-60)

    fraction, found = jax.lax.while_loop(unfinished, halve, (jnp.asarray(2.0), False))
    return jnp.where(found, fraction, 0.0)
