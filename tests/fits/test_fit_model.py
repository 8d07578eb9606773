"""The fits' hand-written derivatives and bases, against differences and NumPyro."""

import jax
import numpy as np
import pytest

from numpyro_fourier.fits.bases import Frame, candidate_bases
from numpyro_fourier.fits.mixture import Mixture
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.observations import Kernel, Points
from numpyro_fourier.fits.optimum import log_posterior, maximise
from numpyro_fourier.fits.samples import as_cells
from numpyro_fourier.fits.supports import parse_support

BASES = [
    base
    for support in ("real", "positive", (-np.inf, 2), (-2, 3), "circle")
    for base in candidate_bases(parse_support(support, None), Frame(0.3, 1.4), 4, latent=False)
] + [
    Mixture(shape, 9, parse_support(support, None), Frame(0.3, 1.4))
    for shape, support in [("normal", "real"), ("logistic", (1, np.inf)), ("normal", (-2, 3))]
]
each_base = pytest.mark.parametrize("base", BASES, ids=lambda b: f"{b.support.kind} {b.name}")


def random_model(base, point_mass=False, size=0.2):
    rng = np.random.default_rng(0)
    coefs = size * (rng.normal(size=3) + 1j * rng.normal(size=3))
    return Model(base, 0.5 * rng.normal(size=base.size), coefs, rng.normal(size=int(point_mass)))


@each_base
@pytest.mark.parametrize("kind", ["points", "cells", "kernel"])
def test_derivatives_match_differences(base, kind):
    rng, model = np.random.default_rng(1), random_model(base, kind == "kernel")
    t = base.quantiles(np.linspace(0.05, 0.95, 12), model.params)
    if kind == "points":
        data = Points(t, rng.random(12))
    elif kind == "cells":
        u = base.support.unlink(t)
        data = as_cells(u, 1 + rng.random(12), min(0.01, np.diff(u).min() / 20), base.support)
    else:
        data = Kernel(t, 1 + rng.random((5, 13)), np.array([1.0, 2.0, 1.0, 3.0, -7.0]))
    gradient, hessian = data.derivatives(model)
    pairs = [(model.moved(step), model.moved(-step)) for step in 1e-5 * np.eye(len(gradient))]
    first = [data.log_likelihood(up) - data.log_likelihood(down) for up, down in pairs]
    second = [data.derivatives(up)[0] - data.derivatives(down)[0] for up, down in pairs]
    np.testing.assert_allclose(gradient, np.array(first) / 2e-5, atol=1e-5)
    np.testing.assert_allclose(hessian, np.array(second) / 2e-5, atol=2e-3)


def test_derivatives_of_a_long_series_on_many_points_match_differences():
    rng = np.random.default_rng(2)
    data, model = Points(rng.normal(size=1500), rng.random(1500)), random_model(BASES[-3])
    model = model.resized(37).moved(0.01 * rng.normal(size=83))
    step = 1e-6 * rng.normal(size=83)
    (gradient, hessian), up, down = data.derivatives(model), model.moved(step), model.moved(-step)
    rise = data.log_likelihood(up) - data.log_likelihood(down)
    assert 2 * gradient @ step == pytest.approx(rise, rel=1e-5)
    change = data.derivatives(up)[0] - data.derivatives(down)[0]
    np.testing.assert_allclose(2 * hessian @ step, change, atol=1e-5 * np.abs(change).max())


def test_a_large_mixture_with_a_series_stops_on_its_ridge_near_the_optimum():
    rng = np.random.default_rng(0)
    t = np.sort(rng.integers(0, 10, 500) + rng.laplace(0, 0.2, 500))
    family = Mixture("normal", 3, parse_support("real", None), Frame(4.5, 3.0))
    base, params = family.with_components(np.arange(10.0), np.full(10, 0.3), np.ones(10))
    data, start = Points(t, np.ones(500)), Model(base, params, np.zeros(16, complex), np.zeros(0))
    stopped = maximise(data, start, 0.1, 1e-8, max_steps=12)
    assert stopped.converged and not maximise(data, start, 0.1, 1e-8, 12, creep=0.0).converged
    best = maximise(data, stopped.model, 0.1, 1e-8, 500, creep=0.0)
    loss = log_posterior(data, best.model, 0.1) - log_posterior(data, stopped.model, 0.1)
    assert loss < len(best.factor) / 4  # half of what a typical posterior draw loses


@each_base
def test_numpyro_twin_is_the_same_distribution(base, x64):
    params, q = random_model(base).params, np.linspace(0.01, 0.99, 9)
    t, twin = base.quantiles(q, params), base.to_numpyro(params)
    cdf, log_density = base.evaluate(t, params)
    evaluate = jax.jit(lambda u: (twin.cdf(u), twin.log_prob(u)))
    twin_cdf, twin_log_density = evaluate(base.support.unlink(t))
    np.testing.assert_allclose([cdf, twin_cdf], [q, q], atol=1e-12)
    np.testing.assert_allclose(twin_log_density + base.support.log_jacobian(t), log_density)


def test_reflecting_roots_keeps_the_density_and_lowers_the_penalty():
    model, t = random_model(BASES[0], size=1.5), np.linspace(-3, 3, 20)
    reflected = model.minimum_phase()
    np.testing.assert_allclose(reflected.log_density(t), model.log_density(t), atol=1e-10)
    assert np.abs(np.roots(reflected.series[::-1])).min() > 1
    assert (
        np.arange(4) ** 2 @ np.abs(reflected.series) ** 2
        < np.arange(4) ** 2 @ np.abs(model.series) ** 2
    )
