"""Points that all units share: whether they can serve the posteriors, and how well they do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from numpyro_fourier.almond.marginal import pools
from numpyro_fourier.almond.marginal.placement import Placement


@pytest.mark.parametrize("unit", [1.0, 1e9])
@pytest.mark.parametrize("dim", [2, 5])
def test_a_singular_prior_is_declined_in_any_units(dim, unit):
    def posteriors(width):
        root = np.eye(dim)
        root[-1, -2:] = unit, unit * width
        means = 0.3 * np.random.default_rng(0).standard_normal((50, dim)) @ root.T
        return Placement(means, np.tile(root, (50, 1, 1)))

    assert pools.has_volume(posteriors(0.5))
    assert not pools.has_volume(posteriors(1e-10))


@pytest.mark.parametrize("seed", range(3))
def test_shared_draws_give_normal_integrals_better_than_independent_ones_would(seed):
    """Each unit measures one mixture of five correlated effects, and a few do so closely."""
    rng, covariance = np.random.default_rng(seed), 0.4 * np.eye(5) + 0.6
    z, noise = rng.normal(size=(1000, 5)), np.where(np.arange(1000) < 10, 0.2, 2.0)
    pulls = z @ covariance
    variance = (pulls * z).sum(1) + noise**2
    y, gains = rng.normal(0, variance**0.5), pulls / variance[:, None]
    roots = np.linalg.cholesky(covariance - gains[:, None] * pulls[..., None])
    units = Placement(gains * y[:, None], roots)
    assert pools.draws_resolve(units, 0)
    points, log_weights = pools.drawn(units, 0)
    masses = np.exp(stats.multivariate_normal(cov=covariance).logpdf(points) + log_weights)
    terms = stats.norm.pdf(y, points @ z.T, noise) * masses[:, None]
    assert_allclose(masses.sum(), 1, atol=0.01)
    errors = terms.sum(0) / masses.sum() / stats.norm.pdf(y, 0, variance**0.5) - 1
    independent = np.linalg.norm(terms / terms.sum(0) - (masses / masses.sum())[:, None], axis=0)
    assert abs(errors).max() < 0.15
    assert np.linalg.norm(errors) < np.linalg.norm(independent) / 2
