"""Pictures of a density, and of how a fitted prior shrinks estimates."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_fourier.almond.results.fitted import ALMONDFit
from numpyro_fourier.density import bases
from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.fits.inputs import as_vector
from numpyro_fourier.fits.prior import PriorFit
from numpyro_fourier.fits.results import Fit
from numpyro_fourier.fits.samples import rounding_step
from numpyro_fourier.fits.supports import Support
from numpyro_fourier.plots import vectors
from numpyro_fourier.plots.canvas import BLUE, GREY, VERMILION, column_name, plain, pyplot

_POINTS, _DRAWS = 800, 20_000
_LEVELS = np.linspace(0.001, 0.999, 201)
_SIZE = (6.4, 4.0)


@dataclass(frozen=True)
class _Curve:
    """A density on a grid. ``height`` is its largest value over the bulk of its mass."""

    grid: np.ndarray
    density: np.ndarray
    height: float
    support: Support


def _support_of(distribution: dist.Distribution) -> Support:
    bounds: Any = distribution.support
    low = float(getattr(bounds, "lower_bound", -np.inf))
    high = float(getattr(bounds, "upper_bound", np.inf))
    circular = getattr(distribution, "is_circular", False) or bounds is dist.constraints.circular
    return Support("circle" if circular else "interval", low, high)


@jax.jit
def _weighted_points(source: FourierBasis, levels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The base's quantiles and the series there, which compile far sooner than its own inverse."""
    tail = jnp.minimum(levels, 1 - levels)
    points = bases.quantile(source.base_dist, levels > 0.5, jnp.log(tail), tail)
    return points, jnp.exp(source.log_prob(points) - source.base_dist.log_prob(points))


def _rough_quantiles(source: dist.Distribution) -> np.ndarray:
    if isinstance(source, FourierBasis):
        levels = (np.arange(_DRAWS) + 0.5) / _DRAWS
        points, weights = np.asarray(_weighted_points(source, levels), float)
        return np.quantile(points, _LEVELS, weights=np.nan_to_num(weights), method="inverted_cdf")
    draws = jax.jit(lambda key: source.sample(key, (_DRAWS,)))(jax.random.key(0))
    return np.quantile(np.asarray(draws, float), _LEVELS)


def _curve(source: Any, data: np.ndarray | None) -> _Curve:
    if isinstance(source, Fit):
        # Fits evaluate themselves in float64, so this works for data that float32 cannot hold.
        model, support = source._model, source._model.base.support
        quantiles = support.unlink(model.quantiles(_LEVELS))

        def log_density(u: np.ndarray) -> np.ndarray:
            t = support.link(u)
            return model.log_density(t) - support.log_jacobian(t)

    else:
        support, log_density = _support_of(source), jax.jit(source.log_prob)
        quantiles = _rough_quantiles(source)

    if support.kind == "circle":
        grid = np.linspace(support.low, support.high, _POINTS)
    else:
        low, high = quantiles[[0, -1]]
        if data is not None:
            low, high = min(low, data.min()), max(high, data.max())
        # Heavy tails would squeeze all that matters into a sliver.
        first, last = quantiles[[10, -11]]
        low, high = max(low, first - (last - first)), min(high, last + (last - first))
        margin = 0.04 * (high - low)
        low, high = max(low - margin, support.low), min(high + margin, support.high)
        even = low + (high - low) * (np.arange(_POINTS) + 0.5) / _POINTS
        grid = np.union1d(even, quantiles[(quantiles > even[0]) & (quantiles < even[-1])])
    density = np.exp(np.asarray(log_density(grid), float))
    # A density may be infinite at an end of its support, so the very ends do not set the height.
    return _Curve(grid, density, density[10:-10].max(), support)


def _histogram(data: np.ndarray, curve: _Curve) -> tuple[np.ndarray, np.ndarray]:
    """Heights and edges. Bins hold whole rounding steps, or some would catch more than others."""
    circle = curve.support.kind == "circle"
    data = curve.support.link(data) if circle else data
    low, high = curve.grid[[0, -1]]
    values, counts = np.unique(data, return_counts=True)
    step = rounding_step(values, counts) if len(values) > 1 else 0.0
    number = int(np.clip(2 * np.sqrt(len(data)), 8, 36 if circle else 60))
    width = (high - low) / number
    if step > width / 50:
        width = step * max(round(width / step), 1)
        anchor = values[counts.argmax()] - step / 2
        low = anchor - width * np.ceil((anchor - low) / width)
    if circle:
        edges = np.linspace(low, low + curve.support.width, round(curve.support.width / width) + 1)
        data = low + np.mod(data - low, curve.support.width)
    else:
        edges = np.clip(np.arange(low, high + width, width), curve.support.low, curve.support.high)
        edges = np.unique(edges)
    return np.histogram(data, edges)[0] / (len(data) * np.diff(edges)), edges


