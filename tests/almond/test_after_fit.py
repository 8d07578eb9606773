"""The params' uncertainty carried forward: intervals, draws, predictions and tests."""

import warnings

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

import numpyro_fourier as nf
from problems import exact, mixed, published
from problems.coupled_exact import derivatives, refine
from problems.mixed import positive
from tests.almond.models import KEY, normal_means_data, normal_means_exact

slow = pytest.mark.slow
X = normal_means_data()
# Its variance is below that of the noise alone, so the effects' is estimated as zero.
FLAT = 2 + 0.95 * stats.zscore(X)
# Tolerances for draws are four Monte Carlo errors, if one draw in four is effective.
DRAWS = 8000
MEAN_TOLERANCE, VARIANCE_TOLERANCE = 4 / 2000**0.5, 4 * (2 / 2000) ** 0.5


def fitted(model, *args, **kwargs):
    almond = model if isinstance(model, nf.ALMOND) else nf.ALMOND(model)
    return almond.fit(KEY, *args, progress_bar=False, **kwargs)


def check_interval(found, reference):
    np.testing.assert_allclose(found, reference, rtol=0, atol=0.02 * np.ptp(reference))


def check_moments(draws, mean, variance):
    assert len(draws) == DRAWS
    np.testing.assert_allclose((draws.mean(0) - mean) / variance**0.5, 0, atol=MEAN_TOLERANCE)
    np.testing.assert_allclose(draws.var(0), variance, rtol=VARIANCE_TOLERANCE)


def non_centred(x):
    """Normal means in a form that allows sd = 0."""
    non_centred.calls += 1
    mu, sd = numpyro.param("mu", 0.0), positive("sd", 1.0)
    with numpyro.plate("units", len(x)):
        numpyro.sample("x", dist.Normal(mu + sd * numpyro.sample("z", dist.Normal()), 1.0), obs=x)


non_centred.calls = 0


def profile(x, mu=None, sd=None):
    """The log-likelihood of normal means, at its highest over whichever param is not given."""
    mu = x.mean() if mu is None else mu
    variance = max(np.mean((x - mu) ** 2), 1) if sd is None else 1 + sd**2
    return stats.norm.logpdf(x, mu, variance**0.5).sum()


@pytest.fixture(scope="module")
def almond():
    return nf.ALMOND(non_centred)


@pytest.fixture(scope="module")
def means(almond):
    return fitted(almond, X)


@pytest.fixture(scope="module")
def at_boundary(almond):
    with pytest.warns(nf.ConvergenceWarning, match="boundary"):
        return fitted(almond, FLAT)


@pytest.fixture(scope="module")
def unfinished(almond):
    with pytest.warns(nf.ConvergenceWarning, match="not converged"):
        return fitted(almond, X, init_params={"mu": 1.0, "sd": 1.0}, max_steps=1)


def test_draws_of_the_params(means):
    draws, truth = means.sample_params(KEY, DRAWS), normal_means_exact(X)
    assert set(draws) == {"mu", "sd"}
    check_moments(draws["mu"], means.params["mu"], truth.errors["mu"] ** 2)
    # A positive param is normal on the log scale.
    relative = truth.errors["sd"] / truth.estimates["sd"]
    check_moments(np.log(draws["sd"]), np.log(means.params["sd"]), relative**2)


@pytest.mark.parametrize("prob", [0.95, 0.5])
def test_derived_quantities(means, prob):
    found = means.derived(lambda p: jnp.stack([p["mu"], p["mu"] + 2 * p["sd"]]), prob=prob)
    truth = normal_means_exact(X)
    estimates = truth.estimates["mu"] + np.r_[0, 2 * truth.estimates["sd"]]
    errors = np.hypot(truth.errors["mu"], np.r_[0, 2 * truth.errors["sd"]])
    np.testing.assert_allclose((found.estimate - estimates) / errors, 0, atol=0.1)
    np.testing.assert_allclose(found.standard_error, errors, rtol=0.05)
    reach = stats.norm.ppf(0.5 + prob / 2)
    ends = (np.array([found.lower, found.upper]) - estimates) / errors
    np.testing.assert_allclose(ends, [[-reach] * 2, [reach] * 2], atol=0.1 + 0.05 * reach)


