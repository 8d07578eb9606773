"""One call that fits a model, and the object that it returns."""

import _thread
import signal
import threading

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from scipy import stats

import numpyro_fourier as nf
from problems import mixed
from problems.mixed import positive
from tests.almond.models import KEY, normal_means, normal_means_data, normal_means_exact

X = normal_means_data()
CBPP = mixed.cbpp()
ESTIMATES, ERRORS = (np.hstack([x["beta"], x["sd"]]) for x in (CBPP.estimates, CBPP.errors))
TERMS, HERDS = ["intercept", "period 2", "period 3", "period 4"], list("ABCDEFGHIJKLMNO")


class Counted:
    """A model that counts its calls for programs. The copy that shows any change counts apart."""

    def __init__(self, model):
        self.calls = 0

        def counted(*args):
            self.calls += 1
            return model(*args)

        self.almond = nf.ALMOND(counted)

    def fit(self, *args, **kwargs):
        before = self.calls
        return self.almond.fit(KEY, *args, progress_bar=False, **kwargs), self.calls - before


@pytest.fixture(scope="module")
def counted():
    return Counted(CBPP.model)


@pytest.fixture(scope="module")
def first(counted):
    labels = {"coords": {"term": TERMS, "groups": HERDS}, "dims": {"beta": ["term"]}}
    return counted.fit(*CBPP.args, **labels)


@pytest.fixture(scope="module")
def cbpp(first):
    return first[0]


@pytest.fixture(scope="module")
def almond():
    return nf.ALMOND(normal_means)


def test_one_call_gives_lme4s_answer(cbpp):
    assert isinstance(cbpp, nf.ALMONDFit) and isinstance(cbpp.summary, nf.Summary)
    assert cbpp.converged is True and not cbpp.summary.messages
    np.testing.assert_allclose(CBPP.misses(cbpp.params), 0, atol=0.1)
    np.testing.assert_allclose(cbpp.summary.standard_errors, ERRORS, rtol=0.05)
    assert cbpp.summary.log_likelihood == pytest.approx(CBPP.log_likelihood, abs=0.1)
    assert cbpp.summary.aic == pytest.approx(10 - 2 * CBPP.log_likelihood, abs=0.2)


def test_the_result_is_that_of_a_run(cbpp):
    assert isinstance(cbpp.result, nf.ALMONDRunResult)
    assert len(cbpp.result.losses) == int(cbpp.result.state.step) > 0
    np.testing.assert_allclose(CBPP.misses(cbpp.result.params), 0, atol=0.1)


def test_the_frame(cbpp):
    frame = cbpp.to_frame()
    assert list(frame.index) == [*(f"beta[{term}]" for term in TERMS), "sd"]
    assert list(frame.columns) == ["estimate", "std_error", "lower", "upper", "z", "p_value"]
    np.testing.assert_allclose((frame.estimate - ESTIMATES) / ERRORS, 0, atol=0.1)
    np.testing.assert_allclose(frame.std_error, ERRORS, rtol=0.05)
    beta, sd = frame.iloc[:4], frame.loc["sd"]
    np.testing.assert_allclose(beta.lower, beta.estimate - 1.96 * beta.std_error, rtol=1e-3)
    np.testing.assert_allclose(beta.upper, beta.estimate + 1.96 * beta.std_error, rtol=1e-3)
    np.testing.assert_allclose(beta.z, beta.estimate / beta.std_error)
    np.testing.assert_allclose(beta.p_value, 2 * stats.norm.sf(np.abs(beta.z)), rtol=1e-6)
    # A scale's interval is formed on the log scale.
    reach = np.exp(1.96 * sd.std_error / sd.estimate)
    np.testing.assert_allclose(
        [sd.lower, sd.upper], sd.estimate * np.r_[1 / reach, reach], rtol=1e-3
    )


def test_printing(cbpp):
    text = str(cbpp)
    row = next(line for line in text.splitlines() if line.startswith("beta[period 2]"))
    estimate, error = map(float, row.removeprefix("beta[period 2]").split()[:2])
    assert estimate == pytest.approx(ESTIMATES[1], abs=0.1 * ERRORS[1])
    assert error == pytest.approx(ERRORS[1], rel=0.05)
    assert f"log-likelihood {cbpp.summary.log_likelihood:.2f}" in text and "converged: yes" in text


def test_the_export_is_labelled(cbpp):
    idata = cbpp.to_arviz(num_samples=500)
    assert idata.posterior["beta"].dims == ("chain", "draw", "term")
    assert idata.posterior["beta"].sizes["draw"] == 500
    assert list(idata.posterior["group"].coords["groups"].values) == HERDS
    np.testing.assert_array_equal(idata.observed_data["y"], CBPP.args[-1])
    table = az.summary(idata)
    assert "group[A]" in table.index
    beta = table.loc[[f"beta[{term}]" for term in TERMS], ["mean", "sd"]].astype(float)
    # The fit's own tolerances, and four Monte Carlo errors of 1,000 effective draws.
    np.testing.assert_allclose((beta["mean"] - ESTIMATES[:4]) / ERRORS[:4], 0, atol=0.1 + 0.13)
    np.testing.assert_allclose(beta["sd"], ERRORS[:4], rtol=0.05 + 0.09)


def test_a_first_fit_traces_the_model_a_few_times(first):
    assert 0 < first[1] <= 6


