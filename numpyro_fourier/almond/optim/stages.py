"""The stages from a fit's start to near its maximum: scales, then other params, then any series."""

from dataclasses import replace
from typing import cast

import numpy as np

from numpyro_fourier.almond.marginal import choice
from numpyro_fourier.almond.marginal.binned import binned
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.importance import Importance
from numpyro_fourier.almond.marginal.pooled import pooled
from numpyro_fourier.almond.marginal.protocol import Marginal
from numpyro_fourier.almond.marginal.quadrature import Quadrature
from numpyro_fourier.almond.marginal.tables import tabulated
from numpyro_fourier.almond.optim import cholesky, restarts, smoothness
from numpyro_fourier.almond.optim.analysis import Analysis, by_score_squares, directions_of
from numpyro_fourier.almond.optim.approach import Approach
from numpyro_fourier.almond.optim.boundaries import check_boundaries
from numpyro_fourier.almond.optim.quasi_newton import curvature_of

_WIDENINGS = 6  # of a prior, which together reach data in units thousands of times its own
_RETRIES = 3  # climbs from fresh curvature, after one that has stopped short on a ridge
_ALIKE = 0.2  # the spread of posterior means, in posterior sds, when the data say next to nothing


def _shares_nodes(marginal: Quadrature) -> bool:
    mean, factor = marginal.local
    return marginal.dim == 1 and len(mean) > 1 and mean.std() < _ALIKE * abs(factor).mean()


def first(approach: Approach) -> Marginal:
    """The likelihood near its maximum, from wherever the state is."""
    state = approach.progress.state
    joint = approach.joint = approach.joint.with_programs(strengths=state.strengths)
    if not (approach.compute and approach.newton):
        return approach.by_chains()
    if not (found := choice.computed(joint, state.average, state.position)):
        approach.compute = False
        return approach.by_chains()
    flat = approach.nuisance.any() and not state.average[approach.nuisance].any()
    given, directions = found, directions_of(found, state.free, approach.rng)
    if isinstance(found, Quadrature):
        found = binned(found.while_flat() if flat else found, state.free)
    found = restarts.in_the_datas_units(found, directions, approach.rng)
    approach.starts = given, found.theta
    if isinstance(found, Importance):
        found = _from_above(approach, found, state.free & ~(approach.nuisance * flat))
    if flat:
        return _from_flat_series(approach, found, getattr(given, "level", 0))
    for later in cholesky.climb(found, directions, approach.rng):
        if not approach.steps_left:
            break
        approach.record(found := later)
    return approach.by_climbing(_tabulated(approach, found))


def _from_above(approach: Approach, marginal: Importance, free: np.ndarray) -> Computed:
    """Climb, and then again from a wider prior for as long as that gains."""
    directions = directions_of(marginal, free, approach.rng)
    if not restarts.of_the_prior(marginal, directions)[1].any():
        return marginal
    best = cast(Importance, approach.unchecked(marginal, free)).placed()
    for _ in range(_WIDENINGS):
        if not (approach.steps_left and (start := restarts.widened(best, directions))):
            break
        other = cast(Importance, approach.unchecked(start, free)).placed()
        gain, noise = other.objective - best.objective, 2 * other.scatter
        best = other if gain > -noise else best
        if gain < noise:
            break
    approach.record(best)
    return best


def _tabulated(approach: Approach, marginal: Computed, level: int = 0) -> Computed:
    """With the likelihood kept apart from a series' prior. A quadrature gets this ``level``."""
    if not isinstance(marginal, Quadrature):
        return marginal
    finer = replace(marginal, level=level) if marginal.level < level else marginal
    series = approach.joint.sites.has_series
    if series and (found := pooled(finer, approach.progress.state.free)) is not finer:
        return found
    marginal = marginal if finer is marginal else finer.placed()
    if type(marginal) is Quadrature and series:
        # On a line, more nodes cost a table next to nothing.
        source = marginal.finer if marginal.dim == 1 else marginal
        later = tabulated(source, approach.progress.state.free)
        return later if later is not source else marginal
    return marginal


