"""Fits that are hard to judge: "converged" must be true, and what is wrong must have its name."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import numpyro_fourier as nf
from problems import random_mixed
from problems.exact import integrate, maximise
from problems.mixed import positive
from problems.random_mixed import FALSE_BEYOND, Data
from tests.almond.judged import check_right, says, warned
from tests.almond.models import KEY


@functools.cache
def almond_for(family):
    """One object for each family, so that data of one shape share what is compiled."""
    return nf.ALMOND(random_mixed.model(family))


def by_fit(almond, *args, **options):
    fit, texts = warned(almond.fit, KEY, *args, progress_bar=False, **options)
    assert fit.converged == fit.summary.converged
    assert set(fit.summary.messages) == set(texts)
    assert fit.converged or texts
    return fit.params, fit.summary


by_chains = functools.partial(by_fit, integration="langevin")


def by_run(almond, *args, **options):
    result = almond.run(KEY, 1000, *args, progress_bar=False, **options)
    summary, texts = warned(almond.summary, KEY, result, *args)
    assert set(summary.messages) == set(texts)
    assert summary.converged or texts
    return result.params, summary


slow = pytest.mark.slow
EVERY_WAY = pytest.mark.parametrize(
    "method", [by_fit, pytest.param(by_chains, id="by_chains"), pytest.param(by_run, marks=slow)]
)


@pytest.mark.long
def test_the_estimates_are_as_near_the_maximum_as_their_monte_carlo_error_says():
    """Many groups of all zeros, whose posteriors are far from normal, show any bias."""
    rng = np.random.default_rng(0)
    x = np.stack([np.ones((300, 7)), rng.standard_normal((300, 7))], -1)
    eta = x @ [-3.0, 1.0] + 4 * rng.standard_normal((300, 1))
    data = Data("logistic", x, random_mixed.respond("logistic", rng, eta))
    exact, almond = random_mixed.maximum(data), almond_for("logistic")
    options = {"integration": "langevin", "progress_bar": False}
    fits = [almond.fit(key, *data.args, **options) for key in jax.random.split(KEY, 30)]
    misses = np.array([exact.misses(fit.params) for fit in fits])
    stated = np.array([fit._analysis.solution.noise for fit in fits])
    ratios = (misses**2).mean(0) / (stated**2).mean(0)
    assert ratios.max() < stats.chi2.isf(0.001, len(fits)) / len(fits)


@slow
def test_a_weak_variance_is_not_taken_for_singular_short_of_its_maximum():
    data, start = random_mixed.draw(65)  # its sd is 1.4 standard errors from zero
    exact, almond = random_mixed.maximum(data), almond_for(data.family)
    for key in jax.random.split(KEY, 8):
        fit = almond.fit(key, *data.args, init_params=start, progress_bar=False)
        check_right(fit.params, fit.summary, exact)


def forty_groups(family, level, sd, columns=None):
    """An intercept, a covariate and a dummy, unless ``columns`` makes others of the covariate."""
    rng = np.random.default_rng(0)
    t = rng.integers(-10, 11, (40, 10)) / 10
    dummy = np.broadcast_to(np.arange(10) == 0, t.shape)
    x = np.stack([np.ones(t.shape), *(columns(t, dummy) if columns else (t, dummy))], -1)
    eta = level + 0.5 * t + sd * rng.standard_normal((40, 1))
    return Data(family, x, random_mixed.respond(family, rng, eta))


def year(t):
    return np.round(2013 + 10 * t)


AWKWARD = {
    "year squared": ("poisson", 1.0, 0.5, lambda t, _: (year(t), year(t) ** 2)),
    "year": ("logistic", 0.0, 1.0, lambda t, dummy: (year(t), dummy)),
    "counts near 270,000": ("poisson", 12.5, 0.4),
    "counts near 100,000": ("poisson", 11.5, 0.4),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_fit_needs_no_centring(name):
    data = forty_groups(*AWKWARD[name])
    check_right(*by_fit(almond_for(data.family), *data.args), random_mixed.maximum(data))


@slow
@pytest.mark.parametrize("name", AWKWARD)
def test_float32_is_right_or_says_that_it_is_not(name):
    data = forty_groups(*AWKWARD[name])
    params, summary = by_run(almond_for(data.family), *data.args)
    assert not says(summary, "singular") and not says(summary, "jumps")
    if summary.converged:
        assert random_mixed.miss(data, params) < FALSE_BEYOND
        exact = random_mixed.maximum(data)
        errors = np.r_[exact.errors["beta"], exact.errors["sd"]]
        np.testing.assert_allclose(summary.standard_errors, errors, rtol=0.05)
    else:
        assert says(summary, "float32") or says(summary, "still to go"), summary.messages


@EVERY_WAY
@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_separation_is_named(method, family):
    data = forty_groups(family, 0.5, 0.7)
    data.y[:, 0] = family == "logistic"
    assert random_mixed.separated(data)
    _, summary = method(almond_for(family), *data.args)
    assert not summary.converged and says(summary, "separation", "beta"), summary.messages


@slow
def test_pairs_that_always_agree_have_an_infinite_sd():
    y = np.repeat(np.arange(120) < 40, 2).reshape(120, 2).astype(int)
    almond, args = almond_for("logistic"), Data("logistic", np.ones((120, 2, 1)), y).args

    def joint(eta):
        return stats.norm.logpdf(eta, -123, 279) + 2 * special.log_expit([1, -1] * eta)

    exact = integrate(joint, -2500, 2500, 20_000) @ [40, 80]
    assert exact == pytest.approx(-76.7, abs=0.05)
    found = almond.log_marginal_likelihood(KEY, {"beta": np.array([-123.0]), "sd": 279.0}, *args)
    assert abs(found.value - exact) < min(0.1, 4 * found.mcse + 1e-3)

    _, summary = by_fit(almond, *args)
    assert not summary.converged and says(summary, "infinite", "sd"), summary.messages


@EVERY_WAY
def test_a_scale_started_far_too_small_is_not_taken_for_zero(method):
    data = forty_groups("normal", 3.0, 1.0)
    data = data._replace(y=2e4 * data.y)
    params, summary = method(almond_for("normal"), *data.args, init_params={"sigma": 2e4})
    if method is by_run:  # whose steps cannot leave, since the gradient vanishes there
        assert not summary.converged and says(summary, "trapped", "sd"), summary.messages
    else:
        check_right(params, summary, random_mixed.maximum(data))


def test_a_maximum_at_zero_is_a_boundary():
    data = forty_groups("normal", 3.0, 0.0)
    data = data._replace(y=data.y - 0.5 * data.y.mean(1, keepdims=True))
    assert random_mixed.kind(data) == "boundary"
    params, summary = by_fit(almond_for("normal"), *data.args)
    assert summary.converged and says(summary, "boundary", "sd"), summary.messages
    assert random_mixed.miss(data, params) < FALSE_BEYOND
    assert np.isnan(summary.standard_errors).tolist() == [name == "sd" for name in summary.names]


@slow
def test_latents_with_two_narrow_modes():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(1, 0.7, 100) ** 2, 0.02)

    def model(y):
        mu, sd = numpyro.param("mu", 0.5), positive("sd", 1.0)
        with numpyro.plate("units", 100):
            u = numpyro.sample("u", dist.Normal(mu, sd))
            numpyro.sample("y", dist.Normal(u**2, 0.02), obs=y)

    grid = np.linspace(-4, 4, 4001)
    given = stats.norm.pdf(y[:, None], grid**2, 0.02) * (grid[1] - grid[0])
    exact = maximise(lambda mu, sd: np.log(given @ stats.norm.pdf(grid, mu, sd)), mu=1.0, sd=0.7)
    params, summary = by_fit(nf.ALMOND(model), y)
    check_right({**params, "mu": abs(params["mu"])}, summary, exact)  # its sign is arbitrary


@EVERY_WAY
def test_a_saddle_in_a_nuisance_is_not_a_maximum(method):
    y = np.random.default_rng(0).normal(1, 3, 100)

    def model(y):
        sd = 1 + numpyro.param("b", 0.0, nuisance=True) ** 2
        numpyro.sample("y", dist.Normal(numpyro.param("mu", 0.0), sd), obs=y)

    _, summary = method(nf.ALMOND(model), y)
    if method is by_run:
        assert not summary.converged and says(summary, "not at a maximum"), summary.messages
    else:
        best = stats.norm.logpdf(y, y.mean(), y.std()).sum()
        assert summary.converged and summary.log_likelihood == pytest.approx(best, abs=0.01)


def test_params_that_enter_as_their_sum_count_once():
    y = np.random.default_rng(0).normal(3, np.sqrt(2), 50)

    def model(y):
        mean = numpyro.param("parts", jnp.zeros(5)).sum()
        with numpyro.plate("units", 50):
            numpyro.sample("y", dist.Normal(numpyro.sample("u", dist.Normal(mean, 1)), 1), obs=y)

    params, summary = by_fit(nf.ALMOND(model), y)
    assert summary.converged and says(summary, "singular", "parts"), summary.messages
    assert np.isnan(summary.standard_errors).all()
    assert abs(params["parts"].sum() - y.mean()) < 0.1 * np.sqrt(2 / 50)
    assert summary.degrees_of_freedom == pytest.approx(1)
    best = stats.norm.logpdf(y, y.mean(), np.sqrt(2)).sum()
    assert summary.aic == pytest.approx(2 - 2 * best, abs=0.2)


@slow
def test_twenty_draws_show_chains_that_are_stuck_apart():
    # The modes are at +-0.9 y. In 60 dimensions no chain crosses between them, though in each one
    # they are so close that R-hat is about 2.
    def model(y):
        u = numpyro.sample("u", dist.Normal(jnp.zeros(60), 3).to_event(1))
        either = dist.Normal(jnp.stack([u, -u]), 1).log_prob(y).sum(1)
        numpyro.factor("y", jax.nn.logsumexp(either))

    sample = functools.partial(
        nf.ALMOND(model, num_chains=16).sample_posterior, num_samples=20, group_by_chain=True
    )
    draws, texts = warned(sample, KEY, {}, np.full(60, 1.5))
    assert set(np.sign(draws["u"].mean((1, 2)))) == {-1, 1}
    assert any("stuck apart" in text and "R-hat" in text for text in texts)
    assert not warned(sample, KEY, {}, np.zeros(60))[1]  # one mode, so no false alarm


@slow
def test_a_pointwise_term_of_exactly_zero_keeps_its_place():
    x, widths = np.array([0.5, -1.0, 2.0, 0.0]), np.array([2.0, 1.0, 4.0])

    def model(x, widths):
        with numpyro.plate("units", 4):
            numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal()), 1), obs=x)
        with numpyro.plate("others", 3):
            numpyro.sample("w", dist.Uniform(0, widths), obs=jnp.full(3, 0.5))

    found = nf.ALMOND(model).log_marginal_likelihood(KEY, {}, x, widths)
    exact = np.r_[stats.norm.logpdf(x, 0, np.sqrt(2)), -np.log(widths)]
    np.testing.assert_allclose(found.pointwise, exact, atol=4 * found.mcse + 1e-3)


def test_the_quadrature_agrees_with_a_closed_form():
    # Balanced one-way normal data, whose maximum is in the two mean squares.
    y = np.random.default_rng(0).normal(np.linspace(-2, 4, 12)[:, None], 1, (12, 5))
    within = y.var(1, ddof=1).mean()
    exact = random_mixed.maximum(Data("normal", np.ones((12, 5, 1)), y))
    expected = {"beta": y.mean(), "sd": np.sqrt(y.mean(1).var() - within / 5), "sigma": within**0.5}
    assert exact.misses(expected).max() < 1e-3
    assert exact.errors["beta"] == pytest.approx(y.mean(1).std() / np.sqrt(12), rel=1e-3)


# The first seeds of benchmarks/verdict.py that have 20 groups, so that each family compiles once.
SLICE = [seed for seed in range(48) if seed // 3 % 4 == 1]
SLICE += [172]  # separated so far out that a share of a standard error overflows


def test_a_slice_of_the_random_models():
    kinds, unfinished = set(), []
    for seed in SLICE:
        data, start = random_mixed.draw(seed)
        kinds.add(kind := random_mixed.kind(data))
        params, summary = by_fit(almond_for(data.family), *data.args, init_params=start)
        if summary.converged:
            assert random_mixed.miss(data, params) < FALSE_BEYOND, seed
        elif kind == "separated":
            assert says(summary, "separation"), (seed, summary.messages)
        else:
            unfinished.append((seed, summary.messages))
    assert kinds == {"regular", "boundary", "separated"}
    assert not unfinished