def test_a_quantity_that_turns_back_has_its_least_value_in_its_interval(means):
    truth = normal_means_exact(X)
    turn = truth.estimates["mu"] - 1.2 * truth.errors["mu"]
    found = means.derived(lambda p: (p["mu"] - turn) ** 2)
    assert found.lower <= 0 < found.estimate < found.upper


@slow
def test_theophs_half_life():
    problem = published.theoph()
    fit = fitted(problem.model, *problem.args)
    found = fit.derived(lambda p: jnp.log(2) / jnp.exp(p["log_ke"]))
    np.testing.assert_allclose([found.estimate, found.lower, found.upper], [8.11, 7.33, 8.96], 0.02)


def test_a_profile_interval_at_another_level(means):
    def excess(sd):
        return 2 * (profile(X) - profile(X, sd=sd)) - stats.chi2.ppf(0.8, 1)

    peak = normal_means_exact(X).estimates["sd"]
    ends = [optimize.brentq(excess, peak, far) for far in (0, 10)]
    before = {name: float(value) for name, value in means.params.items()}
    check_interval(means.profile_interval("sd", prob=0.8), ends)
    assert means.params == before


def test_a_profile_interval_may_end_at_a_boundary(at_boundary):
    def excess(sd):
        return 2 * (profile(FLAT) - profile(FLAT, sd=sd)) - stats.chi2.ppf(0.95, 1)

    check_interval(at_boundary.profile_interval("sd"), [0, optimize.brentq(excess, 0, 10)])


def test_a_profile_of_an_unknown_param_names_it(means):
    with pytest.raises(ValueError, match="sigma"):
        means.profile_interval("sigma")


PROFILES = {  # from lme4 and metafor
    mixed.cbpp: [("sd", (), 0.3488, 1.1113), ("beta", 0, -1.9047, -0.9462)],
    mixed.sleepstudy: [
        ("beta", 0, 237.681, 265.130),
        ("beta", (1,), 7.359, 13.576),
        ("sd", 0, 14.381, 37.716),
        ("sd", 1, 3.801, 8.753),
        ("corr", (), -0.482, 0.685),
        ("sigma", (), 22.898, 28.858),
    ],
    published.bcg: [("tau2", (), 0.1151, 0.8937)],
}


@pytest.mark.parametrize(
    "load", [mixed.cbpp, *(pytest.param(f, marks=slow) for f in (mixed.sleepstudy, published.bcg))]
)
def test_published_profile_intervals(load):
    problem = load()
    fit = fitted(problem.model, *problem.args)
    for name, index, *reference in PROFILES[load]:
        check_interval(fit.profile_interval(name, index), reference)


def test_a_param_at_its_boundary_is_held_there_with_a_warning(at_boundary):
    estimate = at_boundary.params["sd"]
    for method in (at_boundary.sample_params, at_boundary.sample_posterior):
        with pytest.warns(nf.ConvergenceWarning, match="boundary"):
            draws = method(KEY, DRAWS)
        np.testing.assert_allclose(draws["sd"], estimate)
        check_moments(draws["mu"], at_boundary.params["mu"], 1 / len(FLAT))
    with pytest.warns(nf.ConvergenceWarning, match="boundary"):
        found = at_boundary.derived(lambda p: p["mu"] + p["sd"])
    assert found.standard_error == pytest.approx(len(FLAT) ** -0.5, rel=0.05)


def ten_groups(group, num_groups, y=None):
    """With its scales known, the params' normal approximation is the flat prior's posterior."""
    mu = numpyro.param("mu", 0.0)
    with numpyro.plate("groups", num_groups):
        u = numpyro.sample("u", dist.Normal(mu, 0.5))
    numpyro.deterministic("twice_mu", 2 * mu)
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("level", u[group]), 1.0), obs=y)


