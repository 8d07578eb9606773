"""Priors whose mean and scale depend on covariates."""

import pickle

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, stats

import numpyro_fourier as nf
from problems.effects import precision_dependent, schools
from tests.fits.common import STRICT, density
from tests.references import marginals as reference

pytestmark = STRICT


@pytest.fixture(scope="module")
def normal_effects():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"year": rng.uniform(2003, 2023, 600), "urban": rng.random(600) < 0.4})
    w, se = rng.normal(size=600), rng.uniform(0.2, 0.8, 600)
    u = 0.1 * (x.year - 2013) - x.urban + np.exp(0.4 * w) * rng.normal(size=600)
    data, x = rng.normal(u, se), x.assign(one=1.0)
    return data, se, x, w, nf.fit_prior(dist.Normal, data, se, prior_mean=x, prior_log_scale=w)


def test_coefficients_and_errors_are_those_of_the_normal_model(normal_effects):
    data, se, x, w, fit = normal_effects
    centred = x.to_numpy(float) - [2013, 0, 0]

    def terms(p):
        return stats.norm.logpdf(data, centred @ p[:3], np.hypot(np.exp(p[3] * w + p[4]), se))

    best = optimize.minimize(lambda p: -terms(p).sum(), np.zeros(5))
    scores = optimize.approx_fprime(best.x, terms)
    errors = np.sqrt(np.diag(np.linalg.inv(scores.T @ scores)))[[0, 1, 3]]
    coefs = np.append(fit.mean_coefs[:2], fit.scale_coefs)
    np.testing.assert_allclose((coefs - best.x[[0, 1, 3]]) / errors, 0, atol=0.3)
    actual = np.append(fit.mean_coef_errors[:2], fit.scale_coef_errors)
    np.testing.assert_allclose(actual, errors, rtol=0.05)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=2)


def test_print_and_pickle_keep_the_coefficients(normal_effects):
    data, se, x, w, fit = normal_effects
    assert f"year: {fit.mean_coefs[0]:.4g} (se {fit.mean_coef_errors[0]:.2g})" in str(fit)
    assert f"scale_coefs=[{fit.scale_coefs[0]:.4g}" in str(fit)
    copy = pickle.loads(pickle.dumps(fit))
    total = copy.posterior(data, se, prior_mean=x, prior_log_scale=w).log_marginal.sum()
    assert total == pytest.approx(fit.log_likelihood)


def test_posterior_agrees_with_brute_force():
    rng = np.random.default_rng(0)
    x, w = rng.normal(2, 1, 300), rng.normal(1, 1, 300)
    data = rng.normal(0.7 * x + np.exp(0.3 * w) * (rng.gamma(3, size=300) - 5), 0.5)
    fit = nf.fit_prior(dist.Normal, data, 0.5, prior_mean=x, prior_log_scale=w)
    assert abs(fit.mean_coefs[0] - 0.7) < 3 * fit.mean_coef_errors[0] < 0.5
    assert abs(fit.scale_coefs[0] - 0.3) < 3 * fit.scale_coef_errors[0] < 0.2
    posterior = fit.posterior(data[:4], 0.5, prior_mean=x[:4], prior_log_scale=w[:4])
    grid, levels = np.linspace(-30, 30, 200_001), np.array([0.05, 0.6])
    quantiles = posterior.quantile(levels)
    for i in range(4):
        scale = np.exp(w[i] * fit.scale_coefs[0])
        prior = density(fit, (grid - x[i] * fit.mean_coefs[0]) / scale) / scale
        exact = reference.posterior(grid, prior, stats.norm.pdf(data[i], grid, 0.5), levels)
        for field in ("log_marginal", "mean", "sd", "lfsr"):
            assert getattr(posterior, field)[i] == pytest.approx(getattr(exact, field), abs=1e-5)
        np.testing.assert_allclose(quantiles[:, i], exact.quantiles, atol=1e-4)
    np.testing.assert_allclose(posterior.cdf(quantiles).T, np.tile(levels, (4, 1)), atol=1e-6)


