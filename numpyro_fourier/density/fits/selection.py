"""The search for the base, number of frequencies and smoothness with the most evidence."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from numpyro_fourier.density.fits.bases import Base
from numpyro_fourier.density.fits.model import Model
from numpyro_fourier.density.fits.observations import Observations
from numpyro_fourier.density.fits.optimum import Optimum, log_posterior, maximise

MAX_CHOSEN_FREQS = 128
# Smoothness is 4 * _RATIO**level. A fixed grid keeps the choice the same in any units.
_RATIO = 3.0
_LEVELS = range(-12, 6)
_SIZES = (2, 4, 8, 16, 32, 64, MAX_CHOSEN_FREQS)
_EVERY_BASE_UP_TO = 16
# A base this many nats behind the best, and no longer catching up, is dropped.
_HOPELESS = 5.0


class _Path:
    """The fits tried for one base, each started from its nearest neighbour."""

    def __init__(self, data: Observations, start: Model, smoothness: float | None) -> None:
        self.data, self.start, self.smoothness = data, start, smoothness
        self.fits: dict[tuple[int, int], Optimum] = {}

    def evidence(self, size: int | None = None) -> float:
        values = [f.log_evidence for (n, _), f in self.fits.items() if size in (None, n)]
        return max(values, default=-np.inf)

    def _fit(self, size: int, level: int, start: Model) -> float:
        smoothness = 4 * _RATIO**level if self.smoothness is None else self.smoothness
        fit = maximise(self.data, start.resized(size), smoothness) if level in _LEVELS else None
        if fit is None:
            return -np.inf
        self.fits[size, level] = fit
        return fit.log_evidence

    def climb(self, size: int) -> None:
        """At one size, follow the evidence along the grid of smoothness."""
        level, start = 0, self.start
        smaller = [key for key in self.fits if key[0] < size]
        if smaller:
            nearest = max(smaller, key=lambda key: (key[0], self.fits[key].log_evidence))
            # Evidence is flat at high smoothness, where a search would see no way to go.
            if nearest[1] <= 1:
                level, start = nearest[1], self.fits[nearest].model
        best = self._fit(size, level, start)
        if self.smoothness is not None or best == -np.inf:
            return
        first = level
        for direction in (-1, 1):
            while (
                value := self._fit(size, level + direction, self.fits[size, level].model)
            ) > best:
                best, level = value, level + direction
            if level != first:
                break


def fit_base(
    data: Observations, base: Base, guesses: Iterable[tuple[float, float]], point_mass: bool
) -> Model | None:
    """Fit the base alone, from the best of some guesses at its location and size."""
    starts = [
        Model(base, base.start(*guess), np.zeros(0, complex), np.zeros(int(point_mass)))
        for guess in guesses
    ]
    fit = maximise(data, max(starts, key=lambda model: log_posterior(data, model, 0.0)), 0.0)
    return fit.model if fit else None


def search(
    data: Observations,
    starts: Iterable[Model | None],
    num_freqs: int | None,
    smoothness: float | None,
    max_freqs: int = MAX_CHOSEN_FREQS,
) -> list[Optimum]:
    """Return the fits tried that honour the user's choices, best first."""
    paths = [_Path(data, start, smoothness) for start in starts if start is not None]
    if num_freqs is None:
        sizes = [size for size in _SIZES if size <= max(max_freqs, _SIZES[1])]
    else:
        sizes = [size for size in _SIZES if size < num_freqs] + [num_freqs]

    alive = paths
    for index, size in enumerate(sizes):
        for path in alive:
            path.climb(size)
        if size >= _EVERY_BASE_UP_TO and index and size != sizes[-1]:
            alive = _survivors(alive, size, sizes[index - 1], num_freqs is not None)

    if num_freqs is None and paths:
        leader = max(paths, key=_Path.evidence)
        size = max(sizes, key=leader.evidence)
        for between in (3 * size // 4, 3 * size // 2):
            if sizes[0] < between < sizes[-1] and leader.fits:
                leader.climb(between)

    fits = [fit for path in paths for fit in path.fits.values()]
    fits = [fit for fit in fits if num_freqs in (None, fit.model.num_freqs)]
    if not fits:
        raise RuntimeError(
            "No base distribution gives these data a finite likelihood. "
            "Check them for extreme outliers, and check `support`."
        )
    return sorted(fits, key=lambda fit: -fit.log_evidence)


def polish(data: Observations, fit: Optimum) -> Optimum:
    """Converge fully, keeping the evidence by which the fit was ranked."""
    better = maximise(data, fit.model, fit.smoothness, tolerance=1e-9)
    return fit if better is None else replace(better, log_evidence=fit.log_evidence)


def _survivors(paths: list[_Path], size: int, previous: int, required: bool) -> list[_Path]:
    """The bases worth trying at twice the size."""
    if not paths:
        return paths
    leader = max(paths, key=lambda path: path.evidence(size))
    best = max(path.evidence() for path in paths)
    growing = [
        path
        for path in paths
        if (gain := path.evidence(size) - path.evidence(previous)) > 1
        and path.evidence(size) + 2 * gain > best - _HOPELESS
    ]
    # Many narrow peaks show no gain until the series can resolve them, so one base looks ahead.
    if leader not in growing and (required or size < 64):
        growing.append(leader)
    return growing
