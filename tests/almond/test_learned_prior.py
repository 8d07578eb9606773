"""A learned prior's smoothness, its uncertainty, and its test against the normal.

These are single seeded cases. benchmarks/learned_prior.py measures the rates.
"""

import warnings

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import numpyro_fourier as nf
from problems import coupled, learned_prior, published, shape_posterior
from problems.mixed import positive
from problems.normal_means import PROBLEMS, distances
from tests.almond.models import KEY

slow = pytest.mark.slow
MIXTURE, NORMAL = PROBLEMS["mixture"], PROBLEMS["normal"]
X = MIXTURE.simulate(0)
GRID = np.linspace(-8, 11, 951)


def fitted(model, *args, **kwargs):
    return nf.ALMOND(model, **kwargs).fit(KEY, *args, progress_bar=False)


def density(fit, site, grid):
    return np.exp(np.asarray(fit.distribution(site).log_prob(grid), float))


@pytest.fixture(scope="module")
def both():
    """Fits to the mixture and then to the normal, and how often the second called the model."""
    calls = []

    def model(x):
        calls.append(None)
        learned_prior.normal_means(x)

    almond = nf.ALMOND(model)
    first = almond.fit(KEY, X, progress_bar=False)
    calls.clear()
    second = almond.fit(KEY, NORMAL.simulate(0), progress_bar=False)
    return first, second, len(calls)


@pytest.fixture(scope="module")
def bimodal(both):
    return both[0]


def test_the_prior_is_recovered_and_its_likelihood_has_no_penalty(bimodal):
    assert bimodal.converged, bimodal.summary.messages
    # Twice the median over many data sets. The normal of that mean and variance is 0.48 away.
    assert distances(bimodal.distribution("u").cdf, MIXTURE.cdf, GRID)[1] < 2 * 0.115
    marginal = np.trapezoid(stats.norm.pdf(X[:, None], GRID) * density(bimodal, "u", GRID), GRID)
    assert bimodal.summary.log_likelihood == pytest.approx(np.log(marginal).sum(), abs=0.2)


def test_smoothness_follows_the_data_without_recompiling(both):
    bimodal, normal, calls = both
    assert calls == 0 and normal.converged
    assert set(normal.smoothness) == {"shape"}
    assert normal.smoothness["shape"] > max(4, bimodal.smoothness["shape"])
    assert distances(normal.distribution("u").cdf, NORMAL.cdf, GRID)[1] < 2 * 0.06


@slow
def test_each_series_has_its_own_smoothness():
    def model(x):
        for name, row in zip(("bimodal", "normal", "given"), x, strict=True):
            base = dist.Normal(numpyro.param(f"{name}_loc", 0.0), positive(f"{name}_scale", 1.0))
            prior = nf.fourier_param(name, 6, base, smoothness=7.0 if name == "given" else "auto")
            with numpyro.plate(f"{name}_rows", len(row)):
                numpyro.sample(f"{name}_x", prior, obs=row)

    rng = np.random.default_rng(0)
    fit = fitted(model, np.stack([truth.sample(rng, 500) for truth in (MIXTURE, NORMAL, MIXTURE)]))
    assert fit.smoothness["normal"] > max(4, fit.smoothness["bimodal"])
    assert fit.smoothness["given"] == 7


@slow
def test_a_series_too_long_for_its_smoothness_to_be_chosen_says_so():
    def model(x):
        with numpyro.plate("rows", len(x)):
            numpyro.sample(
                "x", nf.fourier_param("shape", 97, dist.Normal(), smoothness="auto"), obs=x
            )

    with pytest.warns(nf.ConvergenceWarning, match="smoothness of 'shape' was left at its default"):
        fit = nf.ALMOND(model).fit(KEY, np.linspace(-2, 2, 50), max_steps=5, progress_bar=False)
    assert fit.smoothness["shape"] == 4


def test_the_band_covers_the_truth(both):
    covered = []
    for fit, truth in zip(both[:2], (MIXTURE, NORMAL), strict=True):
        grid = learned_prior.bulk(truth)
        (lower, upper), (inner_lower, inner_upper) = (fit.band("u", grid, p) for p in (0.95, 0.5))
        assert np.all((0 <= lower) & (lower <= inner_lower) & (inner_upper <= upper))
        assert np.mean(inner_upper - inner_lower) < np.mean(upper - lower) / 2
        covered.append((lower <= truth.pdf(grid)) & (truth.pdf(grid) <= upper))
    # The average over data sets is to be 0.9, and a band that misses does so for a whole stretch.
    assert np.mean(covered) > 0.7


