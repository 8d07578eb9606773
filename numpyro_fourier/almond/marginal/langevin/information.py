"""The observed information and the remaining gradient, by Louis's identity.

The identity, E[-Hessian] - Var[score] over the posterior, is a difference of two near-equal terms
where the latents hold most of the information. It holds in any parametrisation of the latents,
so they are made to shift and stretch with the params, which leaves little to cancel.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.marginal.langevin.controls import Controls
from numpyro_fourier.almond.marginal.langevin.grids import Grid, stratified, unit_scores
from numpyro_fourier.almond.marginal.langevin.likelihood import outside_units
from numpyro_fourier.almond.marginal.langevin.transport import Transport, fit_transport, smoothest
from numpyro_fourier.almond.mcmc.draws import Chains, Rng, draws, is_poorly_fitted
from numpyro_fourier.almond.mcmc.preconditioners import has_matrix

_AT_ONCE = 2**22  # numbers
GROUPS = 8
_FIRST_WORK = 2e6  # numbers for a first estimate, within 16 and 128 draws
_TRACE_PER_DRAW = 8  # points that a control may cost, for each draw that has proved too few
_QUIETER = 2.5  # a ratio of two noises that chance seldom gives
_KINKED = 0.1  # the share of a curvature by which derivatives and differences may disagree


class Information(NamedTuple):
    """Estimates in the coordinates of a basis: one from each group of draws, on the first axis."""

    matrix: np.ndarray
    gradient: np.ndarray
    moving: Transport
    unit_scores: np.ndarray  # (groups, directions of `moving`, units)


# From an estimate, and the numbers evaluated for its matrix and gradient: which to refine.
Wish = Callable[[Information, float, float], Literal["matrix", "gradient"] | None]


def _batches(chains: Chains, grid: Grid | None, cost: float, rng: Rng) -> Iterator[np.ndarray]:
    """Draws of shape (groups, n, units, dim). The groups are independent."""
    if grid:
        yield from stratified(grid, 16 if 128 * cost < _FIRST_WORK else 4, rng)
    groups = min(GROUPS, len(chains.position))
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
        self.controls = Controls(self._hessians, moving.about, moving.centre, groups)
        self.gradient, self.matrix_draws, self.gradient_draws = np.zeros((groups, count)), 0, 0

    def _chunks(self, z: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Draws, a few at a time, each with a column that marks its group."""
        flat, marks = z.reshape(-1, *z.shape[2:]), np.eye(len(z)).repeat(z.shape[1], 1)
        length = max(1, _AT_ONCE // (2 * self.moving.shift.size))
        for first in range(0, len(flat), length):
            yield flat[first : first + length], marks[:, first : first + length]

    def _differences(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each draw: its Hessian, each unit's scores, and its slope.

        Central differences, because automatic second derivatives are blind to kinks.
        """
        (joint, theta), moving, n = self.chains[:2], self.moving, len(z)
        velocity, slope = moving.velocity(z), joint.evaluate(theta, z).slope
        x = np.array([moving.steps, -moving.steps])[..., None]
        rows = (theta + x * self.directions.T).reshape(-1, len(theta)).repeat(n, 0)
        found = joint.evaluate(rows, (z + x[..., None, None] * velocity).reshape(-1, *z.shape[1:]))

        def change(values: np.ndarray) -> np.ndarray:
            above, below = values.reshape(2, len(moving.steps), n, -1)
            return ((above - below) / (2 * x[0, ..., None])).swapaxes(0, 1)

        # The second part stands for the curvature of the transport's log determinant.
        turning = change(found.slope) + moving.transposed(slope).swapaxes(0, 1).reshape(
            n, len(x[0]), -1
        )
        heavy = (velocity * self.weights[:, None]).swapaxes(0, 1).reshape(turning.shape)
        hessian = change(found.score) @ self.directions + turning @ heavy.mT
        return hessian, change(found.units) + moving.gain[..., 0] * moving.traces, slope

    def add(self, z: np.ndarray, to_matrix: bool) -> None:
        for part, marks in self._chunks(z):
            found = self.chains.joint.evaluate(self.chains.theta, part)
            controls = self.moving.controls(part, found.slope) @ self.weights
            score = found.score @ self.directions + controls.T
            self.gradient += marks @ score
            self.total_squares += np.tensordot(marks, score[:, None] * score[..., None], 1)
            if to_matrix:
                hessian, scores, slope = self._differences(part)
                self.hessian += np.tensordot(marks, hessian, 1)
                self.squares += np.tensordot(marks, (scores * self.weights) @ scores.mT, 1)
                self.scores += np.tensordot(marks, scores, 1)
                self.controls.add(part, slope, marks)
        self.gradient_draws += z.shape[1]
        self.matrix_draws += z.shape[1] * to_matrix

    def _hessians(self, z: np.ndarray) -> np.ndarray:
        return np.concatenate([self._differences(part)[0] for part, _ in self._chunks(z[None])])

    def _steadied(self, hessian: np.ndarray) -> np.ndarray:
        structure = self.chains.joint.structure
        usable = structure.smooth and has_matrix(structure)
        return self.controls.steadied(hessian, self.matrix_draws) if usable else hessian

    def consider_quadratic_controls(self) -> None:
        """For a large unit, whose noise may lie in a few directions that no averaging dilutes."""
        structure, dim = self.chains.joint.structure, self.chains.joint.packing.dim
        usable = structure.pattern is not None and structure.smooth and has_matrix(structure)
        # Second differences of differences are lost in float32's rounding.
        if not usable or epsilon() > 1e-10 or self.controls.trace is not None:
            return
        if dim <= _TRACE_PER_DRAW * self.matrix_draws * len(self.hessian):
            self.controls.start_quadratic()
            for sums in (self.hessian, self.squares, self.scores):
                sums[:] = 0.0
            self.matrix_draws = 0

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
        matrix = -self._steadied(self.hessian / self.matrix_draws) - variance
        return _in_basis(matrix, gradient, self.moving, scores)


def _in_basis(
    matrix: np.ndarray, gradient: np.ndarray, moving: Transport, scores: np.ndarray
) -> Information:
    back = moving.axes.T * moving.scale**2  # the inverse of the axes
    matrix = back.T @ (matrix + matrix.mT) @ back / 2
    if not (np.isfinite(matrix).all() and np.isfinite(gradient).all()):
        raise FloatingPointError(
            "The model's derivatives are not finite near these params, so they have no standard "
            "errors. Check that every scale has a positive constraint."
        )
    return Information(matrix, gradient @ back, moving, scores)


def _exact(chains: Chains, basis: np.ndarray, moving: Transport) -> Information:
    joint, theta, z = chains.joint, chains.theta, chains.position[:1]
    directions = (basis @ moving.axes).T
    matrix = -joint.derivative(theta, z, directions, moving.shift).score[:, 0] @ directions.T

    def differences(steps: np.ndarray) -> np.ndarray:
        x = np.concatenate([np.diag(steps), -np.diag(steps)])
        scores = joint.evaluate(theta + x @ directions, z.repeat(len(x), 0)).score @ directions.T
        return (scores[len(steps) :] - scores[: len(steps)]) / (2 * steps[:, None])

    # A kink, as in median regression, has curvature only on average over a range.
    size = np.maximum(abs(matrix.diagonal()), 1)
    kinked = abs((differences(0.3 / np.sqrt(size)) - matrix).diagonal()) > _KINKED * size
    if kinked.any() and joint.size > 1:
        matrix = differences(np.where(kinked, 1.5 * joint.size ** (1 / 6), moving.steps))
    gradient = joint.evaluate(theta, z).score @ directions.T
    return _in_basis(matrix[None], gradient, moving, np.zeros((1, len(matrix), 0)))


def observe(
    chains: Chains,
    basis: np.ndarray,
    bounded: np.ndarray,
    grid: Grid | None,
    rng: Rng,
    wish: Wish,
    after: Transport | None = None,
) -> Information:
    """Along the columns of ``basis``, from twice the draws for as long as more are wished.

    ``after`` is a transport that proved noisy, in whose place the smoothest is tried.
    """
    count, cost = basis.shape[1], chains.joint.cost
    if not count:
        shift, gain = chains.position[:0], chains.position[:0, :, :1]
        none, about, centre = np.zeros(0), chains.gaussian, chains.position[0]
        still = Transport(basis[:0], none, none, about, centre, shift, none, gain, gain[..., 0])
        return Information(np.zeros((1, 0, 0)), np.zeros((1, 0)), still, gain[None, ..., 0])
    if not chains.joint.sites.latents:
        return _exact(chains, basis, fit_transport(chains, basis, bounded, chains.position))
    batches = _batches(chains, grid, cost * (2 * count + 1), rng)
    first = next(batches)
    groups, size = len(first), first.shape[0] * first.shape[1]
    pilot = np.concatenate(
        [first, *itertools.islice(batches, (31 if first.size < _AT_ONCE / 8 else 0) // size)]
    )
    pilot = pilot.reshape(-1, *first.shape[2:])
    if grid:  # its later draws depend on the pilot's, which would bias controls fitted to those
        batches = _batches(chains, grid, cost * (2 * count + 1), rng)
    moving = (
        smoothest(chains, after, basis, pilot)
        if after
        else fit_transport(chains, basis, bounded, pilot)
    )
    sums, wished = _Sums(chains, basis, moving, groups), "matrix"
    least = np.clip(_FIRST_WORK / (cost * (2 * count + 1)), 16, 128) / groups
    # A gradient costs a pass over the data, and for a chain a sweep too, with any moves of sites.
    price = 1 if grid else 18 if is_poorly_fitted(chains) else 6
    # The gradients of a single unit give the variance of its score too.
    ratio = 4 if chains.joint.packing.num_units == 1 else min(4, (count + 2) // price)
    while wished:
        if wished == "matrix":
            sums.consider_quadratic_controls()
        until = max(least, 2 * sums.matrix_draws) * (wished == "matrix")
        while sums.matrix_draws < until:
            sums.add(next(batches), True)
        # Stopping at the first low estimate of the noise would favour one that is too low.
        until = sums.gradient_draws * (2 - (wished == "matrix"))
        while sums.gradient_draws < max(until, sums.matrix_draws * ratio):
            sums.add(next(batches), False)
        found = sums.information()
        spent = (sums.matrix_draws * (2 * count + price), sums.gradient_draws * price)
        wished = wish(found, *(x * groups * cost for x in spent)) or ""
    return found


def quieter(first: Information, second: Information) -> Information:
    """The first estimate, but for the entries that the second knows far better."""
    matrix, gradient = (
        np.where(_QUIETER * b.std(0) < a.std(0), b, a)
        for a, b in zip(first[:2], second[:2], strict=True)
    )
    return first._replace(matrix=matrix, gradient=gradient)


def _loose_scores(
    chains: Chains, basis: np.ndarray, moving: Transport
) -> tuple[np.ndarray, np.ndarray]:
    """The scores of the rows that involve no latent, and those over the roots of their weights."""
    (joint, theta), z = chains[:2], chains.position[:1]
    sites = (site for site in joint.sites.samples if site.kind != "penalty")
    if all((joint.packing.units_of(site.name, site.shape) >= 0).all() for site in sites):
        return (np.zeros((len(moving.steps), 0)),) * 2
    steps = 1e-2 * moving.steps[:, None]
    along = (basis @ moving.axes).T * steps
    rows = np.concatenate([theta + along, theta - along])
    terms = joint.evaluate(rows, z.repeat(len(rows), 0), terms=True).terms or {}
    scales = joint.programs.evaluate(theta, joint.packing.unpack(z), 1).scales
    plain, rooted = (
        np.subtract(*np.split(outside_units(joint, x), 2)) / (2 * steps)
        for x in (terms, {n: x * scales.get(n, 1.0) ** -0.5 for n, x in terms.items()})
    )
    return plain, rooted


def score_squares(chains: Chains, basis: np.ndarray, information: Information) -> np.ndarray:
    """The sum of the outer products of the scores of independent units and rows."""
    moving, scores = information.moving, information.unit_scores
    # Two halves of the draws give a square without the bias of their noise.
    found = (scores[::2].mean(0) * chains.weights) @ scores[len(scores) > 1 :: 2].mean(0).T
    loose, back = _loose_scores(chains, basis, moving)[1], moving.axes.T * moving.scale**2
    return back.T @ ((found + found.T) / 2 + loose @ loose.T) @ back


def from_grid(chains: Chains, basis: np.ndarray, moving: Transport, grid: Grid) -> Information:
    """The gradient of the likelihood and the units' scores by quadrature, with no matrix."""
    scores = moving.axes.T @ unit_scores(chains, grid, basis)
    gradient = scores @ chains.weights + _loose_scores(chains, basis, moving)[0].sum(1)
    return _in_basis(np.zeros((1, *moving.axes.shape)), gradient, moving, scores)
