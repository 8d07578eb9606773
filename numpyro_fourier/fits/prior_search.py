"""The search for a prior: its mesh, its shape, and the coefficients of its covariates."""

from dataclasses import replace

import numpy as np

from numpyro_fourier.fits.bases import Base, candidate_bases
from numpyro_fourier.fits.design import Design
from numpyro_fourier.fits.growth import fit_mixtures
from numpyro_fourier.fits.layout import Layout, survey
from numpyro_fourier.fits.marginals import build_kernel
from numpyro_fourier.fits.mixture import Mixture
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.observations import Kernel
from numpyro_fourier.fits.optimum import Optimum
from numpyro_fourier.fits.quadrature import refine_mesh
from numpyro_fourier.fits.regression import Profile, first_guess, maximise_coefs
from numpyro_fourier.fits.rows import Rows, stratified
from numpyro_fourier.fits.selection import fit_bases, polish, promising_starts, search

MAX_SURVEYED = 1000
_MAX_MESHES = 4
# The evidence suits the posterior as a whole, whose mode is smoother than its draws, and through
# noise the gap is wide. A lighter penalty gives better priors and posterior means in simulation.
_UNDERSMOOTHING = 3.0
# Fewer rows than this cannot inform a skew and a tail weight, or one more component.
_MIN_FOR_SHAPE = 15
# Noise hides the widths of a mixture's components, so where a series does nearly as well, it gives
# the better prior and the narrower band. A mixture has to lead by this many nats, or by twice as
# many if it does not also have the higher likelihood.
_MIXTURE_HANDICAP = 5.0
# Coefficients from this many rows are near enough to choose the shape for all of them.
_PILOT_ROWS = 4000
# The shape is chosen again if the coefficients then gain this many nats, and this many a row.
_STALE_GAIN, _STALE_GAIN_PER_ROW = 1.0, 0.003
_MAX_ROUNDS = 4


def lay_out(rows: Rows, counts: np.ndarray) -> Layout:
    """Find the latent's scale from a sample of rows, and check the likelihood there."""
    rows, counts = stratified(rows, counts, MAX_SURVEYED)
    layout = survey(rows.log_likelihood, rows.hints, counts, rows.likelihood.support)
    if layout is None:
        rows.integrate(np.zeros_like, np.linspace(-3, 3, 7), 1.0)  # names an impossible row
        raise ValueError(
            "The data say nothing about the latent: no row's likelihood changes noticeably with "
            "u. Check that `likelihood` uses its first argument."
        )
    frame = layout.frame
    typical = int(np.nanargmin(np.abs(layout.anchors - frame.centre)))
    check_defined(rows, typical, frame.centre + frame.spread * np.array([-1.5, 1.5]))
    return layout


def check_defined(rows: Rows, row: int, t: np.ndarray) -> None:
    """Refuse a likelihood that is undefined at links where the prior has some mass."""
    likelihood, support = rows.likelihood, rows.likelihood.support
    points = rows.held(rows.latent(np.full(len(t), row), t)).tolist()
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


def _choose(kernel: Kernel, fits: list[Optimum], smoothness: float | None) -> list[Optimum]:
    """From the fits ranked by evidence, the estimate followed by the candidates for its band."""

    def with_estimate(some: list[Optimum]) -> list[Optimum]:
        if smoothness is not None:
            return some
        rougher = polish(kernel, some[0], some[0].smoothness / _UNDERSMOOTHING)
        # It is the estimate, but no part of the posterior from which bands are drawn.
        return [replace(rougher, log_evidence=-np.inf), *some]

    options = [with_estimate(fits)]
    single = [fit for fit in fits if not isinstance(fit.model.base, Mixture)]
    if single and 0 < fits[0].log_evidence - single[0].log_evidence < _MIXTURE_HANDICAP:
        options.append(with_estimate(single))
    return max(options, key=lambda option: kernel.log_likelihood(option[0].model))


def select_shape(
    rows: Rows, counts: np.ndarray, layout: Layout, num_freqs: int | None, smoothness: float | None
) -> tuple[list[Optimum], np.ndarray]:
    """Search on the mesh, and again on a finer one if a prior turns out too narrow for it."""
    support, frame, edges = rows.likelihood.support, layout.frame, layout.edges
    with_mass, most = rows.point_mass_at is not None, int(counts.sum() // _MIN_FOR_SHAPE)
    bases = candidate_bases(support, frame, 4 if most else 2, latent=True)
    order = np.argsort(layout.anchors)[: np.isfinite(layout.anchors).sum()]
    anchors, weights = layout.anchors[order], layout.weights[order]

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
        mixtures = fit_mixtures(kernel, plain, anchors, weights, most, _MIXTURE_HANDICAP)
        starts = promising_starts(plain + mixtures)
        finer = outgrown(starts) if attempt < 2 else None
        if finer is None:
            fits = _choose(kernel, search(kernel, starts, num_freqs, smoothness), smoothness)
            finer = outgrown([fits[0].model])
        if finer is None:
            break
        edges = finer

    edges = refine_mesh(fits[0].model.log_density, edges, 1e-6)
    best = polish(build_kernel(rows, counts, edges, frame, fits[0].model), fits[0])
    return [best, *fits[1:]], refine_mesh(best.model.log_density, edges, 1e-6)


def select_with_covariates(
    design: Design, rows: Rows, counts: np.ndarray, num_freqs: int | None, smoothness: float | None
) -> tuple[Profile, list[Optimum], np.ndarray]:
    """Alternate between choosing the shape, and fitting it together with the coefficients."""
    pilot, pilot_counts = stratified(rows, counts, _PILOT_ROWS)
    lay_out(pilot, pilot_counts)  # refuses a likelihood that cannot be fitted at all
    regression = first_guess(design, pilot, pilot_counts, rows)

    # A plain normal brings the coefficients near, where a flexible shape would hide their errors.
    placed = regression.place(pilot)
    layout = lay_out(placed, pilot_counts)
    kernel = build_kernel(placed, pilot_counts, layout.edges, layout.frame, None)
    normal = Base("normal", 2, rows.likelihood.support, layout.frame)
    for fit in fit_bases(kernel, [normal], layout.guesses, rows.point_mass_at is not None):
        profile, _ = maximise_coefs(regression, fit, pilot, pilot_counts, layout.edges)
        regression = profile.regression

    for some, weights in [(pilot, pilot_counts)] * (pilot is not rows) + [(rows, counts)]:
        for _ in range(_MAX_ROUNDS):
            placed = regression.place(some)
            layout = lay_out(placed, weights)
            fits, edges = select_shape(placed, weights, layout, num_freqs, smoothness)
            profile, gain = maximise_coefs(regression, fits[0], some, weights, layout.edges)
            regression = profile.regression
            if gain < _STALE_GAIN + _STALE_GAIN_PER_ROW * weights.sum():
                break
    edges = refine_mesh(profile.fit.model.log_density, edges, 1e-6)
    return profile, *regression.uncentred([profile.fit, *fits[1:]], edges)
