"""Probabilities that have rounded to 0 or 1, where NumPyro clamps them and no gradient is left."""

import math

import numpy as np

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.sites import Params, Sites

_SHIFTS = np.outer([-1.0, 1.0], 2.0 ** np.arange(7)).ravel()  # of one param, on a link's scale
_MOST_PARAMS, _ROUNDS = 64, 4


def _floor() -> float:
    """The log probability below which its complement's rounding makes a staircase of it."""
    return math.log(1e3 * epsilon())


def levelled(sites: Sites, terms: Params, slopes: Params) -> tuple[Params, Params]:
    """With those staircases made level, so that they do not pass for jumps in the model."""
    low = {site.name: terms[site.name] < _floor() for site in sites.samples if site.probabilities}
    low = {name: x & np.isfinite(terms[name]) for name, x in low.items()}
    return (
        terms | {name: np.where(x, _floor(), terms[name]) for name, x in low.items()},
        slopes | {name: np.where(x, 0.0, slopes[name]) for name, x in low.items()},
    )


def unsaturated(programs: Programs, theta: np.ndarray, free: np.ndarray) -> np.ndarray:
    """A start from which every row has a gradient, if moving a few params alone gives one."""
    names = [site.name for site in programs.sites.samples if site.probabilities]
    if not (names and free.any()):
        return theta
    programs.start_compiling()
    probe, places = Probe(programs, theta), np.flatnonzero(free)[:_MOST_PARAMS]
    z, along = probe.draw(theta), probe.nudged(0 * theta, 1.0)[None]
    moves = np.concatenate(_SHIFTS[:, None, None] * (np.arange(len(theta)) == places[:, None]))
    for _ in range(_ROUNDS):
        here, slopes = programs.curvature(theta, z, along, {n: 0 * x for n, x in z.items()})
        if not any(((here.terms[n] < _floor()) & (slopes.terms[n] == 0)).any() for n in names):
            break
        rows = {n: np.broadcast_to(x, (len(moves), *x.shape[1:])) for n, x in z.items()}
        totals = programs.evaluate(theta + moves, rows, len(moves), reduce=lambda x: x.total)
        totals = np.where(np.isfinite(totals), totals, -np.inf)
        if not totals.max() > here.total[0] + 1:
            break
        theta = theta + moves[totals.argmax()]
    return theta
