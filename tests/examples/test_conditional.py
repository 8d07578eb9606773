"""The example in which a network outputs coefficients for each row."""

import jax
import numpy as np
import pytest

import numpyro_fourier as nf
from examples import conditional

pytestmark = pytest.mark.slow


def test_regression_finds_the_noise_turning_bimodal():
    params = conditional.fit(*conditional.simulate(jax.random.key(1), 1000), num_steps=400)
    x, y = conditional.simulate(jax.random.key(2), 1000)
    fitted = nf.fitted_distribution(conditional.model, params, "y", x)
    # The best normal noise is about 0.2 nats short of the truth.
    assert np.mean(conditional.truth(x).log_prob(y) - fitted.log_prob(y)) < 0.07
    centre, branch = fitted.log_prob(np.stack([x, 2.5 * x]))
    assert np.all((centre < branch - 2)[x > 0.7]) and np.all((centre > branch + 2)[x < -0.7])