@pytest.mark.slow
def test_the_band_and_the_mass_between_the_modes_are_those_of_nuts(bimodal):
    grid, draws = shape_posterior.densities(X, KEY, 1000)
    bulk, between = abs(grid - 1.5) < 2.5, abs(grid - 1.5) < 0.5
    ours, theirs = bimodal.band("u", grid[bulk]), np.quantile(draws[:, bulk], [0.025, 0.975], 0)
    # An end from a few hundred effective draws is known to a twentieth of the width.
    assert abs(ours - theirs).mean() < 0.15 * np.diff(theirs, axis=0).mean()

    step = grid[1] - grid[0]
    ends, masses = grid[between][[0, -1]] + [-step / 2, step / 2], step * draws[:, between].sum(1)
    found = bimodal.derived(lambda params: jnp.diff(bimodal.distribution("u", params).cdf(ends)))
    theirs = np.quantile(masses, [0.025, 0.975])
    np.testing.assert_allclose(np.ravel(found[2:]), theirs, atol=0.2 * np.ptp(theirs))
    normal = stats.norm(X.mean(), np.sqrt(X.var() - 1))
    assert 0 < found.lower < found.upper < np.diff(normal.cdf(ends))


def test_new_units_have_the_distribution_of_held_out_data(bimodal):
    new = bimodal.predict(KEY, X, redraw=["u"], num_samples=40)["x"]
    assert stats.ks_2samp(np.ravel(new), MIXTURE.simulate(1)).statistic < 0.07  # two sets' noise
    assert np.mean(abs(bimodal.sample_posterior(KEY, 40)["u"] - 1.5) < 0.5) < 0.13  # normal: 0.23


@slow
def test_a_shape_whose_posterior_cannot_be_drawn_warns():
    fit = nf.ALMOND(learned_prior.normal_means, num_freqs=4).fit(
        KEY, X[:200], robust=True, progress_bar=False
    )
    with pytest.warns(nf.ConvergenceWarning, match="from a normal approximation"):
        lower, upper = fit.band("u", np.array([0.0, 3.0]))
    assert np.all((0 <= lower) & (lower < upper))


@slow
def test_intercepts_keep_their_errors_in_the_draws_of_a_mixed_model():
    data = learned_prior.simulate_logistic(learned_prior.EFFECTS["bimodal"], 0)[0]
    fit = fitted(learned_prior.logistic, *data)
    with warnings.catch_warnings(action="error", category=nf.ConvergenceWarning):
        draws = fit.sample_params(KEY)
    for name, error in zip(fit.summary.names, fit.summary.standard_errors, strict=True):
        assert draws[name].std() == pytest.approx(error, rel=0.25), name
        assert draws[name].mean() == pytest.approx(fit.params[name], abs=error), name


def test_the_priors_mean_sd_and_quantiles_have_intervals(bimodal):
    def features(params):
        prior = bimodal.distribution("u", params)
        return jnp.stack([prior.mean, prior.variance**0.5, prior.icdf(0.2), prior.icdf(0.7)])

    found = bimodal.derived(features)
    # Those quantiles are the centres of the two components.
    truth = np.array([1.8, np.sqrt(0.25 + 0.4 * 0.6 * 9), 0.0, 3.0])
    assert np.all(np.abs(found.estimate - truth) < 4 * found.standard_error)
    assert np.all((found.lower < found.estimate) & (found.estimate < found.upper))
    # A flexible prior learns about as much of its mean and variance as the data's moments tell.
    moments = np.r_[X.std(), np.std((X - X.mean()) ** 2) / (2 * truth[1])] / np.sqrt(len(X))
    np.testing.assert_allclose(found.standard_error[:2], moments, rtol=0.15)


def test_draws_of_the_params_include_the_coefficients(bimodal):
    coefs = bimodal.sample_params(KEY, 50)["shape_coefs"]
    assert coefs.shape == (50, 12, 2) and np.all(coefs.std(0) > 0)


