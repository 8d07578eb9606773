"""The observed information and the remaining gradient, by Louis's identity.

The identity, E[-Hessian] - Var[score] over the posterior, is a difference of two near-equal terms
where the latents hold most of the information. It holds in any parametrisation of the latents,
so they are made to shift and stretch with the params, which leaves little to cancel.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.marginal.langevin.transport import Transport, fit_transport
from numpyro_fourier.almond.marginal.protocol import Information, StoppingRule, check_finite
from numpyro_fourier.almond.mcmc.draws import Chains, Rng, draws, is_poorly_fitted
from numpyro_fourier.almond.mcmc.preconditioners import has_matrix

_AT_ONCE = 2**22  # numbers
_GROUPS = 8
_FIRST_WORK = 2e6  # numbers for a first estimate, within 16 and 128 draws
_WORTH_IT = 4  # the factor by which a control must cut the variance, so that chance does not choose


def _batches(chains: Chains, rng: Rng) -> Iterator[np.ndarray]:
    """Draws of shape (groups, n, units, dim). The groups are independent."""
    groups = min(_GROUPS, len(chains.position))
    for later, _ in draws(chains, rng):
        z = later.position[: len(later.position) // groups * groups]
        yield z.reshape(groups, -1, *z.shape[1:])


class _Sums:
    """Running sums for each group of draws, along the directions of a transport."""

    def __init__(self, chains: Chains, basis: np.ndarray, moving: Transport, groups: int) -> None:
        self.chains, self.moving, self.directions = chains, moving, basis @ moving.axes
        self.weights, count, shape = chains.weights, len(moving.steps), moving.centre.shape
        self.hessian, self.squares, self.total_squares = np.zeros((3, groups, count, count))
        self.scores = np.zeros((groups, count, shape[0]))
        self.grad_z = np.zeros((groups, *shape))
        self.gradient, self.matrix_draws, self.gradient_draws = np.zeros((groups, count)), 0, 0

    def _chunks(self, z: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Draws, a few at a time, each with a column that marks its group."""
        flat, marks = z.reshape(-1, *z.shape[2:]), np.eye(len(z)).repeat(z.shape[1], 1)
        length = max(1, _AT_ONCE // (2 * self.moving.shift.size))
        for first in range(0, len(flat), length):
            yield flat[first : first + length], marks[:, first : first + length]

    def _differences(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each draw: its Hessian, each unit's scores, and its gradient in the latents.

        Central differences, because automatic second derivatives are blind to kinks.
        """
        (joint, theta), moving, n = self.chains[:2], self.moving, len(z)
        velocity, grad_z = moving.velocity(z), joint.evaluate(theta, z).grad_z
        x = np.array([moving.steps, -moving.steps])[..., None]
        rows = (theta + x * self.directions.T).reshape(-1, len(theta)).repeat(n, 0)
        found = joint.evaluate(rows, (z + x[..., None, None] * velocity).reshape(-1, *z.shape[1:]))

        def change(values: np.ndarray) -> np.ndarray:
            above, below = values.reshape(2, len(moving.steps), n, -1)
            return ((above - below) / (2 * x[0, ..., None])).swapaxes(0, 1)

        # The second part stands for the curvature of the transport's log determinant.
        turning = change(found.grad_z) + moving.transposed(grad_z).swapaxes(0, 1).reshape(
            n, len(x[0]), -1
        )
        heavy = (velocity * self.weights[:, None]).swapaxes(0, 1).reshape(turning.shape)
        hessian = change(found.score) @ self.directions + turning @ heavy.mT
        return hessian, change(found.units) + moving.gain[..., 0] * moving.traces, grad_z

    def add(self, z: np.ndarray, to_matrix: bool) -> None:
        for part, marks in self._chunks(z):
            found = self.chains.joint.evaluate(self.chains.theta, part)
            controls = self.moving.controls(part, found.grad_z) @ self.weights
            score = found.score @ self.directions + controls.T
            self.gradient += marks @ score
            self.total_squares += np.tensordot(marks, score[:, None] * score[..., None], 1)
            if to_matrix:
                hessian, scores, grad_z = self._differences(part)
                self.hessian += np.tensordot(marks, hessian, 1)
                self.squares += np.tensordot(marks, (scores * self.weights) @ scores.mT, 1)
                self.scores += np.tensordot(marks, scores, 1)
                self.grad_z += np.tensordot(marks, grad_z, 1)
        self.gradient_draws += z.shape[1]
        self.matrix_draws += z.shape[1] * to_matrix

    def _mean_hessian(self) -> np.ndarray:
        """Less its linear part in the latents, where that cuts the variance.

        That gradient has mean zero, and for a Gaussian gives each draw's offset exactly.
        """
        structure, moving = self.chains.joint.structure, self.moving
        means, step = self.hessian / self.matrix_draws, epsilon() ** 0.2
        if not (structure.smooth and has_matrix(structure)):
            return means
        offsets = step * moving.about.solve(self.grad_z / self.matrix_draws)
        ends = moving.centre + np.concatenate([-offsets, offsets])
        found = np.concatenate([self._differences(z)[0] for z, _ in self._chunks(ends[None])])
        reduced = means - (found[: len(means)] - found[len(means) :]) / (2 * step)
        return np.where(reduced.var(0) < means.var(0) / _WORTH_IT, reduced, means)

    def information(self) -> Information:
        gradient, scores = self.gradient / self.gradient_draws, self.scores / self.matrix_draws
        squares, means, weights = self.squares / self.matrix_draws, scores, self.weights
        if len(weights) == 1:  # then every gradient is the unit's score, but for a constant
            squares = self.total_squares / self.gradient_draws / weights
            means, weights = gradient[..., None], 1 / weights
        mean, groups = means.mean(0), len(means)
        cross, apart = (means * weights) @ mean.T, means - mean
        variance = squares - cross - cross.mT + cross.mean(0)
        variance += ((apart * weights) @ apart.mT).sum(0) / (groups * (groups - 1))
        matrix, back = -self._mean_hessian() - variance, self.moving.back
        matrix = back.T @ (matrix + matrix.mT) @ back / 2
        check_finite(matrix, gradient)
        return Information(matrix, gradient @ back, self.moving.scale, self.moving, scores)


def _pilot(batches: Iterator[np.ndarray]) -> np.ndarray:
    first = next(batches)
    more = (31 if first.size < _AT_ONCE / 8 else 0) // (first.shape[0] * first.shape[1])
    return np.concatenate([first, *itertools.islice(batches, more)]).reshape(-1, *first.shape[2:])


def transport_for(chains: Chains, basis: np.ndarray, bounded: np.ndarray, rng: Rng) -> Transport:
    return fit_transport(chains, basis, bounded, _pilot(_batches(chains, rng)))


def observe(
    chains: Chains, basis: np.ndarray, bounded: np.ndarray, rng: Rng, rule: StoppingRule
) -> Information:
    """Along the columns of ``basis``, from twice the draws for as long as the rule asks."""
    count, cost, batches = basis.shape[1], chains.joint.cost, _batches(chains, rng)
    groups = min(_GROUPS, len(chains.position))
    sums = _Sums(chains, basis, fit_transport(chains, basis, bounded, _pilot(batches)), groups)
    least = np.clip(_FIRST_WORK / (cost * (2 * count + 1)), 16, 128) / groups
    # A gradient costs a pass over the data, and a sweep too, with any moves of sites.
    price, wanted = 18 if is_poorly_fitted(chains) else 6, "matrix"
    # The gradients of a single unit give the variance of its score too.
    ratio = 4 if chains.joint.packing.num_units == 1 else min(4, (count + 2) // price)
    while wanted:
        until = max(least, 2 * sums.matrix_draws) * (wanted == "matrix")
        while sums.matrix_draws < until:
            sums.add(next(batches), True)
        # Stopping at the first low estimate of the noise would favour one that is too low.
        until = sums.gradient_draws * (2 - (wanted == "matrix"))
        while sums.gradient_draws < max(until, sums.matrix_draws * ratio):
            sums.add(next(batches), False)
        found = sums.information()
        spent = (sums.matrix_draws * (2 * count + price), sums.gradient_draws * price)
        wanted = rule(found, *(x * groups * cost for x in spent)) or ""
    return found
