"""Data reduced to weighted sums of the density at fixed nodes, as the optimiser sees them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from numpyro_fourier.fits.model import Expansion, Model

Derivatives = tuple[np.ndarray, np.ndarray]
# Ratios of likelihoods stop at the exponential of this, so that they and their sums are finite.
_MAX_LOG_RATIO = 600.0
# A model with more parameters than this is differentiated at this many points at a time. Larger
# arrays leave the cache and are mapped afresh at each step, which takes a third of the time.
_MANY_PARAMS, _POINTS_PER_BLOCK = 48, 640


class Observations(Protocol):
    """A log-likelihood on the link scale, up to a constant, with its gradient and Hessian."""

    @property
    def nodes(self) -> np.ndarray: ...

    @property
    def weights(self) -> np.ndarray: ...

    def log_likelihood(self, model: Model) -> float: ...

    def derivatives(self, model: Model) -> Derivatives: ...

    def information(self, model: Model) -> np.ndarray:
        """Fisher information: zero for a move of the parameters that leaves the density alone."""

    def tabulate(self, log_densities: np.ndarray) -> np.ndarray:
        """From rival densities at the nodes, a row each, to what ``ratios`` needs of them."""

    def ratios(self, model: Model, table: np.ndarray) -> np.ndarray:
        """Each row's likelihood with a rival in place of the model's density, over its own."""


def _exp(log_ratios: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(log_ratios, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))


class _Scores(NamedTuple):
    """Gradients at the nodes, the nodes' posterior weights, and gradients for the rows."""

    expansion: Expansion
    nodes: np.ndarray
    node_weights: np.ndarray
    rows: np.ndarray


class _Integrated(ABC):
    """Rows whose likelihood is a weighted sum of the density over nodes."""

    weights: np.ndarray

    @abstractmethod
    def _scores(self, model: Model) -> _Scores: ...

    def derivatives(self, model: Model) -> Derivatives:
        # Louis's identity: the expected Hessian plus the variance of the score given each row.
        expansion, nodes, node_weights, rows = self._scores(model)
        variance = (nodes * node_weights) @ nodes.T - (rows * self.weights) @ rows.T
        return nodes @ node_weights, expansion.hessian(node_weights) + variance


def _expected_information(model: Model) -> np.ndarray:
    """The Fisher information in one exact observation."""
    nodes, weights = model.base.rule(8 * model.num_freqs + 128, model.params)
    expansion = Expansion(model, nodes)
    masses, scores = weights * np.abs(expansion.amplitude) ** 2, expansion.scores()
    return (scores * masses) @ scores.T / masses.sum()


@dataclass(frozen=True)
class Points:
    """Values seen exactly."""

    nodes: np.ndarray
    weights: np.ndarray

    def log_likelihood(self, model: Model) -> float:
        return self.weights @ model.log_density(self.nodes)

    def derivatives(self, model: Model) -> Derivatives:
        size = 2 * model.num_freqs + model.base.size
        block = _POINTS_PER_BLOCK if size > _MANY_PARAMS else len(self.nodes)
        gradient, hessian = np.zeros(size), np.zeros((size, size))
        for start in range(0, len(self.nodes), block):
            expansion = Expansion(model, self.nodes[start : start + block])
            weights = self.weights[start : start + block]
            gradient += expansion.gradient(weights)
            hessian += expansion.hessian(weights)
        return gradient, hessian

    def information(self, model: Model) -> np.ndarray:
        return self.weights.sum() * _expected_information(model)

    def tabulate(self, log_densities: np.ndarray) -> np.ndarray:
        return log_densities

    def ratios(self, model: Model, table: np.ndarray) -> np.ndarray:
        return _exp(table - model.log_density(self.nodes))


