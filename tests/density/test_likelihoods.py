"""Truncated, binned and censored data, against quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_fourier as nf
from problems import fourier

PAIRS = fourier.random_pairs(0, 4)
EXACT = fourier.Density(PAIRS, stats.logistic(1, 1))


def on_real(pairs=PAIRS, loc=1.0):
    return nf.FourierBasis.on_real(pairs, loc, 2.0)


def test_truncation_to_wide_narrow_and_far_intervals(dtype):
    low, high = np.array([[-1, 0.25, 120, -np.inf], [2, 0.2578125, np.inf, -150]], dtype)
    window = on_real().truncated(low, high)
    q = np.array([[0.02], [0.5], [0.9]], dtype)
    y = np.asarray(window.icdf(q))
    log_prob, log_sf, moments = jax.jit(
        lambda d: (d.log_prob(y), d.log_sf(y), jnp.stack([d.mean, d.variance, d.entropy()]))
    )(window)
    atol = 1e-4 if dtype == np.float32 else 1e-8
    for i, (a, b) in enumerate(zip(np.maximum(low, -200), np.minimum(high, 170), strict=True)):
        total = EXACT.log_mass(a, b)
        above = np.array([EXACT.log_mass(v, b) for v in y[:, i]]) - total
        assert_allclose(np.exp(above), 1 - q[:, 0], rtol=0, atol=atol)
        assert_allclose(log_sf[:, i], above, rtol=0, atol=atol)
        assert_allclose(log_prob[:, i], EXACT.logpdf(y[:, i]) - total, rtol=0, atol=atol)
        assert_allclose(moments[:, i], EXACT.moments(a, b), rtol=atol, atol=atol / 1000)


def test_truncated_draws_and_their_support():
    window = on_real().truncated(low=0.5)
    draws = np.asarray(window.sample(jax.random.key(0), (2000,)))
    below = EXACT.cdf(0.5)
    assert stats.kstest(draws, lambda y: (EXACT.cdf(y) - below) / (1 - below)).pvalue > 0.01
    assert dist.biject_to(window.support)(0.0) == 1.5
    narrower = window.truncated(-3.0, 2.0)
    assert (narrower.low, narrower.high) == (0.5, 2.0)
    with pytest.warns(UserWarning, match="Out-of-support"):
        assert window.log_prob(0.0) == -np.inf


def test_each_likelihood_has_the_gradient_of_its_quadrature(x64):
    direction, edges = fourier.random_pairs(1, 4), np.array([-1.0, 0, 0.001, 2, 3])

    def ours(t):
        density = on_real(PAIRS + t * direction, 1 + t)
        truncated = density.truncated(low=0.0).log_prob(0.7)
        censored = nf.censored(density, np.array([True, False])).log_prob(np.array([2.0, 0.5]))
        return truncated + censored.sum() + density.binned(edges).log_prob(np.arange(4)).sum()

    def exact(t):
        d = fourier.Density(PAIRS + t * direction, stats.logistic(1 + t, 1))
        bins = sum(map(d.log_mass, [-np.inf, 0, 0.001, 2], [0, 0.001, 2, np.inf]))
        return d.logpdf([0.7, 0.5]).sum() - d.log_mass(0, np.inf) + d.log_mass(2, np.inf) + bins

    expected = exact(0), (exact(1e-5) - exact(-1e-5)) / 2e-5
    assert_allclose(jax.jit(jax.value_and_grad(ours))(0.0), expected, rtol=1e-7)


def test_bins_sum_to_one_and_hold_when_narrow_or_far():
    edges = np.array([-90, -80, -1, 0, 1e-5, 1, 3, 100, 100.5, 101], np.float32)
    bins = on_real().binned(edges)
    ends = np.r_[-140, edges[1:-1], 160]
    expected = np.array(list(map(EXACT.log_mass, ends[:-1], ends[1:])))
    assert_allclose(bins.logits, expected, rtol=0, atol=1e-4)
    assert_allclose(bins.probs.sum(), 1, atol=1e-6)
    assert_allclose(bins.entropy(), stats.entropy(np.exp(expected)), rtol=1e-5)
    assert_allclose(bins.mean, np.exp(expected) @ np.arange(9), rtol=1e-5)
    assert_allclose(bins.cdf(np.arange(-1, 9)), np.r_[0, np.cumsum(np.exp(expected))], atol=1e-6)
    counts = np.bincount(bins.sample(jax.random.key(0), (4000,)), minlength=9)
    assert_allclose(counts / 4000, np.exp(expected), atol=0.025)
    with pytest.warns(UserWarning, match="Out-of-support"):
        assert_allclose(bins.log_prob(np.arange(-1, 10)), np.r_[-np.inf, bins.logits, -np.inf])


def test_bins_with_coefficients_for_each_row():
    pairs, index = fourier.random_pairs(2, 4, (3,)), np.array([0, 5, 7])
    found = nf.FourierBasis(pairs).binned(np.linspace(-1, 1, 9)).log_prob(index)
    for a, k, log_mass in zip(pairs, index, found, strict=True):
        exact = fourier.Density(a, stats.uniform(-1, 2))
        assert_allclose(log_mass, exact.log_mass(k / 4 - 1, k / 4 - 0.75), atol=1e-5)


def test_arcs_and_sectors_cross_the_seam():
    compass = nf.FourierBasis.on_circle(PAIRS, 360.0, 0.0)
    exact = fourier.Density(PAIRS, stats.uniform(0, 360))
    north = np.logaddexp(exact.log_mass(315, 360), exact.log_mass(0, 45))
    expected = [north, *(exact.log_mass(start, start + 90) for start in (45, 135, 225))]
    assert_allclose(compass.binned([-45, 45, 135, 225, 315]).logits, expected, atol=1e-5)
    arc = compass.truncated(315.0, 45.0)
    masses = np.exp(arc.log_mass([-45, 0, 20], [0, 360, 340]) + north)
    west, east = (np.exp(exact.log_mass(*ends)) for ends in ((315, 340), (20, 45)))
    assert_allclose(masses, [1 - exact.cdf(315), np.exp(north), west + east], atol=1e-5)
    found = arc.log_prob([350.0, -10.0, 10.0])
    assert_allclose(found, exact.logpdf([350, 350, 10]) - north, atol=1e-5)


def test_censoring_of_any_distribution():
    times, flags = np.array([0.0, 0.5, 2.0, 300.0]), np.array([1, 0, 1, 1])
    weibull = stats.weibull_min(1.5, scale=2)
    expected = np.where(flags, weibull.logsf(times), weibull.logpdf(times))
    likelihood = nf.censored(dist.Weibull(2.0, 1.5), flags)
    assert_allclose(likelihood.log_prob(times), expected, rtol=1e-5)
    assert len(set(likelihood.sample(jax.random.key(0)).tolist())) == 4
