"""Models with a normal or a learned prior, and truths from which to simulate them."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import numpyro_fourier as nf
from problems.mixed import positive
from problems.normal_means import Problem

# Each has mean 0 and variance 1, as a standardized prior does.
EFFECTS = {
    "normal": Problem((1.0,), (stats.norm(),)),
    "bimodal": Problem((0.5, 0.5), (stats.norm(-0.96, 0.28), stats.norm(0.96, 0.28))),
    "skewed": Problem((1.0,), (stats.gamma(3, -(3**0.5), 3**-0.5),)),
}


MORE_TRUTHS = {
    "log-normal": Problem((1.0,), (stats.lognorm(0.75, scale=1.5),)),
    "t3": Problem((1.0,), (stats.t(3),)),
    "uniform": Problem((1.0,), (stats.uniform(-2.5, 5.0),)),
    "mirrored exponential": Problem((1.0,), (stats.weibull_max(1, scale=2.0),)),
}


def normal_means(x, num_freqs=12):
    """x = u + N(0, 1). With no frequencies, u is normal."""
    prior = dist.Normal(numpyro.param("loc", 0.0), positive("scale", 1.0))
    if num_freqs:
        prior = nf.fourier_param("shape", num_freqs, prior, smoothness="auto")
    with numpyro.plate("units", len(x)):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", prior), 1.0), obs=x)


def learned_means(x):
    """The same, with nothing chosen."""
    prior = nf.learned_prior("shape")
    with numpyro.plate("units", len(x)):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", prior), 1.0), obs=x)


def logistic(x, y, prior=lambda: nf.learned_prior("shape", standardize=True)):
    """A logistic regression with an intercept for each group. A group is a column of x and y."""
    intercept, slope = numpyro.param("intercept", 0.0), numpyro.param("slope", 0.0)
    sd, effects = positive("sd", 1.0), prior()
    with numpyro.plate("groups", x.shape[1]):
        u = numpyro.sample("u", effects)
        with numpyro.plate("visits", x.shape[0]):
            numpyro.sample("y", dist.Bernoulli(logits=intercept + slope * x + sd * u), obs=y)


def intercepts(num_groups, num_freqs, smoothness):
    """The same for any design matrix, with a row of it for each outcome."""

    def model(x, group, y):
        beta, sd = numpyro.param("beta", np.zeros(x.shape[1])), positive("sd", 1.0)
        prior = nf.fourier_param("shape", num_freqs, smoothness=smoothness, standardize=True)
        with numpyro.plate("groups", num_groups):
            u = numpyro.sample("u", prior)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Bernoulli(logits=x @ beta + sd * u[group]), obs=y)

    return model


def simulate_logistic(truth, seed, groups=300, visits=10):
    """The data, and each group's intercept."""
    rng, x = np.random.default_rng(seed), np.resize([-1.0, 1.0], (groups, visits)).T
    intercepts = -0.5 + 1.5 * truth.sample(rng, groups)
    return (x, rng.binomial(1, special.expit(x + intercepts))), intercepts


def bulk(truth, points=101):
    """An even grid over the central 98% of a truth, on which to judge a band."""
    u = np.linspace(-20, 20, 8001)
    return np.linspace(*np.interp([0.01, 0.99], truth.cdf(u), u), points)