def _label_circle(ax: Any, support: Support) -> None:
    """Radians run anticlockwise from the right. Any other unit reads like a clock or a compass."""
    radians = np.isclose(support.width, 2 * np.pi)
    count = 4 if radians else next((n for n in (8, 6, 7, 5) if support.width % n == 0), 4)
    values = support.link(support.width * np.arange(count) / count)
    if radians:
        labels = ["0", "π/2", "π", "−π/2" if values[-1] < 0 else "3π/2"]
    else:
        labels = [f"{value:.4g}" for value in values]
        ax.set_theta_zero_location("N")
        ax.set_theta_direction(-1)
    ax.set_xticks(2 * np.pi * np.arange(count) / count, labels)
    ax.yaxis.set_major_locator(pyplot().MaxNLocator(4, prune="lower"))
    ax.tick_params(axis="y", labelsize="small")


def _latent_name(fit: PriorFit) -> str:
    """With covariates, the prior is that of what they leave of the latent."""
    mean, scale = "X b + " * bool(len(fit.mean_coefs)), "exp(W g) " * bool(len(fit.scale_coefs))
    return f"e, where the latent is {mean}{scale}e" if mean or scale else "latent value"


def plot_density(
    fit_or_distribution: Any, data: Any = None, *, site: str | None = None, ax: Any = None
) -> Any:
    """Draw a density, with a fit's 95% band and a histogram of the data.

    A density on the circle gets polar axes. A point mass is marked with its probability, and the
    curve, band and histogram are scaled to what remains. Very long tails are cut off.

    A density of vectors gets contours that enclose 25, 50, 75, 90 and 99% of its mass. With more
    than two dimensions, a triangle of panels shows every pair and every margin.

    Args:
        fit_or_distribution: The result of ``fit_density``, ``fit_prior``, ``ALMOND.fit`` or
            ``fit_mixed``, or any continuous NumPyro distribution of scalars or vectors.
        data: Values to show as a histogram. The name of a Series labels the axis. For vectors,
            rows to show as points, and a table's columns label the axes.
        site: For the result of ``ALMOND.fit``, the sample site whose distribution to draw.
            For that of ``fit_mixed``, the grouping factor, if there are several.
        ax: The Matplotlib axes to draw on. ``None`` makes a new figure. More than two
            dimensions take a square array of axes.

    Returns:
        The axes, or their array.
    """
    if isinstance(inner := getattr(fit_or_distribution, "fit", None), ALMONDFit):
        fit_or_distribution, site = inner, fit_or_distribution._sampled_site(site)
    if isinstance(fit_or_distribution, ALMONDFit) != (site is not None):
        raise TypeError(
            '`site` goes with the result of ALMOND.fit, as in plot_density(fit, site="u").'
        )
    if site is None:
        return _draw(fit_or_distribution, data, ax)
    with jax.enable_x64(fit_or_distribution._double):
        source = fit_or_distribution.distribution(site)
        return _draw(source, data, ax, site, partial(fit_or_distribution.band, site))


