"""Crossed effects, series and fields, fitted with every default, against exact answers."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import interpolate, sparse, special, stats

import numpyro_fourier as nf
from problems import coupled, exact, mixed, normal_means
from problems.coupled_exact import proposal, refine
from problems.mixed import Problem, effects, positive

KEY = jax.random.key(0)
slow = pytest.mark.slow


def fitted(problem):
    return nf.ALMOND(problem.model).fit(KEY, *problem.args, progress_bar=False)


def check(problem, fit):
    assert fit.converged, fit.summary.messages
    np.testing.assert_allclose(problem.misses(fit.params), 0, atol=0.1)
    np.testing.assert_allclose(coupled.error_ratios(problem, fit.summary), 1, atol=0.05)
    miss = abs(fit.summary.log_likelihood - problem.log_likelihood)
    # Estimates short of the maximum cost a little, and some references are rounded.
    assert miss < min(0.2, 4 * fit.summary.log_likelihood_mcse + 0.02)


@pytest.fixture(scope="module")
def series():
    problem = coupled.local_level(1000)
    return problem, fitted(problem)


def test_a_local_level_model_matches_the_kalman_filter(series):
    check(*series)


@slow
def test_the_export_of_a_large_unit_has_mixed(series):
    idata = series[1].to_arviz(KEY, num_samples=400)
    assert idata.posterior["level"].shape[1:] == (400, 1000)
    assert float(az.rhat(idata)["level"].max()) < 1.05


@slow
def test_run_on_crossed_effects():
    problem = mixed.penicillin()
    result = nf.ALMOND(problem.model).run(KEY, 1000, *problem.args, progress_bar=False)
    np.testing.assert_allclose(problem.misses(result.params), 0, atol=0.1)


def test_a_sandwich_needs_independent_units():
    problem = mixed.penicillin()
    with pytest.raises(ValueError, match="coupled"):
        nf.ALMOND(problem.model).fit(KEY, *problem.args, robust=True, progress_bar=False)


@slow
def test_a_saved_fit_of_a_large_unit_resumes(tmp_path):
    problem, path = coupled.local_level(1000), tmp_path / "fit.npz"
    first, second = nf.ALMOND(problem.model), nf.ALMOND(problem.model)
    with pytest.warns(nf.ConvergenceWarning):
        early = first.fit(KEY, *problem.args, max_steps=2, progress_bar=False).result
    first.save(path, early.state)
    state = second.load(path, *problem.args)
    assert int(state.step) == 2
    fit = second.fit(jax.random.key(1), *problem.args, init_state=state, progress_bar=False)
    check(problem, fit)
    # A fit begun afresh from the other key would have had other losses.
    before, after = first.get_trace(early)["loss"], second.get_trace(fit.result)["loss"]
    np.testing.assert_allclose(after[:2], before, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["verbagg", "grouseticks", "sp500"])
def test_published_models(name):
    problem = getattr(coupled, name)()
    check(problem, fitted(problem))


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=slow)])
def test_a_global_location_above_thousands_of_latents(centred):
    def model(y):
        mean, sd = numpyro.param("mean", 0.0), positive("sd", 1.0)
        top = numpyro.sample("top", dist.Normal(mean, 0.1))
        with numpyro.plate("units", len(y)):
            u = numpyro.sample("u", dist.Normal(top, sd) if centred else dist.Normal())
            numpyro.sample("y", dist.Normal(u if centred else top + sd * u, 1.0), obs=y)

    y = np.random.default_rng(0).normal(2.0, np.hypot(1.5, 1), 3000)

    def log_likelihood(mean, sd):
        # The global latent shows only in the data's mean, which is independent of their spread.
        spread = np.hypot(sd, 1)
        error = spread / np.sqrt(len(y))
        within = stats.norm.logpdf(y, y.mean(), spread).sum() - stats.norm.logpdf(0, 0, error)
        return within + stats.norm.logpdf(y.mean(), mean, np.hypot(error, 0.1))

    problem = Problem(model, (y,), *refine(log_likelihood, mean=2.0, sd=1.5))
    check(problem, fitted(problem))


@slow
@pytest.mark.parametrize(
    ("centred", "size", "scale"),
    # In the last, the data cannot rule out a tiny scale, so the posterior reaches down the neck.
    [(True, 2000, 1.0), (False, 2000, 1.0), (True, 200, 0.3)],
)
def test_a_funnel(centred, size, scale):
    def model(y):
        mean = numpyro.param("mean", 0.0)
        u = effects("unit", len(y), numpyro.sample("scale", dist.LogNormal(-1.0, 1.0)), centred)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(mean + u, 1.0), obs=y)

    y = np.random.default_rng(0).normal(2.0, np.hypot(scale, 1), size)

    def log_likelihood(mean):
        def log_joint(log_scale):
            given = stats.norm.logpdf(y, mean, np.hypot(np.exp(log_scale), 1)).sum(1)
            return given + stats.norm.logpdf(log_scale[:, 0], -1)

        return exact.integrate(log_joint, -7, 1)

    problem = Problem(model, (y,), *refine(log_likelihood, mean=2.0))
    check(problem, fitted(problem))


@slow
def test_a_conditional_autoregression_on_a_grid():
    path = sparse.diags_array([np.ones(15)] * 2, offsets=[-1, 1])
    neighbours = sparse.kronsum(path, path).toarray()

    def model(y):
        mean, precision = numpyro.param("mean", 0.0), positive("precision", 1.0)
        rho = numpyro.param("rho", 0.5, constraint=constraints.unit_interval)
        field = numpyro.sample("field", dist.CAR(0.0, rho, precision, neighbours, is_sparse=True))
        with numpyro.plate("cells", len(y)):
            numpyro.sample("y", dist.Normal(mean + field, 0.5), obs=y)

    def covariance(precision, rho):
        inverse = precision * (np.diag(neighbours.sum(1)) - rho * neighbours)
        return np.linalg.inv(inverse) + 0.25 * np.eye(256)

    def log_likelihood(mean, precision, rho):
        return exact.normal(y, mean, covariance(precision, rho))

    y = 2 + np.linalg.cholesky(covariance(0.3, 0.8)) @ np.random.default_rng(0).normal(size=256)
    problem = Problem(model, (y,), *refine(log_likelihood, mean=2.0, precision=0.3, rho=0.8))
    check(problem, fitted(problem))


@slow
def test_vector_effects_nested_within_groups():
    schools, classes, times = 20, 12, np.arange(5.0)

    def model(school, room, time, y):
        beta, sigma = numpyro.param("beta", jnp.zeros(2)), positive("sigma", 1.0)
        sd_school, sd_class = positive("sd_school", jnp.ones(2)), positive("sd_class", jnp.ones(2))
        with numpyro.plate("schools", schools):
            a = numpyro.sample("a", dist.Normal(0.0, sd_school).to_event(1))
        with numpyro.plate("classes", schools * classes):
            b = numpyro.sample("b", dist.Normal(0.0, sd_class).to_event(1))
        line = beta + a[school] + b[room]
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(line[:, 0] + line[:, 1] * time, sigma), obs=y)

    # Every school has this design.
    x = np.column_stack([np.ones(5 * classes), np.tile(times, classes)])
    same_class = exact.same(np.repeat(np.arange(classes), 5))

    def school(beta, sd_school, sd_class, sigma):
        shared = (x * sd_school**2) @ x.T + same_class * ((x * sd_class**2) @ x.T)
        return stats.multivariate_normal(x @ beta, shared + sigma**2 * np.eye(len(x)))

    truth = {"beta": np.r_[3, 1.0], "sd_school": np.r_[1.5, 0.5], "sd_class": np.r_[1, 0.4]}
    y = x @ truth["beta"] + np.random.default_rng(0).normal(size=(schools, len(x))) @ (
        np.linalg.cholesky(school(**truth, sigma=0.7).cov).T
    )
    found = refine(lambda **params: school(**params).logpdf(y).sum(), **truth, sigma=0.7)
    room = np.repeat(np.arange(schools * classes), 5)
    args = room // classes, room, np.tile(times, schools * classes), y.ravel()
    problem = Problem(model, args, *found)
    check(problem, fitted(problem))


@slow
def test_crossed_effects_with_a_prior_of_two_modes():
    def model(rater, y):
        base = dist.Normal(numpyro.param("loc", 0.0), positive("scale", 1.0))
        prior = nf.fourier_param("shape", 8, base)
        b = effects("rater", 10, positive("sd", 1.0), True)
        with numpyro.plate("subjects", y.shape[1]):
            a = numpyro.sample("a", prior)
            with numpyro.plate("ratings", 2):
                numpyro.sample("y", dist.Normal(a + b[rater], 1.2), obs=y)

    rng = np.random.default_rng(0)
    truth = normal_means.Problem((0.5, 0.5), (stats.norm(-1.5, 0.4), stats.norm(1.5, 0.4)))
    rater, b = rng.integers(10, size=(2, 800)), rng.normal(0, 0.7, 10)
    # No method can tell the raters' mean from the subjects'.
    y = rng.normal(truth.sample(rng, 800) + (b - b.mean())[rater], 1.2)
    fit = nf.ALMOND(model).fit(KEY, rater, y, progress_bar=False)
    assert fit.converged, fit.summary.messages

    prior, grid = fit.distribution("a"), np.linspace(-8, 8, 800)
    closest_normal = stats.norm(0, np.hypot(1.5, 0.4))
    ours, normal = (
        normal_means.distances(d.cdf, truth.cdf, grid)[1] for d in (prior, closest_normal)
    )
    assert ours < normal / 2
    left, middle, right = np.exp(prior.log_prob(np.array([-1.5, 0.0, 1.5])))
    assert middle < min(left, right) / 2

    # Given the raters, a subject's two ratings speak of it only through their mean.
    means = np.linspace(-12, 12, 241)
    joint = stats.norm.pdf(means[:, None], grid, 1.2 / 2**0.5) * np.exp(prior.log_prob(grid))
    log_marginal = interpolate.CubicSpline(means, np.log(np.trapezoid(joint, grid)))
    upper_mode = interpolate.CubicSpline(means, joint[:, grid > 0].sum(1) / joint.sum(1))

    def log_joint(b):
        r = y - b[:, rater]
        terms = log_marginal(r.mean(1)) + stats.norm.logpdf(r[:, 0] - r[:, 1], 0, 1.2 * 2**0.5)
        return terms.sum(1) + stats.norm.logpdf(b, 0, fit.params["sd"]).sum(1)

    draws, log_proposal = proposal(log_joint, b - b.mean(), 2000, seed=0)
    log_weights = log_joint(draws) - log_proposal
    log_likelihood = special.logsumexp(log_weights) - np.log(2000)
    assert fit.summary.log_likelihood == pytest.approx(log_likelihood, abs=0.2)

    chance = special.softmax(log_weights) @ upper_mode((y - draws[:, rater]).mean(1))
    torn = np.abs(chance - 0.5) < 0.3
    upper = fit.sample_posterior(KEY, 2000, param_uncertainty=False)["a"] > 0
    # This allows 100 effective draws. Even 16 chains that kept to their modes would be off by 0.11.
    assert np.sqrt(np.mean((upper.mean(0) - chance)[torn] ** 2)) < 0.05


@slow
def test_reml_is_a_flat_prior_on_the_fixed_effects():
    def model(days, subject, y):
        beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), (2,)))
        sd, sigma = positive("sd", jnp.full(2, y.std())), positive("sigma", y.std())
        corr = numpyro.param("corr", 0.0, constraint=constraints.interval(-1, 1))
        root = sd[:, None] * jnp.array([[1.0, 0.0], [corr, jnp.sqrt(1 - corr**2)]])
        with numpyro.plate("subjects", 18):
            b = numpyro.sample("b", dist.MultivariateNormal(jnp.zeros(2), scale_tril=root))
        line = beta + b[subject]
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(line[:, 0] + line[:, 1] * days, sigma), obs=y)

    days, subject, y = args = mixed.sleepstudy().args
    x = np.column_stack([np.ones(len(y)), days])

    def restricted(sd, corr, sigma):
        between = np.outer(sd, sd) * np.array([[1, corr], [corr, 1]])
        covariance = exact.same(subject) * (x @ between @ x.T) + sigma**2 * np.eye(len(y))
        weighted = np.linalg.solve(covariance, x).T
        beta = np.linalg.solve(weighted @ x, weighted @ y)
        volume = -np.linalg.slogdet(weighted @ x / (2 * np.pi))[1] / 2
        return exact.normal(y, x @ beta, covariance) + volume

    lme4 = {"sd": [24.7407, 5.9221], "corr": 0.0656, "sigma": 25.5918}
    found = refine(restricted, **lme4)
    problem = Problem(model, args, lme4, found.errors, found.log_likelihood)
    check(problem, fitted(problem))


@slow
def test_a_gaussian_process_has_a_dense_hessian_and_the_right_answer():
    def matern(xp, gaps, amplitude, length):
        r = 3**0.5 * gaps / length
        return amplitude**2 * (1 + r) * xp.exp(-r)

    def model(gaps, y):
        kernel = matern(jnp, gaps, positive("amplitude", 1.0), positive("length", 1.0))
        f = numpyro.sample("f", dist.MultivariateNormal(jnp.zeros(len(y)), kernel))
        sigma = positive("sigma", 1.0)
        with numpyro.plate("points", len(y)):
            numpyro.sample("y", dist.Normal(f, sigma), obs=y)

    def covariance(amplitude, length, sigma):
        return matern(np, gaps, amplitude, length) + sigma**2 * np.eye(100)

    t = np.linspace(0, 40, 100)
    gaps, truth = np.abs(t[:, None] - t), {"amplitude": 2.0, "length": 2.0, "sigma": 0.5}
    y = np.linalg.cholesky(covariance(**truth)) @ np.random.default_rng(0).normal(size=100)
    found = exact.maximise(lambda **params: exact.normal(y, 0, covariance(**params)), **truth)
    problem = Problem(model, (gaps, y), *found)
    check(problem, fitted(problem))


def test_a_non_centred_series_has_a_dense_hessian_and_the_right_answer():
    problem = coupled.local_level(200, centred=False)
    check(problem, fitted(problem))


def test_a_dense_hessian_past_the_limit_is_refused_by_fit_and_noted_by_init():
    problem = coupled.local_level(2500, centred=False)
    almond = nf.ALMOND(problem.model)
    with pytest.raises(ValueError, match="dense"):
        almond.fit(KEY, *problem.args, progress_bar=False)
    with pytest.warns(nf.ConvergenceWarning, match="dense"):
        assert int(almond.init(KEY, *problem.args).step) == 0
