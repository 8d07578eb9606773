"""Seeded models of many kinds, in any units, each with a likelihood that does not use the package.

Params start at 0 and scales at 1, as users start them. The likelihoods need float64.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy import special, stats
from numpyro.distributions import constraints

import numpyro_fourier as nf
from problems.mixed import positive

REAL, POSITIVE, SHARE, CORRELATION = (-np.inf, np.inf), (0, np.inf), (0, 1), (-1, 1)
GROUPS, ROWS = 30, 6
_GRID = np.linspace(-7, 7, 201)


class Truth(NamedTuple):
    value: np.ndarray
    unit: np.ndarray = 1.0  # a typical size
    range: tuple = REAL


class Kind(NamedTuple):
    model: Callable
    draw: Callable  # from a generator to the arguments, and each param's `Truth`
    log_likelihood: Callable  # of the params and the arguments


def _unit(rng):
    return 10 ** rng.uniform(-6, 9)


def _scale(value, unit=1.0):
    return Truth(value * unit, unit, POSITIVE)


def _vector(name, size):
    return numpyro.param(name, np.zeros(size))


def _normal(residuals, covariance):
    zero = jnp.zeros(len(covariance))
    return stats.multivariate_normal.logpdf(residuals, zero, covariance).sum()


class Family(NamedTuple):
    distribution: Callable  # for the model: of the linear predictor and the limits of censoring
    draw: Callable  # of a generator, the predictor and the params
    log_density: Callable  # of the params, the data, the predictor and the flags of censoring
    params: dict = {}
    has_units: bool = False  # so that their logarithm adds to the intercept
    exposure: bool = False
    censored: bool = False


_INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: 1 - jnp.exp(-jnp.exp(eta)),
}


def _binary(link):
    def log_density(p, y, eta, _):
        chance = jnp.clip(_INVERSE_LINKS[link](eta), 1e-15, 1 - 1e-15)
        return jnp.where(y, jnp.log(chance), jnp.log1p(-chance))

    return Family(
        lambda eta, _: dist.Bernoulli(_INVERSE_LINKS[link](eta)),
        lambda rng, eta, p: rng.binomial(1, _INVERSE_LINKS[link](eta)),
        log_density,
        exposure=link == "cloglog",
    )


def _ordinal(link):
    """Four categories. The first cut is at 0, since the predictor has an intercept."""

    def chances(eta, gaps):
        below = _INVERSE_LINKS[link](jnp.append(0.0, jnp.cumsum(gaps)) - eta[..., None])
        return jnp.diff(below, prepend=0.0, append=1.0)

    def distribution(eta, _):
        gaps = positive("gaps", np.ones(2))
        if link == "logit":
            return dist.OrderedLogistic(eta, jnp.append(0.0, jnp.cumsum(gaps)))
        return dist.Categorical(chances(eta, gaps))

    def draw(rng, eta, p):
        return (np.cumsum(chances(eta, p["gaps"]), -1) < rng.random(eta.shape)[..., None]).sum(-1)

    def log_density(p, y, eta, _):
        return jnp.log((chances(eta, p["gaps"]) * jax.nn.one_hot(y, 4)).sum(-1) + 1e-300)

    return Family(distribution, draw, log_density, {"gaps": _scale(np.array([0.7, 0.9]))})


def _beta(link):
    def shapes(eta, k):
        mean = jnp.clip(_INVERSE_LINKS[link](eta), 1e-12, 1 - 1e-12)
        return k * mean, k * (1 - mean)

    def log_density(p, y, eta, _):
        a, b = shapes(eta, p["k"])
        constant = special.gammaln(a + b) - special.gammaln(a) - special.gammaln(b)
        return constant + (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y)

    return Family(
        lambda eta, _: dist.Beta(*shapes(eta, positive("k", 1.0))),
        lambda rng, eta, p: np.clip(rng.beta(*shapes(eta, p["k"])), 1e-9, 1 - 1e-9),
        log_density,
        {"k": _scale(8.0)},
    )


def _negative_binomial(y, k, mean):
    ways = special.gammaln(y + k) - special.gammaln(k) - special.gammaln(y + 1.0)
    return ways - k * jnp.log1p(mean / k) - y * jnp.log1p(k / mean)


def _poisson(y, eta):
    return y * eta - jnp.exp(eta) - special.gammaln(y + 1.0)


def _gamma(y, k, rate):
    return k * jnp.log(rate * y) - rate * y - jnp.log(y) - special.gammaln(k)


def _weibull(p, y, eta, censored):
    z = p["k"] * (jnp.log(y) - eta)
    return jnp.where(censored, 0.0, z + jnp.log(p["k"] / y)) - jnp.exp(z)


def _log_normal(p, y, eta, censored):
    z = (jnp.log(y) - eta) / p["s"]
    return jnp.where(censored, special.log_ndtr(-z), stats.norm.logpdf(z) - jnp.log(p["s"] * y))


FAMILIES = {
    **{f"binary, {link}": _binary(link) for link in _INVERSE_LINKS},
    **{f"ordinal, {link}": _ordinal(link) for link in ("logit", "probit")},
    **{f"beta, {link}": _beta(link) for link in ("logit", "probit")},
    "negative binomial": Family(
        lambda eta, _: dist.NegativeBinomial2(jnp.exp(eta), positive("k", 1.0)),
        lambda rng, eta, p: rng.poisson(rng.gamma(p["k"], np.exp(eta) / p["k"])),
        lambda p, y, eta, _: _negative_binomial(y, p["k"], jnp.exp(eta)),
        {"k": _scale(1.0)},
        exposure=True,
    ),
    "zero-inflated": Family(
        lambda eta, _: dist.ZeroInflatedPoisson(
            numpyro.param("gate", 0.5, constraint=constraints.unit_interval), jnp.exp(eta)
        ),
        lambda rng, eta, p: rng.poisson(np.exp(eta)) * (rng.random(eta.shape) > p["gate"]),
        lambda p, y, eta, _: jnp.log(
            p["gate"] * (y == 0) + (1 - p["gate"]) * jnp.exp(_poisson(y, eta)) + 1e-300
        ),
        {"gate": Truth(0.05, 0.1, SHARE)},
        exposure=True,
    ),
    "gamma, log": Family(
        lambda eta, _: dist.Gamma(k := positive("k", 1.0), k * jnp.exp(-eta)),
        lambda rng, eta, p: rng.gamma(p["k"], np.exp(eta) / p["k"]),
        lambda p, y, eta, _: _gamma(y, p["k"], p["k"] * jnp.exp(-eta)),
        {"k": _scale(3.0)},
        has_units=True,
    ),
    "censored Weibull": Family(
        lambda eta, flags: nf.censored(dist.Weibull(jnp.exp(eta), positive("k", 1.0)), flags),
        lambda rng, eta, p: np.exp(eta) * rng.weibull(p["k"], eta.shape),
        _weibull,
        {"k": _scale(1.5)},
        has_units=True,
        censored=True,
    ),
    "censored log-normal": Family(
        lambda eta, flags: nf.censored(dist.LogNormal(eta, positive("s", 1.0)), flags),
        lambda rng, eta, p: rng.lognormal(eta, p["s"]),
        _log_normal,
        {"s": _scale(0.8)},
        has_units=True,
        censored=True,
    ),
}


def _regression(family, mixed):
    """On one covariate and an offset, and if ``mixed`` with a normal intercept for each group."""

    def model(x, offset, flags, y):
        b = _vector("b", 2)
        eta = b[0] + b[1] * x + offset
        if mixed:
            with numpyro.plate("groups", GROUPS):
                eta = eta + numpyro.sample("u", dist.Normal(0, positive("sd", 1.0)))
        numpyro.sample("y", family.distribution(eta, flags), obs=y)

    def draw(rng):
        unit, outcome, sd = _unit(rng), _unit(rng), rng.choice([0.1, 0.4, 0.7])
        x = rng.normal(rng.choice([0, 3]), 1, (ROWS, GROUPS))
        offset = family.exposure * np.log(outcome * rng.uniform(0.5, 2, x.shape))
        level = (family.has_units - family.exposure) * np.log(outcome)
        slope = rng.uniform(-0.5, 0.5)
        b = np.array([level + rng.uniform(-0.3, 0.7) - slope * x.mean(), slope])
        eta = b[0] + b[1] * x + offset + mixed * sd * rng.standard_normal(GROUPS)
        y = np.asarray(family.draw(rng, eta, {n: x.value for n, x in family.params.items()}))
        limit = np.quantile(y, 0.7) if family.censored else y.max()
        truth = {"b": Truth(b / [1, unit], np.array([1, 1 / unit])), **family.params}
        args = (unit * x, offset, y > limit, np.minimum(y, limit))
        return args, truth | ({"sd": _scale(sd)} if mixed else {})

    def log_likelihood(p, x, offset, flags, y):
        eta = p["b"][0] + p["b"][1] * x + offset
        if not mixed:
            return family.log_density(p, y, eta, flags).sum()
        given = family.log_density(p, y, eta + p["sd"] * _GRID[:, None, None], flags).sum(1)
        weights = stats.norm.logpdf(_GRID) + np.log(_GRID[1] - _GRID[0])
        return special.logsumexp(given + weights[:, None], 0).sum()

    return Kind(model, draw, log_likelihood)


def _inverse_link():
    def model(x, y):
        b, k = numpyro.param("b", np.array([1.0, 0.0])), positive("k", 1.0)
        numpyro.sample("y", dist.Gamma(k, k * (b[0] + b[1] * x)), obs=y)

    def draw(rng):
        unit, outcome, x = _unit(rng), _unit(rng), rng.random(150)
        units = np.array([1, 1 / unit]) / outcome
        args = (unit * x, outcome * rng.gamma(4, 1 / (4 * (1 + x))))
        return args, {"b": Truth(units, units), "k": _scale(4.0)}

    def log_likelihood(p, x, y):
        return _gamma(y, p["k"], p["k"] * (p["b"][0] + p["b"][1] * x)).sum()

    return Kind(model, draw, log_likelihood)


def _slopes(centred):
    """The true slopes do not vary, so that most maxima are singular."""

    def model(t, y):
        b, sd, s = _vector("b", 2), positive("sd", np.ones(2)), positive("s", 1.0)
        root = sd[:, None] * numpyro.param("L", np.eye(2), constraint=constraints.corr_cholesky)
        with numpyro.plate("groups", GROUPS):
            if centred:
                u = numpyro.sample("u", dist.MultivariateNormal(b, scale_tril=root))
            else:
                u = b + numpyro.sample("u", dist.Normal(np.zeros(2)).to_event(1)) @ root.T
        numpyro.sample("y", dist.Normal(u[:, :1] + u[:, 1:] * t, s), obs=y)

    def draw(rng):
        unit, outcome, t = _unit(rng), _unit(rng), np.arange(ROWS)
        y = 1 + 0.5 * t + rng.normal(size=(GROUPS, 1)) + rng.normal(size=(GROUPS, ROWS))
        units = np.array([outcome, outcome / unit])
        return (unit * t, outcome * y), {
            "b": Truth([1, 0.5] * units, units),
            "sd": _scale(np.array([1, 0.1]), units),
            "s": _scale(1.0, outcome),
            "L": Truth(0.0, 1.0, CORRELATION),
        }

    def log_likelihood(p, t, y):
        z = jnp.stack([t**0, t], 1) * p["sd"]
        covariance = z @ jnp.array([[1, p["L"]], [p["L"], 1]]) @ z.T + p["s"] ** 2 * jnp.eye(ROWS)
        return _normal(y - p["b"][0] - p["b"][1] * t, covariance)

    return Kind(model, draw, log_likelihood)


def _crossed():
    def model(y):
        sd, total = positive("sd", np.ones(2)), numpyro.param("mean", 0.0)
        for k, shape in enumerate([(12, 1), (8,)]):
            total = total + numpyro.sample(f"u{k}", dist.Normal(np.zeros(shape), sd[k]))
        numpyro.sample("y", dist.Normal(total, positive("s", 1.0)), obs=y)

    def draw(rng):
        unit, sd = _unit(rng), rng.choice([0.1, 0.5, 2.0], 2)
        y = rng.normal(5 + rng.normal(0, sd[0], (12, 1)) + rng.normal(0, sd[1], 8))
        truth = {"mean": Truth(5 * unit, unit), "sd": _scale(sd, unit), "s": _scale(1.0, unit)}
        return (unit * y,), truth

    def log_likelihood(p, y):
        same = np.array(
            [np.kron(np.eye(12), np.ones((8, 8))), np.kron(np.ones((12, 12)), np.eye(8))]
        )
        covariance = jnp.tensordot(p["sd"] ** 2, same, 1) + p["s"] ** 2 * np.eye(96)
        return _normal(y.ravel() - p["mean"], covariance)

    return Kind(model, draw, log_likelihood)


def _curve():
    """Michaelis and Menten's, with a top for each group."""

    def model(t, y):
        with numpyro.plate("groups", GROUPS):
            top = numpyro.sample("u", dist.Normal(numpyro.param("top", 0.0), positive("sd", 1.0)))
        mean = top[:, None] * t / (positive("half", 1.0) + t)
        numpyro.sample("y", dist.Normal(mean, positive("s", 1.0)), obs=y)

    def draw(rng):
        unit, outcome, t = _unit(rng), _unit(rng), 2.0 ** np.arange(ROWS)
        y = rng.normal(rng.normal(10, 2, (GROUPS, 1)) * t / (5 + t))
        scales = {"sd": _scale(2.0, outcome), "half": _scale(5.0, unit), "s": _scale(1.0, outcome)}
        return (unit * t, outcome * y), {"top": Truth(10 * outcome, outcome), **scales}

    def log_likelihood(p, t, y):
        shape = t / (p["half"] + t)
        covariance = p["sd"] ** 2 * jnp.outer(shape, shape) + p["s"] ** 2 * np.eye(ROWS)
        return _normal(y - p["top"] * shape, covariance)

    return Kind(model, draw, log_likelihood)


