"""Every effect handler, around one site and around a whole model, means what it does to SVI."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import numpyro_fourier as nf
from problems.exact import Exact, maximise, normal
from problems.mixed import positive
from tests.conformance.path import (
    KEY,
    Case,
    check_means,
    mean_of,
    naming,
    one_call,
    together,
    whole_path,
)

X = np.random.default_rng(0).normal(2, 1.5, 12)
KEPT = np.arange(12) % 4 > 0


def recorded(name, value):
    """A trace in which a latent site took this value."""
    return {name: {"type": "sample", "is_observed": False, "value": value, "infer": {}}}


def on_the_data(name, handler, exact, obs=True):
    """A unit has one latent and two readings of it, of which the second is under the handler."""

    def model(x):
        mu = numpyro.param(name, 0.0)
        with numpyro.plate(f"{name}_units", 12):
            u = numpyro.sample(f"{name}_u", dist.Normal(mu, 1))
            numpyro.sample(f"{name}_x", dist.Normal(u, 1), obs=x)
            with handler():
                numpyro.sample(f"{name}_y", dist.Normal(u, 1), obs=x[::-1] if obs else None)

    return Case(model, (X,), maximise(lambda **p: exact(p[name]), **{name: 2.0}))


def readings(mu, counted=1):
    """The log density of each unit of that model, with its second reading counted so often."""
    rows = np.column_stack([X, *[X[::-1]] * counted])
    return stats.multivariate_normal.logpdf(rows - mu, cov=1 + np.eye(1 + counted))


def on_the_latent(name, handler, exact):
    def model(x):
        mu = numpyro.param(name, 0.0)
        with numpyro.plate(f"{name}_units", 12):
            with handler():
                u = numpyro.sample(f"{name}_u", dist.Normal(0, 1))
            numpyro.sample(f"{name}_x", dist.Normal(mu + u, 1), obs=x)

    return Case(model, (X,), exact)


def lifted(x):
    mu = numpyro.param("lift", 0.0)
    with numpyro.plate("lift_units", 12):
        with handlers.lift(prior=dist.Normal(mu, 1)):
            u = numpyro.param("lift_u", 0.0)
        numpyro.sample("lift_x", dist.Normal(u, 1), obs=x)


def conjugate(hits):
    chance = numpyro.sample("chance", dist.Beta(positive("collapse", 1.0), jnp.array(8.0)))
    numpyro.sample("hits", dist.Binomial(jnp.array(30), chance), obs=hits)


def collapsed(whole):
    def inside(hits):
        shape = positive("collapse", 1.0)
        with handlers.collapse():
            chance = numpyro.sample("chance", dist.Beta(shape, jnp.array(8.0)))
            numpyro.sample("hits", dist.Binomial(jnp.array(30), chance), obs=hits)

    exact = maximise(lambda collapse: stats.betabinom.logpmf(12, 30, collapse, 8), collapse=5.0)
    return Case(handlers.collapse(conjugate) if whole else inside, (np.array(12.0),), exact)


AROUND_A_SITE = {
    "block": lambda n: on_the_data(n, handlers.block, lambda mu: readings(mu, 0)),
    "uncondition": lambda n: on_the_data(n, handlers.uncondition, lambda mu: readings(mu, 0)),
    "scale": lambda n: on_the_data(n, lambda: handlers.scale(scale=2), lambda mu: readings(mu, 2)),
    "mask": lambda n: on_the_data(
        n,
        lambda: handlers.mask(mask=KEPT),
        lambda mu: np.where(KEPT, readings(mu), readings(mu, 0)),
    ),
    "condition": lambda n: on_the_data(
        n, lambda: handlers.condition(data={f"{n}_y": X[::-1]}), readings, obs=False
    ),
    "substitute": lambda n: on_the_data(
        n, lambda: handlers.substitute(data={f"{n}_y": X[::-1]}), readings, obs=False
    ),
    "replay": lambda n: on_the_data(
        n, lambda: handlers.replay(trace=recorded(f"{n}_y", X[::-1])), readings, obs=False
    ),
    "trace": lambda n: on_the_latent(n, handlers.trace, mean_of(n, X, 2)),
    "seed": lambda n: on_the_latent(n, lambda: handlers.seed(rng_seed=1), mean_of(n, X, 2)),
    "scope": lambda n: on_the_latent(n, lambda: handlers.scope(prefix="in"), mean_of(n, X, 2)),
    "infer_config": lambda n: on_the_latent(
        n, lambda: handlers.infer_config(config_fn=lambda _: {"note": 1}), mean_of(n, X, 2)
    ),
    "reparam": lambda n: on_the_latent(
        n, lambda: handlers.reparam(config={f"{n}_u": LocScaleReparam(0)}), mean_of(n, X, 2)
    ),
    "do": lambda n: on_the_latent(
        n, lambda: handlers.do(data={f"{n}_u": 0.5}), mean_of(n, X - 0.5, 1)
    ),
    "lift": lambda n: Case(lifted, (X,), mean_of(n, X, 2)),
    "collapse": lambda n: collapsed(whole=False),
}

# Innermost first.
AROUND_ROWS = {
    "reparam": {"config": {"u": LocScaleReparam(0)}},
    "condition": {"data": {"x": X}},
    "mask": {"mask": KEPT},
    "scale": {"scale": 3.0},
    "infer_config": {"config_fn": lambda _: {"note": 1}},
    "scope": {"prefix": "all"},
    "trace": {},
    "seed": {"rng_seed": 1},
}
AROUND_NAMES = {
    "do": {"data": {"dose": 0.5}},
    "block": {"hide": ["hidden"]},
    "uncondition": {},
    "condition": {"data": {"x": X}},
    "lift": {"prior": {"shift": dist.Normal(0, 0.5)}},
    "substitute": {"data": {"noise": 0.8}},
    "replay": {"trace": recorded("known", 0.3)},
}


def wrapped(model, table):
    for name, options in table.items():
        model = getattr(handlers, name)(model, **options)
    return model


def test_no_handler_is_left_out():
    assert set(AROUND_A_SITE) == set(handlers.__all__)
    assert {*AROUND_ROWS, *AROUND_NAMES, "collapse"} == set(handlers.__all__)


@pytest.mark.parametrize(
    "names",
    [list(AROUND_A_SITE)[:7], list(AROUND_A_SITE)[7:]],
    ids=["data", "latents"],
)
@pytest.mark.slow
def test_around_one_site(names):
    whole_path(together(*(AROUND_A_SITE[name](name) for name in names)))


@pytest.mark.slow
def test_around_a_whole_model_of_rows():
    def model():
        mu = numpyro.param("mu", 0.0)
        with numpyro.plate("units", 12):
            numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal(mu, 1)), 1))

    found = whole_path(Case(wrapped(model, AROUND_ROWS), (), mean_of("all/mu", X[KEPT], 2, 3)))
    # The scale repeats each unit, and does not sharpen its posterior.
    draws = found.draws["all/u"][..., KEPT] - (found.result.params["all/mu"] + X[KEPT]) / 2
    check_means(draws, 0, np.sqrt(0.5))
    check_means(draws**2, 0.5, np.sqrt(0.5))


@pytest.mark.slow
def test_around_a_whole_model_by_name():
    def model(x):
        mean = numpyro.param("mu", 0.0) + numpyro.param("shift", 0.0)
        mean += numpyro.param("hidden", 1.0) + numpyro.sample("dose", dist.Normal())
        mean += numpyro.sample("known", dist.Normal())
        noise = numpyro.sample("noise", dist.Exponential())
        with numpyro.plate("rows", 12):
            numpyro.sample("x", dist.Normal(mean, noise), obs=x)

    def likelihood(mu):
        held = stats.norm.logpdf(0.3) + stats.expon.logpdf(0.8)
        return held + normal(X, mu + 1 + 0.5 + 0.3, 0.25 + 0.64 * np.eye(12))

    whole_path(Case(wrapped(model, AROUND_NAMES), (np.zeros(12),), maximise(likelihood, mu=0.0)))


@pytest.mark.slow
def test_collapse_around_a_whole_model():
    whole_path(collapsed(whole=True), steps=200)


def normal_means(x, counts=1):
    mu, sd = numpyro.param("mu", 0.0), positive("sd", 1.0)
    with numpyro.plate("units", len(x)), nf.frequency_weights(counts):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal(mu, sd)), 1), obs=x)


def normal_means_exact(x, weight):
    size, sd = len(x) * weight, np.sqrt(x.var() - 1)
    errors = {"mu": x.std() / np.sqrt(size), "sd": x.var() / sd / np.sqrt(2 * size)}
    log_likelihood = weight * stats.norm.logpdf(x, x.mean(), x.std()).sum()
    return Exact({"mu": x.mean(), "sd": sd}, errors, log_likelihood)


def test_a_loss_averaged_over_the_rows_has_the_same_maximum():
    def model(x):
        mu, sd = numpyro.param("mu", 0.0), positive("sd", 1.0)
        with numpyro.plate("units", 100):
            numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal(mu, sd)), 1), obs=x)

    x = 2 + np.hypot(1.955, 1) * stats.zscore(np.random.default_rng(1).standard_normal(100))
    one_call(Case(handlers.scale(model, 1 / 100), (x,), normal_means_exact(x, 1 / 100)))


def test_a_scale_on_a_latent_but_not_on_its_data_is_refused():
    case = on_the_latent("half", lambda: handlers.scale(scale=0.5), None)
    with pytest.raises(ValueError, match=naming("half_u")):
        nf.ALMOND(case.model).init(KEY, X)


def test_frequency_weights_on_a_latent_are_right_or_refused():
    args = np.linspace(-3, 3, 20), np.full(20, 10)
    one_call(Case(normal_means, args, normal_means_exact(args[0], 10)))
    # An autoguide does not weight its own density, so the ELBO would collapse the sd.
    svi = SVI(normal_means, AutoNormal(normal_means), numpyro.optim.Adam(0.1), Trace_ELBO())
    with pytest.raises(ValueError, match=naming("u")):
        svi.run(KEY, 2, *args, progress_bar=False)
    with pytest.raises(ValueError, match=naming("u")):
        nf.ALMOND(normal_means, AutoNormal(normal_means)).init(KEY, *args)


@pytest.mark.slow
def test_unobserved_counts_drop_out():
    rng = np.random.default_rng(2)
    y, seen = rng.poisson(rng.gamma(3, 1, 40)), rng.random(40) < 0.7

    def model(y, seen):
        shape = positive("shape", 1.0)
        with numpyro.plate("units", 40):
            rate = numpyro.sample("rate", dist.Gamma(shape, 1))
            numpyro.sample("y", dist.Poisson(rate), obs=y, obs_mask=seen)

    exact = maximise(lambda shape: stats.nbinom.logpmf(y[seen], shape, 0.5), shape=3.0)
    found = whole_path(Case(model, (np.where(seen, y, 0), seen), exact))
    shape, rate = found.result.params["shape"] + y * seen, 1 + seen
    check_means(found.draws["rate"], shape / rate, np.sqrt(shape) / rate)
