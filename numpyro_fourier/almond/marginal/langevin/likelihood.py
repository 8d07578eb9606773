"""The marginal likelihood: an integral for each independent unit, and the terms outside them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.langevin import bridge, collapsed, importance
from numpyro_fourier.almond.marginal.langevin.importance import Integral
from numpyro_fourier.almond.mcmc.draws import Chains, Rng, moved
from numpyro_fourier.almond.mcmc.preconditioners import Blocks
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.model.structure import SMALL_UNIT

GOAL = 0.02  # nats of Monte Carlo error
_WORK = 3e8  # numbers to evaluate before settling for the error reached
_ROUGH = 0.06  # an error that is worth only a tenth of that work to reduce
_EFFICIENCY = 0.03  # below which importance weights are too uneven for their variance to show it
_FEW_DRAWS = 30


class MarginalLikelihood(NamedTuple):
    """The log marginal likelihood, with all constants and without any penalty.

    Attributes:
        value: The total, in nats.
        mcse: The Monte Carlo standard error of the total.
        pointwise: One entry for each independent unit, in the order of its plate, times any
            frequency weight. Observations that involve no latent follow, so that the entries sum
            to ``value``. None if the latents are all coupled.
    """

    value: float
    mcse: float
    pointwise: np.ndarray | None


class Height(NamedTuple):
    """The objective at some params: the likelihood, and the penalty that goes with it."""

    chains: Chains
    likelihood: MarginalLikelihood
    penalty: float
    complaint: str | None

    def gain_over(self, other: "Height") -> tuple[float, float]:
        """The difference in the objective, and three times its error."""
        gain = self.likelihood.value + self.penalty - other.likelihood.value - other.penalty
        noise = 3 * math.hypot(self.likelihood.mcse, other.likelihood.mcse)
        return (gain, noise) if math.isfinite(gain + noise) else (-math.inf, 0.0)


def _integrals(chains: Chains, rng: Rng) -> Iterator[tuple[Integral, int]]:
    dim, about, centre = chains.joint.packing.dim, chains.gaussian, chains.tuning.centre
    if dim <= SMALL_UNIT:
        proposal = importance.fit_proposal(chains, rng)
        for found, count in importance.integrals(chains, proposal, rng):
            if dim > importance.HEAVY_DIM and not found.draws.min() > _EFFICIENCY * count:
                break
            yield found, count
        about, centre = Blocks(proposal.factor), proposal.mean
    elif chains.joint.structure.pattern is None:
        centre = chains.position.mean(0)
    elif nodes := collapsed.site_to_collapse(chains):
        yield from collapsed.integrals(chains, nodes, rng)
    yield from bridge.integrals(chains, about, centre, rng)


def outside_units(joint: Joint, terms: Params) -> np.ndarray:
    """For rows of terms, those of each observation that involves no latent."""
    sites = [site for site in joint.sites.samples if site.kind != "penalty"]
    count = len(next(iter(terms.values()), [0]))
    shared = set.intersection(*(set(dict(site.plates)) for site in sites)) if sites else set()
    if shared and not joint.sites.latents:
        rows, in_time = 0.0, all(site.scanned for site in sites)
        for site in sites:
            kept = [axis for name, axis in site.plates if name in shared] + [0] * in_time
            others = tuple(a + 1 for a in range(len(site.shape)) if a not in kept)
            rows = rows + terms[site.name].sum(others)
        return np.reshape(rows, (count, -1))
    loose = []
    for site in sites:
        # Terms that involve a discrete latent are filed under it, and leave a zero behind.
        apart = joint.packing.units_of(site.name, site.shape) < 0
        if site.masked or site.kind != "observed" or joint.sites.discrete:
            apart = apart & (terms[site.name] != 0).any(0)
        loose.append(terms[site.name][:, apart])
    return np.concatenate([np.zeros((count, 0)), *loose], axis=1)


def is_coupled(joint: Joint) -> bool:
    """Whether the likelihood has no independent parts."""
    sites = [site for site in joint.sites.samples if site.kind != "penalty"]
    if joint.sites.latents:
        return joint.packing.num_units == 1 and any(math.prod(s.shape) > 1 for s in sites)
    shared = set.intersection(*(set(dict(site.plates)) for site in sites)) if sites else set()
    return bool(joint.sites.discrete) and (not shared or any(site.scanned for site in sites))


def height(chains: Chains, rng: Rng, goal: float = GOAL) -> Height:
    """Estimated to a standard error of ``goal``, or as near as a few seconds' work allows."""
    joint = chains.joint
    here = joint.evaluate(chains.theta, chains.position[:1], terms=True)
    terms, weights = here.terms or {}, here.weights[0]
    found, mcse, few = Integral(*np.zeros((3, 0))), 0.0, False
    for found, count in _integrals(chains, rng) if joint.sites.latents else ():
        mcse, few = math.sqrt(weights**2 @ found.variance), not found.draws.min() >= _FEW_DRAWS
        work = _WORK * min(1.0, max(0.1, (GOAL / goal) ** 2))
        spent = 2 * count * joint.cost > work * (4 if few else 0.1 if mcse < _ROUGH else 1)
        if spent or (mcse < goal and not few) or not np.isfinite(found.value).any():
            break
    pointwise = np.hstack([weights * found.value, outside_units(joint, terms)[0]])
    complaint = None
    if few:
        complaint = (
            f"The marginal likelihood rests on only {found.draws.min():.0f} effective draws for "
            "some unit, so it may be too low by more than its mcse. Reparameterise the latents so "
            "that their posterior is nearer to normal."
        )
    total = MarginalLikelihood(
        float(pointwise.sum()), mcse, None if is_coupled(joint) else pointwise
    )
    penalty = sum(float(terms[site.name].sum()) for site in joint.sites.of_kind("penalty"))
    return Height(chains, total, penalty, complaint)


def height_at(chains: Chains, theta: np.ndarray, rng: Rng, goal: float) -> Height:
    """As ``height``, at other params. Where the model is not finite it is -inf."""
    if not np.isfinite(chains.joint.evaluate(theta, chains.position).total).any():
        return Height(chains, MarginalLikelihood(-math.inf, 0.0, None), 0.0, None)
    return height(moved(chains, theta, rng), rng, goal)
