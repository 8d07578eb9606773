"""The observed information and the remaining gradient, by Louis's identity.

The identity, E[-Hessian] - Var[score] over the posterior, is a difference of two near-equal terms
where the latents hold most of the information. It holds in any parametrisation of the latents,
so they are made to shift and stretch with the params, which leaves little to cancel.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from numpyro_fourier.almond import curvature
from numpyro_fourier.almond.arguments import compiled
from numpyro_fourier.almond.curvature import Hessian
from numpyro_fourier.almond.kernels import colour
from numpyro_fourier.almond.posterior import Posterior
from numpyro_fourier.almond.sites import Params
from numpyro_fourier.almond.target import Target

_WORK = 3e8  # numbers to differentiate before settling for the error reached


class Information(NamedTuple):
    """Estimates along some directions in the params: one from each chain, on the first axis."""

    matrix: np.ndarray
    gradient: np.ndarray
    scale: (
        np.ndarray
    )  # the root of the complete-data information, a natural unit for each direction


class Transport(NamedTuple):
    """A step x in the params takes z to ``z + x @ (shift + stretch @ (z - centre))``."""

    centre: Any
    shift: Any  # (directions, units, dim)
    stretch: Any  # (directions, units, dim, dim), or without the last axis if diagonal

    def velocity(self, z: jax.Array) -> jax.Array:
        return self.shift + jax.vmap(colour, (0, None))(self.stretch, z - self.centre)

    def traces(self) -> np.ndarray:
        stretch = np.asarray(self.stretch, float)
        return stretch.sum(-1) if stretch.ndim == 3 else np.trace(stretch, axis1=2, axis2=3)


def along(theta: Params, basis: jax.Array) -> Callable[[jax.Array], Params]:
    flat, unravel = ravel_pytree(theta)
    return lambda x: unravel(flat + basis @ x)


@compiled
def _hessian(
    target: Target, theta: Params, basis: jax.Array, x: jax.Array, z: jax.Array
) -> Hessian:
    return curvature.measure(target, along(theta, basis), x, z)


@compiled
def _differences(
    target: Target,
    theta: Params,
    basis: jax.Array,
    steps: jax.Array,
    moving: Transport,
    z: jax.Array,
) -> tuple[jax.Array, ...]:
    """For each draw: per-unit scores, the Hessian and the gradient.

    Central differences, because automatic second derivatives are blind to kinks such as Laplace's.
    """
    params_at = along(theta, basis)
    points = jnp.concatenate([jnp.diag(steps), -jnp.diag(steps), jnp.zeros((1, len(steps)))])

    def one_draw(z: jax.Array) -> tuple[jax.Array, ...]:
        velocity = moving.velocity(z)

        def total(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            parts = target.parts(params_at(x), z + jnp.tensordot(x, velocity, 1))
            return parts.total, parts.units

        gradients, units = curvature.mapped(target.gradient(total), points, target.size)

        def slope(values: jax.Array) -> jax.Array:
            return (values[: len(steps)] - values[len(steps) : -1]) / (2 * steps[:, None])

        return slope(units), slope(gradients), gradients[-1]

    return curvature.mapped(one_draw, z, target.size * len(points))


@compiled
def _controls(target: Target, theta: Params, moving: Transport, z: jax.Array) -> jax.Array:
    """What a transport's shift and stretch each add to the per-unit scores, less constants."""

    def one_draw(z: jax.Array) -> jax.Array:
        slope = target.value_and_slope(theta, z)[1]
        return jnp.sum(jnp.stack([moving.shift, moving.velocity(z) - moving.shift]) * slope, -1)

    return jax.vmap(one_draw)(z)


