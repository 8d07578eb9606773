"""Latents of every support, and in every arrangement, against exact maxima."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fourier as nf
from problems.exact import integrate, maximise, normal, same
from problems.mixed import positive
from tests.almond.models import KEY, fit, num_units

pytestmark = pytest.mark.slow


def check_everything(almond, exact, *args):
    result = fit(almond, *args, steps=1000)
    assert exact.misses(result.params).max() < 0.1
    likelihood = almond.log_marginal_likelihood(KEY, exact.estimates, *args)
    assert abs(likelihood.value - exact.log_likelihood) < min(0.1, 4 * likelihood.mcse + 2e-3)
    errors = almond.standard_errors(KEY, exact.estimates, *args)
    np.testing.assert_allclose(exact.error_ratios(errors), 1, atol=0.05)
    return result, likelihood


def test_positive_bounded_simplex_and_circular_latents():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(3, 2, 40))
    hits = rng.binomial(12, rng.beta(2, 3, 35))
    table = rng.multinomial(15, rng.dirichlet([1, 2, 3], 30))
    angle = rng.vonmises(rng.vonmises(2.8, 2, 45), 5)  # near the seam

    def model(counts, hits, table, angle):
        with numpyro.plate("a", 40):
            rate = numpyro.sample("rate", dist.Gamma(positive("shape", 1.0), 0.5))
            numpyro.sample("counts", dist.Poisson(rate), obs=counts)
        with numpyro.plate("b", 35):
            p = numpyro.sample("p", dist.Beta(positive("a1", 1.0), 3.0))
            numpyro.sample("hits", dist.Binomial(12, p), obs=hits)
        with numpyro.plate("c", 30):
            shares = numpyro.sample("shares", dist.Dirichlet(positive("alpha", jnp.ones(3))))
            numpyro.sample("table", dist.Multinomial(15, shares), obs=table)
        with numpyro.plate("d", 45):
            heading = numpyro.sample("heading", dist.VonMises(numpyro.param("mean", 2.0), 2.0))
            numpyro.sample("angle", dist.VonMises(heading, 5.0), obs=angle)

    def pointwise(shape, a1, alpha, mean):
        def joint(u):
            return stats.vonmises.logpdf(u, 2, mean) + stats.vonmises.logpdf(angle, 5, u)

        return np.hstack(
            [
                stats.nbinom.logpmf(counts, shape, 1 / 3),
                stats.betabinom.logpmf(hits, 12, a1, 3),
                stats.dirichlet_multinomial.logpmf(table, np.abs(alpha), 15),
                integrate(joint, -np.pi, np.pi, 64),
            ]
        )

    exact = maximise(pointwise, shape=3, a1=2, alpha=[1, 2, 3], mean=2.8)
    _, likelihood = check_everything(nf.ALMOND(model), exact, counts, hits, table, angle)
    np.testing.assert_allclose(likelihood.pointwise, pointwise(**exact.estimates), atol=0.02)


def test_a_support_that_depends_on_a_param_and_a_prior_with_a_kink():
    rng = np.random.default_rng(1)
    x, y = rng.normal(rng.uniform(0, 4, 80), 0.5), rng.normal(rng.laplace(1, 1, 80), 0.7)

    def model(x, y):
        top, loc, scale = positive("top", 1.0), numpyro.param("loc", 0.0), positive("scale", 2.0)
        with numpyro.plate("units", 80):
            u = numpyro.sample("u", dist.Uniform(0, top))
            v = numpyro.sample("v", dist.Laplace(loc, scale))
            numpyro.sample("x", dist.Normal(u, 0.5), obs=x)
            numpyro.sample("y", dist.Normal(v, 0.7), obs=y)

    def pointwise(top, loc, scale):
        def joint(v):
            return stats.laplace.logpdf(v, 0, scale) + stats.norm.logpdf(y, loc + v, 0.7)

        inside = stats.norm.cdf(x, 0, 0.5) - stats.norm.cdf(x, top, 0.5)
        return np.log(inside / top) + integrate(joint, -12, 12, 1200)

    check_everything(nf.ALMOND(model), maximise(pointwise, top=4, loc=1, scale=1), x, y)


def test_a_likelihood_that_jumps_in_the_latent():
    # The latents' gradient then has no zero mean, and would bias any control variate.
    y = np.random.default_rng(2).binomial(1, 0.7, 150)

    def model(y):
        with numpyro.plate("units", 150):
            u = numpyro.sample("u", dist.Normal(numpyro.param("mu", 0.0), 1.0))
            numpyro.sample("y", dist.Bernoulli(jnp.where(u > 0, 0.95, 0.05)), obs=y)

    exact = maximise(lambda mu: stats.bernoulli.logpmf(y, 0.05 + 0.9 * stats.norm.cdf(mu)), mu=0.5)
    assert exact.misses(fit(nf.ALMOND(model), y).params).max() < 0.1


@pytest.mark.parametrize("with_global", [False, True])
def test_nested_effects_with_and_without_a_global_latent(with_global):
    rng = np.random.default_rng(3)
    school = np.repeat(np.arange(10), rng.integers(2, 5, 10))  # of each class
    room = rng.permutation(np.repeat(np.arange(len(school)), 3))
    y = rng.normal(0, 2, 10)[school[room]] + rng.normal(0, 1.5, len(school))[room]
    y += rng.normal(3, 1, len(room))

    def model(school, room, y):
        mean = numpyro.sample("mean", dist.Normal(0, 5)) if with_global else 3.0
        a = numpyro.sample("a", dist.Normal(mean, positive("sa", 1.0)).expand([10]).to_event(1))
        with numpyro.plate("rooms", len(school)):
            b = numpyro.sample("b", dist.Normal(a[school], positive("sb", 1.0)))
        with numpyro.plate("pupils", len(y)):
            numpyro.sample("y", dist.Normal(b[room], 1.0), obs=y)

    def likelihood(sa, sb):
        covariance = sa**2 * same(school[room]) + sb**2 * same(room) + np.eye(len(y))
        return normal(y, 3.0 * (not with_global), covariance + 25 * with_global)

    result = fit(nf.ALMOND(model), school, room, y)
    assert num_units(result.state) == (1 if with_global else 10)
    assert maximise(likelihood, sa=2, sb=1.5).misses(result.params).max() < 0.1


def test_a_coupling_inside_a_plate_that_starts_at_zero():
    rng = np.random.default_rng(4)
    u = rng.normal(0, 1.5, 60)
    x = rng.normal(u + 0.5 * np.roll(u, 1), 0.5)

    def model(x):
        rho = numpyro.param("rho", 0.0)
        with numpyro.plate("units", 60):
            u = numpyro.sample("u", dist.Normal(0, 1.5))
            numpyro.sample("x", dist.Normal(u + rho * jnp.roll(u, 1), 0.5), obs=x)

    def likelihood(rho):
        mixing = np.eye(60) + rho * np.roll(np.eye(60), 1, axis=0)
        return normal(x, 0, 1.5**2 * mixing @ mixing.T + 0.25 * np.eye(60))

    result = fit(nf.ALMOND(model), x)
    assert num_units(result.state) == 1
    assert maximise(likelihood, rho=0.5).misses(result.params).max() < 0.1


@pytest.mark.parametrize("reverse", [False, True])
def test_state_space_series_written_with_scan(reverse):
    rng = np.random.default_rng(5)
    times = np.arange(40)
    spread = np.tril(0.8 ** (times[:, None] - times))
    y = rng.normal(spread @ rng.normal(0, 1, (40, 3)), 0.7)

    def model(y):
        phi = numpyro.param("phi", 0.0, constraint=constraints.interval(-1, 1))
        q, r = positive("q", 1.0), positive("r", 1.0)

        def transition(previous, y):
            with numpyro.plate("series", 3):
                state = numpyro.sample("state", dist.Normal(phi * previous, q))
                numpyro.sample("y", dist.Normal(state, r), obs=y)
            return state, None

        scan(transition, jnp.zeros(3), y[::-1] if reverse else y, reverse=reverse)

    def pointwise(phi, q, r):
        root = q * np.tril(phi ** np.abs(times[:, None] - times))
        return [normal(series, 0, root @ root.T + r**2 * np.eye(40)) for series in y.T]

    exact = maximise(pointwise, phi=0.8, q=1, r=0.7)
    almond = nf.ALMOND(model)
    if not reverse:
        _, likelihood = check_everything(almond, exact, y)
        np.testing.assert_allclose(likelihood.pointwise, pointwise(**exact.estimates), atol=0.02)
        return
    phi, q, r = exact.estimates.values()
    root = q * np.tril(phi ** np.abs(times[:, None] - times))
    smoothed = root @ root.T @ np.linalg.solve(root @ root.T + r**2 * np.eye(40), y)
    draws = almond.sample_posterior(KEY, exact.estimates, y)["state"]
    np.testing.assert_allclose(draws.mean(0), smoothed[::-1], atol=0.06)


def test_the_likelihood_of_a_large_unit_that_is_not_gaussian():
    y = np.random.default_rng(6).normal(0, np.sqrt(2), 40)

    def model(y):
        tau = numpyro.sample("tau", dist.LogNormal(0, 0.5))
        with numpyro.plate("units", 40):
            u = numpyro.sample("u", dist.Normal(0, tau))
            numpyro.sample("y", dist.Normal(u, 1), obs=y)

    def joint(t):
        given = stats.norm.logpdf(y, 0, np.sqrt(1 + np.exp(2 * t))).sum(1, keepdims=True)
        return stats.norm.logpdf(t, 0, 0.5) + given

    likelihood = nf.ALMOND(model).log_marginal_likelihood(KEY, {}, y)
    assert likelihood.pointwise is None
    assert abs(likelihood.value - integrate(joint, -4, 4)[0]) < min(0.1, 4 * likelihood.mcse)


def test_a_model_without_reverse_mode():
    x = np.random.default_rng(7).normal(3, 2, 30)

    def model(x):
        mu = numpyro.param("mu", 0.0)
        mean = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + mu), (0, 0.0))[1]
        with numpyro.plate("units", 30):
            numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal(mean, 1)), 1), obs=x)

    result = fit(nf.ALMOND(model), x, steps=200, forward_mode_differentiation=True)
    assert abs(result.params["mu"] - x.mean() / 2) < 0.1 * np.sqrt(2 / 30) / 2


def test_a_model_without_forward_mode():
    x = np.random.default_rng(7).normal(3, 2, 30)
    double = jax.custom_vjp(lambda u: 2 * u)
    double.defvjp(lambda u: (2 * u, None), lambda _, g: (2 * g,))

    def model(x):
        mu = numpyro.param("mu", 0.0)
        with numpyro.plate("units", 30):
            u = numpyro.sample("u", dist.Normal(0, 1))
            numpyro.sample("x", dist.Normal(double(mu) + double(u), 1), obs=x)

    result = fit(nf.ALMOND(model), x, steps=200)
    assert num_units(result.state) == 30
    assert abs(result.params["mu"] - x.mean() / 2) < 0.1 * np.sqrt(5 / 30) / 2
