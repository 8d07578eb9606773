"""Every constraint that has an unconstrained form, on a param and on a latent."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import biject_to, constraints
from scipy import stats

import numpyro_fourier as nf
from problems.exact import Exact
from tests.conformance.path import (
    KEY,
    Case,
    check_means,
    flat,
    mean_of,
    naming,
    total,
    whole_path,
)

LOWER = [[1.5, 0.0], [-0.4, 0.7]], [[1, 0], [1, 1]]
SYMMETRIC = [[1.5, -0.4], [-0.4, 0.9]], [[1, 0.5], [0.5, 1]]

# A constraint, a point inside it, and the diagonal of the projection on its tangent space there.
SCALARS = {
    "real": (constraints.real, -0.7, 1),
    "positive": (constraints.positive, 1.7, 1),
    "nonnegative": (constraints.nonnegative, 0.6, 1),
    "softplus_positive": (constraints.softplus_positive, 1.2, 1),
    "greater_than": (constraints.greater_than(2.0), 2.6, 1),
    "greater_than_eq": (constraints.greater_than_eq(-3.0), -1.5, 1),
    "less_than": (constraints.less_than(-1.0), -2.5, 1),
    "less_than_eq": (constraints.less_than_eq(4.0), 3.3, 1),
    "unit_interval": (constraints.unit_interval, 0.35, 1),
    "interval": (constraints.interval(-2.0, 5.0), 0.5, 1),
    "open_interval": (constraints.open_interval(1.0, 3.0), 2.4, 1),
    "circular": (constraints.circular, -1.0, 1),
}
VECTORS = {
    "real_vector": (constraints.real_vector, [0.5, -1.0], 1),
    "independent": (constraints.independent(constraints.positive, 1), [0.6, 2.0], 1),
    "cat": (constraints.cat([constraints.positive, constraints.real], -1, [1, 1]), [2.0, -1.0], 1),
    "ordered_vector": (constraints.ordered_vector, [-1.0, 0.0, 1.5], 1),
    "positive_ordered_vector": (constraints.positive_ordered_vector, [0.7, 1.9], 1),
    "simplex": (constraints.simplex, [0.25, 0.45, 0.3], 2 / 3),
    "l1_ball": (constraints.l1_ball, [0.3, -0.3], 1),
    "zero_sum": (constraints.zero_sum(1), [1.0, -0.3, -0.7], 2 / 3),
}
MATRICES = {
    "real_matrix": (constraints.real_matrix, [[0.5, -1.0], [0.0, 1.0]], 1),
    "lower_cholesky": (constraints.lower_cholesky, *LOWER),
    "softplus_lower_cholesky": (constraints.softplus_lower_cholesky, *LOWER),
    "scaled_unit_lower_cholesky": (constraints.scaled_unit_lower_cholesky, *LOWER),
    "corr_cholesky": (constraints.corr_cholesky, [[1.0, 0.0], [0.6, 0.8]], [[0, 0], [0.64, 0.36]]),
    "corr_matrix": (constraints.corr_matrix, [[1.0, -0.4], [-0.4, 1.0]], [[0, 0.5], [0.5, 0]]),
    "positive_definite": (constraints.positive_definite, *SYMMETRIC),
    "positive_semidefinite": (constraints.positive_semidefinite, *SYMMETRIC),
}
ALL = SCALARS | VECTORS | MATRICES


def test_no_constraint_is_left_out():
    covered = {type(constraint) for constraint, *_ in ALL.values()} | {type(constraints.complex)}
    known = biject_to._registry  # NumPyro has no public list
    assert covered == {kind for kind in known if kind.__module__ == constraints.__name__}


@pytest.mark.slow
def test_params():
    # The data are the points themselves, so the points are the estimates, and the covariance is
    # the noise's, projected on the tangent space.
    points = {name: np.array(point) for name, (_, point, _) in ALL.items()}
    shares = {name: np.broadcast_to(ALL[name][2], x.shape) for name, x in points.items()}
    starts = {name: ALL[name][0].feasible_like(x) for name, x in points.items()}

    def model(y):
        values = [numpyro.param(n, starts[n], constraint=ALL[n][0]).ravel() for n in sorted(ALL)]
        with numpyro.plate("elements", len(y)):
            u = numpyro.sample("u", dist.Normal(jnp.concatenate(values), 0.03))
            numpyro.sample("y", dist.Normal(u, 0.04), obs=y)

    y = flat(points)
    errors = {name: np.where(x > 0, 0.05 * np.sqrt(x), np.nan) for name, x in shares.items()}
    exact = Exact(points, errors, len(y) * stats.norm.logpdf(0, scale=0.05))
    found = whole_path(Case(model, (y,), exact))
    assert not found.summary.messages
    assert found.summary.degrees_of_freedom == pytest.approx(flat(shares).sum())
    fixed = flat(shares) == 0
    np.testing.assert_allclose(found.summary.estimates[fixed], y[fixed], atol=1e-5)


class Image(dist.Distribution):
    """Normal noise carried onto a constraint, whose support is that very constraint."""

    arg_constraints = {}
    pytree_data_fields = ("loc", "constraint")

    def __init__(self, loc, constraint):
        self.loc, self.constraint = loc, constraint
        shape = biject_to(constraint).forward_shape(loc.shape)
        super().__init__(shape[:1], shape[1:])

    @property
    def support(self):
        return self.constraint

    def sample(self, key, sample_shape=()):
        return biject_to(self.constraint)(dist.Normal(self.loc, 0.3).sample(key, sample_shape))

    def log_prob(self, value):
        transform = biject_to(self.constraint)
        z = transform.inv(value)
        noise = dist.Normal(self.loc, 0.3).to_event(self.loc.ndim - 1)
        return noise.log_prob(z) - transform.log_abs_det_jacobian(z, value)


@pytest.mark.slow
@pytest.mark.parametrize("table", [SCALARS, VECTORS, MATRICES], ids=["0d", "1d", "2d"])
def test_latents(table):
    # Each latent is observed on its unconstrained scale, so a wrong Jacobian shifts its mean.
    rng, supports, data = np.random.default_rng(0), {}, {}
    for name, (constraint, point, _) in table.items():
        if extra := np.ndim(point) - constraint.event_dim:
            constraint = constraints.independent(constraint, extra)
        supports[name] = constraint
        data[name] = rng.normal(
            0.3, 0.5, biject_to(constraint).inverse_shape((6, *np.shape(point)))
        )

    def model(data):
        with numpyro.plate("units", 6):
            for name, y in data.items():
                loc = jnp.full(y.shape, numpyro.param(f"{name}_mean", 0.0))
                z = biject_to(supports[name]).inv(numpyro.sample(name, Image(loc, supports[name])))
                numpyro.sample(f"{name}_y", dist.Normal(z, 0.4).to_event(y.ndim - 1), obs=y)

    exact = total([mean_of(f"{name}_mean", y, 0.25) for name, y in data.items()])
    found = whole_path(Case(model, (data,), exact))
    for name, y in data.items():
        z = jax.jit(lambda x, name=name: biject_to(supports[name]).inv(x))(found.draws[name])
        check_means(z, 0.64 * found.result.params[f"{name}_mean"] + 0.36 * y, 0.24)


def complex_param():
    numpyro.param("z", 1 + 1j, constraint=constraints.complex)


def complex_latent():
    numpyro.sample("z", dist.ImproperUniform(constraints.complex, (), ()))


def latent_on_a_sphere():
    numpyro.sample("z", dist.ProjectedNormal(jnp.ones(3)))


def param_on_a_sphere():
    numpyro.param("z", jnp.array([0.6, 0.8]), constraint=constraints.sphere)


@pytest.mark.parametrize(
    "model", [complex_param, complex_latent, latent_on_a_sphere, param_on_a_sphere]
)
def test_what_has_no_real_unconstrained_form_is_refused(model):
    with pytest.raises(ValueError, match=naming("z")):
        nf.ALMOND(model).init(KEY)
