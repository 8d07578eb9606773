"""Draws from a prior's posterior, for its band.

Where the density is near zero, the likelihood falls with the fourth power of the coefficients, so
no normal approximation fits. The density is a square. Its root is linear in the coefficients, and
is taken as linear in the base's parameters, so that a draw costs a few matrix products.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from numpyro_fourier import hamiltonian
from numpyro_fourier.fits.model import Expansion, Model
from numpyro_fourier.fits.observations import Kernel
from numpyro_fourier.fits.optimum import Optimum, log_prior, nominal_precision

_SHARES = 12  # of the candidates' evidence, each with two chains
_WARM_UP, _ROUND, _MOST_ROUNDS = 40, 48, 8  # iterations, and rounds of that many draws
_MOST_STEPS = 24  # of a trajectory
# The sd of a prior on how far each of the base's parameters moves the root, whose norm is 1.
# Further out the root is not linear in them, and taking it so would make false modes.
_LINEAR = 0.25
_NEGLIGIBLE = 1e-12  # a node's share of a candidate's mass, and of every row's likelihood


class Draws(NamedTuple):
    """For some candidates, by their index: rows of weights for their ``root_basis``."""

    weights: dict[int, np.ndarray]
    complaint: str | None


def shares(fits: list[Optimum], count: int) -> np.ndarray:
    """The candidate that each of so many equal shares of the evidence falls to."""
    running = np.cumsum(softmax([fit.log_evidence for fit in fits]))
    return np.searchsorted(running, (np.arange(count) + 0.5) / count)


def root_basis(model: Model, t: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """The complex root of the density, and then its derivative in each parameter."""
    found, root = Expansion(model, t), np.exp(log_density / 2)
    by_base = found.slope * found.cdf_1 + found.log_1 / 2
    ratios = np.vstack([np.ones(len(t)), found.ratios[1:], 1j * found.ratios[1:], by_base])
    return np.where(root > 0, root * ratios, 0.0)


def _on_nodes(fit: Optimum, nodes: np.ndarray) -> np.ndarray:
    """As ``root_basis``, with a last row and column for any point mass."""
    model, extra = fit.model, len(fit.model.log_odds)
    basis = np.pad(root_basis(model, nodes, model.log_density(nodes)), (0, extra))
    if extra:
        basis[[0, -1], -1] = np.exp(model.log_odds / 2) * [1.0, 0.5]
    return basis


class _Posterior:
    """Of all the chains at once, each in the coordinates of its Laplace approximation."""

    def __init__(self, kernel: Kernel, fits: list[Optimum]) -> None:
        bases = [_on_nodes(fit, kernel.nodes) for fit in fits]
        densities = np.array([abs(basis[0]) ** 2 for basis in bases])
        relative = kernel.matrix / (kernel.matrix @ densities.mean(0))[:, None]
        used = (relative * densities.max(0)).max(0) > _NEGLIGIBLE
        used[len(kernel.nodes) :] = True
        self.matrix, self.weights = kernel.matrix[:, used], kernel.weights
        self.rule = self.matrix[-1] * (np.flatnonzero(used) < len(kernel.nodes))
        self.size = size = max(len(fit.factor) for fit in fits)
        self.roots = np.array([basis[0, used] for basis in bases]).view(float)[:, None]
        self.slopes = np.zeros((len(fits), size, 2 * used.sum()))
        self.pull = np.zeros((len(fits), 1, size))
        self.precision = np.tile(np.eye(size), (len(fits), 1, 1))
        for k, (fit, basis) in enumerate(zip(fits, bases, strict=True)):
            own, axes = slice(len(fit.factor)), fit.factor
            _, gradient, curvature = log_prior(fit.model, fit.smoothness)
            curvature = np.maximum(curvature, nominal_precision(fit.model, fit.smoothness))
            base = slice(2 * fit.model.num_freqs, len(axes) - len(fit.model.log_odds))
            curvature[base] += abs(basis[1:][base]) ** 2 @ kernel.matrix[-1] / _LINEAR**2
            self.slopes[k, own] = np.ascontiguousarray(axes.T @ basis[1:, used]).view(float)
            self.pull[k, 0, own], self.precision[k, own, own] = (
                gradient @ axes,
                axes.T * curvature @ axes,
            )

    def __call__(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """The log density, its gradient, and the position with the masses at the nodes."""
        pairs = y.reshape(len(self.roots), -1, self.size)
        root = (self.roots + pairs @ self.slopes).reshape(len(y), -1)
        density = root[:, ::2] ** 2 + root[:, 1::2] ** 2
        marginals, pull = density @ self.matrix.T, self.pull - pairs @ self.precision
        root *= (2 * self.weights / marginals @ self.matrix).repeat(2, 1)
        gradient = root.reshape(*pairs.shape[:2], -1) @ self.slopes.mT + pull
        value = np.log(marginals) @ self.weights + (pairs * (self.pull + pull)).sum(2).ravel() / 2
        return value, gradient.reshape(y.shape), (y, density * self.rule)


def _agreement(masses: np.ndarray) -> hamiltonian.Agreement:
    """Only the two chains of a share have one target, so each pair is centred."""
    watched = hamiltonian.watched_cdf(masses / masses.sum(-1, keepdims=True))
    pairs = watched.reshape(_SHARES, 2, *watched.shape[1:])
    return hamiltonian.agreement((pairs - pairs.mean((1, 2), keepdims=True)).reshape(watched.shape))


@np.errstate(all="ignore")
def posterior_draws(kernel: Kernel, fits: list[Optimum]) -> Draws:
    """By Hamiltonian Monte Carlo, from a fixed seed."""
    chosen = shares(fits, _SHARES)
    posterior = _Posterior(kernel, [fits[k] for k in chosen])
    start, rng = np.zeros((2 * _SHARES, posterior.size)), np.random.default_rng(0)
    advance, steps = hamiltonian.on_host(posterior), np.full((len(start), 1), 0.1)
    sampler = hamiltonian.Sampler(advance, start, np.eye(posterior.size), rng, steps, _MOST_STEPS)
    sampler.adapt(_WARM_UP)
    rounds = []
    for _ in range(_MOST_ROUNDS):
        rounds.append(sampler.run(_ROUND))
        y, masses = (np.concatenate(x, 1) for x in zip(*rounds, strict=True))
        if (agreement := _agreement(masses)).is_ample:
            break
    # Chains that needed many rounds move slowly, so thinning loses little, and bounds a pickle.
    thinned = slice(None, None, -(-len(rounds) // 2))
    y, masses, weights = y[:, thinned], masses[:, thinned], {}
    for k in np.unique(chosen).tolist():
        own, model, axes = chosen.repeat(2) == k, fits[k].model, fits[k].factor
        steps = np.concatenate(y[own])[:, : len(axes)] @ axes[: len(axes) - len(model.log_odds)].T
        weights[k] = np.c_[np.ones(len(steps)), steps] / masses[own].sum(-1).reshape(-1, 1) ** 0.5
    complaint = (
        f"The draws of the prior's shape have not converged ({agreement}), so its band is rough. "
        "Give a smaller `num_freqs`, or use fourier_sample with NUTS."
    )
    return Draws(weights, None if agreement.is_usable else complaint)
