"""The methods for large data, on small data that have exact answers."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import numpyro_fourier as nf
from numpyro_fourier.almond import backend, memory
from numpyro_fourier.almond.marginal import binned, passes
from numpyro_fourier.almond.marginal.collapsed import weights
from numpyro_fourier.almond.model import programs, sparsity
from numpyro_fourier.almond.optim import loop
from numpyro_fourier.almond.results import effects, values
from numpyro_fourier.almond.results.sampling import Draw
from problems import coupled, large, mixed
from tests.almond.models import KEY, panel, panel_data

slow = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def all_data_are_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "_LONG_ROW", 0)
        patch.setattr(binned, "_MANY", 100)
        patch.setattr(memory, "HELD", 2**17)
        yield


def fitted(model, *args, **options):
    return nf.ALMOND(model).fit(KEY, *args, **{"progress_bar": False} | options)


def check(problem, fit):
    summary = fit.summary
    assert fit.converged and summary.integration == "importance", summary.messages
    np.testing.assert_allclose(problem.misses(fit.params), 0, atol=0.1)
    np.testing.assert_allclose(coupled.error_ratios(problem, summary), 1, atol=0.03)
    miss = abs(summary.log_likelihood - problem.log_likelihood)
    assert miss < min(0.2, 4 * summary.log_likelihood_mcse + 0.02)


@slow
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_crossed_binary_rows_match_the_exact_fit(precision):
    problem = coupled.verbagg()
    check(problem, fitted(problem.model, *problem.args, precision=precision))


def normal_crossed(user, item, y):
    a = mixed.effects("user", 120, mixed.positive("sd_user", 1.0), False)
    b = mixed.effects("item", 30, mixed.positive("sd_item", 1.0), True)
    with numpyro.plate("rows", len(user)):
        mean = numpyro.param("mean", 0.0) + a[user] + b[item]
        numpyro.sample("y", dist.Normal(mean, mixed.positive("sd", 1.0)), obs=y)


@pytest.fixture(scope="module")
def past_the_limit():
    """A fit with no Hessian, on data far from the start, and the data's covariances."""
    rng = np.random.default_rng(0)
    user, item = rng.integers(120, size=900), rng.integers(30, size=900)
    y = 500 + 20 * rng.normal(size=120)[user] + 10 * rng.normal(size=30)[item]
    y += 15 * rng.normal(size=900)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparsity, "_MAX_ENTRIES", 100)
        fit = fitted(normal_crossed, user, item, y)

    def covariance(params):
        users, items = (x[:, None] == x for x in (user, item))
        rest = params["sd_item"] ** 2 * items + params["sd"] ** 2 * np.eye(900)
        return params["sd_user"] ** 2 * users + rest

    return fit, (user, item, y), covariance


def test_crossed_effects_past_the_hessians_limit_match_a_closed_form(past_the_limit):
    fit, (*_, y), covariance = past_the_limit
    summary = fit.summary

    def exact(x):
        params = dict(zip(summary.names, x, strict=True))
        root = np.linalg.cholesky(covariance(params))
        residuals = np.linalg.solve(root, y - params["mean"])
        return stats.norm.logpdf(residuals).sum() - np.log(root.diagonal()).sum()

    assert fit.converged and summary.integration == "importance", summary.messages
    top = exact(summary.estimates)
    assert abs(summary.log_likelihood - top) < 4 * summary.log_likelihood_mcse < 0.4
    for step in np.linalg.cholesky(summary.covariance).T / 10:
        up, down = (exact(summary.estimates + x) - top for x in (step, -step))
        assert abs(up - down) / 0.2 < 0.1
        assert -(up + down) / 0.01 == pytest.approx(1, abs=0.06)