def _errors_in_variables():
    def model(error, w, y):
        b, s = _vector("b", 2), positive("s", 1.0)
        with numpyro.plate("rows", 200):
            x = numpyro.sample("x", dist.Normal(numpyro.param("mean", 0.0), positive("sd", 1.0)))
            numpyro.sample("w", dist.Normal(x, error), obs=w)
            numpyro.sample("y", dist.Normal(b[0] + b[1] * x, s), obs=y)

    def draw(rng):
        unit, outcome, x = _unit(rng), _unit(rng), rng.normal(5, 1, 200)
        units = np.array([outcome, outcome / unit])
        args = (np.array(0.6 * unit), unit * rng.normal(x, 0.6), outcome * rng.normal(1 + x))
        scales = {"sd": _scale(1.0, unit), "s": _scale(1.0, outcome)}
        return args, {"b": Truth(units, units), "mean": Truth(5 * unit, unit), **scales}

    def log_likelihood(p, error, w, y):
        a, b, total = *p["b"], p["sd"] ** 2 + error**2
        share = p["sd"] ** 2 / total
        mean = a + b * (p["mean"] + share * (w - p["mean"]))
        given = stats.norm.logpdf(y, mean, jnp.sqrt(p["s"] ** 2 + share * (b * error) ** 2))
        return (stats.norm.logpdf(w, p["mean"], jnp.sqrt(total)) + given).sum()

    return Kind(model, draw, log_likelihood)


