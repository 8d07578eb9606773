"""Derivatives to second order, and no NaN at awkward points."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_fourier as nf
from problems import fourier

PAIRS, DIRECTION = fourier.random_pairs(0, 2), fourier.random_pairs(1, 2)


def differences(function, step=1e-3):
    """Return the first and second derivatives at zero, to fourth order."""
    values = np.array([function(k * step) for k in (-2, -1, 0, 1, 2)])
    return values @ [1, -8, 0, 8, -1] / (12 * step), values @ [-1, 16, -30, 16, -1] / (12 * step**2)


def along_a_line(method, t, make, base):
    """Move the coefficients, the base and the point at once, which exposes every mixed term."""
    density = make(PAIRS + t * DIRECTION, base(0.3 + t, 1.5 - t))
    return method(density, 0.3 + t / 2)


METHODS = {
    "log_prob": (lambda d, y: d.log_prob(y), lambda d, y: d.logpdf(y)),
    "cdf": (lambda d, y: d.cdf(y), lambda d, y: d.cdf(y)),
    "icdf": (lambda d, q: d.icdf(q), lambda d, q: d.ppf(q)),
    "log_sf": (lambda d, y: d.log_sf(y), lambda d, y: np.log1p(-d.cdf(y))),
}


@pytest.mark.parametrize(
    ("name", "base", "frozen", "precision"),
    [
        ("log_prob", dist.Normal, stats.norm, "float32"),
        ("log_prob", dist.Beta, stats.beta, "float64"),
        ("cdf", dist.Logistic, stats.logistic, "float32"),
        ("icdf", dist.Logistic, stats.logistic, "float64"),
        ("log_sf", dist.Logistic, stats.logistic, "float64"),
    ],
)
def test_derivatives_match_finite_differences(name, base, frozen, precision):
    ours, exact = METHODS[name]

    def function(t):
        return along_a_line(ours, t, nf.FourierBasis, base)

    # The point starts on the base's centre, where its formulas change branch.
    with jax.enable_x64(precision == "float64"):
        found = jax.jit(lambda t: jax.jvp(jax.grad(function), (t,), (jnp.ones_like(t),)))(0.0)
    expected = differences(lambda t: along_a_line(exact, t, fourier.Density, frozen))
    assert_allclose(jax.device_get(found), expected, rtol=1e-4 if precision == "float32" else 1e-6)


def test_every_order_of_modes_agrees_inside_a_scan():
    def function(t):
        def step(total, _):
            log_prob = along_a_line(METHODS["log_prob"][0], t, nf.FourierBasis, dist.Logistic)
            return total + log_prob, None

        return jax.lax.scan(step, 0.0, length=2)[0] / 2

    exact = METHODS["log_prob"][1]
    expected = differences(lambda t: along_a_line(exact, t, fourier.Density, stats.logistic))[1]
    for mode in (jax.jacfwd, jax.grad):
        assert_allclose(jax.jit(mode(mode(function)))(0.0), expected, rtol=1e-4)


def test_draws_are_reparameterised():
    def mean_draw(t):
        density = nf.FourierBasis.on_real(PAIRS + t * DIRECTION, t, 2.0)
        assert density.has_rsample
        return density.rsample(jax.random.key(0), (100_000,)).mean()

    def mean(t):
        return fourier.Density(PAIRS + t * DIRECTION, stats.logistic(t)).moments()[0]

    assert_allclose(jax.jit(jax.grad(mean_draw))(0.0), differences(mean)[0], atol=0.03)


AWKWARD = np.array([-np.inf, -1e30, -200, -1, 0, 1e-30, 0.5, 1, 200, 1e30, np.inf], np.float32)


@pytest.mark.parametrize(
    "make",
    [
        lambda a, s: nf.FourierBasis.on_interval(a, -s, s),
        lambda a, s: nf.FourierBasis.on_positive(a, s - 1, s),
        lambda a, s: nf.FourierBasis(a, dist.Normal(s - 1, s)),
    ],
    ids=["interval", "positive", "normal"],
)
def test_no_nan_at_the_ends_outside_or_at_a_zero(make):
    @jax.jit
    def values_and_gradient(*args):
        def results(a, s, y, q):
            density = make(a, s)
            return density.log_prob(y), density.cdf(y), density.log_sf(y), density.icdf(q)

        values, pull_back = jax.vjp(results, *args)
        return values, pull_back(jax.tree.map(jnp.ones_like, values))

    q = np.array([0, 1e-30, 0.25, 0.5, 1], np.float32)
    for second in (1, -1):  # A zero of the density at the ends, and then at the centre.
        pairs = np.array([[1, 0], [second, 0]], np.float32)
        values, gradient = values_and_gradient(pairs, 1.0, AWKWARD, q)
        assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves((values, gradient)))
        log_prob, cdf, log_sf, _ = values
        assert (log_prob[0], cdf[0], cdf[-1], log_sf[0], log_sf[-1]) == (-np.inf, 0, 1, 0, -np.inf)


def test_hessian_is_finite_on_and_beside_a_zero():
    def total(pairs):
        return nf.FourierBasis(pairs).log_prob(jnp.array([0.0, 1e-20, 1e-12, 1e-6, 2.0])).sum()

    assert np.isfinite(jax.jit(jax.hessian(total))(jnp.array([[1.0, 0], [-1, 0]]))).all()
