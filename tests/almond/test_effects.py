"""random_effects in a user's own model, and the tables, tests and residuals that follow any fit."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import optimize, stats

import numpyro_fourier as nf
from tests.almond.models import KEY

slow = pytest.mark.slow
GROUP = np.repeat(np.arange(40), 15)


def counts(group, y=None, shown=True):
    eta = numpyro.param("level", 0.0) + nf.random_effects("u", 40)[group]
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Poisson(jnp.exp(eta)).mask(shown), obs=y)


COUNTS = nf.ALMOND(counts)


def rates(rng):
    return np.exp(1.5 + 0.7 * rng.standard_normal(40))[GROUP]


@pytest.mark.parametrize("corr", [0.6, 1.0])
def test_the_effects_have_their_sds_and_correlation(dtype, corr):
    params = {"b_sd": jnp.array([2.0, 0.5]), "b_corr": jnp.array([[1, corr], [corr, 1]])}
    model = handlers.seed(handlers.substitute(lambda: nf.random_effects("b", 20_000, 2), params), 0)
    b = handlers.trace(model).get_trace()["b"]["value"]
    assert b.dtype == dtype
    assert_allclose(np.cov(b.T), [[4, corr], [corr, 0.25]], rtol=0.04)


def test_effects_refuse_a_plate_and_bad_arguments():
    with handlers.seed(rng_seed=0):
        with numpyro.plate("rows", 5), pytest.raises(ValueError, match="outside any plate"):
            nf.random_effects("b", 3)
        with pytest.raises(TypeError, match="`num_groups` must be a Python integer"):
            nf.random_effects("b", 3.0)
        with pytest.raises(ValueError, match="Choose"):
            nf.random_effects("b", 3, shape="flexible")


@slow
def test_the_effects_table_is_a_grids():
    rng = np.random.default_rng(0)
    y, names = rng.poisson(rates(rng) / 10), [f"g{k}" for k in range(40)]
    fit = COUNTS.fit(KEY, GROUP, y, coords={"u_groups": names}, progress_bar=False)
    grid, totals = np.linspace(-5, 5, 4001), np.bincount(GROUP, y)[:, None]
    shares = stats.poisson.pmf(totals, 15 * np.exp(fit.params["level"] + grid))
    shares *= stats.norm.pdf(grid, 0, fit.params["u_sd"])
    shares /= shares.sum(1, keepdims=True)
    mean, table = shares @ grid, fit.effects("u", 0.8, param_uncertainty=False)
    assert list(table.index) == names
    assert_allclose(table["mean"], mean, atol=1e-4)
    assert_allclose(table.sd, np.sqrt(shares @ grid**2 - mean**2), rtol=0.06)
    assert_allclose(table.upper, grid[(shares.cumsum(1) > 0.9).argmax(1)], atol=0.05)
    assert fit.effects("u").sd.mean() > 1.01 * table.sd.mean()
    with pytest.raises(ValueError, match="'y' is not one of the latent"):
        fit.effects("y")
    drawn = fit.predict(KEY, GROUP, redraw=["u"], num_samples=500)["u"]
    assert abs(drawn.mean(0)).max() < 0.2
    test = fit.wald_test(lambda p: [p["level"] + 1, 2 * p["level"] + 2, 0.0])
    z = (fit.params["level"] + 1) / fit.to_frame().std_error["level"]
    assert (test.df, test.den_df) == (1, np.inf)
    assert_allclose([test.statistic, test.p_value], [z**2, 2 * stats.norm.sf(abs(z))], rtol=1e-5)


@slow
def test_residuals_are_uniform_and_expose_overdispersion_and_zeros():
    def residuals(y, seed, **options):
        fit = COUNTS.fit(KEY, GROUP, y, progress_bar=False)
        return fit.residuals(jax.random.key(seed), **options)

    rng = np.random.default_rng(1)
    true = np.array([residuals(rng.poisson(rates(rng)), k) for k in range(20)])
    # So many would show the narrowing that comes of averaging over the latents' posterior.
    assert stats.kstest(true.ravel(), "uniform").pvalue > 0.01
    assert_allclose(stats.norm.ppf(true).var(), 1, atol=0.035)
    wide = residuals(rng.poisson(rates(rng) * rng.gamma(3, 1 / 3, 600)), 0)
    assert np.mean(abs(wide - 0.5) > 0.475) > 0.15
    assert np.mean(residuals(rng.poisson(rates(rng)) * (rng.random(600) > 0.2), 0) < 0.05) > 0.12
    # With the effects redrawn, a group's residuals share its effect.
    shared = residuals(rng.poisson(rates(rng)), 0, redraw="u").reshape(40, 15).mean(1)
    assert shared.std() > 2 * true.reshape(-1, 15).mean(1).std()


@slow
def test_masked_rows_have_no_residual():
    y, shown = np.random.default_rng(0).poisson(GROUP % 7 + 1), np.arange(600) % 5 > 0
    fit = COUNTS.fit(KEY, GROUP, y, shown, progress_bar=False)
    assert (np.isnan(fit.residuals(KEY)) == ~shown).all()
    with pytest.raises(ValueError, match=r"observed sites, \['y'\]"):
        fit.residuals(KEY, "u")


@slow
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_satterthwaites_test_of_two_samples_is_welchs(precision):
    def model(a, b):
        means, logs = numpyro.param("means", jnp.zeros(2)), numpyro.param("logs", jnp.zeros(2))
        numpyro.sample("a", dist.Normal(means[0], jnp.exp(logs[0])), obs=a)
        numpyro.sample("b", dist.Normal(means[1], jnp.exp(logs[1])), obs=b)

    rng = np.random.default_rng(0)
    a, b = rng.normal(0, 3, 6), rng.normal(2, 1, 15)
    options = {"integrate_out": ["means"], "precision": precision, "progress_bar": False}
    fit, known = nf.ALMOND(model).fit(KEY, a, b, **options), stats.ttest_ind(a, b, equal_var=False)
    test = fit.wald_test(lambda p: p["means"][0] - p["means"][1])
    expected = [known.statistic**2, known.df, known.pvalue, *known.confidence_interval()]
    found = [test.statistic, test.den_df, test.p_value, *test.to_frame().iloc[0, 2:4]]
    assert_allclose(found, expected, rtol=0.001 if precision == "float64" else 0.01)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_fourier.ConvergenceWarning")
def test_four_effects_reach_the_maximum_of_a_singular_covariance():
    design = np.tile([[1, a, b, a * b] for a in (-0.5, 0.5) for b in (-0.5, 0.5)], (3, 1))

    def model(y):
        sigma = numpyro.param("sigma", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(nf.random_effects("b", 24, 4) @ design.T, sigma), obs=y)

    def loss(x, y):
        root = design @ x[1:].reshape(4, 4)
        return (
            -stats.multivariate_normal(cov=root @ root.T + np.exp(x[0]) * np.eye(12))
            .logpdf(y)
            .sum()
        )

    almond, rng = nf.ALMOND(model), np.random.default_rng(0)
    for _ in range(8):
        y = rng.normal(rng.normal(0, [0.7, 0.3, 0.1, 0.0], (24, 4)) @ design.T)
        best = optimize.minimize(loss, np.r_[0, np.eye(4).ravel()], (y,)).fun
        fit = almond.fit(KEY, y, progress_bar=False)
        assert fit.converged and abs(fit.summary.log_likelihood + best) < 0.002