def _factor():
    """Its first residual variance is often estimated at zero."""
    loadings = np.array([0.95, 0.6, 0.5, 0.4])

    def model(y):
        mean, slopes = _vector("mean", 4), numpyro.param("loadings", np.ones(4))
        s = positive("s", np.ones(4))
        with numpyro.plate("rows", 100):
            u = numpyro.sample("u", dist.Normal())
            numpyro.sample("y", dist.Normal(mean + u[:, None] * slopes, s).to_event(1), obs=y)

    def draw(rng):
        unit, s = _unit(rng), np.sqrt(1 - loadings**2)
        y = rng.normal(3 + rng.normal(size=(100, 1)) * loadings, s)
        truth = {
            "mean": Truth(np.full(4, 3 * unit), unit),
            "loadings": Truth(loadings * unit, unit),
        }
        return (unit * y,), truth | {"s": _scale(s, unit)}

    def log_likelihood(p, y):
        covariance = jnp.outer(p["loadings"], p["loadings"]) + jnp.diag(p["s"] ** 2)
        return _normal(y - p["mean"], covariance)

    return Kind(model, draw, log_likelihood)


def _mixture():
    """Of two normal effects, which start as one."""

    def model(y):
        w = numpyro.param("w", 0.5, constraint=constraints.unit_interval)
        parts = dist.Normal(_vector("means", 2), positive("sd", 1.0))
        prior = dist.MixtureSameFamily(dist.Categorical(jnp.array([w, 1 - w])), parts)
        with numpyro.plate("groups", 80):
            u = numpyro.sample("u", prior)
        numpyro.sample("y", dist.Normal(u[:, None], positive("s", 1.0)), obs=y)

    def draw(rng):
        unit, means = _unit(rng), np.array([-2, 1.5])
        y = rng.normal(rng.normal(rng.choice(means, (80, 1)), 0.6), 1, (80, ROWS))
        truth = {"means": Truth(means * unit, unit), "w": Truth(0.5, 0.1, SHARE)}
        return (unit * y,), truth | {"sd": _scale(0.6, unit), "s": _scale(1.0, unit)}

    def log_likelihood(p, y):
        covariance = p["sd"] ** 2 + p["s"] ** 2 * jnp.eye(ROWS)
        one, other = (
            stats.multivariate_normal.logpdf(y - mean, np.zeros(ROWS), covariance)
            for mean in p["means"]
        )
        return jnp.logaddexp(jnp.log(p["w"]) + one, jnp.log1p(-p["w"]) + other).sum()

    return Kind(model, draw, log_likelihood)


