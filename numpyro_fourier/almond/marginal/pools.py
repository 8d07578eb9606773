"""Points that serve all units at once: a grid in a plane, and otherwise importance sampling's."""

import math

import numpy as np
from scipy import special, stats
from scipy.stats import qmc

from numpyro_fourier.almond.marginal.placement import Placement
from numpyro_fourier.almond.marginal.places import Grid
from numpyro_fourier.almond.marginal.rules import Rule

_FIRST = 4096  # points, which each level doubles
# How far a grid reaches, in sds of each posterior and of them all. Each level goes further.
_OWN_REACH, _REACH, _FURTHER = 5.0, 7.0, 1.15
_RESOLVED = 0.75  # a normal's sd, in cells, at which the trapezoidal rule is off by 3e-5
_DEGREES = 6  # of the proposal's Student's t, whose tails cover those that a prior may learn
_WANTED = 600  # effective draws that a typical unit may expect of the wide proposal
_NARROW = 1 / 16  # the share of those draws, below which a unit brings its own
_FEWEST_OWN, _MOST_OWN = 16, 256
_THINNEST = 1e-12  # eigenvalue of a correlation matrix, below which rounding may leave it no root
_AT_ONCE = 2**21  # numbers


def size(level: int) -> int:
    return _FIRST * 2**level


def _covariance(units: Placement) -> np.ndarray:
    return np.cov(units.mean.T, ddof=0) + (units.factor @ units.factor.mT).mean(0)


def has_volume(units: Placement) -> bool:
    """A climb may try a prior whose correlation matrix is singular."""
    sd = np.sqrt((covariance := _covariance(units)).diagonal())
    usable = np.isfinite(covariance).all() and sd.all()
    return bool(usable and np.linalg.eigvalsh(covariance / np.outer(sd, sd))[0] > _THINNEST)


def _overall(units: Placement) -> Placement:
    """The mean and covariance of the posteriors' mixture, which are about the prior's."""
    return Placement(units.mean.mean(0)[None], np.linalg.cholesky(_covariance(units))[None])


def _grid(units: Placement, level: int) -> Grid:
    (middle,), (root,) = _overall(units)
    means = np.linalg.solve(root, (units.mean - middle).T).T
    reach = _OWN_REACH * np.linalg.norm(np.linalg.solve(root, units.factor), axis=2)
    ends = np.array(
        [(means - reach).min(0, initial=-_REACH), (means + reach).max(0, initial=_REACH)]
    )
    unit = 2.0  # sds, beyond which the cells widen
    return Grid(
        middle, unit * root, np.arcsinh(ends * _FURTHER**level / unit), math.isqrt(size(level))
    )


def on_grid(units: Placement, level: int) -> Rule:
    grid = _grid(units, level)
    return Rule(grid.places, np.log(grid.volumes(grid.places)))


def grid_resolves(units: Placement, level: int) -> bool:
    """Whether every posterior spreads over enough cells."""
    grid = _grid(units, level)
    cells = np.diff(grid.ends, axis=0) / (grid.count - 1) * np.cosh(grid.scaled(units.mean))
    in_cells = np.linalg.solve(grid.root, units.factor) / cells[..., None]
    return bool(np.linalg.svd(in_cells, compute_uv=False).min() > _RESOLVED)


def _log_t(parts: Placement, x: np.ndarray) -> np.ndarray:
    """For each of these products of Student's t, at each row."""
    standard = (x - parts.mean[:, None]) @ np.linalg.inv(parts.factor).mT
    logs = np.log((1 + standard**2 / _DEGREES).prod(-1))
    peak = x.shape[1] * stats.t.logpdf(0.0, _DEGREES)
    return (peak - parts.log_volume())[:, None] - (_DEGREES + 1) / 2 * logs


def _wide(units: Placement) -> Placement:
    """As ``_overall``, along the axes on which the data say most, and in that order.

    Sobol points are far more even along a few axes than along any mixture of them all.
    """
    (middle,), (root,) = _overall(units)
    means = np.linalg.solve(root, (units.mean - middle).T)
    return Placement(middle[None], (root @ np.linalg.eigh(means @ means.T)[1][:, ::-1])[None])


def _expected(units: Placement, level: int) -> np.ndarray:
    """Each unit's effective draws from the overall proposal, were that level across the unit."""
    volumes = units.log_volume() + units.mean.shape[1] / 2 * math.log(4 * math.pi)
    return size(level) * np.exp(_log_t(_wide(units), units.mean)[0] + volumes)


def draws_resolve(units: Placement, level: int) -> bool:
    return bool(np.median(_expected(units, level)) > _WANTED)


def _standard_t(count: int, dim: int, seed: int) -> np.ndarray:
    points = qmc.Sobol(dim, seed=seed).random_base2(math.ceil(math.log2(count)))[:count]
    return special.stdtrit(_DEGREES, np.clip(points, epsilon := 2.0**-40, 1 - epsilon))


def drawn(units: Placement, level: int) -> Rule:
    """Owen and Zhou's deterministic mixture, of one wide t and one for each of the neediest units.

    Each unit has a run of Sobol points as long as a power of 2, since only those are balanced.
    """
    total, dim, expected = size(level), units.mean.shape[1], _expected(units, level)
    share = total / 2 / max(int((expected < _NARROW * total).sum()), 1)
    each = int(np.clip(2 ** math.floor(math.log2(share)), _FEWEST_OWN, _MOST_OWN))
    needy = np.argsort(expected)[: total // 2 // each]
    counts = np.r_[total - each * len(needy), np.full(len(needy), each)]
    parts = Placement(
        *(np.concatenate([a, b[needy]]) for a, b in zip(_wide(units), units, strict=True))
    )
    part = np.repeat(np.arange(len(counts)), counts)
    x = Placement(parts.mean[part], parts.factor[part]).own(_standard_t(total, dim, level))
    blocks = np.array_split(x, 1 + x.size * len(counts) // _AT_ONCE)
    logs = [special.logsumexp(_log_t(parts, rows), 0, counts[:, None]) for rows in blocks]
    return Rule(x, -np.concatenate(logs))