Y, NAMES = np.random.default_rng(0).normal(3, 1.25**0.5, 10), list("abcdefghij")
MU_VARIANCE = 1.25 / 10
# Each group keeps a fifth of its own observation, and takes the rest from mu.
U_VARIANCE_GIVEN_MU, U_VARIANCE = 0.2, 0.2 + 0.8**2 * MU_VARIANCE


@pytest.fixture(scope="module")
def groups():
    fit = fitted(ten_groups, np.arange(10), 10, Y, coords={"groups": NAMES})
    assert fit.params["mu"] == pytest.approx(Y.mean(), abs=0.1 * MU_VARIANCE**0.5)
    return fit


def shrunk(fit):
    return 0.2 * Y + 0.8 * fit.params["mu"]


def check_joint(draws, fit):
    check_moments(draws["mu"], fit.params["mu"], MU_VARIANCE)
    check_moments(draws["u"], shrunk(fit), U_VARIANCE)
    # This holds only if each draw of u was made given its own draw of mu.
    check_moments(draws["u"] - 0.8 * draws["mu"][:, None], 0.2 * Y, U_VARIANCE_GIVEN_MU)
    np.testing.assert_allclose(draws["twice_mu"], 2 * draws["mu"], rtol=1e-6)


def test_posterior_draws_include_the_params_uncertainty(groups):
    check_joint(groups.sample_posterior(KEY, DRAWS), groups)


def test_posterior_draws_given_the_params(groups):
    draws = groups.sample_posterior(KEY, DRAWS, param_uncertainty=False)
    check_moments(draws["u"], shrunk(groups), U_VARIANCE_GIVEN_MU)
    np.testing.assert_allclose(draws["twice_mu"], 2 * groups.params["mu"], rtol=1e-6)


def test_predictions_for_known_groups(groups):
    rows = np.array([Y.argmin(), Y.argmax(), Y.argmax()])
    draws = groups.predict(KEY, rows, 10, None, num_samples=DRAWS)
    check_moments(draws["level"], shrunk(groups)[rows], U_VARIANCE)
    check_moments(draws["y"], shrunk(groups)[rows], U_VARIANCE + 1)


def test_predictions_for_new_groups(groups):
    draws = groups.predict(KEY, np.arange(2), 2, None, redraw=["u"], num_samples=DRAWS)
    check_moments(draws["level"], groups.params["mu"], MU_VARIANCE + 0.25)
    check_moments(draws["y"], groups.params["mu"], MU_VARIANCE + 1.25)
    # Two new groups share one draw of mu, and nothing else.
    check_moments(np.diff(draws["level"]), 0, 0.5)


def test_a_new_group_must_be_named_in_redraw(groups):
    with pytest.raises(ValueError, match="redraw"):
        groups.predict(KEY, np.array([10]), 11, None)
    with pytest.raises(ValueError, match="herd"):
        groups.predict(KEY, np.array([0]), 10, None, redraw=["herd"])


