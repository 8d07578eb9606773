"""Vectorised scans and sparse factors, against loops and dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_fourier.almond.mcmc import factors
from numpyro_fourier.almond.model.scans import without_loops
from numpyro_fourier.almond.model.sparsity import known_pattern


def lagged(a, z, y, reverse):
    """Two lags, of which the second waits for the first, and a counter that indexes the states."""

    def step(carry, value):
        t, last, before = carry
        return (t + 1, z[t], last), jnp.sin(value * z[t] - a * last - before**2)

    (t, *ends), terms = jax.lax.scan(step, (0, a, 2 * a), y, reverse=reverse)
    return terms @ jnp.arange(len(y)) + t * ends[0] + ends[1]


def summed(a, z, y, reverse):
    def step(total, pair):
        return a * total + pair[0], total * pair[1]

    return jax.lax.scan(step, 0 * a, (z, y), reverse=reverse)[1].sum()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("fn, vectorised", [(lagged, True), (summed, False)])
def test_a_scan_is_vectorised_only_if_nothing_accumulates(fn, vectorised, reverse, dtype):
    def looped(*inputs):
        return fn(*inputs, reverse)

    def ours(*inputs):
        return without_loops(looped, *inputs)

    inputs = jnp.asarray(0.7, dtype), *jnp.asarray(np.random.default_rng(0).normal(size=(2, 9)))
    assert ("vectorised" in str(jax.make_jaxpr(ours)(*inputs))) == vectorised
    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*inputs) for f in (ours, looped))
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e3 * np.finfo(dtype).eps)


def edges(kind, rng):
    if kind is factors.Bordered:
        return rng.integers(0, 380, 2000), rng.integers(380, 400, 2000)
    index = rng.permutation(400)
    if kind is factors.Banded:
        return np.r_[index[1:], index[2:]], np.r_[index[:-1], index[:-2]]
    grid = index.reshape(20, 20)
    return np.r_[grid[1:].flat, grid[:, 1:].flat], np.r_[grid[:-1].flat, grid[:, :-1].flat]


@pytest.mark.parametrize("kind", [factors.Banded, factors.Bordered, factors.Factor])
def test_each_factor_solves_draws_and_gives_the_determinant(kind):
    rng, dense = np.random.default_rng(0), np.zeros((400, 400))
    dense[edges(kind, rng)] = 1.0
    dense *= rng.normal(size=dense.shape)
    dense += dense.T + np.diag(1 + abs(dense + dense.T).sum(0))
    pattern = known_pattern(
        *dense.nonzero(), 400, np.arange(380 if kind is factors.Bordered else 0)
    )
    values, x = dense[pattern.rows, pattern.columns], rng.normal(size=(3, 400))
    found = factors.factorise(pattern, values)
    assert type(found) is kind
    assert np.log(found.pivots).sum() == pytest.approx(np.linalg.slogdet(dense)[1])
    np.testing.assert_allclose(factors.solve(x, pattern, values) @ dense, x, atol=1e-12)
    root = factors.root(np.eye(400), pattern, values)
    np.testing.assert_allclose(root.T @ root, dense, atol=1e-12)
    assert factors.factorise(pattern, values - 30 * (pattern.rows == pattern.columns)) is None