def _autoregression(size=100):
    """Stationary but near a unit root, and seen through noise."""

    def model(y):
        phi = numpyro.param("phi", 0.0, constraint=constraints.interval(-1, 1))
        sd, x = positive("sd", 1.0), numpyro.sample("x", dist.Normal(np.zeros(size)).mask(False))
        numpyro.factor("first", dist.Normal(0, sd / jnp.sqrt(1 - phi**2)).log_prob(x[0]))
        numpyro.factor("later", dist.Normal(phi * x[:-1], sd).log_prob(x[1:]))
        numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0) + x, positive("s", 1.0)), obs=y)

    def covariance(phi, sd, s):
        powers = jnp.cumprod(jnp.append(1.0, jnp.full(size - 1, phi)))
        lags = abs(np.arange(size) - np.arange(size)[:, None])
        return sd**2 / (1 - phi**2) * powers[lags] + s**2 * np.eye(size)

    def draw(rng):
        unit, phi = _unit(rng), rng.choice([0.9, 0.97, 0.995])
        y = 5 + np.linalg.cholesky(covariance(phi, 1.0, 1.0)) @ rng.standard_normal(size)
        truth = {"mean": Truth(5 * unit, unit), "phi": Truth(phi, 0.1, (-0.99999, 0.99999))}
        return (unit * y,), truth | {"sd": _scale(1.0, unit), "s": _scale(1.0, unit)}

    def log_likelihood(p, y):
        return _normal(y - p["mean"], covariance(p["phi"], p["sd"], p["s"]))

    return Kind(model, draw, log_likelihood)


