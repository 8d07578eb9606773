"""What the derivatives say at some params: in which directions, and with how many draws."""

from typing import Literal, NamedTuple

import jax
import numpy as np

from numpyro_fourier.almond.backend import Array, is_double
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.langevin.likelihood import Langevin
from numpyro_fourier.almond.marginal.protocol import Directions, Information, Marginal, StoppingRule
from numpyro_fourier.almond.marginal.quadrature import Quadrature
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.optim.errors import Solution, solve
from numpyro_fourier.almond.optim.tolerances import (
    NETWORK_SLACK,
    ROUGH_ERRORS,
    SETTLED_BY_NEWTON,
    Distance,
    Goal,
)

MAX_REPORTED = 1024
MAX_NUISANCE, _SUBSPACE = 192, 32
_WORK = 3e8  # numbers to evaluate before settling for the error reached
_TRUSTED = 0.03  # the relative noise at which the observed information and BHHH count alike
_CHEAP = 0.1  # the share of `_WORK` that is spent on an error that is already acceptable
_ACCEPTABLE = (1.2, 3.0)  # multiples of the goal, for the standard errors and the estimates
_CHAINS = 32
_WORTH_COMPILING = 5e5  # numbers for a penalty's Hessian, if the whole model is run for it
_CONTRADICTED = 2.0  # times the most curvature that the nodes allow in their flattest direction
_UNSURE = 0.1  # standard errors of noise in a step, with which no convergence can be confirmed
_VAGUE = 2.0  # a standard error, in a logarithm or logit
_USABLE = 0.25  # the relative noise in standard errors up to which they can guide a step


class Penalty(NamedTuple):
    """One penalty site at a strength of 1, in the coordinates of the basis."""

    site: int
    value: float
    gradient: np.ndarray
    matrix: np.ndarray


class Analysis(NamedTuple):
    marginal: Marginal
    directions: Directions
    information: Information
    solution: Solution
    penalties: list[Penalty]

    @staticmethod
    def of(
        marginal: Marginal, directions: Directions, found: Information, penalties: list[Penalty]
    ) -> "Analysis":
        solution = _solve(found, directions)
        analysis = Analysis(marginal, directions, found, solution, penalties)
        return analysis.solved() if has_network(marginal) else analysis

    def solved(self, floor: float = 0.0) -> "Analysis":
        if not has_network(self.marginal):
            return self._replace(solution=_solve(self.information, self.directions, floor))
        found = _solve(
            _with_weights_held(self.information, self.directions), self.directions, floor
        )
        return self._replace(solution=found).gaining(self.solution.nuisance_gain)

    def gaining(self, nats: float) -> "Analysis":
        """With this for what the nuisance params have still to gain."""
        return self._replace(solution=self.solution._replace(nuisance_gain=nats))

    def theta_at(self, x: np.ndarray) -> np.ndarray:
        return self.marginal.theta + x @ self.directions.basis.T

    def least_gains(self, steps: np.ndarray, rng: Rng) -> np.ndarray:
        if not steps.size:
            return np.zeros(len(steps))
        return self.marginal.least_gains(self.directions.basis, self.information, steps, rng)

    def in_logs(self, errors: np.ndarray) -> float:
        """The most that so many standard errors of each param come to, in a logarithm or logit."""
        sds = np.sqrt(self.solution.covariance.diagonal()[: len(errors)])
        return float((errors * sds)[self.directions.bounded].max(initial=0.0))

    @property
    def vague(self) -> np.ndarray:
        """Logarithms and logits so uncertain that a normal approximation to them is absurd."""
        variances = self.solution.covariance.diagonal()[: self.directions.reported]
        return self.directions.bounded & (variances > _VAGUE**2)

    def is_beyond(self, distance: Distance) -> bool:
        """Whether the maximum is further than this, by more than noise explains."""
        solution = self.solution
        slack = NETWORK_SLACK if has_network(self.marginal) else 1
        left = solution.remaining - 2 * solution.noise
        far = (left > distance.estimates).any() or self.in_logs(left) > distance.logs
        return bool(far or solution.nuisance_gain > distance.nuisances * slack)


