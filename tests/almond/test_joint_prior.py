"""Series in several dimensions inside models. Their accuracy over many data sets is a benchmark."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from scipy import special, stats

import numpyro_fourier as nf
from numpyro_fourier.almond.marginal import pooled
from numpyro_fourier.almond.marginal.pooled import Pooled
from numpyro_fourier.almond.marginal.protocol import Information
from numpyro_fourier.almond.optim import analysis, boundaries
from problems import joint_priors
from tests.almond.judged import errors_of, fitted
from tests.almond.models import KEY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::numpyro_fourier.ConvergenceWarning"),
]

STEP, SERIES = 0.125, ("effects", "effects_base")
GRID = np.stack(np.meshgrid(*[np.arange(-7, 7, STEP)] * 2), -1).reshape(-1, 2)
DATA = joint_priors.simulate_groups(np.random.default_rng(1), 120, 16)[0]


def likelihoods(beta):
    """Of each group, at each cell of the grid."""
    x, time, y = DATA

    def row(total, columns):
        offset, t, outcome = columns
        logits = offset[:, None] + GRID[:, 0] + GRID[:, 1] * t
        return total * jax.nn.sigmoid((2 * outcome[:, None] - 1) * logits), None

    return jax.lax.scan(row, jnp.ones((len(y), len(GRID))), ((x @ beta).T, time, y.T))[0]


def masses(params):
    """The prior's in each cell, and its penalties at a smoothness of 1."""
    with handlers.trace() as trace:
        prior = handlers.substitute(nf.learned_prior, params)("effects", 2)
    penalties = {name: trace[f"{name}_penalty"]["fn"].log_factor / 4 for name in SERIES}
    return jnp.exp(prior.log_prob(GRID)) * STEP**2, penalties


@pytest.fixture(scope="module")
def fit():
    yield nf.ALMOND(joint_priors.binary_groups).fit(KEY, *DATA, progress_bar=False)
    plt.close("all")


def test_the_likelihood_its_maximum_and_the_errors_are_those_of_a_grid(fit, x64):
    params = fit.params | {"effects_corr": fit.params["effects_corr"][0, 1]}
    beta, (rest, unravel) = params.pop("beta"), ravel_pytree(params)
    smoothness = fit.smoothness

    def terms(beta, rest):
        params = unravel(rest)
        params["effects_corr"] = np.eye(2) + params["effects_corr"] * (1 - np.eye(2))
        q, penalties = masses(params)
        penalty = sum(x * smoothness[name] for name, x in penalties.items())
        return jnp.log(likelihoods(beta) @ q).sum(), penalty

    assert fit.converged and fit.summary.integration == "quadrature"
    assert_allclose(fit.summary.log_likelihood, jax.jit(terms)(beta, rest)[0], atol=0.05)
    gradient = jax.jit(lambda *x: jnp.hstack(jax.grad(lambda *x: sum(terms(*x)), (0, 1))(*x)))
    covariance = -np.linalg.inv(np.hstack([jax.jacfwd(gradient, k)(beta, rest) for k in (0, 1)]))
    errors, listed = np.sqrt(covariance.diagonal()), np.r_[0, 1, -5:0]
    assert abs(covariance @ gradient(beta, rest) / errors)[listed].max() < 0.05
    assert_allclose(np.delete(fit.summary.standard_errors, [2, 4, 5]), errors[listed], rtol=0.03)
    assert 10 < fit.summary.degrees_of_freedom < 50


def test_the_draws_of_the_latents_follow_those_of_the_shape(fit, x64):
    draws = fit.sample_posterior(KEY, 300)
    params = {name: x for name, x in draws.items() if name != "b"}
    assert_allclose(draws["beta"].std(0), fit.summary.standard_errors[:2], rtol=0.25)

    def moments(params):
        shares = likelihoods(params["beta"]) * masses(params)[0]
        return shares @ np.hstack([GRID, GRID**2]) / shares.sum(1, keepdims=True)

    mean, square = np.split(jax.lax.map(moments, jax.tree.map(lambda x: x[:60], params)), 2, -1)
    scores = (draws["b"][:60] - mean) / np.sqrt(square - mean**2)
    assert_allclose([scores.mean(), scores.std()], [0, 1], atol=0.04)


def test_the_band_the_picture_and_the_export(fit):
    lower, upper = fit.band("b", [[-1.5, -1.0], [1.5, -2.0]])
    assert upper[1] < 0.02 and lower[0] < 0.6 / (2 * np.pi * 0.5 * 0.4) < upper[0]
    with pytest.raises(ValueError, match="rows of 2 coordinates"):
        fit.band("b", [0.0, 1.0])
    assert nf.plot_density(fit, site="b").get_ylabel() == "b[1]"
    assert fit.to_arviz(num_samples=5)["posterior"]["b"].shape == (4, 5, 120, 2)


