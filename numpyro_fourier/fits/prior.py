"""Empirical Bayes in one call: the distribution of a latent that is seen only through noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import numpyro.distributions as dist

from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.fits import inputs, storage
from numpyro_fourier.fits.derived import Derived, derive
from numpyro_fourier.fits.design import Design, are_constant, check_design, read_design
from numpyro_fourier.fits.draws import Draws, posterior_draws
from numpyro_fourier.fits.layout import locate, stable_range
from numpyro_fourier.fits.likelihood import Likelihood
from numpyro_fourier.fits.marginals import build_kernel
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.optimum import Optimum
from numpyro_fourier.fits.posterior import Posterior
from numpyro_fourier.fits.prior_search import (
    MAX_SURVEYED,
    check_defined,
    lay_out,
    select_shape,
    select_with_covariates,
)
from numpyro_fourier.fits.regression import Profile, place
from numpyro_fourier.fits.results import Fit
from numpyro_fourier.fits.rows import Rows, distinct_rows, stratified
from numpyro_fourier.fits.rowwise import check_rowwise
from numpyro_fourier.fits.supports import parse_support
from numpyro_fourier.threads import one_blas_thread

# A score statistic above this, five standard errors, shows that the mean lacks an intercept.
_NEEDS_INTERCEPT = 25.0


class PriorFit(Fit):
    """The result of :func:`fit_prior`.

    With covariates of the prior, u = X b + exp(W g) e. Then ``distribution``, ``band`` and the
    point mass describe e.

    Attributes:
        mean_coefs: b, with an entry for each column of ``prior_mean``.
        scale_coefs: g, with an entry for each column of ``prior_log_scale``.
        mean_coef_errors: The standard errors of b, which allow for the unknown shape.
        scale_coef_errors: Those of g.
    """

    def __init__(
        self,
        fits: list[Optimum],
        smoothness: float,
        rows: Rows,
        weights: np.ndarray,
        weight_factor: float,
        edges: np.ndarray,
        design: Design,
        profile: Profile | None,
    ) -> None:
        self._likelihood, self._edges, self._design = rows.likelihood, edges, design
        self._coef_axes: np.ndarray | None = profile.axes if profile else np.zeros((0, 0))
        coefs, errors = (profile.regression.coefs, profile.errors) if profile else np.zeros((2, 0))
        self._coefs = coefs
        self.mean_coefs, self.scale_coefs = design.split(coefs.copy())
        self.mean_coef_errors, self.scale_coef_errors = design.split(errors)
        self._row_shapes = [column.shape[1:] for column in rows.columns]
        # The data are kept until the band or a pickle needs draws, which then take their place.
        self._draws: Draws | None = None
        self._data: tuple[Rows, np.ndarray] | None = rows, weights * weight_factor
        model = fits[0].model
        total = weights @ Posterior(model, edges, rows, np.arange(len(rows))).log_marginal
        super().__init__(fits, total, smoothness, rows.point_mass_at, model.point_mass_prob)

    def posterior(
        self, data: Any, *covariates: Any, prior_mean: Any = None, prior_log_scale: Any = None
    ) -> Posterior:
        """The posterior of each row's latent, for the fitted data or for new rows.

        Args:
            data: The observations, one for each row.
            *covariates: The same covariates as in the fit, for these rows.
            prior_mean: The same columns as in the fit, if it had any, for these rows.
            prior_log_scale: Likewise.

        Returns:
            The :class:`Posterior`, whose summaries have one entry for each row.
        """
        columns = self._columns(data, covariates)
        design, matrix = read_design((prior_mean, prior_log_scale), len(columns[0]))
        self._design.check_matches(design)
        rows, index = distinct_rows(self._likelihood, columns, matrix, self._point_mass_at)
        if len(self._coefs):
            rows = place(rows, design, self._coefs)
        return Posterior(self._model, self._edges, rows, index)

    def derived(self, fn: Callable[[FourierBasis], Any], prob: float = 0.95) -> Derived:
        """The estimate, standard error and interval of ``fn(distribution)``.

        The error allows for uncertainty in the prior's shape, and in the choice of base, number of
        frequencies and smoothness. With covariates it allows for b and g in place of that choice.

        Args:
            fn: A smooth function of a distribution, which returns a number or an array, such as
                ``lambda prior: prior.mean``. Like ``distribution``, its argument has no point mass.
            prob: The probability of the interval.

        Returns:
            A named tuple of ``estimate``, ``standard_error``, ``lower`` and ``upper``, each shaped
            like the result of ``fn``.
        """
        if self._coef_axes is None:
            raise ValueError(
                "This fit has covariates, and the release that pickled it did not keep their "
                "coefficients' covariance, which `derived` needs. Call fit_prior again."
            )
        return derive(fn, self._fits, self._coef_axes, inputs.as_probability(prob))

    def _posterior_draws(self) -> Draws | None:
        if data := self._data:
            with one_blas_thread():
                kernel = build_kernel(*data, self._edges, self._model.base.frame, self._model)
                self._draws, self._data = posterior_draws(kernel, self._fits), None
        return self._draws

    def _write(self, own: dict[str, Any]) -> storage.State:
        likelihood, design = own.pop("_likelihood"), own.pop("_design")
        del own["mean_coefs"], own["scale_coefs"], own["_data"], own["_draws"]
        drawn = self._posterior_draws()
        return {
            **super()._write(own),
            "likelihood": likelihood.function,
            "link_limits": [float(limit) for limit in likelihood.limits],
            "mesh": own.pop("_edges"),
            "row_shapes": own.pop("_row_shapes"),
            "widths": design.widths,
            "labels": design.labels,
            "coefs": own.pop("_coefs"),
            "coef_errors": np.append(own.pop("mean_coef_errors"), own.pop("scale_coef_errors")),
            "coef_axes": own.pop("_coef_axes"),
            "band_draws": drawn._asdict() if drawn else None,
        }

    def _read(self, state: storage.State) -> None:
        super()._read(state)
        self._likelihood = Likelihood(state["likelihood"], self._model.base.support)
        self._likelihood.limits = tuple(state["link_limits"])
        self._edges, self._row_shapes = state["mesh"], state["row_shapes"]
        self._draws, self._data = state["band_draws"] and Draws(**state["band_draws"]), None
        self._design = design = Design(state["widths"], state["labels"])
        self._coefs, self._coef_axes = state["coefs"], state["coef_axes"]
        self.mean_coefs, self.scale_coefs = design.split(self._coefs.copy())
        self.mean_coef_errors, self.scale_coef_errors = design.split(state["coef_errors"])

    def _unshrunk(self, data: Any, *covariates: Any) -> np.ndarray:
        """Each row's own maximum-likelihood estimate: maybe an end of the support, or NaN."""
        columns = self._columns(data, covariates)
        rows, index = distinct_rows(self._likelihood, columns, np.zeros((len(columns[0]), 0)), None)
        support, estimates = self._likelihood.support, np.empty(len(rows))
        for block, part in rows.blocks(self._edges):
            left, peak, right = locate(part.log_likelihood, part.hints, support, 1e-6)
            ends = np.array([support.link_range]).repeat(len(part), axis=0)
            at_ends = part.log_likelihood(np.arange(len(part)), np.column_stack([ends, peak]))
            # A row that never falls far on one side may still peak before the end.
            rises = ((at_ends[:, :2] > at_ends[:, 2:] - 1e-6) | np.isinf(at_ends[:, :2])).T
            rises &= np.isnan(np.stack([left, right]))
            estimates[block] = np.select(
                [rises.all(axis=0), *(rises & (support.kind != "circle"))],
                [np.nan, support.low, support.high],
                support.unlink(peak),
            )
        return estimates[index]

    def _columns(self, data: Any, covariates: tuple[Any, ...]) -> list[np.ndarray]:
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
        return columns

    def _summary(self) -> dict[str, str]:
        summary = super()._summary()
        parts = {
            "mean_coefs": (self.mean_coefs, self.mean_coef_errors),
            "scale_coefs": (self.scale_coefs, self.scale_coef_errors),
        }
        for (name, (coefs, errors)), labels in zip(parts.items(), self._design.labels, strict=True):
            terms = [f"{c:.4g} (se {e:.2g})" for c, e in zip(coefs, errors, strict=True)]
            if labels:
                terms = [f"{label}: {term}" for label, term in zip(labels, terms, strict=True)]
            if terms:
                summary[name] = f"[{', '.join(terms)}]"
        return summary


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
    prior_mean: Any = None,
    prior_log_scale: Any = None,
) -> PriorFit:
    """Estimate the distribution of a scalar latent u, of which each row of data has its own.

    The prior maximises the penalised marginal likelihood, which is integrated by adaptive
    quadrature in float64. Its base, number of frequencies and smoothness are chosen by their
    evidence. The fit is deterministic.

    Args:
        likelihood: ``likelihood(u, *covariates)`` returns the NumPyro distribution of the data
            given u. JAX compiles it, so write it with ``jax.numpy``. It sees one row at a time.
        data: One observation for each row. Rows of a matrix are repeated measurements, or one
            multivariate observation.
        *covariates: Arrays with an entry for each row, such as trial counts or standard errors.
            A single number applies to every row.
        support: Where u lives: ``"real"``, ``"positive"``, ``"circle"`` or ``(low, high)``,
            of which either end may be infinite.
        weights: How many times each row occurs. Fractional weights are taken as relative.
        point_mass_at: A value, usually 0, at which the prior may have a point mass.
        num_freqs: The number of frequencies, at most 256. ``None`` chooses it, up to 128.
        smoothness: The weight of the roughness penalty. ``None`` chooses it.
        period: The length of the circle, such as 360 or 24. ``None`` means 2 pi.
        prior_mean: A vector or matrix X, with a row for each row of data. The latent is then
            ``X @ b + exp(W @ g) * e``, where e has the fitted prior. It needs real support.
        prior_log_scale: The vector or matrix W. The support must be real or positive.

    Returns:
        The fit, with ``distribution``, ``point_mass_prob``, ``log_likelihood``, ``num_freqs``,
        ``smoothness``, ``band``, ``posterior``, and the coefficients b and g with their errors.

    Raises:
        ValueError: If the data are empty, constant, missing, infinite or impossible, or if the
            likelihood is undefined on part of ``support`` that matters, or reads across rows, or
            if the prior's covariates are constant or collinear.

    Example:
        >>> import numpyro.distributions as dist
        >>> hits, at_bats = [2, 31, 140, 9], [20, 100, 500, 60]
        >>> fit = fit_prior(lambda u, n: dist.Binomial(n, u), hits, at_bats, support=(0, 1))
        >>> abilities = fit.posterior(hits, at_bats).mean
    """
    num_freqs, smoothness = inputs.check_settings(num_freqs, smoothness)
    domain = parse_support(support, period)
    point_mass_at = domain.point_mass(point_mass_at)
    columns = inputs.as_rows(data, covariates)
    design, matrix = read_design((prior_mean, prior_log_scale), len(columns[0]))
    counts, factor = inputs.as_weights(weights, len(columns[0]))
    used = np.flatnonzero(counts)
    columns, matrix = [column[used] for column in columns], matrix[used]
    inputs.check_varies(columns[0])
    check_design(design, matrix, domain)
    rows, index = distinct_rows(Likelihood(likelihood, domain), columns, matrix, point_mass_at)
    rows = replace(rows, position=used[rows.position])
    counts = np.bincount(index, counts[used])

    some = stratified(rows, counts, MAX_SURVEYED)[0]
    rows.likelihood.limits = stable_range(some.log_likelihood, len(some), domain)
    check_rowwise(likelihood, domain.unlink(np.linspace(-1.0, 1.0, len(rows))), rows.columns[1:])

    settings = num_freqs, None if smoothness is None else smoothness * factor
    profile = None
    if matrix.shape[1]:
        profile, fits, edges = select_with_covariates(design, rows, counts * factor, *settings)
        rows = place(rows, design, profile.regression.coefs)
        _check_intercept(profile, rows)
    else:
        fits, edges = select_shape(rows, counts * factor, lay_out(rows, counts), *settings)
    chosen = fits[0].smoothness / factor if smoothness is None else smoothness
    fit = PriorFit(fits, chosen, rows, counts, factor, edges, design, profile)
    check_defined(rows, len(rows) // 2, fits[0].model.quantiles(np.array([0.001, 0.999])))
    _check_stable(rows, fits[0].model)
    return fit


def _check_intercept(profile: Profile, rows: Rows) -> None:
    """Warn if the scale's coefficients are held back because they also move the mean."""
    free = rows.likelihood.support.kind == "real" and rows.point_mass_at is None
    if free and profile.intercept > _NEEDS_INTERCEPT and not are_constant(rows.design).any():
        inputs.warn(
            "`prior_log_scale` multiplies the prior's mean as well as its spread, and the data "
            "contradict that, so its coefficients are biased. Add a column of ones to `prior_mean`."
        )


def _check_stable(rows: Rows, model: Model) -> None:
    """Warn if a typical row's prior reaches where the likelihood was held constant."""
    ends = rows.held(np.array([-np.inf, np.inf]))
    limits = np.array(rows.likelihood.limits)
    if rows.placement is not None:
        limits = np.clip(
            rows.link(np.full(2, len(rows) // 2), ends), *model.base.support.link_range
        )
    below, within = model.cdf(limits)
    if below + 1 - within > 0.01:
        inputs.warn(
            f"`likelihood` seems to be mere rounding error beyond u = "
            f"{ends[int(below < 1 - within)]:.4g}, so it was held constant from there on, where "
            f"{below + 1 - within:.0%} of the fitted prior lies. "
            "Write it for a latent on another scale, or narrow `support`."
        )