def test_each_draw_of_the_latents_follows_its_draw_of_the_prior(bimodal):
    draws = bimodal.sample_posterior(KEY, 200)
    draws = {name: np.asarray(x) for name, x in draws.items()}

    def log_prior(params):
        prior = nf.fitted_distribution(learned_prior.normal_means, params, "u", X)
        return prior.log_prob(GRID)

    priors = np.exp(jax.jit(jax.vmap(log_prior))({name: draws[name] for name in bimodal.params}))
    kernel = stats.norm.pdf(X, GRID[:, None])
    total = priors @ kernel
    between = special.expit(10 * (0.8 - abs(GRID - 1.5)))
    for f, u in ((GRID, draws["u"]), (between, np.interp(draws["u"], GRID, between))):
        mean = priors * f @ kernel / total
        sd = np.sqrt((priors * f**2 @ kernel / total - mean**2).sum(1))
        # Draws that ignored the params would have an sd of over 1.4, which is 8 errors too much.
        assert np.std(mean.sum(1) / sd) > 1
        assert np.std((u - mean).sum(1) / sd) == pytest.approx(1, abs=0.15)
        assert stats.kstest((u - mean).sum(1) / sd, "norm").pvalue > 0.001


def test_the_plot_shows_the_prior_and_its_band(bimodal, request):
    ax = nf.plot_density(bimodal, site="u")
    request.addfinalizer(lambda: plt.close(ax.figure))
    grid, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, density(bimodal, "u", grid), rtol=1e-3, atol=1e-5)
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert heights.max() == pytest.approx(bimodal.band("u", grid)[1].max(), rel=0.05)


def test_a_site_that_the_model_lacks_is_named(bimodal):
    with pytest.raises(ValueError, match="ability"):
        bimodal.distribution("ability")


@slow
def test_two_modes_are_told_from_the_normal(bimodal):
    normal = fitted(learned_prior.normal_means, X, num_freqs=0)
    test = nf.likelihood_ratio_test(KEY, normal, bimodal, num_replicates=4)
    gain = bimodal.summary.log_likelihood - stats.norm.logpdf(X, X.mean(), X.std()).sum()
    assert test.statistic == pytest.approx(2 * gain, abs=0.4)
    assert len(test.replicates) == 4 and test.p_value == pytest.approx(1 / 5)
    # Data drawn from the null gain no more than 24 free coefficients could by chance.
    assert np.max(test.replicates) < stats.chi2.isf(0.001, 24) < test.statistic
    table = nf.compare({"normal": normal, "flexible": bimodal})
    assert table.aic.idxmin() == "flexible" and 2 < table.df["flexible"] < 2 + 24


@slow
def test_a_standardized_ability_leaves_every_item_its_error():
    problem = published.lsat7(
        lambda: nf.fourier_param("shape", 8, smoothness="auto", standardize=True)
    )
    fit = fitted(problem.model, *problem.args)
    assert fit.converged and not any("standardize" in text for text in fit.summary.messages)
    # Five items say little of the shape, so the fit stays near the normal one.
    assert np.abs(problem.misses(fit.params)).max() < 2
    ratios = coupled.error_ratios(problem, fit.summary)
    assert np.all((0.5 < ratios) & (ratios < 2)), ratios

    grid = np.linspace(-10, 10, 1001)
    weights = 0.02 * density(fit, "ability", grid)
    np.testing.assert_allclose([weights @ grid**k for k in range(3)], [1, 0, 1], atol=1e-3)
    logits, y = fit.params["intercept"] + fit.params["slope"] * grid[:, None], problem.args[0]
    answers = np.exp(y @ special.log_expit(logits).T + (1 - y) @ special.log_expit(-logits).T)
    assert fit.summary.log_likelihood == pytest.approx(np.log(answers @ weights).sum(), abs=0.2)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_fourier.ConvergenceWarning")
def test_the_summary_asks_for_standardize_where_it_is_needed():
    problem = published.lsat7(lambda: nf.fourier_param("shape", 8, dist.Normal()))
    messages = fitted(problem.model, *problem.args).summary.messages
    assert any("standardize" in text for text in messages)
