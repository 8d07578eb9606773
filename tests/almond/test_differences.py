"""The information's error by differences, on two rules that differ by a known amount."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from numpyro_fourier.almond.marginal import differences
from numpyro_fourier.almond.marginal.complete import Complete
from numpyro_fourier.almond.marginal.protocol import Directions

SIZE = 12


class Quadratic:
    cost, theta, gradient = 1e9, np.zeros(SIZE), np.zeros(SIZE)
    joint = SimpleNamespace(
        programs=SimpleNamespace(is_large=False), sites=SimpleNamespace(latents=())
    )

    def __init__(self, information):
        self.information = information

    def gradients(self, thetas):
        return -thetas @ self.information


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("share", [0.02, 0.3])
def test_a_costly_matrix_has_each_direction_s_own_error(share, seed, x64):
    values, vectors = np.geomspace(1e-3, 1, SIZE), stats.ortho_group.rvs(SIZE, random_state=seed)
    fine = vectors * values @ vectors.T
    found, error = differences.observed(
        differences.Resolutions([Quadratic(fine * (1 + share))], Quadratic(fine), None),
        Directions(np.eye(SIZE), np.zeros(SIZE, bool), False),
        Complete.from_scores(np.eye(SIZE), np.eye(SIZE), np.zeros(SIZE)),
        np.random.default_rng(0),
    )
    assert_allclose(found, fine * (1 + share), atol=1e-10)
    assert_allclose((vectors.T @ error @ vectors).diagonal() / values, share, rtol=0.05)
