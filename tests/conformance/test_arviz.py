"""Masked rows, labels and attributes, as ArviZ's own tools read them."""

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from scipy import stats

import numpyro_fourier as nf
from problems.exact import maximise, normal, same
from tests.conformance.path import Case, check_means, naming, whole_path

OLD = az.__version__.startswith("0.")
RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(6), 20)
Y = RNG.normal(RNG.normal(1, 2, (6, 1)), 1, (6, 20))
KEPT = {
    "flat": np.arange(120).reshape(6, 20) % 4 > 0,
    "padded": np.arange(20) < np.array([20, 12, 17, 10, 15, 19])[:, None],
}


def model(flat, padded):
    mu = numpyro.param("mu", 0.0)
    with numpyro.plate("school", 6):
        u = numpyro.sample("flat_u", dist.Normal(mu, 2))
    with numpyro.plate("pupil", 120), handlers.mask(mask=KEPT["flat"].ravel()):
        numpyro.sample("flat", dist.Normal(u[GROUP], 1), obs=flat)
    with numpyro.plate("room", 6, dim=-2):
        v = numpyro.sample("padded_u", dist.Normal(mu, 2))
        with numpyro.plate("seat", 20), handlers.mask(mask=KEPT["padded"]):
            numpyro.sample("padded", dist.Normal(v, 1), obs=padded)


def rows(name):
    return Y[KEPT[name]], GROUP[KEPT[name].ravel()]


ARGS = np.where(KEPT["flat"], Y, -999).ravel(), np.where(KEPT["padded"], Y, -999)


@pytest.fixture(scope="module")
def found():
    def likelihood(mu):
        return [normal(y, mu, 4 * same(group) + np.eye(len(y))) for y, group in map(rows, KEPT)]

    return whole_path(Case(model, ARGS, maximise(likelihood, mu=1.0)))


@pytest.mark.parametrize("name", KEPT)
def test_masked_rows_leave_every_group_alike(found, name):
    idata, (y, group) = found.idata, rows(name)
    np.testing.assert_allclose(idata.observed_data[name], y, rtol=1e-6)
    (dim,) = idata.observed_data[name].dims
    for draws in (idata.log_likelihood[name], idata.posterior_predictive[name]):
        assert draws.dims == ("chain", "draw", dim)
        np.testing.assert_array_equal(draws[dim], idata.observed_data[dim])
    u = idata.posterior[f"{name}_u"].values
    u = u.reshape(*u.shape[:2], 6)[..., group]
    np.testing.assert_allclose(idata.log_likelihood[name], stats.norm.logpdf(y, u), atol=1e-4)
    check_means(idata.posterior_predictive[name].values - u, 0, 1)


@pytest.mark.parametrize("name", KEPT)
def test_leave_one_out_is_that_of_the_kept_rows(found, name):
    idata, (y, group) = found.idata, rows(name)
    others = same(group) - np.eye(len(y))
    variance = 1 / (others.sum(1) + 1 / 4)
    mean = variance * (others @ y + float(found.result.params["mu"]) / 4)
    left_out = stats.norm(mean, np.sqrt(1 + variance))

    # The bounds are five Monte Carlo errors of 1,000 effective draws, which are about
    # sqrt(6 / 1000) for the total and at most 0.5 / sqrt(1000) for a probability.
    loo = az.loo(idata, var_name=name)
    assert (loo.elpd_loo if OLD else loo.elpd) == pytest.approx(left_out.logpdf(y).sum(), abs=0.4)
    pit = az.loo_pit(idata, y=name) if OLD else az.loo_pit(idata, var_names=name)[name]
    np.testing.assert_allclose(pit, left_out.cdf(y), atol=0.08)
    if not OLD:
        error = az.loo_metrics(idata, kind="rmse", var_name=name).mean
        assert error == pytest.approx(np.sqrt(np.mean((y - mean) ** 2)), rel=0.05)


def test_a_multi_index_survives_netcdf(found, tmp_path):
    index = pd.MultiIndex.from_product([["north", "south"], [2021, 2022, 2023]], names=["at", "on"])
    idata = nf.to_arviz(found.almond, found.result, *ARGS, coords={"school": index})
    idata.to_netcdf(str(tmp_path / "fit.nc"))
    u = az.from_netcdf(str(tmp_path / "fit.nc")).posterior["flat_u"]
    np.testing.assert_array_equal(u, idata.posterior["flat_u"])
    for k, (place, year) in enumerate(index):
        labels = str([x.values.tolist() for x in u[0, 0, k].coords.values()])
        assert place in labels and str(year) in labels


@pytest.mark.parametrize(
    ("options", "key"),
    [({"coords": {"shcool": list("abcdef")}}, "shcool"), ({"dims": {"falt": ["row"]}}, "falt")],
)
def test_a_misspelt_key_is_refused(found, options, key):
    with pytest.raises(ValueError, match=naming(key)):
        nf.to_arviz(found.almond, found.result, *ARGS, **options)


def test_every_group_says_when_and_by_what_it_was_made(found):
    for group in ("posterior", "log_likelihood", "posterior_predictive", "observed_data"):
        attrs = getattr(found.idata, group).attrs
        assert pd.Timestamp(attrs["created_at"]).year >= 2024
        assert attrs["inference_library"] == "numpyro_fourier"
        assert attrs["inference_library_version"] == nf.__version__