def test_a_positive_latent_may_be_scaled_beside_a_point_mass():
    rng = np.random.default_rng(0)
    w = rng.integers(0, 4, 1500)
    counts = rng.poisson(np.exp(0.5 * w) * rng.gamma(6, size=1500) * (rng.random(1500) < 0.7))
    options = {"support": "positive", "point_mass_at": 0}
    fit = nf.fit_prior(dist.Poisson, counts, prior_log_scale=w, **options)
    assert abs(fit.scale_coefs[0] - 0.5) < 3 * fit.scale_coef_errors[0] < 0.06
    assert fit.point_mass_prob == pytest.approx(0.3, abs=0.04)
    exact = 0.7 * stats.nbinom.pmf(counts, 6, 1 / (1 + np.exp(0.5 * w))) + 0.3 * (counts == 0)
    assert fit.log_likelihood == pytest.approx(np.log(exact).sum(), abs=8)


def test_warns_when_the_mean_needs_an_intercept():
    rng = np.random.default_rng(0)
    w = rng.normal(size=200)
    data = rng.normal(10, np.hypot(np.exp(0.7 * w), 0.3))
    with pytest.warns(nf.FitWarning, match="column of ones"):
        nf.fit_prior(dist.Normal, data, 0.3, prior_log_scale=w)


@pytest.mark.slow
def test_effects_that_rise_with_their_errors_are_estimated_as_by_an_oracle():
    x, se, u = precision_dependent(0)
    means = nf.fit_prior(dist.Normal, x, se, prior_mean=se).posterior(x, se, prior_mean=se).mean
    oracle = se + 0.09 / (0.09 + se**2) * (x - se)
    assert np.mean((means - u) ** 2) < 1.03 * np.mean((oracle - u) ** 2)


@pytest.mark.slow
def test_schools_reach_the_likelihood_of_almond():
    table = schools()
    x = table[["gcse", "log_n"]]
    fit = nf.fit_prior(dist.Normal, table.score, table.se, prior_mean=x, prior_log_scale=x)
    assert fit.log_likelihood > -4270


DATA, A, B = np.random.default_rng(0).uniform(1, 2, (3, 12))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"prior_mean": np.c_[A, np.ones(12)]}, "Column 1 of `prior_mean` is constant"),
        ({"prior_log_scale": 2.0}, "Column 0 of `prior_log_scale` is constant"),
        ({"prior_mean": pd.DataFrame({"a": A, "b": B, "c": 3 - A})}, "collinear: column 'c'.*'a'"),
        ({"prior_log_scale": np.c_[A > 1.5, A <= 1.5]}, "`prior_log_scale` is collinear"),
        ({"prior_mean": np.append(A[1:], np.nan)}, "`prior_mean` has a missing value.*row 11"),
        ({"prior_log_scale": A[:5]}, "`prior_log_scale` has length 5 but `data` has length 12"),
        ({"prior_mean": A, "support": "positive"}, "shift the latent out of its `support`"),
        ({"prior_mean": A, "support": "circle"}, "shift the latent out of its `support`"),
        ({"prior_log_scale": A, "support": (0, 3)}, "stretch the latent out of its `support`"),
        ({"prior_mean": np.eye(12)[:, :10]}, "12 rows are too few for 10 columns"),
    ],
)
def test_useless_covariates_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nf.fit_prior(dist.Normal, DATA, 1.0, **options)


def test_new_rows_need_the_fitted_covariates(normal_effects):
    data, se, x, w, fit = normal_effects
    with pytest.raises(ValueError, match="3 columns in `prior_mean`, but 0"):
        fit.posterior(data, se, prior_log_scale=w)
    with pytest.raises(ValueError, match="same order"):
        fit.posterior(data, se, prior_mean=x.iloc[:, ::-1], prior_log_scale=w)
