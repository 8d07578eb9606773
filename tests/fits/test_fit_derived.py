"""Errors for functions of a fitted prior, against the normal random-effects model."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import numpyro_fourier as nf
from problems import published
from tests.fits.common import STRICT

pytestmark = STRICT


def normal_model(y, se, x, w):
    """Maximum likelihood for y ~ N(x b + exp(w g) m, exp(2 w g) s^2 + se^2), as b, g, m, log s."""

    def terms(p):
        scale = np.exp(p[1] * w)
        return stats.norm.logpdf(y, p[0] * x + scale * p[2], np.hypot(scale * np.exp(p[3]), se))

    best = optimize.minimize(lambda p: -terms(p).sum(), np.zeros(4)).x
    scores = optimize.approx_fprime(best, terms)
    return best, np.sqrt(np.diag(np.linalg.pinv(scores.T @ scores)))


@pytest.fixture(scope="module")
def bcg():
    problem = published.bcg()
    return problem, nf.fit_prior(dist.Normal, *problem.args)


def test_the_pooled_mean_of_the_bcg_trials_is_near_metafors(bcg):
    problem, fit = bcg
    mean, tau2 = -0.7420, 0.3025  # metafor's maximum likelihood
    error = np.sum(1 / (tau2 + problem.args[1] ** 2)) ** -0.5
    found = fit.derived(lambda prior: prior.mean)
    assert found.estimate == pytest.approx(mean, abs=0.2 * error)
    assert found.standard_error == pytest.approx(error, rel=0.15)
    expected = mean + 1.96 * error * np.array([-1, 1])
    np.testing.assert_allclose([found.lower, found.upper], expected, atol=0.5 * error)


def test_an_interval_for_a_probability_stays_within_its_range(bcg):
    found = bcg[1].derived(lambda prior: 1 - prior.cdf(np.array([[0.5, -2.0]])))
    assert found.estimate.shape == found.lower.shape == (1, 2)
    assert found.estimate[0, 0] < 1.96 * found.standard_error[0, 0]  # so a Wald interval would not
    assert np.all(np.diff([np.zeros((1, 2)), found.lower, found.estimate, found.upper], axis=0) > 0)
    assert np.all(found.upper < 1)


def test_a_function_in_numpy_and_a_lower_probability(bcg):
    def below(prior):
        return prior.cdf(-0.7)

    fit = nf.fit_prior(dist.Normal, *bcg[0].args, num_freqs=2, smoothness=100.0)
    wide, narrow = fit.derived(below), fit.derived(lambda prior: float(below(prior)), 0.5)
    np.testing.assert_allclose(narrow[:2], wide[:2], rtol=1e-6)
    width = 2 * stats.norm.ppf(0.75) * narrow.standard_error
    assert narrow.upper - narrow.lower == pytest.approx(width, rel=0.1)


def test_the_error_allows_for_the_coefficients_of_covariates():
    # Far from zero, the covariates leave the mean and the scale of e many times less certain.
    rng = np.random.default_rng(0)
    x, w, se = rng.normal(10, 1, 400), rng.normal(4, 1, 400), rng.uniform(0.2, 0.6, 400)
    y = rng.normal(0.5 * x + np.exp(0.3 * w) * rng.normal(0, 0.4, 400), se)
    fit = nf.fit_prior(dist.Normal, y, se, prior_mean=x, prior_log_scale=w, num_freqs=4)
    best, errors = normal_model(y, se, x, w)

    def summaries(prior):
        lower, middle, upper = prior.icdf(stats.norm.cdf([-1.0, 0.0, 1.0]))
        return middle, jnp.log((upper - lower) / 2)

    found = pickle.loads(pickle.dumps(fit)).derived(summaries)
    np.testing.assert_allclose((found.estimate - best[2:]) / errors[2:], 0, atol=0.5)
    np.testing.assert_allclose(found.standard_error, errors[2:], rtol=0.2)


def test_bad_arguments_and_infinite_values(bcg):
    fit = bcg[1]
    with pytest.raises(TypeError, match="must be a function"):
        fit.derived("mean")
    with pytest.raises(TypeError, match="a number or an array; got dict"):
        fit.derived(lambda prior: {"one": 1.0})
    with pytest.raises(ValueError, match="strictly between"):
        fit.derived(lambda prior: 1.0, 95)
    with pytest.warns(nf.FitWarning, match="not finite"):
        fit.derived(lambda prior: np.inf)
