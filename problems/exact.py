"""Exact marginal likelihoods, and their maxima."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats


class Exact(NamedTuple):
    estimates: dict
    errors: dict
    log_likelihood: float

    def misses(self, params):
        """Each estimate's distance from the exact one, in standard errors."""
        gaps = [(np.asarray(params[n]) - x) / self.errors[n] for n, x in self.estimates.items()]
        return np.abs(np.hstack(gaps))

    def error_ratios(self, errors):
        return np.hstack([np.asarray(errors[name]) / x for name, x in self.errors.items()])


def maximise(log_likelihood, **start):
    """The maximum of ``log_likelihood(**params)`` near ``start``, with standard errors."""
    cuts = np.cumsum([np.size(x) for x in start.values()])[:-1]

    def named(x):
        pieces = zip(start.items(), np.split(x, cuts), strict=True)
        return {name: piece.reshape(np.shape(like)) for (name, like), piece in pieces}

    def loss(x):
        with np.errstate(all="ignore"):
            return np.nan_to_num(-np.sum(log_likelihood(**named(x))), nan=1e12, posinf=1e12)

    x = np.hstack([np.ravel(x) for x in start.values()]).astype(float)
    x = optimize.minimize(loss, x, method="Nelder-Mead", options={"maxfev": 300}).x
    x = optimize.minimize(loss, x, method="BFGS", jac="3-point").x
    h = 2e-3 * np.eye(len(x))
    hessian = [
        [loss(x + a + b) - loss(x + a - b) - loss(x - a + b) + loss(x - a - b) for a in h]
        for b in h
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(np.array(hessian) / 4e-3**2)))
    return Exact(named(x), named(errors), -loss(x))


def normal(y, mean, covariance):
    """The log density of one multivariate normal observation."""
    root = np.linalg.cholesky(covariance)
    white = np.linalg.solve(root, y - mean)
    return np.sum(stats.norm.logpdf(white)) - np.log(np.diag(root)).sum()


def same(labels):
    """The matrix that is 1 where two rows share a label."""
    return (labels[:, None] == labels).astype(float)


def integrate(log_integrand, low, high, points=400):
    """The log integral of ``exp(log_integrand(u))`` by the midpoint rule. u is a column."""
    u = low + (high - low) * (np.arange(points)[:, None] + 0.5) / points
    return special.logsumexp(log_integrand(u), axis=0) + np.log((high - low) / points)


def hidden_markov(y, transition, means):
    """The forward algorithm, for unit-variance normal emissions and a chain that leaves state 0."""
    belief, total = np.array([1.0, 0.0]), 0.0
    for value in y:
        belief = belief @ transition * stats.norm.pdf(value, means)
        total += np.log(belief.sum())
        belief /= belief.sum()
    return total
