"""Nodes and weights for integrating a function that is roughly a standard normal's density."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special, stats
from scipy.stats import qmc

HERMITE = (3, 5, 7, 11, 15, 21)  # nodes on each axis; past these a trapezoidal rule does better
_FIRST_TRAPEZOID, _FIRST_IN_A_PLANE = 32, 24  # nodes on each axis
_REACH = 0.25  # standard deviations for each node, so that a finer rule also sees further tails
_LEAST_REACH = 6.5  # beyond which a normal's tails are lost in the rule's other errors
_FIRST_POINTS, _GROWTH = 128, 4
_DEGREES = 5  # of the proposal, a Student's t, and more in many dimensions, where tails cost more


class Rule(NamedTuple):
    """The integral of f is about ``sum(exp(log_weights) * f(nodes))``."""

    nodes: np.ndarray  # (n, dim)
    log_weights: np.ndarray


def quadrature_size(level: int, dim: int, gradual: bool = False) -> int:
    """In a plane, ``gradual`` levels double the whole count, and not that on each axis.

    Two such levels are too alike to show the error at a kink, so they are for smooth integrands.
    """
    beyond = level - len(HERMITE)
    if beyond < 0:
        return HERMITE[level] ** dim
    if gradual:
        return round(_FIRST_IN_A_PLANE * 2 ** (beyond / 2)) ** 2
    return (_FIRST_TRAPEZOID * 2**beyond) ** dim


@functools.lru_cache(32)
def quadrature(level: int, dim: int, gradual: bool = False) -> Rule:
    """A product of Gauss-Hermite rules, or at higher levels of trapezoidal ones on a sinh scale.

    Those suit tails that are not normal, kinks, and several modes.
    """
    count = round(quadrature_size(level, dim, gradual) ** (1 / dim))
    if level < len(HERMITE):
        x, weights = np.polynomial.hermite_e.hermegauss(count)
        logs = np.log(weights) + x**2 / 2
    else:
        t, spacing = np.linspace(-1, 1, count, retstep=True)
        end = math.asinh(max(_REACH * count, _LEAST_REACH) / 2)
        x, logs = 2 * np.sinh(end * t), np.log(2 * end * spacing * np.cosh(end * t))
    index = np.indices((count,) * dim).reshape(dim, -1).T
    return Rule(x[index], logs[index].sum(1))


def importance_size(level: int, dim: int) -> int:
    return _FIRST_POINTS * _GROWTH**level


@functools.lru_cache(8)
def importance(level: int, dim: int) -> Rule:
    """Antithetic draws of a spherical t, from Sobol points that each level scrambles afresh."""
    half, degrees = importance_size(level, dim) // 2, _DEGREES + 2 * dim
    points = qmc.Sobol(dim + 1, seed=level).random(half)
    # Units share the radii, so these are spaced evenly: noise in them would not average out.
    ranks = (np.argsort(np.argsort(points[:, 0])) + 0.5) / half
    squares = dim * stats.f.ppf(ranks, dim, degrees)
    x = special.ndtri(np.clip(points[:, 1:], epsilon := 2.0**-40, 1 - epsilon))
    x *= np.sqrt(squares / (x**2).sum(1))[:, None]
    logs = (degrees + dim) / 2 * np.log1p(squares / degrees)
    logs -= special.logsumexp(logs - squares / 2) - dim / 2 * math.log(2 * math.pi) + math.log(2)
    return Rule(np.concatenate([x, -x]), np.tile(logs, 2))
