"""Finding the mixtures with most evidence, by adding components where the data lack them."""

from dataclasses import replace

import numpy as np

from numpyro_fourier.fits.mixture import Mixture
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.observations import Observations
from numpyro_fourier.fits.optimum import MIMICS_SERIES, Optimum, log_posterior, maximise
from numpyro_fourier.fits.shapes import SHAPES

# Each Newton step costs the square of this. Beyond it, the series is the cheaper description.
MAX_COMPONENTS = 32
# Proposals cover runs of the sorted data, from a half down to this share or this many rows.
_LEAST_SHARE, _LEAST_ROWS = 1 / 128, 7
# Proposals that each gain this many nats pay for themselves, so several are added at once.
_SURE_GAIN = 10.0
# Growth ends this many nats of evidence below the best so far, or after this many vain rounds.
_HOPELESS, _PATIENCE = 3.0, 2
# Comparing mixtures needs their evidence only to a fraction of a nat.
_TOLERANCE = 0.02


def _proposals(points: np.ndarray, weights: np.ndarray, spread: float) -> np.ndarray:
    """Means, standard deviations and weights of the components that may be added, a row each."""
    total, found = weights.sum(), []
    ranks = (np.cumsum(weights) - weights / 2) / total
    share = 0.5
    while share >= max(_LEAST_SHARE, min(_LEAST_ROWS / total, 0.5)):
        starts = np.arange(0, 1 - share * 0.75, share / 2)
        low, middle, high = np.interp(starts + share * np.c_[[0.1, 0.5, 0.9]], ranks, points)
        found.append([middle, (high - low) / 2, np.full(len(starts), share)])
        share /= 2
    # Outliers get a component of their own, or a wide one to share.
    centre, ends = np.interp(0.5, ranks, points), points[[0, -1]]
    reach = np.abs(ends - centre)
    found.append([ends, np.maximum(spread / 2, 1e-9 * reach), 2 * weights[[0, -1]] / total])
    wide = np.geomspace(2 * spread, max(reach.max(), 3 * spread), 4)
    found.append([np.full(4, centre), wide, np.geomspace(0.2, min(4 / total, 0.2), 4)])
    proposals = np.concatenate(found, axis=1)
    proposals[2] = np.minimum(proposals[2], 0.5)
    return proposals[:, proposals[1] > 0]


def _rebuilt(model: Model, base: Mixture, components: np.ndarray) -> Model:
    base, params = base.with_components(*components)
    return replace(model, base=base, params=params)


def _fit(data: Observations, model: Model) -> Optimum | None:
    return maximise(data, model, 0.0, _TOLERANCE, max_steps=40)


def _parts(model: Model) -> tuple[Mixture, np.ndarray]:
    assert isinstance(model.base, Mixture)
    return model.base, model.base.components(model.params)


def _with_more(
    data: Observations, model: Model, proposals: np.ndarray, table: np.ndarray, most: int
) -> Model:
    """Add the proposal that gains most as it stands, and any others that clearly gain elsewhere."""
    base, components = _parts(model)
    excess = data.ratios(model, table) - 1
    weights = np.outer([0.2, 0.7], proposals[2])
    gains = np.nan_to_num([np.log1p(w[:, None] * excess) @ data.weights for w in weights], nan=-1e9)
    means, sds, _ = proposals
    offers, gains = np.stack([means, sds, gains.argmax(axis=0).choose(weights)]), gains.max(axis=0)
    chosen: list[int] = []
    enough = max(_SURE_GAIN, gains.max() / 3)
    while not chosen or (gains.max() > enough and base.count + len(chosen) < most):
        chosen.append(best := int(gains.argmax()))
        gains[np.abs(means - means[best]) < 2 * (sds + sds[best])] = -np.inf
    components[2] *= max(1 - offers[2, chosen].sum(), 0.2)
    return _rebuilt(model, base, np.hstack([components, offers[:, chosen]]))


