"""A reparameteriser changes the latents, and not the marginal likelihood."""

import inspect

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.distributions import transforms
from numpyro.infer import reparam
from numpyro.infer.autoguide import AutoDiagonalNormal
from scipy import stats

from problems.exact import integrate, maximise
from tests.conformance.path import Case, check_means, mean_of, together, whole_path

LINEAR = {
    "loc_scale": reparam.LocScaleReparam(0.3),
    "transform": reparam.TransformReparam(),
    "explicit": reparam.ExplicitReparam(transforms.AffineTransform(1.0, 2.0)),
    "unit_jacobian": reparam.UnitJacobianReparam(transforms.PermuteTransform(np.r_[2, 0, 3, 1])),
    "haar": reparam.HaarReparam(),
    "cosine": reparam.DiscreteCosineReparam(),
}
ANGULAR = {"heading": reparam.CircularReparam(), "direction": reparam.ProjectedNormalReparam()}
X = np.random.default_rng(0).normal(2, np.sqrt(5), (5, 4))


def test_no_reparameteriser_is_left_out():
    classes = {x for x in vars(reparam).values() if inspect.isclass(x)}
    known = {x for x in classes if issubclass(x, reparam.Reparam) and not inspect.isabstract(x)}
    assert known == {*map(type, (LINEAR | ANGULAR).values()), reparam.NeuTraReparam}


def linear(name, config):
    def model(x):
        mu = numpyro.param(f"{name}_mean", 0.0)
        prior = dist.Normal(jnp.full(4, mu), 2.0)
        if name == "transform":
            shift = transforms.AffineTransform(mu, 2.0)
            prior = dist.TransformedDistribution(dist.Normal(jnp.zeros(4)), shift)
        with numpyro.plate(f"{name}_units", 5):
            with handlers.reparam(config=config):
                u = numpyro.sample(name, prior.to_event(1))
            numpyro.sample(f"{name}_x", dist.Normal(u, 1).to_event(1), obs=x)

    return Case(model, (X,), mean_of(f"{name}_mean", X, 5))


def circular(config):
    rng = np.random.default_rng(1)
    angle = rng.vonmises(rng.vonmises(2.8, 2, 20), 5)  # near the seam

    def model(angle):
        mean = numpyro.param("bearing", 2.5)
        with numpyro.plate("birds", 20):
            with handlers.reparam(config=config):
                heading = numpyro.sample("heading", dist.VonMises(mean, 2.0))
            numpyro.sample("angle", dist.VonMises(heading, 5.0), obs=angle)

    def pointwise(bearing):
        def joint(u):
            return stats.vonmises.logpdf(u, 2, bearing) + stats.vonmises.logpdf(angle, 5, u)

        return integrate(joint, -np.pi, np.pi, 64)

    return Case(model, (angle,), maximise(pointwise, bearing=2.8))


def projected(config):
    rng = np.random.default_rng(2)
    arrows = rng.normal([1.0, 2.0], 1, (20, 2))
    seen = rng.normal(arrows / np.linalg.norm(arrows, axis=1, keepdims=True), 0.7)

    def model(seen):
        prior = dist.ProjectedNormal(jnp.array([numpyro.param("pull", 0.0), 2.0]))
        with numpyro.plate("arrows", 20):
            with handlers.reparam(config=config):
                direction = numpyro.sample("direction", prior)
            numpyro.sample("seen", dist.Normal(direction, 0.7).to_event(1), obs=seen)

    def pointwise(pull):
        def joint(u):
            c, s = np.cos(u), np.sin(u)
            along, across = pull * c + 2 * s, pull * s - 2 * c
            radial = stats.norm.pdf(along) + along * stats.norm.cdf(along)
            noise = stats.norm.logpdf(seen[:, 0], c, 0.7) + stats.norm.logpdf(seen[:, 1], s, 0.7)
            return np.log(radial) + stats.norm.logpdf(across) + noise

        return integrate(joint, -np.pi, np.pi, 64)

    return Case(model, (seen,), maximise(pointwise, pull=1.0))


def around_the_model(case, config):
    return case._replace(model=handlers.reparam(case.model, config))


AROUND = pytest.mark.parametrize("whole", [False, True], ids=["site", "model"])


@pytest.mark.slow
@AROUND
def test_linear_reparameterisers(whole):
    case = together(*(linear(name, {} if whole else LINEAR) for name in LINEAR))
    found = whole_path(around_the_model(case, LINEAR) if whole else case, steps=300)
    for name in LINEAR:
        mean = 0.2 * found.result.params[f"{name}_mean"] + 0.8 * X
        check_means(found.draws[name], mean, np.sqrt(0.8))


@pytest.mark.slow
@AROUND
def test_angular_reparameterisers(whole):
    case = together(*(make({} if whole else ANGULAR) for make in (circular, projected)))
    # A direction jumps at the origin, which the projected normal's latent carries with the params.
    found = whole_path(around_the_model(case, ANGULAR) if whole else case, expect="are rough")
    assert np.abs(found.draws["heading"]).max() <= np.float32(np.pi)
    np.testing.assert_allclose(np.linalg.norm(found.draws["direction"], axis=-1), 1, atol=1e-5)


@pytest.mark.slow
def test_neural_transport():
    # Its one latent is flat, and all the prior is in factors. It serves whole models only.
    # There is no plate, in which NumPyro would count its Jacobian once for each row.
    def model(x):
        prior = dist.Normal(jnp.full(x.shape, numpyro.param("u_mean", 0.0)), 2).to_event(2)
        numpyro.sample("x", dist.Normal(numpyro.sample("u", prior), 1).to_event(2), obs=x)

    case = Case(model, (X,), mean_of("u_mean", X, 5))
    guide = AutoDiagonalNormal(case.model)
    handlers.seed(guide, 0)(X)
    transport = reparam.NeuTraReparam(
        guide, {"auto_loc": np.ones(20), "auto_scale": np.full(20, 2.0)}
    )
    found = whole_path(case._replace(model=transport.reparam(case.model)))
    check_means(found.draws["u"], 0.2 * found.result.params["u_mean"] + 0.8 * X, np.sqrt(0.8))
