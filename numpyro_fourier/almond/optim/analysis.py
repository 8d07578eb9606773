"""What the derivatives say at some params: in which directions, and with how many draws."""

import itertools
from typing import Literal, NamedTuple

import numpy as np

from numpyro_fourier.almond.marginal.langevin.grids import Grid, fit_grid, stratified, with_table
from numpyro_fourier.almond.marginal.langevin.information import (
    GROUPS,
    Information,
    from_grid,
    observe,
    quieter,
    score_squares,
)
from numpyro_fourier.almond.marginal.langevin.transport import Transport, fit_transport
from numpyro_fourier.almond.mcmc.draws import Chains, Rng, draws, has_narrow_modes
from numpyro_fourier.almond.optim.errors import Solution, solve

MAX_REPORTED = 1024
MAX_NUISANCE, _SUBSPACE = 128, 32
SETTLED = 0.03  # standard errors, of a step that is too short to change the information
_WORK = 3e8  # numbers to evaluate before settling for the error reached
_TRUSTED = 0.03  # the relative noise at which observed and Fisher information count alike
_NOISY_QUADRATURE = 0.15  # standard errors
_COARSEST_GRID, _POINTS_A_COEFFICIENT = 32, 2  # a grid must resolve a series' highest frequency
_ROUGH = 0.03  # the relative noise in a standard error that calls for a second estimate
_HIDING = (
    0.003  # noise, as a share of the complete-data information, that can hide what is observed
)
_CHEAP = 0.1  # the share of `_WORK` that is spent on an error that is already acceptable


class Goal(NamedTuple):
    """Monte Carlo errors to aim for. Three times as much is acceptable, if that saves much work."""

    errors: float  # relative, of standard errors
    estimates: float  # in standard errors
    effort: float = 1.0


PRECISE, ROUGH = Goal(0.007, 0.012), Goal(0.1, 0.04)


class Directions(NamedTuple):
    basis: np.ndarray  # a column for each coordinate: the reported ones, then the nuisances
    bounded: np.ndarray  # which of the reported are logarithms or logits
    projected: bool  # whether the nuisances are only some directions in a network's weights

    @property
    def reported(self) -> int:
        return len(self.bounded)

    @property
    def all_bounded(self) -> np.ndarray:
        return np.pad(self.bounded, (0, self.basis.shape[1] - self.reported))


class Penalty(NamedTuple):
    """One penalty site at a strength of 1, in the coordinates of the basis."""

    site: int
    value: float
    gradient: np.ndarray
    matrix: np.ndarray

    def after(self, step: np.ndarray) -> "Penalty":
        """Penalties are quadratic."""
        gradient = self.gradient - self.matrix @ step
        return self._replace(
            value=self.value + (self.gradient + gradient) @ step / 2, gradient=gradient
        )


class Analysis(NamedTuple):
    chains: Chains
    directions: Directions
    information: Information
    solution: Solution
    penalties: list[Penalty]
    grid: Grid | None = None  # if the analysis is by quadrature, with Fisher's information alone
    redrawn: bool = False  # whether the chains are draws from a grid, in modes too narrow to cross

    @property
    def is_provisional(self) -> bool:
        """Where only the prior has params, draws would add little to a quadrature but noise."""
        return self.grid is not None and self.grid.rest is None

    def solved(self, floor: float = 0.0) -> "Analysis":
        return self._replace(solution=_solve(self.information, self.directions, floor))

    def theta_at(self, x: np.ndarray) -> np.ndarray:
        return self.chains.theta + x @ self.directions.basis.T


def _columns(chosen: np.ndarray) -> np.ndarray:
    return (np.arange(len(chosen))[:, None] == np.flatnonzero(chosen)).astype(float)


def _subspace(chains: Chains, nuisance: np.ndarray, rng: Rng) -> np.ndarray:
    """The directions in a network's weights to which the data are most sensitive."""
    joint, theta, z = chains.joint, chains.theta, chains.position[:1]
    found = rng.standard_normal((_SUBSPACE, len(theta))) * nuisance
    for later, _ in itertools.islice(draws(chains, rng), 2):
        # Repeated products with the Hessian turn any directions towards its largest.
        still = np.zeros((len(found), *z.shape[1:]))
        found = joint.derivative(theta, later.position[:1], found, still).score[:, 0]
        found = np.linalg.svd(np.nan_to_num(found) * nuisance, full_matrices=False)[2] * nuisance
    return found.T