def test_a_second_fit_compiles_nothing_and_leaves_the_first_alone(counted, cbpp):
    x, herd, trials, y = CBPP.args
    # Counting the healthy in place of the sick turns the coefficients' signs.
    healthy, calls = counted.fit(x, herd, trials, trials - y)
    assert calls == 0
    mirrored = {**healthy.params, "beta": -healthy.params["beta"]}
    np.testing.assert_allclose(CBPP.misses(mirrored), 0, atol=0.1)
    assert list(healthy.to_frame().index) == ["beta[0]", "beta[1]", "beta[2]", "beta[3]", "sd"]
    np.testing.assert_allclose(CBPP.misses(cbpp.params), 0, atol=0.1)


def test_a_fixed_param_stays_and_is_not_counted(almond):
    fit = almond.fit(KEY, X, fixed={"mu": 1.0}, progress_bar=False)
    total = np.sqrt(np.mean((X - 1) ** 2))
    sd = np.sqrt(total**2 - 1)
    error, frame = total**2 / sd / np.sqrt(2 * len(X)), fit.to_frame()
    assert fit.converged and fit.params["mu"] == 1.0
    assert fit.params["sd"] == pytest.approx(sd, abs=0.1 * error)
    assert list(frame.index) == ["mu", "sd"]
    np.testing.assert_allclose(frame.std_error, [np.nan, error], rtol=0.05)
    assert fit.summary.degrees_of_freedom == pytest.approx(1)
    log_likelihood = stats.norm.logpdf(X, 1, total).sum()
    assert fit.summary.log_likelihood == pytest.approx(log_likelihood, abs=0.1)


def test_fixing_a_param_that_the_model_lacks_names_it(almond):
    with pytest.raises(ValueError, match="sigma"):
        almond.fit(KEY, X, fixed={"sigma": 1.0}, progress_bar=False)


def test_max_steps_stops_with_a_warning_and_the_fit_goes_on(almond):
    with pytest.warns(nf.ConvergenceWarning, match="not converged"):
        early = almond.fit(KEY, X, init_params={"mu": -20.0}, max_steps=1, progress_bar=False)
    assert early.converged is False and int(early.result.state.step) == 1
    assert "converged: NO" in str(early)
    fit = almond.fit(KEY, X, init_state=early.result.state, progress_bar=False)
    assert fit.converged and normal_means_exact(X).misses(fit.params).max() < 0.1


@pytest.mark.filterwarnings("ignore::numpyro_fourier.ConvergenceWarning")
def test_ctrl_c_keeps_the_fit_so_far(request):
    # A background job ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    # At this rate the fit never settles, so it is still running whenever the signal comes.
    almond = nf.ALMOND(normal_means, optim=optax.sgd(1e-10))
    start = almond.fit(KEY, X, max_steps=1, progress_bar=False).result.state
    timer = threading.Timer(1.5, _thread.interrupt_main)
    request.addfinalizer(timer.cancel)
    timer.start()
    with pytest.raises(nf.Interrupted) as caught:
        almond.fit(KEY, X, init_state=start, max_steps=10**7, progress_bar=False)
    result = caught.value.result
    steps = int(result.state.step)
    # It has its own state, so the further steps repeat whatever the key.
    a, b = (
        almond.fit(key, X, init_state=result.state, max_steps=steps + 1, progress_bar=False).result
        for key in jax.random.split(KEY)
    )
    assert int(a.state.step) > steps >= 1
    np.testing.assert_array_equal(a.losses, b.losses)


def test_the_progress_bar_names_its_phases(capsys):
    # A new function, so that nothing compiled for it can be at hand.
    almond = nf.ALMOND(lambda x: normal_means(x))
    almond.fit(KEY, X)
    shown = capsys.readouterr().err
    assert all(phase in shown for phase in ("compiling", "error", "likelihood")), shown
    almond.fit(KEY, X, progress_bar=False)
    assert capsys.readouterr() == ("", "")


def test_float64_without_the_global_setting():
    def model(x):
        mu, sd = numpyro.param("mu", x[0]), positive("sd", 1.0)
        with numpyro.plate("units", len(x)):
            numpyro.sample("x", dist.Normal(mu + numpyro.sample("u", dist.Normal(0.0, sd))), obs=x)

    # Here float32 steps by 64, which is 500 standard errors.
    x = X + 1e9
    with jax.enable_x64(False):
        fit = nf.ALMOND(model).fit(KEY, x, progress_bar=False)
        assert jax.numpy.zeros(1).dtype == np.float32
    assert all(np.asarray(value).dtype == np.float64 for value in fit.params.values())
    assert fit.converged and normal_means_exact(x).misses(fit.params).max() < 0.1


def test_float32_on_request():
    seen = set()

    def model(x):
        seen.add(jax.numpy.asarray(x).dtype)
        normal_means(x)

    with jax.enable_x64(True):
        fit = nf.ALMOND(model).fit(KEY, X, precision="float32", progress_bar=False)
        assert jax.numpy.zeros(1).dtype == np.float64
    assert seen == {np.dtype("float32")}
    assert fit.converged and normal_means_exact(X).misses(fit.params).max() < 0.1


def test_an_unknown_precision_is_refused(almond):
    with pytest.raises(ValueError, match="precision"):
        almond.fit(KEY, X, precision="float16", progress_bar=False)
