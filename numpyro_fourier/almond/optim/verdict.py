"""Whether to believe a fit, and the words for why not."""

import math

import numpy as np

from numpyro_fourier.almond.backend import epsilon, is_double
from numpyro_fourier.almond.marginal.protocol import Marginal
from numpyro_fourier.almond.model.params import Entries
from numpyro_fourier.almond.optim.analysis import MAX_NUISANCE, Analysis
from numpyro_fourier.almond.optim.boundaries import Findings, scales_among
from numpyro_fourier.almond.optim.tolerances import CONFIRMED, CONVERGED, ROUGH_ERRORS
from numpyro_fourier.almond.state.state import ALMONDState

_STUCK = 0.05  # an acceptance rate
_FEW_POINTS = (
    "Importance sampling cannot afford enough points for this prior. Learn the shape of fewer "
    "effects at once, or use a normal prior."
)
_ROUNDED = 0.1  # nats, or standard errors, that rounding may cost
_CONFOUNDED = 3.0  # times an error would shrink, were the prior's shape known
_SINGLE = float(np.finfo(np.float32).eps)


def rounding_error(marginal: Marginal) -> float:
    """How far float32 throws the log density: its roughness over steps too short to matter."""
    if is_double():
        return 0.0
    rng, z = np.random.default_rng(0), marginal.position[:1].repeat(16, 0)
    nudge = (
        8
        * epsilon()
        * rng.standard_normal((len(z), len(marginal.theta)))
        * (1 + abs(marginal.theta))
    )
    found = marginal.joint.evaluate(marginal.theta + nudge, z, terms=True)
    total = sum(x.reshape(len(z), -1).sum(1) for x in (found.terms or {}).values())
    return float(np.nan_to_num(np.std(total - nudge @ found.score[0])))


def is_unconfirmed(analysis: Analysis) -> bool:
    """Whether the gradient's noise could hide a distance that matters."""
    return bool((analysis.solution.remaining + 2 * analysis.solution.noise > CONFIRMED).any())


def _chain_faults(analysis: Analysis, state: ALMONDState) -> list[str]:
    visits, acceptance = state.tuning.visits, state.tuning.acceptance
    batching, found = analysis.marginal.joint.sites.batching, []
    climbed = analysis.marginal.integration != "langevin" and state.step and not batching
    if (unvisited := int((visits == 0).sum())) and not climbed:
        steps = math.ceil(10 * batching.size / batching.batch_size) if batching else 1000
        found.append(
            f"{unvisited} of {len(visits)} units were never visited. Run at least {steps} steps, "
            "or raise subsample_size."
        )
    if stuck := int(((visits >= 5) & (acceptance < _STUCK)).sum()):
        found.append(
            f"The chains of {stuck} of {len(visits)} units were stuck during the fit, accepting "
            "under 5% of their moves. Leave the kernel's step_size at None, or lower it."
        )
    return found


def _beyond_float32(analysis: Analysis, rounding: float) -> bool:
    """Whether float32 could not hold the estimates, or tell the params apart."""
    information, (basis, bounded, _) = analysis.information, analysis.directions
    spacing = (
        _SINGLE
        * abs(analysis.marginal.theta @ basis)
        * np.sqrt(abs(information.matrix.mean(0).diagonal()))
    )
    return bool(
        max(rounding, spacing[: len(bounded)].max(initial=0.0)) > _ROUNDED
        or analysis.solution.least < 100 * _SINGLE
    )


def runs_off(found: Findings, entries: Entries) -> str:
    if not found.infinite.any():
        return ""
    if found.unbounded is not None:
        return (
            "The fit has not converged, because the likelihood is unbounded: it rises without "
            f"limit as {entries.listed(found.unbounded)} goes to zero, since the model then fits "
            "some rows exactly. Look for repeated or constant values, or hold it with fixed=."
        )
    separation = (
        " That is separation: some rows' outcomes are predicted perfectly, as when a level has "
        "only zeros. Drop or merge those rows, or give the param a prior or a penalty."
    )
    ordinary = " Use the simpler model that is its limit, or hold it with fixed=."
    return (
        f"The fit has not converged, because the estimate of {entries.listed(found.infinite)} is "
        "infinite: the likelihood does not fall however far it goes."
    ) + (separation if found.separated else ordinary)


def _unfinished(
    found: Findings, entries: Entries, state: ALMONDState, rounding: float, cut_short: bool
) -> str:
    analysis, solution = found.analysis, found.analysis.solution
    if found.infinite.any():
        return runs_off(found, entries)
    if found.higher and found.trapped is not None:
        entry = entries.places[entries.reads[:, found.trapped].argmax()]
        value = found.higher.marginal.joint.programs.space.entries(
            found.higher.marginal.theta[None]
        )[0][0, entry]
        return (
            f"The fit has not converged: {entries.listed(np.array([found.trapped]))} is trapped "
            f"near its boundary, and the likelihood is higher at {value:.3g}. Start it there with "
            "init_params, or use ALMOND.fit."
        )
    lost = not is_double() and solution.singular.any() and not solution.absorbed
    if (solution.remaining - 2 * solution.noise > CONVERGED.estimates).any():
        worst = entries.listed(solution.remaining.argmax(keepdims=True))
        reason = f"{worst} has about {solution.remaining.max():.2g} standard errors still to go"
    elif found.higher:
        reason = "the estimates are not at a maximum"
    elif analysis.is_beyond(CONVERGED):
        reason = f"the log-likelihood can still rise by about {solution.nuisance_gain:.2g}"
    elif lost or rounding > _ROUNDED:
        what = (
            f"tell apart {entries.listed(solution.singular)}" if lost else "resolve the likelihood"
        )
        return (
            f"Convergence cannot be confirmed, because float32 cannot {what}. Use ALMOND.fit in "
            "float64, with a model that does not insist on float32."
        )
    elif is_unconfirmed(analysis):
        return (
            "Convergence cannot be confirmed: the estimates may have "
            f"{solution.remaining.max():.2g} standard errors still to go, and the gradient's "
            f"Monte Carlo error is {solution.noise.max():.2g}. "
            + (
                _FEW_POINTS
                if analysis.marginal.lacks_points
                else "Go on with the fit, and raise num_chains."
            )
        )
    else:
        return ""
    advice = (
        "Go on from it, with init_state=result.state. If that does not help, start nearer, with "
        "init_params, and use ALMOND.fit with the default optimiser and kernel."
    )
    if cut_short:
        advice = "Raise max_steps, or go on from it with init_state=result.state."
    if (state.theta.dtype == np.float32 or not is_double()) and _beyond_float32(analysis, rounding):
        advice = "This is more than float32 can resolve. Use ALMOND.fit, which computes in float64."
    return f"The fit has not converged after {int(state.step)} steps: {reason}. {advice}"