def has_network(marginal: Marginal) -> bool:
    return any(site.module for site in marginal.joint.sites.params)


def _with_weights_held(found: Information, directions: Directions) -> Information:
    """With the gradient whose Newton step moves the listed params alone.

    In a network's weights the likelihood is far from quadratic, so that a step in those, and what
    it would do to the others, has no meaning.
    """
    count, scale = directions.reported, found.scale
    rows = (found.matrix.mean(0) / np.outer(scale, scale))[:count]
    steps = found.gradient[:, :count] / scale[:count] @ np.linalg.pinv(rows[:, :count])
    theirs = (steps @ rows * scale)[:, count:]
    return found._replace(gradient=np.hstack([found.gradient[:, :count], theirs]))


def _columns(chosen: np.ndarray) -> np.ndarray:
    return (np.arange(len(chosen))[:, None] == np.flatnonzero(chosen)).astype(float)


def _subspace(marginal: Marginal, nuisance: np.ndarray, rng: Rng) -> np.ndarray:
    """The directions in a network's weights to which the data are most sensitive."""
    joint, theta, z = marginal.joint, marginal.theta, marginal.position
    found = rng.standard_normal((_SUBSPACE, len(theta))) * nuisance
    for point in (z[:1], z[-1:]):
        # Repeated products with the Hessian turn any directions towards its largest.
        still = np.zeros((len(found), *z.shape[1:]))
        found = joint.derivative(theta, point, found, still).score[:, 0]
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


def directions_of(marginal: Marginal, free: np.ndarray, rng: Rng) -> Directions:
    space = marginal.joint.programs.space
    nuisance = free & space.marks(lambda site: site.nuisance)
    check_size(int((free & ~nuisance).sum()))
    reported, projected = _columns(free & ~nuisance), is_projected(nuisance)
    others = _subspace(marginal, nuisance, rng) if projected else _columns(nuisance)
    bounded = space.bounded(marginal.theta, reported.T)
    return Directions(np.hstack([reported, others]), bounded, projected)


def _penalty_rows(programs: Programs, theta: Array, rows: Array) -> tuple:
    def along(row: Array) -> tuple:
        (value, gradient), (_, product) = jax.jvp(
            jax.value_and_grad(programs.penalty), (theta,), (row,)
        )
        return value, gradient, product

    return jax.vmap(along)(rows)


def penalties_of(marginal: Marginal, basis: np.ndarray) -> list[Penalty]:
    found, joint, theta = [], marginal.joint, marginal.theta
    for k, site in enumerate(joint.sites.samples):
        if site.kind == "penalty" and basis.size:
            alone = joint.with_programs(strengths=np.eye(len(joint.sites.samples))[k])
            if basis.shape[1] * joint.cost > _WORTH_COMPILING:
                rows = alone.programs.run(_penalty_rows, basis.T, shared=(theta,), width=_SUBSPACE)
            else:
                z = marginal.position[:1]
                here, still = alone.evaluate(theta, z), np.zeros((basis.shape[1], *z.shape[1:]))
                rows = (
                    here.total,
                    here.score,
                    alone.derivative(theta, z, basis.T, still).score[:, 0],
                )
            found.append(Penalty(k, float(rows[0][0]), rows[1][0] @ basis, -rows[2] @ basis))
    return found


def with_score_squares(
    found: Information, marginal: Marginal, basis: np.ndarray, penalties: list[Penalty]
) -> Information:
    """With the outer product of the scores (BHHH), and the penalty's curvature, as its matrix."""
    units = np.outer(found.scale, found.scale)
    values, vectors = np.linalg.eigh(marginal.score_squares(basis, found) / units)
    matrix = (vectors * np.maximum(values, 0) @ vectors.T) * units
    matrix += sum(marginal.joint.programs.strengths[x.site] * x.matrix for x in penalties)
    return found._replace(matrix=matrix[None])