def test_the_export_holds_joint_draws(groups):
    idata = groups.to_arviz(KEY, num_samples=DRAWS // 4)
    posterior = idata.posterior
    assert any("normal approximation" in str(value) for value in posterior.attrs.values())
    assert {"mu", "twice_mu", "u[a]", "u[j]"} <= set(az.summary(idata).index)

    def flat(array):
        return array.values.reshape(-1, *array.shape[2:])[:DRAWS]

    check_joint({name: flat(posterior[name]) for name in ("mu", "u", "twice_mu")}, groups)
    level = flat(posterior["level"])
    check_moments(flat(idata.posterior_predictive["y"]) - level, 0, 1)
    log_likelihood = stats.norm.logpdf(Y, level)
    np.testing.assert_allclose(flat(idata.log_likelihood["y"]), log_likelihood, rtol=1e-4)


def test_sandwich_errors_match_quadrature_scores():
    def model(x, y):
        beta, sd = numpyro.param("beta", jnp.zeros(2)), positive("sd", 1.0)
        with numpyro.plate("units", y.shape[1]):
            u = numpyro.sample("u", dist.Normal(beta[0], sd))
            with numpyro.plate("visits", len(y)):
                numpyro.sample("y", dist.Poisson(jnp.exp(u + beta[1] * x)), obs=y)

    # The counts are overdispersed within a unit, which the model does not allow.
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, 150))
    y = rng.poisson(np.exp(rng.normal(1, 0.7, 150) + 0.5 * x) * rng.gamma(2, 0.5, x.shape))

    def by_unit(theta):
        def log_joint(u):
            rows = (
                y.sum(0) * u + theta[1] * (x * y).sum(0) - np.exp(u) * np.exp(theta[1] * x).sum(0)
            )
            return rows + stats.norm.logpdf(u, theta[0], theta[2])

        return exact.integrate(log_joint, -5, 6)

    plain = refine(lambda theta: by_unit(theta).sum(), theta=[1.0, 0.5, 0.7])
    theta, steps = plain.estimates["theta"], np.full(3, 1e-4)
    scores = np.array([by_unit(theta + h) - by_unit(theta - h) for h in np.diag(steps)]) / 2e-4
    influence = np.linalg.solve(derivatives(lambda t: by_unit(t).sum(), theta, steps)[1], scores)
    sandwich = np.linalg.norm(influence, axis=1)
    assert sandwich[1] > 1.5 * plain.errors["theta"][1]
    fit = fitted(model, x, y, robust=True)
    np.testing.assert_allclose(fit.summary.standard_errors, sandwich, rtol=0.05)
    assert fit.derived(lambda p: p["beta"][1]).standard_error == pytest.approx(
        sandwich[1], rel=0.05
    )


@slow
def test_the_bootstrap_has_the_sampling_distribution_and_compiles_once(means):
    first = means.bootstrap(KEY, 2)
    calls = non_centred.calls
    found = means.bootstrap(jax.random.key(1), 40)
    assert non_centred.calls == calls
    assert found["mu"].shape == found["sd"].shape == (40,) and first["mu"][0] != found["mu"][0]
    n, variance = len(X), 1 + means.params["sd"] ** 2
    mean = stats.norm(means.params["mu"], (variance / n) ** 0.5)
    assert stats.kstest(found["mu"], mean.cdf).pvalue > 0.001
    assert stats.kstest(n * (1 + found["sd"] ** 2) / variance, stats.chi2(n - 1).cdf).pvalue > 0.001


def test_the_bootstrap_shows_progress_and_reports_failures(capsys):
    def model(y):
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Bernoulli(logits=numpyro.param("logit", 0.0)), obs=y)

    # A third of the replicates have no success, and so no finite estimate.
    fit = nf.ALMOND(model).fit(KEY, np.eye(10)[0])
    assert fit.converged and fit.params["logit"] == pytest.approx(special.logit(0.1), abs=1e-3)
    capsys.readouterr()
    with pytest.warns(UserWarning, match="replicates") as caught:
        found = fit.bootstrap(KEY, 20)["logit"]
    assert "20/20" in capsys.readouterr().err
    failed = np.isnan(found)
    assert 0 < failed.sum() < 20 and any(str(failed.sum()) in str(w.message) for w in caught)
    successes = 10 * special.expit(found[~failed])
    np.testing.assert_allclose(successes, np.maximum(successes.round(), 1), atol=0.1)


def test_a_regular_likelihood_ratio_is_chi_squared(almond, means):
    null = fitted(almond, X, fixed={"mu": 1.8})
    test = nf.likelihood_ratio_test(KEY, null, means)
    assert test.statistic == pytest.approx(2 * (profile(X) - profile(X, mu=1.8)), abs=0.2)
    assert test.df == pytest.approx(1) and len(test.replicates) == 0
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1))

    table = nf.compare({"free": means, "held": null}).loc[["free", "held"]]
    assert list(table.columns) == ["log_likelihood", "mcse", "df", "aic", "bic"]
    log_likelihood, df = np.r_[profile(X), profile(X, mu=1.8)], np.r_[2, 1]
    np.testing.assert_allclose(table.log_likelihood, log_likelihood, atol=0.1)
    np.testing.assert_allclose(table.df, df)
    np.testing.assert_allclose(table.aic, 2 * df - 2 * log_likelihood, atol=0.2)
    np.testing.assert_allclose(table.bic, np.log(len(X)) * df - 2 * log_likelihood, atol=0.2)


