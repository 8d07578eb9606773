"""The README's code runs, and its fit is as good as it says."""

import re
from pathlib import Path

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import numpyro_fourier as nf
from problems.exact import integrate
from tests.almond.models import KEY, fit


@pytest.fixture(scope="module")
def readme():
    names = {}
    text = (Path(__file__).parents[1] / "README.md").read_text()
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    return names


def test_the_baseball_fit(readme):
    params = jax.tree.map(lambda x: np.asarray(x, float), readme["result"].params)
    base = stats.norm(params["loc"], params["scale"])
    coefs = np.r_[1, params["shape_coefs"] @ [1, 1j]]

    def joint(u):
        series = np.polynomial.polynomial.polyval(
            np.exp(-1j * np.pi * (2 * base.cdf(u) - 1)), coefs
        )
        prior = np.log(np.abs(series) ** 2 / np.sum(np.abs(coefs) ** 2)) + base.logpdf(u)
        data = (readme[name].to_numpy() for name in ("hits", "at_bats"))
        return prior + stats.binom.logpmf(*data, special.expit(u))

    exact = integrate(joint, -6, 2, 1500)
    assert exact.sum() > -7345
    idata = readme["idata"]
    assert az.rhat(idata)["ability"].median() < 1.02
    np.testing.assert_allclose(idata.constant_data["log_marginal_likelihood"], exact, atol=0.05)


def test_the_convergence_plot(readme):
    axes = nf.plot_convergence(readme["almond"], readme["result"])
    labels = ["loc", "scale", "shape_coefs", "acceptance rate", "step size", "chain length"]
    assert [ax.get_ylabel() for ax in axes] == labels
    assert axes[0].lines[1].get_ydata()[-1] == pytest.approx(readme["result"].params["loc"])
    plt.close("all")


@pytest.mark.slow
def test_almond_ends_near_the_quadrature_optimum():
    rng = np.random.default_rng(0)
    x = rng.normal(rng.normal(3.0 * (rng.random(500) < 0.6), 0.5), 1)
    best = nf.fit_prior(lambda u: dist.Normal(u, 1), x, num_freqs=8, smoothness=2.0)

    def model(x):
        prior = nf.fourier_param("shape", 8, best.distribution.base_dist, smoothness=2.0)
        with numpyro.plate("units", len(x)):
            numpyro.sample("x", dist.Normal(numpyro.sample("u", prior), 1), obs=x)

    almond = nf.ALMOND(model, num_chains=4)
    summary = almond.summary(KEY, fit(almond, x), x)
    assert summary.log_likelihood == pytest.approx(best.log_likelihood, abs=2)
    assert summary.converged and 1 < summary.degrees_of_freedom < 12  # of 16 coefficients
