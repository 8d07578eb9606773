"""How the latents shift and stretch with the params, so that their posterior keeps its form."""

from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import finite
from numpyro_fourier.almond.marginal.complete import complete_information
from numpyro_fourier.almond.mcmc import curvature
from numpyro_fourier.almond.mcmc.draws import Chains, has_narrow_modes
from numpyro_fourier.almond.mcmc.preconditioners import (
    Gaussian,
    Sparse,
    has_matrix,
    times,
)

_NUDGE = 1e-2  # of a direction's step, over which a Hessian changes linearly
_LOG_STEP = 0.04  # in a logarithm or logit, over which a difference overstates curvature by 0.1%
_MATRIX_NUMBERS, _PILOT_NUMBERS = 2**25, 2**24
_MAX_STRETCHED = 32  # directions, each of which costs a Hessian
_LEAST_PILOT, _MOST_PILOT = 16, 32  # draws from which to fit two coefficients for each unit


class Transport(NamedTuple):
    """Along direction j, z moves at ``shift[j] + gain[j] * H^-1 change[j] (z - centre)``.

    Arrays of draws are (n, units, dim), and results have the directions on a further first axis.
    """

    axes: np.ndarray  # (coordinates, directions): the directions, in the caller's coordinates
    scale: np.ndarray  # for each coordinate, the root of its complete-data information
    steps: np.ndarray  # along each direction, short enough for a finite difference
    about: Gaussian  # with precision H
    centre: np.ndarray
    shift: np.ndarray
    change: np.ndarray  # of H, or nothing where the latents only shift
    gain: np.ndarray  # (directions, units, 1)
    traces: np.ndarray  # (directions, units), of H^-1 change

    @property
    def back(self) -> np.ndarray:
        """The inverse of the axes."""
        return self.axes.T * self.scale**2

    def _changes(self, x: np.ndarray) -> np.ndarray:
        pattern = self.about.pattern if isinstance(self.about, Sparse) else None
        if self.change.shape[-1] == 1:
            return self.gain[:, None] * self.change[:, None] * x
        return self.gain[:, None] * np.array([times(pattern, h, x) for h in self.change])

    def velocity(self, z: np.ndarray) -> np.ndarray:
        if not self.change.size:
            return np.broadcast_to(self.shift[:, None], (len(self.shift), *z.shape))
        return self.shift[:, None] + self.about.solve(self._changes(z - self.centre))

    def transposed(self, grad_z: np.ndarray) -> np.ndarray:
        """A gradient times the derivative of each velocity in z."""
        if not self.change.size:
            return np.zeros((len(self.shift), *grad_z.shape))
        return self._changes(self.about.solve(grad_z))

    def controls(self, z: np.ndarray, grad_z: np.ndarray) -> np.ndarray:
        """What the motion adds to each unit's score. By Stein's identity it has mean zero."""
        found = np.einsum("pud,nud->pnu", self.shift, grad_z)
        stretch = np.einsum("pnud,nud->pnu", self.transposed(grad_z), z - self.centre)
        return found + stretch + (self.gain[..., 0] * self.traces)[:, None]

    def carried(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Each draw after its own row of distances along the directions, to first order."""
        z, offset = z + np.tensordot(x, self.shift, 1), z - self.centre
        if not self.change.size:
            return z
        return z + self.about.solve(np.einsum("np,pnud->nud", x, self._changes(offset)))

    def pulled(self, x: np.ndarray, grad_z: np.ndarray) -> np.ndarray:
        """The gradient in z, from that at ``carried(x, z)``."""
        return grad_z + np.einsum("np,pnud->nud", x, self.transposed(grad_z))


def fit_transport(
    chains: Chains, basis: np.ndarray, bounded: np.ndarray, pilot: np.ndarray
) -> Transport:
    """For the params' span ``basis``, from ``pilot`` draws."""
    joint, theta, z, tuning = chains
    structure, weights, (_, units, dim) = joint.structure, chains.weights, z.shape
    usable, centre = structure.smooth and has_matrix(structure), pilot.mean(0)
    if usable and dim > 1:
        # A Newton step removes the noise in the mean, and mirrored draws that in the derivatives.
        centre = centre + chains.gaussian.solve(finite(joint.evaluate(theta, pilot).grad_z).mean(0))
        z = np.concatenate([pilot[[0, -1]], 2 * centre - pilot[[0, -1]]])
        z = z if len(curvature.chains_needed(joint, z)) == len(z) else centre[None]
    found = complete_information(chains._replace(position=z), basis, bounded)
    about, scale = found.about, found.scale

    # Along eigenvectors, the error of a finite difference cannot swamp a small eigenvalue.
    values, vectors = np.linalg.eigh(found.shifted / np.outer(scale, scale))
    axes = vectors / scale[:, None]
    # Longer steps, which many latents allow, see a kink such as Laplace's with less noise.
    steps = min(0.5, 0.1 * max(1, z[0].size) ** 0.25) / np.sqrt(np.maximum(abs(values), 1))
    steps = np.minimum(steps, abs(np.einsum("ip,ij,jp->p", axes, found.plain, axes)) ** -0.5)
    steps = np.minimum(steps, found.longest(axes))
    steps = np.minimum(steps, _LOG_STEP / abs(axes[bounded]).max(0, initial=0.0))
    shift, count = np.tensordot(axes.T, found.shift, 1), len(steps)
    rest = (np.zeros(0), np.ones((count, units, 1)), np.zeros((count, units)))
    moving = Transport(axes, scale, steps, about, centre, shift, *rest)
    # A stretch fitted within one narrow mode would be absurd in another.
    if not usable or has_narrow_modes(chains):
        return moving
    pilot = pilot[: min(_MOST_PILOT, _PILOT_NUMBERS // shift.size)]
    if dim == 1 and len(pilot) >= _LEAST_PILOT:  # the regression finds the sizes of both parts
        ones = np.ones_like(shift)
        moving = moving._replace(shift=ones, change=ones, traces=about.solve(ones)[..., 0])
    elif count <= _MAX_STRETCHED and count * tuning.precision.size <= _MATRIX_NUMBERS:
        moving = _stretched(chains, moving, basis @ axes, weights)
    return _regressed(chains, moving, basis @ axes, pilot) if len(pilot) >= _LEAST_PILOT else moving


def _stretched(
    chains: Chains, moving: Transport, directions: np.ndarray, weights: np.ndarray
) -> Transport:
    """With the stretch that matches the change in each unit's covariance."""
    joint, about, z = chains.joint, moving.about, moving.centre[None]

    def precision(j: int, x: float) -> np.ndarray:
        at = (chains.theta + x * directions[:, j], z + x * moving.shift[j])
        return curvature.measure(joint, *at, np.zeros((0, 0)), weights).precision

    base, nudges = precision(0, 0.0), _NUDGE * moving.steps
    change = finite(np.array([(base - precision(j, x)) / (2 * x) for j, x in enumerate(nudges)]))
    traces = np.array([about.trace_of_solve(matrix) for matrix in change])
    usable = np.isfinite(traces).all(1).reshape(-1, *[1] * base.ndim)
    return moving._replace(change=change * usable, traces=finite(traces))


def _regressed(
    chains: Chains, moving: Transport, directions: np.ndarray, z: np.ndarray
) -> Transport:
    """Scale each unit's shift and stretch to leave the least variance in its score."""
    joint, theta = chains.joint, chains.theta
    grad_z = joint.evaluate(theta, z).grad_z
    score = joint.derivative(theta, z, directions.T, np.zeros_like(moving.shift)).units
    a = np.einsum("pud,nud->pnu", moving.shift, grad_z)
    b = moving.controls(z, grad_z) - a
    a, b, score = (finite(x - x.mean(1, keepdims=True)) for x in (a, b, score))
    pairs = ((a, a), (a, b), (b, b), (a, score), (b, score))
    aa, ab, bb, a_score, b_score = (np.einsum("pnu,pnu->pu", *pair) for pair in pairs)
    aa, bb = (np.where(x > 0, x, 1.0) * (1 + 1e-9) for x in (aa, bb))  # they may be collinear
    first = finite((ab * b_score - bb * a_score) / (aa * bb - ab**2))
    second = finite((ab * a_score - aa * b_score) / (aa * bb - ab**2))
    return moving._replace(shift=first[..., None] * moving.shift, gain=second[..., None])
