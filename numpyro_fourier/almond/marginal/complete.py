"""The complete-data information, which is quick to measure and gives each param a unit."""

from typing import NamedTuple, cast

import numpy as np

from numpyro_fourier.almond.backend import finite
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc import curvature
from numpyro_fourier.almond.mcmc.draws import Chains
from numpyro_fourier.almond.mcmc.preconditioners import Gaussian, gaussian, precondition

_LEAST_STEP, _LEAST_SHARE = 1e-6, 1e-3  # of a standard error and of a param, if every score is zero
_NOISELESS = 1e-6  # how much further a curvature may cancel, if only float64 rounding is in it
_LINEAR = 0.3  # complete-data standard errors, over which an ordinary curvature hardly changes
_WEIGHT_STEP = 1.0  # over which a network bends, even if a weight's curvature cancels by chance


class Complete(NamedTuple):
    """In the coordinates of a basis."""

    plain: np.ndarray
    shifted: np.ndarray  # with the latents following the params, and so nearer to the observed
    extra: np.ndarray  # for its diagonal, where a kink or a logarithm shows too little curvature
    scale: np.ndarray  # the root of that diagonal
    linear: np.ndarray  # for each coordinate, a step over which the curvature hardly changes
    network: np.ndarray  # the rows of the basis that are a network's weights
    shift: np.ndarray = np.zeros(0)  # (coordinates, units, dim): how the latents follow
    about: Gaussian = cast(Gaussian, None)

    @staticmethod
    def from_scores(plain: np.ndarray, observed: np.ndarray, bounded: np.ndarray) -> "Complete":
        """From the outer products of the scores, given the latents and without them."""
        scale = curvature.diagonal_scale(plain.diagonal() + bounded)
        return Complete(plain, observed, 1.0 * bounded, scale, _LINEAR / scale, plain[:0])

    def longest(self, axes: np.ndarray) -> np.ndarray:
        """For each column, the longest multiple of it that suits a finite difference."""
        limit = _WEIGHT_STEP / abs(self.network @ axes).max(0, initial=0.0)
        return np.minimum((self.linear[:, None] / abs(axes)).min(0), limit)


def complete_information(
    chains: Chains, basis: np.ndarray, bounded: np.ndarray, noiseless: bool = False
) -> Complete:
    """At the chains as they stand. A large unit's precision is taken from their tuning."""
    joint, theta, z, tuning = chains
    structure, weights, large = joint.structure, chains.weights, joint.structure.pattern is not None
    known = tuning.precision if large else None
    hessian = curvature.measure(joint, theta, z, basis.T, weights, known)
    about = chains.gaussian
    if z.size and not large:  # from the same chains as the mixed derivatives, so that noise cancels
        factor = precondition(structure, hessian.precision, tuning.squares, tuning.spread)
        about = gaussian(structure, factor)
    shift = finite(about.solve(hessian.cross)) if z.size else hessian.cross
    if joint.sites.has_series and joint.packing.dim > 1:
        # Such posteriors are far from concave, so a unit's precision may be singular by chance.
        shift = np.zeros_like(shift)
    gained, paid = curvature.shift_terms(joint, hessian, shift, weights)
    found = assembled(joint, theta, basis, bounded, hessian, gained + gained.T - paid, noiseless)
    return found._replace(shift=shift, about=about)


def assembled(
    joint: Joint,
    theta: np.ndarray,
    basis: np.ndarray,
    bounded: np.ndarray,
    hessian: curvature.Hessian,
    missing: np.ndarray,
    noiseless: bool = False,
) -> Complete:
    """``missing`` is the information that is lost as the latents follow the params."""
    plain = finite(hessian.information @ basis)
    shifted = finite(plain - missing)
    floor = abs(plain.diagonal()) * (_NOISELESS if noiseless else 1.0)
    extra, scale = curvature.natural_scale(shifted, hessian, floor, bounded)
    # Where rows are nearly saturated, the curvature changes within a small part of a unit.
    linear = 3 * np.sqrt(np.nan_to_num(hessian.squares / abs(plain.diagonal()), nan=1.0))
    network = basis[joint.programs.space.marks(lambda site: site.module)]
    # Under separation even a tiny share of a standard error is far more than the param itself.
    least = np.minimum(_LEAST_STEP / scale, _LEAST_SHARE * (1 + abs(theta @ basis)))
    linear = np.maximum(0.1 * linear / scale, least)
    return Complete(plain, (shifted + shifted.T) / 2, extra, scale, linear, network)