def _beta_latents():
    def model(y):
        with numpyro.plate("rows", 150):
            u = numpyro.sample("u", dist.Beta(positive("a", 1.0), positive("b", 1.0)))
            numpyro.sample("y", dist.Binomial(20, u), obs=y)

    def draw(rng):
        a, b = rng.permutation([rng.choice([0.1, 1.0]), rng.choice([0.06, 0.1, 0.3])])
        return (rng.binomial(20, rng.beta(a, b, 150)),), {"a": _scale(1, a), "b": _scale(1, b)}

    def log_likelihood(p, y):
        def ways(a, count):
            return special.gammaln(a + count) - special.gammaln(a) - special.gammaln(count + 1.0)

        return (ways(p["a"], y) + ways(p["b"], 20 - y) - ways(p["a"] + p["b"], 20)).sum()

    return Kind(model, draw, log_likelihood)


def _gamma_latents():
    def model(exposure, y):
        with numpyro.plate("rows", 150):
            u = numpyro.sample("u", dist.Gamma(positive("k", 1.0), positive("rate", 1.0)))
            numpyro.sample("y", dist.Poisson(u * exposure), obs=y)

    def draw(rng):
        unit, k, exposure = _unit(rng), rng.choice([0.1, 0.3]), rng.uniform(5, 20, 150)
        y = rng.poisson(exposure * rng.gamma(k, 1, 150))
        return (unit * exposure, y), {"k": _scale(1, k), "rate": _scale(1.0, unit)}

    def log_likelihood(p, exposure, y):
        return _negative_binomial(y, p["k"], exposure * p["k"] / p["rate"]).sum()

    return Kind(model, draw, log_likelihood)


KINDS = {
    **{
        f"no latents: {name}": _regression(FAMILIES[name], False)
        for name in ("binary, logit", "negative binomial")
    },
    "no latents: gamma, inverse": _inverse_link(),
    **{name: _regression(x, True) for name, x in FAMILIES.items() if name != "binary, logit"},
    "correlated slopes, centred": _slopes(True),
    "correlated slopes, non-centred": _slopes(False),
    "crossed effects": _crossed(),
    "nonlinear curve": _curve(),
    "errors in variables": _errors_in_variables(),
    "factor model": _factor(),
    "mixture": _mixture(),
    "AR(1) with noise": _autoregression(),
    "beta latents": _beta_latents(),
    "gamma latents": _gamma_latents(),
}


@functools.cache
def draw(seed):
    """The name of a kind, its arguments and its truth. Seeds go through the kinds in turn."""
    name = list(KINDS)[seed % len(KINDS)]
    with jax.enable_x64(True):
        return name, *KINDS[name].draw(np.random.default_rng(seed))
