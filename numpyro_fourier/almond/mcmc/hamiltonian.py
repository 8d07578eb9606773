"""Hamiltonian Monte Carlo in a few dozen dimensions, by chains that adapt together.

NumPyro's samplers would compile the density several times over, which takes longer than all these
draws do. Here it is compiled once, and the rest is NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.mcmc.draws import Rng

_WINDOWS = (12, 12, 16, 24)  # iterations, after each of which the metric is estimated afresh
_LAST_WINDOW = 6  # for the step size alone
_ACCEPTANCE = 0.75
_TIME, _MOST_STEPS = 2.0, 48  # of a trajectory. A Gaussian is drawn afresh at pi / 2
_JITTER = (0.4, 1.3)  # times the step size, so that a chain leaves a narrow place


class End(NamedTuple):
    """Of a trajectory, for each chain."""

    position: Any
    momentum: Any
    value: Any
    gradient: Any
    outputs: Any


def trajectories(
    log_density: Callable, y: jax.Array, momentum: jax.Array, root: Any, size: Any, count: Any
) -> End:
    """``count`` leapfrog steps of each chain's own ``size``. The density returns outputs too."""
    evaluate = jax.jit(jax.vmap(jax.value_and_grad(log_density, has_aux=True)))

    def leapfrog(k: jax.Array, end: End) -> End:
        # The first turn only evaluates the start, so that the density is called in one place.
        y = end.position + (k > 0) * size * end.momentum @ root.T
        (value, outputs), gradient = evaluate(y)
        kick = size * jnp.where((k == 0) | (k == count), 0.5, 1.0)
        return End(y, end.momentum + kick * gradient @ root, value, gradient, outputs)

    shapes = jax.eval_shape(evaluate, y)
    (value, outputs), gradient = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return jax.lax.fori_loop(0, count + 1, leapfrog, End(y, momentum, value, gradient, outputs))


def _on_host(end: End) -> End:
    return jax.tree.map(lambda x: np.array(x, float), end)


def _at(advance: Callable, y: np.ndarray) -> End:
    return _on_host(advance(y, 0 * y, np.eye(y.shape[1]), 0 * y[:, :1], np.int32(0)))


def evaluate(advance: Callable, y: np.ndarray, chains: int) -> tuple[np.ndarray, np.ndarray]:
    """The log density and its gradient at any rows, by the program that is compiled for chains."""
    blocks = np.resize(y, (-(-len(y) // chains), chains, y.shape[1]))
    ends = [_at(advance, block) for block in blocks]
    value, gradient = (
        np.concatenate(x)[: len(y)] for x in zip(*(e[2:4] for e in ends), strict=True)
    )
    return value, gradient


@dataclass
class Sampler:
    advance: Callable  # `trajectories`, compiled for one density
    start: np.ndarray  # (chains, dim)
    root: np.ndarray  # of the inverse mass matrix
    rng: Rng
    step_size: float = 0.1

    def __post_init__(self) -> None:
        self.here = _at(self.advance, self.start)

    def _move(self, most_steps: int = _MOST_STEPS) -> float:
        old, rng, chains = self.here, self.rng, len(self.start)
        momentum = rng.standard_normal(old.position.shape)
        size = self.step_size * rng.uniform(*_JITTER, (chains, 1))
        count = np.int32(min(np.ceil(_TIME / self.step_size), most_steps))
        new = _on_host(self.advance(old.position, momentum, self.root, size, count))
        gain = new.value - old.value - (new.momentum**2 - momentum**2).sum(1) / 2
        rate = np.where(np.isfinite(gain), np.exp(np.minimum(gain, 0.0)), 0.0)
        accept = rng.random(chains) < rate
        self.here = jax.tree.map(lambda a, b: np.where(accept, a.T, b.T).T, new, old)
        return float(rate.mean())

    def _adapting(self, count: int, most_steps: int = _MOST_STEPS) -> np.ndarray:
        found = []
        for k in range(count):
            self.step_size *= np.exp(2 * (self._move(most_steps) - _ACCEPTANCE) / (1 + k) ** 0.5)
            found.append(self.here.position)
        return np.concatenate(found[count // 3 :])

    def warm_up(self) -> None:
        for k, count in enumerate(_WINDOWS):
            y = self._adapting(count, _MOST_STEPS // (1 if k else 2))
            covariance = np.cov(np.linalg.solve(self.root, y.T))
            # Towards the last metric, as far as these draws are too few for their dimension.
            share = len(y) / (len(y) + 2 * len(covariance))
            covariance = share * covariance + (1 - share) * np.diag(covariance.diagonal() + 1e-3)
            self.root = self.root @ np.linalg.cholesky(covariance)
        self._adapting(_LAST_WINDOW)

    def run(self, count: int) -> Any:
        """The density's outputs, by chain and then draw."""
        found = []
        for _ in range(count):
            self._move()
            found.append(self.here.outputs)
        return jax.tree.map(lambda *x: np.stack(x, 1), *found)