def no_effect(x):
    with numpyro.plate("units", len(x)):
        numpyro.sample("x", dist.Normal(numpyro.param("mu", 0.0), 1.0), obs=x)


@pytest.mark.parametrize(
    ("held", "num_replicates"),
    [(True, 30), (False, None)],
)
@slow
def test_a_variance_of_zero_is_tested_by_bootstrap(almond, held, num_replicates):
    x = 2 + 1.07 * stats.zscore(X)
    null = fitted(almond, x, fixed={"sd": 0.0}) if held else fitted(no_effect, x)
    test = nf.likelihood_ratio_test(KEY, null, fitted(almond, x), num_replicates)
    assert test.statistic == pytest.approx(2 * (profile(x) - profile(x, sd=0)), abs=0.2)
    replicates = np.asarray(test.replicates)
    assert (len(replicates) == num_replicates) if held else (len(replicates) >= 19)
    larger = np.sum(replicates >= test.statistic)
    assert test.p_value == pytest.approx((1 + larger) / (1 + len(replicates)))
    # Under the null, n times the variance is chi-squared. Over half the statistics are then zero.
    n = len(x)
    for variance in (1.04, x.var()):
        level = n * (variance - 1 - np.log(variance))
        chance = stats.chi2.sf(n * variance, n - 1)
        assert stats.binomtest(np.sum(replicates > level), len(replicates), chance).pvalue > 0.001


def test_fits_to_different_data_cannot_be_compared(almond, means):
    other = fitted(almond, X + 1, fixed={"mu": 3.0})
    with pytest.raises(ValueError, match="different data"):
        nf.compare({"one": means, "other": other})
    with pytest.raises(ValueError, match="different data"):
        nf.likelihood_ratio_test(KEY, other, means)


def test_rows_may_be_reordered_but_outcomes_may_not_change_rows():
    def logistic(x, y):
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Bernoulli(logits=numpyro.param("b", 0.0) * x), obs=y)

    x, almond = np.linspace(-2, 2, 40), nf.ALMOND(logistic)
    y = np.random.default_rng(0).random(40) < stats.logistic.cdf(x)
    fit = fitted(almond, x, y)
    table = nf.compare({"one": fit, "reversed": fitted(almond, x[::-1], y[::-1])})
    assert np.ptp(table.log_likelihood) < 1e-3
    with pytest.raises(ValueError, match="different data"):
        nf.compare({"one": fit, "other": fitted(almond, x, y[::-1])})


METHODS = {
    "sample_params": lambda fit: fit.sample_params(KEY),
    "derived": lambda fit: fit.derived(lambda p: 2 * p["mu"]),
    "profile_interval": lambda fit: fit.profile_interval("mu"),
    "sample_posterior": lambda fit: fit.sample_posterior(KEY, 16),
    "predict": lambda fit: fit.predict(KEY, X, num_samples=16),
    "bootstrap": lambda fit: fit.bootstrap(KEY, 1),
    "band": lambda fit: fit.band("z", np.zeros(1)),
    "to_arviz": lambda fit: fit.to_arviz(num_samples=8),
}


@pytest.mark.parametrize("name", METHODS)
def test_each_method_warns_of_a_fit_that_has_not_converged(unfinished, name):
    with pytest.warns(nf.ConvergenceWarning, match="not converged"):
        METHODS[name](unfinished)


def test_comparisons_warn_only_of_a_fit_that_has_not_converged(almond, means, unfinished):
    null = fitted(almond, X, fixed={"mu": -5.0})
    for compare in (
        lambda fit: nf.compare({"null": null, "full": fit}),
        lambda fit: nf.likelihood_ratio_test(KEY, null, fit),
    ):
        with pytest.warns(nf.ConvergenceWarning, match="not converged"):
            compare(unfinished)
        with warnings.catch_warnings(action="error", category=nf.ConvergenceWarning):
            compare(means)
