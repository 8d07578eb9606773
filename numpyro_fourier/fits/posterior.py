"""The posterior of each row's latent under a fitted prior."""

from typing import Any

import numpy as np
from numpy.polynomial import legendre

from numpyro_fourier.fits.inputs import finite_array, warn
from numpyro_fourier.fits.marginals import Rows, combine
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.quadrature import TO_LEGENDRE, Panels
from numpyro_fourier.fits.threads import one_blas_thread

_TOLERANCE = 1e-6
_TO_ANTIDERIVATIVE = legendre.legint(TO_LEGENDRE, lbnd=-1)


class Posterior:
    """Summaries of each row's latent, given its data and the fitted prior.

    They treat the prior as known, as empirical Bayes does, and include any point mass. On the
    circle the mean and the standard deviation are circular, and quantiles lie within half a turn
    of the mean.

    Attributes:
        mean: The shrunken estimates.
        sd: The posterior standard deviations.
        lfsr: The local false sign rates, the smaller of P(u <= 0) and P(u >= 0).
        point_mass_prob: The probability that u is at the point mass. For a point mass at zero
            this is the local false discovery rate.
        log_marginal: The log density of each row, with its latent integrated out.
    """

    @one_blas_thread()
    def __init__(self, model: Model, edges: np.ndarray, rows: Rows, index: np.ndarray) -> None:
        self._model, self._rows, self._index = model, rows, index
        self._support = support = model.base.support
        # With an edge at zero and at the point mass, no panel straddles either.
        self._edges = np.union1d(edges, support.link(np.array([0.0, rows.point_mass_at or 0.0])))
        blocks = [self._summarise(part) for _, part in rows.blocks(self._edges)]
        *summaries, errors = np.concatenate(blocks, axis=1)
        self._distinct_means = summaries[0]
        self.mean, self.sd, self.lfsr, self.point_mass_prob, self.log_marginal = (
            summary[index] for summary in summaries
        )
        if (rough := errors > 1e-2).any():
            warn(
                f"The likelihood of row {rows.position[rough].min()} is too rough to integrate "
                "accurately. Check that it is computed stably for all values of the latent."
            )

    def __repr__(self) -> str:
        return f"Posterior({len(self.mean)} rows: mean, sd, lfsr, log_marginal, quantile(q))"

    def _integrate(self, rows: Rows) -> tuple[Panels, np.ndarray, np.ndarray]:
        panels, at_mass = rows.integrate(self._model.log_density, self._edges, _TOLERANCE)
        return panels, *combine(self._model, panels, at_mass)

    @np.errstate(over="ignore", invalid="ignore")
    def _summarise(self, rows: Rows) -> np.ndarray:
        panels, log_marginal, at_mass = self._integrate(rows)
        support, point = self._support, rows.point_mass_at or 0.0
        masses = panels.masses * (1 - at_mass[panels.row, None])
        u = support.unlink(panels.nodes)

        def expect(at_nodes: np.ndarray, at_point: Any) -> np.ndarray:
            terms = np.where(masses > 1e-200, masses * at_nodes, 0.0)
            return panels.total(terms.sum(axis=1)) + at_mass * at_point

        if support.kind == "circle":
            rate = 2 * np.pi / support.width
            sine, cosine = (expect(f(rate * u), f(rate * point)) for f in (np.sin, np.cos))
            mean = np.arctan2(sine, cosine) / rate
            # One minus the resultant length, without cancellation.
            gaps = (rate * (u - mean[panels.row, None]), rate * (point - mean))
            deficit = expect(*(2 * np.sin(gap / 2) ** 2 for gap in gaps))
            sd = np.sqrt(-2 * np.log1p(-np.minimum(deficit, 1 - 1e-16))) / rate
        else:
            mean = expect(u, point)
            sd = np.sqrt(expect((u - mean[panels.row, None]) ** 2, (point - mean) ** 2))
        negative = (panels.upper <= support.link(np.zeros(1)))[:, None] & (support.low < 0)
        lfsr = np.minimum(expect(negative, point <= 0), expect(~negative, point >= 0))
        return np.stack([mean, sd, np.minimum(lfsr, 1.0), at_mass, log_marginal, panels.error])

    @one_blas_thread()
    def quantile(self, q: Any) -> np.ndarray:
        """Posterior quantiles, such as ``quantile([0.025, 0.975])`` for 95% intervals.

        Args:
            q: A probability or an array of them, each strictly between 0 and 1.

        Returns:
            An array of shape ``np.shape(q) + (rows,)``.
        """
        levels = finite_array(q, "q").astype(np.float64)
        if ((levels <= 0) | (levels >= 1)).any():
            raise ValueError(f"`q` must lie strictly between 0 and 1, such as 0.975; got {q}.")
        result = np.empty((levels.size, len(self._rows)))
        for block, part in self._rows.blocks(self._edges):
            panels, _, at_mass = self._integrate(part)
            cdf = _Cdf(panels)
            for i, level in enumerate(levels.flat):
                result[i, block] = self._invert(cdf, at_mass, level, self._distinct_means[block])
        return result[:, self._index].reshape(*levels.shape, -1)

    def _invert(self, cdf: "_Cdf", at_mass: np.ndarray, q: float, mean: np.ndarray) -> np.ndarray:
        support, point = self._support, self._rows.point_mass_at or 0.0
        origin = np.zeros(len(mean))
        before = cdf.at(np.full(len(mean), support.link(np.array(point))))
        if support.kind == "circle":
            antipode = support.link(mean + support.width / 2)
            origin = cdf.at(antipode)
            before = before - origin + (support.link(np.array(point)) < antipode)
        before = before * (1 - at_mass)
        rest = np.where(q <= before, q, q - at_mass) / np.maximum(1 - at_mass, 1e-300) + origin
        if support.kind == "circle":
            rest = np.mod(rest, 1.0)
        u = support.unlink(cdf.inverse(np.clip(rest, 0, 1)))
        u = np.where((before < q) & (q <= before + at_mass), point, u)
        return mean + support.link(u - mean) if support.kind == "circle" else u


