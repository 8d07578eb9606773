"""Empirical Bayes in one call: the distribution of a latent that is seen only through noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import numpyro.distributions as dist

from numpyro_fourier.fits import inputs
from numpyro_fourier.fits.bases import candidate_bases
from numpyro_fourier.fits.growth import fit_mixtures
from numpyro_fourier.fits.layout import Layout, locate, stable_range, survey
from numpyro_fourier.fits.likelihood import Likelihood
from numpyro_fourier.fits.marginals import Rows, build_kernel, distinct_rows
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.optimum import Optimum
from numpyro_fourier.fits.posterior import Posterior
from numpyro_fourier.fits.quadrature import refine_mesh
from numpyro_fourier.fits.results import Fit
from numpyro_fourier.fits.rowwise import check_rowwise
from numpyro_fourier.fits.selection import fit_bases, polish, promising_starts, search
from numpyro_fourier.fits.supports import Support, parse_support
from numpyro_fourier.fits.threads import one_blas_thread

_MAX_SURVEYED = 1000
_MAX_MESHES = 4
# The evidence suits the posterior as a whole, whose mode is smoother than its draws, and through
# noise the gap is wide. A lighter penalty gives better priors and posterior means in simulation.
_UNDERSMOOTHING = 3.0


class PriorFit(Fit):
    """The result of :func:`fit_prior`."""

    def __init__(
        self,
        fits: list[Optimum],
        smoothness: float,
        rows: Rows,
        weights: np.ndarray,
        edges: np.ndarray,
    ) -> None:
        self._likelihood, self._edges, self._point_mass_at = (
            rows.likelihood,
            edges,
            rows.point_mass_at,
        )
        self._row_shapes = [column.shape[1:] for column in rows.columns]
        posterior = Posterior(fits[0].model, edges, rows, np.arange(len(rows)))
        super().__init__(fits, weights @ posterior.log_marginal, smoothness)

    @property
    def point_mass_at(self) -> float | None:
        """Where the point mass is, or ``None`` if the prior has none."""
        return self._point_mass_at

    @property
    def point_mass_prob(self) -> float:
        """The prior probability of the point mass, or 0. ``distribution`` is the rest."""
        return self._model.point_mass_prob

    def posterior(self, data: Any, *covariates: Any) -> Posterior:
        """The posterior of each row's latent, for the fitted data or for new rows.

        Args:
            data: The observations, one for each row.
            *covariates: The same covariates as in the fit, for these rows.

        Returns:
            ``mean``, ``sd``, ``lfsr``, ``point_mass_prob``, ``log_marginal`` and ``quantile(q)``,
            each with one entry for each row.
        """
        return Posterior(self._model, self._edges, *self._rows(data, covariates))

    def _unshrunk(self, data: Any, *covariates: Any) -> np.ndarray:
        """Each row's own maximum-likelihood estimate: maybe an end of the support, or NaN."""
        rows, index = self._rows(data, covariates)
        support, estimates = self._likelihood.support, np.empty(len(rows))
        for block, part in rows.blocks(self._edges):
            left, peak, right = locate(part.log_likelihood, part.hints, support, 1e-6)
            ends = np.array([support.link_range]).repeat(len(part), axis=0)
            at_ends = part.log_likelihood(np.arange(len(part)), np.column_stack([ends, peak]))
            # A row that never falls far on one side may still peak before the end.
            rises = np.isnan([left, right]) & (at_ends[:, :2] > at_ends[:, 2:] - 1e-6).T
            rises |= np.isnan([left, right]) & np.isinf(at_ends[:, :2]).T
            estimates[block] = np.select(
                [rises.all(axis=0), *(rises & (support.kind != "circle"))],
                [np.nan, support.low, support.high],
                support.unlink(peak),
            )
        return estimates[index]

    def _rows(self, data: Any, covariates: tuple[Any, ...]) -> tuple[Rows, np.ndarray]:
        if len(covariates) != len(self._row_shapes) - 1:
            raise TypeError(
                f"The prior was fitted with {len(self._row_shapes) - 1} covariates, but "
                f"{len(covariates)} were given. Pass the same ones, in the same order."
            )
        columns = inputs.as_rows(data, covariates)
        shapes = [column.shape[1:] for column in columns]
        if [len(shape) for shape in shapes] != [len(shape) for shape in self._row_shapes]:
            raise ValueError(
                f"The rows of the data and covariates have shapes {shapes}, but had "
                f"{self._row_shapes} in the fit. The first axis must run over rows."
            )
        return distinct_rows(self._likelihood, columns, self._point_mass_at)

    def _summary(self) -> dict[str, str]:
        if self._point_mass_at is None:
            return super()._summary()
        return {**super()._summary(), "point_mass_prob": f"{self.point_mass_prob:.3f}"}


