"""Params that start at 0 and 1, however far the data's units put them from the maximum."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import numpyro_fourier as nf
from problems import kinds
from problems.exact import integrate, maximise
from problems.mixed import positive
from tests.almond.judged import check_right, fitted, warned
from tests.almond.models import KEY

pytestmark = pytest.mark.slow


def test_errors_in_variables_in_unlike_units():
    rng, almond = np.random.default_rng(0), nf.ALMOND(kinds.KINDS["errors in variables"].model)
    x = rng.normal(5, 1, 200)
    w, y = rng.normal(x, 0.6), rng.normal(1 + x)
    for unit, outcome in ((1e6, 1e-7), (1e4, 0.2)):
        fit = fitted(almond, np.array(0.6 * unit), unit * w, outcome * y)
        # The model is saturated: it fits the pair's means and covariance.
        covariance = np.cov(unit * w, outcome * y, bias=True)
        best = -100 * (np.linalg.slogdet(covariance)[1] + 2 * np.log(2 * np.pi * np.e))
        assert fit.converged and fit.summary.log_likelihood == pytest.approx(best, abs=0.005)
        slope = covariance[0, 1] / (covariance[0, 0] - (0.6 * unit) ** 2)
        assert fit.params["b"][1] == pytest.approx(slope, rel=0.01)


def test_a_meta_analysis_in_billions():
    def model(error, y):
        with numpyro.plate("studies", 20):
            u = numpyro.sample("u", dist.Normal(numpyro.param("mean", 0.0), positive("sd", 1.0)))
            numpyro.sample("y", dist.Normal(u, error), obs=y)

    rng = np.random.default_rng(0)
    error = rng.uniform(0.3, 1, 20)
    y = rng.normal(5, np.hypot(1, error))
    exact = maximise(lambda mean, sd: stats.norm.logpdf(y, mean, np.hypot(sd, error)), mean=5, sd=1)
    fit = fitted(model, 1e9 * error, 1e9 * y)
    assert fit.converged and exact.misses({n: x / 1e9 for n, x in fit.params.items()}).max() < 0.02
    np.testing.assert_allclose(fit.summary.standard_errors / 1e9, [*exact.errors.values()], 0.01)


def test_a_link_that_starts_saturated():
    def model(t, y):
        with numpyro.plate("groups", 20):
            u = numpyro.sample("u", dist.Normal(0, positive("sd", 1.0)))
        eta = numpyro.param("level", 0.0) + u + jnp.log(t)
        numpyro.sample("y", dist.Bernoulli(1 - jnp.exp(-jnp.exp(eta))), obs=y)

    rng, almond = np.random.default_rng(0), nf.ALMOND(model)
    t = rng.uniform(200, 1500, (30, 20))
    y = rng.exponential(size=t.shape) < t * np.exp(rng.normal(-8, 0.7, 20))

    def log_likelihood(level, sd):
        def joint(u):
            hazard = t * np.exp(level + sd * u[..., None])
            return stats.norm.logpdf(u) + np.where(y, np.log(-np.expm1(-hazard)), -hazard).sum(1)

        return integrate(joint, -7, 7, 100)

    exact = maximise(log_likelihood, level=-8.0, sd=0.7)
    for start in (0.0, -5.0):
        fit = fitted(almond, t, y, init_params={"level": start})
        check_right(fit.params, fit.summary, exact)


def test_one_compartment_kinetics_ends_at_a_maximum():
    t = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])

    def curve(logs):
        absorption, elimination, volume = (jnp.exp(logs[..., k, None]) for k in range(3))
        fall = jnp.exp(-elimination * t) - jnp.exp(-absorption * t)
        return 4.5 * absorption * fall / (volume * (absorption - elimination))

    def model(y):
        mean = numpyro.param("mean", jnp.array([0.0, -1.0, 0.0]))
        with numpyro.plate("subjects", 14):
            u = numpyro.sample("u", dist.Normal(mean, positive("sd", np.ones(3))).to_event(1))
            numpyro.sample("y", dist.Normal(curve(u), positive("s", 1.0)).to_event(1), obs=y)

    rng, almond = np.random.default_rng(0), nf.ALMOND(model)
    truth = {"mean": np.array([0.4, -2.5, -0.7]), "sd": np.full(3, 0.2), "s": 0.4}
    y = rng.normal(curve(rng.normal(truth["mean"], 0.2, (14, 3))), 0.4)
    fit, near = fitted(almond, y), fitted(almond, y, init_params=truth)
    assert fit.converged and near.converged
    assert fit.summary.log_likelihood == pytest.approx(near.summary.log_likelihood, abs=0.03)
    assert fit.summary.log_likelihood > almond.log_marginal_likelihood(KEY, truth, y).value


def test_beta_latents_whose_mass_rounds_to_one():
    rng, almond = np.random.default_rng(0), nf.ALMOND(kinds.KINDS["beta latents"].model)
    y = rng.binomial(20, rng.beta(1, 0.1, 150))
    exact = maximise(lambda a, b: stats.betabinom.logpmf(y, 20, a, b), a=1.0, b=0.1)
    fit = fitted(almond, y)
    check_right(fit.params, fit.summary, exact)


def test_dirichlet_latents_with_small_concentrations():
    def model(y):
        with numpyro.plate("rows", 150):
            u = numpyro.sample("u", dist.Dirichlet(positive("alpha", np.ones(5))))
            numpyro.sample("y", dist.Multinomial(20, u), obs=y)

    rng, truth = np.random.default_rng(0), np.array([0.1, 0.2, 0.4, 0.7, 1.0])
    y = rng.multinomial(20, rng.dirichlet(truth, 150))

    def log_likelihood(alpha):
        def ways(a, count):
            return special.gammaln(a + count) - special.gammaln(a) - special.gammaln(count + 1)

        return ways(alpha, y).sum(1) - ways(alpha.sum(), 20)

    fit = fitted(model, y)
    check_right(fit.params, fit.summary, maximise(log_likelihood, alpha=truth))
    assert fit.summary.integration == "quadrature"
    posterior = fit.params["alpha"] + y
    draws = warned(fit.sample_posterior, KEY, 400, param_uncertainty=False)[0]["u"]
    # A share's posterior sd is at most 0.11, so this is five errors of 100 effective draws.
    np.testing.assert_allclose(draws.mean(0), posterior / posterior.sum(1)[:, None], atol=0.055)
