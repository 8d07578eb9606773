"""What the tests of the fits share: a fit's density through its public distribution."""

import jax
import numpy as np
import pytest

STRICT = pytest.mark.filterwarnings("error::numpyro_fourier.FitWarning", "error::RuntimeWarning")

_log_prob = jax.jit(lambda distribution, x: distribution.log_prob(x))


def log_prob(fit, x):
    return np.asarray(_log_prob(fit.distribution, np.asarray(x, float)))


def density(fit, x):
    """In float64, whatever the test's precision."""
    with jax.enable_x64(True):
        return np.exp(log_prob(fit, x))


def numpy_density(fit, x):
    """From the fit's own formulas, which saves compiling its distribution."""
    support = fit._model.base.support
    t = support.link(np.asarray(x, float))
    return np.exp(fit._model.log_density(t) - support.log_jacobian(t))
