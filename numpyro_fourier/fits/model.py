"""A Fourier density as a function of one parameter vector, with its exact derivatives.

The fits run in NumPy and float64: nothing is compiled, whatever the size of the data or the
series, and JAX's precision setting plays no part.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.polynomial import polyroots
from scipy.special import expit, log_expit

from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.fits.bases import Base

_BLOCK = 16384


@dataclass(frozen=True)
class Model:
    """A base, the coefficients a_1..a_N and, where there is a point mass, its log odds.

    The parameter vector is Re a, Im a, the base's parameters, then the log odds.
    """

    base: Base
    params: np.ndarray
    coefs: np.ndarray
    log_odds: np.ndarray

    @property
    def num_freqs(self) -> int:
        return len(self.coefs)

    @property
    def series(self) -> np.ndarray:
        return np.concatenate([[1.0], self.coefs])

    @property
    def point_mass_prob(self) -> float:
        return float(expit(self.log_odds).sum())

    def moved(self, step: np.ndarray) -> "Model":
        n, end = self.num_freqs, 2 * self.num_freqs + self.base.size
        coefs = self.coefs + step[:n] + 1j * step[n : 2 * n]
        return Model(self.base, self.params + step[2 * n : end], coefs, self.log_odds + step[end:])

    def resized(self, num_freqs: int) -> "Model":
        coefs = np.zeros(num_freqs, complex)
        coefs[: self.num_freqs] = self.coefs[:num_freqs]
        return replace(self, coefs=coefs)

    def minimum_phase(self) -> "Model":
        """The same density with no root inside the unit circle, where the penalty is least."""
        values = np.fft.fft(self.series, 32 * (self.num_freqs + 1))
        if abs(np.angle(np.roll(values, 1) * values.conj()).sum()) < np.pi:
            return self
        roots = polyroots(self.series)
        # Reflecting a root multiplies the values by a factor of constant modulus.
        z = np.exp(-2j * np.pi * np.arange(len(values)) / len(values))
        for root in roots[np.abs(roots) < 1]:
            values = values * (1 - root.conjugate() * z) / (z - root)
        series = np.fft.ifft(values)[: self.num_freqs + 1]
        return replace(self, coefs=series[1:] / series[0])

    def log_density(self, t: np.ndarray) -> np.ndarray:
        """The log density of the link t, given that it is not the point mass."""
        series, flat = self.series, t.ravel()
        result = np.empty(flat.shape)
        for start in range(0, len(flat), _BLOCK):
            if not self.num_freqs:
                part = flat[start : start + _BLOCK]
                result[start : start + _BLOCK] = self.base.log_density(part, self.params)
                continue
            cdf, log_base = self.base.evaluate(flat[start : start + _BLOCK], self.params)
            amplitude = _horner(series, _phase(cdf))
            power = np.maximum(amplitude.real**2 + amplitude.imag**2, 1e-300)
            result[start : start + _BLOCK] = np.log(power) + log_base
        return result.reshape(t.shape) - np.log(np.vdot(series, series).real)

    def cdf(self, t: np.ndarray) -> np.ndarray:
        """The cdf of the link t, to an absolute accuracy near 1e-16."""
        v = self.base.cdf(t, self.params)
        series, n = self.series, np.arange(1, self.num_freqs + 1)
        lags = np.correlate(series, series, "full")[self.num_freqs :]
        terms = np.append(0.0, 1j * lags[1:] / (np.pi * n * lags[0].real))
        return v + (_horner(terms, _phase(v)) - terms[1:] @ (-1.0) ** n).real

    def quantiles(self, q: np.ndarray) -> np.ndarray:
        """Quantiles of the link t, by bisection."""
        frame = self.base.frame
        lower, upper = (
            np.full(len(q), np.arcsinh((end - frame.centre) / frame.spread))
            for end in self.base.support.link_range
        )
        for _ in range(48):
            middle = (lower + upper) / 2
            t = frame.centre + frame.spread * np.sinh(middle)
            below = self.cdf(t) < q
            lower, upper = np.where(below, middle, lower), np.where(below, upper, middle)
        return t

    def mix(self, log_density: np.ndarray) -> np.ndarray:
        """Scale a density by its share, and append the log probability of the point mass."""
        shared = log_density + log_expit(-self.log_odds).sum()
        return np.concatenate([shared, log_expit(self.log_odds)])

    def to_numpyro(self, dtype: np.dtype) -> FourierBasis:
        """The same density, of u, without the point mass."""
        coefs = np.stack([self.series.real, self.series.imag], axis=-1).astype(dtype)
        support = self.base.support
        if support.kind == "circle":
            return FourierBasis.on_circle(coefs, support.width, support.low)
        return FourierBasis(coefs, self.base.to_numpyro(self.params))


def _horner(coefs: np.ndarray, z: np.ndarray) -> np.ndarray:
    """NumPy's polyval, but in place, which is twice as fast."""
    total = np.full(z.shape, coefs[-1], complex)
    for coef in coefs[-2::-1]:
        total *= z
        total += coef
    return total


