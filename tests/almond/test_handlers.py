"""Masks, factors, scales, weights, modules, enumeration and minibatches, against exact maxima."""

import equinox
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.contrib.module import eqx_module, flax_module
from numpyro.distributions import constraints
from numpyro.infer.util import log_density
from scipy import special, stats

import numpyro_fourier as nf
from problems import integrals
from problems.exact import hidden_markov, maximise
from problems.mixed import positive
from tests.almond.judged import check_right, fitted
from tests.almond.models import (
    KEY,
    fit,
    normal_means,
    normal_means_data,
    normal_means_exact,
    num_units,
)

pytestmark = pytest.mark.slow


def test_masks_factors_and_scales():
    rng = np.random.default_rng(0)
    x, y, w = rng.normal(rng.normal(1, 1.5, 60), 1, (3, 60))
    present, seen = np.arange(60) < 50, rng.random(60) < 0.7
    x[~present], y[~seen] = np.nan, np.nan

    def model(x, y, w, present, seen):
        mu, sd = numpyro.param("mu", 0.0), positive("sd", 1.0)
        numpyro.factor("pull", -2 * mu**2)
        with numpyro.plate("units", 60), handlers.mask(mask=present):
            u = numpyro.sample("u", dist.Normal(mu, sd))
            numpyro.sample("x", dist.Normal(u, 1), obs=x)
            numpyro.sample("y", dist.Normal(u, 1), obs=y, obs_mask=seen)
            with handlers.scale(scale=2.0):
                numpyro.sample("w", dist.Normal(u, 1), obs=w)

    def likelihood(mu, sd):
        total = -2 * mu**2
        for i in range(50):
            row = [x[i], w[i], w[i]] + [y[i]] * int(seen[i])
            covariance = sd**2 + np.eye(len(row))
            total += stats.multivariate_normal.logpdf(row, np.full(len(row), mu), covariance)
        return total

    exact, almond, args = (
        maximise(likelihood, mu=1, sd=1.5),
        nf.ALMOND(model),
        (x, y, w, present, seen),
    )
    result = fit(almond, *args)
    assert exact.misses(result.params).max() < 0.1
    assert np.abs(result.state.position).max() < 10  # unread latents do not wander
    found = almond.log_marginal_likelihood(KEY, exact.estimates, *args)
    assert found.value == pytest.approx(exact.log_likelihood, abs=0.1)
    assert found.pointwise.sum() == pytest.approx(found.value)


def weighted_counts(y, counts):
    shape, rate = positive("shape", 1.0), positive("rate", 1.0)
    with numpyro.plate("cells", len(y)), nf.frequency_weights(counts):
        numpyro.sample("y", dist.Poisson(numpyro.sample("u", dist.Gamma(shape, rate))), obs=y)


def test_frequency_weights_repeat_units_without_tempering_them():
    y, counts = np.arange(9), np.array([40, 52, 41, 30, 17, 9, 0, 6, 3])

    def pointwise(shape, rate):
        return counts * stats.nbinom.logpmf(y, shape, rate / (1 + rate))

    exact, almond = maximise(pointwise, shape=3, rate=1.5), nf.ALMOND(weighted_counts)
    result = fit(almond, y, counts, steps=2000)
    assert exact.misses(result.params).max() < 0.1
    summary = almond.summary(KEY, result, y, counts)
    assert summary.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.1)
    errors = dict(zip(summary.names, summary.standard_errors, strict=True))
    np.testing.assert_allclose(exact.error_ratios(errors), 1, atol=0.05)


def test_frequency_weights_are_a_scale_to_other_inference():
    y, counts, u = np.array([0, 2]), np.array([3, 0]), np.array([0.5, 2.0])
    found, _ = log_density(weighted_counts, (y, counts), {}, {"u": u})
    assert found == pytest.approx(3 * (stats.expon.logpdf(0.5) + stats.poisson.logpmf(0, 0.5)))