@dataclass(frozen=True)
class Cells(_Integrated):
    """Rounded values. Cell i lies between ``ends[:, i]`` and owns the nodes where ``cell == i``."""

    ends: np.ndarray
    cell: np.ndarray
    nodes: np.ndarray
    log_rule: np.ndarray
    weights: np.ndarray

    @cached_property
    def _first(self) -> np.ndarray:
        return np.searchsorted(self.cell, np.arange(len(self.weights)))

    def _quadrature(self, model: Model) -> tuple[np.ndarray, np.ndarray]:
        terms = model.log_density(self.nodes) + self.log_rule
        log_masses = np.logaddexp.reduceat(terms, self._first)
        return log_masses, np.exp(terms - log_masses[self.cell])

    def log_likelihood(self, model: Model) -> float:
        # The cdf is exact, so a series gains nothing by peaking at the nodes. They serve for the
        # derivatives, and in the tails, where the cdf cancels.
        lower, upper = model.cdf(self.ends)
        tiny = upper - lower < 1e-7
        log_masses = np.log(np.where(tiny, 1.0, upper - lower))
        if tiny.any():
            log_masses[tiny] = np.minimum(self._quadrature(model)[0][tiny], np.log(2e-7))
        return self.weights @ log_masses

    def _scores(self, model: Model) -> _Scores:
        shares = self._quadrature(model)[1]
        expansion = Expansion(model, self.nodes)
        scores = expansion.scores()
        rows = np.add.reduceat(scores * shares, self._first, axis=1)
        return _Scores(expansion, scores, self.weights[self.cell] * shares, rows)

    def information(self, model: Model) -> np.ndarray:
        # As if unrounded, since the empty cells are informative too, and have no rows.
        return self.weights.sum() * _expected_information(model)

    def tabulate(self, log_densities: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduceat(log_densities + self.log_rule, self._first, axis=1)

    def ratios(self, model: Model, table: np.ndarray) -> np.ndarray:
        return _exp(table - self._quadrature(model)[0])


@dataclass(frozen=True)
class Kernel(_Integrated):
    """Values seen through noise: row i has likelihood ``matrix[i] @ density``.

    With a point mass the matrix has a last column for it. The last row is the quadrature rule
    itself, with minus the total weight: it renormalises the density on the nodes, so that the
    optimiser gains nothing from an error of the rule.
    """

    nodes: np.ndarray
    matrix: np.ndarray
    weights: np.ndarray

    def _marginals(self, model: Model) -> tuple[np.ndarray, np.ndarray]:
        log_density = model.mix(model.log_density(self.nodes))
        # Denormal numbers would slow the products a hundredfold.
        density = np.where(log_density > -460, np.exp(log_density), 0.0)
        return density, self.matrix @ density

    def log_likelihood(self, model: Model) -> float:
        marginals = self._marginals(model)[1]
        # A density that has slipped between the nodes cannot be judged on them.
        return self.weights @ np.log(marginals) if marginals[-1] > 0.5 else -np.inf

    def _scores(self, model: Model) -> _Scores:
        density, marginals = self._marginals(model)
        expansion = Expansion(model, self.nodes)
        scores = expansion.scores()
        rows = (scores * density) @ self.matrix.T / marginals
        node_weights = (self.weights / marginals) @ self.matrix * density
        return _Scores(expansion, scores, node_weights, rows)

    def information(self, model: Model) -> np.ndarray:
        _, nodes, node_weights, rows = self._scores(model)
        # The rows' scores miss what is learned from an absence of rows: the second term.
        surplus = np.maximum(-node_weights, 0.0) / 2
        return (rows * np.maximum(self.weights, 0.0)) @ rows.T + (nodes * surplus) @ nodes.T

    def tabulate(self, log_densities: np.ndarray) -> np.ndarray:
        densities = np.where(log_densities > -100, np.exp(log_densities), 0.0)
        table = densities @ self.matrix[:, : len(self.nodes)].T
        return table / table[:, -1:]

    def ratios(self, model: Model, table: np.ndarray) -> np.ndarray:
        prob = model.point_mass_prob
        return ((1 - prob) * table + prob * self.matrix[:, -1]) / self._marginals(model)[1]