def _draw(source: Any, data: Any, ax: Any, site: str | None = None, limits: Any = None) -> Any:
    plt, limits = pyplot(), source.band if isinstance(source, Fit) else limits
    if not isinstance(source, Fit | dist.Distribution):
        raise TypeError(
            "plot_density takes the result of fit_density, fit_prior or ALMOND.fit, or a NumPyro "
            f"distribution; got {type(source).__name__}. For a model, use fitted_distribution."
        )
    if isinstance(source, dist.Distribution):
        vector = source.event_dim == 1 and source.event_shape[0] > 1
        if source.batch_shape or (source.event_dim and not vector) or source.is_discrete:
            raise ValueError(
                "plot_density draws one continuous scalar or vector distribution; got a "
                f"{type(source).__name__} of shape {source.shape()}. Draw a batch one at a time."
            )
        if vector:
            return vectors.draw(source, data, ax, site)
    values = None if data is None else as_vector(data, "data")
    fit = source if isinstance(source, Fit) else None
    point, shown = fit.point_mass_at if fit else None, 1.0
    if fit and point is not None and values is not None:
        apart = fit._model.base.support.equals(values, point)
        values, shown = None if apart.all() else values[~apart], 1 - apart.mean()
    curve = _curve(source, values)
    if ax is None:
        projection = "polar" if curve.support.kind == "circle" else None
        ax = plt.figure(figsize=_SIZE, layout="constrained").add_subplot(projection=projection)
    polar = ax.name == "polar"
    if polar and curve.support.kind != "circle":
        raise ValueError("Polar axes suit only a density on the circle. Pass ordinary axes.")
    # Earlier drawings on the same axes stay in view.
    earlier = ax.get_ylim()[1] if ax.has_data() else 0.0
    unit = 2 * np.pi / curve.support.width if polar else 1.0
    prior = source if isinstance(source, PriorFit) else None
    share = 1 - fit.point_mass_prob if fit else 1.0
    height = share * curve.height

    if values is not None:
        heights, edges = _histogram(values, curve)
        heights, widths = shown * heights, unit * np.diff(edges)
        ax.bar(unit * edges[:-1], heights, widths, align="edge", color=GREY, lw=0, label="data")
        height = max(height, heights.max())
    if limits:
        lower, upper = (share * limit for limit in limits(curve.grid))
        band = {"color": BLUE, "alpha": 0.25, "lw": 0, "zorder": 1.5, "label": "95% band"}
        ax.fill_between(unit * curve.grid, lower, upper, **band)
        # Only beside a pole, which the curve itself leaves the axes for, is the band cut off.
        whole = curve.height >= curve.density.max() and np.isfinite(upper).all()
        height = max(height, upper.max() if whole else min(upper[10:-10].max(), 1.5 * height))
    label = "fitted prior" if prior else "fit" if limits else "density"
    ax.plot(unit * curve.grid, share * curve.density, color=BLUE, lw=1.8, label=label)
    if fit and point is not None:
        label = f"point mass, probability {fit.point_mass_prob:.2f}"
        ax.axvline(unit * point, color=VERMILION, ls="--", label=label)

    ax.set_ylim(0, max(1.08 * height, earlier))
    name = column_name(data, _latent_name(prior) if prior else plain(site or "value"))
    if polar:
        _label_circle(ax, curve.support)
        ax.set_xlabel(name)
        ax.set_ylabel("density (radius)", labelpad=30)
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1.05, 1.0))
    else:
        ax.set(xlabel=name, ylabel="density")
        ax.legend(edgecolor="none")
    return ax


def plot_shrinkage(
    fit: PriorFit,
    data: Any,
    *covariates: Any,
    prior_mean: Any = None,
    prior_log_scale: Any = None,
    ax: Any = None,
) -> Any:
    """Draw each row's posterior mean against the estimate from that row alone.

    Points far from the diagonal were shrunk most. Colour shows the posterior standard deviation.
    A row whose own estimate is infinite is drawn as a triangle at the edge, and one that says
    nothing about its latent is left out.

    Args:
        fit: The result of ``fit_prior``.
        data: The observations, as for ``fit.posterior``.
        *covariates: The same covariates as in the fit.
        prior_mean: The same columns as in the fit, if it had any.
        prior_log_scale: Likewise.
        ax: The Matplotlib axes to draw on. ``None`` makes a new figure.

    Returns:
        The axes.
    """
    plt = pyplot()
    if not isinstance(fit, PriorFit):
        raise TypeError(f"plot_shrinkage takes the result of fit_prior; got {type(fit).__name__}.")
    design = {"prior_mean": prior_mean, "prior_log_scale": prior_log_scale}
    posterior, alone = fit.posterior(data, *covariates, **design), fit._unshrunk(data, *covariates)
    mean, sd, support = posterior.mean, posterior.sd, fit._model.base.support
    if support.kind == "circle":
        # The nearest turn, so that a small move across the seam looks small.
        mean = np.where(np.isnan(alone), mean, alone + support.link(mean - alone))
    if ax is None:
        ax = plt.figure(figsize=_SIZE, layout="constrained").add_subplot()

    known = np.concatenate([alone[np.isfinite(alone)], mean])
    margin = 0.05 * np.ptp(known)
    left, right = known.min() - margin, known.max() + margin
    style = {"cmap": "viridis", "vmin": sd.min(), "vmax": sd.max(), "lw": 0, "rasterized": True}
    finite = np.isfinite(alone)
    points = ax.scatter(alone[finite], mean[finite], c=sd[finite], s=14, **style)
    for end, edge, marker in ((-np.inf, left, "<"), (np.inf, right, ">")):
        if (rows := alone == end).any():
            label = f"own estimate is {'−' * (end < 0)}∞"
            x = np.full(rows.sum(), edge)
            ax.scatter(x, mean[rows], c=sd[rows], s=28, marker=marker, label=label, **style)
    middle = float(np.median(mean))
    ax.axline((middle, middle), slope=1, color="0.35", ls="--", lw=1, label="no shrinkage")
    ax.figure.colorbar(points, ax=ax, label="posterior standard deviation")
    ax.set(xlabel="estimate from the row alone", ylabel="posterior mean")
    ax.legend(frameon=False, loc="lower right")
    return ax
