"""The marginal likelihood from the chains: the path that serves any model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import terms
from numpyro_fourier.almond.marginal.langevin import bridge, collapsed, importance
from numpyro_fourier.almond.marginal.langevin.importance import Integral
from numpyro_fourier.almond.marginal.langevin.information import observe
from numpyro_fourier.almond.marginal.protocol import (
    GOAL,
    Directions,
    Information,
    Integration,
    Marginal,
    StoppingRule,
    Value,
)
from numpyro_fourier.almond.mcmc import draws
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing, Rng
from numpyro_fourier.almond.mcmc.preconditioners import Blocks
from numpyro_fourier.almond.model.structure import SMALL_UNIT

_WORK = 3e8  # numbers to evaluate before settling for the error reached
_ROUGH = 0.06  # an error that is worth only a tenth of that work to reduce
_EFFICIENCY = 0.03  # below which importance weights are too uneven for their variance to show it
_FEW_DRAWS = 30
_BOUND_DRAWS, _PLENTY = 8, 1e5  # draws for a bound, and the numbers in one that suffice alone
_SHORT = 1e-2  # of the transport's steps, over which a row's term is linear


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


@dataclass(frozen=True, eq=False)
class Langevin(Marginal):
    joint: Joint
    theta: np.ndarray
    source: Chains

    @classmethod
    def on(cls, chains: Chains) -> Self:
        return cls(chains.joint, chains.theta, chains)

    @property
    def integration(self) -> Integration:
        return "langevin"

    @property
    def position(self) -> np.ndarray:
        return self.source.position

    def at(self, theta: np.ndarray, rng: Rng) -> Self:
        return self.on(draws.moved(self.source, theta, rng))

    def of(self, joint: Joint) -> Self:
        return self.on(self.source._replace(joint=joint))

    def value(self, rng: Rng, goal: float = GOAL) -> Value:
        weights, work = self.source.weights, _WORK * min(1.0, max(0.1, (GOAL / goal) ** 2))
        for found, count in _integrals(self.source, rng):
            mcse, few = math.sqrt(weights**2 @ found.variance), not found.draws.min() >= _FEW_DRAWS
            spent = 2 * count * self.joint.cost > work * (4 if few else 0.1 if mcse < _ROUGH else 1)
            if spent or (mcse < goal and not few) or not np.isfinite(found.value).any():
                break
        complaint = (
            f"The marginal likelihood rests on only {found.draws.min():.0f} effective draws for "
            "some unit, so it may be too low by more than its mcse. Reparameterise the latents so "
            "that their posterior is nearer to normal."
        )
        return terms.total(self, found.value, mcse, complaint if few else None)

    def information(self, directions: Directions, rng: Rng, rule: StoppingRule) -> Information:
        return observe(self.source, directions.basis, directions.all_bounded, rng, rule)

    def score_squares(self, basis: np.ndarray, information: Information) -> np.ndarray:
        moving, scores = information.moving, information.unit_scores
        assert moving
        # Two halves of the draws give a square without the bias of their noise.
        found = (scores[::2].mean(0) * self.source.weights) @ scores[1::2].mean(0).T
        steps = _SHORT * moving.steps[:, None]
        loose = terms.loose_scores(self, (basis @ moving.axes).T * steps) / steps
        return moving.back.T @ ((found + found.T) / 2 + loose @ loose.T) @ moving.back

    def least_gains(
        self, basis: np.ndarray, information: Information, steps: np.ndarray, rng: Rng
    ) -> np.ndarray:
        """By Jensen's inequality, with the latents shifted to follow."""
        joint, theta, moving = self.joint, self.theta, information.moving
        assert moving
        z = self.position[: 1 if joint.size > _PLENTY else _BOUND_DRAWS]
        along, here = steps @ moving.back.T, joint.evaluate(theta, z).total
        found, at_once = np.zeros(len(steps)), max(1, joint.programs.capacity // len(z))
        for rows in (slice(k, k + at_once) for k in range(0, len(steps), at_once)):
            at = (theta + steps[rows] @ basis.T).repeat(len(z), 0)
            shifted = z + np.tensordot(along[rows], moving.shift, 1)[:, None]
            totals = joint.evaluate(at, np.concatenate(shifted)).total
            found[rows] = (totals.reshape(-1, len(z)) - here).mean(1)
        return np.nan_to_num(found, nan=-np.inf, posinf=-np.inf)

    def chains(self, count: int, rng: Rng) -> tuple[Chains, Mixing]:
        return draws.mixed(self.source.copies(max(count, len(self.position))), rng)
