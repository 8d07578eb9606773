"""Seeded random-intercept models, awkwardly scaled and started, with their exact maxima.

The maxima come from adaptive quadrature in float64 NumPy. They treat the sd as a signed multiplier
of a standard normal effect, so that a maximum at zero is an ordinary one, with a standard error.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import optimize, special

from problems.exact import Exact
from problems.mixed import effects, positive

FAMILIES = ("logistic", "poisson", "normal")
SIZES = ((5, 8), (20, 4), (50, 6), (200, 3))  # groups, and rows in each
FALSE_BEYOND = 0.3  # standard errors from a maximum
LARGEST_SD = 15.0  # on the link's scale; the nodes resolve no more
NODES = 80


class Data(NamedTuple):
    family: str
    x: np.ndarray  # (groups, rows, covariates)
    y: np.ndarray  # (groups, rows)

    @property
    def args(self):
        groups, rows = self.y.shape
        group = np.repeat(np.arange(groups), rows)
        return self.x.reshape(len(group), -1), group, self.y.ravel(), groups


def model(family):
    def mixed(x, group, y, num_groups):
        beta = numpyro.param("beta", jnp.zeros(x.shape[1]))
        eta = x @ beta + effects("group", num_groups, positive("sd", 1.0), True)[group]
        if family == "normal":
            response = dist.Normal(eta, positive("sigma", 1.0))
        elif family == "poisson":
            response = dist.Poisson(jnp.exp(eta))
        else:
            response = dist.Bernoulli(logits=eta)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", response, obs=y)

    return mixed


def respond(family, rng, eta):
    if family == "normal":
        return rng.normal(eta)
    return rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, special.expit(eta))


def draw(seed):
    """Data and starting values. Seeds that agree modulo 12 share a family and a shape."""
    rng = np.random.default_rng(seed)
    family, shape = FAMILIES[seed % 3], SIZES[seed // 3 % 4]
    plain = rng.standard_normal(shape)
    dummy = rng.permutation(np.arange(plain.size) % 4 == 0).reshape(shape)
    level = rng.uniform(-1, 1)
    if family == "poisson" and rng.random() < 0.4:
        level = rng.uniform(2, 13)
    sd = rng.choice([0.0, 0.3, 0.7, 1.2, 2.0])
    eta = level + rng.normal(0, 0.5) * plain + rng.normal(0, 0.7) * dummy
    y = respond(family, rng, eta + sd * rng.standard_normal((shape[0], 1)))
    if family == "normal":
        y = 10 ** rng.uniform(-3, 4.5) * (y + rng.choice([0, 10, 300]))
    elif rng.random() < 0.15:
        y[dummy] = family == "logistic"
    scale, offset = 10 ** rng.uniform(-3, 4), rng.choice([0, 10 ** rng.uniform(0, 3)])
    x = np.stack([np.ones(shape), scale * (plain + offset), dummy], -1)

    a, b, c = rng.normal(0, 2, 3) * (rng.random() < 0.5)
    start = {"beta": np.array([a - b * offset, b / scale, c]), "sd": 10 ** rng.uniform(-2, 1.3)}
    if family == "normal":
        start["sigma"] = 10 ** rng.uniform(-1, 1)
    return Data(family, x, y), start


def separated(data):
    """Whether the likelihood rises for ever along some direction of the coefficients."""
    if data.family == "normal":
        return False
    x, _, y, _ = data.args
    x = np.linalg.qr(x)[0]
    gains = np.where(y > 0, 1, -1)[:, None] * x
    held = (y > 0) & (data.family == "poisson")  # a positive count has a finite best rate
    zeros = np.zeros(len(y))
    best = optimize.linprog(
        -gains[~held].sum(0), -gains, zeros, gains[held], zeros[held], bounds=(-1, 1)
    )
    return bool(best.fun < -1e-5)


def _row_terms(family, y, eta, sigma):
    """Each row's log density, and its first two derivatives in the linear predictor."""
    if family == "normal":
        r = (y - eta) / sigma
        return -(r**2) / 2 - np.log(sigma * np.sqrt(2 * np.pi)), r / sigma, 0 * r - sigma**-2
    if family == "poisson":
        # About the saturated fit, or counts of 1e6 would cancel most of the digits.
        anchor = np.maximum(y, 1)
        gap = eta - np.log(anchor)
        excess = anchor * np.expm1(gap)
        peak = y * np.log(anchor) - anchor - special.gammaln(y + 1)
        return y * gap - excess + peak, y - anchor - excess, -anchor - excess
    p = special.expit(eta)
    return y * eta - np.logaddexp(0, eta), y - p, p * (p - 1)


def _bisect(too_low, low, high, steps):
    for _ in range(steps):
        middle = (low + high) / 2
        below = too_low(middle)
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return high