@slow
def test_their_effects_are_the_best_linear_predictions(past_the_limit, monkeypatch):
    monkeypatch.setattr(effects, "_MOST", 1500)
    fit, (_, item, y), covariance = past_the_limit
    across = fit.params["sd_item"] ** 2 * (item == np.arange(30)[:, None])
    gains = np.linalg.solve(covariance(fit.params), across.T).T
    sd = np.sqrt(fit.params["sd_item"] ** 2 - (gains * across).sum(1))
    table, mean = fit.effects("item", param_uncertainty=False), gains @ (y - fit.params["mean"])
    np.testing.assert_allclose((table["mean"] - mean) / sd, 0, atol=0.05)
    np.testing.assert_allclose(table["sd"], sd, rtol=0.08)


def test_annealing_gives_the_same_likelihood(past_the_limit):
    fit = past_the_limit[0]
    with backend.on_host(True):
        logs = [
            weights._annealed(fit._here.marginal.bound, 4, np.random.default_rng(k))
            for k in range(60)
        ]
    found, error = weights._mean(logs)
    error = np.hypot(error, fit.summary.log_likelihood_mcse)
    assert abs(found - fit.summary.log_likelihood) < 4 * error < 0.5


@slow
def test_crossed_effects_that_no_method_suits_are_refused_with_their_size(monkeypatch):
    monkeypatch.setattr(sparsity, "_MAX_ENTRIES", 100)
    model, args = large.crossed(2000)
    with pytest.raises(ValueError, match="The 110 coupled latents .* crossed effects only"):
        fitted(model, *args, integration="langevin")


