"""Questions put to a fit whose model has masks, weights, counts of categories or a flat prior."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fourier as nf
from problems.mixed import positive
from tests.almond.judged import fitted
from tests.almond.models import KEY

pytestmark = pytest.mark.slow


def rows_in_bic(fit):
    row = nf.compare({"only": fit}).iloc[0]
    return np.exp((row.bic + 2 * row.log_likelihood) / row.df)


def test_multinomial_rows_with_their_totals_as_an_argument():
    def model(totals, y=None):
        p = numpyro.param("p", jnp.ones(3) / 3, constraint=constraints.simplex)
        with numpyro.plate("rows", len(totals)):
            numpyro.sample("y", dist.Multinomial(totals, p), obs=y)

    totals = np.arange(10, 50)
    y = np.random.default_rng(0).multinomial(totals, [0.2, 0.3, 0.5])
    fit, shares = fitted(model, totals, y), y.sum(0) / y.sum()
    assert rows_in_bic(fit) == pytest.approx(40)
    draws = fit.predict(KEY, totals, num_samples=200)["y"]
    np.testing.assert_array_equal(draws.sum(-1), np.broadcast_to(totals, (200, 40)))
    np.testing.assert_allclose(draws.sum((0, 1)) / draws.sum(), shares, atol=0.01)
    errors = np.sqrt(shares * (1 - shares) / y.sum())
    replicates = fit.bootstrap(KEY, 40, progress_bar=False)["p"]
    np.testing.assert_allclose(replicates.std(0), errors, rtol=0.4)

    for form in (list, tuple):
        found = fit.derived(lambda p, form=form: form([p["p"][0], p["p"][2]]))
        np.testing.assert_allclose(found[1], errors[::2], rtol=0.01)
    found = fit.derived(lambda p: {"all": p["p"], "first": p["p"][0]})
    np.testing.assert_allclose(found[1]["all"], errors, rtol=0.01)
    assert found[0]["first"] == pytest.approx(shares[0], abs=1e-3)


def test_bic_leaves_out_masked_rows_beside_a_discrete_latent():
    def model(shown, y):
        means = numpyro.param("means", jnp.array([-1.0, 1.0]))
        with numpyro.plate("rows", 60):
            z = numpyro.sample("z", dist.Categorical(jnp.ones(2) / 2))
            numpyro.sample("y", dist.Normal(means[z]).mask(shown), obs=y)

    y = np.random.default_rng(0).normal(np.tile([-2, 2], 30))
    assert rows_in_bic(fitted(model, np.arange(60) < 45, y)) == pytest.approx(45)


def test_predictions_keep_a_sample_shape_and_a_flat_prior_is_not_redrawn():
    def model(y=None):
        beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(beta, positive("s", 1.0)), obs=y, sample_shape=(50,))

    y = np.random.default_rng(0).normal(3, 2, 50)
    fit = fitted(model, y)
    draws = fit.predict(KEY, num_samples=200)["y"]
    assert draws.shape == (200, 50)
    assert draws.std(1).mean() == pytest.approx(y.std(), rel=0.05)
    with pytest.raises(ValueError, match="'beta' has a prior that is flat"):
        fit.predict(KEY, redraw=["beta"])


def test_the_export_says_that_its_log_likelihood_is_weighted():
    def model(counts, y):
        with numpyro.plate("rows", 4), nf.frequency_weights(counts):
            numpyro.sample("y", dist.Poisson(positive("rate", 1.0)), obs=y)

    fit = fitted(model, np.array([5, 9, 4, 2]), np.arange(4))
    with pytest.warns(UserWarning, match="'y' is multiplied by its weights"):
        fit.to_arviz(num_samples=5)


def test_one_name_for_axes_of_two_sizes_is_refused():
    def model(y):
        mean = numpyro.param("a", jnp.zeros(2))[:, None] + numpyro.param("b", jnp.zeros(3))
        numpyro.sample("y", dist.Normal(mean), obs=y)

    with pytest.raises(ValueError, match="`dims` has 'level' for an axis of size"):
        fitted(model, np.ones((2, 3)), dims={"a": ["level"], "b": ["level"]})


def test_a_profile_lets_a_variance_near_zero_follow():
    def model(y):
        top = numpyro.sample("top", dist.Normal(jnp.zeros((10, 1, 1)), positive("sd", 1.0)))
        inner = numpyro.sample("inner", dist.Normal(jnp.zeros((10, 3, 1)), positive("tau", 1.0)))
        mean = numpyro.param("mean", 0.0) + top + inner
        numpyro.sample("y", dist.Normal(mean, positive("s", 1.0)), obs=y)

    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(size=(10, 3, 1)), 1, (10, 3, 4))
    means = y.mean((1, 2), keepdims=True)
    # The groups' means get barely more spread than their subgroups explain.
    error = np.sqrt(1.01 * y.mean(2).var(1, ddof=1).mean() / 30)
    y += (means - means.mean()) * error * np.sqrt(10) / means.std() - means
    low, high = fitted(model, y).profile_interval("mean")
    reach = error * np.sqrt(10 * np.expm1(stats.chi2.ppf(0.95, 1) / 10))
    np.testing.assert_allclose([low, high], [-reach, reach], rtol=0.01)
