"""The search for the base, number of frequencies and smoothness with the most evidence."""

from dataclasses import replace

import numpy as np

from numpyro_fourier.fits.bases import Base
from numpyro_fourier.fits.mixture import Mixture
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.observations import Observations
from numpyro_fourier.fits.optimum import (
    MIMICS_SERIES,
    TOLERANCE,
    Optimum,
    has_long_ridge,
    log_posterior,
    maximise,
)

MAX_CHOSEN_FREQS = 128
# The penalty does the smoothing. A shorter series would assert that frequencies which the data
# cannot see are zero, and its evidence is erratic, since the base then contorts to make up for it.
_SIZES = (16, 32, 64, MAX_CHOSEN_FREQS)
# Smoothness is 4 * 3**level. A fixed grid keeps the choice the same in any units.
_ROUGHEST, _SMOOTHEST = -12, 5
# From this level up, the series barely departs from its base.
_NEARLY_FLAT = 3
# Evidence levels off as the series grows, and this prior settles such ties for the shorter.
_COST_OF_DOUBLING = 0.2
# The smoothest level stands for all those beyond it, so a ripple has to earn its place.
_FLAT_BONUS = 0.5
# A base this many nats behind the best, and no longer catching up, is dropped.
_HOPELESS = 4.0
# A base this many nats behind another, before either has a series, may yet overtake it.
_CONTENDER = 2.5
# The chosen fit follows a ridge further than the candidates do: to a fiftieth of the noise.
_FINAL_CREEP = 0.01
# A candidate that trails a large mixture is not refined by steps worth under this share of the gap.
_SHARE_OF_DEFICIT = 1e-3


class _Path:
    """The fits tried for one base, each started from its nearest neighbour.

    ``rival`` is the log-likelihood of the best large mixture alone, or -inf if there is none.
    """

    def __init__(
        self, data: Observations, start: Model, smoothness: float | None, rival: float
    ) -> None:
        self.data, self.start, self.smoothness, self.rival = data, start, smoothness, rival
        self.fits: dict[tuple[int, float], Optimum] = {}

    def evidence(self, size: int | None = None) -> float:
        values = [f.log_evidence for (n, _), f in self.fits.items() if size in (None, n)]
        return max(values, default=-np.inf)

    def best_level(self, size: int) -> float:
        levels = [level for n, level in self.fits if n == size]
        return max(levels, key=lambda level: self.fits[size, level].log_evidence)

    @np.errstate(all="ignore")
    def _tolerance(self, start: Model) -> float:
        if self.rival == -np.inf or not start.num_freqs:
            return TOLERANCE
        return max(TOLERANCE, _SHARE_OF_DEFICIT * (self.rival - self.data.log_likelihood(start)))

    def _fit(self, size: int, level: float, start: Model) -> float:
        if (size, level) not in self.fits and _ROUGHEST <= level <= _SMOOTHEST:
            smoothness = 4 * 3.0**level if self.smoothness is None else self.smoothness
            if fit := maximise(self.data, start.resized(size), smoothness, self._tolerance(start)):
                log_prior = _FLAT_BONUS * (level == _SMOOTHEST) - _COST_OF_DOUBLING * np.log2(size)
                log_evidence = fit.log_evidence + log_prior
                self.fits[size, level] = replace(fit, log_evidence=log_evidence)
        return self.fits[size, level].log_evidence if (size, level) in self.fits else -np.inf

    def climb(self, size: int) -> None:
        """At one size, follow the evidence along the grid of smoothness."""
        level, start = 1.0, self.start
        if smaller := [n for n, _ in self.fits if n < size]:
            # Evidence is flat at high smoothness, where a search would see no way to go.
            level = min(self.best_level(max(smaller)), 1.0)
            if (max(smaller), level) in self.fits:
                start = self.fits[max(smaller), level].model
        best = self._fit(size, level, start)
        if self.smoothness is not None or best == -np.inf:
            return
        if level == 1 and start is self.start:
            self._fit(size, _SMOOTHEST, start)
        first = level
        for direction in (-1, 1):
            while True:
                target = level + direction if level < _NEARLY_FLAT else _SMOOTHEST
                value = self._fit(size, target, self.fits[size, level].model)
                if value <= best:
                    break
                best, level = value, target
            if level != first:
                break

    @np.errstate(all="ignore")
    def sees_more(self, size: int, largest: int) -> bool:
        """Whether a score test finds higher frequencies, each taken on its own.

        Many narrow peaks show no gain in evidence until the series can resolve them.
        """
        model = self.fits[size, self.best_level(size)].model.resized(largest)
        gradient, hessian = self.data.derivatives(model)
        score = (gradient[: 2 * largest].reshape(2, -1) ** 2).sum(axis=0)[size:]
        information = np.abs(np.diag(hessian)[: 2 * largest].reshape(2, -1).mean(axis=0))[size:]
        precision = np.outer(4 * 3.0 ** np.arange(-2, 2), np.arange(size + 1, largest + 1) ** 2)
        gains = score / (2 * (information + precision)) - np.log1p(information / precision)
        return bool(np.cumsum(gains, axis=1).max() > 2)

    def refine(self, size: int) -> None:
        """Try half a step of smoothness to each side of the best."""
        if self.smoothness is None and self.evidence(size) > -np.inf:
            level = self.best_level(size)
            # On a ridge the evidence is too rough to tell half steps apart.
            if level < _NEARLY_FLAT and not has_long_ridge(self.fits[size, level].model):
                for half in (-0.5, 0.5):
                    self._fit(size, level + half, self.fits[size, level].model)