class Estimator:
    """Estimates the information along the columns of ``basis``, to be refined on demand."""

    def __init__(self, posterior: Posterior, basis: np.ndarray, is_bounded: np.ndarray) -> None:
        self.posterior, self.basis = posterior, jnp.asarray(basis, float)
        self.at = (posterior.target, posterior.theta, self.basis)
        self.size, self.is_bounded = basis.shape[1], is_bounded
        self.cost = posterior.target.size * (2 * self.size + 1) * posterior.num_chains
        work = _WORK * posterior.effort
        self.budget = int(np.clip(work / self.cost, 16, 4096))  # draws for each chain

    def _draws(self, count: int) -> Iterator[jax.Array]:
        """Draws in batches of one shape, in which the chain changes fastest."""
        length = self.posterior.block_length
        batch = max(1, min(length, 2**23 // self.cost))
        for block, _ in self.posterior.blocks(-(-count // length) * length):
            z = np.asarray(block.position)
            for first in range(0, min(length - batch + 1, count), batch):
                yield jnp.asarray(z[first : first + batch].reshape(-1, *z.shape[2:]))

    def _mean_hessian(self, draws: list[np.ndarray], x: np.ndarray, shift: Any = 0.0) -> Hessian:
        found = [_hessian(*self.at, jnp.asarray(x, float), jnp.asarray(z + shift)) for z in draws]
        return jax.tree.map(lambda *parts: np.mean(parts, 0), *jax.device_get(found))

    def _scale(self, hessian: Hessian, shifted: np.ndarray) -> np.ndarray:
        plain = np.abs(np.diag(hessian.information)).astype(float)
        size = np.abs(shifted) + 1e-4 * plain + np.where(plain == 0, hessian.fisher, 0.0)
        size += self.is_bounded
        return np.sqrt(np.where(size > 0, size, 1.0))

    def _exact(self) -> Information:
        target, theta, basis = self.at
        z, x = self.posterior.position[:1], np.zeros(self.size)
        hessian = self._mean_hessian([np.asarray(z)], x)
        matrix = np.asarray(hessian.information, float)
        gradient = np.asarray(_gradient(target, theta, basis, z[0]), float)
        scale = self._scale(hessian, np.diag(matrix))
        still = Transport(z[0], *jnp.zeros((2, self.size, *z.shape[1:])))

        def differences(steps: np.ndarray) -> np.ndarray:
            return -np.asarray(_differences(*self.at, jnp.asarray(steps / scale), still, z)[1][0])

        # A kink, as in median regression, has curvature only on average over a range.
        kinked = np.abs(np.diag(differences(np.full(self.size, 0.3)) - matrix)) > 0.1 * scale**2
        if kinked.any():
            matrix = differences(np.where(kinked, 1.5 * target.size ** (1 / 6), 0.1)).astype(float)
        return Information((matrix + matrix.T)[None] / 2, gradient[None], scale)

    def _transport(self) -> tuple[Transport, np.ndarray, np.ndarray]:
        """A transport fitted on pilot draws, the directions' scales, and the units' weights."""
        posterior, structure = self.posterior, self.posterior.structure
        count, dim = structure[:2]
        pilot = int(np.clip(self.budget // 4, 8, 64))
        blocks = [np.asarray(block.position)[:used] for block, used in posterior.blocks(pilot)]
        spread = np.concatenate(blocks)[:: max(1, pilot // 8)][: 1 if self.budget <= 16 else 8]
        centre = sum(z.sum((0, 1), dtype=float) for z in blocks) / (pilot * posterior.num_chains)
        draws = [z[: curvature.chains_needed(posterior.target, len(z))] for z in spread]
        hessian = self._mean_hessian(draws, np.zeros(self.size))
        shift, stretch = np.zeros((2, self.size, count, dim))
        shifted = np.diag(hessian.information)
        usable = structure.smooth and curvature.is_dense(structure)
        if usable:
            factor, shift, shifted = jax.device_get(_response(hessian, posterior.tuning.spread))
        scale = self._scale(hessian, shifted)
        self.steps = jnp.asarray(min(0.5, 0.1 * count**0.25) / scale)
        if usable and dim == 1:
            shift, stretch = np.ones((2, *shift.shape))  # the regression below finds their sizes
        elif usable and self.size * count * dim**2 <= 2**25:
            stretch = np.zeros((self.size, count, dim, dim))
            # The stretch that matches the change in each unit's posterior covariance.
            base = self._mean_hessian(draws[:2], np.zeros(self.size)).precision
            for j, x in enumerate(np.diag(0.03 / scale) if self.size <= 16 else ()):
                moved = self._mean_hessian(draws[:2], x, x[j] * shift[j]).precision
                stretch[j] = -0.5 * factor @ factor.mT @ (moved - base) / x[j]
        if posterior.target.layout.spare is not None:
            real = ~np.asarray(posterior.target.layout.spare)
            shift = shift * real
            stretch = stretch * (real if stretch.ndim == 3 else real[:, None] & real[..., None])
        moving = _on_device(Transport(centre, shift, stretch))
        if usable:
            moving = self._regress(moving, pilot)
        return moving, scale, np.asarray(hessian.weights, float)

    def _regress(self, moving: Transport, count: int) -> Transport:
        """Scale each unit's shift and stretch to leave the least variance in its score."""
        still = Transport(moving.centre, *map(jnp.zeros_like, moving[1:]))
        sums, products, total = np.zeros(()), np.zeros(()), 0
        for z in self._draws(count):
            score = np.asarray(_differences(*self.at, self.steps, still, z)[0], float)
            controls = np.asarray(_controls(*self.at[:2], moving, z), float)
            columns = np.nan_to_num(
                np.concatenate([controls, score[:, None]], 1), posinf=0, neginf=0
            )
            sums, total = sums + columns.sum(0), total + len(z)
            products = products + np.einsum("na...,nb...->ab...", columns[:, :2], columns)
        (aa, ab, a_score), (_, bb, b_score) = products - sums[:2, None] * sums / total
        ab = ab / 1.001  # a little ridge, for controls that are collinear
        determinant = np.where(aa > 0, aa, 1.0) * np.where(bb > 0, bb, 1.0) - ab**2
        first = (ab * b_score - np.where(bb > 0, bb, 1.0) * a_score) / determinant
        second = (ab * a_score - np.where(aa > 0, aa, 1.0) * b_score) / determinant
        second = second.reshape(second.shape + (1,) * (moving.stretch.ndim - 2))
        shift, stretch = np.asarray(moving.shift), np.asarray(moving.stretch)
        return _on_device(Transport(moving.centre, first[..., None] * shift, second * stretch))

    def estimates(self) -> Iterator[Information]:
        """Ever better estimates, each from twice the draws, until the budget is spent."""
        if not self.posterior.outline.latents:
            yield self._exact()
            return
        moving, scale, weights = self._transport()
        chains, stretch = self.posterior.num_chains, np.asarray(moving.stretch, float)
        # The derivatives of the transport's log determinant.
        pattern = "puij,quji,u->pq" if stretch.ndim == 4 else "pui,qui,u->pq"
        volume = np.einsum(pattern, stretch, stretch, weights, optimize=True)
        matrix, gradient = np.zeros((chains, self.size, self.size)), np.zeros((chains, self.size))
        halves, done = np.zeros((2, self.size, len(weights))), 0
        while done < self.budget:
            for z in self._draws(max(done, min(64, self.budget))):
                found = _differences(*self.at, self.steps, moving, z)
                score, hessian, slope = (
                    np.asarray(x, float).reshape(-1, chains, *x.shape[1:]) for x in found
                )
                matrix -= hessian.sum(0) + ((score * weights) @ score.mT).sum(0)
                gradient += slope.sum(0)
                halves += [score[:, k::2].sum(0).mean(0) for k in (0, 1)]
                done += len(score)
            # Independent chains give the square of each unit's mean score without bias.
            estimate = matrix / done + volume + (halves[0] * weights) @ halves[1].T / done**2
            yield Information(
                (estimate + estimate.mT) / 2, gradient / done + moving.traces() @ weights, scale
            )


def _on_device(moving: Transport) -> Transport:
    return Transport(*(jnp.asarray(np.nan_to_num(x, posinf=0, neginf=0), float) for x in moving))


@jax.jit
def _response(hessian: Hessian, spread: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    factor = curvature.preconditioner(hessian.precision, hessian.squares, spread, True)
    shift = curvature.response(factor, hessian.cross)
    gained, paid = curvature.shift_terms(hessian, shift)
    return factor, shift, jnp.diag(hessian.information - 2 * gained + paid)


@compiled
def _gradient(target: Target, theta: Params, basis: jax.Array, z: jax.Array) -> jax.Array:
    return ravel_pytree(target.score(theta, z)[0])[0] @ basis
