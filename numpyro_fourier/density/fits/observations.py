"""Data reduced to weighted sums of the density at fixed nodes, as the optimiser sees them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from numpyro_fourier.density.fits.model import Expansion, Model

Derivatives = tuple[np.ndarray, np.ndarray]


class Observations(Protocol):
    """A log-likelihood on the link scale, up to a constant, with its gradient and Hessian."""

    def log_likelihood(self, model: Model) -> float: ...

    def derivatives(self, model: Model) -> Derivatives: ...


def _chain_rule(
    expansion: Expansion,
    scores: np.ndarray,
    node_weights: np.ndarray,
    row_scores: np.ndarray,
    row_weights: np.ndarray,
) -> Derivatives:
    """Louis's identity: the expected Hessian plus the variance of the score given each row."""
    variance = (scores * node_weights) @ scores.T - (row_scores * row_weights) @ row_scores.T
    return scores @ node_weights, expansion.hessian(node_weights) + variance


@dataclass(frozen=True)
class Points:
    """Values seen exactly."""

    nodes: np.ndarray
    weights: np.ndarray

    def log_likelihood(self, model: Model) -> float:
        return self.weights @ model.log_density(self.nodes)

    def derivatives(self, model: Model) -> Derivatives:
        expansion = Expansion(model, self.nodes)
        return expansion.scores() @ self.weights, expansion.hessian(self.weights)


@dataclass(frozen=True)
class Cells:
    """Rounded values. Each row of ``nodes`` and ``log_rule`` integrates over one cell."""

    nodes: np.ndarray
    log_rule: np.ndarray
    weights: np.ndarray

    def _masses(self, model: Model) -> tuple[np.ndarray, np.ndarray]:
        terms = model.log_density(self.nodes) + self.log_rule
        top = terms.max(axis=1, keepdims=True)
        shares = np.exp(terms - top)
        total = shares.sum(axis=1, keepdims=True)
        return (top + np.log(total))[:, 0], shares / total

    def log_likelihood(self, model: Model) -> float:
        return self.weights @ self._masses(model)[0]

    def derivatives(self, model: Model) -> Derivatives:
        shares = self._masses(model)[1]
        expansion = Expansion(model, self.nodes.ravel())
        scores = expansion.scores()
        rows = np.einsum("pik,ik->pi", scores.reshape(len(scores), *shares.shape), shares)
        node_weights = (self.weights[:, None] * shares).ravel()
        return _chain_rule(expansion, scores, node_weights, rows, self.weights)


@dataclass(frozen=True)
class Kernel:
    """Values seen through noise: row i has likelihood ``matrix[i] @ density``.

    With a point mass the matrix has a last column for it. The last row is the quadrature rule
    itself, with minus the total weight: it renormalises the density on the nodes, so that the
    optimiser gains nothing from an error of the rule.
    """

    nodes: np.ndarray
    matrix: np.ndarray
    weights: np.ndarray

    def _marginals(self, model: Model) -> tuple[np.ndarray, np.ndarray]:
        # Denormal numbers would slow the products a hundredfold.
        density = np.exp(np.maximum(model.mix(model.log_density(self.nodes)), -460.0))
        return density, self.matrix @ density

    def log_likelihood(self, model: Model) -> float:
        marginals = self._marginals(model)[1]
        # A density that has slipped between the nodes cannot be judged on them.
        return self.weights @ np.log(marginals) if marginals[-1] > 0.5 else -np.inf

    def derivatives(self, model: Model) -> Derivatives:
        density, marginals = self._marginals(model)
        expansion = Expansion(model, self.nodes)
        scores = expansion.scores()
        rows = (scores * density) @ self.matrix.T / marginals
        node_weights = (self.weights / marginals) @ self.matrix * density
        return _chain_rule(expansion, scores, node_weights, rows, self.weights)