def fit_bases(
    data: Observations, bases: list[Base], guesses: list[tuple[float, float]], point_mass: bool
) -> list[Optimum]:
    """Fit each base alone, from the best of some guesses at its location and size."""
    fits = []
    for base in bases:
        starts = [
            Model(base, base.start(*guess), np.zeros(0, complex), np.zeros(int(point_mass)))
            for guess in guesses
        ]
        start = max(starts, key=lambda model: log_posterior(data, model, 0.0))
        fits.append(maximise(data, start, 0.0, max_steps=100))
    return [fit for fit in fits if fit]


def promising_starts(fits: list[Optimum]) -> list[Model]:
    """The bases worth a series, judged without one.

    A warp has to pay for itself, and only the best two are kept. An edge, and a mixture, must be
    nearly the best of its rivals, or a series would merely carve other shapes out of it.
    """
    fits = sorted(fits, key=lambda fit: -fit.log_evidence)

    def contenders(some: list[Optimum], rivals: list[Optimum]) -> list[Optimum]:
        bar = rivals[0].log_evidence - _CONTENDER if rivals else -np.inf
        return [fit for fit in some if fit.log_evidence > bar]

    mixed = [fit for fit in fits if isinstance(fit.model.base, Mixture)]
    single = [fit for fit in fits if not isinstance(fit.model.base, Mixture)]
    plain = [fit for fit in single if fit.model.base.size <= 2]
    edged = [fit for fit in single if fit.model.base.has_edges]
    warped = [fit for fit in single if fit.model.base.size > 2 and not fit.model.base.has_edges]
    chosen = plain + contenders(warped[:2], plain) + contenders(edged[:1], single)
    return [fit.model for fit in chosen + contenders(mixed, fits)]


