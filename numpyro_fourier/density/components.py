"""Fourier densities with unknown coefficients, for use inside a model."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from numpyro_fourier import global_sites
from numpyro_fourier.density import cube, inputs, vector_bases
from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.density.multivariate import MultivariateFourierBasis, with_moments
from numpyro_fourier.density.series import MAX_NUM_FREQS
from numpyro_fourier.density.standardized import standardized

DEFAULT_SMOOTHNESS = 4.0
_LOG_SD = 2.0
_OFFSET_SD = 3.0


def _checked_smoothness(smoothness: Any, zero_allowed: bool) -> Any:
    """Return a valid smoothness, or None if the caller leaves the choice to us."""
    if isinstance(smoothness, str) and smoothness != "auto":
        raise ValueError(f'`smoothness` is {smoothness!r}. Give a number, "auto" or None.')
    if smoothness is None or isinstance(smoothness, str):
        return None
    smoothness = inputs.as_real(smoothness, "smoothness")
    if np.ndim(smoothness):
        raise ValueError(f"`smoothness` has shape {np.shape(smoothness)}. Give one number.")
    if not (zero_allowed and inputs.is_concrete(smoothness) and float(smoothness) == 0):
        inputs.check_positive(smoothness, "smoothness")
    return smoothness


def _frequencies(num_freqs: int, base_dist: Any) -> np.ndarray:
    """In rows, from zero."""
    order = inputs.check_num_freqs(num_freqs)
    if not vector_bases.is_vector(base_dist):
        return np.arange(order + 1)[:, None]
    dim = vector_bases.shapes(base_dist)[1]
    if (count := 2 * dim * order + dim * (dim - 1) * order * (order - 1)) > MAX_NUM_FREQS:
        raise ValueError(
            f"`num_freqs={order}` gives {count} frequencies in {dim} dimensions, and the limit is "
            f"{MAX_NUM_FREQS}. Most densities need 3 to 5 in two dimensions, and 2 or 3 in more."
        )
    return cube.with_negatives(cube.axes_and_pairs(dim, order, order))


def _sizes(frequencies: np.ndarray) -> np.ndarray:
    """The length of each frequency but zero, as a column."""
    return np.linalg.norm(frequencies[1:], axis=1, keepdims=True).astype(jnp.result_type(float))


def check_standardize(standardize: Any) -> None:
    if not isinstance(standardize, bool | np.bool_):
        raise TypeError(f"`standardize` must be True or False, not {standardize!r}.")


def with_first(name: str, free: Array, num_freqs: int) -> Array:
    """Return the coefficients with a_0 = 1, which fixes the scale and phase that they ignore."""
    if jnp.shape(free) != (num_freqs, 2) or jnp.iscomplexobj(free):
        raise ValueError(
            f"Site '{name}_coefs' was given a value of shape {jnp.shape(free)}, but takes one set "
            f"of real pairs, of shape ({num_freqs}, 2). For posterior draws, use density_draws."
        )
    return jnp.concatenate([jnp.array([[1, 0]], jnp.result_type(free, float)), free])


def declare_penalty(
    name: str, squares: Array, smoothness: Any, standardized: bool, base_of: str | None = None
) -> None:
    """Take half the smoothness times these squares of ``f"{name}_coefs"`` from the log joint.

    ``base_of`` names a series, if these coefficients shape its base.
    """
    given = _checked_smoothness(smoothness, True)
    weight = DEFAULT_SMOOTHNESS if given is None else given
    global_sites.global_sample(
        f"{name}_penalty",
        dist.Unit(-weight / 2 * squares),
        jnp.empty((0,)),
        is_auxiliary=True,
        is_penalty=True,
        series=name,
        smoothness=weight,
        auto_smoothness=isinstance(smoothness, str),
        standardized=standardized,
        base_of=base_of,
    )


def _joint(
    coefs: Array, frequencies: np.ndarray, base_dist: Any, standardize: bool
) -> MultivariateFourierBasis:
    if not standardize:
        return MultivariateFourierBasis(coefs, frequencies, base_dist)
    if not isinstance(base_dist, dist.MultivariateNormal) or base_dist.batch_shape:
        raise ValueError(
            "`standardize=True` mixes a vector's coordinates, so its base must be one "
            "MultivariateNormal. Give that, or leave `standardize` out."
        )
    dim = frequencies.shape[1]
    return with_moments(coefs, frequencies, np.zeros(dim), np.eye(dim))


def _pinned(
    name: str, free: Array, frequencies: np.ndarray, base_dist: Any, period: Any, standardize: bool
) -> Any:
    coefs = with_first(name, free, len(frequencies) - 1)
    check_standardize(standardize)
    if period is None and vector_bases.is_vector(base_dist):
        return _joint(coefs, frequencies, base_dist, standardize)
    if period is None and standardize:
        return standardized(coefs, dist.Normal(0.0, 1.0) if base_dist is None else base_dist)
    if period is None:
        return FourierBasis(coefs, base_dist)
    if standardize:
        raise ValueError("A circle cannot be rescaled. Give `period` or `standardize`, not both.")
    if base_dist is not None:
        raise ValueError("A circle has a uniform base. Give `period` or `base_dist`, not both.")
    return FourierBasis.on_circle(coefs, period)


def fourier_param(
    name: str,
    num_freqs: int,
    base_dist: dist.Distribution | Sequence[dist.Distribution] | None = None,
    *,
    smoothness: ArrayLike | Literal["auto"] | None = None,
    period: ArrayLike | None = None,
    standardize: bool = False,
) -> Any:
    r"""Declare a Fourier density whose coefficients are penalised parameters, for ALMOND or SVI.

    The param ``f"{name}_coefs"``, of shape ``(num_freqs, 2)``, holds :math:`a_1, \dots, a_N`
    and starts at zero, where the density is the base; :math:`a_0` is 1. The factor
    ``f"{name}_penalty"`` takes :math:`\frac{s}{2} \sum_k k^2 |a_k|^2` from the log joint. It
    counts once, even inside plates, masks and row weights.

    It returns a :class:`FourierBasis`, or for a base of vectors a
    :class:`MultivariateFourierBasis`. That has a coefficient for each vector :math:`k` with one or
    two non-zero entries whose sizes sum to at most N, and :math:`k^2` is its squared length.

    Args:
        name: The prefix of the sites' names.
        num_freqs: N, which bounds the detail: the series has at most N peaks.
        base_dist: As for either distribution. Its parameters may be learned too.
        smoothness: :math:`s`; larger keeps the density nearer the base. None means 4.
            ``"auto"`` lets :meth:`ALMOND.fit` choose it by evidence, and means 4 anywhere else.
        period: Gives a density on a circle of this length, in place of ``base_dist``.
        standardize: Whether to shift and scale the density to mean 0 and variance 1, whatever its
            coefficients. The base's own location and scale then have no effect, and
            ``base_dist=None`` means a normal base. A vector gets the identity covariance.
    """
    frequencies = _frequencies(num_freqs, base_dist)
    sizes = _sizes(frequencies)
    free = global_sites.global_param(f"{name}_coefs", jnp.zeros((len(sizes), 2)), nuisance=True)
    density = _pinned(name, free, frequencies, base_dist, period, standardize)
    declare_penalty(name, jnp.sum((sizes * free) ** 2), smoothness, bool(standardize))
    return density


def _sample_smoothness(name: str) -> Array:
    """Draw a log-normal smoothness, as a step between two normal variables."""
    # Sampled as one variable, it makes NUTS at its defaults diverge every few thousand draws. A
    # shared offset leaves the prior as it is, but forms a narrow ridge; NUTS adapts to that with
    # shorter steps, and diverges far less often (see benchmarks/old_faithful.py).
    offset = global_sites.global_sample(f"{name}_smoothness_offset", dist.Normal(0.0, _OFFSET_SD))
    shifted = global_sites.global_sample(f"{name}_smoothness_shifted", dist.Normal(offset, _LOG_SD))
    smoothness = DEFAULT_SMOOTHNESS * jnp.exp(shifted - offset)
    return global_sites.global_deterministic(f"{name}_smoothness", smoothness)


def fourier_sample(
    name: str,
    num_freqs: int,
    base_dist: dist.Distribution | Sequence[dist.Distribution] | None = None,
    *,
    smoothness: ArrayLike | Literal["auto"] | None = None,
    period: ArrayLike | None = None,
    standardize: bool = False,
) -> Any:
    r"""Declare a Fourier density whose coefficients are random, for NUTS.

    The sample site ``f"{name}_coefs"``, of shape ``(num_freqs, 2)``, holds
    :math:`a_1, \dots, a_N`, each part normal with variance :math:`1 / (s k^2)`; :math:`a_0` is 1.
    The sites are global, even inside plates, masks and row weights. Different coefficients can
    give one density, so judge convergence on :func:`density_draws`.

    Args:
        name: The prefix of the sites' names.
        num_freqs: N, which bounds the detail: the series has at most N peaks.
        base_dist: As for :func:`fourier_param`, vectors included. Its parameters may be random too.
        smoothness: :math:`s`; larger keeps the density nearer the base. None or ``"auto"`` gives
            it the prior ``LogNormal(log 4, 2)``, and records it as ``f"{name}_smoothness"``.
        period: Gives a density on a circle of this length, in place of ``base_dist``.
        standardize: As for :func:`fourier_param`.
    """
    frequencies = _frequencies(num_freqs, base_dist)
    given = _checked_smoothness(smoothness, False)
    weight = _sample_smoothness(name) if given is None else given
    sizes = _sizes(frequencies)
    prior = dist.Normal(jnp.zeros((len(sizes), 2)), weight**-0.5 / sizes).to_event(2)
    free = global_sites.global_sample(f"{name}_coefs", prior)
    return _pinned(name, free, frequencies, base_dist, period, standardize)
