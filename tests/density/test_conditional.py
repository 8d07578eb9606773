"""The two examples in which a network outputs coefficients for each row."""

import jax
import numpy as np
import pytest

import numpyro_fourier as nf
from examples import autoregressive, conditional

pytestmark = pytest.mark.slow


def test_regression_finds_the_noise_turning_bimodal():
    params = conditional.fit(*conditional.simulate(jax.random.key(1), 1000), num_steps=400)
    x, y = conditional.simulate(jax.random.key(2), 1000)
    fitted = nf.fitted_distribution(conditional.model, params, "y", x)
    # The best normal noise is about 0.2 nats short of the truth.
    assert np.mean(conditional.truth(x).log_prob(y) - fitted.log_prob(y)) < 0.07
    centre, branch = fitted.log_prob(np.stack([x, 2.5 * x]))
    assert np.all((centre < branch - 2)[x > 0.7]) and np.all((centre > branch + 2)[x < -0.7])


def test_autoregressive_density_draws_the_ring():
    params = autoregressive.fit(*autoregressive.simulate(1, 1500)[:2], num_steps=400)
    x, y = autoregressive.draw(params, jax.random.key(0), 1500)
    quantiles = np.quantile(np.hypot(x, y), [0.159, 0.5, 0.841])
    np.testing.assert_allclose(quantiles, [1.8, 2.0, 2.2], atol=0.06)
    assert abs(np.mean(y > 0) - 0.5) < 0.05