class _Cdf:
    """Each row's posterior cdf on the link scale, as a polynomial on each panel."""

    def __init__(self, panels: Panels) -> None:
        order = np.lexsort([panels.lower, panels.row])
        self.row = panels.row[order]
        self.lower, self.half = panels.lower[order], (panels.upper - panels.lower)[order] / 2
        self.coefs = _TO_ANTIDERIVATIVE @ (panels.values[order].T * self.half)
        self.mass = panels.masses.sum(axis=1)[order]
        rows = np.arange(len(panels.log_integral))
        self.first = np.searchsorted(self.row, rows)
        running = np.concatenate([[0.0], np.cumsum(self.mass)])
        self.before = running[:-1] - running[self.first[self.row]]

    def _panel(self, started: np.ndarray) -> np.ndarray:
        """The last panel of each row for which ``started`` holds."""
        count = np.bincount(self.row, started, len(self.first)).astype(int)
        return np.minimum(self.first + np.maximum(count - 1, 0), len(self.row) - 1)

    def at(self, t: np.ndarray) -> np.ndarray:
        if not len(self.row):
            return np.zeros(len(t))
        k = self._panel(self.lower <= t[self.row])
        x = np.clip((t - self.lower[k]) / self.half[k] - 1, -1, 1)
        return self.before[k] + legendre.legval(x, self.coefs[:, k], tensor=False)

    def inverse(self, q: np.ndarray) -> np.ndarray:
        if not len(self.row):
            return np.zeros(len(q))
        k = self._panel(self.before < q[self.row])
        x, target, coefs = np.zeros(len(q)), q - self.before[k], self.coefs[:, k]
        for step in 0.5 ** np.arange(1, 36):
            x += np.where(legendre.legval(x, coefs, tensor=False) < target, step, -step)
        return self.lower[k] + (x + 1) * self.half[k]
