"""Components with ``standardize=True``, against quadrature of the definition."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import stats

import numpyro_fourier as nf
from problems import fourier

FREE = fourier.random_pairs(5, 3)
POINTS = np.array([-0.9, 0.1, 1.2])
BASES = {
    "default": (lambda: None, stats.norm()),
    "normal": (lambda: dist.Normal(1e6, 3.0), stats.norm()),
    "logistic": (lambda: dist.Logistic(1.0, 2.0), stats.logistic()),
    "laplace": (lambda: dist.Laplace(), stats.laplace()),
    "gumbel": (lambda: dist.Gumbel(2.0, 0.1), stats.gumbel_r()),
    "uniform": (lambda: dist.Uniform(2.0, 7.0), stats.uniform()),
    "student": (lambda: dist.StudentT(2.5), stats.t(2.5)),
    "log-normal": (lambda: dist.LogNormal(0.0, 0.5), stats.lognorm(0.5)),
}


def declare(free, base=None, component=nf.fourier_param, **options):
    fixed = handlers.substitute(handlers.seed(component, 0), {"p_coefs": free})
    return fixed("p", len(free), base, standardize=True, **options)


def exact(free, frozen):
    """Return the unstandardised density, its mean and its standard deviation."""
    density = fourier.Density(np.vstack([[1, 0], free]), frozen)
    with np.errstate(over="ignore"):
        mean, variance, _ = density.moments()
    return density, mean, np.sqrt(variance)


def exact_logpdf(free):
    density, mean, sd = exact(free, stats.norm())
    return np.sum(density.logpdf(mean + sd * POINTS) + np.log(sd))


@pytest.mark.parametrize("name", BASES)
def test_it_is_the_density_of_the_standard_score(name, dtype):
    base, frozen = BASES[name]
    density, mean, sd = exact(FREE, frozen)
    found = declare(FREE.astype(dtype), base())
    assert isinstance(found, nf.FourierBasis)
    family, steps = found.base_dist, getattr(found.base_dist, "transforms", None)
    if steps:
        loc, scale = steps[-1].loc, steps[-1].scale
    elif name == "uniform":
        loc, scale = family.low, family.high - family.low
    else:
        loc, scale = family.loc, family.scale
    assert loc.dtype == dtype
    tolerance = 2e-6 if dtype == np.float32 else 1e-9
    assert_allclose([loc, scale], [-mean / sd, 1 / sd], rtol=tolerance, atol=tolerance)


def test_its_methods_agree_under_fourier_sample():
    density, mean, sd = exact(FREE, stats.norm())
    found = declare(FREE, dist.Normal(np.zeros(3), 1.0), nf.fourier_sample)
    assert found.batch_shape == (3,)
    assert_allclose(found.cdf(POINTS), density.cdf(mean + sd * POINTS), atol=2e-6)


def test_a_narrow_density_far_from_the_middle_keeps_float32_accuracy():
    k = np.arange(1, 65)
    peak = 50 * np.sin(np.pi * k / 65) * np.exp(0.8j * np.pi * k)
    free = np.stack([peak.real, peak.imag], -1).astype(np.float32)
    _, mean, sd = exact(free, stats.uniform())
    found = declare(free, dist.Uniform()).base_dist
    assert_allclose([found.low, found.high], [-mean / sd, (1 - mean) / sd], rtol=1e-5)


def test_derivatives_match_differences_of_quadrature(x64):
    def total(free):
        return declare(free).log_prob(POINTS).sum()

    direction, step = fourier.random_pairs(6, 3), 2e-4
    slope, bend = jax.jit(lambda free: jax.jvp(jax.grad(total), (free,), (direction,)))(FREE)
    before, at, after = (exact_logpdf(FREE + i * step * direction) for i in (-1, 0, 1))
    assert_allclose(np.vdot(slope, direction), (after - before) / (2 * step), rtol=1e-4)
    assert_allclose(np.vdot(bend, direction), (after - 2 * at + before) / step**2, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"period": 24}, "circle"),
        (lambda: {"base": dist.Cauchy()}, "finite variance"),
        (lambda: {"base": dist.StudentT(2.0)}, "finite variance"),
        (lambda: {"base": dist.Pareto(1.0, 1.5)}, "finite variance"),
    ],
)
def test_what_has_no_variance_is_refused_even_under_jit(options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda free: declare(free, **options()), FREE)