def _from_flat_series(approach: Approach, marginal: Computed, level: int) -> Marginal:
    """The other params go first, or a series would do their work and end at a poor maximum.

    From then on a quadrature has at least this ``level``.
    """
    free, rng, curvature = approach.progress.state.free & ~approach.nuisance, approach.rng, None
    while True:
        marginal = approach.unchecked(marginal, free)
        if not (directions := directions_of(marginal, free, rng)).bounded.any():
            break
        if not (analysis := by_score_squares(marginal, directions)).solution.boundary.any():
            break
        # In large units a scale of 1 is as good as zero, where it has no gradient.
        higher = check_boundaries(analysis, marginal.value(rng), rng).higher
        if not (higher and approach.steps_left):
            if isinstance(marginal, Quadrature) and _shares_nodes(marginal):
                return approach.by_climbing(_without_spread(approach, marginal))
            break
        assert isinstance(higher.marginal, Computed)
        approach.record(marginal := higher.marginal)
    if marginal.joint.programs.flat:
        marginal = replace(marginal, joint=marginal.joint.with_programs(flat=False))
    marginal = _tabulated(approach, marginal, level)
    for group in _stages(approach):
        ends = (_smoothed(approach, marginal, held) for held in group)
        best, approach.smoothing = max(ends, key=lambda end: smoothness.log_evidence(end[0]))
        assert isinstance(best.marginal, Computed)
        approach.record(marginal := best.marginal)
        curvature = curvature_of(best)
    return approach.by_climbing(marginal, curvature)


def _stages(approach: Approach) -> list[tuple[int | None, ...]]:
    """For each, the penalty sites to hold flat in turn. The best of their maxima is kept."""
    joint, rivals = approach.joint, smoothness.rivals(approach.joint)
    # A check of the rule may be too costly to spend on a passing smoothness.
    whole: list[tuple[int | None, ...]] = [(None,)] * smoothness.is_chosen(joint)
    if joint.packing.dim > 1:  # the base goes first, or the series would do its work at a cost
        return [*((series,) for series, _ in rivals), *whole]
    # Either of a pair can do the other's work, so each has a maximum with the other flat.
    return [*rivals] or whole * joint.programs.is_large


def _without_spread(approach: Approach, marginal: Quadrature) -> Computed:
    """For a scale of zero, where all units share their nodes and so the errors of the rule.

    A series has then nothing to gain but those errors, so it starts flat and on a finer rule.
    """
    joint = marginal.joint
    chosen = [bool(x.series and x.series.auto) for x in joint.sites.samples]
    strengths = np.where(chosen, smoothness.STRONGEST, joint.programs.strengths)
    approach.set_strengths(strengths)
    return marginal.finer.finer.of(joint.with_programs(strengths=strengths))


def _smoothed(
    approach: Approach, marginal: Computed, flat: int | None
) -> tuple[Analysis, smoothness.Search]:
    """The maximum under the best smoothness, with the strongest at any site ``flat``."""
    joint, free, search = marginal.joint, approach.progress.state.free, smoothness.Search()
    strengths = np.array(joint.programs.strengths)
    if flat is not None:
        strengths[flat] = smoothness.STRONGEST
    elif joint.packing.dim <= 2:
        # Longer vectors go on from a flat series: a free one would fit the pattern of their points.
        for series, _ in smoothness.rivals(joint):
            strengths[series] = approach.joint.programs.strengths[series]
    marginal = marginal.of(joint.with_programs(strengths=strengths))
    directions, vectors = directions_of(marginal, free, approach.rng), joint.packing.dim > 1

    def analysed(marginal: Computed) -> Analysis:
        found = by_score_squares(marginal, directions, approach.units)
        approach.units = found.information.scale if vectors else None  # which are costly there
        return found

    marginal = approach.unchecked(
        marginal, free, curvature_of(analysed(marginal)) if vectors else None
    )
    if flat is None:  # so many params outrun the climb's own idea of their curvature
        marginal = approach.unchecked(marginal, free, curvature_of(analysed(marginal)))
    analysis, retries = analysed(marginal), _RETRIES * (flat is None)
    while (changed := search.retuned(analysis, flat)) or (
        retries and not smoothness.is_near(analysis)
    ):
        retries, changed = retries - (not changed), changed or analysis
        assert isinstance(changed.marginal, Computed)
        marginal = approach.unchecked(changed.marginal, free, curvature_of(changed))
        analysis = analysed(marginal)
    return analysis, search
