"""SVI's interface: steps, resumption, compilation, interruption and divergence."""

import _thread
import signal
import threading
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import numpyro_fourier as nf
from problems.mixed import positive
from tests.almond.models import (
    KEY,
    fit,
    normal_means,
    normal_means_data,
    normal_means_exact,
    num_units,
)

X = normal_means_data()
TRACES = []


def counted(x):
    TRACES.append(1)
    normal_means(x)


@pytest.fixture(scope="module")
def almond():
    return nf.ALMOND(counted)


def test_run_is_a_loop_of_updates_and_resumes_exactly(almond):
    params, _, losses = fit(almond, X, steps=100)
    half = fit(almond, X, steps=50)
    resumed = fit(almond, X, steps=50, init_state=half.state)
    assert resumed.params == params
    np.testing.assert_array_equal(np.r_[half.losses, resumed.losses], losses)
    state = almond.init(KEY, X)
    for step in range(5):
        state, loss = (almond.update, almond.stable_update)[step % 2](state, X)
        assert loss == losses[step]


def test_neither_longer_chains_nor_new_data_compile_again(almond):
    early = fit(almond, X, steps=1)
    fit(almond, X + 1, steps=1, init_state=early.state)
    before = len(TRACES)
    result = fit(almond, normal_means_data(seed=1), steps=1000)
    fit(almond, X + 2, steps=5, init_state=result.state)
    assert len(TRACES) == before
    trace = almond.get_trace(result)
    assert trace["chain_length"][-1] > 2 * trace["chain_length"][0]
    assert trace["step"][-1] == 1000 and (np.diff(trace["step"]) > 0).all()
    assert trace["params"]["sd"][-1] == pytest.approx(result.params["sd"])
    assert 0.6 < trace["acceptance_rate"][-1] < 0.9


def test_new_group_codes_are_checked_without_compiling_again():
    traces = []

    def model(group, y):
        traces.append(None)
        with numpyro.plate("groups", 2):
            u = numpyro.sample("u", dist.Normal(numpyro.param("mu", 0.0), 1.0))
        numpyro.sample("y", dist.Normal(u[group], 1.0), obs=y)

    almond = nf.ALMOND(model)
    almond.init(KEY, [0, 0, 1, 1], X[:4])
    before = len(traces)
    almond.init(KEY, [0, 1, 0, 1], X[:4])
    with pytest.raises(ValueError, match="`group` is used as an index"):
        almond.init(KEY, [0, 1, 0, 2], X[:4])
    assert len(traces) == before


def test_the_loss_is_the_mean_negative_log_joint(almond):
    state = almond.init(KEY, X, init_params={"mu": 1, "sd": 2})
    assert almond.get_params(state) == pytest.approx({"mu": 1.0, "sd": 2.0})
    u = np.asarray(state.position[..., 0])
    expected = -(stats.norm.logpdf(u, 1, 2) + stats.norm.logpdf(X, u)).sum(1).mean()
    assert almond.evaluate(state, X) == pytest.approx(expected, rel=1e-5)


def test_data_as_users_hold_it(almond):
    x = np.round(X)
    expected = fit(almond, x, steps=5).params
    series = pd.Series(x, index=np.arange(len(x))[::-1] + 7)
    for held in (x.tolist(), series, series.to_frame(), series.astype("Float64"), jnp.asarray(x)):
        assert fit(almond, held, steps=5).params == expected
    for held in (x.astype(np.int8), series.astype("Int64")):
        found = fit(almond, held, steps=5).params
        np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-5)


def test_posterior_and_likelihood_on_new_data(almond):
    x, params = normal_means_data(30, seed=2), {"mu": 1.0, "sd": 2.0}
    u = almond.sample_posterior(KEY, params, x)["u"]
    np.testing.assert_allclose(u.mean(0), 0.2 + 0.8 * x, atol=0.06)
    assert u.var(0).mean() == pytest.approx(0.8, rel=0.02)
    exact = stats.norm.logpdf(x, 1, np.sqrt(5)).sum()
    assert almond.log_marginal_likelihood(KEY, params, x).value == pytest.approx(exact, abs=1e-8)
    with pytest.raises(MemoryError, match="GiB"):
        almond.sample_posterior(KEY, params, x, num_samples=10**11)


def test_the_likelihood_from_chains_has_an_honest_error(almond):
    x, params = normal_means_data(30, seed=2), {"mu": 1.0, "sd": 2.0}
    exact, options = stats.norm.logpdf(x, 1, np.sqrt(5)).sum(), {"integration": "langevin"}
    fits = [
        almond.fit(key, x, fixed=params, progress_bar=False, **options).summary
        for key in jax.random.split(KEY, 20)
    ]
    scores = [(each.log_likelihood - exact) / each.log_likelihood_mcse for each in fits]
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.6