def _blended(observed: Information, squares: Information) -> Information:
    """BHHH in the directions where the observed information is lost in the noise of draws.

    Data seen through noise say little of a series' high frequencies, so there Louis's identity
    cancels almost wholly. The squares of the units' scores do not.
    """
    units = np.outer(observed.scale, observed.scale)
    values, vectors = np.linalg.eigh(squares.matrix[0] / units)
    excess = vectors.T @ ((observed.matrix - squares.matrix) / units) @ vectors
    noise, size = excess.var(0, ddof=1) / len(excess), abs(np.outer(values, values))
    trust = np.nan_to_num(size / (size + noise / _TRUSTED**2))
    # A direction that is not trusted keeps BHHH's correlations too, or a ridge could turn over.
    own = np.sqrt(trust.diagonal())
    trust = np.minimum(trust, np.outer(own, own))
    return observed._replace(matrix=squares.matrix + vectors @ (trust * excess) @ vectors.T * units)


def _solve(information: Information, directions: Directions, floor: float = 0.0) -> Solution:
    # A lone matrix is BHHH's or a mean, and comes without its error.
    plain = not directions.has_nuisances and len(information.matrix) > 1
    computed = plain and information.moving is None and is_double()
    return solve(*information[:3], directions.bounded, floor, computed)


def by_score_squares(
    marginal: Computed, directions: Directions, scale: np.ndarray | None = None
) -> Analysis:
    """With BHHH for the information: far cheaper, and definite however the smoothness changes.

    The coordinates' ``scale`` is measured, unless one from nearby is given.
    """
    basis, scale = directions.basis, marginal.complete(directions).scale if scale is None else scale
    penalties, found = penalties_of(marginal, basis), (marginal.gradient @ basis)[None]
    squares = with_score_squares(Information(found, found, scale), marginal, basis, penalties)
    return Analysis.of(marginal, directions, squares, penalties)


def _by_chains_if_better(found: Analysis, goal: Goal, rule: StoppingRule) -> Analysis:
    """Fixed nodes give poor curvature at a kink, or where the latents hold most information.

    Chains that move with the params may do better. They get a fixed seed, so that no key matters.
    """
    marginal, directions, information, solution, penalties = found
    if not (isinstance(marginal, Quadrature) and not any(x.matrix.any() for x in penalties)):
        return found
    mean = information.matrix.mean(0)
    noiseless = _solve(information._replace(matrix=np.array([mean, mean])), directions)
    if solution.mc_error < max(ROUGH_ERRORS, goal.errors) and solution.rank == noiseless.rank:
        return found
    rng = np.random.default_rng(0)
    drawn = Langevin.on(marginal.chains(_CHAINS, rng)[0]).information(directions, rng, rule)
    other = Analysis.of(marginal, directions, information._replace(matrix=drawn.matrix), penalties)
    # The chains' bias passes for curvature along a ridge, where the nodes have ruled that out.
    scale = information.scale
    flattest = np.linalg.eigh(mean / np.outer(scale, scale))[1][:, 0] / scale
    own, theirs = (flattest @ x.matrix @ flattest for x in (information, drawn))
    if theirs.mean() <= _CONTRADICTED * (abs(own).max() + np.ptp(own)):
        found = min(found, other, key=lambda x: (-x.solution.rank, x.solution.mc_error))
    if found.solution.noise.max(initial=0.0) < _UNSURE:
        return found
    mixed = found.information._replace(gradient=drawn.gradient)
    other = Analysis.of(marginal, directions, mixed, penalties)
    return min(found, other, key=lambda x: x.solution.noise.max())


