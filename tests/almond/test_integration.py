"""The choice among the ways of integrating out the latents, and the accuracy of each."""

import functools
import warnings

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import numpyro_fourier as nf
from problems import integrals, large, learned_prior, mixed, published
from problems.mixed import Problem
from tests.almond.models import KEY, normal_means, normal_means_data, normal_means_exact

# How far the estimates may lie from the maximum, in standard errors.
MISS = {"exact": 0.01, "quadrature": 0.01, "importance": 0.05, "langevin": 0.15}
ROUNDING = 1e-3  # of the references' log-likelihoods

TYPICAL = {
    "no latents": (integrals.no_latents, "exact"),
    "sleepstudy": (mixed.sleepstudy, "exact"),
    "penicillin": (mixed.penicillin, "exact"),
    "cbpp": (mixed.cbpp, "quadrature"),
    "theoph": (published.theoph, "quadrature"),
    "units of 5": (functools.partial(integrals.nested, 30, 4), "importance"),
    "units of 31": (functools.partial(integrals.nested, 10, 30), "langevin"),
}


def fitted(problem, key=KEY, **options):
    """A fit, and whether it warned that its standard errors are rough."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = nf.ALMOND(problem.model).fit(key, *problem.args, progress_bar=False, **options)
    return fit, any(
        x.category is nf.ConvergenceWarning and "rough" in str(x.message) for x in caught
    )


@functools.cache
def typical(name):
    problem = TYPICAL[name][0]()
    return problem, *fitted(problem)


def in_order(values):
    """As a summary lists them."""
    return np.hstack([values[name] for name in sorted(values)])


def check(problem, fit, rough=False):
    """The likelihood is within its stated error. Unless the fit is rough, all the rest is right."""
    summary, errors = fit.summary, in_order(problem.errors)
    assert summary.log_likelihood_mcse < 0.5  # or any likelihood would pass
    misses = (summary.estimates - in_order(problem.estimates)) / errors
    np.testing.assert_allclose(misses, 0, atol=0.5 if rough else MISS[summary.integration])
    # The stated error is of the likelihood at the estimates, which lies a little below the maximum.
    allowed = 4 * summary.log_likelihood_mcse + misses @ misses / 2 + ROUNDING
    assert summary.log_likelihood == pytest.approx(problem.log_likelihood, abs=allowed)
    if not rough:
        np.testing.assert_allclose(summary.standard_errors, errors, rtol=0.02)
        assert fit.converged


def check_same(first, second):
    for field in ("estimates", "standard_errors"):
        gaps = getattr(first.summary, field) - getattr(second.summary, field)
        np.testing.assert_allclose(gaps / first.summary.standard_errors, 0, atol=1e-3)


@pytest.mark.parametrize("name", TYPICAL)
def test_a_typical_model_gets_its_method(name):
    (problem, fit, rough), method = typical(name), TYPICAL[name][1]
    assert fit.summary.integration == method
    assert method in str(fit).lower()
    assert not rough or method == "langevin"
    check(problem, fit, rough)
    if method in ("exact", "quadrature"):
        assert fit.summary.log_likelihood_mcse < 0.01


@pytest.mark.parametrize("name", ["sleepstudy", "cbpp", "theoph"])
def test_two_keys_agree(name):
    problem, fit, _ = typical(name)
    check_same(fit, fitted(problem, jax.random.key(1))[0])


@pytest.mark.parametrize("load", [integrals.nearly_gaussian, integrals.gaussian_at_the_start])
def test_a_posterior_that_only_looks_gaussian(load):
    fit, rough = fitted(problem := load())
    assert fit.summary.integration != "exact"
    check(problem, fit, rough)


@pytest.mark.parametrize(
    "load",
    [
        integrals.kink,
        pytest.param(functools.partial(integrals.kink, centred=False), id="moving_kink"),
        integrals.second_mode,
        integrals.sharp_at_the_estimates,
    ],
)
def test_a_unit_that_few_nodes_get_wrong(load):
    check(problem := load(), *fitted(problem))


@pytest.mark.parametrize("load", [integrals.pole, integrals.jump])
def test_a_scalar_unit_that_is_not_smooth_gets_quadrature(load):
    # Chains seldom cross a pole, and would leave the estimates up to a standard error off.
    fit, _ = fitted(problem := load())
    assert fit.summary.integration == "quadrature"
    check(problem, fit)


def test_langevin_on_request():
    fit, rough = fitted(problem := mixed.cbpp(), integration="langevin")
    assert fit.summary.integration == "langevin" and "langevin" in str(fit).lower()
    assert fit.summary.log_likelihood_mcse > 0
    check(problem, fit, rough)


@pytest.mark.parametrize("name", ["penicillin", "cbpp"])
@pytest.mark.slow
def test_run_goes_on_from_a_computed_fit(name):
    problem, fit, _ = typical(name)
    almond, state = nf.ALMOND(problem.model), fit.result.state
    # Too few steps to get there from the start, or to recover from chains that are out of place.
    result = almond.run(KEY, 20, *problem.args, init_state=state, progress_bar=False)
    assert result.state.step == state.step + 20
    assert np.isfinite(result.losses).all()
    assert np.abs(problem.misses(result.params)).max() < 0.3
    axes = nf.plot_convergence(almond, result)
    plt.close(axes[0].figure)
    assert [ax.get_ylabel() for ax in axes[-3:]] == ["acceptance rate", "step size", "chain length"]
    assert 0.3 < axes[-3].lines[0].get_ydata()[-1] <= 1


@pytest.mark.parametrize("name", ["sleepstudy", "cbpp"])
def test_float32(name):
    load, method = TYPICAL[name]
    fit, _ = fitted(problem := load(), precision="float32")
    assert fit.summary.integration == method
    check(problem, fit)


def test_a_model_keeps_its_own_argument_named_integration():
    def model(y, integration=1.0):
        noise = dist.Normal(numpyro.param("flux", 0.0), integration**-0.5)
        numpyro.sample("y", noise, obs=y)

    y = np.random.default_rng(0).normal(3, 0.5, 25)
    value = stats.norm.logpdf(y, y.mean(), 0.5).sum()
    problem = Problem(model, (y,), {"flux": y.mean()}, {"flux": 0.1}, value)
    check(problem, fitted(problem, integration=4.0)[0])


@pytest.mark.parametrize(
    "option, value",
    [
        ("integration", "laplace"),
        ("integration", 3),
        ("integrate_out", ("gamma",)),
        ("integrate_out", ("u",)),  # a latent, not a param
        ("integrate_out", 3),
    ],
)
def test_a_bad_option_is_refused(option, value):
    x = normal_means_data()
    with pytest.raises((TypeError, ValueError), match=f"`{option}`"):
        fitted(Problem(normal_means, (x,), *normal_means_exact(x)), **{option: value})


def test_reml_is_lme4s():
    problem = integrals.sleepstudy_reml()
    fit, _ = fitted(problem, integrate_out=("beta",))
    summary = fit.summary
    assert summary.integration == "exact"
    assert summary.names == ["beta[0]", "beta[1]", "corr", "sd[0]", "sd[1]", "sigma"]
    check(problem, fit)  # lme4 has no errors for the variances
    # lme4 1.1-31: lmer(Reaction ~ Days + (Days | Subject), sleepstudy)
    estimates = [251.4051, 10.46729, 0.06555, 24.7404, 5.92213, 25.5918]
    np.testing.assert_allclose(
        (summary.estimates - estimates) / summary.standard_errors, 0, atol=2e-3
    )
    np.testing.assert_allclose(fit.to_frame().std_error[:2], [6.82456, 1.54579], rtol=1e-3)
    assert summary.log_likelihood == pytest.approx(-871.8141, abs=1e-3)
    assert summary.degrees_of_freedom == pytest.approx(6)
    assert summary.aic == pytest.approx(1755.628, abs=2e-3)
    with pytest.raises(ValueError, match="REML|restricted|integrate_out"):
        nf.compare({"restricted": fit, "full": typical("sleepstudy")[1]})


@pytest.mark.slow
def test_the_errors_under_a_learned_prior():
    rng, smoothness = np.random.default_rng(0), 2.0
    truth = learned_prior.EFFECTS["bimodal"].sample(rng, 120)
    args = integrals.simulate_binary(rng, 2.5 * truth, 7)
    unsolved = Problem(learned_prior.intercepts(120, 3, smoothness), args, {}, {}, np.nan)
    fit, _ = fitted(unsolved)
    assert fit.summary.integration == "quadrature"
    # The penalised likelihood can have several maxima, so the reference climbs the fit's own.
    found = integrals.learned_binary(*args, smoothness, fit.params)
    check(unsolved._replace(**found._asdict()), fit)
    check_same(fit, fitted(unsolved, jax.random.key(1))[0])


@pytest.mark.slow
def test_a_factor_keeps_the_sign_that_it_starts_with():
    # The likelihood is the same with every slope negated, and a first step can reach that far.
    fit, _ = fitted(large.item_responses(10_000))
    true = np.random.default_rng(0).uniform(0.6, 2, 40)
    assert fit.converged
    assert (abs(fit.params["slope"] - true) < 4 * fit.summary.standard_errors[40:]).all()


@pytest.mark.slow
def test_zero_inflated_negative_binomial_counts():
    """The inflation is barely identified, so a little noise in the information moves its error."""
    fit, _ = fitted(problem := integrals.simulated_salamanders())
    assert fit.summary.integration == "quadrature"
    check(problem, fit)
