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
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

_WINDOWS = (12, 12, 16, 24)  # iterations, after each of which the metric is estimated afresh
_LAST_WINDOW = 6  # for the step size alone
_ACCEPTANCE = 0.75
_TIME, _MOST_STEPS = 2.0, 48  # of a trajectory. A Gaussian is drawn afresh at pi / 2
_JITTER = (0.4, 1.3)  # times the step size, so that a chain leaves a narrow place
_ENOUGH, _TOO_FEW = 250, 80  # effective draws: a band's end to 1/6 and 1/3 of an sd
_MIXED = 1.1  # split R-hat
_PROBABILITIES = (0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97)  # where a prior's cdf is watched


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


def on_host(density: Callable) -> Callable:
    """As ``trajectories``, for a NumPy function from rows to values, gradients and outputs."""

    def advance(y: np.ndarray, momentum: np.ndarray, root: Any, size: Any, count: int) -> End:
        for k in range(count + 1):
            y = y + (k > 0) * size * momentum @ root.T
            value, gradient, outputs = density(y)
            momentum = momentum + size * (0.5 if k in (0, count) else 1.0) * gradient @ root
        return End(y, momentum, value, gradient, outputs)

    return advance


def _as_numpy(end: End) -> End:
    return jax.tree.map(lambda x: np.array(x, float), end)


def _at(advance: Callable, y: np.ndarray) -> End:
    return _as_numpy(advance(y, 0 * y, np.eye(y.shape[1]), 0 * y[:, :1], np.int32(0)))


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
    rng: np.random.Generator
    step_size: Any = 0.1  # or a column, for chains that each have a density of their own
    most_steps: int = _MOST_STEPS

    def __post_init__(self) -> None:
        self.here = _at(self.advance, self.start)

    def _move(self, most_steps: int) -> Any:
        old, rng, chains = self.here, self.rng, len(self.start)
        momentum = rng.standard_normal(old.position.shape)
        size = self.step_size * rng.uniform(*_JITTER, (chains, 1))
        count = np.int32(min(np.ceil(_TIME / np.median(self.step_size)), most_steps))
        new = _as_numpy(self.advance(old.position, momentum, self.root, size, count))
        gain = new.value - old.value - (new.momentum**2 - momentum**2).sum(1) / 2
        rate = np.where(np.isfinite(gain), np.exp(np.minimum(gain, 0.0)), 0.0)
        accept = rng.random(chains) < rate
        self.here = jax.tree.map(lambda a, b: np.where(accept, a.T, b.T).T, new, old)
        return rate[:, None] if np.ndim(self.step_size) else rate.mean()

    def adapt(self, count: int, shortened: int = 1) -> np.ndarray:
        """Tune the step size, and return the later positions."""
        found, most_steps = [], self.most_steps // shortened
        for k in range(count):
            self.step_size *= np.exp(2 * (self._move(most_steps) - _ACCEPTANCE) / (1 + k) ** 0.5)
            found.append(self.here.position)
        return np.concatenate(found[count // 3 :])

    def warm_up(self) -> None:
        for k, count in enumerate(_WINDOWS):
            y = self.adapt(count, 1 if k else 2)
            covariance = np.cov(np.linalg.solve(self.root, y.T))
            # Towards the last metric, as far as these draws are too few for their dimension.
            share = len(y) / (len(y) + 2 * len(covariance))
            covariance = share * covariance + (1 - share) * np.diag(covariance.diagonal() + 1e-3)
            self.root = self.root @ np.linalg.cholesky(covariance)
        self.adapt(_LAST_WINDOW)

    def run(self, count: int) -> Any:
        """The density's outputs, by chain and then draw."""
        found = []
        for _ in range(count):
            self._move(self.most_steps)
            found.append(self.here.outputs)
        return jax.tree.map(lambda *x: np.stack(x, 1), *found)


class Agreement(NamedTuple):
    """The worst among some quantities."""

    rhat: float
    effective: float

    @property
    def is_ample(self) -> bool:
        return self.rhat < _MIXED and self.effective > _ENOUGH

    @property
    def is_usable(self) -> bool:
        return self.rhat < _MIXED and self.effective > _TOO_FEW

    def __str__(self) -> str:
        return f"split R-hat {self.rhat:.3g}, {self.effective:.0f} effective draws"


def agreement(draws: np.ndarray) -> Agreement:
    return Agreement(split_gelman_rubin(draws).max(), abs(effective_sample_size(draws)).min())


def watched_cdf(masses: np.ndarray) -> np.ndarray:
    """Different coefficients and bases give one density, so only that need agree between chains."""
    cdf = masses.cumsum(-1)
    # The last place has 1 in every draw.
    at = np.minimum(np.searchsorted(cdf.mean((0, 1)), _PROBABILITIES), cdf.shape[-1] - 2)
    return cdf[..., at]