def test_a_model_with_no_latents(dtype):
    rng = np.random.default_rng(1)
    x = np.column_stack([np.ones(50), 1e3 * rng.standard_normal(50)])
    y = x @ [250, 0.02] + rng.normal(0, 5, 50)

    def model(x, y):
        beta, sigma = numpyro.param("beta", jnp.zeros(2)), positive("sigma", 1)
        with numpyro.plate("rows", 50):
            numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)

    beta = np.linalg.lstsq(x, y)[0]
    sigma = np.sqrt(np.mean((y - x @ beta) ** 2))
    errors = np.r_[sigma * np.sqrt(np.diag(np.linalg.inv(x.T @ x))), sigma / 10]
    almond = nf.ALMOND(model)
    result = fit(almond, x, y)
    summary = almond.summary(KEY, result, x, y)
    assert summary.converged and result.params["beta"].dtype == dtype
    np.testing.assert_allclose((summary.estimates - np.r_[beta, sigma]) / errors, 0, atol=0.01)
    np.testing.assert_allclose(summary.standard_errors, errors, rtol=0.01)
    pointwise = almond.log_marginal_likelihood(KEY, result.params, x, y).pointwise
    np.testing.assert_allclose(pointwise, stats.norm.logpdf(y, x @ beta, sigma), atol=0.01)


def test_a_model_with_no_params_has_the_conjugate_posterior():
    def model(y):
        p = numpyro.sample("p", dist.Beta(2, 3))
        numpyro.sample("y", dist.Binomial(10, p), obs=y)
        numpyro.deterministic("odds", p / (1 - p))

    almond = nf.ALMOND(model, num_chains=4)
    result = fit(almond, 7, steps=20)
    assert result.params == {} and np.isfinite(result.losses).all()
    draws = almond.sample_posterior(KEY, {}, 7, num_samples=500, group_by_chain=True)
    assert draws["p"].shape == draws["odds"].shape == (4, 500)
    assert stats.kstest(draws["p"].ravel(), stats.beta(9, 6).cdf).pvalue > 0.01


def test_flax_and_equinox_modules():
    rng = np.random.default_rng(2)
    x = rng.standard_normal((300, 40))  # too many weights for Newton steps, so Adam takes them
    y = x @ rng.normal(0, 0.3, 40) + rng.normal(1, np.sqrt(2), 300)

    def model(x, y):
        wide = flax_module("wide", flax.linen.Dense(1, use_bias=False), input_shape=(37,))
        narrow = eqx_module("narrow", equinox.nn.Linear(3, 1, key=jax.random.key(1)))
        mean = wide(x[:, :37]) + jax.vmap(narrow)(x[:, 37:])
        with numpyro.plate("rows", 300):
            u = numpyro.sample("u", dist.Normal(mean[:, 0], 1))
            numpyro.sample("y", dist.Normal(u, 1), obs=y)

    params = fit(nf.ALMOND(model), x, y, steps=1500).params
    narrow = params["narrow$params"]
    found = np.r_[params["wide$params"]["kernel"][:, 0], narrow.weight[0], narrow.bias]
    design = np.column_stack([x, np.ones(300)])
    errors = np.sqrt(2 * np.diag(np.linalg.inv(design.T @ design)))
    assert np.abs((found - np.linalg.lstsq(design, y)[0]) / errors).max() < 0.1


def mixture(x, subsample_size=None):
    share = numpyro.param("share", 0.5, constraint=constraints.unit_interval)
    means = numpyro.param("means", jnp.array([-1.0, 1.0]))
    with numpyro.plate("units", len(x), subsample_size=subsample_size):
        kind = numpyro.sample("kind", dist.Bernoulli(share))
        u = numpyro.sample("u", dist.Normal(means[kind], 0.6))
        numpyro.sample("x", dist.Normal(u, 0.8), obs=numpyro.subsample(x, event_dim=0))


