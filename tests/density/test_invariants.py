"""What holds for any coefficients, by seeded Hypothesis searches."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import numpyro_fourier as nf

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

# Whole numbers make exact zeros of the density, and of the leading coefficients, common.
entries = st.one_of(st.integers(-2, 2).map(float), st.floats(-4, 4, width=32))
coefficients = arrays(np.float32, (7, 2), elements=entries).filter(lambda a: np.abs(a).max() > 1e-3)

X = np.linspace(-1, 1, 257, dtype=np.float32)
Q = (X + 1) / 2


@jax.jit
def evaluate(pairs):
    density = nf.FourierBasis(pairs)
    return jnp.exp(density.log_prob(X)), density.cdf(X), density.cdf(density.icdf(Q))


@jax.jit
@jax.grad
def gradient(arguments):
    pairs, loc, scale, y = arguments
    density = nf.FourierBasis.on_real(pairs, loc, scale)
    return density.log_prob(y) + density.cdf(y)


@seeded
@given(coefficients)
def test_density_integrates_to_one(pairs):
    # The rectangle rule is exact for a trigonometric polynomial.
    assert_allclose(2 * np.mean(evaluate(pairs)[0][1:]), 1, atol=1e-5)


@seeded
@given(coefficients)
def test_cdf_rises_and_inverts(pairs):
    _, cdf, round_trip = jax.device_get(evaluate(pairs))
    assert (cdf[0], cdf[-1]) == (0, 1)
    assert np.diff(cdf).min() > -2 * np.finfo(np.float32).eps
    assert_allclose(round_trip, Q, rtol=0, atol=1e-5)


@seeded
@given(coefficients, st.floats(-20, 20), st.floats(0, 7))
def test_scale_and_phase_are_ignored(pairs, log_scale, phase):
    changed = (pairs @ [1, 1j]) * 10**log_scale * np.exp(1j * phase)
    found = evaluate(np.stack([changed.real, changed.imag], -1).astype(np.float32))
    assert_allclose(jax.device_get(found), jax.device_get(evaluate(pairs)), rtol=0, atol=1e-5)


@seeded
@given(coefficients, st.floats(-100, 100), st.floats(0.01, 100), st.floats(-1e4, 1e4))
def test_gradients_are_finite(pairs, loc, scale, y):
    assert all(np.isfinite(part).all() for part in gradient((pairs, loc, scale, y)))
