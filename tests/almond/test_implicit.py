"""The neural prior."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from scipy import stats

import numpyro_fourier as nf
from problems.normal_means import PROBLEMS, distances, empirical_cdf
from tests.almond.models import KEY, fit


@pytest.mark.slow
def test_a_skewed_prior_is_learned_and_its_weights_are_nuisances():
    problem, rng = PROBLEMS["exponential"], np.random.default_rng(0)
    covariate = rng.standard_normal(1000)
    x = problem.simulate(1) + 0.5 * covariate

    def model(covariate, x=None):
        slope = numpyro.param("slope", 0.0)
        with numpyro.plate("units", len(covariate)):
            u = nf.implicit_prior("u")
            numpyro.sample("x", dist.Normal(u + slope * covariate, 1), obs=x)

    almond = nf.ALMOND(model, num_chains=4)
    params = fit(almond, covariate, x, steps=1000).params
    u = Predictive(model, params=params, num_samples=50)(KEY, covariate)["u"]
    assert distances(empirical_cdf(u), problem.cdf)[1] < 0.2  # the best normal is at 0.63

    # With a symmetric covariate, the slope's information is the location's under the true prior.
    grid = np.linspace(-6, 30, 2001)
    density = np.exp(-grid / 2) * dist.Normal().cdf(grid - 0.5) * np.exp(1 / 8) / 2
    information = np.trapezoid(np.gradient(density, grid) ** 2 / density, grid)
    errors = almond.standard_errors(KEY, params, covariate, x)
    assert errors["u$params"] is None
    assert errors["slope"] == pytest.approx((1000 * information) ** -0.5, rel=0.1)


@pytest.mark.slow
def test_one_call_leaves_a_normal_prior_normal():
    """Hidden units that are not needed leave directions in which any step looks short."""
    problem = PROBLEMS["normal"]
    x = problem.simulate(5000)

    def model(x):
        with numpyro.plate("units", len(x)):
            u = nf.implicit_prior("u", init_loc=x.mean(), init_scale=x.std())
            numpyro.sample("x", dist.Normal(u, 1), obs=x)

    found = nf.ALMOND(model).fit(KEY, x, progress_bar=False)
    best = stats.norm.logpdf(x, x.mean(), x.std()).sum()
    assert found.result.state.step <= 500
    assert found.converged and found.summary.log_likelihood == pytest.approx(best, abs=1)
    u = Predictive(model, params=found.params, num_samples=50)(KEY, x)["u"]
    assert distances(empirical_cdf(u), problem.cdf)[1] < 0.1


@pytest.mark.slow
def test_one_call_stops_by_the_likelihood_and_the_listed_params():
    problem, covariate = PROBLEMS["exponential"], np.random.default_rng(0).standard_normal(500)
    x = problem.simulate(1, 500) + 0.5 * covariate

    def model(covariate, x):
        slope = numpyro.param("slope", 0.0)
        with numpyro.plate("units", len(covariate)):
            u = nf.implicit_prior("u")
            numpyro.sample("x", dist.Normal(u + slope * covariate, 1), obs=x)

    almond = nf.ALMOND(model)
    found = almond.fit(KEY, covariate, x, progress_bar=False)
    assert found.converged and found.result.state.step <= 1000
    # A maximum is about as high as the truth, where the best normal is 50 nats lower.
    true = stats.exponnorm.logpdf(x - 0.5 * covariate, 2).sum()
    assert found.summary.log_likelihood == pytest.approx(true, abs=6)
    assert found.params["slope"] == pytest.approx(0.5, abs=3 * found.summary.standard_errors[0])
    with pytest.warns(nf.ConvergenceWarning, match="has not converged"):
        assert not almond.fit(KEY, covariate, x, max_steps=10, progress_bar=False).converged
    crawling = nf.ALMOND(model, optim=numpyro.optim.Adam(1e-7))
    with pytest.warns(nf.ConvergenceWarning, match="has not converged"):
        assert not crawling.fit(
            KEY, covariate, x, max_steps=250, fixed={"slope": 0.5}, progress_bar=False
        ).converged


def test_fewer_latents_than_outputs_start_on_a_subspace():
    def model():
        with numpyro.plate("units", 4000):
            nf.implicit_prior("u", 3, latent_dim=2, init_loc=[0, 1, 2], init_scale=2.0)

    u = Predictive(model, num_samples=1)(KEY)["u"][0]
    np.testing.assert_allclose(u.mean(0), [0, 1, 2], atol=0.1)
    np.testing.assert_allclose(u.std(0), 2, atol=0.1)
    assert np.linalg.matrix_rank(np.cov(u.T), tol=1e-4) == 2
