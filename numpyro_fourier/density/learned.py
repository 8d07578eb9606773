"""A learned prior that declares all of its own params."""

import math
from functools import partial
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints, transforms
from scipy import special

from numpyro_fourier import global_sites
from numpyro_fourier.density import cube
from numpyro_fourier.density.components import check_standardize, declare_penalty, with_first
from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.density.multivariate import with_moments
from numpyro_fourier.density.spline import CENTRES, SplineTransform
from numpyro_fourier.density.supports import is_decreasing
from numpyro_fourier.density.warped import NUM_RADIAL, SkewedMargins, WarpedNormal

_NUM_FREQS = 12  # more than noisy data resolve, so that the smoothness sets the detail
# The normal score at which the warp's slope starts to level off, so that all moments are finite.
_LEVELS_OFF = 4.0
# The least slope, against 1 at the median. An edge is this soft, so that no value is impossible.
_LEAST_SLOPE = 0.05
# Much past a uniform, the base would grow a spike at each end. Modes are the series' work.
_MOST_BEND = 1.2
# Past this a vector's base is a thinner crescent than noisy data could show, or a rule follow.
_MOST_SKEW = 5.0
# A margin's short tail keeps a tenth of its width, so that no value is impossible.
_MOST_MARGIN_SKEW = 0.9
# Normal scores for a trapezoidal rule, with several to the shortest wave of the series.
_SCORES = np.linspace(-9.0, 9.0, 257)
# For each length of a vector, the highest frequency along an axis, and in a pair of axes. The pairs
# multiply, so theirs falls.
_ORDERS = {2: (5, 5), 3: (5, 3), 4: (4, 3), 5: (4, 2), 6: (4, 2), 7: (4, 2), 8: (4, 2)}
# The imaginary part of a vector's series, whose real part starts at 1. Without it the density would
# vanish along whole curves, which no chain could cross.
_FLOOR = 0.1
# The eigenvalue of a correlation matrix above which its penalty fades. One that acted on all of
# them, as LKJ's does, would bias ordinary correlations by enough to spoil their intervals.
_THIN = 0.2


def _link(support: Any) -> tuple[str, list[transforms.Transform]]:
    """What the link adds to the params' names, and the steps from its scale to the support."""
    named = {"real": (-math.inf, math.inf), "positive": (0.0, math.inf)}
    ends = named.get(support, ()) if isinstance(support, str) else tuple(np.ravel(support))
    if not (len(ends) == 2 and all(isinstance(x, Real) for x in ends) and ends[0] < ends[1]):
        raise ValueError(
            f'`support` is {support!r}. Give "real", "positive", or (low, high) with low < high. '
            "For angles, use fourier_param with `period`."
        )
    low, high = map(float, ends)
    if math.isinf(low) and math.isinf(high):
        return "", []
    if math.isinf(high):
        shift = [transforms.AffineTransform(low, 1.0)] if low else []
        return "log_", [transforms.ExpTransform(), *shift]
    if math.isinf(low):
        return "log_", [transforms.ExpTransform(), transforms.AffineTransform(high, -1.0)]
    return "logit_", [transforms.SigmoidTransform(), transforms.AffineTransform(low, high - low)]


def _warp(skew: Array, tail: Array) -> SplineTransform:
    """The log of its slope is ``skew * z + bend * z^2 / 2`` at the normal score z.

    A bend of 0 gives a log-normal, one of -1 a uniform, and a positive one tails like Student's.
    With a ``tail`` of 0 the bend is that of Wilson and Hilferty's approximation to a gamma.
    """
    z = _LEVELS_OFF * np.tanh(CENTRES / _LEVELS_OFF)
    bend = _MOST_BEND * jnp.tanh((tail - skew**2) / (2 * _MOST_BEND))
    return SplineTransform.with_slopes(_LEAST_SLOPE + jnp.exp(skew * z + bend * z**2 / 2))


