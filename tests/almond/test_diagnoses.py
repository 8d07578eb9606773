"""Separation, boundaries and lost information, outside models of one random intercept."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special, stats

import numpyro_fourier as nf
from problems import kinds
from problems.exact import maximise
from problems.judging import judge
from problems.mixed import positive
from tests.almond.judged import check_right, errors_of, fitted, says, warned
from tests.almond.models import KEY

slow = pytest.mark.slow


def seeds_of(kind, count):
    return list(kinds.KINDS).index(kind) + len(kinds.KINDS) * np.arange(count)


@pytest.mark.parametrize("family", ["logistic", pytest.param("poisson", marks=slow)])
def test_a_level_of_zeros_is_separation_without_latents(family):
    level = np.repeat(np.arange(3), 25)
    y = (np.arange(75) % 25 < np.array([10, 15, 0])[level]).astype(int)

    def model(level, y):
        eta = numpyro.param("b", jnp.zeros(3))[level]
        fn = dist.Bernoulli(logits=eta) if family == "logistic" else dist.Poisson(jnp.exp(eta))
        numpyro.sample("y", fn, obs=y)

    summary = fitted(model, level, y).summary
    assert not summary.converged and says(summary, "separation", "b[2]"), summary.messages
    information = [6.0, 6.0] if family == "logistic" else [10.0, 15.0]
    np.testing.assert_allclose(
        summary.standard_errors, [*np.power(information, -0.5), np.nan], rtol=0.01
    )


@slow
@pytest.mark.parametrize(
    ("kind", "kept", "freedom"),
    [("correlated slopes, non-centred", "sd[0]", 6), ("factor model", "loadings[0]", 12)],
)
def test_a_maximum_on_a_boundary_keeps_its_degrees_of_freedom(kind, kept, freedom):
    almond, boundaries = nf.ALMOND(kinds.KINDS[kind].model), 0
    for seed in seeds_of(kind, 6).tolist():
        fit = fitted(almond, *kinds.draw(seed)[1])
        faults, _, at_boundary = judge(seed, fit.summary)
        assert not faults and fit.summary.degrees_of_freedom == freedom
        assert errors_of(fit)[kept] > 0
        assert at_boundary == says(fit.summary, "boundary")
        boundaries += at_boundary
    assert boundaries


@slow
def test_a_covariance_that_has_lost_rank_is_called_that():
    rng, t = np.random.default_rng(0), np.linspace(-1, 1, 8)
    basis = np.linalg.qr(np.vander(t, 3, increasing=True))[0].T
    u = rng.normal(size=(40, 2)) @ [[4, 2, 1], [0, 3, -2]]
    noise = rng.normal(size=(40, 8))
    y = u @ basis + noise - 0.7 * noise @ basis.T @ basis  # too little is left for a third effect

    def model(y):
        mean, sd = numpyro.param("mean", jnp.zeros(3)), positive("sd", np.ones(3))
        root = sd[:, None] * numpyro.param("L", jnp.eye(3), constraint=constraints.corr_cholesky)
        with numpyro.plate("groups", 40):
            u = mean + numpyro.sample("u", dist.Normal(jnp.zeros(3)).to_event(1)) @ root.T
            numpyro.sample("y", dist.Normal(u @ basis, positive("s", 1.0)).to_event(1), obs=y)

    fit = fitted(model, y)
    summary = fit.summary
    assert summary.converged and summary.degrees_of_freedom == 10
    assert says(summary, "lost rank") and not says(summary, "variance of zero"), summary.messages
    # Probabilistic PCA of rank 2 has its maximum in closed form.
    scores = y @ basis.T
    values = np.linalg.eigvalsh(np.cov(scores.T, bias=True))
    rest = (values[0] + ((y - scores @ basis) ** 2).sum() / 40) / 6
    best = -20 * (np.log([*values[1:], *[rest] * 6]).sum() + 8 * np.log(2 * np.pi * np.e))
    assert summary.log_likelihood == pytest.approx(best, abs=0.02)
    ends = summary.intervals[[name.startswith("L") for name in summary.names]]
    assert not (abs(ends) > 1).any()
    assert "L[0, 1]" in fit.to_frame().index and "L[0, 1]" not in str(fit)
    assert "L[1, 0]" in str(fit)


@slow
def test_an_inflation_of_zeros_is_ordinary_if_small_and_a_boundary_if_absent():
    def model(y):
        gate, rate = numpyro.param("gate", 0.0), jnp.exp(numpyro.param("level", 0.0))
        numpyro.sample(
            "y", dist.ZeroInflatedDistribution(dist.Poisson(rate), gate_logits=gate), obs=y
        )

    counts = np.round(400 * stats.poisson.pmf(np.arange(9), 2.0)).astype(int)
    y, almond = np.repeat(np.arange(9), counts), nf.ALMOND(model)
    more, fewer = np.r_[[0] * 5, y[::-1][::70], y], np.r_[[2] * 11, y[10:], [1] * 10]

    def log_likelihood(gate, level):
        share = special.expit(gate)
        return np.log(share * (more == 0) + (1 - share) * stats.poisson.pmf(more, np.exp(level)))

    fit = fitted(almond, more)
    check_right(fit.params, fit.summary, maximise(log_likelihood, gate=-4.0, level=0.7))
    summary = fitted(almond, fewer).summary
    assert summary.converged and summary.degrees_of_freedom == 2
    assert says(summary, "boundary", "inflation") and not says(summary, "separation")
    assert summary.standard_errors[1] == pytest.approx(fewer.sum() ** -0.5, rel=0.01)


@slow
def test_two_binary_items_cannot_identify_four_params():
    def model(y):
        a, b = numpyro.param("a", jnp.ones(2)), numpyro.param("b", jnp.zeros(2))
        with numpyro.plate("people", 400):
            u = numpyro.sample("u", dist.Normal())
            numpyro.sample("y", dist.Bernoulli(logits=u[:, None] * a + b).to_event(1), obs=y)

    tables = np.array([[130, 70, 50, 150], [200, 40, 60, 100], [120, 80, 70, 130]])
    almond = nf.ALMOND(model)
    for key, counts in zip(jax.random.split(KEY, 9), np.tile(tables, (3, 1)), strict=True):
        y = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], counts, 0)
        summary = fitted(almond, y, key=key).summary
        assert says(summary, "singular") and summary.degrees_of_freedom == 3
        assert summary.log_likelihood == pytest.approx(counts @ np.log(counts / 400), abs=0.01)


@slow
def test_rows_that_are_fitted_exactly_make_the_likelihood_unbounded():
    def model(group, y):
        prior = dist.Normal(numpyro.param("mean", 0.0), positive("sd", 1.0))
        u = numpyro.sample("u", prior.expand([2]))
        numpyro.sample("y", dist.Normal(u[group], positive("sigma", 1.0)), obs=y)

    summary = fitted(model, [0, 0, 1, 1], [1, 1, 3, 3]).summary
    assert not summary.converged and says(summary, "unbounded", "sigma"), summary.messages
    assert np.isnan(summary.standard_errors).all()


@slow
def test_only_an_empty_cell_is_not_estimable():
    def design(a, b):
        return np.stack([a**0, a == 1, a == 2, b, (a == 1) * b, (a == 2) * b], 1).astype(float)

    def model(x, y=None):
        mean = x @ numpyro.param("beta", jnp.zeros(6))
        numpyro.sample("y", dist.Normal(mean, positive("sigma", 1.0)), obs=y)

    cells, cell = design(*np.divmod(np.arange(6), 2)), np.repeat(np.arange(5), 8)
    y = np.random.default_rng(0).normal(5 + cell)
    fit, means = fitted(model, cells[cell], y), y.reshape(5, 8).mean(1)
    found, texts = warned(fit.derived, lambda p: cells @ p["beta"])
    assert len(texts) == 1 and "not estimable" in texts[0]
    np.testing.assert_allclose(found[0], [*means, np.nan], atol=0.01)
    np.testing.assert_allclose(found[1][:5], (y - means[cell]).std() / np.sqrt(8), rtol=0.01)
    assert not warned(fit.derived, lambda p: cells[:5] @ p["beta"])[1]
    assert not warned(fit.predict, KEY, cells[:5], num_samples=20)[1]
    texts = warned(fit.predict, KEY, cells, num_samples=20)[1]
    assert len(texts) == 1 and "not estimable" in texts[0] and "5" in texts[0]


@pytest.mark.parametrize("form", ["factor", "multivariate"])
def test_sandwich_errors_need_many_terms(form):
    def model(y):
        mean = numpyro.param("mean", 0.0)
        if form == "factor":
            numpyro.factor("y", dist.Normal(mean).log_prob(y).sum())
        else:
            numpyro.sample("y", dist.MultivariateNormal(jnp.full(9, mean), jnp.eye(9)), obs=y)

    with pytest.raises(ValueError, match="many independent units"):
        fitted(model, np.arange(9.0), robust=True)


def test_an_estimated_probability_above_one_is_refused():
    def model(x, y):
        b = numpyro.param("b", jnp.array([0.5, 0.0]))
        numpyro.sample("y", dist.Bernoulli(b[0] + b[1] * x), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    with pytest.raises(ValueError, match=r"`probs` of site 'y'.*logits="):
        fitted(model, x, rng.random(200) < special.expit(3 * x))


@slow
def test_probabilities_that_do_not_sum_to_one_are_refused():
    def model(y):
        p = numpyro.param("p", jnp.full(3, 0.3), constraint=constraints.unit_interval)
        numpyro.sample("y", dist.Categorical(p), obs=y)

    with pytest.raises(ValueError, match="site 'y' sums to"):
        fitted(model, np.arange(30) % 3)
