"""``learned_prior``, which has nothing to choose. Its accuracy is in the benchmarks."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO
from scipy import interpolate, special, stats

import numpyro_fourier as nf
from numpyro_fourier.density.spline import CENTRES, SplineTransform
from problems import learned_prior, shape_posterior
from problems.normal_means import PROBLEMS, distances
from tests.almond.models import KEY

SHAPE = {
    "p_coefs": np.random.default_rng(0).normal(size=(12, 2)) / 3 / np.arange(1, 13)[:, None],
    "p_base_coefs": np.array([0.6, -0.2]),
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


def test_the_warp_and_its_inverse_are_scipys_spline(dtype):
    slopes = 0.07 + np.exp(0.8 * CENTRES - 0.2 * CENTRES**2)
    knots = np.r_[-1e3, -1e3, -1e3, -6.25:6.3:0.25, 1e3, 1e3, 1e3]
    spline = interpolate.BSpline(knots, np.pad(slopes, 3, "edge"), 2)
    x = np.array([-9.0, -6.0, -2.3, -0.25, 0.0, 0.1, 1.0, 3.7, 6.0, 8.0])
    y = np.array([spline.integrate(0, end) for end in x])

    @jax.jit
    def everything(slopes, x, y):
        warp = SplineTransform.with_slopes(slopes)
        second = jax.vmap(jax.grad(jax.grad(warp.inv)))(y)
        return warp(x), warp.inv(y), warp.log_abs_det_jacobian(x, y), second

    expected = y, x, np.log(spline(x)), -spline(x, 1) / spline(x) ** 3
    tolerance = 1e4 * np.finfo(dtype).eps
    np.testing.assert_allclose(everything(slopes, x, y), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_it_has_one_density_in_a_scan_and_its_quantiles_invert_its_cdf():
    def model(y):
        prior = nf.learned_prior("p")

        def step(_, row):
            with numpyro.plate("columns", 2):
                return None, numpyro.sample("y", prior, obs=row)

        scan(step, None, y)

    params, y = SHAPE | {"p_mean": 0.3, "p_sd": 0.2}, np.linspace(0, 1, 6).reshape(3, 2)
    prior = handlers.substitute(nf.learned_prior, params)("p")
    stacked = handlers.trace(handlers.substitute(model, params)).get_trace(y)["y"]["fn"]
    np.testing.assert_allclose(stacked.log_prob(y), prior.log_prob(y), atol=1e-3)
    np.testing.assert_allclose(prior.icdf(prior.cdf(y)), y, atol=1e-3)
    assert np.all(prior.icdf(np.array([0.0, 1.0])) == np.array([-np.inf, np.inf]))
    np.testing.assert_allclose([prior.mean, prior.variance], [0.3, 0.04], rtol=1e-3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"support": "circle"}, "fourier_param with `period`"),
        ({"dim": 9}, "use implicit_prior"),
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


@pytest.fixture(scope="module")
def almond():
    return nf.ALMOND(noisy)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, shift, unit, flat",
    [("exponential", 5e4, 1e3, "p"), ("mixture", 0.0, 1e-6, "p_base")],
)
def test_a_prior_is_found_in_any_units(almond, name, shift, unit, flat):
    truth = PROBLEMS[name]
    x = truth.simulate(1)
    plain, other = (
        almond.fit(KEY, a + b * x, np.asarray(b), progress_bar=False)
        for a, b in ((0.0, 1.0), (shift, unit))
    )
    assert plain.converged and other.converged
    assert plain.summary.names == ["p_mean", "p_sd"]
    assert plain.smoothness[flat] > 100 > 10 > min(plain.smoothness.values())
    # The best normals are 0.63 and 0.48 away.
    assert distances(plain.distribution("u").cdf, truth.cdf)[1] < 0.2
    # A flexible prior learns about as much of its mean as the data's own mean tells.
    error = stats.sem(x)
    assert plain.params["p_mean"] == pytest.approx(x.mean(), abs=error / 2)
    assert plain.summary.standard_errors[0] == pytest.approx(error, rel=0.1)
    back = (other.summary.estimates - [shift, 0]) / unit
    np.testing.assert_allclose(back, plain.summary.estimates, atol=error / 100)
    errors = other.summary.standard_errors / unit
    np.testing.assert_allclose(errors, plain.summary.standard_errors, rtol=0.01)

    grid = learned_prior.bulk(truth)
    ours = np.array(other.band("u", shift + unit * grid)) * unit
    draws = shape_posterior.learned_means(x, plain.smoothness["p_base"], grid, KEY)
    theirs = np.quantile(draws, [0.025, 0.975], 0)
    assert abs(ours - theirs).mean() < 0.2 * np.diff(theirs, axis=0).mean()


@pytest.mark.slow
def test_data_with_no_spread_to_explain_leave_the_sd_at_its_boundary(almond):
    x = 3 + 0.8 * np.random.default_rng(0).standard_normal(1000)
    with pytest.warns(nf.ConvergenceWarning, match="At a boundary.*p_sd"):
        fit = almond.fit(KEY, x, np.asarray(1.0), progress_bar=False)
    assert fit.converged and fit.params["p_mean"] == pytest.approx(x.mean(), abs=1e-3)
    rough = any("errors are rough" in text for text in fit.summary.messages)
    assert fit.summary.standard_errors[0] == pytest.approx(len(x) ** -0.5, rel=0.1)
    assert rough or fit.summary.standard_errors[0] == pytest.approx(len(x) ** -0.5, rel=0.02)
    assert fit.summary.log_likelihood == pytest.approx(
        stats.norm.logpdf(x, x.mean()).sum(), abs=0.05
    )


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
