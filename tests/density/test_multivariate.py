"""MultivariateFourierBasis against its definition, and among NumPyro's shapes and handlers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import stats

import numpyro_fourier as nf
from problems import fourier
from problems.joint_series import Density

PLANE = np.array([[0, 0], [1, 0], [-1, 0], [0, 2], [1, 1], [-2, 1], [2, -1], [1, -3]])
SPACE = np.array(
    [[0, 0, 0], [1, 0, 0], [0, -1, 0], [1, 1, 1], [0, 1, -1], [-1, 0, 2], [2, 0, 0], [0, 0, 1]]
)
PAIRS = fourier.random_pairs(0, 7)
LOC, ROOT = np.array([1.0, -2, 0.5]), np.array([[1.5, 0, 0], [-0.75, 0.5, 0], [0.25, 1, 2]])


def circle(period=24.0):
    return nf.FourierBasis.on_circle([[1, 0]], period, 0.0)


def normal(dim):
    base = dist.MultivariateNormal(LOC[:dim], scale_tril=ROOT[:dim, :dim])
    return base, {"loc": LOC[:dim], "root": ROOT[:dim, :dim]}


BASES = {
    "normal": lambda: normal(2),
    "normal in three": lambda: normal(3),
    "independent": lambda: (
        dist.Logistic(LOC[:2], 0.5).to_event(1),
        {"margins": [stats.logistic(m, 0.5) for m in LOC[:2]]},
    ),
    "a cylinder": lambda: (
        [circle(), dist.LogNormal(0.0, 0.5)],
        {"margins": [stats.uniform(0, 24), stats.lognorm(0.5)]},
    ),
}


def both(name, pairs=PAIRS):
    base, reference = BASES[name]()
    frequencies = SPACE if "three" in name else PLANE
    return nf.MultivariateFourierBasis(pairs, frequencies, base), Density(
        pairs, frequencies, **reference
    )


@pytest.mark.parametrize("name", BASES)
def test_density_and_moments_match_quadrature(name, dtype):
    density, exact = both(name)
    count, tolerance = 91 if "three" in name else 201, 2e-5 if dtype == np.float32 else 1e-9
    points, masses = exact.rule(count)
    assert_allclose(masses.sum(), 1, atol=1e-9)
    points = np.random.default_rng(0).choice(points, 200, p=masses / masses.sum()).astype(dtype)
    found = density.log_prob(points)
    assert found.dtype == dtype
    assert_allclose(found, exact.logpdf(points), atol=10 * tolerance)
    mean, covariance = exact.moments(count)
    scale, line = np.sqrt(covariance.diagonal()), slice(int(name == "a cylinder"), None)
    assert_allclose((density.mean / scale)[line], (mean / scale)[line], atol=tolerance)
    units = np.outer(scale, scale)
    assert_allclose(density.covariance_matrix / units, covariance / units, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", BASES)
def test_draws_fill_each_cell_as_quadrature_says(name, dtype):
    density, exact = both(name)
    draws = density.sample(jax.random.key(0), (40_000,))
    assert draws.dtype == dtype and density.support(draws).all()
    counts, masses = exact.cell_counts(draws, 5), exact.cell_masses(5)
    assert stats.chisquare(counts.ravel(), 40_000 * masses.ravel()).pvalue > 0.001


def test_the_mass_is_one_and_a_margin_is_a_mixture_of_scalar_series():
    density = nf.MultivariateFourierBasis(PAIRS, PLANE, dist.Normal(np.zeros(2)).to_event(1))
    axis, step = np.linspace(-6, 6, 161, retstep=True)
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1)
    margin, expected = np.exp(density.log_prob(grid)).sum(1) * step, 0
    for other in np.unique(PLANE[:, 1]):
        own = np.zeros((5, 2))
        own[PLANE[PLANE[:, 1] == other, 0] + 2] = PAIRS[PLANE[:, 1] == other]
        expected += np.sum(own**2) / np.sum(PAIRS**2) * fourier.Density(own, stats.norm()).pdf(axis)
    assert_allclose(margin, expected, atol=1e-5)
    assert_allclose(margin.sum() * step, 1, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("on_circle", [False, True])
def test_one_dimension_gives_the_scalar_distribution(on_circle, x64):
    if on_circle:
        scalar, base = nf.FourierBasis.on_circle(PAIRS, 24.0, 0.0), [circle()]
    else:
        scalar = nf.FourierBasis(PAIRS, dist.Normal(1.0, 1.5))
        base = dist.MultivariateNormal(LOC[:1], scale_tril=ROOT[:1, :1])
    vector, key = nf.MultivariateFourierBasis(PAIRS, np.c_[:8], base), jax.random.key(0)
    y = np.array([-3.0, 0.2, 4.0, 9.0])
    assert_allclose(vector.log_prob(y[:, None]), scalar.log_prob(y), rtol=1e-10)
    assert_allclose(vector.sample(key, (50,))[:, 0], scalar.sample(key, (50,)), rtol=1e-8)
    assert_allclose([vector.mean[0], vector.variance[0]], [scalar.mean, scalar.variance], rtol=1e-8)


@pytest.mark.slow
def test_draws_and_the_density_have_true_derivatives(x64):
    def values(x):
        base = dist.MultivariateNormal(x[:2], scale_tril=ROOT[:2, :2] * x[2])
        density = nf.MultivariateFourierBasis(x[3:].reshape(-1, 2), PLANE, base)
        draws = density.sample(jax.random.key(1), (3,))
        return jnp.r_[draws.ravel(), density.log_prob(draws + 0.1), density.covariance_matrix[0]]

    x, compiled = np.r_[LOC[:2], 1.0, PAIRS.ravel()], jax.jit(values)
    differences = [(compiled(x + h) - compiled(x - h)) / 2e-6 for h in 1e-6 * np.eye(len(x))]
    assert_allclose(jax.jit(jax.jacrev(values))(x).T, differences, atol=1e-5, rtol=1e-5)


def test_beyond_the_support_and_around_a_circle():
    density, exact = both("a cylinder")
    assert_allclose(density.log_prob([[27, 1], [-21, 1]]), [exact.logpdf([3, 1])] * 2, atol=1e-5)
    with pytest.warns(UserWarning, match="Out-of-support"):
        assert density.log_prob([3, -1]) == -np.inf
    onto = dist.biject_to(density.support)(np.array([[0.0, 0.0], [30, -1]]))
    assert_allclose(onto, [[12, 1], [24, np.exp(-1)]], rtol=1e-6)
    far = jax.jit(jax.value_and_grad(both("normal")[0].log_prob))(np.array([np.inf, 0]))
    assert far[0] == -np.inf and np.isfinite(far[1]).all()


@pytest.mark.slow
def test_a_heavy_tail_gives_an_infinite_variance_to_its_own_coordinate_alone():
    density = nf.MultivariateFourierBasis(PAIRS, PLANE, [dist.Normal(), dist.StudentT(1.5)])
    expected = Density(PAIRS, PLANE).moments(201)
    assert_allclose(density.variance, [expected[1][0, 0], np.inf], rtol=1e-4)
    assert_allclose(density.mean[0], expected[0][0], atol=1e-4)


BATCHED = {
    "normal": lambda loc: dist.MultivariateNormal(loc, np.eye(2)),
    "independent": lambda loc: dist.Normal(loc, 1.0).to_event(1),
    "list": lambda loc: [dist.Normal(loc[..., 0], 1.0), dist.Normal(loc[..., 1], 1.0)],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", BATCHED)
def test_batches_broadcast_expand_and_stack(kind):
    pairs, locs = fourier.random_pairs(1, 7, (4, 1)), np.arange(6.0).reshape(3, 2) / 4
    density, y = nf.MultivariateFourierBasis(pairs, PLANE, BATCHED[kind](locs)), np.r_[0.3, 0.9]
    exact = [[Density(a[0], PLANE, loc=m) for m in locs] for a in pairs]
    expected = np.array([[d.logpdf(y) for d in row] for row in exact])
    assert (density.batch_shape, density.event_shape) == ((4, 3), (2,))
    assert_allclose(pickle.loads(pickle.dumps(density)).log_prob(y), expected, atol=1e-4)
    mean, covariance = exact[2][1].moments(201)
    expanded = density.expand((5, 4, 3))
    assert_allclose(expanded.mean[4, 2, 1], mean, atol=1e-4)
    assert_allclose(expanded.covariance_matrix[4, 2, 1], covariance, atol=1e-4)
    draws = density.sample(jax.random.key(0), (2000,))
    assert_allclose(draws.mean(0), density.mean, atol=0.12)
    assert jax.eval_shape(expanded.sample, jax.random.key(0)).shape == (5, 4, 3, 2)

    build = jax.vmap(lambda a: nf.MultivariateFourierBasis(a, PLANE, BATCHED[kind](locs)))
    assert_allclose(jax.jit(build)(pairs[:, 0]).log_prob(y), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", BATCHED)
def test_a_masked_plate_inside_scan(kind):
    locs, y = np.linspace(-1, 1, 8).reshape(4, 2), np.random.default_rng(0).normal(size=(4, 3, 2))
    y[:, 1] = np.nan

    def model():
        def step(carry, row):
            density = nf.MultivariateFourierBasis(PAIRS, PLANE, BATCHED[kind](row[0]))
            with numpyro.plate("rows", 3):
                numpyro.sample("y", density.mask(np.array([True, False, True])), obs=row[1])
            return carry, None

        scan(step, 0.0, (locs, y))

    expected = sum(
        Density(PAIRS, PLANE, loc=m).logpdf(x[::2]).sum() for m, x in zip(locs, y, strict=True)
    )
    assert_allclose(jax.jit(lambda: log_density(model, (), {}, {})[0])(), expected, rtol=1e-5)


def test_the_program_does_not_grow_with_the_frequencies():
    def size(reach):
        frequencies = np.indices((reach, reach)).reshape(2, -1).T
        density = nf.MultivariateFourierBasis(np.ones((reach**2, 2)), frequencies, normal(2)[0])
        return jax.jit(jax.grad(density.log_prob)).lower(np.zeros(2)).as_text().count("\n")

    assert size(20) <= size(3)


def build(frequencies=PLANE, base=None, pairs=PAIRS):
    return nf.MultivariateFourierBasis(pairs, frequencies, normal(2)[0] if base is None else base)


REFUSED = {
    r"Give it the shape \(8, 2\)": lambda: build(SPACE),
    r"not a whole number at index \(1, 0\)": lambda: build(PLANE / 2),
    "repeats a vector at row 7": lambda: build(PLANE[[0, 1, 2, 3, 4, 5, 6, 3]]),
    "beyond 1024": lambda: build(1000 * PLANE),
    "being traced": lambda: jax.jit(build)(PLANE),
    "all zero": lambda: build(pairs=0 * PAIRS),
    "is a Normal with event shape": lambda: build(base=dist.Normal(np.zeros(2))),
    "is a Dirichlet": lambda: build(base=dist.Dirichlet(np.ones(2))),
    r"base_dist\[1\]` is a VonMises": lambda: build(base=[circle(), dist.VonMises(0.0, 1.0)]),
    "a series of its own": lambda: build(base=[circle(), nf.FourierBasis.on_circle(PAIRS)]),
    "along the last axis": lambda: build().log_prob(np.zeros((2, 5))),
    "`value` is NaN": lambda: build().log_prob([0, np.nan]),
    "gives 1200 frequencies": lambda: nf.fourier_param("p", 24, normal(2)[0]),
    "must be one MultivariateNormal": lambda: nf.fourier_param(
        "p", 2, [circle()] * 2, standardize=True
    ),
    "For more, use implicit_prior": lambda: nf.learned_prior("p", 9),
    "None or a Python integer": lambda: nf.learned_prior("p", 2.0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


@pytest.mark.parametrize(("dim", "count"), [(2, 12), (3, 24)])
def test_the_components_take_a_base_of_vectors(dim, count):
    free = fourier.random_pairs(2, count - 1) / 4

    def model():
        with numpyro.plate("rows", 5):
            nf.fourier_sample("r", 2, normal(dim)[0], smoothness=9)
            return nf.fourier_param("p", 2, normal(dim)[0], standardize=True)

    values = {"p_coefs": free, "r_coefs": free}
    density = handlers.substitute(model, values)()
    k = density.frequencies
    assert (abs(k).sum(1) <= 2).all() and len(k) == count + 1
    sizes = np.linalg.norm(k[1:], axis=1)[:, None]
    expected = -2 * np.sum((sizes * free) ** 2) + stats.norm(0, 1 / (3 * sizes)).logpdf(free).sum()
    assert_allclose(log_density(model, (), {}, values)[0], expected, rtol=1e-5)
    base = density.base_dist
    exact = Density(density.coefs, k, loc=np.asarray(base.loc), root=base.scale_tril)
    mean, covariance = exact.moments(71)
    assert_allclose(np.c_[mean, covariance], np.eye(dim, dim + 1, 1), atol=1e-5)


@pytest.mark.parametrize("support", ["real", "positive"])
def test_a_learned_priors_params_are_its_own_moments(support, dtype):
    prefix, corr = "p_log_" if support == "positive" else "p_", np.array([[1, -0.6], [-0.6, 1]])
    params = {f"{prefix}mean": np.r_[1.0, -1], f"{prefix}sd": np.r_[0.5, 2], f"{prefix}corr": corr}
    params["p_coefs"] = fourier.random_pairs(3, 29, decay=1) / 4
    prior = handlers.substitute(nf.learned_prior, params)("p", 2, support=support)
    axes = [np.linspace(m - 15 * sd, m + 15 * sd, 501) for m, sd in ((1, 0.5), (-1, 2))]
    y = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    logs = prior.log_prob(np.exp(y)) + y.sum(1) if support == "positive" else prior.log_prob(y)
    masses = np.exp(np.asarray(logs, float)) * (30 / 500) ** 2
    assert_allclose([masses.sum(), *masses @ y], [1, 1, -1], atol=1e-4)
    assert_allclose(np.cov(y.T, aweights=masses, ddof=0), corr * [[0.25, 1], [1, 4]], atol=1e-3)
