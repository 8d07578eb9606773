"""Densities with several scales, edges, half-lines and exact zeros."""

import functools

import numpy as np
import pytest
from scipy import integrate, stats

import numpyro_fourier as nf
from problems.densities import DENSITIES, count_modes, kl_divergence
from tests.fits.common import STRICT, log_prob, numpy_density

pytestmark = STRICT


def draws(name, seed, size=1000):
    return DENSITIES[name].sample(np.random.default_rng(seed), size)


# The divergence of a Gaussian mixture by BIC or of a cross-validated KDE, whichever is less.
PEERS = {
    "strongly skewed": 0.021,
    "kurtotic": 0.001,
    "outlier": 0.004,
    "separated bimodal": 0.002,
    "uniform": 0.023,
    "far clusters": 0.026,
}


@functools.cache
def fitted(name):
    return nf.fit_density(draws(name, 0))


@pytest.mark.parametrize("name", PEERS)
def test_several_scales_are_fitted_as_well_as_by_the_better_peer(name):
    error = kl_divergence(DENSITIES[name], lambda x: np.log(numpy_density(fitted(name), x)))
    assert error < 1.5 * PEERS[name] + 0.003


def test_a_sharp_peak_brings_no_ripples_to_a_broad_one():
    assert count_modes(numpy_density(fitted("kurtotic"), np.linspace(-3, 3, 2001))) == 1


def test_a_warp_cannot_gain_from_its_own_rounding_error():
    # On this sample a Newton step overshoots to a skew whose inverse has no digits left.
    data = draws("trimodal", 7008)
    exact = np.log(DENSITIES["trimodal"].pdf(data)).sum()
    assert nf.fit_density(data).log_likelihood == pytest.approx(exact, abs=15)


@pytest.mark.slow
def test_methods_on_a_mixture_of_far_clusters_agree_with_quadrature(x64):
    fit = nf.fit_density(draws("far clusters", 0, 400), num_freqs=8, smoothness=1.0)
    assert "base=mixture" in repr(fit)
    grid, levels = np.linspace(-45, 145, 400_001), np.array([0.001, 0.2, 0.7, 0.999])
    f, d = numpy_density(fit, grid), fit.distribution
    cdf, mean = integrate.cumulative_simpson(f, x=grid, initial=0), np.trapezoid(grid * f, grid)
    assert cdf[-1] == pytest.approx(1, abs=1e-8)
    assert d.variance == pytest.approx(np.trapezoid((grid - mean) ** 2 * f, grid), rel=1e-6)
    np.testing.assert_allclose(d.cdf(grid[::1000]), cdf[::1000], atol=1e-8)
    np.testing.assert_allclose(np.interp(d.icdf(levels), grid, cdf), levels, atol=1e-6)
    peaks = grid[1:-1][(f[1:-1] > f[:-2]) & (f[1:-1] > f[2:])]
    np.testing.assert_allclose(np.sort(d.modes()), peaks, atol=grid[1] - grid[0])


def test_band_on_a_mixture_holds_both_scales():
    problem = DENSITIES["far clusters"]
    grid = np.concatenate([part.ppf(np.linspace(0.1, 0.9, 9)) for part in problem.components])
    (lower, upper), truth = fitted("far clusters").band(grid), problem.pdf(grid)
    assert np.mean((lower < truth) & (truth < upper)) > 0.8
    assert np.median((upper - lower) / truth) < 0.6


@pytest.mark.parametrize("truth, end, side", [(stats.lognorm(0.5), 5, 1), (stats.expon(), -2, -1)])
def test_a_half_line_is_the_positive_line_moved(truth, end, side, x64):
    data, grid = truth.rvs(300, random_state=0), truth.ppf([0.01, 0.3, 0.9, 0.999])
    support = (end, np.inf) if side > 0 else (-np.inf, end)
    fit = nf.fit_density(end + side * data, support=support)
    assert fit.log_likelihood == pytest.approx(truth.logpdf(data).sum(), abs=6)
    assert fit.log_likelihood == pytest.approx(log_prob(fit, end + side * data).sum())
    positive = nf.fit_density(data, support="positive")
    actual = numpy_density(fit, end + side * grid)
    np.testing.assert_allclose(actual, numpy_density(positive, grid), rtol=1e-3)
    assert fit.band(end - side)[1] == 0


def test_exact_zeros_are_counted_apart():
    wet = stats.gamma(2).rvs(140, random_state=0)
    fit = nf.fit_density(np.append(np.zeros(60), wet), support="positive", point_mass_at=0)
    rest = nf.fit_density(wet, support="positive")
    assert (fit.point_mass_at, fit.point_mass_prob) == (0, 0.3)
    expected = rest.log_likelihood + 60 * np.log(0.3) + 140 * np.log(0.7)
    assert fit.log_likelihood == pytest.approx(expected)
    np.testing.assert_array_equal(fit.band([1.0, 3.0]), rest.band([1.0, 3.0]))
    assert "point_mass_at=0, point_mass_prob=0.300" in repr(fit)
    assert nf.fit_density(wet, point_mass_at=0).point_mass_prob == 0
