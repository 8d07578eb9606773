"""Finding where the latent lies, in whatever units, and laying a mesh over it."""

from dataclasses import dataclass

import numpy as np

from numpyro_fourier.fits.bases import Frame
from numpyro_fourier.fits.likelihood import NODES
from numpyro_fourier.fits.quadrature import LogLikelihood, panel_nodes
from numpyro_fourier.fits.samples import weighted_quantile
from numpyro_fourier.fits.supports import Support

_EVEN = np.linspace(-1, 1, NODES)
_MAX_ZOOMS = 30


@dataclass(frozen=True)
class Layout:
    """A frame and mesh for the latent, and each row's anchor: a value that it finds plausible."""

    frame: Frame
    edges: np.ndarray
    anchors: np.ndarray
    weights: np.ndarray
    guesses: list[tuple[float, float]]


def _scan(support: Support) -> np.ndarray:
    if support.kind == "circle":
        return np.linspace(support.low, support.high, 65)
    # No round numbers, where a likelihood is most likely to jump.
    sizes = np.exp(np.arange(-69.1, 70, 0.8 if support.kind == "real" else 0.2))
    if support.kind != "real":
        sizes = sizes[(sizes > 0.1) & (sizes < support.link_range[1])]
    return np.concatenate([-sizes[::-1], [0.0], sizes])


@np.errstate(all="ignore")
def stable_range(
    log_likelihood: LogLikelihood, num_rows: int, support: Support
) -> tuple[float, float]:
    """The links beyond which the likelihood has levelled off and then turns to rounding error.

    With a concentration of 1e20, say, NumPyro's log densities are differences of huge terms. They
    can come out as anything, and a prior would chase the values that are too high.
    """
    low, high = support.link_range
    if support.kind == "circle":
        return low, high
    sizes = np.exp(np.arange(0.1, np.log(min(high, 1e31)), 0.15))
    rows = np.arange(num_rows)
    sides = [log_likelihood(rows, np.tile(sign * sizes, (num_rows, 1))) for sign in (-1, 1)]
    # A likelihood may also be level on the way to a distant peak, but it has not yet varied there.
    highest = np.maximum.accumulate(np.maximum(*sides), axis=1)
    lowest = np.minimum.accumulate(np.minimum(*sides), axis=1)
    varied = (highest - lowest > 0.5)[:, :-2]

    def limit(values: np.ndarray, end: float) -> float:
        steps = np.abs(np.diff(values))
        before, after = steps[:, :-1], steps[:, 1:]
        settled = np.logical_or.accumulate(varied & (before < 1e-3) & (after <= before), axis=1)
        # Rounding error needs a term near 1e8, which is exp(18), to show at all.
        revived = settled & (after > np.maximum(before, 1e-5)) & (sizes[2:] > 18)
        revived &= np.isfinite(after)
        return float(sizes[1:-1][revived.any(axis=0)].min(initial=end))

    return -limit(sides[0], -low), limit(sides[1], high)


