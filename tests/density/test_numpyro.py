"""FourierBasis among NumPyro's shapes, handlers, wrappers and inference."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.distributions.batch_util import vmap_over
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from numpyro.infer.util import log_density
from scipy import stats

import numpyro_fourier as nf
from problems import fourier

PAIRS = fourier.random_pairs(0, 4)
EXACT = fourier.Density(PAIRS, stats.logistic(0, 0.5))


def test_batches_broadcast_and_expansion_keeps_the_methods():
    pairs, loc = fourier.random_pairs(1, 4, (2, 1)), np.array([-1.0, 0, 2])
    density = nf.FourierBasis.on_real(pairs, loc)
    exact = [[fourier.Density(a[0], stats.logistic(m, 0.5)) for m in loc] for a in pairs]
    assert density.batch_shape == (2, 3)
    assert_allclose(
        density.log_prob(0.2), [[d.logpdf(0.2) for d in row] for row in exact], atol=1e-5
    )

    expanded = density.expand((4, 2, 3)).expand_by((6,))
    assert_allclose(
        expanded.cdf(0.2)[5, 3], [[d.cdf(0.2) for d in row] for row in exact], atol=1e-6
    )

    def others(key):
        d = expanded
        return [
            *(method(0.2) for method in (d.log_prob, d.icdf, d.log_cdf, d.log_sf)),
            *(d.log_mass(0, 1), d.roughness, d.sample(key), d.mean),
            *(d.truncated(0.0).log_prob(1.0), d.binned([0, 1, 2]).sample(key)),
        ]

    assert {a.shape for a in jax.eval_shape(others, jax.random.key(0))} == {(6, 4, 2, 3)}


def test_distributions_pass_through_jit_and_vmap():
    pairs, y = fourier.random_pairs(1, 4, (3,)), np.array([0.1, 4.0, -2.0])
    wrapped = [0.1, 4 - 2 * np.pi, -2]
    base = stats.uniform(-np.pi, 2 * np.pi)
    expected = [fourier.Density(a, base).logpdf(v) for a, v in zip(pairs, wrapped, strict=True)]
    stacked = jax.jit(jax.vmap(nf.FourierBasis.on_circle))(pairs)
    assert stacked.support is constraints.circular
    assert_allclose(stacked.log_prob(y), expected, atol=1e-5)

    one = nf.FourierBasis.on_circle(pairs[0])
    one.coefs = pairs
    mapped = jax.vmap(lambda d, v: d.log_prob(v), (vmap_over(one, coefs=0), 0))
    assert_allclose(mapped(one, y), expected, atol=1e-5)


@pytest.mark.parametrize("by_row", [False, True])
def test_a_plate_inside_scan(by_row):
    pairs = fourier.random_pairs(2, 4, (3,)) if by_row else PAIRS
    locs, y = np.linspace(-1, 1, 7), np.random.default_rng(0).normal(size=(7, 3))

    def model():
        def step(carry, row):
            density = nf.FourierBasis.on_real(pairs, row[0])
            with numpyro.plate("rows", 3):
                numpyro.sample("y", density, obs=row[1])
                numpyro.sample("above", density.truncated(-5.0), obs=row[1])
                numpyro.sample("bin", density.binned([-1, 0, 1]), obs=jnp.ones(3, int))
                numpyro.sample("censored", nf.censored(density, True), obs=row[1])
            return carry, None

        scan(step, 0.0, (locs, y))

    expected = 0
    for (t, i), value in np.ndenumerate(y):
        d = fourier.Density(pairs[i] if by_row else pairs, stats.logistic(locs[t], 0.5))
        log_sf = np.log1p(-d.cdf([-5, 0, value]))
        expected += 2 * d.logpdf(value) + log_sf @ [-1, 1, 1]
    assert_allclose(jax.jit(lambda: log_density(model, (), {}, {})[0])(), expected, rtol=1e-5)


def test_masked_values_leave_no_trace_even_at_a_zero_of_the_density():
    pairs, y = np.array([[1.0, 0], [-1, 0]]), np.array([0.5, np.nan, 7.0])
    mask = np.array([True, False, False])
    total = jax.jit(jax.value_and_grad(lambda a: nf.FourierBasis(a).mask(mask).log_prob(y).sum()))
    value, gradient = total(pairs)
    assert_allclose(value, np.log(0.5), rtol=1e-6)
    assert_allclose(gradient, [[0, 1], [0, 1]], atol=1e-5)


def test_numpy_data_against_a_traced_bound():
    found = jax.jit(
        lambda high: nf.FourierBasis.on_interval(PAIRS, 0.0, high).log_prob(np.r_[1.0, 3])
    )
    expected = fourier.Density(PAIRS, stats.uniform(0, 2)).logpdf(1.0)
    assert_allclose(found(2.0), [expected, -np.inf], atol=1e-5)


def test_supports_are_the_tightest_that_numpyro_can_map_to():
    assert nf.FourierBasis.on_real(PAIRS).support is constraints.real
    assert nf.FourierBasis.on_positive(PAIRS).support is constraints.positive
    assert nf.FourierBasis.on_interval(PAIRS, 0, 1).support is constraints.unit_interval
    stretched = dist.TransformedDistribution(dist.Beta(2.0, 2.0), transforms.AffineTransform(5, -3))
    to_support = dist.biject_to(nf.FourierBasis(PAIRS, stretched).support)
    assert_allclose(to_support(np.array([-30.0, 0, 30])), [2, 3.5, 5], rtol=1e-6)


def half_line(scale):
    base = dist.TransformedDistribution(dist.Exponential(1.0), transforms.AffineTransform(0, scale))
    return nf.FourierBasis(PAIRS, base)


def test_a_traced_or_mixed_sign_gives_the_right_half_line():
    # Seen in a mirror, the series has the conjugate coefficients.
    exact = fourier.Density(PAIRS * [1, -1], stats.expon(scale=2))
    expected = exact.logpdf(2) - exact.log_mass(1, 3)
    traced = jax.jit(lambda s: half_line(-s).truncated(-3.0, -1.0).log_prob(-2.0))
    assert_allclose(traced(2.0), expected, atol=1e-5)
    mixed = half_line(np.array([-2.0, 2.0])).support
    assert mixed(np.array([[-1.0], [1.0]])).tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("density", "argument", "constraint"),
    [
        (half_line, 2.0, constraints.positive),
        (half_line, -2.0, constraints.less_than(0.0)),
        (lambda s: half_line(s).truncated(-3.0), -2.0, constraints.interval(-3.0, 0.0)),
        (lambda s: half_line(s).truncated(3.0), 2.0, constraints.greater_than(3.0)),
        (lambda low: nf.FourierBasis.on_real(PAIRS).truncated(low), -np.inf, constraints.real),
        (
            lambda a: nf.FourierBasis.on_real(PAIRS).truncated(a, 1),
            -np.inf,
            constraints.less_than(1),
        ),
    ],
)
def test_a_latent_is_mapped_onto_a_traced_support_as_onto_a_known_one(
    density, argument, constraint
):
    def read(support, x=0.7):
        onto = dist.biject_to(support)
        y = onto(x)
        inside = support(support.feasible_like(y))
        return y, onto.inv(y), onto.log_abs_det_jacobian(x, y), 1.0 * inside

    def traced(argument):
        return jnp.stack(read(density(argument).support))

    found, slopes = jax.jit(lambda a: (traced(a), jax.jacrev(traced)(a)))(argument)
    assert_allclose(found, read(constraint), atol=1e-6)
    assert np.isfinite(slopes).all()


def test_the_wrappers_that_the_manual_rules_out_still_fail():
    density, flags = nf.FourierBasis.on_real(PAIRS), np.array([True, False, True])
    for wrapper in (dist.LeftCensoredDistribution, dist.RightCensoredDistribution):
        with pytest.raises(ValueError):
            wrapper(density, flags)
    with pytest.raises(ValueError):
        dist.IntervalCensoredDistribution(density, flags, flags)
    with pytest.raises(AssertionError):
        dist.TruncatedDistribution(density, 0.0)
    with pytest.raises(AttributeError):
        LocScaleReparam(0)("u", density, None)


def test_transform_reparam_stands_in_for_loc_scale_reparam():
    def model():
        move = transforms.AffineTransform(3.0, 2.0)
        numpyro.sample("u", dist.TransformedDistribution(nf.FourierBasis.on_real(PAIRS), move))

    decentred = handlers.reparam(model, {"u": TransformReparam()})
    total, trace = log_density(decentred, (), {}, {"u_base": 0.2})
    assert_allclose([total, trace["u"]["value"]], [EXACT.logpdf(0.2), 3.4], atol=1e-5)


def test_mixtures():
    pairs, y = np.stack([PAIRS, PAIRS[::-1]]), np.array([-0.5, 0.3, 2])
    weights = dist.Categorical(np.array([0.3, 0.7]))
    other = fourier.Density(pairs[1], stats.logistic(0, 0.5))
    expected = np.log(0.3 * EXACT.pdf(y) + 0.7 * other.pdf(y))
    same = dist.MixtureSameFamily(weights, nf.FourierBasis.on_real(pairs))
    general = dist.MixtureGeneral(weights, [nf.FourierBasis.on_real(a) for a in pairs])
    assert_allclose(
        jax.jit(lambda: (same.log_prob(y), general.log_prob(y)))(), [expected] * 2, atol=1e-5
    )


def test_as_a_prior_under_nuts_and_predictive():
    pairs = fourier.random_pairs(3, 4, decay=2)
    prior = fourier.Density(pairs, stats.fisk(4))

    def model(y=None):
        u = numpyro.sample("u", nf.FourierBasis.on_positive(pairs, 0.0, 0.5))
        numpyro.sample("y", dist.Normal(u, 0.5), obs=y)

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=4000, progress_bar=False)
    draws = jax.jit(lambda key: (mcmc.run(key, 1.5), mcmc.get_samples()["u"])[1])(jax.random.key(0))
    grid = np.linspace(0.01, 6, 2000)
    weights = prior.pdf(grid) * stats.norm(grid, 0.5).pdf(1.5)
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.cov(grid, aweights=weights))
    assert_allclose([draws.mean(), draws.std()], [mean, sd], atol=0.03)
    predictive = jax.jit(Predictive(model, num_samples=2000))(jax.random.key(1))
    assert stats.kstest(np.asarray(predictive["u"]), prior.cdf).pvalue > 0.01


def test_nan_in_a_model_is_refused_unless_masked():
    y = np.array([0.1, np.nan])

    def model():
        numpyro.sample("y", nf.FourierBasis.on_real(PAIRS), obs=y)

    with pytest.raises(ValueError, match="NaN at row 1"):
        log_density(model, (), {}, {})
    masked = handlers.mask(model, ~np.isnan(y))
    assert_allclose(log_density(masked, (), {}, {})[0], EXACT.logpdf(0.1), atol=1e-5)
