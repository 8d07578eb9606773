"""Sites inside scan and cond."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fourier as nf
from problems.exact import hidden_markov, maximise, normal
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

RISING = 10.0 * np.arange(5)
STEPS = np.arange(1, 6)
WALK = 9.0 * np.minimum.outer(STEPS, STEPS)  # the covariance of five steps of sd 3


def walk(name, reverse):
    def model(y):
        drift = numpyro.param(f"{name}_drift", 0.0)

        def transition(previous, y):
            state = numpyro.sample(name, dist.Normal(previous + drift, 3))
            numpyro.sample(f"{name}_y", dist.Normal(state, 1), obs=y)
            return state, None

        scan(transition, 20.0, y, reverse=reverse)

    def likelihood(**params):
        y = RISING[::-1] if reverse else RISING
        return normal(y, 20 + params[f"{name}_drift"] * STEPS, WALK + np.eye(5))

    return Case(model, (RISING,), maximise(likelihood, **{f"{name}_drift": 0.0}))


def branching(name, wide):
    x = np.random.default_rng(0).normal(3, 2, 8)

    def model(x, wide):
        mu = numpyro.param(f"{name}_mean", 0.0)

        def branch(sd):
            return lambda _: numpyro.sample(name, dist.Normal(jnp.full(8, mu), sd).to_event(1))

        u = cond(wide, branch(2.0), branch(1.0), None)
        numpyro.sample(f"{name}_x", dist.Normal(u, 1).to_event(1), obs=x)

    return Case(model, (x, np.array(wide)), mean_of(f"{name}_mean", x, 5 if wide else 2))


@pytest.mark.slow
def test_scan_both_ways_and_cond_both_ways():
    walks = walk("forward", False), walk("backward", True)
    found = whole_path(together(*walks, branching("wide", True), branching("narrow", False)))
    gain = WALK @ np.linalg.inv(WALK + np.eye(5))
    for name, order in (("forward", np.arange(5)), ("backward", np.arange(5)[::-1])):
        prior = 20 + float(found.result.params[f"{name}_drift"]) * STEPS
        mean, variance = (prior + gain @ (RISING[order] - prior))[order], np.diag(gain)[order]
        check_means(found.draws[name], mean, np.sqrt(variance))
        check_means(found.idata.posterior_predictive[f"{name}_y"], mean, np.sqrt(variance + 1))
        np.testing.assert_array_equal(found.idata.observed_data[f"{name}_y"], RISING)
        expected = stats.norm.logpdf(RISING, found.idata.posterior[name].values)
        np.testing.assert_allclose(found.idata.log_likelihood[f"{name}_y"], expected, atol=1e-3)


def switching(y, reverse=False):
    stay = numpyro.param("stay", 0.6, constraint=constraints.unit_interval)
    high = numpyro.param("high", 1.0)

    def transition(previous, y):
        state = numpyro.sample("state", dist.Bernoulli(jnp.where(previous, stay, 1 - stay)))
        numpyro.sample("y", dist.Normal(high * state, 1), obs=y)
        return state, None

    scan(transition, 0, y, reverse=reverse)


@pytest.mark.slow
def test_the_states_of_a_hidden_markov_model_follow_forward_backward():
    rng = np.random.default_rng(1)
    y = rng.normal(2.0 * (np.cumsum(rng.random(60) < 0.2) % 2), 1)

    def chain(stay, high):
        return np.array([[stay, 1 - stay], [1 - stay, stay]]), np.array([0, high])

    exact = maximise(lambda **p: hidden_markov(y, *chain(**p)), stay=0.8, high=2.0)
    found = whole_path(Case(switching, (y,), exact), steps=200)

    move, means = chain(**{name: float(x) for name, x in found.result.params.items()})
    emit = stats.norm.pdf(y[:, None], means)
    ahead, behind = [move[0] * emit[0]], [np.ones(2)]
    for t in range(1, 60):
        ahead.append(ahead[-1] @ move * emit[t])
        behind.insert(0, move @ (emit[-t] * behind[0]))
    ahead, behind = np.array(ahead), np.array(behind)
    evidence = ahead[-1].sum()
    on = (ahead * behind)[:, 1] / evidence
    both = ahead[:-1, 1] * move[1, 1] * (emit * behind)[1:, 1] / evidence
    for state in (found.draws["state"], found.idata.posterior["state"].values):
        check_means(state, on, np.sqrt(on * (1 - on)))
        # Draws from each time's margin alone would pass the first check, and not this.
        check_means(state[..., 1:] * state[..., :-1], both, np.sqrt(both * (1 - both)))


def test_discrete_latents_in_a_reversed_scan_are_refused():
    with pytest.raises(ValueError, match=naming("state")):
        nf.ALMOND(switching).init(KEY, RISING / 20, reverse=True)


COUNTS = np.array([2, 1, 4])
SERIES = np.random.default_rng(2).normal(2, 3, (5, 3)).cumsum(0)


def weighted_walks(name, where):
    def model(y, counts):
        drift = numpyro.param(f"{name}_drift", 0.0)

        def step(previous, y):
            with numpyro.plate(f"{name}_series", 3):
                state = numpyro.sample(name, dist.Normal(previous + drift, 3))
                numpyro.sample(f"{name}_y", dist.Normal(state, 1), obs=y)
            return state, None

        def weighted_step(previous, row):
            with nf.frequency_weights(row[1] if where == "traced" else COUNTS):
                return step(previous, row[0])

        if where == "around":
            with nf.frequency_weights(counts):
                scan(step, jnp.zeros(3), y)
        else:
            scan(weighted_step, jnp.zeros(3), (y, jnp.tile(counts, (5, 1))))

    def pointwise(**params):
        mean = params[f"{name}_drift"] * STEPS
        return COUNTS * stats.multivariate_normal.logpdf(SERIES.T, mean, WALK + np.eye(5))

    return Case(model, (SERIES, COUNTS), maximise(pointwise, **{f"{name}_drift": 2.0}))


@pytest.mark.slow
def test_frequency_weights_around_scan_and_constant_inside_it():
    one_call(together(weighted_walks("a", "around"), weighted_walks("b", "constant")))


def test_traced_frequency_weights_inside_scan_are_refused():
    case = weighted_walks("state", "traced")
    with pytest.raises(ValueError, match=naming("state", "state_y", "counts")):
        nf.ALMOND(case.model).init(KEY, *case.args)
