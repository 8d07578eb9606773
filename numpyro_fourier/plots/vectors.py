"""Pictures of a density of vectors: contours for a pair, and for more every pair and margin."""

import itertools
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import ndimage

from numpyro_fourier.columns import as_numpy
from numpyro_fourier.plots.canvas import BLUE, GREY, plain, pyplot

_MASSES = np.array([0.99, 0.9, 0.75, 0.5, 0.25])
_CELLS, _BINS = 200, 80  # on each axis: where the density is evaluated, and where draws are counted
_DRAWS, _BATCHES = 10_000, 20
_BLUR = 1.5  # bins, which hides the noise of the counts and little of the shape
_TAIL, _MARGIN = 0.001, 0.1
_PANEL = 1.9  # inches


def _contours(ax: Any, x: np.ndarray, y: np.ndarray, masses: np.ndarray) -> list[Any]:
    """Of the highest density regions, from the masses of equal cells. It returns their legend."""
    plt, ordered = pyplot(), np.sort(masses.ravel())[::-1]
    levels = ordered[np.searchsorted(ordered.cumsum(), _MASSES * ordered.sum())]
    # On a flat top several regions have one edge.
    levels, first = np.unique(levels, return_index=True)
    colours = plt.get_cmap("Blues")(np.linspace(0.15, 0.85, len(_MASSES)))[first]
    ax.contourf(x, y, masses.T, [*levels, 2 * ordered[0]], colors=colours)
    ax.contour(x, y, masses.T, levels, colors=BLUE, linewidths=0.5)
    pairs = zip(colours[::-1], _MASSES[first][::-1], strict=True)
    return [plt.Rectangle((0, 0), 1, 1, color=x, label=f"{mass:.0%}") for x, mass in pairs]


def _scatter(ax: Any, points: np.ndarray | None, i: int, j: int) -> None:
    if points is not None:
        size = np.clip(2000 / len(points), 1, 12)
        ax.scatter(*points[:, [i, j]].T, s=size, c="0.15", lw=0, alpha=0.6, rasterized=True)


def _checked(data: Any, dim: int) -> np.ndarray:
    points = np.asarray(as_numpy(data, "data"), float)
    if points.ndim != 2 or points.shape[1] != dim or not points.size:
        raise ValueError(f"`data` has shape {points.shape}. Give rows of {dim} coordinates.")
    if not np.isfinite(points).all():
        raise ValueError("`data` has values that are NaN or infinite. Drop those rows.")
    return points


def _limits(draws: np.ndarray, points: np.ndarray | None) -> np.ndarray:
    """Of shape (dim, 2)."""
    low, first, last, high = np.quantile(draws, [_TAIL, 0.05, 0.95, 1 - _TAIL], axis=0)
    if points is not None:
        low, high = np.minimum(low, points.min(0)), np.maximum(high, points.max(0))
    # Heavy tails would squeeze all that matters into a sliver.
    low, high = np.maximum(low, 2 * first - last), np.minimum(high, 2 * last - first)
    return np.stack([low, high], 1) + _MARGIN * np.outer(high - low, [-1, 1])


def _centres(limits: np.ndarray, count: int) -> np.ndarray:
    return limits[:, :1] + np.diff(limits) * (np.arange(count) + 0.5) / count


def _plane(source: Any, limits: np.ndarray, points: Any, names: list[str], ax: Any) -> Any:
    if ax is None:
        ax = pyplot().figure(figsize=(6.0, 4.6), layout="constrained").add_subplot()
    x, y = _centres(limits, _CELLS)
    grid = np.stack(np.meshgrid(x, y, indexing="ij"), -1)
    logs = jax.jit(lambda z: (source.log_prob(z), source.support(z)))(grid)
    logs = np.where(np.asarray(logs[1]), np.asarray(logs[0], float), -np.inf)
    handles = _contours(ax, x, y, np.exp(logs - logs.max()))
    _scatter(ax, points, 0, 1)
    ax.set(xlabel=names[0], ylabel=names[1], xlim=limits[0], ylim=limits[1])
    ax.legend(handles=handles, title="mass inside", frameon=False, loc=(1.02, 0.6))
    return ax


def _pairs(draws: np.ndarray, limits: np.ndarray, points: Any, names: list[str], axes: Any) -> Any:
    """From draws, since only those give the margins of any distribution."""
    dim, centres = len(names), _centres(limits, _BINS)
    if axes is None:
        size = (_PANEL * dim + 0.6,) * 2
        axes = pyplot().subplots(dim, dim, figsize=size, layout="constrained")[1]
    elif np.shape(axes) != (dim, dim):
        raise ValueError(f"`ax` must be a {dim} by {dim} array of axes, as plt.subplots gives.")
    axes = np.asarray(axes)
    for i, j in itertools.combinations(range(dim), 2):
        counts = np.histogram2d(draws[:, i], draws[:, j], _BINS, limits[[i, j]])[0]
        ax, smooth = axes[j, i], ndimage.gaussian_filter(counts, _BLUR)
        handles = _contours(ax, centres[i], centres[j], smooth)
        _scatter(ax, points, i, j)
        ax.set(xlim=limits[i], ylim=limits[j], ylabel="" if i else names[j])
        ax.tick_params(labelleft=not i, labelbottom=j == dim - 1)
        axes[i, j].set_axis_off()
    for i, ax in enumerate(axes.diagonal()):
        if points is not None:
            ax.hist(points[:, i], 30, range=tuple(limits[i]), density=True, color=GREY)
        heights = np.histogram(draws[:, i], _BINS, tuple(limits[i]), density=True)[0]
        ax.plot(centres[i], ndimage.gaussian_filter(heights, _BLUR / 2), color=BLUE, lw=1.8)
        ax.set(xlim=limits[i], ylim=(0, None), yticks=[], ylabel="" if i else "density")
        ax.tick_params(labelbottom=i == dim - 1)
        axes[-1, i].set_xlabel(names[i])
    axes[0, -1].legend(handles=handles, title="mass inside", frameon=False, loc="upper right")
    return axes


def draw(source: dist.Distribution, data: Any, ax: Any, site: str | None) -> Any:
    (dim,) = source.event_shape
    points = None if data is None else _checked(data, dim)
    columns = getattr(data, "columns", [f"{site or 'value'}[{j}]" for j in range(dim)])
    names = [plain(str(name)) for name in columns]
    sample = jax.jit(lambda key: source.sample(key, (_DRAWS,)))
    keys = jax.random.split(jax.random.key(0), 1 if dim == 2 else _BATCHES)
    draws = np.concatenate([np.asarray(sample(key), float) for key in keys])
    limits = _limits(draws, points)
    if dim == 2:
        return _plane(source, limits, points, names, ax)
    return _pairs(draws, limits, points, names, ax)
