"""Large simulated models, for timing. Their sizes are arguments, and they have no exact fits."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import special

from problems.mixed import effects, positive

CROSSED_TRUTH = {"beta": np.array([-1.0, 0.5, -0.3]), "sd_user": 1.2, "sd_item": 0.7}


class Simulated(NamedTuple):
    model: Callable
    args: tuple


def _panel(groups, rows, columns, covariance):
    """Binary rows. The coefficients of the first columns vary by group, with this covariance."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(groups), rows)
    x = np.column_stack([np.ones(len(group)), rng.standard_normal((len(group), columns - 1))])
    # However many columns there are, the predictor has about the same spread.
    beta = np.resize([-0.5, 0.5, -0.3, 0.2, 0], columns) * np.sqrt(5 / columns)
    u = rng.multivariate_normal(np.zeros(len(covariance)), covariance, groups)
    logits = x @ beta + (x[:, : len(covariance)] * u[group]).sum(1)
    return x, group, rng.binomial(1, special.expit(logits))


def intercepts(groups, rows=10, columns=5):
    def model(x, group, y):
        beta = numpyro.param("beta", np.zeros(columns))
        u = effects("group", groups, positive("sd", 1.0), True)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Bernoulli(logits=x @ beta + u[group]), obs=y)

    return Simulated(model, _panel(groups, rows, columns, [[1.5**2]]))


def _by_group(x, y):
    beta, sd = numpyro.param("beta", np.zeros(x.shape[-1])), positive("sd", 1.0)
    with numpyro.plate("groups", len(y)):
        u = numpyro.sample("u", dist.Normal(0.0, sd))
        numpyro.sample("y", dist.Bernoulli(logits=x @ beta + u[:, None]).to_event(1), obs=y)


def wide_panel(groups, columns, seed, rows=10):
    """Binary rows with a random intercept, whose data have an axis for the groups."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((groups, rows, columns), np.float32)
    logits = x.sum(2) / columns**0.5 + rng.normal(0, 1.3, (groups, 1))
    return Simulated(_by_group, (x, (rng.logistic(size=logits.shape) < logits).astype(np.int32)))


def slopes(groups):
    def model(x, group, y):
        beta, sd = numpyro.param("beta", np.zeros(5)), positive("sd", np.ones(2))
        root = numpyro.param("root", np.eye(2), constraint=constraints.corr_cholesky)
        prior = dist.MultivariateNormal(np.zeros(2), scale_tril=sd[:, None] * root)
        with numpyro.plate("groups", groups):
            u = numpyro.sample("u", prior)
        logits = x @ beta + (x[:, :2] * u[group]).sum(1)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    return Simulated(model, _panel(groups, 10, 5, [[1.5**2, 0.36], [0.36, 0.8**2]]))


def item_responses(people, items=40):
    """The two-parameter logistic model."""

    def model(y):
        slope = numpyro.param("slope", np.ones(items))
        intercept = numpyro.param("intercept", np.zeros(items))
        with numpyro.plate("people", people):
            logits = intercept + slope * numpyro.sample("ability", dist.Normal())[:, None]
            numpyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=y)

    rng = np.random.default_rng(0)
    logits = rng.uniform(0.6, 2, items) * rng.normal(size=(people, 1)) + rng.normal(size=items)
    return Simulated(model, (rng.binomial(1, special.expit(logits)),))


def two_humps(units):
    """Noisy values of a bimodal latent, under a series whose smoothness is to be chosen."""
    import numpyro_fourier as nf  # here, so that a benchmark can choose which version is imported

    def model(x):
        base = dist.Normal(numpyro.param("loc", 0.0), positive("scale", 1.0))
        prior = nf.fourier_param("shape", 12, base, smoothness="auto")
        with numpyro.plate("units", units):
            numpyro.sample("x", dist.Normal(numpyro.sample("u", prior), 1.0), obs=x)

    rng = np.random.default_rng(0)
    latents = rng.normal(rng.choice([0.0, 3.0], units, p=[0.4, 0.6]), 0.5)
    return Simulated(model, (rng.normal(latents),))


def crossed(rows):
    """Binary rows, each of a random user and a random item: 20 for a user, and 200 for an item."""
    sizes = {"user": rows // 20, "item": rows // 200}

    def model(x, user, item, y):
        beta = numpyro.param("beta", np.zeros(3))
        a, b = (effects(name, n, positive(f"sd_{name}", 1.0), True) for name, n in sizes.items())
        with numpyro.plate("rows", rows):
            numpyro.sample("y", dist.Bernoulli(logits=x @ beta + a[user] + b[item]), obs=y)

    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(rows), rng.standard_normal((rows, 2))])
    codes, logits = [rng.integers(n, size=rows) for n in sizes.values()], x @ CROSSED_TRUTH["beta"]
    for (name, n), code in zip(sizes.items(), codes, strict=True):
        logits += rng.normal(0, CROSSED_TRUTH[f"sd_{name}"], n)[code]
    return Simulated(model, (x, *codes, rng.binomial(1, special.expit(logits))))