def _with_fewer(data: Observations, model: Model) -> Model:
    """Merge the two components whose union is nearest to one normal, by Runnalls's measure."""
    base, components = _parts(model)
    (m, s, w), (i, j) = components, np.triu_indices(base.count, 1)
    total = w[i] + w[j]
    mean = m[i] + w[j] / total * (m[j] - m[i])
    sd = np.sqrt(w[i] * s[i] ** 2 + w[j] * s[j] ** 2 + w[i] * w[j] / total * (m[i] - m[j]) ** 2)
    sd /= np.sqrt(total)
    costs = w[i] * np.log(sd / s[i]) + w[j] * np.log(sd / s[j])
    options = [
        np.column_stack([np.delete(components, [i[k], j[k]], 1), [mean[k], sd[k], total[k]]])
        for k in np.argsort(costs)[:3]
    ]
    # A wide, light component under many narrow ones is better dropped than merged.
    options.append(np.delete(components, np.argmin(w / s), 1))
    models = (_rebuilt(model, base, option) for option in options)
    return max(models, key=lambda option: log_posterior(data, option, 0.0))


@np.errstate(all="ignore")
def grow_mixtures(
    data: Observations, single: Model, points: np.ndarray, weights: np.ndarray, most: int
) -> list[Optimum]:
    """Fit mixtures of two to ``most`` components, best first.

    ``single`` is a mixture of one. The sorted ``points`` and their weights show where the
    variable lies.
    """
    most = min(most, MAX_COMPONENTS)
    first = _fit(data, single) if most > 1 else None
    if first is None:
        return []
    proposals = _proposals(points, weights, single.base.frame.spread)
    proposals[1] = np.maximum(proposals[1], 1.5 * single.base.frame.floor)
    means, sds, _ = proposals[:, :, None]
    table = data.tabulate(SHAPES["normal"].log_density((data.nodes - means) / sds) - np.log(sds))

    fits, best, last, failures = [], first, first, 0
    while failures < _PATIENCE and last.model.base.size < 3 * most:
        fit = _fit(data, _with_more(data, last.model, proposals, table, most))
        if fit is None:
            break
        fits.append(last := fit)
        best, failures = (fit, 0) if fit.log_evidence > best.log_evidence else (best, failures + 1)
        if fit.log_evidence < best.log_evidence - _HOPELESS:
            break

    # Components that were added early may since have become redundant.
    while best.model.base.size > 6 and (fit := _fit(data, _with_fewer(data, best.model))):
        fits.append(fit)
        if fit.log_evidence < best.log_evidence:
            break
        best = fit

    by_size = {f.model.base.size: f for f in sorted(fits, key=lambda fit: fit.log_evidence)}
    return sorted(by_size.values(), key=lambda fit: -fit.log_evidence)


@np.errstate(all="ignore")
def with_logistic_tails(data: Observations, model: Model) -> Optimum | None:
    """Refit a mixture with logistic components, whose heavier tails may need fewer of them."""
    fit = _fit(data, replace(model, base=replace(model.base, shape="logistic")))
    while fit and fit.model.base.size > 6:
        fewer = _fit(data, _with_fewer(data, fit.model))
        if fewer is None or fewer.log_evidence < fit.log_evidence:
            break
        fit = fewer
    return fit


def fit_mixtures(
    data: Observations,
    plain: list[Optimum],
    points: np.ndarray,
    weights: np.ndarray,
    most: int,
    handicap: float = 0.0,
) -> list[Optimum]:
    """The best few mixtures with no series, grown from the normal among the ``plain`` fits."""
    normal = [f.model for f in plain if (f.model.base.shape, f.model.base.size) == ("normal", 2)]
    if not normal:
        return []
    base = normal[0].base
    frame = replace(base.frame, floor=2 * base.frame.floor)
    single = replace(
        normal[0],
        base=Mixture("normal", 3, base.support, frame, handicap),
        params=np.append(normal[0].params, 0.0),
    )
    fits = grow_mixtures(data, single, points, weights, most)
    if fits and fits[0].log_evidence > max(fit.log_evidence for fit in plain) - 2 * _HOPELESS:
        # Among large mixtures the runner-up is nearly the same density, and a series costs much.
        kept = 1 if fits[0].model.base.size > MIMICS_SERIES else 2
        return fits[:kept] + list(filter(None, [with_logistic_tails(data, fits[0].model)]))
    return []