def _peaks(
    log_likelihood: LogLikelihood, t: np.ndarray, values: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Zoom in on each row's best node until its neighbours are about as good."""
    active = np.arange(len(t))
    peak, height = np.zeros(len(t)), np.full(len(t), -np.inf)
    for _ in range(_MAX_ZOOMS):
        at, best = np.arange(len(active)), values.argmax(axis=1)
        better = values[at, best] > height[active]
        peak[active[better]], height[active[better]] = t[at, best][better], values[at, best][better]
        left, right = np.maximum(best - 1, 0), np.minimum(best + 1, t.shape[1] - 1)
        steep = values[at, best] - np.minimum(values[at, left], values[at, right]) > tolerance
        active = active[steep]
        if not len(active):
            break
        t = panel_nodes(t[at, left][steep], t[at, right][steep], _EVEN)
        values = log_likelihood(active, t)
    return peak, height


def _shoulder(
    log_likelihood: LogLikelihood,
    t: np.ndarray,
    values: np.ndarray,
    peak: np.ndarray,
    level: np.ndarray,
) -> np.ndarray:
    """The first point past the peak, in the order of ``t``, where a row falls below its level.

    It is NaN for a row that never does, as with no successes in n trials.
    """
    direction = np.sign(t[0, -1] - t[0, 0])
    beyond = (direction * t > direction * peak[:, None]) & (values < level[:, None])
    active = np.flatnonzero(beyond.any(axis=1))
    index = beyond[active].argmax(axis=1)
    outer = t[active, index]
    inner = direction * np.maximum(direction * t[active, index - 1], direction * peak[active])
    result = np.full(len(t), np.nan)
    for _ in range(_MAX_ZOOMS):
        if not len(active):
            break
        t = panel_nodes(inner, outer, _EVEN)
        values = log_likelihood(active, t)
        at, index = np.arange(len(t)), np.maximum((values < level[active, None]).argmax(axis=1), 1)
        inner, outer = t[at, index - 1], t[at, index]
        result[active] = (inner + outer) / 2
        steep = values[at, index - 1] - values[at, index] > 0.01
        active, inner, outer = active[steep], inner[steep], outer[steep]
    return result


@np.errstate(all="ignore")
def locate(
    log_likelihood: LogLikelihood, hints: np.ndarray, support: Support, tolerance: float = 0.02
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's peak, between the points where it has fallen by half a nat (NaN if never)."""
    scan = _scan(support)
    t = np.sort(np.column_stack([np.tile(scan, (len(hints), 1)), hints]), axis=1)
    # A hint that equals a scanned point would leave the zoom with no room on one side.
    t[:, 1:] = np.where(t[:, 1:] == t[:, :-1], (t[:, 1:] + np.roll(t, -1, 1)[:, 1:]) / 2, t[:, 1:])
    t.sort(axis=1)
    values = log_likelihood(np.arange(len(t)), t)
    peak, height = _peaks(log_likelihood, t, values, tolerance)
    right = _shoulder(log_likelihood, t, values, peak, height - 0.5)
    left = _shoulder(log_likelihood, t[:, ::-1], values[:, ::-1], peak, height - 0.5)
    return left, peak, right


def survey(
    log_likelihood: LogLikelihood, hints: np.ndarray, weights: np.ndarray, support: Support
) -> Layout | None:
    """Lay out the latent from some rows. None means that no row depends on it."""
    left, _, right = locate(log_likelihood, hints, support)
    anchors = (np.fmin(left, right) + np.fmax(left, right)) / 2
    known = np.isfinite(anchors)
    if not known.any():
        return None
    if support.kind == "circle":
        edges = np.linspace(support.low, support.high, 49)
        return Layout(Frame(0.0, support.width / 4), edges, anchors, weights, [(0.0, 1.0)])

    points, counts = anchors[known], weights[known]
    quantiles = weighted_quantile(points, counts, np.linspace(0, 1, 21))
    centre, noise = quantiles[10], 0.0
    if (closed := np.isfinite(right - left)).any():
        noise = weighted_quantile((right - left)[closed] / 2, weights[closed], np.array([0.5]))[0]
    spread = np.hypot((quantiles[18] - quantiles[2]) / 2.56, noise) or 1.0
    mean = np.average(points, weights=counts)
    sd = np.sqrt(np.average((points - mean) ** 2, weights=counts))
    edges = _mesh(centre, spread, quantiles, support)
    guesses = [(centre, spread), (mean, sd or spread)]
    return Layout(Frame(centre, spread), edges, anchors, weights, guesses)


def _mesh(centre: float, spread: float, quantiles: np.ndarray, support: Support) -> np.ndarray:
    """Even panels in the core, growing ones out to the last anchor, then a few to the ends."""
    sides = []
    for reach in (centre - quantiles[0], quantiles[-1] - centre):
        z = list(np.linspace(0, 3, 13))
        while z[-1] < 2 * max(reach / spread, 4):
            z.append(z[-1] * max(1.3, (reach / spread) ** (1 / 24)))
        sides.append(np.concatenate([z, z[-1] * np.array([3, 30, 1e3, 1e6, 1e9])]))
    edges = np.unique(centre + spread * np.concatenate([-sides[0], sides[1]]))
    # Where a tenth of the anchors crowd into one panel, it is divided among them.
    inner = np.unique(quantiles[1:-1])
    panel = np.searchsorted(edges, inner)
    crowded = np.bincount(panel)[panel] > 2
    return np.unique(np.clip(np.concatenate([edges, inner[crowded]]), *support.link_range))