def search(
    data: Observations,
    starts: list[Model],
    num_freqs: int | None,
    smoothness: float | None,
    max_freqs: int = MAX_CHOSEN_FREQS,
) -> list[Optimum]:
    """Return the fits tried that honour the user's choices, best first."""
    with np.errstate(all="ignore"):
        rivals = [data.log_likelihood(start) for start in starts if start.base.size > MIMICS_SERIES]
    paths = [_Path(data, start, smoothness, max(rivals, default=-np.inf)) for start in starts]
    if num_freqs is None:
        sizes = [size for size in _SIZES if size <= max_freqs] or [max_freqs]
    else:
        sizes = [size for size in _SIZES if size < num_freqs] + [num_freqs]

    # A mixture's early lead says nothing of what a longer series could do for a plain base.
    for mixed in (False, True):
        alive = [path for path in paths if isinstance(path.start.base, Mixture) == mixed]
        for size in sizes:
            for path in alive:
                path.climb(size)
            if size < sizes[-1]:
                alive = _survivors(alive, size, sizes[-1], num_freqs is not None)

    if not any(path.evidence(num_freqs) > -np.inf for path in paths):
        raise RuntimeError(
            "No base distribution gives these data a finite likelihood. "
            "Check them for extreme outliers, and check `support`."
        )
    leader = max(paths, key=lambda path: path.evidence(num_freqs))
    leader.refine(num_freqs or max(sizes, key=leader.evidence))

    fits = [fit for path in paths for fit in path.fits.values()]
    fits = [fit for fit in fits if num_freqs in (None, fit.model.num_freqs)]
    return sorted(fits, key=lambda fit: -fit.log_evidence)


@np.errstate(all="ignore")
def most_central(fits: list[Optimum]) -> list[Optimum]:
    """Move to the front the fit nearest, in Kullback-Leibler divergence, to the average of all.

    The fit with most evidence often leads by a hair, and with few data it may have light tails
    that its rivals doubt. The central one is the best bet for predicting new data.
    """
    close = [fit for fit in fits if fit.log_evidence > fits[0].log_evidence - _HOPELESS]
    leader = fits[0].model
    size = 8 * max(fit.model.num_freqs for fit in close) + 128
    # Nodes for each kind of base, since a mixture may have a peak that the others lack.
    kinds = {fit.model.base: fit.model.params for fit in reversed(close)}
    t = np.unique(np.concatenate([base.rule(size, params)[0] for base, params in kinds.items()]))
    t = np.append(t[: -1 : max(len(kinds) // 2, 1)], t[-1])
    reach = (t[-1] - t[0]) * np.geomspace(0.005, 100, 100)
    t = np.concatenate([t[0] - reach[::-1], t, t[-1] + reach])
    t = np.clip(t, *leader.base.support.link_range)
    log_densities = np.array([fit.model.log_density(t) for fit in close])
    weights = np.exp([fit.log_evidence - fits[0].log_evidence for fit in close])
    average = weights @ np.exp(log_densities) / weights.sum()
    # The floor keeps a rival's remotest tail from deciding the matter alone.
    losses = np.clip(np.log(average) - log_densities, -50, 50)
    divergences = np.nan_to_num(losses) @ (average * np.gradient(t))
    # Among near ties, the one with most evidence, which is the first.
    index = int(np.argmax(divergences <= divergences.min() + 0.25 * abs(divergences.min())))
    return [fits[index], *fits[:index], *fits[index + 1 :]]


def polish(data: Observations, fit: Optimum, smoothness: float | None = None) -> Optimum:
    """Converge fully, keeping the evidence by which the fit was ranked."""
    smoothness = smoothness or fit.smoothness
    better = maximise(data, fit.model, smoothness, 1e-8, max_steps=500, creep=_FINAL_CREEP)
    return fit if better is None else replace(better, log_evidence=fit.log_evidence)


def _survivors(paths: list[_Path], size: int, largest: int, required: bool) -> list[_Path]:
    """The bases worth trying at twice the size."""
    ranked = sorted(paths, key=lambda path: -path.evidence(size))
    ranked = [path for path in ranked if path.evidence(size) > -np.inf]
    best = max((path.evidence() for path in ranked), default=0.0)

    def may_win(path: _Path) -> bool:
        if path.smoothness is None and path.best_level(size) >= _NEARLY_FLAT:
            return False
        gain = path.evidence(size) - path.evidence(size // 2)
        reach = path.evidence(size) + (2 * gain if np.isfinite(gain) else 0.0)
        return gain > 0 and reach > best - _HOPELESS

    growing = [path for path in ranked if may_win(path)]
    if ranked and ranked[0] not in growing:
        if required or ranked[0].sees_more(size, largest):
            growing.insert(0, ranked[0])
    return growing[: 2 if size >= 32 else None]
