"""A mixture of normal or logistic distributions as a base, for data with several scales."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.special import betaln, expit, gammaln

from numpyro_fourier.fits.bases import Base, Derivatives
from numpyro_fourier.fits.shapes import SHAPES, Pair, sine_rule

# A location has a Cauchy prior of this width, in the frame's units, so a far cluster is affordable.
_LOC_WIDTH = 1.5
# The prior of a log scale falls at these rates on each side of the frame's spread over K. Above 1,
# the first stops a component from collapsing onto one value; the second admits wide ones cheaply.
_NARROWER, _WIDER = 1.5, 0.6
# The prior log odds against a second component, and against each further one. Two populations
# are common, but a third component is often a bump that the series describes better.
_COST_OF_SECOND, _COST_OF_FURTHER = 0.5, 2.5
# Enough nodes to average over one component, however small its weight.
_MIN_NODES = 24
# A cap on standardised distances, whose fourth powers appear in the Hessian.
_FARTHEST = 1e40


def _exp(log: np.ndarray) -> np.ndarray:
    """The floor keeps out denormal numbers, which are a hundred times slower."""
    result = np.maximum(log, -200.0)
    np.exp(result, out=result)
    result *= log > -200.0
    return result


def _gram(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted products of the rows. BLAS halves the work for a matrix and its transpose."""
    if (weights < 0).any():
        return (rows * weights) @ rows.T
    scaled = rows * np.sqrt(weights)
    return scaled @ scaled.T


