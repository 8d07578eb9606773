"""A prior that all units share, apart from the rest of the model, and which params act by it."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to

from numpyro_fourier.almond.backend import Array, epsilon
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.placement import NO_WEIGHT
from numpyro_fourier.almond.model.compilation import to_model
from numpyro_fourier.almond.model.distributions import distribution
from numpyro_fourier.almond.model.programs import Programs

# Of every free param at once, to see what it changes. In small units, the first are too far.
_NUDGES = 0.01 ** np.arange(1, 7)
_NEARBY = 1.0  # nats of change in a unit's prior, within which the nodes still cover it
_ROUNDING = 100  # times epsilon
# A unit's nodes in a row, the rows that stay in cache together, and the rows in a call.
_ROW, _CACHED, _AT_ONCE = 128, 8, 256


class Places(NamedTuple):
    """Points dealt out to the units, so that the model's own programs give the prior there."""

    rows: np.ndarray  # (rows, units, dim): the points when flattened, and then copies of the last
    others: np.ndarray  # the log density there, less the prior
    size: int

    @staticmethod
    def rows_of(points: np.ndarray, units: int) -> np.ndarray:
        padded = np.pad(points, ((0, -len(points) % units), (0, 0)), "edge")
        return padded.reshape(-1, units, points.shape[1])

    def spread(self, values: np.ndarray) -> np.ndarray:
        return np.pad(values, (0, self.others.size - self.size)).reshape(self.others.shape)

    def logs(
        self, joint: Joint, theta: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The prior's log density, and the terms in no unit."""
        units, rest = joint.programs.at_nodes(joint.packing, theta, self.rows)
        return (units / weights - self.others).ravel()[: self.size], float(rest[0])

    def score(
        self, joint: Joint, theta: np.ndarray, masses: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Of both, with a mass on each point. It holds for the params that leave the others."""
        masses = self.spread(masses)
        heaviest = self.rows[np.unravel_index(masses.argmax(), masses.shape)]
        z = np.where(abs(masses[..., None]) > NO_WEIGHT, self.rows, heaviest)
        return joint.programs.weighted_score(joint.packing, theta, z, masses / weights)


def prior_at(programs: Programs, theta: Any) -> Any:
    params = programs.space.constrain(programs.space.unravel(theta))
    return distribution(programs, params, programs.sites.latents[0].name)


def log_density(prior: Any, z: Any) -> jax.Array:
    """At rows of unconstrained values."""
    transform, z = biject_to(prior.support), z.reshape(-1, *prior.event_shape)
    return prior.log_prob(transform(z)) + transform.log_abs_det_jacobian(z, transform(z))


def is_shared(joint: Joint, theta: np.ndarray) -> bool:
    """Whether each unit is one draw from the same distribution."""
    (site, *others), cache = joint.sites.latents, joint.programs.call.model.cache
    if others or joint.sites.discrete or site.scanned or not site.drawable:
        return False
    if (key := ("shared prior", joint.programs.call.signature, joint.packing.dim)) not in cache:
        try:
            prior = jax.eval_shape(prior_at, joint.programs, to_model(theta))
        except ValueError:  # it reads a latent
            return False
        cache[key] = not prior.batch_shape and math.prod(prior.event_shape) == joint.packing.dim
    return cache[key]


def nudged(
    joint: Joint, theta: np.ndarray, z: np.ndarray, free: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Other params, how they change the log prior at one chain, and whether anything else."""
    direction = free * np.random.default_rng(0).standard_normal(len(theta))
    for nudge in _NUDGES:
        other = theta + nudge * direction
        pair = joint.evaluate(np.array([theta, other]), z[:1].repeat(2, 0), prior=True)
        if abs(np.diff(pair.prior, axis=0)).mean() < _NEARBY:
            break
    rest, size = pair.units - pair.prior, 1 + abs(pair.units[0]) + abs(pair.prior[0])
    same = (abs(rest[1] - rest[0]) <= _ROUNDING * epsilon() * size).all()
    return other, np.diff(pair.prior, axis=0), not same


def direct(joint: Joint, theta: np.ndarray, z: np.ndarray, free: np.ndarray) -> np.ndarray:
    """The free params of each site that changes more than the prior."""
    space = joint.programs.space
    owns = (free & space.marks(lambda x, name=site.name: x.name == name) for site in space.sites)
    return sum((x for x in owns if x.any() and nudged(joint, theta, z, x)[2]), 0 * free) > 0


def _row_scores(programs: Programs, theta: Array, z: Array, shares: Array) -> jax.Array:
    def flat(theta: Array) -> tuple[jax.Array, jax.Array]:
        return (ravel_pytree(prior_at(programs, theta))[0],) * 2

    slopes, here = jax.jacfwd(flat, has_aux=True)(theta)
    unravel = ravel_pytree(prior_at(programs, theta))[1]

    def score(row: tuple) -> jax.Array:
        return jax.grad(lambda x: row[1] @ log_density(unravel(x), row[0]))(here)

    return jax.lax.map(score, (z, shares), batch_size=_CACHED) @ slopes


def unit_scores(joint: Joint, theta: np.ndarray, z: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each unit's score by way of the prior, for about the cost of one gradient."""
    spare = -len(z) % _ROW
    z, shares = np.concatenate([z, z[[-1] * spare]]), np.pad(shares, ((0, spare), (0, 0)))
    rows = z.swapaxes(0, 1).reshape(-1, _ROW, z.shape[2]), shares.T.reshape(-1, _ROW)
    found = joint.programs.run(_row_scores, *rows, shared=(theta,), width=_AT_ONCE, hot=True)
    return found.reshape(z.shape[1], -1, len(theta)).sum(1).T