def _phase(cdf: np.ndarray) -> np.ndarray:
    return np.exp(-1j * np.pi * (2 * cdf - 1))


class Expansion:
    """First and second derivatives of ``model.mix(model.log_density(t))``."""

    def __init__(self, model: Model, t: np.ndarray) -> None:
        self.model = model
        base, n = model.base, model.num_freqs
        cdf, self.cdf_1, self.log_1, self.base_hessian = base.derivatives(t, model.params, n > 0)
        powers = np.empty((n + 1, len(t)), complex)
        powers[0], known = 1.0, 1
        z = _phase(cdf) if n else 1.0
        while known <= n:
            more = min(known, n + 1 - known)
            np.multiply(powers[:more], powers[known - 1] * z, out=powers[known : known + more])
            known += more
        series = model.series
        self.norm = np.vdot(series, series).real
        # Each derivative in the cdf brings down this factor.
        self.rates = -2j * np.pi * np.arange(n + 1)
        self.amplitude, slope, bend = (series * self.rates ** np.arange(3)[:, None]) @ powers
        self.amplitude[self.amplitude == 0] = 1e-150
        inverse = 1 / self.amplitude
        self.ratios = np.multiply(powers, inverse, out=powers)
        self.slope = slope * inverse
        self.bend = bend * inverse - self.slope**2
        self.pairs = np.concatenate([model.coefs.real, model.coefs.imag])

    def scores(self) -> np.ndarray:
        """The gradient at each point, (parameters, points), with the point mass last."""
        n, extra = self.model.num_freqs, len(self.model.log_odds)
        size, points = 2 * n + self.model.base.size, len(self.slope)
        scores = np.zeros((size + extra, points + extra))
        scores[:n, :points] = 2 * self.ratios[1:].real
        scores[n : 2 * n, :points] = -2 * self.ratios[1:].imag
        scores[: 2 * n, :points] -= 2 / self.norm * self.pairs[:, None]
        scores[2 * n : size, :points] = 2 * self.slope.real * self.cdf_1 + self.log_1
        if extra:
            scores[-1] = -self.model.point_mass_prob
            scores[-1, -1] += 1
        return scores

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        """``scores() @ weights`` for a model with no point mass, without forming the scores."""
        sums = self.ratios[1:] @ weights
        by_coefs = np.concatenate([sums.real, -sums.imag]) - weights.sum() / self.norm * self.pairs
        by_base = self.cdf_1 @ (2 * self.slope.real * weights) + self.log_1 @ weights
        return np.concatenate([2 * by_coefs, by_base])

    def hessian(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the points' Hessians."""
        model, n = self.model, self.model.num_freqs
        size = 2 * n + model.base.size
        hessian = np.zeros((size + len(model.log_odds),) * 2)
        if len(model.log_odds):
            prob = model.point_mass_prob
            hessian[-1, -1] = -weights.sum() * prob * (1 - prob)
            weights = weights[:-1]
        ratios, inner = self.ratios[1:], slice(2 * n, size)
        hessian[inner, inner] = self.base_hessian(2 * weights * self.slope.real, weights)
        if n:
            # The entry for a_j and a_k depends on j + k alone, so 2N sums give all of them.
            sums = ratios @ (weights * self.ratios[[0, n]]).T
            hankel = sliding_window_view(2 * sums.T.ravel()[1:], n)
            real, imag, block = slice(n), slice(n, 2 * n), hessian[: 2 * n, : 2 * n]
            scale = 2 * weights.sum() / self.norm
            np.outer(2 * scale / self.norm * self.pairs, self.pairs, out=block)
            block[np.diag_indices(2 * n)] -= scale
            block[real, real] -= hankel.real
            block[real, imag] += hankel.imag
            block[imag, real] += hankel.imag
            block[imag, imag] += hankel.real
            moved = (weights * self.cdf_1).T
            cross = self.rates[1:, None] - self.slope
            cross *= ratios
            # A complex product would spend half its time on the zero imaginary part of `moved`.
            hessian[real, inner] = np.ascontiguousarray(cross.real) @ moved * 2
            hessian[imag, inner] = np.ascontiguousarray(cross.imag) @ moved * -2
            hessian[inner, : 2 * n] = hessian[: 2 * n, inner].T
            hessian[inner, inner] += 2 * (moved.T * self.bend.real) @ self.cdf_1.T
        return hessian
