"""Quantiles that are solved from a cdf, against SciPy, where the search meets extreme values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_fourier as nf
from numpyro_fourier.density import bases
from problems import fourier

PAIRS = np.array([[1, 0], [0, 0.2]])
FAMILIES = {
    "weibull": (lambda k, s: dist.Weibull(s, k), lambda k, s: stats.weibull_min(k, scale=s)),
    "gamma": (lambda k, s: dist.Gamma(k, 1 / s), lambda k, s: stats.gamma(k, scale=s)),
    "gompertz": (lambda k, s: dist.Gompertz(k, 1 / s), lambda k, s: stats.gompertz(k, scale=s)),
    "half-normal": (lambda k, s: dist.HalfNormal(s), lambda k, s: stats.halfnorm(0, s)),
}


@pytest.mark.slow
def test_quantiles_and_draws_of_a_stretched_tail(dtype):
    density = nf.FourierBasis(PAIRS, dist.Weibull(8.0, 0.55))
    exact = fourier.Density(PAIRS, stats.weibull_min(0.55, scale=8))
    q = np.array([0.01, 0.5, 0.9, 0.99], dtype)
    atol = 1e-6 if dtype == np.float32 else 1e-11
    assert_allclose(exact.cdf(density.icdf(q)), q, rtol=0, atol=atol)
    draws = np.asarray(density.sample(jax.random.key(0), (4000,)))
    assert stats.kstest(draws, exact.cdf).pvalue > 0.01


@pytest.mark.slow
def test_truncated_quantiles_of_a_stretched_tail(dtype):
    density = nf.FourierBasis(PAIRS, dist.Weibull(8.0, 0.55)).truncated(20.0, np.inf)
    exact = fourier.Density(PAIRS, stats.weibull_min(0.55, scale=8))
    q = np.array([0.01, 0.5, 0.9, 0.99], dtype)
    found = (exact.cdf(density.icdf(q)) - exact.cdf(20.0)) / (1 - exact.cdf(20.0))
    assert_allclose(found, q, rtol=0, atol=1e-5 if dtype == np.float32 else 1e-10)


def test_base_quantiles_for_small_and_large_shapes_and_scales(dtype):
    grid = itertools.product([0.55, 3, 50], [1e-12, 1e-3, 8, 1e12], [1e-6, 0.01, 0.1, 0.5], [0, 1])
    grid = np.array(list(grid), dtype).T

    @jax.jit
    def solve(shape, scale, tail, upper):
        return {
            name: bases.quantile(make(shape, scale), upper > 0, jnp.log(tail))
            for name, (make, _) in FAMILIES.items()
        }

    shape, scale, tail, upper = grid.astype(float)
    for name, found in solve(*grid).items():
        frozen = FAMILIES[name][1](shape, scale)
        expected = np.where(upper, frozen.isf(tail), frozen.ppf(tail))
        assert_allclose(found, expected, rtol=1e-4 if dtype == np.float32 else 1e-9, err_msg=name)


def test_cdf_is_one_where_a_light_tail_overflows(dtype):
    density = nf.FourierBasis(PAIRS, dist.Weibull(1e-3, 200.0))
    assert_allclose(density.cdf([0.5, 1.0, 2.0]), 1)


def test_heavy_tails_go_on_where_their_square_overflows():
    y = np.float32([1e20, 1e30])
    for base, frozen in [(dist.StudentT(0.2), stats.t(0.2)), (dist.Cauchy(), stats.cauchy())]:
        found = jax.jit(bases.locate)(base, y).log_tail
        assert_allclose(found, np.log(frozen.sf(y.astype(float))), rtol=1e-5)
