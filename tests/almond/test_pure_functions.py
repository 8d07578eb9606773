"""The maximiser's parts that need no model, against linear algebra and closed forms."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats

from numpyro_fourier.almond.marginal import rules
from numpyro_fourier.almond.optim import tolerances
from numpyro_fourier.almond.optim.errors import solve
from numpyro_fourier.almond.optim.maximum import Search, Stop, stopping_reason
from numpyro_fourier.almond.optim.quasi_newton import Curvature

pytestmark = pytest.mark.usefixtures("x64")
UNITS = np.array([1e-6, 1.0, 1e9, 3.0])


def information(seed, units=UNITS):
    root = np.random.default_rng(seed).standard_normal((len(units), 40)) / units[:, None]
    return root @ root.T


def solved(matrix, gradient=None, bounded=(False,) * 4):
    matrix = np.reshape(matrix, (-1, 4, 4))
    gradient = np.zeros(4) if gradient is None else gradient
    return solve(matrix, gradient[None], 6 / UNITS, np.array(bounded))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("reported", [4, 2])
def test_the_covariance_is_the_inverse_in_any_units_and_with_any_nuisances(seed, reported):
    matrix, gradient = information(seed), np.array([1.0, -2.0, 0.5, 1.0]) / UNITS
    found, units = solved(matrix, gradient, [False] * reported), np.outer(UNITS, UNITS)
    inverse = np.linalg.inv(matrix * units) * units
    np.testing.assert_allclose(found.covariance / units, inverse / units, atol=1e-12)
    np.testing.assert_allclose(found.step, inverse @ gradient, rtol=1e-8)
    assert found.gain == pytest.approx(gradient @ inverse @ gradient / 2)
    remaining = abs(inverse @ gradient) / np.sqrt(inverse.diagonal())
    np.testing.assert_allclose(found.remaining, remaining[:reported], rtol=1e-8)
    assert found.rank == 4 and not (found.singular.any() or found.boundary.any())


def test_two_params_that_enter_as_their_sum_leave_the_others_their_errors():
    reduced, merge = information(0, np.ones(3)), np.eye(3)[[0, 0, 1, 2]] / UNITS[:, None]
    found = solved(merge @ reduced @ merge.T)
    assert found.singular.tolist() == [True, True, False, False] and found.rank == 3
    expected = np.linalg.inv(reduced).diagonal()[1:] * UNITS[2:] ** 2
    np.testing.assert_allclose(found.covariance.diagonal()[2:], expected, rtol=1e-8)


def test_a_flat_logarithm_is_a_boundary_and_keeps_its_degree_of_freedom():
    matrix = information(0)
    matrix[1], matrix[:, 1] = 0, 0
    found = solved(matrix, bounded=[False, True, False, False])
    assert found.boundary.tolist() == [False, True, False, False] and not found.singular.any()
    assert found.rank == 4 and not found.covariance[1].any()


def test_the_scatter_of_the_estimates_gives_the_error_of_a_standard_error():
    # The mean of these two has an error of 4%, and a standard error is its inverse square root.
    found = solved(np.multiply.outer([0.96, 1.04], information(0)))
    assert found.mc_error == pytest.approx(0.02)


def test_upward_curvature_is_a_direction_to_try():
    found = solved(np.diag([40.0, -10.0, 40.0, 40.0] / UNITS**2))
    assert np.flatnonzero(found.suspects[0]).tolist() == [1]


@pytest.mark.parametrize("level", range(len(rules.HERMITE) + 2))
@pytest.mark.parametrize("dim, gradual", [(1, False), (2, False), (2, True)])
def test_a_quadrature_gives_a_normals_moments(level, dim, gradual):
    nodes, log_weights = rules.quadrature(level, dim, gradual)
    weights = np.exp(log_weights + stats.norm.logpdf(nodes).sum(1))
    assert len(nodes) == rules.quadrature_size(level, dim, gradual)
    np.testing.assert_allclose([weights @ nodes[:, 0] ** k for k in (0, 2, 4)], [1, 1, 3], 1e-8)


def test_the_finer_rules_reach_heavy_tails():
    nodes, log_weights = rules.quadrature(len(rules.HERMITE) + 2, 1)
    assert np.exp(log_weights) @ stats.t.pdf(nodes[:, 0], 5) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("dim", [2, 5, 12])
def test_importance_points_integrate_a_density_that_is_not_their_own(dim):
    nodes, log_weights = rules.importance(3, dim)
    logs = log_weights + stats.logistic.logpdf(nodes, 0.1, 0.55).sum(1)
    assert special.logsumexp(logs) == pytest.approx(0, abs=0.02)


def test_a_step_is_newtons_unless_the_region_or_a_logarithm_bounds_it():
    matrix, none = information(0, np.ones(4)), np.zeros(4, bool)
    curvature, gradient = Curvature.of(matrix, np.full(4, 6.0)), np.array([900.0, 5, -3, 1])
    along = gradient @ curvature.axes
    newton = curvature.axes @ curvature.step(along, none, np.inf)
    np.testing.assert_allclose(newton, np.linalg.solve(matrix, gradient))
    short = curvature.step(along, none, 2.0)
    assert 0.5 < np.linalg.norm(short * curvature.lengths) <= 2 and short @ along > 0
    bounded = curvature.axes @ curvature.step(along, np.arange(4) == 0, np.inf)
    assert 0.3 < bounded[0] <= 1 < newton[0]


def test_an_update_meets_the_secant_condition_and_stays_definite():
    curvature, step = Curvature.of(np.eye(3), np.ones(3)), np.array([1.0, 2.0, -1.0])
    change = np.array([2.0, 1.0, 0.5])
    axes, matrix, _ = curvature.updated(step, change)
    np.testing.assert_allclose(axes @ np.linalg.solve(matrix, change @ axes), step)
    assert np.linalg.eigvalsh(curvature.updated(step, -change).matrix).min() > 0


def search(remaining, noise=0.0, **counts):
    analysis = SimpleNamespace(
        solution=SimpleNamespace(remaining=np.array([remaining]), noise=np.array([noise])),
        is_beyond=lambda distance: remaining - 2 * noise > distance.estimates,
    )
    return Search(analysis, tolerances.PRECISE, **counts)


@pytest.mark.parametrize(
    "state, steps_left, reason",
    [
        (search(0.01), 9, Stop.SETTLED),
        (search(0.01), 0, Stop.SETTLED),
        (search(0.01, retuned=True), 9, None),
        (search(0.1, noise=0.2), 9, None),  # too noisy to confirm
        (search(0.08), 9, None),
        (search(0.08, tolerable=tolerances.PATIENCE + 1), 9, Stop.NO_NEARER),
        (search(2.0), 0, Stop.OUT_OF_STEPS),
        (search(2.0, setbacks=tolerances.MAX_SETBACKS + 1), 9, Stop.STALLED),
        (search(2.0, rounds=tolerances.MAX_ROUNDS), 9, Stop.STALLED),
    ],
)
def test_the_stopping_rule_gives_its_reason(state, steps_left, reason):
    assert stopping_reason(state, tolerances.SETTLED_BY_NEWTON, steps_left, True) is reason
