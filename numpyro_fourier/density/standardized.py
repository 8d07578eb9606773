"""Shifting and scaling a Fourier density's base, so that the density has mean 0 and variance 1."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy import linalg, stats

from numpyro_fourier.density import inputs, series
from numpyro_fourier.density.distribution import FourierBasis

# Each family at location 0 and scale 1. Its table of moments serves any other location and scale.
_LOCATION_SCALE = {
    dist.Normal: stats.norm,
    dist.Logistic: stats.logistic,
    dist.Laplace: stats.laplace,
    dist.Gumbel: stats.gumbel_r,
}
# A panel holds at most one cycle of the series, which this many nodes integrate to rounding error.
_NODES = 16
# The outermost panel is halved this many times, to follow a quantile function that is unbounded.
_HALVINGS = 60


def wave_moments(family: Any, num_freqs: int) -> np.ndarray:
    """Return the means of ``y^j exp(-2 pi i n G(y))``, for j = 1 and 2 and n = 0 to N."""
    edges = np.linspace(0, 0.5, num_freqs // 2 + 3)[1:]
    edges = np.concatenate([edges[0] * 0.5 ** np.arange(_HALVINGS, 0, -1), edges])
    nodes, weights = series.gauss_legendre(_NODES)
    tails = (edges[:-1, None] + np.diff(edges)[:, None] * nodes).ravel()
    weights = (np.diff(edges)[:, None] * weights).ravel()
    # Less 1, each wave vanishes in both tails, and leaves those to the family's own moments.
    waves = weights[:, None] * np.expm1(-2j * math.pi * np.outer(tails, np.arange(num_freqs + 1)))
    powers = np.array([[1], [2]])
    own = np.array([[family.mean()], [family.var() + family.mean() ** 2]])
    return own + family.ppf(tails) ** powers @ waves + family.isf(tails) ** powers @ waves.conj()


@lru_cache(maxsize=16)
def _table(family: Any, shapes: tuple[float, ...], num_freqs: int) -> np.ndarray:
    """Return two matrices, ``M`` and ``C``, that act on the series' flattened terms ``a``.

    The mean is ``m = a' M a``, and the variance ``|M a - m a|^2 + |C a|^2``. Unlike the second
    moment less ``m^2``, a sum of squares does not cancel when the density is narrow.
    """
    first, second = (linalg.toeplitz(w.conj()) for w in wave_moments(family(*shapes), num_freqs))
    values, vectors = np.linalg.eigh(second - first @ first)
    rest = np.sqrt(np.maximum(values, 0))[:, None] * vectors.conj().T
    one, i = np.eye(2), np.array([[0, -1], [1, 0]])
    return np.stack([np.kron(m.real, one) + np.kron(m.imag, i) for m in (first, rest)])


@jax.jit
def _from_table(table: Array, coefs: Array) -> tuple[Array, Array]:
    """Return the location and scale that standardise the density."""
    terms = series.normalise(coefs).ravel()
    first, rest = jnp.dot(table.astype(terms.dtype), terms, precision="highest")
    mean = jnp.sum(terms * first)
    scale = jax.lax.rsqrt(jnp.sum((first - mean * terms) ** 2 + rest**2))
    return -mean * scale, scale


def _tabulated(base: Any) -> tuple[Any, tuple[float, ...], Callable] | None:
    """Return SciPy's form of a location-scale base, its shapes, and a way to place it anew."""
    kind = type(base)
    if kind is dist.ExpandedDistribution:
        return _tabulated(base.base_dist)
    if kind in _LOCATION_SCALE:
        return _LOCATION_SCALE[kind], (), kind
    if kind is dist.Uniform:
        return stats.uniform, (-1.0, 2.0), lambda loc, scale: kind(loc - scale, loc + scale)
    if kind is dist.StudentT and inputs.is_concrete(base.df) and np.size(base.df) == 1:
        df = np.asarray(base.df).item()
        return stats.t, (df,), lambda loc, scale: kind(df, loc, scale)
    return None


def _check_variance(variance: Any) -> None:
    if inputs.is_concrete(variance):
        inputs.refuse(
            ~np.isfinite(variance),
            "`standardize=True` needs a finite variance, but `base_dist` has none",
            "Use a base with lighter tails, such as dist.StudentT(4.0).",
        )


def standardized(coefs: Array, base: dist.Distribution) -> FourierBasis:
    """Return the density of ``(y - mean) / sd``, for ``y`` drawn from one series on a base."""
    inputs.check_base(base)
    known = _tabulated(base)
    if known is not None:
        family, shapes, place = known
        _check_variance(family.var(*shapes))
        # A copy, since JAX remembers the type that an array had under an earlier precision.
        table = np.array(_table(family, shapes, len(coefs) - 1), jnp.result_type(float))
        loc, scale = _from_table(table, coefs)
        return FourierBasis(coefs, place(loc, scale).expand(base.batch_shape))
    # The base's own formula, if it has one, can be checked even when the coefficients are traced.
    with suppress(NotImplementedError), jax.ensure_compile_time_eval():
        _check_variance(base.variance)
    density = FourierBasis(coefs, base)
    variance = density.variance
    _check_variance(variance)
    scale = jax.lax.rsqrt(variance)
    move = dist.transforms.AffineTransform(-density.mean * scale, scale)
    return FourierBasis(coefs, dist.TransformedDistribution(base, move))
