"""A posterior's cdf and draws, and selecting rows at a stated error rate."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import numpyro_fourier as nf
from problems.effects import sparse
from tests.fits.common import STRICT, numpy_density

pytestmark = STRICT


@pytest.fixture(scope="module")
def fit():
    return nf.fit_prior(dist.Normal, sparse(0, 0.7, 300)[0], 1.0, point_mass_at=0)


Z = np.array([2.0, -3.5, 0.3, 2.0])


def test_cdf_agrees_with_brute_force(fit):
    grid, prob = np.linspace(-20, 20, 400_001), fit.point_mass_prob
    joint = (1 - prob) * numpy_density(fit, grid) * stats.norm.pdf(Z[:, None], grid)
    below = integrate.cumulative_trapezoid(joint, grid, initial=0)
    points, at_zero = np.array([-np.inf, -3.0, -1e-9, 0.0, 1.5, np.inf]), prob * stats.norm.pdf(Z)
    exact = np.transpose([np.interp(points, grid, row) for row in below])
    exact = (exact + np.outer(points >= 0, at_zero)) / (below[:, -1] + at_zero)
    posterior = fit.posterior(Z, 1.0)
    np.testing.assert_allclose(posterior.cdf(points[:, None]), exact, atol=1e-6)
    np.testing.assert_allclose(posterior.cdf(1.5), exact[4], atol=1e-6)
    np.testing.assert_allclose(posterior.cdf(points[:4]), np.diag(exact), atol=1e-6)


def test_draws_follow_the_posterior_and_equal_rows_are_independent(fit):
    posterior, size = fit.posterior(Z, 1.0), 20_000
    draws = posterior.sample(jax.random.key(0), size)
    assert draws.shape == (size, 4)
    limit, points = 2 / np.sqrt(size), np.linspace(-5, 4, 10)[:, None]
    np.testing.assert_allclose((draws == 0).mean(axis=0), posterior.point_mass_prob, atol=limit)
    np.testing.assert_allclose(
        (draws[:, None] <= points).mean(0), posterior.cdf(points), atol=limit
    )
    assert abs(np.corrcoef(draws.T)[0, 3]) < 2 * limit
    np.testing.assert_array_equal(posterior.sample(jax.random.PRNGKey(0), 5), draws[:5])
    assert (posterior.sample(jax.random.key(1), 5) != draws[:5]).any()


def test_s_and_q_values_are_mean_error_rates_of_the_rows_at_least_as_sure(fit):
    posterior = fit.posterior(Z, 1.0)
    pairs = [(posterior.svalue, posterior.lfsr), (posterior.qvalue, posterior.point_mass_prob)]
    for values, rates in pairs:
        np.testing.assert_allclose(values, [rates[rates <= rate].mean() for rate in rates])


@pytest.mark.slow
@pytest.mark.parametrize("nulls", [0.5, 0.9, 1.0])
def test_selection_keeps_its_error_rates(nulls):
    rates, counts = [], []
    for seed in range(4):
        z, u = sparse(seed, nulls)
        posterior = nf.fit_prior(dist.Normal, z, 1.0, point_mass_at=0).posterior(z, 1.0)
        found, signed = posterior.qvalue <= 0.1, posterior.svalue <= 0.1
        wrong = (u == 0)[found], (np.sign(posterior.mean) != np.sign(u))[signed]
        rates.append([errors.sum() / max(len(errors), 1) for errors in wrong])
        by_bh = stats.false_discovery_control(2 * stats.norm.sf(np.abs(z))) <= 0.1
        counts.append([found[u != 0].sum(), by_bh[u != 0].sum()])
    ours, benjamini_hochberg = np.sum(counts, axis=0)
    assert ours >= 0.9 * benjamini_hochberg
    assert (np.mean(rates, axis=0) <= 0.1 + 2 * stats.sem(rates)).all()


def test_bad_requests_are_refused(fit):
    posterior = fit.posterior(Z, 1.0)
    with pytest.raises(ValueError, match="last axis must have length 1 or 4"):
        posterior.cdf(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="missing value"):
        posterior.cdf(np.nan)
    with pytest.raises(ValueError, match="`num_samples` must be a positive integer"):
        posterior.sample(jax.random.key(0), 0)
    with pytest.raises(TypeError, match="`rng_key` must be a key"):
        posterior.sample(0, 10)
    with pytest.raises(ValueError, match="needs a prior with a point mass"):
        _ = nf.fit_prior(dist.Normal, Z, 1.0).posterior(Z, 1.0).qvalue