def _quadrature(family, x, y, theta):
    """The log-likelihood, gradient and Hessian in (beta, sd) and, if there is one, log sigma."""
    p = x.shape[-1]
    fixed, sd, sigma = x @ theta[:p], theta[p], np.exp(theta[p + 1 :].sum())

    def terms(z):
        return _row_terms(family, y[:, None], fixed[:, None] + sd * z[..., None], sigma)

    def height(z):
        return terms(z)[0].sum(-1) - z**2 / 2

    # The integrand is at least as concave as its prior, so it falls 30 nats within 8 of its mode.
    far, sides = np.full((len(y), 1), 30.0), np.array([-1.0, 1.0])
    mode = _bisect(lambda z: sd * terms(z)[1].sum(-1) > z, -far, far, 26)
    floor = height(mode) - 30
    reach = _bisect(lambda t: height(mode + sides * np.exp(t)) > floor, -12 + 0 * sides, 2.1, 8)
    z = np.linspace(*(mode + sides * np.exp(reach)).T, NODES, axis=1)

    log_density, first, second = terms(z)
    log_joint = log_density.sum(-1) - z**2 / 2
    log_sums = special.logsumexp(log_joint, axis=1, keepdims=True)
    weight = np.exp(log_joint - log_sums)
    value = np.sum(log_sums[:, 0] + np.log((z[:, 1] - z[:, 0]) / np.sqrt(2 * np.pi)))

    # Louis's identity: the mean Hessian given the effect, plus the covariance of the score.
    design = np.empty((*first.shape, p + 1))
    design[..., :p], design[..., p] = x[:, None], z[..., None]
    score = np.einsum("gnr,gnri->gni", first, design)
    flat = design.reshape(-1, p + 1)
    hessian = flat.T @ (flat * (weight[..., None] * second).reshape(-1, 1))
    if family == "normal":
        squares = ((first * sigma) ** 2).sum(-1, keepdims=True)
        edge = -2 * np.einsum("gn,gni->i", weight, np.concatenate([score, squares], -1))
        hessian = np.pad(hessian, (0, 1))
        hessian[-1] = hessian[:, -1] = edge
        score = np.concatenate([score, squares - y.shape[1]], -1)
    mean = np.einsum("gn,gni->gi", weight, score)
    spread = ((score - mean[:, None]) * np.sqrt(weight)[..., None]).reshape(-1, len(theta))
    return value, mean.sum(0), hessian + spread.T @ spread


def maximum(data, near=None):
    """The maximum uphill of the params ``near``, or of least squares. None if there is none."""
    family, (x, _, y, _) = data.family, data.args
    p = x.shape[1]
    unit = y.std() if family == "normal" else 1.0
    white, root = np.linalg.qr(x)
    white, root = white * np.sqrt(len(y)), root / np.sqrt(len(y)) / unit
    if near is None:
        links = {"normal": y / unit, "poisson": np.log(np.abs(y) + 0.5), "logistic": 4 * y - 2}
        theta = np.r_[white.T @ links[family] / len(y), 0.7, [-0.3] * (family == "normal")]
    else:
        # At an sd of exactly zero the gradient vanishes, be it a maximum or not.
        log_sigma = [np.log(float(near["sigma"]) / unit)] if family == "normal" else []
        beta, sd = np.asarray(near["beta"], float), float(near["sd"])
        theta = np.r_[root @ beta, max(sd / unit, 0.01), log_sigma]
    problem = family, white.reshape(data.x.shape), data.y / unit

    with np.errstate(all="ignore"):
        value, gradient, hessian = _quadrature(*problem, theta)
        for _ in range(100):
            if abs(theta[p]) > LARGEST_SD or not np.isfinite(hessian).all():
                return None
            curvature, axes = np.linalg.eigh(-hessian)
            step = axes @ (axes.T @ gradient / np.abs(curvature))
            if curvature[0] > 0 and step @ gradient < 1e-6:
                break
            step /= max(1, np.abs(step).max() / 2)
            for _ in range(30):
                if (trial := _quadrature(*problem, theta + step))[0] > value:
                    break
                step /= 2
            else:
                return None
            theta, (value, gradient, hessian) = theta + step, trial
        else:
            return None

    theta, covariance, back = theta + step, np.linalg.inv(-hessian), np.linalg.inv(root)
    estimates = {"beta": back @ theta[:p], "sd": unit * abs(theta[p])}
    errors = {
        "beta": np.sqrt(np.diag(back @ covariance[:p, :p] @ back.T)),
        "sd": unit * np.sqrt(covariance[p, p]),
    }
    if family == "normal":
        estimates["sigma"] = unit * np.exp(theta[-1])
        errors["sigma"] = estimates["sigma"] * np.sqrt(covariance[-1, -1])
    return Exact(estimates, errors, value - len(y) * np.log(unit))


def kind(data):
    """One of regular, boundary (an sd of zero), separated, and runaway (an sd beyond the nodes)."""
    if separated(data):
        return "separated"
    if (exact := maximum(data)) is None:
        return "runaway"
    return "boundary" if exact.estimates["sd"] < 1e-3 * exact.errors["sd"] else "regular"


def miss(data, params):
    """Standard errors from ``params`` to the maximum uphill of them, or inf if there is none."""
    exact = None if separated(data) else maximum(data, params)
    return np.inf if exact is None else exact.misses(params).max()