def check_size(count: int) -> None:
    if count > MAX_REPORTED:
        raise ValueError(
            f"The model has {count} params, and standard errors are limited to "
            f"{MAX_REPORTED}. Mark large ones with numpyro.param(..., nuisance=True)."
        )


def is_projected(nuisance: np.ndarray) -> bool:
    return bool(nuisance.sum() > MAX_NUISANCE)


def _directions(chains: Chains, free: np.ndarray, rng: Rng) -> Directions:
    space = chains.joint.programs.space
    nuisance = free & space.marks(lambda site: site.nuisance)
    check_size(int((free & ~nuisance).sum()))
    reported, projected = _columns(free & ~nuisance), is_projected(nuisance)
    others = _subspace(chains, nuisance, rng) if projected else _columns(nuisance)
    return Directions(
        np.hstack([reported, others]), space.bounded(chains.theta, reported.T), projected
    )


def _penalties(chains: Chains, basis: np.ndarray) -> list[Penalty]:
    found, (joint, theta), z = [], chains[:2], chains.position[:1]
    for k, site in enumerate(joint.sites.samples):
        if site.kind == "penalty" and basis.size:
            alone = joint.with_programs(strengths=np.eye(len(joint.sites.samples))[k])
            here, still = alone.evaluate(theta, z), np.zeros((basis.shape[1], *z.shape[1:]))
            matrix = -alone.derivative(theta, z, basis.T, still).score[:, 0] @ basis
            found.append(Penalty(k, float(here.total[0]), here.score[0] @ basis, matrix))
    return found


def _fisher(
    found: Information, chains: Chains, basis: np.ndarray, penalties: list[Penalty]
) -> Information:
    """With the squares of the units' scores, and the penalty's curvature, as its matrix."""
    units = np.outer(found.moving.scale, found.moving.scale)
    values, vectors = np.linalg.eigh(score_squares(chains, basis, found) / units)
    matrix = (vectors * np.maximum(values, 0) @ vectors.T) * units
    matrix += sum(chains.joint.programs.strengths[x.site] * x.matrix for x in penalties)
    return found._replace(matrix=matrix[None])


def _blended(observed: Information, fisher: Information) -> Information:
    """Fisher's information in the directions where the observed is lost in noise.

    Data seen through noise say little of a series' high frequencies, so there Louis's identity
    cancels almost wholly. The squares of the units' scores do not.
    """
    units = np.outer(observed.moving.scale, observed.moving.scale)
    values, vectors = np.linalg.eigh(fisher.matrix[0] / units)
    excess = vectors.T @ ((observed.matrix - fisher.matrix) / units) @ vectors
    noise, size = excess.var(0, ddof=1) / len(excess), abs(np.outer(values, values))
    trust = np.nan_to_num(size / (size + noise / _TRUSTED**2))
    # A direction that is not trusted keeps Fisher's correlations too, or a ridge could turn over.
    own = np.sqrt(trust.diagonal())
    trust = np.minimum(trust, np.outer(own, own))
    return observed._replace(matrix=fisher.matrix + vectors @ (trust * excess) @ vectors.T * units)


def by_quadrature(
    chains: Chains, directions: Directions, moving: Transport, penalties: list[Penalty], grid: Grid
) -> Analysis:
    """For a learned prior, whose score has poles at its zeros that make any draws noisy."""
    found = from_grid(chains, directions.basis, moving, grid)
    pull = sum(chains.joint.programs.strengths[x.site] * x.gradient for x in penalties)
    found = _fisher(
        found._replace(gradient=found.gradient + pull), chains, directions.basis, penalties
    )
    return Analysis(chains, directions, found, _solve(found, directions), penalties, grid)


def _provisional(
    chains: Chains, directions: Directions, penalties: list[Penalty], grid: Grid | None
) -> Analysis | None:
    if not grid or directions.projected or chains.joint.packing.num_units < 2:
        return None
    moving = fit_transport(chains, directions.basis, directions.all_bounded, chains.position, False)
    grid = with_table(chains, grid, directions.basis, moving.scale)
    try:
        found = by_quadrature(chains, directions, moving, penalties, grid)
    except TypeError:  # the model has a custom_vjp, and so no forward mode
        return None
    # Latents that the data pin down leave a quadrature too little to tell from its error.
    return found if found.solution.noise.max(initial=0.0) < _NOISY_QUADRATURE else None


