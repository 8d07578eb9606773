"""From the observed information to a covariance and a Newton step, where those exist."""

import math
from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import epsilon

# Less information than this about a logarithm or logit leaves it free by a factor of e^2.
_FLAT = 0.25
# Without Monte Carlo error a weak maximum can be told from a boundary, unless it is within a
# fortieth of a standard error of that.
_FLAT_IF_COMPUTED = 0.0025
_OWN_SHARE = 0.1  # of that, which a weak maximum must keep when the other params follow it
# Towards a boundary, Newton's step in a logarithm stays above this while its gain vanishes.
_OUTWARD = 0.35
_ROUNDING = 45  # times epsilon: the least eigenvalue that a matrix of unit diagonal can show
_LONGEST = 2.0  # step in a logarithm or logit
_TILT = 0.1  # a slope, in natural units, at which a direction without curvature is not flat
_DOUBT_SHARE = 0.1  # of a tolerance that `_FLAT` makes up, below which noise or rounding set it


class Solution(NamedTuple):
    """In the coordinates of the basis. Masks are for the reported ones, which come first."""

    covariance: np.ndarray  # zero in directions that are singular or at a boundary
    boundary: np.ndarray
    singular: np.ndarray
    absorbed: bool  # nothing would be singular if the nuisance params were held fixed
    rank: int
    least: float  # eigenvalue that counts as firm, in natural units
    mc_error: float  # the largest relative Monte Carlo error of a standard error
    step: np.ndarray  # Newton's
    gain: float  # the nats that it promises
    remaining: np.ndarray  # that step in standard errors
    noise: np.ndarray  # its Monte Carlo error
    nuisance_gain: float  # nats that the nuisance params have still to gain, beyond the noise
    nuisance_noise: float
    suspects: np.ndarray  # steps that may gain, where it curves upwards or slopes without curving
    flat: np.ndarray  # rows of singular directions, each as long as its standard error at least is