def faults(
    found: Findings, entries: Entries, state: ALMONDState, rounding: float, cut_short: bool
) -> list[str]:
    """Why the fit has not converged."""
    unfinished = _unfinished(found, entries, state, rounding, cut_short)
    return _chain_faults(found.analysis, state) + [unfinished] * bool(unfinished)


def _noise_in_errors(analysis: Analysis, own_estimates: bool) -> float:
    """The worst relative one. A scale's standard error also follows any change in its estimate."""
    solution, drawn = analysis.solution, analysis.marginal.integration == "langevin"
    # The information was measured before the last step, which is itself noisy.
    moved = analysis.in_logs(np.hypot(solution.noise, solution.remaining))
    return math.hypot(solution.mc_error, moved * (own_estimates and drawn))


def _what_a_boundary_means(found: Findings, entries: Entries, boundary: np.ndarray) -> str:
    analysis = found.analysis
    constraints = analysis.marginal.joint.programs.space.constraints
    matrices = np.array([constraints[name].event_dim == 2 for name in entries.sites])
    in_matrix = entries.reads[matrices].any(0)
    scales = scales_among(analysis.marginal, analysis.directions)
    meanings = {
        " A variance of zero means that the model without that effect fits as well.": scales
        & ~in_matrix,
        " The covariance matrix has lost rank, as at a correlation of 1 or -1, so fewer effects "
        "fit as well.": in_matrix,
        " The model without that inflation of zeros fits as well.": ~analysis.directions.bounded,
    }
    return "".join(text for text, applies in meanings.items() if (applies & boundary).any())


def caveats(found: Findings, entries: Entries, own_estimates: bool = False) -> list[str]:
    """Why some errors are missing or rough, at params that were given or else estimated."""
    solution = found.analysis.solution
    texts: list[str] = []
    if found.unbounded is not None:
        return []
    boundary, singular = (x & ~found.infinite for x in (solution.boundary, solution.singular))
    if boundary.any() and found.trapped is None:
        texts.append(
            f"At a boundary, and so without a standard error: {entries.listed(boundary)}. "
            "The other errors take that as fixed."
            + _what_a_boundary_means(found, entries, boundary)
        )
    if singular.any() and not solution.absorbed and is_double():
        texts.append(
            "The information matrix is singular, so these have no standard error: "
            f"{entries.listed(singular)}. Either the fit has not converged, or the data "
            "cannot tell them apart, and one should be fixed or removed."
        )
    series = (site.series for site in found.analysis.marginal.joint.sites.samples if site.series)
    if found.analysis.directions.projected and (auto := [x.name for x in series if x.auto]):
        texts.append(
            f"The smoothness of '{auto[0]}' was left at its default, because it cannot be chosen "
            f"beside more than {MAX_NUISANCE} nuisance params. Lower num_freqs, or give a number."
        )
    if (noise := _noise_in_errors(found.analysis, own_estimates)) > ROUGH_ERRORS:
        kind, advice = (
            "numerical",
            "The likelihood may have kinks. Prefer profile_interval or bootstrap.",
        )
        if found.analysis.marginal.integration == "langevin":
            kind, advice = "Monte Carlo", "Raise num_chains, or average over several keys."
        elif found.analysis.marginal.lacks_points:
            advice = _FEW_POINTS
        texts.append(
            f"The standard errors are rough: they have a {kind} error of up to {noise:.1%}. "
            + advice
        )
    return texts


def notes(found: Findings, entries: Entries) -> list[str]:
    """Why errors are missing or wide although nothing is amiss."""
    analysis, solution, texts = found.analysis, found.analysis.solution, []
    if solution.singular.any() and solution.absorbed:
        texts.append(
            f"The information is singular for {entries.listed(solution.singular)}, because "
            "nuisance params such as Fourier coefficients can make up for a change there. That "
            "is usual for the base of a learned distribution: interpret the distribution as a "
            "whole."
        )
    samples, count = analysis.marginal.joint.sites.samples, analysis.directions.reported
    loose = [site.series.name for site in samples if site.series and not site.series.standardized]
    if loose and count and analysis.marginal.joint.sites.latents:
        known = np.linalg.pinv(analysis.information.matrix.mean(0)[:count, :count]).diagonal()
        wide = solution.covariance.diagonal()[:count] > _CONFOUNDED**2 * abs(known)
        # The base's own location and scale, two for each series, are expected to be among them.
        if (confounded := wide | (solution.singular & solution.absorbed)).sum() > 2 * len(loose):
            texts.append(
                f"The mean and spread of '{loose[0]}' trade off against "
                f"{entries.listed(confounded)}. Give fourier_param standardize=True, so that "
                "those keep their meaning and errors."
            )
    return texts
