"""Density estimation in one call."""

from typing import Any

import numpy as np
from scipy.special import xlogy

from numpyro_fourier.fits import inputs, samples
from numpyro_fourier.fits.bases import Frame, candidate_bases
from numpyro_fourier.fits.growth import fit_mixtures
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.optimum import Optimum
from numpyro_fourier.fits.results import Fit
from numpyro_fourier.fits.selection import (
    MAX_CHOSEN_FREQS,
    fit_bases,
    most_central,
    polish,
    promising_starts,
    search,
)
from numpyro_fourier.fits.supports import Support, parse_support
from numpyro_fourier.threads import one_blas_thread

# Fewer distinct values than this cannot inform a skew and a tail weight.
_MIN_FOR_SHAPE = 15
# A mixture has at most one component for this many distinct values.
_VALUES_PER_COMPONENT = 8
# Even Cauchy data leave a gap this many times their extent only once in 10,000 samples.
_STRAY_GAP = 1e4
# The frame is no wider than this many times the core of the data, however far an outlier lies.
_MAX_SPREAD = 100.0


class DensityFit(Fit):
    """The result of :func:`fit_density`."""


@one_blas_thread()
def fit_density(
    data: Any,
    *,
    support: str | tuple[float, float] = "real",
    weights: Any = None,
    num_freqs: int | None = None,
    smoothness: float | None = None,
    period: float | None = None,
    point_mass_at: float | None = None,
) -> DensityFit:
    """Estimate the density of one variable, with nothing to tune.

    The base distribution, the number of frequencies and the smoothness are chosen by their
    evidence. The fit is deterministic, computed in float64, and the same in any units. Data with
    many ties are read as rounded: each value stands for the interval around it.

    Args:
        data: One number for each row: a list, an array, a Series or a single-column frame.
        support: ``"real"``, ``"positive"``, ``"circle"`` or ``(low, high)``, of which either
            end may be infinite. An interval includes its ends, and a half-line does not.
        weights: How many times each row occurs. Fractional weights are taken as relative.
        num_freqs: The number of frequencies, at most 256. ``None`` chooses it, up to 128.
        smoothness: The weight of the roughness penalty. ``None`` chooses it.
        period: The length of the circle, such as 360 or 24. ``None`` means 2 pi.
        point_mass_at: A value, usually 0, that rows may equal exactly. Its share is counted apart,
            and ``distribution`` describes the other rows.

    Returns:
        The fit, with ``distribution``, ``point_mass_prob``, ``log_likelihood``, ``num_freqs``,
        ``smoothness`` and ``band``.

    Raises:
        ValueError: If the data are empty, constant, missing, infinite or outside the support.

    Warns:
        FitWarning: If no smooth density describes the data, or JAX's precision cannot hold it.

    Example:
        >>> fit = fit_density([1.8, 2.0, 2.3, 3.6, 4.1, 4.3, 4.5, 4.7], support="positive")
        >>> lower, upper = fit.band([2.0, 3.0, 4.0])
    """
    num_freqs, smoothness = inputs.check_settings(num_freqs, smoothness)
    domain = parse_support(support, period)
    values = inputs.as_vector(data, "data")
    counts, factor = inputs.as_weights(weights, len(values))
    point = domain.point_mass(point_mass_at)
    at_point = np.zeros(len(values), bool) if point is None else domain.equals(values, point)
    at_mass, used = counts[at_point].sum(), (counts > 0) & ~at_point
    domain.check(values, used)
    values, counts = values[used], counts[used]
    if at_mass and (not len(values) or np.ptp(values) == 0):
        raise ValueError(
            f"Apart from `point_mass_at`, {point:g}, `data` has fewer than two distinct values, "
            "which leaves no density to fit."
        )
    if domain.kind == "circle":
        if period is None and np.abs(values).max() > 4 * np.pi:
            inputs.warn(
                f"`data` reaches {np.abs(values).max():g}, but angles are taken as radians. Pass "
                "period=360 for degrees or period=24 for hours, or period=2 * pi to confirm."
            )
        if values.min() >= 0:
            domain = Support("circle", 0.0, domain.width)
        values, point = domain.link(values), domain.point_mass(point_mass_at)
    inputs.check_varies(values)
    values, index = np.unique(values, return_inverse=True)
    counts = np.bincount(index, counts)

    # Relative weights say nothing about ties, so repeats are then counted by rows.
    repeats = counts if factor == 1 else np.bincount(index)
    has_atom = _check_for_atom(values, repeats)
    _check_for_strays(domain.link(values), values, counts)
    step = samples.rounding_step(values, repeats)
    if factor == 1 and samples.are_copies(values, counts):
        # Copies say no more than weights do. The commonest value may be an atom, so is left out.
        factor = inputs.kish_factor(np.delete(counts, counts.argmax()))
    penalty = None if smoothness is None else smoothness * factor
    fits = _select(values, counts * factor, step, domain, num_freqs, penalty)

    model, t = fits[0].model, domain.link(values)
    if not has_atom:
        _check_agreement(model, values, counts * factor, step)
    log_likelihood = counts @ (model.log_density(t) - domain.log_jacobian(t))
    prob = at_mass / (at_mass + counts.sum())
    log_likelihood += xlogy(at_mass, prob) + counts.sum() * np.log1p(-prob)
    chosen = fits[0].smoothness / factor if smoothness is None else smoothness
    return DensityFit(fits, log_likelihood, chosen, point, prob)