def _moments(coefs: Array, warp: SplineTransform) -> tuple[Array, Array]:
    """The mean and sd of the warp of a series on a standard normal."""
    angles = np.pi * np.outer(np.arange(len(coefs)), 2 * special.ndtr(_SCORES) - 1)
    cos, sin = np.cos(angles), np.sin(angles)
    waves = np.stack([np.hstack([cos, -sin]), np.hstack([sin, cos])], 1).reshape(coefs.size, -1)
    parts = jnp.dot(coefs.ravel(), waves, precision="highest").reshape(2, -1)
    weights = (parts**2).sum(0) * np.exp(-(_SCORES**2) / 2)
    # A copy, since JAX remembers the type that an array had under an earlier precision.
    weights, y = weights / weights.sum(), warp(np.array(_SCORES, weights.dtype))
    mean = jnp.sum(weights * y)
    return mean, jnp.sqrt(jnp.sum(weights * (y - mean) ** 2))


def _check_dim(dim: Any) -> None:
    if isinstance(dim, bool) or not isinstance(dim, Integral):
        raise TypeError(f"`dim` must be None or a Python integer, such as 2, not {dim!r}.")
    if int(dim) not in range(1, max(_ORDERS) + 1):
        raise ValueError(
            f"`dim` is {dim}, but learned_prior describes vectors of 1 to {max(_ORDERS)} entries. "
            "For more, use implicit_prior, or learn a prior for a few entries and keep the rest "
            "normal."
        )


def _avoid_singular(name: str, corr_root: Array) -> None:
    """A boundary-avoiding prior in the manner of Chung and others (2015).

    Weak data often put a larger matrix's maximum where it is singular. A prior has no density
    there, and a thin one could gain from the pattern of importance sampling's points. Each
    further dimension gives chance one more way to thin it, and so adds a half to the exponent.
    """
    dim, corr = len(corr_root), jnp.dot(corr_root, corr_root.T, precision="highest")
    widened = jnp.linalg.cholesky((corr + _THIN * np.eye(dim)) / (1 + _THIN))
    cost = dist.Unit((dim - 1) * jnp.log(corr_root.diagonal() / widened.diagonal()).sum())
    global_sites.global_sample(
        f"{name}_corr_penalty", cost, jnp.empty((0,)), is_auxiliary=True, is_penalty=True
    )


def _vector(name: str, prefix: str, dim: int, standardize: bool) -> dist.Distribution:
    mean, sd, corr_root = np.zeros(dim), np.ones(dim), np.eye(dim)
    if not standardize:
        declare = global_sites.global_param
        mean = declare(f"{name}_{prefix}mean", jnp.zeros(dim))
        sd = declare(f"{name}_{prefix}sd", jnp.ones(dim), constraint=constraints.positive)
        corr = declare(f"{name}_{prefix}corr", jnp.eye(dim), constraint=constraints.corr_matrix)
        corr_root = jnp.linalg.cholesky(corr)
        if dim > 2:
            _avoid_singular(name, corr_root)
    root = sd[:, None] * corr_root
    half = cube.axes_and_pairs(dim, *_ORDERS[dim])
    free = global_sites.global_param(f"{name}_coefs", jnp.zeros((len(half), 2)), nuisance=True)
    # Conjugates at the negative frequencies make the series real. It fits as well as a complex one,
    # whose imaginary part changes the density only to second order, and has half the params.
    coefs = jnp.concatenate([with_first(name, free, len(half)), free * np.array([1, -1])])
    coefs = coefs.at[0, 1].set(_FLOOR)
    frequencies = cube.with_negatives(half)
    # Frequencies multiply with their length here, so the penalty must grow faster than on a line.
    cubes = np.linalg.norm(frequencies, axis=1, keepdims=True) ** 3
    declare_penalty(name, jnp.sum(cubes * coefs**2), "auto", True)
    # Beyond a plane the series has too few frequencies to skew the margins of correlated entries.
    sizes = np.r_[np.ones(dim), 1 + np.arange(NUM_RADIAL), np.ones(dim * (dim > 2))]
    shape = global_sites.global_param(f"{name}_base_coefs", jnp.zeros(len(sizes)), nuisance=True)
    declare_penalty(f"{name}_base", jnp.sum((sizes * shape) ** 2), "auto", True, base_of=name)
    if global_sites.is_flat.get():
        return dist.MultivariateNormal(mean, scale_tril=root, validate_args=False)
    bend, radial, skews = jnp.split(shape, [dim, dim + NUM_RADIAL])
    bend, margins = bend / jnp.sqrt(1 + jnp.sum((bend / _MOST_SKEW) ** 2)), None
    if skews.size:  # which the penalty takes to be correlated as the entries are
        skews = _MOST_MARGIN_SKEW * jnp.tanh((corr_root * skews).sum(-1) / _MOST_MARGIN_SKEW)
        margins = SkewedMargins(skews, jnp.asarray(corr_root))
    base = partial(WarpedNormal, skew=bend, radial=radial, margins=margins)
    return with_moments(coefs, frequencies, mean, root, base)


