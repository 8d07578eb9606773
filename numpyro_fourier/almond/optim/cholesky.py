"""Climbing in the Cholesky factor of each covariance matrix, in place of its sds and correlations.

A loss of rank is then an ordinary point, with a diagonal entry of zero. In logarithms and logits it
is infinitely far, and a correlation that strays near 1 on the way has no gradient to return by.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpyro.distributions import constraints

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.marginal import prior
from numpyro_fourier.almond.marginal.complete import Complete
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.importance import Importance
from numpyro_fourier.almond.marginal.protocol import Directions
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.model.params import ParamSpace
from numpyro_fourier.almond.optim import quasi_newton

_IMAGINARY = 1e-30  # a complex step, whose derivative has no rounding

Places = tuple[np.ndarray, np.ndarray]  # in the params' vector: of the sds, and of the correlations


def _covariances(space: ParamSpace, free: np.ndarray, guess: bool) -> list[Places]:
    """Each correlation matrix with its sds: those named as ``random_effects`` names them.

    To ``guess`` is to take any vector of the right length. A wrong one costs only time.
    """
    places, found = space.unravel(np.arange(space.size)), []
    scales = [name for name, x in space.constraints.items() if x == constraints.positive]
    for name, constraint in space.constraints.items():
        if constraint not in (constraints.corr_matrix, constraints.corr_cholesky):
            continue
        corr, named = places[name], name.removesuffix("_corr") + "_sd"
        for other in [named] if named in scales else scales * guess:
            sd = places[other]
            matched = np.ndim(sd) == 1 and np.shape(corr) == (len(sd) * (len(sd) - 1) // 2,)
            if matched and len(corr) and free[sd].all() and free[corr].all():
                found.append((sd, corr))
                scales.remove(other)
                break
    return found


def _to_factors(theta: np.ndarray, pairs: list[Places]) -> np.ndarray:
    """A factor's diagonal takes the places of its sds, and the rest those of its correlations."""
    x = theta.copy()
    for sd, corr in pairs:
        lower, angles = np.tril_indices(len(sd), -1), np.zeros((len(sd), len(sd)))
        angles[lower] = theta[corr]
        left = np.exp(theta[sd])[:, None] / np.cosh(angles).cumprod(1)
        x[sd], x[corr] = left.diagonal(), (left * np.sinh(angles))[lower]
    return x


def _to_params(x: np.ndarray, pairs: list[Places]) -> np.ndarray:
    """The inverse, for rows that may be complex."""
    theta = x.copy()
    for sd, corr in pairs:
        (i, j), root = np.tril_indices(len(sd), -1), x[:, sd, None] * np.eye(len(sd))
        root[:, i, j] = x[:, corr] * np.where(x[:, sd[j]].real < 0, -1, 1)
        tails = (root**2)[..., ::-1].cumsum(2)[..., ::-1]
        # The floor keeps a correlation far enough from 1 for its gradient to be accurate.
        rest = tails[:, i, j + 1] + epsilon() ** 0.5 * tails[:, i, 0]
        theta[:, sd], theta[:, corr] = (
            np.log(tails[..., 0]) / 2,
            np.arcsinh(root[:, i, j] / rest**0.5),
        )
    return theta


@dataclass(frozen=True)
class _InFactors:
    """As much of a ``Computed`` as a climb reads, in the other coordinates."""

    inner: Computed
    theta: np.ndarray
    pairs: list[Places]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    @cached_property
    def _jacobian(self) -> np.ndarray:
        moved = self.theta + 1j * _IMAGINARY * np.eye(len(self.theta))
        return _to_params(moved, self.pairs).imag.T / _IMAGINARY

    @property
    def gradient(self) -> np.ndarray:
        return self.inner.gradient @ self._jacobian

    def complete(self, directions: Directions) -> Complete:
        return self.inner.complete(directions._replace(basis=self._jacobian @ directions.basis))

    def at(self, x: np.ndarray, rng: Rng) -> "_InFactors":
        return _InFactors(self.inner.at(_to_params(x[None], self.pairs)[0], rng), x, self.pairs)

    def renewed(self) -> "_InFactors":
        return _InFactors(self.inner.renewed(), self.theta, self.pairs)

    def nearby(self, x: np.ndarray) -> "_InFactors":
        return _InFactors(self.inner.nearby(_to_params(x[None], self.pairs)[0]), x, self.pairs)


def climb(
    marginal: Computed, directions: Directions, rng: Rng, guess: bool = False
) -> Iterator[Computed]:
    """Each point on the way, or none if the model has no such matrix."""
    pairs = _covariances(marginal.joint.programs.space, directions.basis.any(1), guess)
    if not pairs or directions.has_nuisances:
        return
    own = np.isin(np.arange(len(marginal.theta)), np.concatenate([x for p in pairs for x in p]))
    if isinstance(marginal, Importance):
        # Near a singular prior its points' noise hides the way back, so it keeps to logarithms.
        if not prior.nudged(marginal.joint, marginal.theta, marginal.position, own)[2]:
            return
    linear = directions.basis[own].any(0)
    directions = directions._replace(bounded=directions.bounded & ~linear)
    start = _InFactors(marginal, _to_factors(marginal.theta, pairs), pairs)
    for state in quasi_newton.climb(cast(Computed, start), directions, rng):
        yield cast(_InFactors, state.marginal).inner
