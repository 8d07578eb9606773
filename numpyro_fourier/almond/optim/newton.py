"""The default optimiser: damped Newton steps with momentum, and Adam for networks.

Newton's matrix is the complete-data information with the latents carried along by the params. It
has the units of the data, so no step size needs tuning, and carrying the latents removes most of
the missing information that makes EM and plain gradients crawl.
"""

from collections.abc import Callable

import numpy as np

from numpyro_fourier.almond import backend
from numpyro_fourier.almond.backend import Array, namespace
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc import schedules
from numpyro_fourier.almond.mcmc.curvature import (
    Hessian,
    diagonal_scale,
    natural_scale,
    shift_terms,
)
from numpyro_fourier.almond.mcmc.preconditioners import absolute
from numpyro_fourier.almond.state.newton import ADAM, NewtonState

# Squared scores this far below the curvature mean rows that are fitted perfectly. A param that only
# they inform would march on until something overflowed.
_SATURATED = 1e-9
_SHORTEST, _LONGEST = 2.0**-60, 64.0  # multiples of a step that the search may take


def learn(
    state: NewtonState,
    joint: Joint,
    theta: Array,
    free: Array,
    hessian: Hessian,
    shift: Array,
    weights: Array,
    weight: Array,
) -> NewtonState:
    """Blend in new curvature. ``shift`` predates it, so noise in the shift earns it no trust."""
    xp, size = namespace(theta), len(state.trust)
    if not size:
        return state
    bounded = joint.programs.space.newton.bounded(theta[:size], xp.eye(size))
    gained, paid = shift_terms(joint, hessian, shift, weights)
    weight = xp.where(state.information.any(), weight, 1.0)  # as after a fit that computed
    best = xp.where(paid.diagonal() > 0, gained.diagonal() / paid.diagonal(), 0.0)
    trust = state.trust + weight * (xp.clip(best, -1.0, 2.0) - state.trust)
    share = xp.clip(trust, 0.0, 1.0)
    gained, paid = share[:, None] * gained, share[:, None] * paid * share
    plain = abs(hessian.information.diagonal())
    moves = free[:size] & (bounded | ~(hessian.squares < _SATURATED * plain))
    sample = xp.where(moves[:, None] & moves, hessian.information - gained - gained.T + paid, 0.0)
    extra, scale = natural_scale(sample, hessian, plain, bounded)
    # Taking absolute values before averaging keeps each eigenvalue above its own noise.
    root = absolute(sample, scale, 1)
    sample = root @ root.T + xp.diag(xp.where(moves, extra, scale**2))
    information = (1 - weight) * state.information + weight * sample
    inverse = moves[:, None] * absolute(information, diagonal_scale(information.diagonal()), -1)
    new = state._replace(information=information, inverse=inverse, trust=trust, bounded=bounded)
    usable = xp.isfinite(inverse + hessian.information).all() & xp.isfinite(trust).all()
    return backend.select(usable, new, state)


def propose(
    state: NewtonState, gradient: Array, step: Array, subsampled: bool
) -> tuple[Array, NewtonState]:
    """The change in the params that this gradient of the log-likelihood calls for."""
    xp, size = namespace(gradient), len(state.trust)
    gain, momentum = schedules.gain(step, subsampled)

    def limited(change: Array) -> Array:
        return xp.where(state.bounded, xp.clip(change, -1.0, 1.0), change)

    white = state.inverse.T @ gradient[:size]
    newton = gain * state.inverse @ white
    velocity = limited(momentum * state.velocity + newton)
    change, adam = limited(momentum * velocity + newton), state.adam
    if len(gradient) > size:
        rest, adam = ADAM.update(-gradient[size:], adam)
        change = xp.concatenate([change, rest])
    return change, state._replace(velocity=velocity, remaining=white @ white / 2, adam=adam)


def search(gain: Callable[[Array], Array], slack: Array, longest: Array | float) -> Array:
    """The multiple of a step to take: 1, unless its ``gain`` is beyond ``slack`` either way.

    A step that loses is halved, and one that gains much is doubled, for as long as that helps.
    Stopping at the first that is no worse would land far beyond the maximum of an exponential,
    from where Newton's steps only crawl back.
    """
    xp = namespace(slack)

    def attempt(carry: tuple) -> tuple:
        trial, factor, best, most, _ = carry
        found = gain(trial)
        found = xp.where(found < np.inf, found, -np.inf)
        factor = xp.where(trial == 1, xp.where(found > 0, 2.0, 0.5), factor)
        better = (found >= -slack) & ((best == 0) | (found > most + slack))
        best, most = xp.where(better, trial, best), xp.where(better, found, most)
        far = xp.where(trial == 1, found > 4 * slack, True)
        going = (better & far) | (best == 0)
        trial = trial * factor
        going &= (trial > _SHORTEST) & (trial <= xp.minimum(longest, _LONGEST))
        return trial, factor, best, most, going

    one, zero = xp.ones_like(slack), xp.zeros_like(slack)
    return backend.loop(lambda carry: carry[4], attempt, (one, one, zero, zero, one > 0))[2]
