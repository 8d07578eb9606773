"""Units count as independent exactly when they are."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_fourier as nf
from tests.almond.models import KEY, num_units

ORDER = np.array([1, 0, 3, 2, 5, 4])


def overflows_at_random_params(u):
    return u + jnp.exp(2e6 * numpyro.param("b", 0.0) ** 2) * numpyro.param("c", 0.0) * u[0]


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (lambda u: u, 6),
        (lambda u: jnp.eye(6) @ u, 6),
        (lambda u: u[ORDER], 3),
        (lambda u: u - u.mean(), 1),
        (jnp.cumsum, 1),
        (lambda u: u + (jnp.roll(u, 1) > 0), 1),  # no tangent sees this
        (lambda u: u + 1e-12 * jnp.roll(u, 1), 1),  # and no finite change this
        (lambda u: u + jax.nn.relu(numpyro.param("a", 0.0) ** 2 - 1e-4) * u[0], 1),
        (overflows_at_random_params, 1),
    ],
)
def test_the_number_of_units(mean, expected):
    def model(x):
        with numpyro.plate("units", 6):
            u = numpyro.sample("u", dist.Normal(0, 1))
            numpyro.sample("x", dist.Normal(mean(u), 1), obs=x)

    assert num_units(nf.ALMOND(model).init(KEY, np.arange(6.0))) == expected
