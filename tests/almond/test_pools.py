"""Whether points that all units share can serve their posteriors."""

import numpy as np
import pytest

from numpyro_fourier.almond.marginal import pools
from numpyro_fourier.almond.marginal.placement import Placement


@pytest.mark.parametrize("unit", [1.0, 1e9])
@pytest.mark.parametrize(("dim", "resolves"), [(2, pools.grid_resolves), (5, pools.draws_resolve)])
def test_a_singular_prior_is_declined_in_any_units(dim, resolves, unit):
    def posteriors(width):
        root = np.eye(dim)
        root[-1, -2:] = unit, unit * width
        means = 0.3 * np.random.default_rng(0).standard_normal((50, dim)) @ root.T
        return Placement(means, np.tile(root, (50, 1, 1)))

    assert resolves(posteriors(0.5), 0)
    assert not resolves(posteriors(1e-10), 0)