def _spectrum(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean matrix's eigenvalues, their Monte Carlo errors, and its eigenvectors."""
    values, vectors = np.linalg.eigh(samples.mean(0))
    return values, _error((samples @ vectors * vectors).sum(1)), vectors


def _error(samples: np.ndarray) -> np.ndarray:
    if len(samples) == 1:
        return np.zeros_like(samples[0])
    return samples.std(0, ddof=1) / math.sqrt(len(samples))


def solve(
    matrix: np.ndarray,
    gradient: np.ndarray,
    scale: np.ndarray,
    bounded: np.ndarray,
    floor: float = 0.0,
    computed: bool = False,
) -> Solution:
    """Invert estimates of the information. ``bounded`` has an entry for each reported coordinate.

    Eigenvalues are in units of ``scale``, and those below ``floor`` count as zero.
    """
    count, rounding = len(bounded), _ROUNDING * epsilon()
    matrix, gradient = matrix / np.outer(scale, scale), gradient / scale

    # Profile out the nuisance params. A direction lost in noise is treated as no flatter than it.
    values, noise, vectors = _spectrum(matrix[:, count:, count:])
    upward = values < -6 * noise - rounding**0.5
    suspects = [np.r_[np.zeros(count), x] for x in (vectors / np.sqrt(abs(values))).T[upward]]
    values = np.maximum(abs(values), 2 * noise + rounding**0.5)
    held = vectors / values @ vectors.T
    slopes = gradient[:, count:] @ vectors
    nuisance_noise = np.sum(_error(slopes) ** 2 / values) / 2
    nuisance_gain = np.sum(slopes.mean(0) ** 2 / values) / 2 - 3 * nuisance_noise
    lift = np.vstack([np.eye(count), -held @ matrix.mean(0)[count:, :count]])
    profile = matrix[:, :count, :count] + lift[count:].T @ matrix[:, count:, :count] * 2
    profile = (profile + profile.mT) / 2 - lift[count:].T @ matrix.mean(0)[count:, :count]
    lifted, unit = gradient @ lift, scale[:count]

    own, slope = np.diag(profile.mean(0)) * unit**2, lifted.mean(0) * unit
    outward = np.where(abs(slope) < 1, abs(slope) / _OUTWARD, 0)
    noise = _error(profile.diagonal(axis1=1, axis2=2)) * unit**2
    flat = np.minimum((_FLAT_IF_COMPUTED if computed else _FLAT) + 3 * noise, _FLAT)
    boundary = bounded & (own < np.maximum(flat, outward))
    boundary &= np.diag(matrix.mean(0))[:count] * unit**2 < np.maximum(_FLAT, 3 * abs(slope))
    free, ridge = ~boundary, flat - computed * (1 - _OWN_SHARE) * _FLAT_IF_COMPUTED

    def resolve(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values, noise, vectors = _spectrum(samples[:, free][:, :, free])
        # Along a curved ridge, what is left of the gradient passes for curvature.
        doubt = (bounded * (ridge + 2 * np.minimum(abs(slope), 1)) / unit**2)[free] @ vectors**2
        return (
            values,
            np.maximum(3 * noise + doubt + rounding, floor),
            np.eye(count)[:, free] @ vectors,
        )

    absorbed = np.greater(*resolve(matrix[:, :count, :count])[:2]).all()
    values, tolerance, vectors = resolve(profile)
    firm = values > tolerance
    # However noisy its estimate, a direction has no more information than complete data would give.
    tolerance = np.minimum(tolerance, 1.0)
    inverse = vectors[:, firm] / values[firm] @ vectors[:, firm].T
    # A param is unidentified if the flat directions could well add to its variance.
    loading, variance = vectors[:, ~firm] ** 2, np.diag(inverse)
    singular = (loading @ (1 / tolerance[~firm]) > 0.1 * variance) & (loading.sum(1) > 1e-4)
    slopes = lifted @ vectors
    tilted = abs(slopes.mean(0)) > 4 * _error(slopes) + _TILT * np.sqrt(tolerance)
    reach = np.where(slopes.mean(0) < 0, -1, 1) / np.sqrt(np.clip(abs(values), tolerance, 1.0))
    # Flat directions are usual beside nuisance params. Any other may only seem flat through noise.
    doubted = tilted | (values < -tolerance) | (count == len(scale))
    suspects += list((lift @ vectors * reach).T[~firm & doubted])

    covariance = lift @ inverse @ lift.T
    covariance[count:, count:] += held
    variance = np.where(variance > 0, variance, np.inf)
    changes = (inverse @ profile * inverse).sum(2) / variance / 2
    steps = lifted @ inverse / np.sqrt(variance)
    remaining, noise, step = (
        abs(steps.mean(0)),
        _error(steps),
        covariance @ gradient.mean(0) / scale,
    )

    # Short of a weak maximum, a logarithm's curvature is in doubt because of its slope. It is at
    # most the tolerance, so a step under that is not too long, nor its standard errors too many.
    doubt = (bounded * _FLAT / unit**2) @ vectors**2
    short = ~firm & tilted & (doubt > _DOUBT_SHARE * tolerance) & (count == len(scale))
    spread = vectors[:, short] / tolerance[short] @ vectors[:, short].T
    onward = spread @ lifted.mean(0)
    step[:count] += onward / unit
    remaining += abs(onward) / np.sqrt(np.maximum((inverse + spread).diagonal(), 1e-300))
    gain = step @ (gradient.mean(0) * scale) / 2

    # Towards a boundary the likelihood is exponential, and Newton's step gains only part of it.
    sure = np.maximum(abs(slope) - 2 * _error(lifted) * unit, 0.0)
    ratio = np.minimum(sure / np.maximum(abs(own), 1e-300), 1.0)
    remaining = np.where(boundary, np.sqrt(2 * sure * ratio), remaining)
    stride = np.sign(slope) * ratio * np.where(ratio > _OUTWARD, 3, 1)
    step[:count] += np.where(boundary & (remaining > 0.03), np.clip(stride, -_LONGEST, _LONGEST), 0)
    step /= max(1.0, abs(step[:count][bounded]).max(initial=0.0) / _LONGEST)
    return Solution(
        covariance / np.outer(scale, scale),
        boundary,
        singular,
        bool(absorbed),
        len(scale) - int(np.sum(~firm)),
        float(values[firm].min(initial=np.inf)),
        float(np.max(_error(changes)[~singular], initial=0.0)),
        step,
        float(gain + np.sum(remaining[boundary] ** 2) / 2),
        remaining,
        noise,
        float(nuisance_gain),
        float(nuisance_noise),
        np.reshape(suspects, (len(suspects), len(scale))) / scale,
        (lift @ vectors[:, ~firm] / np.sqrt(tolerance[~firm])).T / scale,
    )