def _scalar(
    name: str, prefix: str, link: list[transforms.Transform], standardize: bool
) -> FourierBasis:
    with jax.ensure_compile_time_eval():
        falls = bool(is_decreasing(link))
    mean, sd = 0.0, 1.0
    if not standardize:
        mean = global_sites.global_param(f"{name}_{prefix}mean", 0.0)
        sd = global_sites.global_param(f"{name}_{prefix}sd", 1.0, constraint=constraints.positive)
    free = global_sites.global_param(f"{name}_coefs", jnp.zeros((_NUM_FREQS, 2)), nuisance=True)
    coefs = with_first(name, free, _NUM_FREQS)
    declare_penalty(name, jnp.sum((np.arange(len(coefs))[:, None] * coefs) ** 2), "auto", True)
    shape = global_sites.global_param(f"{name}_base_coefs", jnp.zeros(2), nuisance=True)
    declare_penalty(f"{name}_base", jnp.sum(shape**2), "auto", True, base_of=name)
    warp = _warp(*shape)
    # Below an upper end the link falls, so on its scale the series runs backwards.
    own_mean, own_sd = _moments(coefs * np.array([1, -1]) if falls else coefs, warp)
    place = transforms.AffineTransform(mean - sd * own_mean / own_sd, sd / own_sd)
    return FourierBasis(coefs, dist.TransformedDistribution(dist.Normal(), [warp, place, *link]))


def learned_prior(
    name: str,
    dim: int | None = None,
    *,
    support: str | tuple[float, float] = "real",
    standardize: bool = False,
) -> Any:
    """Declare a distribution of unknown shape, with nothing to choose, for ALMOND or SVI.

    It is a Fourier series on a warped normal, which has its own skew and tail weight. Both are
    shrunk towards the normal, by as much as :meth:`ALMOND.fit` finds best by evidence. The params
    ``f"{name}_mean"`` and ``f"{name}_sd"`` are the whole distribution's. The nuisance parameters
    ``f"{name}_coefs"`` and ``f"{name}_base_coefs"`` hold its shape.

    For a vector it is a :class:`MultivariateFourierBasis` on a warped multivariate normal. Its
    mean and sd are then vectors, and ``f"{name}_corr"`` is its correlation matrix. From three
    dimensions a weak penalty keeps that matrix from turning singular.

    Args:
        name: The prefix of the sites' names.
        dim: None for a scalar, or the length of a vector, up to 8.
        support: ``"real"``, ``"positive"`` or ``(low, high)``, of which either end may be infinite.
            On a half-line all of this describes the log of the distance from its end, and in an
            interval the logit. The params are then named as in ``f"{name}_log_mean"`` and
            ``f"{name}_logit_sd"``. A vector's entries all have this support.
        standardize: Whether to hold the mean at 0 and the sd at 1, for a model that has its own
            intercept and scale. A vector then has the identity covariance.
    """
    if dim is not None:
        _check_dim(dim)
    prefix, link = _link(support)
    check_standardize(standardize)
    if standardize and link:
        raise ValueError(
            f"A prior with the support {support!r} cannot be shifted to mean 0. Give `support` or "
            "`standardize`, not both."
        )
    if dim is None:
        return _scalar(name, prefix, link, standardize)
    if dim == 1:
        return _scalar(name, prefix, link, standardize).expand([1]).to_event(1)
    joint = _vector(name, prefix, int(dim), standardize)
    return dist.TransformedDistribution(joint, link) if link else joint
