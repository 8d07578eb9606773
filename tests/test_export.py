"""What ArviZ receives, and that its own tools accept it."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import stats

import numpyro_fourier as nf
from tests.almond.models import KEY

OLD = az.__version__.startswith("0.")
GROUP = np.repeat(np.arange(5), 8)
Y = np.random.default_rng(0).normal(GROUP - 2.0, 1)
PRESENT = np.arange(40) != 7


def model(group, y):
    mu = numpyro.param("mu", 0.0)
    numpyro.factor("pull", -(mu**2))
    with numpyro.plate("school", 5):
        with handlers.scope(prefix="level"):
            u = numpyro.sample("u", dist.Normal(mu, 2))
        numpyro.deterministic("twice", 2 * u)
    with numpyro.plate("pupil", 40), handlers.mask(mask=PRESENT):
        numpyro.sample("y", dist.Normal(u[group], 1), obs=y)


def export(model, *args, **options):
    almond = nf.ALMOND(model, num_chains=4)
    return nf.to_arviz(almond, almond.init(KEY, *args), *args, **options)


@pytest.fixture(scope="module")
def idata():
    return export(model, GROUP, Y, coords={"school": list("abcde")}, dims={"y": ["y"]})


def test_the_groups_hold_what_they_should(idata):
    u = idata.posterior["level.u"]
    assert u.sizes == {"chain": 4, "draw": 250, "school": 5}
    assert list(u["school"].values) == list("abcde")
    np.testing.assert_allclose(idata.posterior["twice"], 2 * u)
    assert list(idata.log_likelihood.data_vars) == list(idata.observed_data.data_vars) == ["y"]
    expected = stats.norm.logpdf(Y, u.values[..., GROUP])[..., PRESENT]
    np.testing.assert_allclose(idata.log_likelihood["y"], expected, atol=1e-4)
    np.testing.assert_allclose(idata.observed_data["y"], Y[PRESENT], rtol=1e-6)
    assert idata.observed_data["y"].dims == ("y_unmasked",)
    noise = idata.posterior_predictive["y"].values - u.values[..., GROUP[PRESENT]]
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert idata.constant_data["mu"] == 0 and 0.5 < idata.sample_stats["acceptance_rate"].mean() < 1

    schools = [Y[(GROUP == g) & PRESENT] for g in range(5)]
    exact = [stats.multivariate_normal.logpdf(y, cov=4 + np.eye(len(y))) for y in schools]
    found = idata.constant_data["log_marginal_likelihood"]
    np.testing.assert_allclose(found[:5], exact, atol=0.02)


def test_arviz_accepts_it(idata, tmp_path):
    assert len(az.summary(idata)) == 10
    assert az.rhat(idata)["level.u"].max() < 1.02
    loo = az.loo(idata)
    exact = 0.0
    for i in np.flatnonzero(PRESENT):
        others = Y[(GROUP == GROUP[i]) & PRESENT & (np.arange(40) != i)]
        variance = 1 / (len(others) + 0.25)
        exact += stats.norm.logpdf(Y[i], variance * others.sum(), np.sqrt(1 + variance))
    assert (loo.elpd_loo if OLD else loo.elpd) == pytest.approx(exact, abs=0.5)
    az.plot_trace(idata, var_names=["level.u"])
    az.plot_ppc(idata, num_pp_samples=5) if OLD else az.plot_ppc_dist(idata, num_samples=5)
    plt.close("all")
    idata.to_netcdf(str(tmp_path / "fit.nc"))
    again = az.from_netcdf(str(tmp_path / "fit.nc"))
    np.testing.assert_array_equal(again.posterior["level.u"], idata.posterior["level.u"])


def test_no_latents_give_no_posterior_and_no_penalty():
    def density(y):
        shape = nf.fourier_param("shape", 2, dist.Normal(0, 2))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", shape, obs=y)
            numpyro.sample("flat", dist.ImproperUniform(dist.constraints.real, (), ()), obs=y)

    with pytest.warns(UserWarning, match="'flat' cannot be sampled"):
        idata = export(density, Y, num_samples=3)
    assert list(idata.posterior_predictive.data_vars) == ["y"]
    assert not hasattr(idata, "posterior")
    assert set(idata.log_likelihood.data_vars) == {"y", "flat"}
    found = idata.constant_data["log_marginal_likelihood"]
    assert found.dims == ("rows",)
    np.testing.assert_allclose(found, stats.norm.logpdf(Y, 0, 2), atol=1e-4)


def test_predictive_counts_follow_the_binomial():
    trials, chance = np.array([0, 3, 40, 40, 14053]), np.array([0.5, 0.9, 0.02, 0.5, 0.3])

    def counts(trials):
        with numpyro.plate("copies", 20, dim=-2), numpyro.plate("rows", 5):
            numpyro.sample("y", dist.Binomial(trials, chance), obs=np.zeros((20, 5), int))

    draws = export(counts, trials, marginal=False).posterior_predictive["y"].values.reshape(-1, 5)
    assert draws.dtype.kind == "i"
    exact, rng = stats.binom(trials, chance), np.random.default_rng(0)
    uniform = exact.cdf(draws - 1) + rng.random(draws.shape) * exact.pmf(draws)
    assert stats.kstest(uniform, "uniform").pvalue.min() > 0.001
