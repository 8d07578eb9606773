"""From the observed information to standard errors, and to a verdict on convergence."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from numpyro_fourier.almond import optimiser
from numpyro_fourier.almond.arguments import compiled
from numpyro_fourier.almond.information import Estimator, Information, along
from numpyro_fourier.almond.posterior import Posterior
from numpyro_fourier.almond.sites import Params, constrain
from numpyro_fourier.almond.target import Target

MAX_REPORTED = 1024
_MAX_NUISANCE, _SUBSPACE = 128, 32
# Less information than this about a logarithm or logit leaves it free by a factor of e^2.
_FLAT = 0.25


class Solution(NamedTuple):
    """What the information says of the reported params, in unconstrained space."""

    covariance: np.ndarray  # zero in the rows of those at a boundary
    boundary: np.ndarray
    singular: np.ndarray
    absorbed: bool  # nothing would be singular if the nuisance params were held fixed
    mc_error: float  # the largest relative Monte Carlo error of a standard error
    remaining: np.ndarray  # the Newton step still to go in standard errors, beyond its noise
    resolution: float  # the largest Monte Carlo error of that
    nuisance_gain: float  # nats that the nuisance params have still to gain, beyond the noise
    saddle: bool  # the likelihood curves upwards, or slopes where it is flat
    degrees_of_freedom: float


def _spectrum(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean matrix's eigenvalues, their Monte Carlo errors, and its eigenvectors."""
    values, vectors = np.linalg.eigh(samples.mean(0))
    return values, _error(np.einsum("pi,cpq,qi->ci", vectors, samples, vectors)), vectors


def _error(samples: np.ndarray) -> np.ndarray:
    if len(samples) == 1:
        return np.zeros_like(samples[0])
    return samples.std(0, ddof=1) / math.sqrt(len(samples))