def _solve(information: Information, directions: Directions, floor: float = 0.0) -> Solution:
    return solve(*information[:2], information.moving.scale, directions.bounded, floor)


def _is_rough(found: Information, solution: Solution) -> bool:
    """Whether noise spoils the standard errors, or may be why some param seems to have none."""
    noise = found.matrix.std(0).diagonal() / len(found.matrix) ** 0.5 / found.moving.scale**2
    lost = solution.singular & (noise[: len(solution.singular)] > _HIDING)
    return bool(solution.mc_error > _ROUGH or lost.any())


def analyse(
    chains: Chains, free: np.ndarray, rng: Rng, goal: Goal, only_if_near: bool = False
) -> Analysis:
    """``only_if_near`` spares the draws that would only confirm that a step is due."""
    directions = _directions(chains, free, rng)
    penalties = _penalties(chains, directions.basis)
    nuisances = (directions.basis.shape[1] - directions.reported) * bool(penalties)
    size = _COARSEST_GRID + _POINTS_A_COEFFICIENT * nuisances
    grid = (
        fit_grid(chains, GROUPS // (1 + bool(nuisances)), size, rng)
        if directions.basis.size
        else None
    )
    redrawn = grid is not None and has_narrow_modes(chains)
    if grid:  # which also frees any chain that a step has left behind a trough of the prior
        count, shape = len(chains.position), chains.position.shape[1:]
        z = next(stratified(grid, -(-count // len(grid.points)), rng))
        chains = chains._replace(position=z.reshape(-1, *shape)[:count])
    provisional = _provisional(chains, directions, penalties, grid) if nuisances else None
    if provisional and (only_if_near or not provisional.is_provisional):
        return provisional
    exact = provisional.information if provisional else None

    def steadied(found: Information) -> Information:
        if exact:
            return _blended(found._replace(gradient=exact.gradient), exact)
        if penalties and chains.joint.packing.num_units > 1:
            return _blended(found, _fisher(found, chains, directions.basis, penalties))
        return found

    # The base of a learned density is weakly identified, so that its errors are costly to refine.
    slack = 3 if directions.basis.shape[1] > directions.reported else 1

    large = chains.joint.structure.pattern is not None

    def is_due(solution: Solution) -> bool:
        far = (solution.remaining - 2 * solution.noise > SETTLED).any()
        return bool(
            only_if_near and (far or solution.nuisance_gain > 0.1) and solution.mc_error < 0.25
        )

    def wish(found: Information, *spent: float) -> Literal["matrix", "gradient"] | None:
        solution = _solve(steadied(found), directions)
        if is_due(solution):
            return None
        # More draws may show that a direction is not flat after all.
        doubtful = solution.singular.any() and not solution.absorbed
        noise = max(solution.noise.max(initial=0.0), solution.nuisance_noise / 2)
        shortfalls = (
            max(solution.mc_error / goal.errors / slack, doubtful * (4 if large else 2)),
            noise / goal.estimates / slack,
        )
        matrix, gradient = (
            x > 1 and 2 * work < _WORK * goal.effort * (1 if x > 3 else _CHEAP)
            for x, work in zip(shortfalls, spent, strict=True)
        )
        gradient = gradient and not exact
        # The gradient comes first, since it may yet show that a step is due.
        return "gradient" if gradient and solution.mc_error < 0.25 else "matrix" if matrix else None

    where = (chains, directions.basis, directions.all_bounded, grid, rng)
    found = steadied(observe(*where, wish))
    # A transport fitted to a normal posterior leaves noise where the density has a pole.
    solution = _solve(found, directions)
    final = goal.errors < _ROUGH and not is_due(solution)
    if final and not (large or penalties) and _is_rough(found, solution):
        first = found
        second = observe(*where, lambda x, *spent: wish(quieter(first, x), *spent), first.moving)
        found = quieter(first, second)
        solution = _solve(found, directions)
    return Analysis(chains, directions, found, solution, penalties, None, redrawn)
