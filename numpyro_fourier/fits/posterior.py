"""The posterior of each row's latent under a fitted prior."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_fourier.columns import as_numpy
from numpyro_fourier.fits.cumulative import Cumulative
from numpyro_fourier.fits.inputs import as_count, finite_array, warn
from numpyro_fourier.fits.marginals import combine
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.quadrature import Panels
from numpyro_fourier.fits.rows import Rows
from numpyro_fourier.threads import one_blas_thread

_TOLERANCE = 1e-6
# Quantiles and probabilities are worked out this many at a time, which stays in the cache.
_CHUNK = 8192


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
        self._support = model.base.support
        self._edges = edges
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
        return f"Posterior({len(self.mean)} rows: mean, sd, lfsr, svalue, quantile(q), ...)"

    @cached_property
    def svalue(self) -> np.ndarray:
        """The expected share of wrong signs among the rows whose ``lfsr`` is at most this row's.

        Selecting the rows with ``svalue <= 0.1`` holds the false sign rate to 0.1.
        """
        return _running_mean(self.lfsr)

    @cached_property
    def qvalue(self) -> np.ndarray:
        """The expected share of rows at the point mass, among those no likelier to be than this.

        Selecting the rows with ``qvalue <= 0.1`` holds the false discovery rate to 0.1.
        """
        if self._rows.point_mass_at is None:
            raise ValueError(
                "`qvalue` needs a prior with a point mass, since otherwise no row is null. "
                "Fit with point_mass_at=0, or use `svalue`."
            )
        return _running_mean(self.point_mass_prob)

    def _integrate(self, rows: Rows) -> tuple[Panels, np.ndarray, np.ndarray]:
        # With no panel across zero, even a tiny probability of the other sign keeps its digits.
        panels, at_mass = rows.integrate(
            self._model.log_density, self._edges, _TOLERANCE, _zeros(rows)
        )
        return panels, *combine(self._model, panels, at_mass)

    @np.errstate(over="ignore", invalid="ignore")
    def _summarise(self, rows: Rows) -> np.ndarray:
        panels, log_marginal, at_mass = self._integrate(rows)
        support, point = self._support, rows.points
        masses = panels.masses * (1 - at_mass[panels.row, None])
        u = rows.latent(panels.row, panels.nodes)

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
        negative = (panels.upper <= _zeros(rows)[panels.row])[:, None] & (support.low < 0)
        lfsr = np.minimum(expect(negative, point <= 0), expect(~negative, point >= 0))
        return np.stack([mean, sd, np.minimum(lfsr, 1.0), at_mass, log_marginal, panels.error])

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
        distinct = np.arange(len(self._rows))
        table = np.broadcast_to(levels.reshape(-1, 1), (levels.size, len(distinct)))
        result = self._each(_Block.quantile, table, distinct)
        return result[:, self._index].reshape(*levels.shape, -1)

    def cdf(self, x: Any) -> np.ndarray:
        """The posterior probability that each row's latent is at most ``x``.

        Args:
            x: A number, or an array whose last axis has one entry for each row, or just one. A
                vector of any other length is a grid, as is ``grid[:, None]`` of any length.

        Returns:
            An array whose last axis runs over the rows.
        """
        values = as_numpy(x, "x")
        finite_array(np.where(np.isinf(values), 0, values), "x")
        size = len(self._index)
        if values.ndim == 1 and len(values) != size:
            values = values[:, None]
        if values.ndim and values.shape[-1] not in (1, size):
            raise ValueError(
                f"`x` has shape {values.shape}, but its last axis must have length 1 or {size}, "
                "the number of rows."
            )
        shape = (*values.shape[:-1], size)
        table = np.broadcast_to(values.astype(np.float64), shape).reshape(-1, size)
        return self._each(_Block.cdf, table, self._index).reshape(shape)

    def sample(self, rng_key: jax.Array, num_samples: int) -> np.ndarray:
        """Independent draws of every row's latent, of shape ``(num_samples, rows)``.

        Args:
            rng_key: A JAX random key.
            num_samples: The number of draws for each row.
        """
        shape = as_count(num_samples, "num_samples"), len(self._index)
        if not isinstance(rng_key, jax.Array | np.ndarray):
            raise TypeError(f"`rng_key` must be a key such as jax.random.key(0); got {rng_key!r}.")
        rng = np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))
        return self._each(_Block.quantile, rng.random(shape), self._index)

    @one_blas_thread()
    def _each(self, method: Callable, table: np.ndarray, index: np.ndarray) -> np.ndarray:
        """Apply a method of ``_Block`` to a table whose column j belongs to row ``index[j]``."""
        result, order = np.empty(table.shape), np.argsort(index)
        ordered = index[order]
        for span, part in self._rows.blocks(self._edges):
            panels, _, at_mass = self._integrate(part)
            block = _Block(part, Cumulative(panels), at_mass, self._distinct_means[span])
            columns = order[slice(*np.searchsorted(ordered, [span.start, span.stop]))]
            total = len(table) * len(columns)
            for start in range(0, total, _CHUNK):
                j, i = np.divmod(np.arange(start, min(start + _CHUNK, total)), len(table))
                j = columns[j]
                result[i, j] = method(block, index[j] - span.start, table[i, j])
        return result


class _Block:
    """The posteriors of some rows. On the circle, each is cut opposite its mean."""

    def __init__(self, rows: Rows, cdf: Cumulative, at_mass: np.ndarray, mean: np.ndarray) -> None:
        self.rows, self.cumulative, self.at_mass, self.mean = rows, cdf, at_mass, mean
        self.support, every = rows.likelihood.support, np.arange(len(rows))
        self.is_circle = self.support.kind == "circle"
        if self.is_circle:
            self.seam = self.support.link(mean + self.support.width / 2)
            self.origin = cdf.at(every, self.seam)
        self.points = self._unwrapped(every, rows.points)
        self.before = self._continuous(every, rows.points)

    def _unwrapped(self, k: np.ndarray, u: np.ndarray) -> np.ndarray:
        return self.mean[k] + self.support.link(u - self.mean[k]) if self.is_circle else u

    def _continuous(self, k: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The probability below u, apart from the point mass."""
        t = self.rows.link(k, u)
        below = self.cumulative.at(k, t)
        if self.is_circle:
            below = below - self.origin[k] + (t < self.seam[k])
        return below * (1 - self.at_mass[k])

    def cdf(self, k: np.ndarray, u: np.ndarray) -> np.ndarray:
        reached = self._unwrapped(k, u) >= self.points[k]
        return np.clip(self._continuous(k, u) + reached * self.at_mass[k], 0, 1)

    def quantile(self, k: np.ndarray, q: np.ndarray) -> np.ndarray:
        before, at_mass = self.before[k], self.at_mass[k]
        rest = np.where(q <= before, q, q - at_mass) / np.maximum(1 - at_mass, 1e-300)
        if self.is_circle:
            rest = np.mod(rest + self.origin[k], 1.0)
        u = self._unwrapped(k, self.rows.latent(k, self.cumulative.inverse(k, np.clip(rest, 0, 1))))
        return np.where((before < q) & (q <= before + at_mass), self.points[k], u)


def _zeros(rows: Rows) -> np.ndarray:
    """The link at which each row's latent is zero."""
    return rows.link(np.arange(len(rows)), np.zeros(len(rows)))


def _running_mean(rates: np.ndarray) -> np.ndarray:
    """For each rate, the mean of all those that are no greater."""
    ordered = np.sort(rates)
    count = np.searchsorted(ordered, rates, side="right")
    return np.cumsum(ordered)[count - 1] / count
