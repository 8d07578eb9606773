"""The smoothness of each series, by the Laplace approximation to the evidence.

The likelihood is taken to be quadratic about the estimates, so that other strengths of a penalty
cost no evaluation of the model.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.optim.analysis import Analysis, Penalty

_STRENGTHS = 3.0 ** np.arange(-5, 5.1, 0.5)  # multiples of the default smoothness
STRONGEST = float(_STRENGTHS[-1])
# The smoothest level stands for all those beyond it, so a ripple has to earn its place.
_FLAT_BONUS = 0.5
_LONGEST = 10.0  # the factor over which the quadratic is trusted to move the fit
_AVERAGED = 3.5  # and that over which it is trusted to give a covariance
_FINEST = 1.8  # a factor within which strengths are as good as equal
_NEAR = 0.15  # nats from the maximum, within which the quadratic is trusted at all
_WORTH_A_CHANGE = 0.1  # nats
_VAGUE = 1e-6  # of each coordinate's natural precision, which keeps flat directions finite


def is_chosen(joint: Joint) -> bool:
    return any(site.series and site.series.auto for site in joint.sites.samples)


def rivals(joint: Joint) -> list[tuple[int, int]]:
    """The penalty sites of each series that has a base of free shape, and of that base."""
    marks = {k: site.series for k, site in enumerate(joint.sites.samples) if site.series}
    return [(j, k) for j in marks for k in marks if marks[k].base_of == marks[j].name]


def has_free_series(analysis: Analysis) -> bool:
    samples = analysis.marginal.joint.sites.samples
    return any(samples[x.site].series and x.matrix.any() for x in analysis.penalties)


def automatic(analysis: Analysis) -> list[Penalty]:
    """The penalties whose strength is to be chosen."""
    samples = analysis.marginal.joint.sites.samples
    series = [(x, samples[x.site].series) for x in analysis.penalties]
    auto = [x for x, marks in series if marks and marks.auto and x.matrix.any()]
    return [] if analysis.directions.projected else auto


def _precision(analysis: Analysis) -> np.ndarray:
    """Of the posterior, in the coordinates' natural units."""
    information, strengths = analysis.information, analysis.marginal.joint.programs.strengths
    scale, bounded = information.scale, analysis.directions.bounded
    units = np.outer(scale, scale)
    penalties = sum(strengths[x.site] * x.matrix for x in analysis.penalties)
    values, vectors = np.linalg.eigh((information.matrix.mean(0) - penalties) / units)
    data = vectors * np.maximum(values, _VAGUE) @ vectors.T
    data += np.diag(np.pad(bounded, (0, len(scale) - len(bounded))) / scale**2)
    return data + penalties / units


def _log_prior(penalty: Penalty, strength: float) -> float:
    """The part of the log evidence that normalises the penalty, and the strength's own prior."""
    rank = np.count_nonzero(penalty.matrix.diagonal())
    return rank * np.log(strength) / 2 + _FLAT_BONUS * np.isclose(strength, STRONGEST)


def log_evidence(analysis: Analysis) -> float:
    """At a maximum of a computed likelihood, up to a constant that all maxima share."""
    assert isinstance(marginal := analysis.marginal, Computed)
    strengths, scale = marginal.joint.programs.strengths, analysis.information.scale
    volume = np.linalg.slogdet(_precision(analysis))[1] / 2 + np.log(scale).sum()
    priors = sum(_log_prior(x, strengths[x.site]) for x in automatic(analysis))
    return marginal.objective + priors - volume


def _alternatives(
    analysis: Analysis, penalty: Penalty, candidates: np.ndarray
) -> Iterator[tuple[float, np.ndarray]]:
    """For each strength: the log evidence, and the covariance at its maximum."""
    information, strengths = analysis.information, analysis.marginal.joint.programs.strengths
    scale, precision = information.scale, _precision(analysis)
    units = np.outer(scale, scale)
    for strength in candidates:
        more = strength - strengths[penalty.site]
        matrix = precision + more * penalty.matrix / units
        gradient = (information.gradient.mean(0) + more * penalty.gradient) / scale
        inverse = np.linalg.inv(matrix)
        evidence = more * penalty.value + gradient @ inverse @ gradient / 2
        evidence += _log_prior(penalty, strength) - np.linalg.slogdet(matrix)[1] / 2
        yield evidence, inverse / units


def is_near(analysis: Analysis) -> bool:
    return bool(analysis.solution.gain < _NEAR + 3 * analysis.solution.nuisance_noise)


class Search:
    """Each change rules out the strengths behind it, so that the search cannot go in circles."""

    def __init__(self) -> None:
        self._limits: dict[int, tuple[float, float]] = {}

    def _proposed(self, analysis: Analysis, penalty: Penalty, now: float) -> float:
        # Under a much weaker penalty the quadratic can promise any gain at all.
        candidates = _STRENGTHS[_STRENGTHS > now / _LONGEST]
        evidence = np.array([x[0] for x in _alternatives(analysis, penalty, candidates)])
        if evidence.max() < evidence[abs(np.log(candidates / now)).argmin()] + _WORTH_A_CHANGE:
            return now
        wanted = min(candidates[evidence.argmax()], now * _LONGEST)
        low, high = self._limits.get(penalty.site, (0.0, np.inf))
        low, high = self._limits[penalty.site] = (now, high) if wanted > now else (low, now)
        if low * _FINEST < wanted < high / _FINEST or not 0 < low / high:
            return wanted
        return (low * high) ** 0.5 if high / low > _FINEST**2 else now

    def retuned(self, analysis: Analysis, held: int | None = None) -> Analysis | None:
        """The analysis under strengths with more evidence, or None if there are none."""
        before, near = analysis, is_near(analysis)
        for penalty in [x for x in automatic(analysis) if near and x.site != held]:
            joint, information = analysis.marginal.joint, analysis.information
            strengths = np.array(joint.programs.strengths)
            more = (
                self._proposed(analysis, penalty, strengths[penalty.site]) - strengths[penalty.site]
            )
            if abs(more) > 1e-6 * strengths[penalty.site]:
                strengths[penalty.site] += more
                analysis = analysis._replace(
                    marginal=analysis.marginal.of(joint.with_programs(strengths=strengths)),
                    information=information._replace(
                        matrix=information.matrix + more * penalty.matrix,
                        gradient=information.gradient + more * penalty.gradient,
                    ),
                )
        return None if analysis is before else analysis.solved()


def averaged_covariances(analysis: Analysis) -> list[np.ndarray]:
    """For each chosen smoothness, the covariance averaged over strengths by their evidence.

    The shifts of the maximum are left out: they follow a curved ridge, and the density does not
    move along it as far as a straight line says.
    """
    found = []
    for penalty in automatic(analysis):
        now = analysis.marginal.joint.programs.strengths[penalty.site]
        near = _STRENGTHS[abs(np.log(_STRENGTHS / now)) < np.log(_AVERAGED)]
        evidence, covariances = zip(*_alternatives(analysis, penalty, near), strict=True)
        found.append(np.tensordot(special.softmax(evidence), covariances, 1))
    return found
