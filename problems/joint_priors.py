"""Priors for vectors, seen through normal noise, and mixed models with them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import numpyro_fourier as nf

NOISE = 0.6
COVARIANCE = np.array([[1, 0.5], [0.5, 0.89]])


def _clusters(rng, n):
    centres = np.array([[-1, -1], [1, 0], [-0.5, 1.5]])
    return rng.normal(rng.choice(centres, n, p=[0.45, 0.35, 0.2]), 0.35)


def _banana(rng, n):
    x = rng.standard_normal(n)
    return np.c_[x, rng.normal((x**2 - 1) / 1.5, 0.3)]


def _clayton(rng, n):
    ranks = (1 + rng.exponential(size=(n, 2)) / rng.gamma(0.5, size=(n, 1))) ** -0.5
    return (stats.gamma.ppf(ranks, 2) - 2) / np.sqrt(2)


def _ring(rng, n):
    angle = rng.uniform(0, 2 * np.pi, n)
    return np.c_[np.cos(angle), np.sin(angle)] * rng.normal(1.5, 0.15, (n, 1))


def _normal(rng, n):
    return rng.multivariate_normal([0, 0], COVARIANCE, n)


def _triangle(rng, n):
    return rng.dirichlet(np.ones(3), n) @ np.array([[-2, -1.5], [2.5, -1], [-0.5, 2.5]])


def _cross(rng, n):
    arm = rng.standard_normal(n) * 1.2
    return rng.normal(np.c_[arm, arm * rng.choice([-1, 1], n)], 0.2)


def _student(rng, n):
    return _normal(rng, n) * np.sqrt(3 / rng.chisquare(5, (n, 1)))


TRUTHS = {
    "three clusters": _clusters,
    "banana": _banana,
    "Clayton copula, gamma margins": _clayton,
    "ring": _ring,
    "normal": _normal,
    "triangle": _triangle,
    "cross": _cross,
    "Student's t, 5 df": _student,
}


def simulate(truth, rng, n=1000):
    return rng.normal(TRUTHS[truth](rng, n), NOISE)


def simulate_correlated(rng, dim, n=300):
    """Vectors from a bimodal source, a skewed one and normal ones, and their correlation matrix."""
    sources = rng.standard_normal((n, dim))
    sources[:, 0] = 0.8 * rng.choice([-1, 1], n) + 0.6 * sources[:, 0]
    sources[:, 1] = (rng.gamma(2, size=n) - 2) / np.sqrt(2)
    corr = 0.8 ** abs(np.arange(dim) - np.arange(dim)[:, None])
    return rng.normal(sources @ np.linalg.cholesky(corr).T, NOISE), corr


def noisy_vectors(x, prior=nf.learned_prior):
    shape = prior("shape", x.shape[1])
    with numpyro.plate("units", len(x)):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", shape), NOISE).to_event(1), obs=x)


SLOPES = np.array([0.8, -0.5])  # of a covariate of the group, and one of the row
_CENTRES, _SHARES = np.array([[-1.5, -1.0], [1.5, 1.0]]), np.array([0.6, 0.4])
MEAN_EFFECTS = _SHARES @ _CENTRES


def simulate_groups(rng, groups=300, rows=12):
    """Binary rows of two kinds of group: low and improving, or high and worsening."""
    effects = rng.normal(rng.choice(_CENTRES, groups, p=_SHARES), [0.5, 0.4])
    time = np.linspace(-1.5, 1.5, rows)
    treated = np.broadcast_to(rng.choice([-0.5, 0.5], (groups, 1)), (groups, rows))
    x = np.stack([treated, rng.standard_normal((groups, rows))], -1)
    logits = x @ SLOPES + effects[:, :1] + effects[:, 1:] * time
    return (x, time, (rng.random((groups, rows)) < special.expit(logits)).astype(int)), effects


def correlated_normal(name, dim):
    """With the params that ``learned_prior`` has."""
    mean = numpyro.param(f"{name}_mean", np.zeros(dim))
    sd = numpyro.param(f"{name}_sd", np.ones(dim), constraint=dist.constraints.positive)
    corr = numpyro.param(f"{name}_corr", np.eye(dim), constraint=dist.constraints.corr_matrix)
    return dist.MultivariateNormal(mean, scale_tril=sd[:, None] * jnp.linalg.cholesky(corr))


def binary_groups(x, time, y, prior=nf.learned_prior):
    beta, effects = numpyro.param("beta", np.zeros(2)), prior("effects", 2)
    with numpyro.plate("groups", len(y)):
        b = numpyro.sample("b", effects)
        logits = x @ beta + b[..., :1] + b[..., 1:] * time
        numpyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=y)


def poisson_rows(x, z, y):
    """The Poisson mixed model of Qiu and Wang's ALMOND paper: five effects for each single row."""
    beta, prior = numpyro.param("beta", np.zeros(5)), nf.learned_prior("effects", 5)
    with numpyro.plate("units", len(y)):
        u = numpyro.sample("u", prior)
        numpyro.sample("y", dist.Poisson(jnp.exp(x @ beta + (z * u).sum(-1))), obs=y)


def mixed_logit(attributes, chosen, asked, prior=nf.learned_prior):
    """Each person chooses among alternatives in several situations, by tastes of their own."""
    tastes = prior("tastes", attributes.shape[-1])
    with numpyro.plate("people", len(chosen)):
        utility = (attributes * numpyro.sample("b", tastes)[..., None, None, :]).sum(-1)
        numpyro.sample("y", dist.Categorical(logits=utility).mask(asked).to_event(1), obs=chosen)
