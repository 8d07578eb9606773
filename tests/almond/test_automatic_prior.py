"""``learned_prior``, which has nothing to choose. Its accuracy is in the benchmarks."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO
from scipy import special, stats

import numpyro_fourier as nf
from problems.normal_means import PROBLEMS, distances
from tests.almond.models import KEY

SKEWED = PROBLEMS["exponential"]
SHAPE = {
    "p_coefs": np.random.default_rng(0).normal(size=(12, 2)) / 3 / np.arange(1, 13)[:, None],
    "p_base_coefs": np.array([0.3, 0.1]),
}


@pytest.mark.parametrize(
    "options, prefix, link, moments",
    [
        ({}, "", lambda t: (t, 1.0), (0.3, 0.2)),
        ({"standardize": True}, "", lambda t: (t, 1.0), (0.0, 1.0)),
        ({"support": "positive"}, "log_", lambda t: (np.exp(t), np.exp(t)), (0.3, 0.2)),
        ({"support": (-np.inf, 1)}, "log_", lambda t: (1 - np.exp(t), np.exp(t)), (0.3, 0.2)),
        (
            {"support": (0, 2)},
            "logit_",
            lambda t: (2 * special.expit(t), 2 * stats.logistic.pdf(t)),
            (0.3, 0.2),
        ),
    ],
)
def test_the_params_are_the_whole_distributions_mean_and_sd(options, prefix, link, moments, dtype):
    params = SHAPE | dict(zip((f"p_{prefix}mean", f"p_{prefix}sd"), moments, strict=True))
    t, step = np.linspace(*moments[0] + moments[1] * np.array([-25, 25]), 5001, retstep=True)
    values, jacobian = link(t)

    def log_prob(params):
        return handlers.substitute(nf.learned_prior, params)("p", **options).log_prob(values)

    masses = np.exp(jax.jit(log_prob)(params)) * jacobian * step
    found = masses.sum(), masses @ t, np.sqrt(masses @ (t - moments[0]) ** 2)
    np.testing.assert_allclose(found, [1, *moments], atol=1e-3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"support": "circle"}, "fourier_param with `period`"),
        ({"support": (1, 0)}, "low < high"),
        ({"support": "positive", "standardize": True}, "not both"),
    ],
)
def test_what_it_cannot_be_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nf.learned_prior("p", **options)


def noisy(x, noise):
    prior = nf.learned_prior("p")
    with numpyro.plate("units", len(x)):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", prior), noise), obs=x)


@pytest.mark.slow
def test_a_skewed_prior_is_found_in_any_units():
    x, almond = SKEWED.simulate(1), nf.ALMOND(noisy)
    plain, other = (
        almond.fit(KEY, shift + unit * x, np.asarray(unit), progress_bar=False)
        for shift, unit in ((0.0, 1.0), (5e4, 1e3))
    )
    assert plain.converged and other.converged
    assert plain.summary.names == ["p_mean", "p_sd"]
    # A series on a normal base is typically 0.17 away.
    assert distances(plain.distribution("u").cdf, SKEWED.cdf)[1] < 0.13
    # A flexible prior learns about as much of its mean as the data's own mean tells.
    error = stats.sem(x)
    assert plain.params["p_mean"] == pytest.approx(x.mean(), abs=error / 2)
    assert plain.summary.standard_errors[0] == pytest.approx(error, rel=0.1)
    back = (other.summary.estimates - [5e4, 0]) / 1e3
    np.testing.assert_allclose(back, plain.summary.estimates, atol=error / 10)


@pytest.mark.slow
def test_it_runs_under_run_and_svi():
    def model(y):
        prior = nf.learned_prior("p")
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", prior, obs=y)

    y = np.random.default_rng(0).gamma(4, 0.5, 500)
    svi = SVI(model, lambda y: None, numpyro.optim.Adam(0.02), Trace_ELBO())
    for fitter, steps in ((svi, 1500), (nf.ALMOND(model), 200)):
        params = fitter.run(KEY, steps, y, progress_bar=False).params
        np.testing.assert_allclose([params["p_mean"], params["p_sd"]], [y.mean(), y.std()], 0.05)
        assert nf.fitted_distribution(model, params, "y", y).icdf(0.5) < params["p_mean"] - 0.05