def _by_squares_if_lost(found: Analysis) -> Analysis:
    """Importance sampling's noise can pass for singularity, which BHHH then tells from the real."""
    marginal, directions, observed, solution, penalties = found
    if not (marginal.lacks_points and solution.singular.any()):
        return found
    blend = _blended(observed, with_score_squares(observed, marginal, directions.basis, penalties))
    other = Analysis.of(marginal, directions, blend, penalties)
    # Curvature that is upward beyond its noise is no noise, and BHHH could not show it.
    if other.solution.rank <= solution.rank or solution.suspects.size:
        return found
    # BHHH may be far from the truth, so its error is at least how far the two disagree.
    plain = _solve(observed._replace(matrix=observed.matrix.mean(0)[None]), directions)
    own, theirs = (x.covariance.diagonal()[: directions.reported] for x in (other.solution, plain))
    firm = ~other.solution.singular & (own > 0)
    ratios = np.sqrt(np.where(plain.singular, 0.0, theirs)[firm] / own[firm])
    gap = abs(ratios - 1).max(initial=solution.mc_error)
    return other._replace(solution=other.solution._replace(mc_error=float(gap)))


def analyse(
    marginal: Marginal, free: np.ndarray, rng: Rng, goal: Goal, only_if_near: bool = False
) -> Analysis:
    """``only_if_near`` spares the draws that would only confirm that a step is due."""
    joint, directions = marginal.joint, directions_of(marginal, free, rng)
    if not directions.basis.size:
        nothing = Information(np.zeros((1, 0, 0)), np.zeros((1, 0)), np.zeros(0))
        return Analysis.of(marginal, directions, nothing, [])
    if has_network(marginal) and not directions.reported and isinstance(marginal, Computed):
        return by_score_squares(marginal, directions)  # no standard error rests on it
    penalties = penalties_of(marginal, directions.basis)

    def variance_reduced(found: Information) -> Information:
        if not (penalties and found.moving and joint.packing.num_units > 1):
            return found
        return _blended(found, with_score_squares(found, marginal, directions.basis, penalties))

    # The base of a learned density is weakly identified, so that its errors are costly to refine.
    slack = 3 if directions.has_nuisances else 1
    is_judged = not (has_network(marginal) and directions.reported)  # the nuisance params' gradient

    def rule(found: Information, *spent: float) -> Literal["matrix", "gradient"] | None:
        solution = Analysis.of(marginal, directions, variance_reduced(found), penalties).solution
        far = (solution.remaining - 2 * solution.noise > SETTLED_BY_NEWTON.estimates).any()
        if only_if_near and (far or solution.nuisance_gain > 0.1) and solution.mc_error < _USABLE:
            return None
        # More draws may show that a direction is not flat after all.
        doubt = (2 if joint.structure.pattern is None else 4) * bool(solution.singular.any())
        noise = float(solution.noise.max(initial=solution.nuisance_noise / 2 * is_judged))
        shortfalls = (
            max(solution.mc_error / goal.errors / slack, doubt * (not solution.absorbed)),
            noise / goal.estimates / slack,
        )
        matrix, gradient = (
            x > 1 and 2 * work < _WORK * goal.effort * (1 if x > acceptable else _CHEAP)
            for x, acceptable, work in zip(shortfalls, _ACCEPTABLE, spent, strict=True)
        )
        # The gradient comes first, since it may yet show that a step is due.
        return (
            "gradient" if gradient and solution.mc_error < _USABLE else "matrix" if matrix else None
        )

    observed = marginal.information(directions, rng, rule)
    found = Analysis.of(marginal, directions, variance_reduced(observed), penalties)
    if found.information is not observed:  # BHHH is steady, but may be far from the truth
        error = max(found.solution.mc_error, _solve(observed, directions).mc_error)
        return found._replace(solution=found.solution._replace(mc_error=error))
    if only_if_near and found.is_beyond(SETTLED_BY_NEWTON):
        return found
    return _by_squares_if_lost(_by_chains_if_better(found, goal, rule))