@dataclass(frozen=True)
class Mixture(Base):
    """K components of one shape. The parameters are K locations, log scales and log weights.

    The weights are normalised afterwards. Each has an exponential prior, so that their shares are
    uniform and the priors of all the parameters are independent. ``handicap`` is taken from the
    family's log prior odds.
    """

    handicap: float = 0.0

    @property
    def count(self) -> int:
        return self.size // 3

    @property
    def name(self) -> str:
        return f"mixture of {self.count} {self.support.prefix}{self.shape}s"

    def with_components(
        self, means: np.ndarray, sds: np.ndarray, weights: np.ndarray
    ) -> tuple["Mixture", np.ndarray]:
        """The family with this many components, and the parameters for them."""
        frame = self.frame
        log_sds = np.log(np.maximum(sds, 1.5 * frame.floor) / frame.spread)
        params = [(means - frame.centre) / frame.spread, log_sds, np.log(weights / weights.mean())]
        return replace(self, size=3 * len(means)), np.concatenate(params)

    def components(self, params: np.ndarray) -> np.ndarray:
        """The means, standard deviations and weights, a row each."""
        locs, log_sds, logits = params.reshape(3, -1)
        weights = np.exp(logits - logits.max())
        centre, spread = self.frame.centre, self.frame.spread
        return np.stack([centre + spread * locs, spread * np.exp(log_sds), weights / weights.sum()])

    def _standardise(self, t: np.ndarray, params: np.ndarray) -> tuple[np.ndarray, ...]:
        """z with a row for each component, and columns of scales and of weights."""
        _, sds, weights = self.components(params)[:, :, None]
        scales = sds / SHAPES[self.shape].sd
        z = t - self.frame.centre - self.frame.spread * params[: self.count, None]
        z /= scales
        return np.clip(z, -_FARTHEST, _FARTHEST, out=z), scales, weights

    def cdf(self, t: np.ndarray, params: np.ndarray) -> np.ndarray:
        z, _, weights = self._standardise(t.ravel(), params)
        return (weights[:, 0] @ SHAPES[self.shape].cdf(z)).reshape(t.shape)

    def log_density(self, t: np.ndarray, params: np.ndarray) -> np.ndarray:
        z, scales, weights = self._standardise(t.ravel(), params)
        return self._log_density(z, weights / scales).reshape(t.shape)

    def _log_density(self, z: np.ndarray, heights: np.ndarray) -> np.ndarray:
        terms = SHAPES[self.shape].log_density(z) + np.log(heights)
        top = terms.max(axis=0)
        terms -= top
        return top + np.log(_exp(terms).sum(axis=0))

    def evaluate(self, t: np.ndarray, params: np.ndarray) -> Pair:
        z, scales, weights = self._standardise(t.ravel(), params)
        cdf = weights[:, 0] @ SHAPES[self.shape].cdf(z)
        return cdf.reshape(t.shape), self._log_density(z, weights / scales).reshape(t.shape)

    def quantiles(self, q: np.ndarray, params: np.ndarray) -> np.ndarray:
        means, sds, _ = self.components(params)[:, :, None]
        each = means + sds * SHAPES[self.shape].quantile(q) / SHAPES[self.shape].sd
        lower, upper = each.min(axis=0), each.max(axis=0)
        for _ in range(60):
            middle = (lower + upper) / 2
            below = self.cdf(middle, params) < q
            lower, upper = np.where(below, middle, lower), np.where(below, upper, middle)
        return upper

    def rule(self, size: int, params: np.ndarray) -> Pair:
        shape, parts = SHAPES[self.shape], []
        for mean, sd, weight in self.components(params).T:
            q, masses = sine_rule(max(int(size * weight), _MIN_NODES))
            parts.append([mean + sd * shape.quantile(q) / shape.sd, weight * masses])
        nodes, weights = np.concatenate(parts, axis=1)
        return nodes, weights

    def derivatives(self, t: np.ndarray, params: np.ndarray, of_cdf: bool = True) -> Derivatives:
        shape, k = SHAPES[self.shape], np.arange(self.count)
        z, scales, weights = self._standardise(t, params)
        log, rate, w = shape.log_density(z), self.frame.spread / scales, weights[:, 0]
        slope, bend = shape.slopes(z, log)
        terms = log + np.log(weights / scales)
        shares = _exp(terms - terms.max(axis=0))
        shares /= shares.sum(axis=0)
        by_loc, by_scale = -slope * rate, -slope * z - 1
        own = np.concatenate([shares * by_loc, shares * by_scale, shares])
        log_1 = own.copy()
        log_1[2 * self.count :] -= weights
        cdf, cdf_1 = np.zeros(len(t)), np.zeros(own.shape)
        if of_cdf:
            heights, cdfs = weights * _exp(log), shape.cdf(z)
            cdf = w @ cdfs
            cdf_1 = np.concatenate([-heights * rate, -heights * z, weights * (cdfs - cdf)])

        def second(cdf_weights: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
            # A component's density and cdf depend on its own three parameters alone.
            mixed = shares * (bend * z + slope)
            moved, widened, _ = np.split(own, 3)
            loc_loc = rate[:, 0] ** 2 * ((shares * bend) @ log_weights)
            loc_loc += (moved * by_loc) @ log_weights
            loc_scale = rate[:, 0] * (mixed @ log_weights) + (moved * by_scale) @ log_weights
            scale_scale = (z * mixed) @ log_weights + (widened * by_scale) @ log_weights
            sums = own @ log_weights + (cdf_sums := cdf_1 @ cdf_weights)
            if of_cdf:
                moved, widened, _ = np.split(cdf_1, 3)
                loc_loc += (moved * by_loc) @ cdf_weights
                loc_scale += (moved * by_scale) @ cdf_weights
                scale_scale += (widened * by_scale) @ cdf_weights
            loc, scale, logit = sums.reshape(3, -1)
            blocks = [[loc_loc, loc_scale, loc], [loc_scale, scale_scale, scale]]
            result = np.zeros((3, self.count, 3, self.count))
            result[:, k, :, k] = np.transpose([*blocks, [loc, scale, logit]], (2, 0, 1))
            result = result.reshape(self.size, self.size) - _gram(own, log_weights)
            # The rest comes from normalising the weights.
            padded = np.concatenate([np.zeros(2 * self.count), w])
            result -= np.outer(padded, cdf_sums) + np.outer(cdf_sums, padded)
            return result - log_weights.sum() * (np.diag(padded) - np.outer(padded, padded))

        return Derivatives(cdf, cdf_1, log_1, second)

    @property
    def log_prior_odds(self) -> float:
        """Laplace's method sees one of the K! orders in which the components could be listed."""
        cost = _COST_OF_SECOND + _COST_OF_FURTHER * (self.count - 2) if self.count > 1 else 0.0
        return gammaln(self.count + 1) - cost - self.handicap

    @property
    def prior_precision(self) -> np.ndarray:
        """Those of normal priors that are as high at their modes as these are."""
        modes = np.array([0.0, np.log(_NARROWER / _WIDER) / 2, 0.0])
        return np.repeat(2 * np.pi * np.exp(2 * np.array(_log_priors(*modes))), self.count)

    def log_prior(self, params: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        locs, log_sds, logits = params.reshape(3, -1)
        x = log_sds + np.log(self.count)
        wall = self.frame.wall(log_sds)
        pull, side = 2 / (_LOC_WIDTH**2 + locs**2), expit(2 * x)
        rates = _NARROWER + _WIDER
        gradient = [-locs * pull, _NARROWER - rates * side + 8 * wall, 1 - np.exp(logits)]
        curvature = [
            pull - (locs * pull) ** 2,
            2 * rates * side * (1 - side) + 64 * wall,
            np.exp(logits),
        ]
        value = np.sum(_log_priors(locs, x, logits)) - wall.sum()
        return value, np.concatenate(gradient), np.concatenate(curvature)

    def _of_link(self, params: np.ndarray) -> dist.Distribution:
        means, sds, weights = self.components(params)[:, np.argsort(params[: self.count])]
        family = dist.Normal if self.shape == "normal" else dist.Logistic
        shares = dist.Categorical(logits=np.log(weights))
        return dist.MixtureSameFamily(shares, family(means, sds / SHAPES[self.shape].sd))


def _log_priors(loc: Any, log_scale: Any, logit: Any) -> list[Any]:
    tails = _NARROWER * log_scale - (_NARROWER + _WIDER) / 2 * np.logaddexp(0, 2 * log_scale)
    return [
        -np.log(np.pi * _LOC_WIDTH) - np.log1p((loc / _LOC_WIDTH) ** 2),
        tails + np.log(2) - betaln(_NARROWER / 2, _WIDER / 2),
        logit - np.exp(logit),
    ]