@pytest.mark.parametrize("subsample_size", [None, 40])
def test_discrete_latents_are_summed_out(subsample_size):
    rng = np.random.default_rng(3)
    x = rng.normal(np.where(rng.random(200) < 0.3, 2.0, -1.5), 1.0)

    def joint(share, means):
        return np.log([1 - share, share]) + stats.norm.logpdf(x[:, None], means)

    exact = maximise(lambda **p: special.logsumexp(joint(**p), 1), share=0.3, means=[-1.5, 2])
    almond = nf.ALMOND(mixture, subsample_size=subsample_size)
    result = fit(almond, x, steps=1500)
    assert num_units(result.state) == 200
    assert exact.misses(result.params).max() < (0.3 if subsample_size else 0.1)
    if subsample_size:
        draws = almond.sample_posterior(KEY, exact.estimates, x)
        expected = special.softmax(joint(**exact.estimates), 1)[:, 1]
        np.testing.assert_allclose(draws["kind"].mean(0), expected, atol=0.06)


def test_a_hidden_markov_model():
    rng = np.random.default_rng(4)
    y = rng.normal(3.0 * (np.cumsum(rng.random(80) < 0.2) % 2), 1)

    def model(y):
        stay = numpyro.param("stay", 0.6, constraint=constraints.unit_interval)
        high = numpyro.param("high", 2.0)

        def transition(previous, y):
            state = numpyro.sample("state", dist.Bernoulli(jnp.where(previous, stay, 1 - stay)))
            numpyro.sample("y", dist.Normal(high * state, 1), obs=y)
            return state, None

        scan(transition, 0, y)

    def likelihood(stay, high):
        return hidden_markov(y, np.array([[stay, 1 - stay], [1 - stay, stay]]), [0, high])

    exact, almond = maximise(likelihood, stay=0.8, high=3), nf.ALMOND(model)
    result = fit(almond, y, steps=200)
    assert exact.misses(result.params).max() < 0.01
    found = almond.log_marginal_likelihood(KEY, result.params, y)
    assert found.value == pytest.approx(exact.log_likelihood, abs=0.01) and found.pointwise is None


def test_minibatches_reach_the_full_batch_answer_and_touch_only_their_rows():
    x = normal_means_data(2000)
    almond = nf.ALMOND(normal_means, subsample_size=50)
    first = almond.init(KEY, x)
    second, _ = almond.update(first, x)
    assert np.any(first.position != second.position, axis=(0, 2)).sum() == 50

    early = fit(almond, x, steps=10)
    with pytest.warns(nf.ConvergenceWarning) as caught:
        assert not almond.summary(KEY, early, x).converged
    assert "1500 of 2000 units were never visited" in str(caught[0].message)

    result = fit(almond, x, steps=2000)
    assert normal_means_exact(x).misses(result.params).max() < 0.3
    assert almond.summary(KEY, result, x).converged


@pytest.mark.parametrize("integration", ["auto", "langevin"])
def test_a_fit_from_minibatches_is_the_whole_datas(integration):
    rng = np.random.default_rng(0)
    x, group, y = integrals.simulate_binary(rng, rng.normal(0, 1.5, 300), 6)

    def model(x, y):
        beta, sd = numpyro.param("beta", np.zeros(2)), positive("sd", 1.0)
        with numpyro.plate("groups", 300, subsample_size=30) as rows:
            logits = x[rows] @ beta + numpyro.sample("u", dist.Normal(0, sd))[:, None]
            numpyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=y[rows])

    exact = maximise(
        lambda beta, sd: integrals.binary(x, group, y, beta, sd * integrals.GRID), beta=[0, 1], sd=1
    )
    found = fitted(model, x.reshape(300, 6, 2), y.reshape(300, 6), integration=integration)
    check_right(found.params, found.summary, exact)


def test_batches_handed_in_by_the_user_serve_a_model_with_no_latents():
    x = normal_means_data(100)

    def model(batch):
        with numpyro.plate("rows", 100, subsample_size=len(batch)):
            numpyro.sample("x", dist.Normal(numpyro.param("mu", 0.0), 2.0), obs=batch)

    almond = nf.ALMOND(model)
    state = almond.init(KEY, x[:20])
    update = jax.jit(almond.update)
    for batch in np.tile(x.reshape(5, 20), (60, 1)):
        state, _ = update(state, batch)
    assert abs(almond.get_params(state)["mu"] - x.mean()) < 0.1 * 2 / np.sqrt(100)
