"""The base distributions among which a fit chooses, evaluated in float64 on the link scale."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms
from scipy.special import logit

from numpyro_fourier.density.bases import ClosedDistribution
from numpyro_fourier.fits import warps
from numpyro_fourier.fits.shapes import SHAPES, Pair, sine_rule
from numpyro_fourier.fits.supports import Support

# Each of location, log scale, skew and log tail weight has a hyperbolic secant prior of this
# width. On a log scale that is the half-Cauchy, which keeps a scale off its boundary at zero.
_PRIOR_WIDTHS = np.array([2.0, 1.0, 1.0, 1.0])
_TYPICAL_TAIL = 0.5
# A warp has reached its limiting shape long before a parameter is this large. Further out its
# inverse is mere rounding error, which can pass for a far higher likelihood.
_MAX_WARP = 15.0
# The ratio of a distribution's width to that of its edges, at the centre of its prior.
_TYPICAL_SHARPNESS = 50.0
_EDGED: dict[str, type[warps.RealWarp]] = {
    "plateau": warps.PlateauTransform,
    "edge": warps.EdgeTransform,
    "mirrored edge": warps.MirroredEdgeTransform,
}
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

    def wall(self, log_scale: Any) -> Any:
        """A penalty on a relative scale below the floor. Its slope is -8 times itself."""
        return (self.floor / self.spread * np.exp(-log_scale)) ** 8 if self.floor else 0 * log_scale


class Derivatives(NamedTuple):
    """A base's cdf, gradients (size, points) of it and the log density, and a sum of Hessians."""

    cdf: np.ndarray
    of_cdf: np.ndarray
    of_log_density: np.ndarray
    second: Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Base:
    """A family of distributions for the link t, with ``size`` parameters.

    The first is the location and the second the log scale. A third skews the distribution, or
    sharpens its edges. A fourth makes the skew Johnson's sinh warp, with a log tail weight.
    With fewer than two, the family is the uniform distribution of u, tilted if it has one.
    """

    shape: str
    size: int
    support: Support
    frame: Frame

    @property
    def name(self) -> str:
        if self.size < 2:
            return "tilted uniform" if self.size else "uniform"
        if self.shape not in ("normal", "logistic"):
            return self.shape.replace("weibull", "Weibull")
        return self.support.prefix + {3: "skew-", 4: "sinh-"}.get(self.size, "") + self.shape

    def _natural(self, params: np.ndarray) -> tuple[Any, Any]:
        if self.size < 2:
            return (params[0] if self.size else 0.0), 1.0
        scale = self.frame.spread * np.exp(params[1]) / SHAPES[self.shape].sd
        return self.frame.centre + self.frame.spread * params[0], scale

    def _tail(self, params: np.ndarray) -> Any:
        return _TYPICAL_TAIL * np.exp(params[3]) / SHAPES[self.shape].sd

    @property
    def has_edges(self) -> bool:
        return self.shape in _EDGED

    def _warping(self, params: Any) -> tuple[type[warps.RealWarp], Any, Any]:
        """The warp, its parameter, and the scale of the variable to which it is applied."""
        if self.has_edges:
            return _EDGED[self.shape], _TYPICAL_SHARPNESS * np.exp(params[2]), 1.0
        if self.size == 3:
            return warps.SkewTransform, params[2], 1.0
        return warps.SinhTransform, params[2], self._tail(params)

    def _warp(self, z: np.ndarray, params: Any) -> Pair:
        """The standardised variable y as a function of the shape's own z, and log dy/dz."""
        warp, parameter, width = self._warping(params)
        forward, _, log_slope = warp.formulas
        return forward(width * z, parameter, np) / width, log_slope(width * z, parameter, np)

    def _unwarp(self, t: np.ndarray, params: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """y, z and log dt/dz."""
        loc, scale = self._natural(params)
        if self.size < 2:
            return t - loc, t - loc, 0.0
        # Centring first keeps small moves of the location visible at 1e9 +- 10.
        y = (t - self.frame.centre - self.frame.spread * params[0]) / scale
        if self.size == 2:
            return y, y, np.log(scale)
        warp, parameter, width = self._warping(params)
        _, inverse, log_slope = warp.formulas
        x = inverse(width * y, parameter, np)
        return y, x / width, np.log(scale) + log_slope(x, parameter, np)

    def evaluate(self, t: np.ndarray, params: np.ndarray) -> Pair:
        """The cdf and the log density of t."""
        if self.support.kind == "circle":
            width = self.support.width
            return (t - self.support.low) / width, np.full(t.shape, -np.log(width))
        _, z, log_slope = self._unwarp(t, params)
        return SHAPES[self.shape].cdf(z), SHAPES[self.shape].log_density(z) - log_slope

    def cdf(self, t: np.ndarray, params: np.ndarray) -> np.ndarray:
        return self.evaluate(t, params)[0]

    def log_density(self, t: np.ndarray, params: np.ndarray) -> np.ndarray:
        return self.evaluate(t, params)[1]

    def rule(self, size: int, params: np.ndarray) -> Pair:
        """About ``size`` nodes and weights that average over the base, its tails included."""
        q, weights = sine_rule(size)
        return self.quantiles(q, params), weights

    def quantiles(self, q: np.ndarray, params: np.ndarray) -> np.ndarray:
        if self.support.kind == "circle":
            return self.support.low + self.support.width * q
        loc, scale = self._natural(params)
        z = SHAPES[self.shape].quantile(q)
        return loc + scale * (self._warp(z, params)[0] if self.size > 2 else z)

    def link(self, u: np.ndarray, params: np.ndarray) -> np.ndarray:
        """The link of u. An end, where a logit's density is 0 or infinite, moves just inside."""
        support, t = self.support, self.support.link(u)
        if support.kind != "interval" or self.size < 2:
            return t
        first, last = self.quantiles(np.array([_SLIVER, 1 - _SLIVER]), params)
        t = np.where(u == support.low, min(first, logit(_SLIVER)), t)
        return np.where(u == support.high, max(last, -logit(_SLIVER)), t)

    def derivatives(self, t: np.ndarray, params: np.ndarray, of_cdf: bool = True) -> Derivatives:
        """Derivatives of ``evaluate``. Without ``of_cdf``, the cdf's part may be left as zero.

        z solves F = warp(z) - y = 0 and is differentiated implicitly. At fixed z the warp is
        gentle enough for differences, however sharp an edge it makes at fixed t.
        """
        size = self.size
        f_1, m_1, m_z1 = np.zeros((3, size, len(t)))
        f_2, m_2 = np.zeros((2, size, size, len(t)))
        if size == 0:
            return Derivatives(self.cdf(t, params), f_1, m_1, lambda *_: np.zeros((0, 0)))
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
        log_density = SHAPES[self.shape].log_density(z)
        slope, bend = SHAPES[self.shape].slopes(z, log_density)
        density = np.exp(log_density)
        log_1 = (slope - m_z) * z_1 - m_1
        log_2 = (bend - m_zz) * square + (slope - m_z) * z_2 - both_ways(m_z1, z_1) - m_2
        cdf_2 = density * (slope * square + z_2)
        cdf = SHAPES[self.shape].cdf(z)
        return Derivatives(cdf, density * z_1, log_1, lambda a, b: cdf_2 @ a + log_2 @ b)

    @property
    def log_prior_odds(self) -> float:
        """The warped families together get about one plain one's weight.

        An edge gets less, since a false one gives next to no probability to what lies beyond it.
        """
        return -3.0 if self.has_edges else -1.0 if self.size > 2 else 0.0

    @property
    def prior_precision(self) -> np.ndarray:
        return (np.pi / 2 * _PRIOR_WIDTHS[: self.size]) ** -2

    def log_prior(self, params: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The parameters' log prior, its gradient, and the negative diagonal of its Hessian."""
        widths = _PRIOR_WIDTHS[: self.size]
        z = params / widths
        value = np.sum(np.log(2 / (np.pi * widths)) - np.logaddexp(z, -z))
        gradient, curvature = -np.tanh(z) / widths, (1 - np.tanh(z) ** 2) / widths**2
        if self.size > 1:
            wall = self.frame.wall(params[1])
            value -= wall
            gradient[1] += 8 * wall
            curvature[1] += 64 * wall
        if (np.abs(params[2:]) > _MAX_WARP).any():
            value = -np.inf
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
        if self.size == 0:
            return dist.Uniform(support.low, support.high)
        if support.kind == "real":
            return self._of_link(params)
        if support.kind == "half-line":
            return self._on_half_line(params)
        stretch = transforms.AffineTransform(
            support.low, support.width, domain=constraints.unit_interval
        )
        if self.size == 1:
            tilt = warps.OddsTransform(float(np.exp(params[0])))
            return dist.TransformedDistribution(dist.Uniform(0.0, 1.0), [tilt, stretch])
        t = self.link(np.array([support.low, support.high]), params)
        at_ends = self.log_density(t, params) - support.log_jacobian(t)
        squash = [transforms.SigmoidTransform(), stretch]
        return ClosedDistribution(self._of_link(params), squash, *at_ends.tolist())

    def _on_half_line(self, params: np.ndarray) -> dist.Distribution:
        end, side = self.support.end, self.support.side
        place = [transforms.AffineTransform(end, side, domain=constraints.positive)]
        place = place if (end, side) != (0, 1) else []
        loc, scale = (float(x) for x in self._natural(params))
        if self.shape.endswith("weibull"):
            # Built from a logistic, unlike NumPyro's, it has a quantile function and exact tails.
            size = float(np.exp(side * loc))
            steps = [
                transforms.SoftplusTransform(),
                transforms.PowerTransform(scale),
                transforms.AffineTransform(0.0, size, domain=constraints.positive),
            ]
            return dist.TransformedDistribution(dist.Logistic(0.0, 1.0), steps + place)
        if (self.shape, self.size) == ("normal", 2) and not place:
            return dist.LogNormal(loc, scale)
        flip = [transforms.AffineTransform(0.0, side)] if side < 0 else []
        steps = [*flip, transforms.ExpTransform(), *place]
        return dist.TransformedDistribution(self._of_link(params), steps)

    def _of_link(self, params: np.ndarray) -> dist.Distribution:
        """The distribution of t."""
        loc, scale = (float(x) for x in self._natural(params))
        family = dist.Normal if self.shape == "normal" else dist.Logistic
        if self.size == 2:
            return family(loc, scale)
        warp, parameter, width = self._warping(params)
        steps = [warp(float(parameter)), transforms.AffineTransform(loc, scale / float(width))]
        return dist.TransformedDistribution(family(0.0, float(width)), steps)


_FAMILIES = {
    "real": [
        *[("normal", 2), ("logistic", 2), ("logistic", 3), ("normal", 4), ("logistic", 4)],
        *[(shape, 3) for shape in _EDGED],
    ],
    "half-line": [("normal", 2), ("logistic", 2), ("weibull", 2)],
    "interval": [("logistic", 0), ("logistic", 1), ("normal", 2), ("logistic", 2)],
    "circle": [("logistic", 0)],
}
# Noise hides fine differences between tails, and a prior needs moments for its posterior means.
_PRIOR_FAMILIES = _FAMILIES | {
    "real": [("normal", 2), ("logistic", 3), ("normal", 4), ("edge", 3), ("mirrored edge", 3)],
    "half-line": [("normal", 2), ("weibull", 2)],
}


def candidate_bases(support: Support, frame: Frame, max_size: int, latent: bool) -> list[Base]:
    """Every family for this support with at most ``max_size`` parameters."""
    families = (_PRIOR_FAMILIES if latent else _FAMILIES)[support.kind]
    if support.side < 0:
        families = [(shape.replace("weibull", "mirrored weibull"), n) for shape, n in families]
    return [Base(shape, size, support, frame) for shape, size in families if size <= max_size]
