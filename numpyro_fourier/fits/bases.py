"""The base distributions among which a fit chooses, evaluated in float64 on the link scale."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms
from scipy.special import expit, logit, ndtr, ndtri

from numpyro_fourier.density.bases import ClosedDistribution
from numpyro_fourier.fits.supports import Support
from numpyro_fourier.fits.warps import (
    OddsTransform,
    SinhTransform,
    SkewTransform,
    sinh_log_slope,
    sinh_unwarped,
    sinh_warped,
    skew_log_slope,
    skewed,
    unskewed,
)

Pair = tuple[np.ndarray, np.ndarray]


def _normal(z: np.ndarray) -> Pair:
    return ndtr(z), -0.5 * (z * z + np.log(2 * np.pi))


def _logistic(z: np.ndarray) -> Pair:
    size = np.abs(z)
    return expit(z), -size - 2 * np.log1p(np.exp(-size))


def _log_exponential(z: np.ndarray) -> Pair:
    y = np.exp(np.minimum(z, 300.0))
    return -np.expm1(-y), z - y


class _Shape(NamedTuple):
    """A standard distribution. ``slopes(z, cdf, log_density)`` differentiates its log density."""

    evaluate: Callable[[np.ndarray], Pair]
    slopes: Callable[..., tuple]
    quantile: Callable[[np.ndarray], np.ndarray]
    sd: float


_SHAPES = {
    "normal": _Shape(_normal, lambda z, cdf, log: (-z, -1.0), ndtri, 1.0),
    "logistic": _Shape(
        _logistic, lambda z, cdf, log: (1 - 2 * cdf, -2 * np.exp(log)), logit, np.pi / np.sqrt(3)
    ),
    "weibull": _Shape(
        _log_exponential,
        lambda z, cdf, log: (1 + log - z, log - z),
        lambda q: np.log(-np.log1p(-q)),
        np.pi / np.sqrt(6),
    ),
}

# Each of location, log scale, skew and log tail weight has a hyperbolic secant prior of this
# width. On a log scale that is the half-Cauchy, which keeps a scale off its boundary at zero.
_PRIOR_WIDTHS = np.array([2.0, 1.0, 1.0, 1.0])
_TYPICAL_TAIL = 0.5
_STEP = 1e-4
# An end of an interval takes the density at this share of its width, or of the mass, from the end.
_SLIVER = 1e-4


@functools.cache
def _stencil(size: int) -> np.ndarray:
    """Moves for ``_differences``, a column each: none, up, down, then up in each pair."""
    moves, (i, j) = _STEP * np.eye(size), np.triu_indices(size, 1)
    return np.vstack([np.zeros(size), moves, -moves, moves[i] + moves[j]]).T


def _differences(f: np.ndarray, size: int) -> Pair:
    """First derivatives to 1e-8, which alone set the optimum, and second derivatives to 1e-4."""
    here, up, down = f[0], f[1 : 1 + size], f[1 + size : 1 + 2 * size]
    second = np.empty((size, size, f.shape[1]))
    second[range(size), range(size)] = up - 2 * here + down
    for both, (i, j) in zip(f[1 + 2 * size :], combinations(range(size), 2), strict=True):
        second[i, j] = second[j, i] = both - up[i] - up[j] + here
    return (up - down) / (2 * _STEP), second / _STEP**2


@dataclass(frozen=True)
class Frame:
    """The rough position and size of a variable on the link scale, which remove its units.

    ``floor`` is the smallest standard deviation that the data could tell from zero.
    """

    centre: float
    spread: float
    floor: float = 0.0


@dataclass(frozen=True)
class Base:
    """A family of distributions for the link t, with ``size`` parameters.

    The first is the location and the second the log scale. A third skews the distribution, and a
    fourth makes that Johnson's sinh warp, with a log tail weight. With fewer than two, the family
    is the uniform distribution of u, tilted if it has one.
    """

    shape: str
    size: int
    support: Support
    frame: Frame

    @property
    def name(self) -> str:
        if self.size < 2:
            return "tilted uniform" if self.size else "uniform"
        if self.shape == "weibull":
            return "Weibull"
        link = {"positive": "log-", "interval": "logit-"}.get(self.support.kind, "")
        return link + {3: "skew-", 4: "sinh-"}.get(self.size, "") + self.shape

    def _natural(self, params: np.ndarray) -> tuple[Any, Any]:
        if self.size < 2:
            return (params[0] if self.size else 0.0), 1.0
        scale = self.frame.spread * np.exp(params[1]) / _SHAPES[self.shape].sd
        return self.frame.centre + self.frame.spread * params[0], scale

    def _tail(self, params: np.ndarray) -> Any:
        return _TYPICAL_TAIL * np.exp(params[3]) / _SHAPES[self.shape].sd

    def _warp(self, z: np.ndarray, params: Any) -> Pair:
        """The standardised variable y as a function of the shape's own z, and log dy/dz."""
        skew = params[2]
        if self.size == 3:
            return skewed(z, skew, np), skew_log_slope(z, skew, np)
        tail = self._tail(params)
        return sinh_warped(tail * z, skew, np) / tail, sinh_log_slope(tail * z, skew, np)

    def _unwarp(self, t: np.ndarray, params: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """y, z and log dt/dz."""
        loc, scale = self._natural(params)
        if self.size < 2:
            return t - loc, t - loc, 0.0
        # Centring first keeps small moves of the location visible at 1e9 +- 10.
        y = (t - self.frame.centre - self.frame.spread * params[0]) / scale
        if self.size == 2:
            return y, y, np.log(scale)
        if self.size == 3:
            z = unskewed(y, params[2], np)
            return y, z, np.log(scale) + skew_log_slope(z, params[2], np)
        tail = self._tail(params)
        x = sinh_unwarped(tail * y, params[2], np)
        return y, x / tail, np.log(scale) + sinh_log_slope(x, params[2], np)

    def evaluate(self, t: np.ndarray, params: np.ndarray) -> Pair:
        """The cdf and the log density of t."""
        if self.support.kind == "circle":
            width = self.support.width
            return (t - self.support.low) / width, np.full(t.shape, -np.log(width))
        _, z, log_slope = self._unwarp(t, params)
        cdf, log_density = _SHAPES[self.shape].evaluate(z)
        return cdf, log_density - log_slope

    def quantiles(self, q: np.ndarray, params: np.ndarray) -> np.ndarray:
        if self.support.kind == "circle":
            return self.support.low + self.support.width * q
        loc, scale = self._natural(params)
        z = _SHAPES[self.shape].quantile(q)
        return loc + scale * (self._warp(z, params)[0] if self.size > 2 else z)

    def link(self, u: np.ndarray, params: np.ndarray) -> np.ndarray:
        """The link of u. An end, where a logit's density is 0 or infinite, moves just inside."""
        support, t = self.support, self.support.link(u)
        if support.kind != "interval" or self.size < 2:
            return t
        first, last = self.quantiles(np.array([_SLIVER, 1 - _SLIVER]), params)
        t = np.where(u == support.low, min(first, logit(_SLIVER)), t)
        return np.where(u == support.high, max(last, -logit(_SLIVER)), t)

    def derivatives(self, t: np.ndarray, params: np.ndarray) -> tuple[Pair, Pair]:
        """First (size, points) and second (size, size, points) derivatives of ``evaluate``.

        z solves F = warp(z) - y = 0 and is differentiated implicitly. At fixed z the warp is
        gentle enough for differences, however sharp an edge it makes at fixed t.
        """
        size = self.size
        f_1, m_1, m_z1 = np.zeros((3, size, len(t)))
        f_2, m_2 = np.zeros((2, size, size, len(t)))
        if size == 0:
            return (f_1, f_2), (m_1, m_2)
        y, z, _ = self._unwarp(t, params)
        f_1[0] = 1.0
        if size > 1:
            f_1[0], f_1[1], m_1[1] = self.frame.spread / self._natural(params)[1], y, 1.0
            f_2[0, 1], f_2[1, 0], f_2[1, 1] = -f_1[0], -f_1[0], -y
        # m is log dt/dz.
        m_z, m_zz = 0.0, 0.0
        if size > 2:
            moves = _stencil(size - 1)[:, :, None]
            warp, m = self._warp(z + moves[0], [0, 0, *(params[2:, None, None] + moves[1:])])
            first, second = _differences(warp, size - 1)
            f_1[2:], f_2[2:, 2:] = first[1:], second[1:, 1:]
            first, second = _differences(m, size - 1)
            m_z, m_1[2:] = first[0], first[1:]
            m_zz, m_z1[2:], m_2[2:, 2:] = second[0, 0], second[0, 1:], second[1:, 1:]
            f_1, f_2 = f_1 * np.exp(-m[0]), f_2 * np.exp(-m[0])

        def both_ways(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return a[:, None] * b + b[:, None] * a

        z_1, square = -f_1, f_1[:, None] * f_1
        warp_z1 = m_1.copy()
        warp_z1[:2] = 0.0
        z_2 = -(f_2 + both_ways(warp_z1, z_1) + m_z * square)
        cdf, log_density = _SHAPES[self.shape].evaluate(z)
        slope, bend = _SHAPES[self.shape].slopes(z, cdf, log_density)
        density = np.exp(log_density)
        log_1 = (slope - m_z) * z_1 - m_1
        log_2 = (bend - m_zz) * square + (slope - m_z) * z_2 - both_ways(m_z1, z_1) - m_2
        return (density * z_1, density * (slope * square + z_2)), (log_1, log_2)

    @property
    def log_prior_odds(self) -> float:
        """There are three warped families, and together they get about one plain one's weight."""
        return -1.0 if self.size > 2 else 0.0

    @property
    def prior_precision(self) -> np.ndarray:
        return (np.pi / 2 * _PRIOR_WIDTHS[: self.size]) ** -2

    def log_prior(self, params: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The parameters' log prior, its gradient, and the negative diagonal of its Hessian."""
        widths = _PRIOR_WIDTHS[: self.size]
        z = params / widths
        value = np.sum(np.log(2 / (np.pi * widths)) - np.logaddexp(z, -z))
        gradient, curvature = -np.tanh(z) / widths, (1 - np.tanh(z) ** 2) / widths**2
        if self.size > 1 and self.frame.floor:
            wall = (self.frame.floor / self.frame.spread * np.exp(-params[1])) ** 8
            value -= wall
            gradient[1] += 8 * wall
            curvature[1] += 64 * wall
        return value, gradient, curvature

    def start(self, loc: float, sd: float) -> np.ndarray:
        """Parameters that put the distribution near ``loc`` with a size near ``sd``."""
        if self.size < 2:
            return np.zeros(self.size)
        frame = self.frame
        first = [(loc - frame.centre) / frame.spread, np.log(max(sd, frame.floor) / frame.spread)]
        return np.pad(first, (0, self.size - 2))

    def to_numpyro(self, params: np.ndarray) -> dist.Distribution:
        """The same distribution, of u. Python floats suit either of JAX's precisions."""
        support = self.support
        loc, scale = (float(x) for x in self._natural(params))
        stretch = transforms.AffineTransform(
            support.low, support.width, domain=constraints.unit_interval
        )
        if self.size == 0:
            return dist.Uniform(support.low, support.high)
        if self.size == 1:
            tilt = OddsTransform(float(np.exp(loc)))
            return dist.TransformedDistribution(dist.Uniform(0.0, 1.0), [tilt, stretch])
        if self.shape == "weibull":
            # Built from a logistic, unlike NumPyro's, it has a quantile function and exact tails.
            size = transforms.AffineTransform(0.0, float(np.exp(loc)), domain=constraints.positive)
            steps = [transforms.SoftplusTransform(), transforms.PowerTransform(scale), size]
            return dist.TransformedDistribution(dist.Logistic(0.0, 1.0), steps)
        family = dist.Normal if self.shape == "normal" else dist.Logistic
        if self.size == 3:
            warp = [SkewTransform(float(params[2])), transforms.AffineTransform(loc, scale)]
            return dist.TransformedDistribution(family(0.0, 1.0), warp)
        if self.size == 4:
            tail = float(self._tail(params))
            warp = [SinhTransform(float(params[2])), transforms.AffineTransform(loc, scale / tail)]
            return dist.TransformedDistribution(family(0.0, tail), warp)
        if support.kind == "real":
            return family(loc, scale)
        if support.kind == "interval":
            squash = [transforms.SigmoidTransform(), stretch]
            t = self.link(np.array([support.low, support.high]), params)
            at_ends = self.evaluate(t, params)[1] - support.log_jacobian(t)
            return ClosedDistribution(family(loc, scale), squash, *at_ends.tolist())
        if self.shape == "normal":
            return dist.LogNormal(loc, scale)
        return dist.TransformedDistribution(family(loc, scale), transforms.ExpTransform())


_FAMILIES = {
    "real": [("normal", 2), ("logistic", 2), ("logistic", 3), ("normal", 4), ("logistic", 4)],
    "positive": [("normal", 2), ("logistic", 2), ("weibull", 2)],
    "interval": [("logistic", 0), ("logistic", 1), ("normal", 2), ("logistic", 2)],
    "circle": [("logistic", 0)],
}
# Noise hides fine differences between tails, and a prior needs moments for its posterior means.
_PRIOR_FAMILIES = _FAMILIES | {
    "real": [("normal", 2), ("logistic", 3), ("normal", 4)],
    "positive": [("normal", 2), ("weibull", 2)],
}


def candidate_bases(support: Support, frame: Frame, max_size: int, latent: bool) -> list[Base]:
    """Every family for this support with at most ``max_size`` parameters."""
    families = (_PRIOR_FAMILIES if latent else _FAMILIES)[support.kind]
    return [Base(shape, size, support, frame) for shape, size in families if size <= max_size]
