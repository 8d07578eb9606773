"""The autoregressive example, with one set of settings on small and large samples."""

import jax
import numpy as np
import pytest
from scipy import stats

from examples import autoregressive
from problems import two_dimensions


def test_it_beats_a_kde_on_half_of_old_faithful_in_any_units():
    train, test = (half * [60, 0.01] + [500, -3] for half in two_dimensions.old_faithful(0))
    steps = train.std(0) / 20
    grid = train.mean(0) + steps * np.mgrid[-100:101, -100:101].reshape(2, -1).T
    found = autoregressive.log_density(autoregressive.fit(*train.T), *np.vstack([test, grid]).T)
    held_out, on_grid = np.split(np.asarray(found), [len(test)])
    assert held_out.mean() > stats.gaussian_kde(train.T).logpdf(test.T).mean()
    np.testing.assert_allclose(np.exp(on_grid).sum() * steps.prod(), 1, atol=1e-3)


@pytest.mark.slow
def test_it_beats_a_kde_on_the_ring_and_draws_it():
    train, test = two_dimensions.ring(0, 1500)
    params = autoregressive.fit(*train.T)
    found = autoregressive.log_density(params, *test.T)
    assert found.mean() > stats.gaussian_kde(train.T).logpdf(test.T).mean()
    x, y = autoregressive.draw(params, jax.random.key(0), 1500)
    quantiles = np.quantile(np.hypot(x, y), [0.159, 0.5, 0.841])
    np.testing.assert_allclose(quantiles, [1.8, 2.0, 2.2], atol=0.06)
    assert abs(np.mean(y > 0) - 0.5) < 0.05