@one_blas_thread()
def fit_prior(
    likelihood: Callable[..., dist.Distribution],
    data: Any,
    *covariates: Any,
    support: str | tuple[float, float] = "real",
    weights: Any = None,
    point_mass_at: float | None = None,
    num_freqs: int | None = None,
    smoothness: float | None = None,
    period: float | None = None,
) -> PriorFit:
    """Estimate the distribution of a scalar latent u, of which each row of data has its own.

    The prior maximises the penalised marginal likelihood, which is integrated by adaptive
    quadrature in float64. Its base, number of frequencies and smoothness are chosen by their
    evidence. The fit is deterministic.

    Args:
        likelihood: ``likelihood(u, *covariates)`` returns the NumPyro distribution of the data
            given u. JAX compiles it, so write it with ``jax.numpy``.
        data: One observation for each row. Rows of a matrix are repeated measurements, or one
            multivariate observation.
        *covariates: Arrays with an entry for each row, such as trial counts or standard errors.
            A single number applies to every row.
        support: Where u lives: ``"real"``, ``"positive"``, ``"circle"`` or ``(low, high)``.
        weights: How many times each row occurs. Weights too small to be counts, such as those
            that sum to 1, are taken as relative.
        point_mass_at: A value, usually 0, at which the prior may have a point mass.
        num_freqs: The number of frequencies, at most 256. ``None`` chooses it, up to 128.
        smoothness: The weight of the roughness penalty. ``None`` chooses it.
        period: The length of the circle, such as 360 or 24. ``None`` means 2 pi.

    Returns:
        The fit, with ``distribution``, ``point_mass_prob``, ``log_likelihood``, ``num_freqs``,
        ``smoothness``, ``band`` and ``posterior``.

    Raises:
        ValueError: If the data are empty, constant, missing, infinite or impossible, or if the
            likelihood is undefined on part of ``support`` that matters.

    Example:
        >>> import numpyro.distributions as dist
        >>> hits, at_bats = [2, 31, 140, 9], [20, 100, 500, 60]
        >>> fit = fit_prior(lambda u, n: dist.Binomial(n, u), hits, at_bats, support=(0, 1))
        >>> abilities = fit.posterior(hits, at_bats).mean
    """
    num_freqs, smoothness = inputs.check_settings(num_freqs, smoothness)
    domain = parse_support(support, period)
    if point_mass_at is not None:
        point_mass_at = _check_point_mass(point_mass_at, domain)
    columns = inputs.as_rows(data, covariates)
    counts, factor = inputs.as_weights(weights, len(columns[0]))
    used = np.flatnonzero(counts)
    columns = [column[used] for column in columns]
    inputs.check_varies(columns[0])
    rows, index = distinct_rows(Likelihood(likelihood, domain), columns, point_mass_at)
    rows = Rows(rows.likelihood, rows.columns, used[rows.position], point_mass_at)
    counts = np.bincount(index, counts[used])

    layout = _lay_out(rows, counts)
    penalty = None if smoothness is None else smoothness * factor
    fits, edges = _select(rows, counts * factor, layout, num_freqs, penalty)
    chosen = fits[0].smoothness / factor if smoothness is None else smoothness
    fit = PriorFit(fits, chosen, rows, counts, edges)
    _check_defined(rows, len(rows) // 2, fits[0].model.quantiles(np.array([0.001, 0.999])))
    _check_stable(rows.likelihood, fits[0].model)
    return fit


def _check_point_mass(value: Any, support: Support) -> float:
    point = inputs.as_number(value, "point_mass_at")
    if support.kind == "circle":
        return float(support.link(np.array(point)))
    if not support.low <= point <= support.high:
        raise ValueError(
            f"`point_mass_at` is {point:g}, outside the support from {support.low:g} to "
            f"{support.high:g}. Put it inside or at an end."
        )
    return point


def _lay_out(rows: Rows, counts: np.ndarray) -> Layout:
    """Find the latent's scale from a sample of rows, and check the likelihood there."""
    likelihood, support = rows.likelihood, rows.likelihood.support
    if len(rows) > _MAX_SURVEYED:
        # Rows are sorted, so this is a stratified sample that includes both extremes.
        marks = np.linspace(0, counts.sum(), _MAX_SURVEYED)
        picks = np.minimum(np.searchsorted(np.cumsum(counts), marks), len(rows) - 1)
        picks, counts = np.unique(picks, return_counts=True)
        rows = rows.take(picks)
    likelihood.limits = stable_range(rows.log_likelihood, len(rows), support)
    latents = support.unlink(np.linspace(-1.0, 1.0, len(rows)))
    check_rowwise(likelihood.function, latents, rows.columns[1:])
    layout = survey(rows.log_likelihood, rows.hints, counts, support)
    if layout is None:
        rows.integrate(np.zeros_like, np.linspace(-3, 3, 7), 1.0)  # names an impossible row
        raise ValueError(
            "The data say nothing about the latent: no row's likelihood changes noticeably with "
            "u. Check that `likelihood` uses its first argument."
        )
    frame = layout.frame
    typical = int(np.nanargmin(np.abs(layout.anchors - frame.centre)))
    _check_defined(rows, typical, frame.centre + frame.spread * np.array([-1.5, 1.5]))
    return layout


def _check_defined(rows: Rows, row: int, t: np.ndarray) -> None:
    """Refuse a likelihood that is undefined at links where the prior has some mass."""
    likelihood, support = rows.likelihood, rows.likelihood.support
    points = support.unlink(np.clip(t, *likelihood.limits)).tolist()
    if not any(likelihood.complaint(rows.columns, row, u) for u in points):
        return
    # A plain value makes a clearer example than one far out in a tail.
    for u in [u for u in (-1.0, 2.0) if support.low < u < support.high] + points:
        if complaint := likelihood.complaint(rows.columns, row, u):
            raise ValueError(
                f"`likelihood` is not defined at u = {u:.4g} (row {rows.position[row]}): "
                f"{complaint} Set `support` to where u may lie, such as 'positive' for a rate "
                "or (0, 1) for a probability, or transform u inside the likelihood."
            )


def _check_stable(likelihood: Likelihood, model: Model) -> None:
    """Warn if the prior reaches where the likelihood was held constant."""
    limits = np.array(likelihood.limits)
    below, within = model.cdf(limits)
    if below + 1 - within > 0.01:
        edge = likelihood.support.unlink(limits)[int(below < 1 - within)]
        inputs.warn(
            f"`likelihood` seems to be mere rounding error beyond u = {edge:.4g}, so it was held "
            f"constant from there on, where {below + 1 - within:.0%} of the fitted prior lies. "
            "Write it for a latent on another scale, or narrow `support`."
        )


def _select(
    rows: Rows, counts: np.ndarray, layout: Layout, num_freqs: int | None, smoothness: float | None
) -> tuple[list[Optimum], np.ndarray]:
    """Search on the mesh, and again on a finer one if a prior turns out too narrow for it."""
    support, frame, edges = rows.likelihood.support, layout.frame, layout.edges
    with_mass = rows.point_mass_at is not None
    bases = candidate_bases(support, frame, 4 if counts.sum() >= 15 else 2, latent=True)

    order = np.argsort(layout.anchors)[: np.isfinite(layout.anchors).sum()]
    anchors = layout.anchors[order], layout.weights[order]
    most = int(counts.sum() // 8)

    def outgrown(models: list[Model]) -> np.ndarray | None:
        if all(len(refine_mesh(m.log_density, edges, 2e-3)) == len(edges) for m in models):
            return None
        finer = edges
        for model in models:
            finer = refine_mesh(model.log_density, finer, 1e-5)
        return finer

    for attempt in range(_MAX_MESHES):
        kernel = build_kernel(rows, counts, edges, frame, None)
        plain = fit_bases(kernel, bases, layout.guesses, with_mass)
        starts = promising_starts(plain + fit_mixtures(kernel, plain, *anchors, most))
        finer = outgrown(starts) if attempt < 2 else None
        if finer is None:
            fits = search(kernel, starts, num_freqs, smoothness)
            if smoothness is None:
                rougher = polish(kernel, fits[0], fits[0].smoothness / _UNDERSMOOTHING)
                # It is the estimate, but no part of the posterior from which bands are drawn.
                fits.insert(0, replace(rougher, log_evidence=-np.inf))
            finer = outgrown([fits[0].model])
        if finer is None:
            break
        edges = finer

    edges = refine_mesh(fits[0].model.log_density, edges, 1e-6)
    best = polish(build_kernel(rows, counts, edges, frame, fits[0].model), fits[0])
    return [best, *fits[1:]], refine_mesh(best.model.log_density, edges, 1e-6)
