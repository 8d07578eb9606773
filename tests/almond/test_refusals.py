"""Bad input, and models that cannot be fitted correctly, are refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan

import numpyro_fourier as nf
from tests.almond.models import KEY, normal_means

X = np.array([0.5, 1.0, 2.0, 4.0])


def counts(y, weights=(1, 1, 1, 1), group=(0, 0, 1, 1), x=(0.0,) * 4, present=True):
    slope = numpyro.param("slope", 0.0)
    with numpyro.plate("groups", 2):
        u = numpyro.sample("u", dist.Normal(0, 1))
    rate = jnp.exp(u[jnp.asarray(group)] + slope * jnp.asarray(x))
    with numpyro.plate("rows", 4), handlers.mask(mask=present):
        with nf.frequency_weights(jnp.asarray(weights)):
            numpyro.sample("y", dist.Poisson(rate), obs=y)


GAP = [0.0, np.nan, 0.0, 0.0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [1.0, 2.0, np.nan, 0.0]}, r"'y' are missing \(NaN\) at row 2.*mask"),
        ({"y": pd.Series([1, None, 2, 0], dtype="Int64")}, r"'y' are missing \(NaN\) at row 1"),
        ({"y": [1.0, 2.0, 0.0, np.inf]}, "'y' are infinite at row 3"),
        ({"y": [1.0, -2.0, 0.0, 1.0]}, r"'y' at row 1 \(-2.0\) is outside"),
        ({"y": []}, "`y` is empty"),
        ({"y": [1, 2, 0]}, r"Mismatched lengths(.|\n)*`y` \(3,\)"),
        ({"y": np.ones((4, 1))}, "every row would be scored against every other"),
        ({"y": None}, "'y' is a discrete latent.*obs="),
        ({"weights": [1, 1, -1, 1]}, "count at row 2 is -1"),
        ({"group": [1, 1, 2, 2]}, "`group` is used as an index.*row 2.*from 0"),
        ({"x": GAP}, "site 'y'.*`x` has NaN at row 1"),
        ({"x": GAP, "present": ~np.isnan(GAP)}, "gradient of site 'y'.*`x` has NaN at row 1"),
        ({"x": 1e9 + X}, "float32 cannot resolve `x`"),
        ({"init_params": {"slop": 1.0}}, "'slop', which is not a param"),
        ({"init_params": {"slope": [1.0, 2.0]}}, "shape"),
    ],
)
def test_bad_data(change, message):
    with pytest.raises(ValueError, match=message):
        nf.ALMOND(counts).init(KEY, **{"y": [1, 2, 0, 3], **change})


def mutable(x):
    numpyro.primitives.mutable("stats", {"mean": 0.0})


def complex_param(x):
    numpyro.param("a", 1j)


def param_in_scan(x):
    scan(lambda c, _: (c + numpyro.param("drift", 0.0), None), 0.0, x)


def dropout(x):
    numpyro.sample("x", dist.Normal(jax.random.uniform(numpyro.prng_key()), 1), obs=x)


def global_with_minibatches(x):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("units", 4, subsample_size=2) as rows:
        numpyro.sample("x", dist.Normal(mean, 1), obs=x[rows])


def coupled_minibatches(x):
    with numpyro.plate("units", 4, subsample_size=2) as rows:
        u = numpyro.sample("u", dist.Normal())
        numpyro.sample("x", dist.Normal(u - u.mean(), 1), obs=x[rows])


def ignored_indices(x, size=2):
    with numpyro.plate("units", 4, subsample_size=size):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal()), 1), obs=x[:size])


def all_data_at_batch_size_one(x):
    with numpyro.plate("units", 4, subsample_size=1):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal()), 1), obs=x)


def moving_edge(x):
    u = numpyro.sample("u", dist.Normal())
    width = numpyro.param("width", 20.0)
    numpyro.sample("x", dist.Uniform(u - width, u + width), obs=x)


def moving_jump(x):
    with numpyro.plate("units", 4):
        u = numpyro.param("mu", 0.0) + numpyro.sample("z", dist.Normal())
        numpyro.sample("x", dist.Normal(3.0 * (u > 0), 1), obs=x)


def weighted_classes_in_two_plates(x):
    for name in "ab":
        with numpyro.plate(f"{name}_cells", 4), nf.frequency_weights([1, 2, 3, 4]):
            kind = numpyro.sample(name, dist.Bernoulli(0.5))
            numpyro.sample(f"{name}_x", dist.Normal(kind, 1), obs=x)


def half_weighted(x):
    with numpyro.plate("units", 4):
        with nf.frequency_weights([1, 2, 3, 4]):
            u = numpyro.sample("u", dist.Normal())
        numpyro.sample("x", dist.Normal(u, 1), obs=x)


def impossible_start(x):
    numpyro.sample("x", dist.Normal(0, numpyro.param("scale", -1.0)), obs=x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mutable, "'stats' is mutable"),
        (complex_param, "'a' is complex"),
        (param_in_scan, "'drift' is declared inside scan"),
        (dropout, "'x' depends on numpyro.prng_key"),
        (global_with_minibatches, "'mean' is outside plate 'units'"),
        (coupled_minibatches, "ties together rows of plate 'units'"),
        (ignored_indices, "chains of 'u' cannot be tied to rows"),
        (lambda x: ignored_indices(x, 1), "chains of 'u' cannot be tied to rows"),
        (all_data_at_batch_size_one, "site 'x'.*indices"),
        (moving_edge, "support of observed site 'x'"),
        (moving_jump, "site 'x' jumps"),
        (weighted_classes_in_two_plates, "'a' has frequency weights"),
        (half_weighted, "'u' and 'x' belong to one unit"),
        (impossible_start, "not finite at the start.*site 'x'"),
    ],
)
def test_models_that_cannot_be_fitted(model, message):
    with pytest.raises(ValueError, match=message):
        nf.ALMOND(model).init(KEY, X)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nf.ALMOND(normal_means, numpyro.optim.Adam(0.1)), "optim="),
        (lambda: nf.ALMOND(normal_means, optim=numpyro.optim.Minimize()), "`optim`"),
        (lambda: nf.ALMOND(normal_means, kernel=nf.ULA), "`kernel`"),
        (lambda: nf.ALMOND(normal_means, num_chains=0), "`num_chains`"),
        (lambda: nf.ALMOND(normal_means, chain_length=0), "`chain_length`"),
        (lambda: nf.ULA(-0.1), "`step_size`"),
        (lambda: nf.ALMOND(normal_means).run(KEY, 0, X), "`num_steps`"),
        (lambda: nf.ALMOND(normal_means).init(0, X), "`rng_key`"),
        (lambda: nf.ALMOND(normal_means).init(KEY, X, init_params={"sd": -1}), "'sd'.*constraint"),
        (lambda: nf.ALMOND(normal_means).sample_posterior(KEY, {"mu": 0.0}, X), "lacks.*sd"),
        (lambda: nf.implicit_prior("u", dim=0), "`dim`"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
