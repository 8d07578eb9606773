"""Living in a user's process: their edits, their threads, their memory and their JAX."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray
from scipy import sparse, stats

import numpyro_fourier as nf
from numpyro_fourier.almond import backend
from numpyro_fourier.almond.model import binding, compilation
from tests.almond.judged import fitted
from tests.almond.models import KEY, normal_means, normal_means_data, normal_means_exact

slow = pytest.mark.slow
Y = np.arange(5.0)


class Settings:
    shift = 0.0


def mean_of(y):
    numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0)), obs=y)


def test_a_new_fit_sees_the_models_present_closure_and_an_old_one_does_not():
    held = {"y": Y.copy()}
    almond = nf.ALMOND(lambda: mean_of(held["y"]))
    first = fitted(almond)
    held["y"][:] += 10
    assert first.params["mean"] == pytest.approx(2, abs=0.01)
    assert fitted(almond).params["mean"] == pytest.approx(12, abs=0.01)
    assert np.mean(first.profile_interval("mean")) == pytest.approx(2, abs=0.01)


@slow
def test_a_new_fit_sees_an_object_that_has_changed():
    almond, settings = nf.ALMOND(lambda settings, y: mean_of(y + settings.shift)), Settings()
    for settings.shift in (0.0, 3.0):
        assert fitted(almond, settings, Y).params["mean"] == pytest.approx(2 + settings.shift, 0.01)


@slow
def test_a_fit_keeps_its_own_copy_of_a_data_frame():
    frame = pd.DataFrame({"y": Y})
    fit = fitted(lambda frame: mean_of(frame["y"].to_numpy()), frame)
    frame.loc[:, "y"] = 100.0
    found = fit.to_arviz(num_samples=10)
    np.testing.assert_array_equal(found.observed_data["y"], Y)
    exact = stats.norm.logpdf(Y, np.asarray(found.posterior["mean"])[..., None])
    np.testing.assert_allclose(found.log_likelihood["y"], exact, atol=1e-5)


def test_new_data_of_one_shape_compile_nothing(caplog):
    almond = nf.ALMOND(mean_of)
    fitted(almond, Y)
    with jax.log_compiles():
        assert fitted(almond, 2 * Y).params["mean"] == pytest.approx(4, abs=0.01)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
    assert "Compiling" in caplog.text


@slow
def test_fits_in_threads_are_right_and_leave_jax_as_it_was():
    before = dict(vars(sys.modules["jax._src.dtypes"]))
    data = [normal_means_data(100 + 50 * (seed % 2), seed) for seed in range(4)]
    almond = nf.ALMOND(normal_means)
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda x: almond.fit(KEY, x, progress_bar=False), data))
    for fit, x in zip(fits, data, strict=True):
        assert fit.converged and normal_means_exact(x).misses(fit.params).max() < 0.02
    assert all(vars(sys.modules["jax._src.dtypes"])[n] is x for n, x in before.items())
    assert not jax.config.jax_enable_x64


def test_the_host_works_if_jaxs_private_module_has_moved(monkeypatch):
    monkeypatch.delitem(sys.modules, "jax._src.dtypes")
    with backend.on_host(True):
        assert jnp.zeros(1).dtype == np.float64


def test_an_option_that_xla_refuses_is_dropped_alone(monkeypatch):
    if not (accepted := compilation._options(False)):
        pytest.skip("the options are for the CPU")
    monkeypatch.setitem(compilation._HASTY, "xla_no_such_option", True)
    assert compilation._options(False) == accepted


@slow
def test_the_programs_of_old_shapes_are_freed(monkeypatch):
    monkeypatch.setattr(binding, "_KEPT", 1)
    almond = nf.ALMOND(normal_means)
    first = weakref.ref(fitted(almond, normal_means_data(50))._programs.call.model)
    gc.collect()
    assert first() is not None
    fitted(almond, normal_means_data(51))
    gc.collect()
    assert first() is None


def regression(x, y):
    numpyro.sample("y", dist.Normal(x @ numpyro.param("b", jnp.zeros(2))), obs=y)


@slow
def test_sparse_and_labelled_arrays_are_arrays():
    x, almond = np.stack([Y**0, Y % 2], 1), nf.ALMOND(regression)
    for held in (sparse.csr_matrix(x), sparse.coo_array(x), xarray.DataArray(x)):
        fit = fitted(almond, held, xarray.DataArray(Y**2))
        np.testing.assert_allclose(fit.params["b"], np.linalg.lstsq(x, Y**2)[0], atol=0.01)


@pytest.mark.parametrize(
    "column", [pd.Series(list("abcde")), pd.Series(pd.date_range("2020-01-01", periods=5))]
)
def test_text_and_dates_are_refused_as_covariates(column):
    def model(x, y):
        numpyro.sample("y", dist.Normal(numpyro.param("b", 0.0) * x), obs=y)

    with pytest.raises(TypeError, match="`x` holds values that are not numbers"):
        fitted(model, column, Y)


def test_fit_is_refused_under_jit():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda: fitted(mean_of, Y).params)()