def shifted(x, covariate, noise):
    slope, prior = numpyro.param("slope", 0.0), nf.learned_prior("shape", x.shape[1])
    with numpyro.plate("units", len(x)):
        means = numpyro.sample("u", prior) + slope * covariate
        numpyro.sample("x", dist.Normal(means, noise).to_event(1), obs=x)


@pytest.fixture(scope="module")
def in_space():
    """A few units are measured so well that they need draws of their own."""
    rng, noise = np.random.default_rng(0), np.where(np.arange(150) < 5, 0.25, 0.7)[:, None]
    u, covariate = joint_priors.TRUTHS["three clusters"](rng, 150), rng.normal(size=(150, 3))
    x = rng.normal(np.c_[u, u[:, 0] + rng.exponential(size=150)] + covariate, noise)
    return fitted(shifted, x, covariate, noise), x, covariate, noise


def test_three_dimensions_on_shared_draws(in_space):
    fit, x, covariate, noise = in_space
    assert fit.converged and fit.summary.integration == "importance"
    assert isinstance(fit._analysis.marginal, Pooled)
    assert all("errors are rough" in message for message in fit.summary.messages)
    axis, step = np.linspace(-7, 9, 97, retstep=True)
    grid = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), -1)
    q = np.exp(np.asarray(fit.distribution("u").log_prob(grid), float)) * step**3

    def exact(slope):
        kernels = stats.norm.pdf((x - slope * covariate).T[..., None], axis, noise)
        return np.log(np.einsum("ni,nj,nk,ijk->n", *kernels, q, optimize=True)).sum()

    error = errors_of(fit)["slope"]
    below, here, above = (exact(fit.params["slope"] + k * error) for k in (-1, 0, 1))
    assert abs(fit.summary.log_likelihood - here) < 3 * fit.summary.log_likelihood_mcse + 0.02
    # With the prior held, the slope is at its maximum, and is a little better known.
    assert abs(above - below) / 2 < 0.1 and 1 < 2 * here - below - above < 1.3


def test_the_most_draws_that_can_be_afforded_get_one_second_try(in_space, x64, monkeypatch):
    first = replace(in_space[0]._analysis.marginal, redrawn=False)
    monkeypatch.setattr(pooled, "_affords", lambda *_: False)
    demanding = 1e3 * np.eye(len(first.theta))
    second = first.checked(demanding)
    assert second.level == first.level and second.checked(demanding) is second
    assert not np.allclose(second.likelihoods.points, first.likelihoods.points)
    assert_allclose(second.objective, first.objective, atol=0.3)


def test_draws_are_doubled_for_noise_and_kept_at_the_last(in_space, x64, monkeypatch):
    marginal = in_space[0]._analysis.marginal
    own = marginal._own, marginal.free, marginal.direct, 0
    monkeypatch.setattr(pooled, "_affords", lambda source, direct, level: level < 3)
    monkeypatch.setattr(pooled.pools, "draws_resolve", lambda *_: True)
    assert pooled._anew(*own).level == 0
    monkeypatch.setattr(pooled, "_NOISY", 0.0)
    assert pooled._anew(*own).level == 1
    monkeypatch.setattr(pooled.pools, "draws_resolve", lambda *_: False)
    assert pooled._anew(*own) is marginal._own
    assert isinstance(pooled._anew(*own, again=True), Pooled)
    monkeypatch.setattr(pooled.pools, "has_volume", lambda _: False)
    assert pooled._anew(*own, again=True) is marginal._own


def test_noise_does_not_pass_for_singularity_nor_singularity_for_noise(in_space, x64):
    marginal, directions, found, solution, _ = in_space[0]._analysis

    def with_noise(columns, low=0.0, high=2.0):
        """In these of the coordinates, with estimates that are these multiples of the truth."""
        basis, matrix = directions.basis[:, columns], found.matrix.mean(0)[np.ix_(columns, columns)]
        bounded = directions.bounded[columns[columns < directions.reported]]
        noisy = Information(
            np.array([low * matrix, high * matrix]),
            0 * found.gradient[:, columns],
            found.scale[columns],
        )
        own = directions._replace(basis=basis, bounded=bounded)
        lost = analysis.Analysis.of(marginal, own, noisy, analysis.penalties_of(marginal, basis))
        assert lost.solution.singular.all()
        return analysis._by_squares_if_lost(lost).solution

    everything, count = np.arange(len(found.scale)), directions.reported
    rescued = with_noise(everything)
    ratios = np.sqrt(solution.covariance.diagonal() / rescued.covariance.diagonal())[:count]
    assert not rescued.singular.any()
    assert abs(ratios - 1).max() < min(1.1 * rescued.mc_error, 0.3)
    assert list(np.flatnonzero(with_noise(np.r_[0, everything]).singular)) == [0, 1]
    # Where noise leaves no curvature at all, nothing vouches for BHHH. A clear saddle stays one.
    pair = np.r_[np.flatnonzero(~directions.bounded)[0], everything[-1]]  # and a nuisance
    assert with_noise(pair, -1.1, 1.0).mc_error >= 1
    saddle = with_noise(pair, -1.1, -1.0)
    assert saddle.singular.all() and saddle.suspects.size


