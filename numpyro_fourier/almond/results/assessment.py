"""The steps from chains to a summary, for a fit and for params that a user hands in."""

import warnings

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import choice
from numpyro_fourier.almond.marginal.collapsed.likelihood import suits
from numpyro_fourier.almond.marginal.langevin.likelihood import Langevin
from numpyro_fourier.almond.marginal.protocol import Marginal
from numpyro_fourier.almond.marginal.terms import independent_parts, is_coupled
from numpyro_fourier.almond.mcmc import draws, positions
from numpyro_fourier.almond.mcmc.chains import new_tuning
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing, Rng
from numpyro_fourier.almond.model import checks
from numpyro_fourier.almond.model.arguments import Call
from numpyro_fourier.almond.model.description import describe
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.optim import verdict
from numpyro_fourier.almond.optim.analysis import Analysis, analyse, check_size
from numpyro_fourier.almond.optim.approach import num_chains
from numpyro_fourier.almond.optim.boundaries import check_boundaries
from numpyro_fourier.almond.optim.maximum import Maximum
from numpyro_fourier.almond.optim.tolerances import PRECISE
from numpyro_fourier.almond.results import datasets
from numpyro_fourier.almond.results.estimates import as_params, entries_of
from numpyro_fourier.almond.results.labels import Labels
from numpyro_fourier.almond.results.summary import Summary, entry_covariance, summarise
from numpyro_fourier.almond.results.warning import warn
from numpyro_fourier.almond.state import resume, sharding, start
from numpyro_fourier.almond.state.state import ALMONDState

_NO_LABELS = Labels({}, {})
_FEWEST_PARTS = 3  # with fewer, their scores cancel at the maximum and say nothing of the spread


def started(
    joint: Joint, theta: np.ndarray, count: int, rng: Rng, given: Params | None = None
) -> Chains:
    z = positions.start_chains(joint, theta, rng, num_chains(joint, count), given)
    return draws.started(joint, theta, z, rng)


def chains_at(
    call: Call,
    params: Params,
    init_state: ALMONDState | None,
    count: int | None,
    rng: Rng,
    fitted: ALMONDState | None,
    precise: bool = False,
) -> tuple[Chains, Mixing]:
    """Warm chains for any data. ``precise`` asks for enough to estimate totals and their errors."""
    given = None
    if missing := [site.name for site in describe(call).params if site.name not in params]:
        raise ValueError(f"`params` lacks {missing}. Pass a value for every param of the model.")
    programs, theta = start.read_params(call, rng, params, "params", on_boundary=True)
    joint = start.examine(programs, theta)
    if fitted is not None and len(fitted.strengths) == len(programs.strengths):
        joint = joint.with_programs(strengths=np.asarray(sharding.local(fitted.strengths), float))
    if init_state is not None:
        start.check_fits(init_state, joint.sites, "`init_state`", latents_only=True)
        state = resume.to_host(init_state)
        given = state.structure.packing.unpack(state.position)
    count = count or start.default_chains(joint, theta, precise)
    chains, mixing = draws.mixed(started(joint, theta, count, rng, given), rng)
    return (chains if precise else chains.copies(count)), mixing


def marginal_at(chains: Chains, mixing: Mixing) -> tuple[Marginal, Mixing]:
    """By the best method that passes its check. Only the chains' own needs them to agree."""
    if found := choice.verified(*chains[:3]):
        return found, mixing._replace(complaint=None)
    return Langevin.on(chains), mixing


def check_request(joint: Joint, state: ALMONDState, robust: bool, labels: Labels) -> None:
    """Refuse before a fit what would fail after it."""
    collapses = suits(joint)
    if not collapses and (message := start.too_dense(joint)):
        raise ValueError(message)
    check_size(int((state.free & ~state.space.marks(lambda site: site.nuisance)).sum()))
    if robust and (collapses or is_coupled(joint)):
        raise ValueError(
            "Sandwich errors need independent units, and this model's latents are all coupled. "
            "Drop robust=True, and use fit.bootstrap or fit.profile_interval."
        )
    if robust and (count := independent_parts(joint, state.theta, state.position)) < _FEWEST_PARTS:
        raise ValueError(
            f"Sandwich errors need many independent units, and this likelihood has {count}, as "
            "when the data are one factor or one multivariate site. Give each unit a term of its "
            "own, in a plate, or drop robust=True."
        )
    if labels.coords or labels.dims:
        chains = Chains(joint, state.theta, state.position, new_tuning(joint.structure, 0))
        labels.check(datasets.variables(chains, None))


def check_estimates(chains: Chains) -> None:
    z = chains.joint.packing.unpack(chains.position[:1])
    checks.check_probabilities(Probe(chains.joint.programs, chains.theta), z)


def warn_of_weights(chains: Chains) -> None:
    observed = [site.name for site in chains.joint.sites.of_kind("observed") if site.scaled]
    scales = checks.scales(Probe(chains.joint.programs, chains.theta)) if observed else {}
    if weighted := [name for name in observed if (scales[name] != 1).any()]:
        warnings.warn(
            f"The exported log_likelihood of '{weighted[0]}' is multiplied by its weights, so "
            "ArviZ's loo would leave out all of a row's copies at once. Repeat the rows for that.",
            stacklevel=3,
        )


def covariance(analysis: Analysis, robust: bool) -> np.ndarray:
    found = analysis.solution.covariance
    if not (robust and found.size):
        return found
    squares = analysis.marginal.score_squares(analysis.directions.basis, analysis.information)
    return found @ squares @ found


def standard_errors(marginal: Marginal, effort: float, rng: Rng) -> Params:
    free = np.ones(len(marginal.theta), bool)
    analysis = analyse(marginal, free, rng, PRECISE._replace(effort=effort))
    found = check_boundaries(analysis, marginal.value(rng, 0.1), rng, climb=False)
    entries = entries_of(analysis, marginal.theta, _NO_LABELS)
    matrix = entry_covariance(found, entries, found.analysis.solution.covariance)[0]
    warn(
        verdict.runs_off(found, entries),
        *verdict.caveats(found, entries),
        *verdict.notes(found, entries),
    )
    return as_params(marginal.joint.programs.space, entries, np.sqrt(matrix.diagonal()))


def summary(chains: Chains, mixing: Mixing, state: ALMONDState, effort: float, rng: Rng) -> Summary:
    free = state.free if len(state.free) == len(chains.theta) else np.ones(len(chains.theta), bool)
    check_estimates(chains)
    marginal, mixing = marginal_at(chains, mixing)
    analysis = analyse(marginal, free, rng, PRECISE._replace(effort=effort))
    here = marginal.value(rng)
    found, faults = check_boundaries(analysis, here, rng), []
    own = resume.is_own(chains.joint.programs.call, state)
    if own and chains.joint.packing.num_units < len(state.tuning.visits):
        faults.append(
            "At the estimates, latents are coupled that were independent at the start. Fit again "
            "with init_params=result.params."
        )
    entries = entries_of(analysis, chains.theta, _NO_LABELS)
    maximum = Maximum(found, here, chains, mixing)
    table, messages = summarise(maximum, entries, found.analysis.solution.covariance, state, faults)
    warn(*messages)
    return table