@slow
def test_many_directions_of_a_nested_factor_are_noticed(monkeypatch):
    def model(user, item, y):
        a, b, c = (mixed.effects(n, k, 1.0, True) for n, k in zip("abc", (99, 60, 30), strict=True))
        logits = numpyro.param("mean", 0.0) + a[user] + b[item] + c[item // 2]
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    monkeypatch.setattr(sparsity, "_MAX_ENTRIES", 100)
    with pytest.raises(ValueError, match="The 189 coupled latents"):
        fitted(model, *np.random.default_rng(0).integers([99, 60, 2], size=(3000, 3)).T)


def test_data_too_large_for_the_memory_are_refused_with_their_size(monkeypatch):
    monkeypatch.setattr(memory, "_installed", lambda: 2**16)
    with pytest.raises(MemoryError, match="these 800 observations and latents"):
        fitted(panel, *panel_data())


@pytest.fixture(scope="module")
def groups():
    return fitted(panel, *panel_data())


def posterior_on_a_grid(params):
    (x, y), u = panel_data(), np.linspace(-12, 12, 481)
    logits = (2 * y - 1)[..., None] * ((x @ params["beta"])[..., None] + u)
    logs = special.log_expit(logits).sum(1) + stats.norm.logpdf(u, 0, params["sd"]) + np.log(0.05)
    return u, special.softmax(logs, 1), special.logsumexp(logs, 1)


def test_streamed_nodes_give_a_grids_likelihood_and_effects(groups):
    u, masses, integrals = posterior_on_a_grid(groups.params)
    assert groups.converged
    assert groups.summary.log_likelihood == pytest.approx(integrals.sum(), abs=0.01)
    table, mean = groups.effects("u", param_uncertainty=False), masses @ u
    np.testing.assert_allclose(table["mean"], mean, atol=0.005)
    np.testing.assert_allclose(table["sd"], np.sqrt(masses @ u**2 - mean**2), rtol=0.08)
    below = (masses * (u < table["lower"].to_numpy()[:, None])).sum(1)
    assert below.mean() == pytest.approx(0.025, abs=0.003)


def test_a_pass_sends_the_host_no_more_than_the_params(groups, monkeypatch):
    sizes, marginal = [], groups._here.marginal
    kind = type(jax.numpy.zeros(1))
    # On a CPU, NumPy may read an array's buffer unseen, but then it would hold no device array.
    for module in (passes, programs):
        monkeypatch.setattr(module, "fetched", lambda x: sizes.append(x.size) or np.asarray(x))
    with backend.on_host(True):
        moved = marginal.at(marginal.theta + 0.3, np.random.default_rng(0))
        assert moved.objective < marginal.objective and np.isfinite(moved.gradient).all()
    assert moved.placement is not marginal.placement
    assert all(isinstance(x, kind) for x in (*moved.placement, *moved._pass.moments))
    assert 0 < max(sizes) <= max(len(marginal.theta), marginal.joint.programs.nodes_at_once)


def test_predictions_come_in_portions(groups, monkeypatch):
    x, _ = panel_data()
    u, masses, _ = posterior_on_a_grid(groups.params)
    chances = (special.expit((x @ groups.params["beta"])[..., None] + u) * masses[:, None]).sum(2)

    def predicted():
        return groups.predict(KEY, x, np.zeros_like(x[..., 0], "int32"), num_samples=1001)["y"]

    assert (found := predicted()).shape == (1001, 400, 6)
    assert abs(found.mean(0) - chances).max() < 0.08
    monkeypatch.setattr(memory, "_installed", lambda: found.nbytes / 1001 * 125.5)
    with pytest.raises(MemoryError, match="Lower num_samples to 100 at most"):
        predicted()


def test_chains_that_are_apart_are_noticed_across_portions_of_one_draw(groups, monkeypatch):
    monkeypatch.setattr(memory, "HELD", 1)
    chains, rng = groups._chains, np.random.default_rng(0)
    theta = np.tile(chains.theta, (count := len(chains.position), 1))
    apart = 10.0 * np.arange(count)[:, None, None]
    noise = rng.standard_normal((20, *chains.position.shape))
    source = (Draw(theta, apart + x, np.ones(count)) for x in noise)
    with backend.on_host(True), pytest.warns(nf.ConvergenceWarning, match="stuck apart"):
        assert len(list(values.portions(chains, source, 20 * count, rng))) == 20


@pytest.mark.parametrize("prob", [0.1, 0.95, 0.9999])
def test_a_table_from_portions_is_that_of_all_the_draws(prob):
    x = 1e6 + np.random.default_rng(0).gamma(2.0, size=(301, 5))
    found = effects.spread(iter(np.array_split(x, 17)), len(x), special.ndtri((1 + prob) / 2))
    ends = np.quantile(x, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    np.testing.assert_allclose(found, [x.mean(0), x.std(0, ddof=1), *ends], rtol=1e-12, atol=1e-9)


@slow
def test_the_bar_shows_what_is_left_and_ctrl_c_keeps_the_fit(groups, monkeypatch, capsys):
    record, almond = loop.Progress.record, nf.ALMOND(panel)

    def interrupted(self, *args):
        record(self, *args)
        if self.steps == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(nf.Interrupted) as caught:
        patch.setattr(loop.Progress, "record", interrupted)
        almond.fit(KEY, *panel_data())
    assert "to gain" in capsys.readouterr().err and len(caught.value.result.losses) == 3
    fit = almond.fit(KEY, *panel_data(), init_state=caught.value.result.state, progress_bar=False)
    np.testing.assert_allclose(fit.summary.estimates, groups.summary.estimates, atol=1e-3)


@slow
def test_binned_units_give_a_learned_priors_likelihood_at_its_maximum():
    model, (x,) = large.two_humps(3000)
    fit, u = fitted(model, x), np.linspace(-8, 11, 3801)
    assert fit.converged and isinstance(fit._here.marginal, binned.Binned)
    density = np.exp(np.asarray(fit.distribution("u").log_prob(u), float))
    likelihood = stats.norm.pdf(x[:, None] - u) @ density * 0.005
    assert fit.summary.log_likelihood == pytest.approx(np.log(likelihood).sum(), abs=0.05)
    truth = stats.norm.pdf(x[:, None], [0, 3], 1.25**0.5) @ [0.4, 0.6]
    assert -3 < np.log(likelihood / truth).sum() < 15
