"""A vector's learned prior with its base warped, against grids and its own draws."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import stats

import numpyro_fourier as nf
from numpyro_fourier.density.warped import SkewedMargins, WarpedNormal
from numpyro_fourier.global_sites import held_flat
from problems import fourier

# The skew, and then the two radial coefficients.
SHAPES = {
    "skewed": [0.4, -0.2, 0.0, 0.0],
    "crescent": [0.5, 2.0, 0.1, 0.0],
    "ring": [0.0, 0.0, 0.6, -0.1],
    "long tails": [0.1, 0.0, -0.15, -0.05],
}


def prior(shape, dim=2, ripple=0.25, **params):
    count = len(handlers.trace(nf.learned_prior).get_trace("p", dim)["p_coefs"]["value"])
    params["p_coefs"] = ripple * fourier.random_pairs(3, count - 1, decay=1)
    params["p_base_coefs"] = np.asarray(shape)
    return handlers.substitute(nf.learned_prior, params)("p", dim)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_mass_the_moments_and_the_draws_are_those_of_a_grid(shape, dtype):
    density = prior(SHAPES[shape])
    axis, step = np.linspace(-12, 12, 601, retstep=True)
    y = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    masses = np.exp(np.asarray(density.log_prob(y), float)) * step**2
    found = np.c_[masses @ y, np.cov(y.T, aweights=masses, ddof=0)]
    assert_allclose(masses.sum(), 1, atol=1e-4)
    assert_allclose(found, np.eye(2, 3, 1), atol=2e-3)
    assert_allclose(np.c_[density.mean, density.covariance_matrix], found, atol=2e-3)
    draws = np.asarray(density.sample(jax.random.key(0), (20_000,)))
    for direction in ([1, 0], [0, 1], [1, 2]):
        order = np.argsort(along := y @ direction)
        middles = masses[order].cumsum() - masses[order] / 2
        levels, first = np.unique(along[order].round(9), return_inverse=True)
        cdf = np.bincount(first, middles * masses[order]) / np.bincount(first, masses[order]).clip(
            1e-300
        )
        cdf = np.maximum.accumulate(cdf)
        assert stats.kstest(np.interp(draws @ direction, levels, cdf), "uniform").pvalue > 1e-4


@pytest.mark.parametrize("dim", [3, 6])
def test_longer_vectors_have_the_moments_of_their_params(dim, dtype):
    shape = np.r_[np.linspace(-0.3, 0.5, dim), 0.1, -0.05, np.linspace(-0.4, 0.3, dim)]
    density = prior(shape, dim, 0.1, p_mean=np.arange(dim) * 1.0)
    draws = np.asarray(density.sample(jax.random.key(0), (40_000,)), float)
    assert_allclose(draws.mean(0), np.arange(dim), atol=0.025)
    assert_allclose(np.cov(draws.T), np.eye(dim), atol=0.04)
    assert stats.skew(draws[:, -1]) > 0.2


def test_one_of_three_correlated_margins_can_be_skewed_alone(dtype):
    corr = 0.5 + 0.5 * np.eye(3)
    skews = np.linalg.solve(np.linalg.cholesky(corr), [0.0, 0.6, 0.0])
    density = prior(np.r_[np.zeros(5), skews], 3, 0.0, p_corr=corr)
    axis, step = np.linspace(-6, 8, 81, retstep=True)
    y = np.stack(np.meshgrid(axis, axis, axis), -1).reshape(-1, 3)
    masses = np.exp(np.asarray(density.log_prob(y), float)) * step**3
    assert_allclose(masses.sum(), 1, atol=1e-3)
    assert_allclose(np.cov(y.T, aweights=masses, ddof=0), corr, atol=0.01)
    draws = np.asarray(density.sample(jax.random.key(0), (40_000,)), float)
    assert_allclose(stats.skew(draws), masses @ y**3, atol=0.07)
    z = stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000)
    alone = stats.skew(z + 0.9 * np.tanh(0.6 / 0.9) * np.hypot(1.5, z))
    assert_allclose(masses @ y**3, [0, alone, 0], atol=0.03)


@pytest.mark.parametrize("dim", [2, 5])
def test_the_warp_has_an_inverse_and_the_stated_jacobian(dim, x64):
    rng = np.random.default_rng(dim)
    for size in (0.0, 0.3, 1.5):
        root = np.tril(rng.normal(size=(dim, dim)), -1) + np.diag(rng.uniform(0.5, 2, dim))
        shape = np.split(rng.normal(0, size, dim + 2), [dim])
        margins = SkewedMargins(
            0.9 * np.tanh(rng.normal(0, size, dim)), root / np.linalg.norm(root, axis=1)[:, None]
        )
        base = WarpedNormal(np.ones(dim), root, *shape, margins if dim > 2 else None)
        z = rng.normal(0, [[0.01], [1], [1], [8]], (4, dim))
        back, log_det = base.to_normal(base.from_normal(z))
        assert_allclose(back, z, atol=1e-7)
        slopes = jax.jit(jax.vmap(jax.jacfwd(base.from_normal)))(z)
        assert_allclose(-log_det, np.linalg.slogdet(slopes)[1], atol=1e-7)


@pytest.mark.parametrize("dim", [2, 3])
def test_far_values_have_a_finite_density_and_gradient(dim, dtype):
    density, y = prior(SHAPES["crescent"]), np.array([[0.0, 0.0], [1e3, -1e3], [-1e12, 5.0]])
    if dim == 3:
        density, y = prior([0.5, 2, 0, 0.1, 0, 9, -9, 0], 3), np.c_[y, y[:, 0]]
    assert np.isfinite(density.log_prob(y)).all()
    assert np.isfinite(jax.grad(lambda y: density.log_prob(y).sum())(y)).all()


@pytest.mark.parametrize("dim", [2, 4])
def test_zero_nuisances_give_the_correlated_normal(dim, x64):
    sd, corr = np.linspace(0.5, 2, dim), 0.4 + 0.6 * np.eye(dim)
    y = np.random.default_rng(0).normal(0, 2, (20, dim))
    exact = stats.multivariate_normal(cov=corr * np.outer(sd, sd)).logpdf(y)
    for flat in (False, True):
        with held_flat(flat):
            density = prior(np.zeros(dim + 2 + dim * (dim > 2)), dim, 0.0, p_sd=sd, p_corr=corr)
        assert isinstance(density, nf.MultivariateFourierBasis) != flat
        assert_allclose(density.log_prob(y), exact, atol=2e-3)


def test_the_correlations_have_a_penalty_from_three_dimensions(dtype):
    def penalty(dim, rho=0.8, **options):
        params = {"p_corr": (1 - rho) * np.eye(dim) + rho}
        trace = handlers.trace(handlers.substitute(nf.learned_prior, params))
        site = trace.get_trace("p", dim, **options).get("p_corr_penalty")
        return site and site["fn"].log_factor

    assert penalty(2) is None and penalty(3, standardize=True) is None
    for dim in (3, 5):
        values = np.r_[[0.2] * (dim - 1), 0.2 + 0.8 * dim]
        exact = (dim - 1) / 2 * np.log(1.2 * values / (values + 0.2)).sum()
        assert_allclose(penalty(dim), exact, rtol=1e-5)
    # A thin matrix meets LKJ's whole barrier, and an ordinary one less than half of its pull.
    assert_allclose(penalty(3, 0.999) - penalty(3, 0.99), 2 * np.log(0.1), rtol=0.03)
    assert np.log(0.5**2 * 2) / 2 < penalty(3, 0.5) < 0