def test_ctrl_c_keeps_the_fit(almond, request):
    # A background job ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    start = fit(almond, X, steps=1).state
    threading.Timer(1.5, _thread.interrupt_main).start()
    with pytest.raises(nf.Interrupted) as caught:
        fit(almond, X, steps=10**6, init_state=start)
    result = caught.value.result
    assert isinstance(caught.value, KeyboardInterrupt)
    assert fit(almond, X, steps=1 + len(result.losses)).params == result.params


def test_a_nan_in_one_chain_stays_out_of_the_params(almond):
    state = fit(almond, X, steps=20).state
    state = replace(state, position=state.position.at[0, 3].set(jnp.nan))
    result = fit(almond, X, init_state=state)
    assert np.isfinite(result.state.position).all()
    assert normal_means_exact(X).misses(result.params).max() < 0.1


def test_the_progress_bar(almond, capsys):
    almond.run(KEY, 7, X)
    assert "7/7" in capsys.readouterr().err


def test_divergence_names_the_step_and_site_and_keeps_the_last_good_state():
    def model(x):
        numpyro.sample("x", dist.Normal(0.0, numpyro.param("scale", 1.0)), obs=x)

    x = np.array([0.01, -0.01])
    almond = nf.ALMOND(model, optim=numpyro.optim.SGD(0.1))
    scales = [1.0]
    while scales[-1] > 0:
        scales.append(scales[-1] - 0.1 * (2 / scales[-1] - 2e-4 / scales[-1] ** 3))
    with pytest.raises(nf.Diverged, match=f"step {len(scales) - 1}: .* site 'x'") as caught:
        fit(almond, x)
    state = caught.value.result.state
    assert state.theta[0] == pytest.approx(scales[-2], rel=1e-3)
    assert len(caught.value.result.losses) == state.step == len(scales) - 2
    with pytest.warns(RuntimeWarning, match="skipped"):
        assert np.isnan(fit(almond, x, steps=10, stable_update=True).losses[-1])


def test_new_data_that_couple_the_units_are_noticed_even_under_jit():
    def model(x, mixing):
        with numpyro.plate("units", 2):
            u = numpyro.sample("u", dist.Normal(0, 1))
            numpyro.sample("x", dist.Normal(mixing @ u, 0.5), obs=x)

    almond, x = nf.ALMOND(model, num_chains=4000), np.zeros(2)
    state = almond.init(KEY, x, np.eye(2))
    mixing = np.array([[1.0, 1.0], [1.0, 0.8]])
    assert num_units(state) == 2
    assert num_units(almond.update(state, x, mixing)[0]) == 1
    update = jax.jit(almond.update)
    for _ in range(150):
        state, _ = update(state, x, mixing)
    expected = np.linalg.inv(np.eye(2) + 4 * mixing.T @ mixing)
    np.testing.assert_allclose(np.cov(state.position[..., 0].T), expected, rtol=0.08)


def amortised(x, subsample_size=None):
    line = numpyro.param("encoder", jnp.zeros(2))
    with numpyro.plate("units", len(x), subsample_size=subsample_size) as rows:
        numpyro.sample("u", dist.Normal(line[0] + line[1] * x[rows], positive("width", 1.0)))


@pytest.mark.parametrize(("guide", "batch"), [(AutoNormal(normal_means), None), (amortised, 100)])
def test_a_guide_starts_the_params_and_the_chains(guide, batch):
    almond = nf.ALMOND(normal_means, guide, warm_start_steps=2000, subsample_size=batch)
    state = almond.init(KEY, X)
    params = almond.get_params(state)
    assert set(params) == {"mu", "sd"} and state.step == 0
    assert normal_means_exact(X).misses(params).max() < 1
    shrink = 1 - 1 / X.var()
    gaps = state.position[..., 0] - (X.mean() + shrink * (X - X.mean()))
    assert np.mean(gaps**2) == pytest.approx(shrink, rel=0.15)


def test_arguments_that_the_model_needs_as_values_or_that_clash():
    def model(group, y, widths, frame, num_samples):
        with numpyro.plate("groups", len(np.unique(group))):
            u = numpyro.sample("u", dist.Normal(jnp.zeros(widths), 1.0).to_event(1))
        mean = u[group, 0] + frame["offset"].to_numpy()
        numpyro.sample("y", dist.Normal(mean, num_samples), obs=y)

    frame = pd.DataFrame({"offset": [1.0, 1.0, 2.0], "label": list("abc")})
    state = nf.ALMOND(model, widths=[2]).init(
        KEY, np.array([0, 0, 1]), np.ones(3), frame=frame, model_kwargs={"num_samples": 2}
    )
    assert state.position.shape[1:] == (2, 2)
