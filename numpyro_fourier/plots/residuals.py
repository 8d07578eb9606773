"""Quantile residuals against the uniform, and against the predictions."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from numpyro_fourier.almond.results.fitted import unwrapped
from numpyro_fourier.plots.canvas import BLUE, GREY, VERMILION, plain, pyplot

_MOST_POINTS = 3000  # beyond which a scatter is a blot
_ROWS_A_BIN, _MOST_BINS = 60, 10
_QUARTILES = (0.25, 0.5, 0.75)


def _against_uniform(ax: Any, quantiles: np.ndarray) -> None:
    from scipy import stats

    count = len(quantiles)
    even, reach = (np.arange(count) + 0.5) / count, stats.kstwo.ppf(0.95, count)
    ends = np.array([0.0, 1.0])
    ax.fill_between(ends, ends - reach, ends + reach, color=GREY, alpha=0.5, lw=0, label="95% band")
    ax.plot(ends, ends, color="0.35", ls="--", lw=1, label="uniform")
    ax.plot(even, np.sort(quantiles), color=BLUE, lw=1.8, label="residuals")
    p_value = stats.kstest(quantiles, "uniform").pvalue
    ax.set_title(f"Kolmogorov–Smirnov test: p = {p_value:.2g}", fontsize="medium")
    ax.set_xlabel("uniform quantile")
    ax.legend(frameon=False, loc="upper left")


def _against_predictions(ax: Any, quantiles: np.ndarray, predicted: np.ndarray) -> None:
    count, quantiles = len(quantiles), quantiles[np.argsort(predicted)]
    ranks, every = (np.arange(count) + 0.5) / count, -(-count // _MOST_POINTS)
    ax.scatter(ranks[::every], quantiles[::every], s=7, color=BLUE, alpha=0.4, lw=0)
    bins = np.array_split(np.arange(count), int(np.clip(count // _ROWS_A_BIN, 1, _MOST_BINS)))
    found = np.array([np.quantile(quantiles[rows], _QUARTILES) for rows in bins])
    ax.hlines(_QUARTILES, 0, 1, color="0.35", ls="--", lw=1)
    ax.plot([ranks[rows].mean() for rows in bins], found, "o-", color=VERMILION, ms=4)
    ax.set_title("Quartiles (solid), and as expected (dashed)", fontsize="medium")
    ax.set_xlabel("prediction, as a rank")


def plot_residuals(
    fit: Any,
    *,
    site: str | None = None,
    redraw: Collection[str] = (),
    rng_key: jax.Array | None = None,
) -> Any:
    """Draw a fit's quantile residuals against the uniform, and against the predictions.

    If the model holds, the curve on the left stays in its band and the quartiles on the right are
    level. An S shape shows overdispersion, and a curve that starts low shows excess zeros. The
    band and the test assume independent residuals, which they are unless latents are redrawn.

    Args:
        fit: The result of ``ALMOND.fit`` or ``fit_mixed``.
        site: As for :meth:`ALMONDFit.residuals`.
        redraw: Likewise.
        rng_key: A JAX random key. None is a fixed one.

    Returns:
        An array of the two Matplotlib Axes.
    """
    key = np.zeros(2, np.uint32) if rng_key is None else rng_key
    name, quantiles, predicted = unwrapped(fit, "fit")._residuals(key, site, redraw)
    shown = ~np.isnan(quantiles)
    axes = pyplot().figure(figsize=(9, 4.2), layout="constrained").subplots(1, 2)
    _against_uniform(axes[0], quantiles[shown])
    _against_predictions(axes[1], quantiles[shown], predicted[shown])
    for ax in axes:
        ax.set(xlim=(0, 1), ylim=(-0.01, 1.01), ylabel=f"quantile residual of {plain(name)}")
    return axes
