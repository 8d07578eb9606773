"""What the derivatives say at some params: in which directions, and with how many draws."""

import itertools
from typing import Literal, NamedTuple

import numpy as np

from numpyro_fourier.almond.report.draws import Chains, Rng, draws
from numpyro_fourier.almond.report.errors import Solution, solve
from numpyro_fourier.almond.report.information import Information, observe

MAX_REPORTED = 1024
_MAX_NUISANCE, _SUBSPACE = 128, 32
_WORK = 3e8  # numbers to evaluate before settling for the error reached
_CHEAP = 0.1  # the share of that which is spent on an error that is already acceptable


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
    def count(self) -> int:
        return len(self.bounded)


class Penalty(NamedTuple):
    """One penalty site at a strength of 1, in the coordinates of the basis."""

    site: int
    value: float
    gradient: np.ndarray
    matrix: np.ndarray


class Analysis(NamedTuple):
    chains: Chains
    directions: Directions
    information: Information
    solution: Solution
    penalties: list[Penalty]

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
    return bool(nuisance.sum() > _MAX_NUISANCE)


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


def _solve(information: Information, directions: Directions, floor: float = 0.0) -> Solution:
    return solve(*information[:2], information.moving.scale, directions.bounded, floor)


def analyse(
    chains: Chains, free: np.ndarray, rng: Rng, goal: Goal, only_if_near: bool = False
) -> Analysis:
    """``only_if_near`` spares the draws that would only confirm that a step is due."""
    directions = _directions(chains, free, rng)
    # The base of a learned density is weakly identified, so that its errors are costly to refine.
    slack = 3 if directions.basis.shape[1] > directions.count else 1

    def wish(found: Information, *spent: float) -> Literal["matrix", "gradient"] | None:
        solution = _solve(found, directions)
        far = (solution.remaining > 0.05 + 4 * solution.noise).any()
        if only_if_near and (far or solution.nuisance_gain > 0.1) and solution.mc_error < 0.25:
            return None
        # More draws may show that a direction is not flat after all.
        doubtful = solution.singular.any() and not solution.absorbed
        noise = max(solution.noise.max(initial=0.0), solution.nuisance_noise / 2)
        shortfalls = (
            max(solution.mc_error / goal.errors / slack, 2 * doubtful),
            noise / goal.estimates / slack,
        )
        matrix, gradient = (
            x > 1 and 2 * work < _WORK * goal.effort * (1 if x > 3 else _CHEAP)
            for x, work in zip(shortfalls, spent, strict=True)
        )
        single = chains.joint.packing.num_units == 1  # whose gradients refine the matrix too
        if matrix and not (single and spent[1] < spent[0]):
            return "matrix"
        return "gradient" if gradient or matrix else None

    bounded = np.pad(directions.bounded, (0, directions.basis.shape[1] - directions.count))
    found = observe(chains, directions.basis, bounded, rng, wish)
    solution = _solve(found, directions)
    return Analysis(chains, directions, found, solution, _penalties(chains, directions.basis))