def _select(
    values: np.ndarray,
    counts: np.ndarray,
    step: float,
    support: Support,
    num_freqs: int | None,
    smoothness: float | None,
) -> list[Optimum]:
    t = support.link(values)
    lower, centre, upper = samples.weighted_quantile(t, counts, np.array([0.25, 0.5, 0.75]))
    core = (upper - lower) / 1.35
    spread = 1.25 * np.average(np.abs(t - centre), weights=counts)
    mean = np.average(t, weights=counts)
    sd = spread * np.sqrt(np.average(((t - mean) / spread) ** 2, weights=counts))
    spread = min(spread, _MAX_SPREAD * core)
    # Below the spacing of the values a base could only be shrinking onto a tie.
    floor = 0.25 * np.quantile(np.diff(t), 0.25 if step else 0.1)
    frame = Frame(centre, spread, min(floor, spread / 2))

    max_size, max_freqs = (4 if len(values) >= _MIN_FOR_SHAPE else 2), MAX_CHOSEN_FREQS
    if support.kind == "interval" and (values[0] == support.low or values[-1] == support.high):
        max_size = 1  # the logit bases have no finite, positive density at an end
    if step:
        data = samples.as_cells(values, counts, step, support)
        max_freqs = int(min(max_freqs, np.ptp(values) / step + 1))
        if support.kind in ("interval", "circle"):
            max_freqs = int(min(MAX_CHOSEN_FREQS, support.width / step))
    else:
        data = samples.as_points(t, counts, centre, core)
    bases = candidate_bases(support, frame, max_size, latent=False)
    plain = fit_bases(data, bases, [(centre, core), (mean, sd)], point_mass=False)
    most = len(values) // _VALUES_PER_COMPONENT
    starts = promising_starts(plain + fit_mixtures(data, plain, t, counts, most))
    fits = most_central(search(data, starts, num_freqs, smoothness, max(max_freqs, 2)))
    return [polish(data, fits[0]), *fits[1:]]


def _check_for_atom(values: np.ndarray, counts: np.ndarray) -> bool:
    """Warn of one value that is far commoner than rounding could make it, and say if one is."""
    second, first = np.partition(counts, -2)[-2:]
    if found := bool(first > max(10 * second, 0.05 * counts.sum())):
        inputs.warn(
            f"{first / counts.sum():.0%} of `data` equals {values[counts.argmax()]:.10g} exactly, "
            "which no density can describe. Pass it as `point_mass_at`, to count those rows apart."
        )
    return found


def _check_for_strays(t: np.ndarray, values: np.ndarray, counts: np.ndarray) -> None:
    """Warn of a few values that lie absurdly far from the rest, as codes for missing data do."""
    lower, upper = np.searchsorted(np.cumsum(counts), counts.sum() * np.array([0.1, 0.9]))
    gaps, index = np.diff(t), np.arange(len(t) - 1)
    above = (index >= upper) & (gaps > _STRAY_GAP * (t[:-1] - t[lower]))
    below = (index < lower) & (gaps > _STRAY_GAP * (t[upper] - t[1:]))
    strays = np.concatenate([values[1:][above], values[:-1][below]])
    if upper > lower and len(strays):
        inputs.warn(
            f"`data` holds {strays[0]:.6g}, far beyond the rest, which lie mostly between "
            f"{values[lower]:.6g} and {values[upper]:.6g}. It distorts the fit and its band. "
            "If it is a code for a missing value, remove those rows."
        )


def _check_agreement(model: Model, values: np.ndarray, counts: np.ndarray, step: float) -> None:
    """Warn if the fitted cdf misses the data's by more than chance or rounding explains."""
    support, total = model.base.support, counts.sum()
    above = np.cumsum(counts) / total
    index = np.unique(np.searchsorted(above, np.linspace(0, above[-1], 500)))
    lower, upper = (end[index] for end in samples.cell_ends(values, counts, step))
    values, above, share = values[index], above[index], counts[index] / total
    if support.kind != "circle":
        lower, upper = support.link(lower), support.link(upper)
    # On the circle the cdf runs on past both ends, from an origin that is arbitrary.
    miss = np.maximum(above - model.cdf(upper), model.cdf(lower) - (above - share))
    distance = miss.max()
    if support.kind == "circle":
        distance = ((above - model.cdf(upper)).max() + (model.cdf(lower) - above + share).max()) / 2
    if distance > max(0.03, 1.7 / np.sqrt(total)):
        inputs.warn(
            f"The fit misses the data: its cdf is off by {distance:.2f} near "
            f"{values[miss.argmax()]:.6g}. The cause may be spikes, clusters far apart for their "
            "width, or a `num_freqs` or `smoothness` that you fixed. "
            "Fit such parts of the data separately, or transform them."
        )
