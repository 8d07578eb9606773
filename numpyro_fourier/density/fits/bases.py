"""The base distributions among which a fit chooses, evaluated in float64 on the link scale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms
from scipy.special import expit, ndtr

from numpyro_fourier.density.fits.supports import Support
from numpyro_fourier.density.fits.warps import OddsTransform, SinhTransform

Pair = tuple[np.ndarray, np.ndarray]


def _normal(z: np.ndarray) -> Pair:
    return ndtr(z), -0.5 * (z * z + np.log(2 * np.pi))


def _logistic(z: np.ndarray) -> Pair:
    size = np.abs(z)
    return expit(z), -size - 2 * np.log1p(np.exp(-size))


def _log_exponential(z: np.ndarray) -> Pair:
    y = np.exp(np.minimum(z, 300.0))
    return -np.expm1(-y), z - y


# Each shape's cdf and log density, and its standard deviation.
_SHAPES: dict[str, tuple[Callable[[np.ndarray], Pair], float]] = {
    "normal": (_normal, 1.0),
    "logistic": (_logistic, np.pi / np.sqrt(3)),
    "weibull": (_log_exponential, np.pi / np.sqrt(6)),
}

# Each of location, log scale, skew and log tail weight has a hyperbolic secant prior of this
# width. On a log scale that is the half-Cauchy, which keeps a scale off its boundary at zero.
_PRIOR_WIDTHS = np.array([2.0, 1.0, 1.0, 1.0])
_TYPICAL_TAIL = 0.5
_STEP = 1e-4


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

    The first is the location, the second the log scale, and the third and fourth the skew and
    log tail weight of Johnson's sinh warp. With fewer than two, the family is the uniform
    distribution of u, tilted if it has one.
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
        prefixes = {"real": "sinh-" * (self.size == 4), "positive": "log-", "interval": "logit-"}
        return prefixes[self.support.kind] + self.shape

    def _natural(self, params: np.ndarray) -> tuple[Any, Any]:
        if self.size < 2:
            return (params[0] if self.size else 0.0), 1.0
        scale = self.frame.spread * np.exp(params[1]) / _SHAPES[self.shape][1]
        return self.frame.centre + self.frame.spread * params[0], scale

    def _tail(self, params: np.ndarray) -> Any:
        return _TYPICAL_TAIL * np.exp(params[3]) / _SHAPES[self.shape][1]

    def evaluate(self, t: np.ndarray, params: np.ndarray) -> Pair:
        """The cdf and the log density of t. Each parameter broadcasts against t."""
        if self.support.kind == "circle":
            width = self.support.width
            return (t - self.support.low) / width, np.full(t.shape, -np.log(width))
        loc, scale = self._natural(params)
        if self.size < 2:
            z = t - loc
        else:
            # Centring first keeps small moves of the location visible at 1e9 +- 10.
            z = (t - self.frame.centre - self.frame.spread * params[0]) / scale
        log_slope = -np.log(scale)
        if self.size == 4:
            skew, tail = params[2], self._tail(params)
            y = z * (tail * np.cosh(skew)) + np.sinh(skew)
            z = (np.arcsinh(y) - skew) / tail
            log_slope = log_slope + np.log(np.cosh(skew)) - 0.5 * np.log1p(y * y)
        cdf, log_density = _SHAPES[self.shape][0](z)
        return cdf, log_density + log_slope

    def derivatives(self, t: np.ndarray, params: np.ndarray) -> tuple[Pair, Pair]:
        """First (points, size) and second (points, size, size) derivatives of ``evaluate``.

        Differences in float64 are good to 1e-8 in the first, which alone sets the optimum.
        """
        size = self.size
        steps = np.full(size, _STEP)
        if size > 1:
            steps[0] *= np.exp(params[1])
        moves = np.diag(steps)
        i, j = np.triu_indices(size, 1)
        points = params + np.vstack([np.zeros(size), moves, -moves, moves[i] + moves[j]])

        def differences(f: np.ndarray) -> Pair:
            here, up, down, both = np.split(f, [1, 1 + size, 1 + 2 * size])
            second = np.empty((len(t), size, size))
            second[:, range(size), range(size)] = (up - 2 * here + down).T
            second[:, i, j] = second[:, j, i] = (both - up[i] - up[j] + here).T
            return (up - down).T / (2 * steps), second / np.outer(steps, steps)

        cdf, log_density = self.evaluate(t, points.T[:, :, None])
        return differences(cdf), differences(log_density)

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
            return dist.Weibull(float(np.exp(loc)), 1 / scale)
        family = dist.Normal if self.shape == "normal" else dist.Logistic
        if self.size == 4:
            tail = float(self._tail(params))
            warp = [SinhTransform(float(params[2])), transforms.AffineTransform(loc, scale / tail)]
            return dist.TransformedDistribution(family(0.0, tail), warp)
        if support.kind == "real":
            return family(loc, scale)
        if support.kind == "interval":
            squash = [transforms.SigmoidTransform(), stretch]
            return dist.TransformedDistribution(family(loc, scale), squash)
        if self.shape == "normal":
            return dist.LogNormal(loc, scale)
        return dist.TransformedDistribution(family(loc, scale), transforms.ExpTransform())


_FAMILIES = {
    "real": [("normal", 2), ("logistic", 2), ("normal", 4), ("logistic", 4)],
    "positive": [("normal", 2), ("logistic", 2), ("weibull", 2)],
    "interval": [("logistic", 0), ("logistic", 1), ("normal", 2), ("logistic", 2)],
    "circle": [("logistic", 0)],
}


def candidate_bases(support: Support, frame: Frame, max_size: int) -> list[Base]:
    """Every family for this support with at most ``max_size`` parameters."""
    families = _FAMILIES[support.kind]
    return [Base(shape, size, support, frame) for shape, size in families if size <= max_size]
