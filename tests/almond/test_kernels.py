"""The kernels' stationary distributions, and the paper's claim about their bias."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import numpyro_fourier as nf
from numpyro_fourier.almond.mcmc import preconditioners
from numpyro_fourier.almond.mcmc.kernels import Particles, apply_factor
from numpyro_fourier.almond.model.sparsity import Pattern
from tests.almond.models import KEY, fit, normal_means, normal_means_data, normal_means_exact


@pytest.mark.parametrize("kernel", [nf.MALA(), nf.ULA()])
def test_stationary_covariance(kernel, dtype):
    covariance = np.array([[4.0, 1.5], [1.5, 1.0]])
    precision, factor = (
        jnp.asarray(np.linalg.inv(covariance)),
        jnp.linalg.cholesky(covariance)[None],
    )

    def evaluate(z):
        grad_z = -z @ precision
        return Particles(z, (z * grad_z).sum(-1) / 2, apply_factor(factor, grad_z, transpose=True))

    def move(particles, key):
        return kernel.move(key, particles, evaluate, factor, jnp.asarray(0.5))

    keys = jax.random.split(KEY, 50)
    final, _ = jax.lax.scan(move, evaluate(jnp.zeros((40_000, 1, 2))), keys)
    # Unadjusted, a Gaussian's variance is too large by 1 / (1 - step / 2).
    inflation = 1 if kernel.adjusted else 1 / 0.75
    np.testing.assert_allclose(np.cov(final.position[:, 0].T), inflation * covariance, rtol=0.03)


@pytest.mark.parametrize("size", [30, 600])
@pytest.mark.parametrize(("tie", "ridge"), [(0.4, 0.0), (0.6, 0.3)])
def test_a_large_units_algebra_under_jit(size, tie, ridge, dtype):
    """The second matrix is indefinite. Only the larger size is worth a call to the host."""
    matrix = np.eye(size) + tie * (np.eye(size, k=1) + np.eye(size, k=-1))
    pattern = Pattern(*matrix.nonzero(), np.ones((1, size)), None, np.arange(size))
    structure = SimpleNamespace(pattern=pattern, packing=SimpleNamespace(num_units=1, dim=size))

    def algebra(values, x):
        factor = preconditioners.precondition(structure, values, 0 * x[0], 0 * x[0])
        about = preconditioners.gaussian(structure, factor)
        unmeasured = preconditioners.gaussian(structure, 0 * factor)
        return about.times(x), about.solve(x), about.root(x), unmeasured.solve(x)

    inputs = matrix[matrix != 0].astype(dtype), np.eye(size, dtype=dtype)[:, None]
    times, solved, root, nothing = (np.array(x)[:, 0] for x in jax.jit(algebra)(*inputs))
    matrix, atol = matrix + ridge * np.eye(size), 100 * np.finfo(dtype).eps
    np.testing.assert_allclose([times, root.T @ root], [matrix, matrix], atol=atol)
    np.testing.assert_allclose(solved, np.linalg.inv(matrix), atol=atol)
    assert not nothing.any()
    assert ("callback" in str(jax.make_jaxpr(algebra)(*inputs))) == (size == 600)


def test_the_host_keeps_float64_when_xla_calls_from_another_thread(x64):
    diagonal = 1 + np.arange(600) / 7
    pattern = Pattern(*np.eye(600).nonzero(), np.ones((1, 600)), None, np.arange(600))
    solve = jax.jit(lambda values, x: preconditioners.Sparse(pattern, values, 1).solve(x))
    inputs = jnp.asarray(diagonal), jnp.ones((1, 600))
    compiled = solve.lower(*inputs).compile()
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(lambda: np.asarray(compiled(*inputs))).result()
    np.testing.assert_allclose(found[0], 1 / diagonal, rtol=1e-14)


@pytest.mark.slow
def test_fixed_ula_finds_the_wrong_variance_and_the_schedule_the_right_one():
    x = normal_means_data()
    exact, gamma = normal_means_exact(x), 0.3

    # The fixed point of EM when each posterior variance v is inflated to v / (1 - gamma / 2v).
    variance = 1.0
    for _ in range(500):
        shrink = variance / (variance + 1)
        variance = shrink**2 * x.var() + shrink / (1 - gamma / shrink / 2)

    fixed = nf.ALMOND(normal_means, optim=optax.adam(0.02), kernel=nf.ULA(gamma), chain_length=10)
    params = fit(fixed, x, steps=1000).params
    assert params["sd"] == pytest.approx(np.sqrt(variance), abs=0.01)
    assert exact.misses(params).max() > 0.5

    varying = nf.ALMOND(normal_means, kernel=nf.ULA())
    result = fit(varying, x, steps=2000)
    assert exact.misses(result.params).max() < 0.1
    trace = varying.get_trace(result)
    time = trace["step_size"] * trace["chain_length"]
    assert (np.diff(trace["step_size"]) < 0).all() and time[-1] > 1.5 * time[0]


@pytest.mark.slow
def test_stuck_chains_are_not_called_converged():
    x = normal_means_data()
    almond = nf.ALMOND(normal_means, kernel=nf.MALA(step_size=1e4, prior_proposals=False))
    result = fit(almond, x, steps=50)
    with pytest.warns(nf.ConvergenceWarning) as caught:
        assert not almond.summary(KEY, result, x).converged
    assert "stuck" in str(caught[0].message)
