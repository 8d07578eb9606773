"""FourierBasis against its definition, evaluated by NumPy and SciPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import transforms
from scipy import special, stats

import numpyro_fourier as nf
from numpyro_fourier.density import bases
from problems import fourier

PAIRS = fourier.random_pairs(0, 4)

SUPPORTS = {
    "real": (lambda a: nf.FourierBasis.on_real(a, 1.0, 2.0), stats.logistic(1, 1)),
    "positive": (lambda a: nf.FourierBasis.on_positive(a, 0.0, 0.5), stats.fisk(4)),
    "interval": (lambda a: nf.FourierBasis.on_interval(a, 2.0, 5.0), stats.uniform(2, 3)),
    "circle": (lambda a: nf.FourierBasis.on_circle(a, 24.0, 0.0), stats.uniform(0, 24)),
    "gamma": (lambda a: nf.FourierBasis(a, dist.Gamma(2.5, 2.0)), stats.gamma(2.5, scale=0.5)),
}


def tolerance(dtype, single, double=1e-11):
    return single if dtype == np.float32 else double


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "float32") for name in SUPPORTS), ("real", "float64")]
)
def test_density_cdf_and_draws_on_every_support(name, precision):
    make, base = SUPPORTS[name]
    exact = fourier.Density(PAIRS, base)
    with jax.enable_x64(precision == "float64"):
        density = make(PAIRS)
        draws = np.asarray(density.sample(jax.random.key(0), (4000,)))
        log_prob, cdf = np.asarray(density.log_prob(draws)), np.asarray(density.cdf(draws))
    assert draws.dtype == precision
    assert stats.kstest(draws, exact.cdf).pvalue > 0.01
    assert_allclose(log_prob, exact.logpdf(draws), rtol=0, atol=tolerance(draws.dtype, 1e-4))
    assert_allclose(cdf, exact.cdf(draws), rtol=0, atol=tolerance(draws.dtype, 1e-6))


def test_128_frequencies(dtype):
    pairs = fourier.random_pairs(1, 128)
    density, exact = nf.FourierBasis.on_real(pairs), fourier.Density(pairs, stats.logistic(0, 0.5))
    q = np.linspace(0.0001, 0.9999, 3000).astype(dtype)
    y = stats.logistic(0, 0.5).ppf(q).astype(dtype)
    kept = exact.series_pdf(y) > 1e-3
    error = np.abs(density.log_prob(y) - exact.logpdf(y))[kept]
    assert error.max() < tolerance(dtype, 1e-3)
    assert_allclose(density.cdf(y), exact.cdf(y), rtol=0, atol=tolerance(dtype, 1e-5))
    assert_allclose(exact.cdf(density.icdf(q)), q, rtol=0, atol=tolerance(dtype, 1e-5))


def test_tables_for_many_points_give_the_direct_answer():
    pairs = fourier.random_pairs(2, 48)
    exact = fourier.Density(pairs, stats.uniform(-1, 2))
    # Ties put many points in one cell of the gradient's table, where rounding would build up.
    distinct = np.linspace(-0.999, 0.999, 500, dtype=np.float32)
    distinct = distinct[exact.series_pdf(distinct) > 1e-3]
    counts = np.where(np.arange(len(distinct)) == 7, 100_000, 100)
    x, first = np.repeat(distinct, counts), np.cumsum(counts) - 1

    @jax.jit
    def run(pairs):
        log_prob, pull_back = jax.vjp(lambda a: nf.FourierBasis(a).log_prob(x), pairs)
        quantiles = nf.FourierBasis(pairs).icdf((x + 1) / 2)
        return log_prob[first], pull_back(jnp.ones_like(log_prob))[0], quantiles[first]

    log_prob, gradient, quantiles = run(pairs)
    assert_allclose(log_prob, exact.logpdf(distinct), rtol=0, atol=1e-3)
    assert_allclose(exact.cdf(quantiles), (distinct + 1) / 2, rtol=0, atol=1e-6)
    direction = fourier.random_pairs(3, 48)
    ahead, behind = (
        fourier.series_pdf(pairs + h * direction, distinct * 1.0) for h in (1e-6, -1e-6)
    )
    assert_allclose(np.sum(gradient * direction), counts @ np.log(ahead / behind) / 2e-6, rtol=1e-3)


def test_each_element_inverts_its_own_series_without_a_table():
    pairs = fourier.random_pairs(4, 4, (7001,)).astype(np.float32)
    q = np.random.default_rng(0).uniform(size=7001).astype(np.float32)
    solve = jax.jit(lambda a, q: nf.FourierBasis(a).icdf(q)).lower(pairs, q).compile()
    x = np.asarray(solve(pairs, q), float)
    rows = np.r_[0:7001:50, 7000]
    assert_allclose([fourier.series_cdf(pairs[i], x[i]) for i in rows], q[rows], atol=1e-6)
    assert solve.memory_analysis().temp_size_in_bytes < 4 * pairs.nbytes


def test_no_array_of_points_by_frequencies():
    def total(pairs, x):
        return nf.FourierBasis(pairs).log_prob(x).sum()

    pairs, x = jnp.ones((33, 2)), jnp.zeros(50_000)
    compiled = jax.jit(jax.value_and_grad(total, (0, 1))).lower(pairs, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * x.nbytes


@pytest.mark.parametrize(
    ("base", "frozen", "precision"),
    [
        (dist.Logistic(0.0, 0.5), stats.logistic(0, 0.5), "float32"),
        (dist.Normal(0.0, 1.0), stats.norm(), "float32"),
        (dist.Normal(0.0, 1.0), stats.norm(), "float64"),
    ],
)
def test_far_tails_and_narrow_bins(base, frozen, precision):
    exact = fourier.Density(PAIRS, frozen)
    y = np.array([-50, -9, -1, 0, 0.3, 6, 50], np.float32)
    low, high = np.r_[y, y, -60], np.r_[y + np.float32(1e-4), y + 2, 60].astype(np.float32)
    with jax.enable_x64(precision == "float64"):
        density = nf.FourierBasis(PAIRS, base)
        found = jax.device_get([density.log_prob(y), density.log_sf(y), density.log_cdf(y)])
        found.append(np.asarray(density.log_mass(low, high)))
    expected = [
        exact.logpdf(y),
        [exact.log_mass(v, max(v, 0) + 40) for v in y],
        [exact.log_mass(min(v, 0) - 40, v) for v in y],
        [exact.log_mass(*ends) for ends in zip(low, high, strict=True)],
    ]
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=tolerance(ours.dtype, 1e-3, 1e-8))


def test_masses_hold_where_the_cdf_is_rounding_noise():
    pairs = special.comb(4, np.arange(5))[:, None] * [1.0, 0.0]  # a density like cos^8
    density, exact = nf.FourierBasis(pairs), fourier.Density(pairs, stats.uniform(-1, 2))
    y = np.array([0.85, 0.88, 0.9], np.float32)
    expected = [exact.log_mass(v, 1) for v in y]
    assert max(expected) < np.log(1e-6)
    assert_allclose(density.log_sf(y), expected, rtol=0, atol=1e-3)


def test_moments_and_entropy(dtype):
    density = nf.FourierBasis.on_positive(PAIRS, 0.0, 0.5)
    found = density.mean, density.variance, density.entropy()
    expected = fourier.Density(PAIRS, stats.fisk(4)).moments()
    assert_allclose(found, expected, rtol=tolerance(dtype, 1e-5, 1e-8))


def test_heavy_tails_give_exact_or_infinite_moments():
    flat = np.eye(5, 2) * [1, 0]
    for scale in (0.95, 1.0, 1.9, 2.5):
        density = nf.FourierBasis.on_positive(flat, 0.0, scale)
        mean, variance = stats.fisk(2 / scale).stats()
        assert_allclose(density.mean, mean if scale < 2 else np.inf, rtol=1e-3)
        assert_allclose(density.variance, variance if scale < 1 else np.inf, rtol=1e-3)


def test_autocorrelation_and_roughness(dtype):
    density = nf.FourierBasis(PAIRS @ [1, 1j])
    assert_allclose(density.coefs, PAIRS)
    expected = fourier.autocorrelation(PAIRS)
    assert_allclose(density.autocorrelation, expected, atol=tolerance(dtype, 1e-6))
    x = np.linspace(-1, 1, 100_001)
    slope = np.diff(fourier.series_pdf(PAIRS, x)) / np.diff(x)
    assert_allclose(density.roughness, 2 * np.mean(slope**2), rtol=1e-5)


def test_angles_wrap_and_moments_are_circular():
    clock = nf.FourierBasis.on_circle(PAIRS, 24.0, 0.0)
    exact = fourier.Density(PAIRS, stats.uniform(0, 24))
    hours = np.array([0.5, 7.0, 23.0])
    assert_allclose(clock.log_prob(hours + [48, -24, 24]), exact.logpdf(hours), atol=1e-5)
    overnight = np.logaddexp(exact.log_mass(22, 24), exact.log_mass(0, 6))
    arcs = clock.log_mass([22, -2, 22, 3], [6, 6, 30, 40])
    assert_allclose(arcs, [overnight] * 3 + [0], atol=1e-5)
    grid = np.arange(0, 24, 0.01)
    resultant = 24 * np.mean(exact.pdf(grid) * np.exp(2j * np.pi * grid / 24))
    assert_allclose(clock.mean, np.angle(resultant) * 24 / (2 * np.pi) % 24, rtol=1e-5)
    assert_allclose(clock.variance, 1 - np.abs(resultant), rtol=1e-5)


def test_modes_are_those_of_the_density_on_its_own_support():
    grid = np.linspace(0.01, 5, 50_000)
    expected = fourier.Density(PAIRS, stats.fisk(4)).grid_modes(grid)
    assert len(expected) > 1
    assert_allclose(nf.FourierBasis.on_positive(PAIRS, 0.0, 0.5).modes(), expected, atol=1e-4)

    peaked_at_the_seam = np.array([1, -1, 0, 0, 0]) + 0j
    assert_allclose(nf.FourierBasis.on_interval(peaked_at_the_seam, 2.0, 5.0).modes(), [2, 5])
    assert_allclose(nf.FourierBasis.on_circle(peaked_at_the_seam, 24.0, 0.0).modes(), [0])
    assert nf.FourierBasis.on_interval(np.eye(5)[0] + 0j, 2.0, 5.0).modes().size == 0
    with pytest.raises(ValueError, match="unbatched"):
        nf.FourierBasis(np.ones((3, 5, 2))).modes()


def test_tails_of_every_family(x64):
    reflected = dist.TransformedDistribution(
        dist.Exponential(2.0), transforms.AffineTransform(1, -1)
    )
    families = [
        (dist.Laplace(1.0, 2.0), stats.laplace(1, 2)),
        (dist.Cauchy(1.0, 2.0), stats.cauchy(1, 2)),
        (dist.StudentT(3.0, 1.0, 2.0), stats.t(3, 1, 2)),
        (dist.HalfNormal(2.0), stats.halfnorm(0, 2)),
        (dist.HalfCauchy(2.0), stats.halfcauchy(0, 2)),
        (dist.Gamma(5000.0, 2.0), stats.gamma(5000, scale=0.5)),
        (dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2)),
        (dist.Beta(3000.0, 5000.0), stats.beta(3000, 5000)),
        (dist.Kumaraswamy(1.0, 3.0), stats.beta(1, 3)),
        (dist.Levy(0.0, 2.0), stats.levy(0, 2)),
        (dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
        (dist.Gompertz(2.0, 0.5), stats.gompertz(2, scale=2)),
        (dist.Gumbel(1.0, 2.0), stats.gumbel_r(1, 2)),
        (dist.Dagum(2.0, 3.0, 1.5), stats.burr(3, 2, scale=1.5)),
        (dist.LowerTruncatedPowerLaw(-3.0, 2.0), stats.pareto(2, scale=2)),
        (dist.SoftLaplace(1.0, 2.0), stats.hypsecant(1, 2)),
        (reflected, stats.weibull_max(1, 1, 0.5)),
    ]
    tails = np.array([1e-7, 0.01, 0.49999])
    values = [np.r_[frozen.ppf(tails), frozen.isf(tails)] for _, frozen in families]
    found = jax.jit(lambda ys: [bases.locate(f[0], y) for f, y in zip(families, ys, strict=True)])
    for (base, frozen), y, position in zip(families, values, found(values), strict=True):
        name = type(base).__name__
        assert position.upper.tolist() == [False] * 3 + [True] * 3, name
        assert_allclose(position.tail, np.tile(tails, 2), rtol=1e-7, err_msg=name)
        assert_allclose(position.log_density, frozen.logpdf(y), atol=1e-8, err_msg=name)


def test_transform_takes_the_base_to_the_density(dtype):
    base, frozen = dist.Logistic(1.0, 1.0), stats.logistic(1, 1)
    transform, exact = nf.FourierBasisTransform(PAIRS, base), fourier.Density(PAIRS, frozen)
    x = np.array([-200, -3, 0.5, 1, 4, 200], dtype)
    y = transform(x)
    atol = tolerance(dtype, 1e-4, 1e-9)
    assert_allclose(y[1:-1], exact.ppf(frozen.cdf(x[1:-1].astype(float))), atol=atol)
    assert_allclose(transform.inv(y), x, atol=atol)
    pushed = dist.TransformedDistribution(base, transform)
    assert_allclose(pushed.log_prob(y), exact.logpdf(y), atol=atol)
    assert transform == jax.tree.map(lambda leaf: leaf, transform)
    assert transform != nf.FourierBasisTransform(PAIRS[::-1], base)


def test_the_variance_holds_over_the_manuals_range_of_scales(dtype):
    scales = np.array([1e-14, 1e18] if dtype == np.float32 else [1e-140, 1e150])
    found = nf.FourierBasis(PAIRS, dist.Normal(0.0, scales)).variance
    expected = fourier.Density(PAIRS, stats.norm()).moments()[1]
    assert_allclose(np.asarray(found) / scales**2, expected, rtol=tolerance(dtype, 1e-5, 1e-9))
