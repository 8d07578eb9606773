"""Models on which a plausible shortcut gives a wrong number."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fourier as nf
from tests.almond.models import KEY, fit, normal_means, normal_means_data, normal_means_exact

pytestmark = pytest.mark.slow


def test_tiny_batches_do_not_bias_the_fit():
    x = normal_means_data(20_000)
    result = fit(nf.ALMOND(normal_means, subsample_size=20), x, steps=20_000)
    assert normal_means_exact(x).misses(result.params).max() < 0.3


def test_a_new_batch_for_each_update_is_warned_of():
    almond, batches = nf.ALMOND(normal_means), normal_means_data(60).reshape(6, 10)
    state, update = almond.init(KEY, batches[0]), jax.jit(almond.update)
    with pytest.warns(nf.ConvergenceWarning, match="subsample_size"):
        for batch in batches:
            state, _ = update(state, batch)
        jax.effects_barrier()


def test_a_weighted_plate_beside_a_plain_one():
    def model(x, y):
        mu = numpyro.param("mu", 0.0)
        with numpyro.plate("cells", 2), nf.frequency_weights([2, 3]):
            numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal(mu)), 1), obs=x)
        with numpyro.plate("rows", 3):
            numpyro.sample("y", dist.Normal(numpyro.sample("v", dist.Normal(mu)), 1), obs=y)

    params = fit(nf.ALMOND(model), [4.0, 6.0], [1.0, 2.0, 3.0], steps=200).params
    assert params["mu"] == pytest.approx((8 + 18 + 6) / 8, abs=0.01)


def test_a_kink_and_a_softplus_scale_have_standard_errors():
    rng = np.random.default_rng(0)
    x, y = rng.laplace(3, 1, 2001), rng.normal(0, 300, 100)

    def model(x, y):
        numpyro.sample("x", dist.Laplace(numpyro.param("median", 0.0), 1), obs=x)
        sd = numpyro.param("sd", 250.0, constraint=constraints.softplus_positive)
        numpyro.sample("y", dist.Normal(0, sd), obs=y)

    almond, sd = nf.ALMOND(model), np.sqrt(np.mean(y**2))
    params = fit(almond, x, y).params
    errors = almond.standard_errors(KEY, params, x, y)
    assert params["median"] == pytest.approx(np.median(x), abs=0.1 / np.sqrt(2001))
    assert params["sd"] == pytest.approx(sd, rel=1e-3)
    assert errors["median"] == pytest.approx(1 / np.sqrt(2001), rel=0.1)
    assert errors["sd"] == pytest.approx(sd / np.sqrt(200), rel=0.01)


def test_masked_rows_follow_their_prior_and_a_latent_may_be_in_a_cond():
    def model(x):
        def branch(sd):
            return lambda _: numpyro.sample("w", dist.Normal(5, sd))

        cond(x[0] > 0, branch(2.0), branch(1.0), None)
        with numpyro.plate("rows", 2), handlers.mask(mask=np.array([True, False])):
            numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal(100, 10)), 1), obs=x)

    draws = nf.ALMOND(model).sample_posterior(KEY, {}, [90.0, 0.0], num_samples=50)
    assert stats.kstest(draws["u"][:, 1], stats.norm(100, 10).cdf).pvalue > 0.01
    assert stats.kstest(draws["w"], stats.norm(5, 2).cdf).pvalue > 0.01


def test_a_jump_whose_size_starts_at_zero_is_noticed():
    def model(y):
        with numpyro.plate("units", 50):
            u = numpyro.sample("u", dist.Normal(numpyro.param("mu", 0.0), 1))
            numpyro.sample("y", dist.Normal(u + numpyro.param("b", 0.0) * (u > 0), 0.5), obs=y)

    assert not nf.ALMOND(model).init(KEY, jnp.linspace(-2, 4, 50)).structure.smooth
