"""Rows of noisy data, each with its likelihood and the place of its prior."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from numpyro_fourier.fits import quadrature
from numpyro_fourier.fits.likelihood import Likelihood
from numpyro_fourier.fits.quadrature import LogDensity, Panels

_PANELS_PER_BLOCK = 2**15


@dataclass(frozen=True)
class Rows:
    """Distinct rows of data and covariates. ``position`` is where each first appeared.

    ``design`` holds the covariates of the prior. They give a ``placement``, whose columns are a
    shift, a scale and the point mass: a row's latent is shift + scale * e, with e from the prior.
    """

    likelihood: Likelihood
    columns: list[np.ndarray]
    position: np.ndarray
    point_mass_at: float | None
    design: np.ndarray
    placement: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.position)

    def take(self, index: np.ndarray | slice) -> "Rows":
        return replace(
            self,
            columns=[column[index] for column in self.columns],
            position=self.position[index],
            design=self.design[index],
            placement=None if self.placement is None else self.placement[index],
        )

    def blocks(self, edges: np.ndarray) -> Iterator[tuple[slice, "Rows"]]:
        size = max(_PANELS_PER_BLOCK // len(edges), 1)
        for start in range(0, len(self), size):
            yield slice(start, start + size), self.take(slice(start, start + size))

    @np.errstate(over="ignore")
    def latent(self, rows: np.ndarray, t: np.ndarray) -> np.ndarray:
        """The latent of row ``rows[i]`` at the prior's links ``t[i]``."""
        e = self.likelihood.support.unlink(t)
        if self.placement is None:
            return e
        shape = (-1,) + (1,) * (t.ndim - 1)
        u = self.placement[:, 1][rows].reshape(shape) * e
        u += self.placement[:, 0][rows].reshape(shape)
        return u

    def link(self, rows: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The inverse of ``latent``, for one value of each of these rows."""
        if self.placement is not None:
            u = (u - self.placement[rows, 0]) / self.placement[rows, 1]
        return self.likelihood.support.link(u)

    @property
    def points(self) -> np.ndarray:
        """Each row's point mass, or zero if there is none."""
        if self.placement is None or self.point_mass_at is None:
            return np.full(len(self), self.point_mass_at or 0.0)
        return self.placement[:, 2]

    def log_likelihood(self, rows: np.ndarray, t: np.ndarray) -> np.ndarray:
        return self.likelihood.at_values(self.columns, rows, self.held(self.latent(rows, t)))

    def held(self, u: np.ndarray) -> np.ndarray:
        """Latents, brought within the range in which the likelihood keeps its digits."""
        return np.clip(u, *self.likelihood.support.unlink(np.array(self.likelihood.limits)))

    @property
    def hints(self) -> np.ndarray:
        """The data themselves, which a likelihood often centres on the latent."""
        data = self.columns[0].reshape(len(self), -1).mean(axis=1)
        support = self.likelihood.support
        inside = ((data > support.low) & (data < support.high)) | (support.kind == "circle")
        return np.where(inside, self.link(np.arange(len(self)), data), 0.0)

    def integrate(
        self,
        log_prior: LogDensity,
        edges: np.ndarray,
        tolerance: float,
        cuts: np.ndarray | None = None,
    ) -> tuple[Panels, np.ndarray]:
        """Each row's integrand, and its log-likelihood at the point mass (-inf if none)."""
        panels = quadrature.integrate(
            self.log_likelihood, log_prior, edges, self.hints, tolerance, cuts
        )
        at_mass = np.full(len(self), -np.inf)
        if self.point_mass_at is not None:
            u = self.points[:, None]
            at_mass = self.likelihood.at_values(self.columns, np.arange(len(self)), u)[:, 0]
        impossible = np.isneginf(np.maximum(panels.log_integral, at_mass))
        if impossible.any():
            raise self.take(np.flatnonzero(impossible)).impossible()
        return panels, at_mass

    def impossible(self) -> ValueError:
        """The error for rows that no value of the latent explains."""
        first = int(self.position.argmin())
        data, *covariates = (column[first] for column in self.columns)
        given = f" with covariates {', '.join(map(str, covariates))}" if covariates else ""
        u = float(self.latent(np.array([first]), self.hints[[first]])[0])
        complaint = self.likelihood.complaint(self.columns, first, u)
        return ValueError(
            f"`data` at row {self.position[first]}, {data}{given}, is impossible for every value "
            "of the latent: it is outside the likelihood's support, or a covariate is invalid. "
            + (f"NumPyro says: {complaint} " if complaint else "")
            + "Correct the row, the likelihood or `support`."
        )


def distinct_rows(
    likelihood: Likelihood, columns: list[np.ndarray], design: np.ndarray, point: float | None
) -> tuple[Rows, np.ndarray]:
    """Merge equal rows. The second result gives each original row's place among them."""
    keys = [key for column in columns for key in column.reshape(len(column), -1).T]
    keys += list(design.T)
    order = np.lexsort(keys[::-1])
    new = np.zeros(len(order), bool)
    new[0] = True
    for key in keys:
        new[1:] |= key[order[1:]] != key[order[:-1]]
    index = np.empty(len(order), int)
    index[order] = np.cumsum(new) - 1
    return Rows(likelihood, columns, np.arange(len(order)), point, design).take(order[new]), index


def stratified(rows: Rows, counts: np.ndarray, size: int) -> tuple[Rows, np.ndarray]:
    """About ``size`` rows that span the data, both extremes included, and how many each counts."""
    if len(rows) <= size:
        return rows, counts
    # Rows are already sorted by their data, but not by what the prior's covariates leave of them.
    order = np.arange(len(rows)) if rows.placement is None else np.argsort(rows.hints)
    marks = np.linspace(0, counts.sum(), size)
    picks = np.minimum(np.searchsorted(np.cumsum(counts[order]), marks), len(rows) - 1)
    picks, counts = np.unique(order[picks], return_counts=True)
    return rows.take(picks), counts.astype(float)
