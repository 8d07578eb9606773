"""What every way of integrating out the latents provides. The maximiser uses nothing else."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing, Rng

if TYPE_CHECKING:
    from numpyro_fourier.almond.marginal.langevin.transport import Transport

Integration = Literal["exact", "quadrature", "importance", "langevin"]

GOAL = 0.02  # nats of error in a log-likelihood that is reported


class MarginalLikelihood(NamedTuple):
    """The log marginal likelihood, with all constants and without any penalty.

    Attributes:
        value: The total, in nats.
        mcse: The error of the total: its Monte Carlo standard error, or under quadrature how
            much it changes with fewer nodes.
        pointwise: One entry for each independent unit, in the order of its plate, times any
            frequency weight. Observations that involve no latent follow, so that the entries sum
            to ``value``. None if the latents are all coupled.
    """

    value: float
    mcse: float
    pointwise: np.ndarray | None


class Value(NamedTuple):
    """The penalised marginal log-likelihood at some params, in its two parts."""

    marginal: "Marginal"
    likelihood: MarginalLikelihood
    penalty: float
    complaint: str | None

    def gain_over(self, other: "Value") -> tuple[float, float]:
        """The difference, and three times its error."""
        gain = self.likelihood.value + self.penalty - other.likelihood.value - other.penalty
        noise = 3 * math.hypot(self.likelihood.mcse, other.likelihood.mcse)
        return (gain, noise) if math.isfinite(gain + noise) else (-math.inf, 0.0)


IMPOSSIBLE = MarginalLikelihood(-math.inf, 0.0, None)


class Directions(NamedTuple):
    """The coordinates in which the params move."""

    basis: np.ndarray  # a column for each coordinate: the reported ones, then the nuisances
    bounded: np.ndarray  # which of the reported are logarithms or logits
    projected: bool  # whether the nuisances are only some directions in a network's weights

    @property
    def reported(self) -> int:
        return len(self.bounded)

    @property
    def has_nuisances(self) -> bool:
        return self.basis.shape[1] > self.reported

    @property
    def all_bounded(self) -> np.ndarray:
        return np.pad(self.bounded, (0, self.basis.shape[1] - self.reported))


class Information(NamedTuple):
    """In the coordinates of a basis. The scatter along the first axis gives each mean's error."""

    matrix: np.ndarray
    gradient: np.ndarray
    scale: np.ndarray  # for each coordinate, the root of its complete-data information
    moving: "Transport | None" = None  # what the draws behind these used, if any are
    unit_scores: np.ndarray = np.zeros(0)  # theirs too: (groups, directions of `moving`, units)


# From an estimate, and the numbers evaluated for its matrix and gradient: which needs more draws.
StoppingRule = Callable[[Information, float, float], Literal["matrix", "gradient"] | None]


class Marginal(ABC):
    """The marginal likelihood of one model and data, at the params ``theta``. It never changes."""

    joint: Joint
    theta: np.ndarray

    @property
    @abstractmethod
    def integration(self) -> Integration: ...

    @property
    @abstractmethod
    def position(self) -> np.ndarray:
        """A few typical values of the latents, of shape (n, units, dim)."""

    @abstractmethod
    def at(self, theta: np.ndarray, rng: Rng) -> Self:
        """The same at other params."""

    @abstractmethod
    def of(self, joint: Joint) -> Self:
        """The same under other strengths of the penalties."""

    @abstractmethod
    def value(self, rng: Rng, goal: float = GOAL) -> Value:
        """To an error of ``goal``, or as near as a few seconds' work allows."""

    @abstractmethod
    def information(self, directions: Directions, rng: Rng, rule: StoppingRule) -> Information:
        """The observed information and the gradient, penalties included."""

    @abstractmethod
    def score_squares(self, basis: np.ndarray, information: Information) -> np.ndarray:
        """The outer product of the scores of independent units and rows (BHHH)."""

    @abstractmethod
    def least_gains(
        self, basis: np.ndarray, information: Information, steps: np.ndarray, rng: Rng
    ) -> np.ndarray:
        """For each row of steps, a lower bound on the gain that is quick to find."""

    @abstractmethod
    def chains(self, count: int, rng: Rng) -> tuple[Chains, Mixing]:
        """Tuned chains in the posterior, and whether they agree."""

    @property
    def lacks_points(self) -> bool:
        """Under a series, importance sampling can seldom afford to make its noise negligible."""
        return self.integration == "importance" and self.joint.sites.has_series

    def value_at(self, theta: np.ndarray, rng: Rng, goal: float) -> Value:
        """As ``value``, at other params. Where the model is not finite it is -inf."""
        if not np.isfinite(self.joint.evaluate(theta, self.position).total).any():
            return Value(self, IMPOSSIBLE, 0.0, None)
        return self.at(theta, rng).value(rng, goal)


def check_finite(*derivatives: np.ndarray) -> None:
    if not all(np.isfinite(x).all() for x in derivatives):
        raise FloatingPointError(
            "The model's derivatives are not finite near these params, so they have no standard "
            "errors. Check that every scale has a positive constraint."
        )
