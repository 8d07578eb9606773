"""The README's code runs, and its fit is as good as it says."""

import re
from pathlib import Path

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import optimize, special, stats

import numpyro_fourier as nf
from problems.exact import integrate

pytestmark = pytest.mark.slow

README = (Path(__file__).parents[1] / "README.md").read_text("utf-8")


@pytest.fixture(scope="module")
def readme():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", README, re.DOTALL):
        exec(block, names)
    yield names
    plt.close("all")


def test_the_baseball_fit_has_the_likelihood_that_it_states(readme):
    fit, hits, at_bats = readme["fit"], readme["hits"].to_numpy(), readme["at_bats"].to_numpy()

    def joint(u):
        with jax.enable_x64(True):
            prior = np.asarray(fit.distribution("ability").log_prob(u))
        return prior + stats.binom.logpmf(hits, at_bats, special.expit(u))

    def beta_loss(x):
        return -stats.betabinom.logpmf(hits, at_bats, *np.exp(x)).sum()

    exact, beta = integrate(joint, -6, 2, 1500), optimize.minimize(beta_loss, [3, 4])
    assert fit.converged, fit.summary.messages
    assert f"{fit.summary.integration} (as here)" in README
    error = 4 * fit.summary.log_likelihood_mcse
    assert fit.summary.log_likelihood == pytest.approx(exact.sum(), abs=error)
    pointwise = readme["idata"].constant_data["log_marginal_likelihood"]
    np.testing.assert_allclose(pointwise, exact, atol=error)
    assert exact.sum() + beta.fun > int(re.search(r"by over (\d+) nats", README)[1])


def test_the_band_shows_the_hitters_peak(readme):
    lower, upper = readme["fit"].band("ability", special.logit([0.2, 0.265, 0.33]))
    assert lower[1] > max(upper[0], upper[2])


def test_the_export_has_mixed(readme):
    assert az.rhat(readme["idata"], var_names=["ability"])["ability"].median() < 1.01


def test_the_convergence_plot(readme):
    axes = nf.plot_convergence(readme["almond"], readme["fit"].result)
    labels = ["prior_mean", "prior_sd", "prior_base_coefs", "prior_coefs", "loss"]
    assert [ax.get_ylabel() for ax in axes] == labels
    assert axes[0].lines[1].get_ydata()[-1] == pytest.approx(readme["fit"].params["prior_mean"])