def test_setting_a_ridge_aside_keeps_the_error_that_bhhh_cannot_show(in_space, x64, monkeypatch):
    found, rng = in_space[0]._analysis, np.random.default_rng(0)
    doubted = found._replace(solution=found.solution._replace(mc_error=0.9, least=1e-3))
    assert doubted.solved().solution.mc_error < 0.5
    monkeypatch.setattr(boundaries, "_CLIFF", 0.0)
    after = boundaries._without_ridges(doubted, found.marginal.value(rng), rng).solution
    assert after.least > 1e-3 and after.mc_error == 0.9


def test_units_too_narrow_for_a_shared_grid_keep_their_own_nodes():
    rng, noise = np.random.default_rng(0), 0.03
    covariate = rng.normal(size=(100, 2))
    x = rng.normal(joint_priors.TRUTHS["triangle"](rng, 100), noise)
    fit = fitted(shifted, x, covariate, noise, fixed={"slope": 0.0})
    assert fit.converged and not isinstance(fit._analysis.marginal, Pooled)
    nodes, weights = special.roots_hermitenorm(15)
    points = x[:, None, None] + noise * np.stack(np.meshgrid(nodes, nodes), -1)
    densities = np.exp(np.asarray(fit.distribution("u").log_prob(points), float))
    exact = np.log(densities @ weights @ weights / (2 * np.pi)).sum()
    assert_allclose(fit.summary.log_likelihood, exact, atol=0.05)


def test_a_prior_that_starts_far_too_narrow_reaches_the_same_maximum():
    """On its way up it turns singular, and importance sampling's noise hides the way out."""
    rng = np.random.default_rng(0)
    tastes = rng.multivariate_normal([2, -1, 1, 0], 2 * np.eye(4) + 2, 120)
    attributes = rng.normal(size=(120, 8, 3, 4))
    chosen = ((attributes * tastes[:, None, None]).sum(-1) + rng.gumbel(size=(120, 8, 3))).argmax(
        -1
    )
    almond = nf.ALMOND(joint_priors.mixed_logit, prior=joint_priors.correlated_normal)
    plain, small = (fitted(almond, attributes * x, chosen, chosen >= 0) for x in (1, 0.03))
    assert plain.converged and small.converged
    assert_allclose(small.summary.log_likelihood, plain.summary.log_likelihood, atol=0.2)
    assert_allclose(small.params["tastes_sd"] * 0.03, plain.params["tastes_sd"], rtol=0.03)
    assert_allclose(plain.params["tastes_sd"], tastes.std(0), rtol=0.4)


def diagonal(rng, count):
    """Two clusters, which no independent coordinates could give."""
    return rng.normal(rng.choice([-1.0, 1.0], (count, 1)), 0.4, (count, 2))


def observed(y, component):
    density = component("shape", 2, dist.Normal(np.zeros(2), 1.2).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", density, obs=y)


@pytest.mark.parametrize("method", ["SVI", "NUTS", "ALMOND"])
def test_as_a_likelihood(method):
    y, new = (diagonal(np.random.default_rng(seed), 300) for seed in (0, 1))
    if method == "NUTS":
        mcmc = MCMC(NUTS(observed), num_warmup=150, num_samples=50, progress_bar=False)
        mcmc.run(KEY, y, nf.fourier_sample)
        draws = nf.density_draws(observed, mcmc.get_samples(), "y", new, y, nf.fourier_sample)
        logs = np.log(draws.mean(0))
    else:
        if method == "SVI":
            svi = SVI(observed, lambda *_: None, numpyro.optim.Adam(0.02), Trace_ELBO())
            params = svi.run(KEY, 400, y, nf.fourier_param, progress_bar=False).params
        else:
            params = nf.ALMOND(observed).fit(KEY, y, nf.fourier_param, progress_bar=False).params
        logs = nf.fitted_distribution(observed, params, "y", y, nf.fourier_param).log_prob(new)
    parts = stats.norm.logpdf(new, np.array([-1, 1])[:, None, None], 0.4)
    true = special.logsumexp(parts.sum(2), 0, 0.5)
    independent = special.logsumexp(parts, 0, 0.5).sum(1)
    assert true.mean() > logs.mean() > independent.mean() + 0.2


def test_as_a_prior_under_svi():
    y = np.random.default_rng(2).normal(diagonal(np.random.default_rng(0), 300), joint_priors.NOISE)
    guide = numpyro.infer.autoguide.AutoNormal(joint_priors.noisy_vectors)
    svi = SVI(joint_priors.noisy_vectors, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    params = svi.run(KEY, 600, y, progress_bar=False).params
    assert_allclose(params["shape_mean"], y.mean(0), atol=0.15)
    assert params["shape_corr"][0, 1] > 0.6
