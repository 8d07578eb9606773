"""What is shared by the methods that compute the likelihood, as a smooth function of the params."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from numpyro_fourier.almond.backend import epsilon, finite, is_double
from numpyro_fourier.almond.countdown import counted
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import differences, terms
from numpyro_fourier.almond.marginal.complete import Complete, complete_information
from numpyro_fourier.almond.marginal.protocol import (
    Directions,
    Information,
    Marginal,
    StoppingRule,
    check_finite,
)
from numpyro_fourier.almond.mcmc import draws
from numpyro_fourier.almond.mcmc.chains import Tuning
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing, Rng

CHEAP = 2e6  # numbers in a pass that takes a few hundredths of a second
_CHEAP_CHAINS = 2e5  # numbers in all the chains, up to which R-hat is worth its sweeps
_ENOUGH_DRAWS = 1000  # over all units, to give the params their scales
_SWEEPS = 3  # which tune chains that start in the posterior

# From rows of steps in the params to one independent draw of the latents at each.
Sampler = Callable[[np.ndarray, Rng], np.ndarray]


@dataclass(frozen=True, eq=False)
class Computed(Marginal):
    """Nothing here depends on the user's key, but for the chains."""

    joint: Joint
    theta: np.ndarray

    @property
    @abstractmethod
    def integrals(self) -> np.ndarray:
        """Each unit's log marginal likelihood, free of its weight."""

    @property
    @abstractmethod
    def objective(self) -> float:
        """The penalised marginal log-likelihood up to a constant, or -inf."""

    @property
    @abstractmethod
    def gradient(self) -> np.ndarray: ...

    @property
    @abstractmethod
    def cost(self) -> float:
        """About how many numbers a gradient touches."""

    @property
    @abstractmethod
    def tuning(self) -> Tuning:
        """With each unit's centre, spread and preconditioner."""

    @property
    @abstractmethod
    def mean(self) -> np.ndarray:
        """The latents' posterior mean, of shape (units, dim)."""

    @abstractmethod
    def draw(self, count: int, rng: Rng) -> np.ndarray:
        """Latents from the posterior, or from the nodes that stand for it."""

    @abstractmethod
    def checked(self, axes: np.ndarray) -> Self | None:
        """Itself if it is accurate here, or else a finer one to check next, or None if none is.

        The columns of ``axes`` are steps of about one standard error in the params.
        """

    @property
    def rounding(self) -> float:
        """What ill-conditioning adds to the objective's rounding error."""
        return 0.0

    @property
    def has_sampler(self) -> bool:
        """As on data so large that chains would take long, and the params are nearly certain."""
        return False

    def sampler(self, directions: Directions) -> Sampler:
        raise NotImplementedError

    def error(self) -> float:
        """The objective's error in nats, which may take further evaluations to find."""
        return self.rounding

    def nearby(self, theta: np.ndarray) -> Self:
        """At params so near that nothing need adapt to them."""
        return replace(self, theta=theta)

    def renewed(self) -> Self:
        """At the same params, adapted to them in any way that ``at`` has put off."""
        return self

    def is_redrawn(self, before: "Computed") -> bool:
        """Whether its random points are new since ``before``, and so its noise too."""
        return False

    def of(self, joint: Joint) -> Self:
        return replace(self, joint=joint)

    def gradients(self, thetas: np.ndarray) -> np.ndarray:
        return np.array([self.nearby(theta).gradient for theta in counted(thetas, "gradients")])

    def resolutions(self) -> differences.Resolutions:
        return differences.Resolutions([self], self, self)

    @cached_property
    def weights(self) -> np.ndarray:
        return self.joint.weights(self.theta, self.position)

    def complete(self, directions: Directions) -> Complete:
        joint, z = self.joint, self.position
        if joint.sites.has_series and joint.packing.dim > 1:  # where each draw is costly
            z = z[: -(-_ENOUGH_DRAWS // z.shape[1])]
        chains = Chains(joint, self.theta, z, self.tuning)
        noiseless = self.integration == "exact" and is_double()
        return complete_information(chains, directions.basis, directions.all_bounded, noiseless)

    def information(self, directions: Directions, rng: Rng, rule: StoppingRule) -> Information:
        resolutions, complete = self.resolutions(), self.complete(directions)
        matrix, error = differences.observed(resolutions, directions, complete, rng)
        gradient = resolutions.fine.gradient @ directions.basis
        # Half the change from a coarser rule overstates the finer one's error.
        change = (gradient - self.gradient @ directions.basis) / 2
        check_finite(matrix, error, change)
        sides = np.array([1.0, -1.0])
        return Information(
            matrix + sides[:, None, None] * error,
            gradient + sides[:, None] * change,
            complete.scale,
        )

    def unit_scores(self, basis: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """For each column and unit, by a forward difference of the given length."""
        thetas = self.theta + (basis * steps).T
        found = np.array([self.nearby(theta).integrals for theta in thetas])
        return finite(found - self.integrals) / steps[:, None]

    def score_squares(self, basis: np.ndarray, information: Information) -> np.ndarray:
        steps = epsilon() ** 0.3 / information.scale
        steps = np.maximum(steps, 1e3 * epsilon() * abs(self.theta @ basis))
        loose = terms.loose_scores(self, (basis * steps).T) / steps[:, None]
        if not self.joint.sites.latents:
            return loose @ loose.T
        scores = self.unit_scores(basis, steps)
        return (scores * self.weights) @ scores.T + loose @ loose.T

    def least_gains(
        self, basis: np.ndarray, information: Information, steps: np.ndarray, rng: Rng
    ) -> np.ndarray:
        found = [self.at(theta, rng).objective for theta in self.theta + steps @ basis.T]
        return np.array(found) - self.objective

    def chains(self, count: int, rng: Rng) -> tuple[Chains, Mixing]:
        """No number rests on their agreeing, so that draws alone complain if they do not."""
        chains = Chains(self.joint, self.theta, self.draw(count, rng), self.tuning)
        if self.has_sampler:
            return chains, Mixing(np.nan, None)
        if count * self.joint.cost > _CHEAP_CHAINS:
            return draws.adapted(chains, rng, 1), Mixing(np.nan, None)
        chains, mixing = draws.mixed(draws.adapted(chains, rng, _SWEEPS), rng, patient=False)
        return chains, mixing._replace(complaint=None)
