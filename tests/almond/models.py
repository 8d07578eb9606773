"""Small models and shorthands that the ALMOND tests share."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

from problems import large
from problems.exact import Exact
from problems.mixed import positive

KEY = jax.random.key(0)


def normal_means(x, subsample_size=None):
    """x = u + N(0, 1) with u normal, so that x is normal too."""
    mu, sd = numpyro.param("mu", 0.0), positive("sd", 1.0)
    with numpyro.plate("units", len(x), subsample_size=subsample_size):
        u = numpyro.sample("u", dist.Normal(mu, sd))
        numpyro.sample("x", dist.Normal(u, 1.0), obs=numpyro.subsample(x, event_dim=0))


def normal_means_data(size=200, seed=0):
    return np.random.default_rng(seed).normal(2.0, np.sqrt(1.5**2 + 1), size)


def normal_means_exact(x):
    total, sd = x.std(), np.sqrt(x.var() - 1)
    errors = {"mu": total / np.sqrt(len(x)), "sd": total**2 / sd / np.sqrt(2 * len(x))}
    return Exact({"mu": x.mean(), "sd": sd}, errors, stats.norm.logpdf(x, x.mean(), total).sum())


def fit(almond, *args, steps=500, **kwargs):
    return almond.run(KEY, steps, *args, progress_bar=False, **kwargs)


def num_units(state):
    return state.structure.packing.num_units


panel = large.wide_panel(1, 1, 0).model


def panel_data():
    return large.wide_panel(400, 2, 0, rows=6).args


def answers(fit):
    summary = fit.summary
    assert fit.converged
    found = [*summary.estimates, *summary.standard_errors, summary.log_likelihood]
    return {"numbers": list(map(float, found))}