def solve(
    information: Information, is_bounded: np.ndarray, penalty: np.ndarray, rounding: float
) -> Solution:
    """Invert the information where that is possible. The reported directions come first."""
    scale, count = information.scale, len(is_bounded)
    matrix, gradient = information.matrix / np.outer(scale, scale), information.gradient / scale

    # Profile out the nuisance params. A direction lost in noise is treated as no flatter than it.
    values, noise, vectors = _spectrum(matrix[:, count:, count:])
    values = np.maximum(np.abs(values), 2 * noise + rounding)
    held = vectors / values @ vectors.T
    slopes = gradient[:, count:] @ vectors
    gain = np.sum((slopes.mean(0) ** 2 - 3 * _error(slopes) ** 2) / values) / 2
    lift = np.vstack([np.eye(count), -held @ matrix.mean(0)[count:, :count]])
    nuisance = np.zeros_like(matrix[0])
    nuisance[count:, count:] = held
    profile = matrix[:, :count, :count] + lift[count:].T @ matrix[:, count:, :count] * 2
    profile = (profile + profile.mT) / 2 - lift[count:].T @ matrix.mean(0)[count:, :count]
    gradient, unit = gradient @ lift, scale[:count]

    # Near a boundary, Newton's step in a logarithm stays large while the gain in it vanishes.
    own, slope = np.diag(profile.mean(0)) * unit**2, np.abs(gradient.mean(0)) * unit
    boundary = is_bounded & (own < np.maximum(_FLAT, np.where(slope < 1, slope / 0.35, 0)))
    boundary &= np.diag(matrix.mean(0))[:count] * unit**2 < np.maximum(_FLAT, 3 * slope)
    free = ~boundary

    def resolve(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values, noise, vectors = _spectrum(samples[:, free][:, :, free])
        # Along a curved ridge, what is left of the gradient passes for curvature.
        doubt = (is_bounded * (_FLAT + 2 * slope) / unit**2)[free] @ vectors**2
        return values, 3 * noise + doubt + rounding, vectors

    absorbed = np.greater(*resolve(matrix[:, :count, :count])[:2]).all()
    values, tolerance, vectors = resolve(profile)
    firm = values > tolerance
    inverse = np.zeros((count, count))
    inverse[np.ix_(free, free)] = vectors[:, firm] / values[firm] @ vectors[:, firm].T
    variance = np.diag(inverse)
    singular = np.zeros(count, bool)
    # A param is unidentified if the flat directions could well add to its variance.
    loading = vectors[:, ~firm] ** 2
    singular[free] = (loading @ (1 / tolerance[~firm]) > 0.1 * variance[free]) & (
        loading.sum(1) > 1e-4
    )
    slopes = gradient[:, free] @ vectors[:, ~firm]
    tilted = np.abs(slopes.mean(0)) > 0.1 + 4 * _error(slopes)
    saddle = tilted.any() or (values < -2 * tolerance).any() or (slope[boundary] > 1).any()

    variance = np.where(variance > 0, variance, np.inf)
    changes = np.einsum("pi,cij,jp->cp", inverse, profile, inverse) / variance / 2
    steps = gradient @ inverse / np.sqrt(variance)
    whole = nuisance + lift @ inverse @ lift.T
    return Solution(
        inverse / np.outer(unit, unit),
        boundary,
        singular,
        bool(absorbed),
        float(np.max(_error(changes)[~singular], initial=0.0)),
        np.maximum(np.abs(steps.mean(0)) - 2 * _error(steps), 0.0),
        float(np.max(_error(steps), initial=0.0)),
        float(gain),
        bool(saddle),
        float(len(scale) - np.sum(whole * penalty / np.outer(scale, scale))),
    )


@compiled
def _random_scores(target: Target, theta: Params, z: jax.Array, key: jax.Array) -> jax.Array:
    """The terms' gradients summed with random signs: a draw whose covariance is the information."""

    def signed(theta: Params) -> tuple[jax.Array, None]:
        terms = ravel_pytree(target.parts(theta, z).terms)[0]
        return terms @ jax.random.rademacher(key, terms.shape, terms.dtype), None

    return ravel_pytree(target.gradient(signed)(theta)[0])[0]


@compiled
def _penalty_hessian(target: Target, theta: Params, basis: jax.Array, z: jax.Array) -> jax.Array:
    def penalty(x: jax.Array) -> Any:
        terms = target.parts(along(theta, basis)(x), z).terms
        return -sum(terms[s.name].sum() for s in target.outline.sites if s.kind == "penalty")

    return jax.jacfwd(jax.jacfwd(penalty))(jnp.zeros(basis.shape[1]))


@compiled
def _reported(target: Target, theta: Params, *, names: tuple[str, ...]) -> tuple[jax.Array, ...]:
    x, params_at = optimiser.flatten(theta, names)
    jacobian = jax.jacfwd(lambda x: constrained_at(target, params_at(x), names))(x)
    return jacobian, optimiser.bounded(target.constraints, theta, names)


def constrained_at(target: Target, theta: Params, names: tuple[str, ...]) -> jax.Array:
    return optimiser.flatten(constrain(target.constraints, theta), names)[0]


class Uncertainty:
    """Standard errors in constrained space, of the params that are not nuisances."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior
        target, theta, sites = posterior.target, posterior.theta, posterior.outline.params
        self.sites = tuple(sorted(site.name for site in sites if not site.nuisance))
        marks = [np.full(site.size, not site.nuisance) for site in sorted(sites)]
        reported = np.hstack([np.zeros(0, bool), *marks])
        if reported.sum() > MAX_REPORTED:
            raise ValueError(
                f"The model has {reported.sum()} params, and standard errors are limited to "
                f"{MAX_REPORTED}. Mark large ones with numpyro.param(..., nuisance=True)."
            )
        self.jacobian, is_bounded = np.zeros((0, 0)), np.zeros(0, bool)
        if reported.any():
            self.jacobian, is_bounded = jax.device_get(_reported(target, theta, names=self.sites))
        self.projected = (~reported).sum() > _MAX_NUISANCE
        nuisance = self._subspace(~reported) if self.projected else _columns(~reported)
        self.basis = np.hstack([_columns(reported), nuisance])
        size = self.basis.shape[1]
        penalty = np.zeros((size, size))
        if posterior.outline.penalised and size:
            found = _penalty_hessian(target, theta, jnp.asarray(self.basis), posterior.position[0])
            penalty = np.asarray(found, float)
        rounding = 3 * float(jnp.finfo(posterior.position.dtype).eps) ** 0.75
        estimator = Estimator(posterior, self.basis, np.pad(is_bounded, (0, nuisance.shape[1])))
        nothing = Information(np.zeros((1, 0, 0)), np.zeros((1, 0)), np.zeros(0))
        for information in estimator.estimates() if size else [nothing]:
            if not np.isfinite(information.matrix).all():
                raise FloatingPointError(
                    "The model's derivatives are not finite near these params, so they have no "
                    "standard errors. Check that every scale has a positive constraint."
                )
            self.solution = solve(information, is_bounded, penalty, rounding)
            doubtful = self.solution.singular.any() or self.solution.boundary.any()
            if self.solution.mc_error < 0.007 and self.solution.resolution < 0.1 and not doubtful:
                break

        self.constrained = constrain(target.constraints, theta)
        self.names = [
            f"{name}{jax.tree_util.keystr(path)}{list(index) if index else ''}"
            for name in self.sites
            for path, leaf in jax.tree_util.tree_leaves_with_path(self.constrained[name])
            for index in np.ndindex(leaf.shape)
        ]
        self.boundary = self._entries(self.solution.boundary)
        self.singular = self._entries(self.solution.singular)
        self.covariance = self.jacobian @ self.solution.covariance @ self.jacobian.T
        unknown = self.boundary | self.singular
        self.covariance[unknown], self.covariance[:, unknown] = np.nan, np.nan
        self.errors = np.sqrt(np.diag(self.covariance))

    def _entries(self, coordinates: np.ndarray) -> np.ndarray:
        """The entries of the constrained params that these unconstrained coordinates move."""
        return (self.jacobian[:, coordinates] != 0).any(1)

    def listed(self, entries: np.ndarray) -> str:
        names = [name for name, chosen in zip(self.names, entries, strict=True) if chosen]
        return ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")

    def _subspace(self, nuisance: np.ndarray) -> np.ndarray:
        """The directions in a network's weights to which the data are most sensitive."""
        posterior = self.posterior
        draws = (z for block, n in posterior.blocks(8) for z in block.position[:n, :4])
        found = [
            _random_scores(posterior.target, posterior.theta, z, posterior.key())
            for chains in draws
            for z in chains
            for _ in range(4)
        ]
        scores = np.nan_to_num(np.array(found, float)) * nuisance
        return np.linalg.svd(scores, full_matrices=False)[2][:_SUBSPACE].T * nuisance[:, None]

    def as_params(self) -> dict[str, Any]:
        """The errors in the shape of the params, with None for a nuisance."""
        unravel = ravel_pytree({name: self.constrained[name] for name in self.sites})[1]
        errors = unravel(jnp.asarray(self.errors, float))
        return {site.name: errors.get(site.name) for site in self.posterior.outline.params}

    def caveats(self) -> list[str]:
        """Why some errors are missing or rough."""
        found = []
        if self.boundary.any():
            found.append(
                f"At a boundary, and so without a standard error: {self.listed(self.boundary)}. "
                "The other errors take that as fixed. A variance of zero means that the model "
                "without that effect fits as well."
            )
        if self.singular.any() and not self.solution.absorbed:
            found.append(
                "The information matrix is singular, so these have no standard error: "
                f"{self.listed(self.singular)}. Either the fit has not converged, or the data "
                "cannot tell them apart, and one should be fixed or removed."
            )
        if self.solution.mc_error > 0.05:
            found.append(
                f"The standard errors have a Monte Carlo error of {self.solution.mc_error:.0%}. "
                "Raise num_chains, or average over several keys."
            )
        return found

    def notes(self) -> list[str]:
        """Why errors are missing although nothing is amiss."""
        if not (self.singular.any() and self.solution.absorbed):
            return []
        return [
            f"The information is singular for {self.listed(self.singular)}, because nuisance "
            "params such as Fourier coefficients can make up for a change there. That is usual "
            "for the base of a learned distribution: interpret the distribution as a whole."
        ]


def _columns(chosen: np.ndarray) -> np.ndarray:
    return (np.arange(len(chosen))[:, None] == np.flatnonzero(chosen)).astype(float)
