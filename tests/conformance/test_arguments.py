"""Arguments as people pass them, and new data for an old state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import numpyro_fourier as nf
from problems.exact import Exact
from tests.conformance.path import KEY, Case, check, mean_of, quietly, whole_path

WEIGHT, AGE, DOSE, HEIGHT, NOISE = np.random.default_rng(0).standard_normal((5, 40))
Y = 5 * WEIGHT - AGE + 2 * DOSE + np.sqrt(2) * NOISE


class Visit(NamedTuple):
    dose: np.ndarray
    site: str


def regress(columns, y, sd=1.0):
    x, y = jnp.stack([jnp.asarray(column) for column in columns], axis=1), jnp.asarray(y)
    beta = numpyro.param("beta", jnp.zeros(x.shape[1]))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("u", dist.Normal(x @ beta, sd)), 1), obs=y)


def least_squares(*columns):
    x = np.column_stack(columns)
    beta, errors = np.linalg.lstsq(x, Y)[0], np.sqrt(2 * np.diag(np.linalg.inv(x.T @ x)))
    return Exact({"beta": beta}, {"beta": errors}, stats.norm.logpdf(Y, x @ beta, 2**0.5).sum())


def test_every_kind_of_argument_serves_in_every_call():
    def model(covariates, visit, frame, *, y, sd, centre, power, intercept):
        height = frame["height"].to_numpy() * (frame["arm"] == visit.site).to_numpy()
        columns = [*covariates.values(), (visit.dose - centre) ** power, height]
        regress(columns + [jnp.ones(40)] * intercept, y, sd)

    treated = np.arange(40) % 2
    frame = pd.DataFrame({"height": HEIGHT, "arm": np.where(treated, "north", "south")})
    args = {"weight": WEIGHT, "age": pd.Series(AGE)}, Visit(DOSE, "north"), frame
    exact = least_squares(WEIGHT, AGE, DOSE - DOSE.mean(), HEIGHT * treated, np.ones(40))
    scalars = {"sd": 1.0, "centre": DOSE.mean(), "power": np.int64(1), "intercept": True}
    whole_path(Case(model, args, exact), y=list(Y), **scalars)


@pytest.mark.slow
def test_dicts_and_keywords_keep_the_order_that_they_come_in():
    def model(y, first, **rest):
        regress([*first.values(), *rest.values()], y)

    almond = nf.ALMOND(model)
    first, rest = {"weight": WEIGHT, "age": AGE}, {"height": HEIGHT, "dose": DOSE}
    for order in (list, reversed):  # on one object, whose compiled code must tell them apart
        a, b = dict(order(first.items())), dict(order(rest.items()))
        fit = almond.fit(KEY, Y, a, progress_bar=False, **b)
        check(fit.params, fit.summary, least_squares(*a.values(), *b.values()))


def shifted(x, centre):
    mu = numpyro.param("mu", 0.0)
    with numpyro.plate("units", len(x)):
        u = numpyro.sample("u", dist.Normal(centre + mu, 5))
        numpyro.sample("x", dist.Normal(u, 1), obs=x)


def test_a_new_numpy_scalar_does_not_trace_the_model_again():
    traces = []

    def model(x, centre):
        traces.append(None)
        shifted(x, centre)

    almond, counts = nf.ALMOND(model), []
    for centre in np.array([1.0, 2.0, 3.0]):
        params = almond.run(KEY, 200, Y, centre, progress_bar=False).params
        assert mean_of("mu", Y - centre, 26).misses(params).max() < 0.1
        counts.append(len(traces))
    assert counts[0] == counts[2]


# Near 1e9 all these data sets round to the same float32 numbers.
@pytest.mark.parametrize("centre", [0.0, pytest.param(1e9, marks=pytest.mark.slow)])
def test_evaluate_gives_the_loss_of_the_rows_that_it_is_given(centre):
    x, other = centre + np.random.default_rng(1).uniform(-10, 10, (2, 100))
    almond = nf.ALMOND(shifted, num_chains=16)
    with jax.enable_x64(centre > 0), quietly():
        result = almond.run(KEY, 200, x, centre, progress_bar=False)
        mean = centre + float(result.params["mu"])
        for rows in (x, other, x[::-1]):
            # The mean of -log p(x, u) is -log p(x) plus the entropy of the posterior.
            entropy = 100 * stats.norm.entropy(scale=np.sqrt(25 / 26))
            expected = entropy - stats.norm.logpdf(rows, mean, np.sqrt(26)).sum()
            error = np.sqrt(100 / 2 / 16)
            assert abs(almond.evaluate(result.state, rows, centre) - expected) < 4 * error


def test_an_array_that_the_model_closes_over_serves_both_precisions():
    slopes, x = np.linspace(1, 2, 12), np.random.default_rng(0).normal(3, 2, 12)

    def model(x):
        mu = numpyro.param("mu", 0.0)
        with numpyro.plate("units", 12):
            numpyro.sample("x", dist.Normal(slopes * numpyro.sample("u", dist.Normal(mu))), obs=x)

    def slope_in_float32():
        gradient = jax.jit(jax.grad(lambda u: (slopes * u).sum()))
        assert gradient(jnp.ones(12)).dtype == np.float32
        return gradient

    def check():
        fit = nf.ALMOND(model).fit(KEY, x, progress_bar=False)
        best = np.average(x / slopes, weights=slopes**2 / (1 + slopes**2))
        assert fit.params["mu"] == pytest.approx(best, abs=0.1 * fit.summary.standard_errors[0])
        return fit

    # Each result is kept, since JAX remembers a conversion only while some trace holds it.
    kept = [check(), slope_in_float32()]
    kept.append(check())
