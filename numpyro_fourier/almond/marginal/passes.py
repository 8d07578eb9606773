"""One pass of a rule over all units, at one value of the params.

With the nodes held still the sum is a smooth function of the params, and its gradient is that of
the log density at the nodes under their posterior weights: one reverse pass.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.backend import (
    Array,
    fetched,
    is_on_mesh,
    namespace,
    placed_as,
    unit_axis,
)
from numpyro_fourier.almond.countdown import counted
from numpyro_fourier.almond.joint import Joint, standard_normal
from numpyro_fourier.almond.marginal.placement import NO_WEIGHT, Placement
from numpyro_fourier.almond.marginal.rules import Rule
from numpyro_fourier.almond.model.compilation import to_model

_KEPT = 2**24  # densities that stay on the device, and spare the gradient a second evaluation


class Moments(NamedTuple):
    """Of each unit's nodes, before they are placed, under their posterior weights."""

    mean: Array
    covariance: Array
    effective: Array  # the number of nodes, by Kish's formula


def _logs(terms: Array, weights: Array, log_weights: Array, z: Array, spare: Array | None) -> Array:
    """The log of each node's weighted density."""
    xp, logs = namespace(terms), terms / weights + log_weights[:, None]
    if spare is not None:
        logs += xp.where(spare, standard_normal(z), 0.0).sum(-1)
    return xp.where(logs < np.inf, logs, -np.inf)


def _covariance(mean: Array, second: Array) -> Array:
    return second.reshape(*mean.shape, -1) - mean[:, None] * mean[..., None]


def _products(nodes: Array) -> Array:
    return (nodes[:, None] * nodes[..., None]).reshape(len(nodes), -1)


@dataclass(frozen=True, eq=False)
class Pass:
    """On the host, with all the nodes at once, for which least is compiled."""

    joint: Joint
    theta: np.ndarray
    placement: Placement
    rule: Rule
    weights: np.ndarray
    often: bool  # whether this is one of many fits of the model

    def at_nodes(self) -> tuple[np.ndarray, float]:
        """The log of each node's weighted density, and the terms that are in no unit."""
        joint, z = self.joint, self.placement.points(self.rule.nodes)
        terms, rest = joint.programs.at_nodes(joint.packing, self.theta, z, self.often)
        return _logs(terms, self.weights, self.rule.log_weights, z, joint.spare), float(rest[0])

    @cached_property
    def summed(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The log of each unit's sum, the posterior weights, and the terms in no unit."""
        logs, rest = self.at_nodes()
        top = logs.max(0)
        shares = np.exp(logs - top, out=logs)
        total = shares.sum(0)
        shares /= total
        return top + np.log(total), shares, rest

    @cached_property
    def integrals(self) -> np.ndarray:
        return self.summed[0] + self.placement.log_volume()

    @cached_property
    def total(self) -> float:
        return float(self.weights @ self.integrals + self.summed[2])

    def shares(self, units: Any = slice(None), dtype: type = float) -> np.ndarray:
        """The posterior weights, of shape (nodes, units)."""
        return self.summed[1][:, units].astype(dtype, copy=False)

    @cached_property
    def moments(self) -> Moments:
        x, shares = self.rule.nodes, self.shares()
        mean, squares = shares.T @ x, np.einsum("nu,nu->u", shares, shares)
        return Moments(mean, _covariance(mean, shares.T @ _products(x)), 1 / squares)

    def weighted_points(self, shares: np.ndarray) -> np.ndarray:
        z = self.placement.on_host().points(self.rule.nodes)
        if (empty := abs(shares) < NO_WEIGHT).any():
            best = z[shares.argmax(0), np.arange(z.shape[1])]
            z = np.where(empty[..., None], best, z)
        return z

    def score(self, shares: np.ndarray) -> np.ndarray:
        joint, z = self.joint, self.weighted_points(shares)
        return joint.programs.weighted_score(joint.packing, self.theta, z, shares, self.often)

    def gradient(self) -> np.ndarray:
        return self.score(self.shares())

    def drawn(self, levels: np.ndarray) -> np.ndarray:
        """For rows of uniform numbers, the index of a node of each unit."""
        sums = np.nan_to_num(self.shares()).cumsum(0)
        return np.array([(sums >= row * sums[-1]).argmax(0) for row in levels])


class _Sums(NamedTuple):
    """Over the nodes so far, of their weights divided by the largest."""

    top: Any
    best: Any  # the point that has the largest
    total: Any
    squares: Any
    first: Any
    second: Any


@jax.jit
def _added(sums: _Sums | None, logs: Array, nodes: Array, z: Array) -> _Sums:
    top = jnp.maximum(logs.max(0), jnp.finfo(logs.dtype).min)
    best = jnp.take_along_axis(z, logs.argmax(0)[None, :, None], 0)[0] if len(z) > 1 else z[0]
    if sums:
        best, top = (
            jnp.where((top > sums.top)[:, None], best, sums.best),
            jnp.maximum(top, sums.top),
        )
    weights = jnp.exp(logs - top)
    first, second = ((weights[..., None] * x[:, None]).sum(0) for x in (nodes, _products(nodes)))
    new = [weights.sum(0), (weights**2).sum(0), first, second]
    if sums:
        old = jnp.exp(sums.top - top)
        factors = (old, old**2, old[:, None], old[:, None])
        new = [a + b * c for a, b, c in zip(new, sums[2:], factors, strict=True)]
    return _Sums(top, best, *new)


@jax.jit
def _finished(sums: _Sums, placement: Placement, weights: Array) -> tuple:
    log_sums, mean = sums.top + jnp.log(sums.total), sums.first / sums.total[:, None]
    covariance = _covariance(mean, sums.second / sums.total[:, None])
    integrals = log_sums + placement.log_volume()
    moments = Moments(mean, covariance, sums.total**2 / sums.squares)
    return (weights * integrals).sum(), integrals, moments, log_sums, sums.best


@jax.jit
def _weighted(logs: Array, log_sums: Array, z: Array, best: Array) -> tuple[jax.Array, jax.Array]:
    shares = jnp.exp(logs - log_sums)
    return jnp.where((shares < NO_WEIGHT)[..., None], best, z), shares


_points, _compiled_logs = jax.jit(Placement.points), jax.jit(_logs)


@dataclass(frozen=True, eq=False)
class Streamed(Pass):
    """On the devices that hold the data, a few nodes at a time, in memory for a few of them.

    The total and the gradient send the host only themselves.
    """

    terms_at: Callable[[Any], tuple[Any, Any]] | None = None  # in place of the model's own

    @cached_property
    def _inputs(self) -> tuple:
        scaled = any(site.scaled for site in self.joint.sites.latents)
        weights = to_model(self.weights if scaled else self.weights[:1])
        found, programs = (
            (self.placement.for_model(), weights, self.joint.spare),
            self.joint.programs,
        )
        if not programs.is_spread:
            return jax.device_put(found)
        mesh, axis = unit_axis(programs.call.arrays, count := len(self.weights))

        def split(x: Any) -> Any:
            sharding = jax.NamedSharding(mesh, jax.P(axis if len(x) == count else None))
            return x if is_on_mesh(x) else placed_as(fetched(x), sharding)

        return jax.tree.map(split, found)

    @cached_property
    def _kept(self) -> list:
        return []

    def _blocks(self) -> Iterator[tuple]:
        """Nodes, their points, the logs of their weighted densities, and the terms in no unit."""
        (placement, weights, spare), (nodes, log_weights) = self._inputs, self.rule
        programs, width, count = self.joint.programs, self.joint.programs.nodes_at_once, len(nodes)
        for k in counted(range(-(-count // width)), "nodes"):
            index = k * width + np.arange(width)
            z = _points(placement, x := to_model(nodes[index % count]))
            if k < len(self._kept):
                yield x, z, *self._kept[k]
                continue
            if self.terms_at:
                terms, rest = self.terms_at(z)
            else:
                terms, rest = programs.on_device_at_nodes(self.joint.packing, self.theta, z)
            own = to_model(np.where(index < count, log_weights[index % count], -np.inf))
            # Waiting keeps the queue, with its arrays, from growing as long as the rule.
            found = _compiled_logs(terms, weights, own, z, spare).block_until_ready(), rest
            if count * len(self.weights) <= _KEPT:
                self._kept.append(found)
            yield x, z, *found

    @cached_property
    def _results(self) -> tuple:
        sums = None
        for nodes, z, logs, rest in self._blocks():  # noqa: B007
            sums = _added(sums, logs, nodes, z)
        total, *others = _finished(sums, *self._inputs[:2])
        return float(fetched(total) + fetched(rest)[0]), *others

    @cached_property
    def total(self) -> float:
        return self._results[0]

    @cached_property
    def integrals(self) -> np.ndarray:
        return fetched(self._results[1]).astype(float, copy=False)

    @cached_property
    def moments(self) -> Moments:
        return self._results[2]

    def weighted(self) -> Iterator[tuple[jax.Array, jax.Array]]:
        """Blocks of points, with their posterior weights."""
        log_sums, best = self._results[3:]
        return (_weighted(logs, log_sums, z, best) for _, z, logs, _ in self._blocks())

    def gradient(self) -> np.ndarray:
        joint, total = self.joint, np.zeros(len(self.theta))
        for k, (z, shares) in enumerate(self.weighted()):
            total += joint.programs.on_device_score(joint.packing, self.theta, z, shares, not k)
        return total

    def _rows(self) -> Iterator[np.ndarray]:
        return (row for _, shares in self.weighted() for row in fetched(shares))

    def shares(self, units: Any = slice(None), dtype: type = float) -> np.ndarray:
        found: np.ndarray = np.empty((len(self.rule.nodes), len(self.weights[units])), dtype)
        for out, row in zip(found, self._rows(), strict=False):
            out[:] = row[units]
        return found

    def drawn(self, levels: np.ndarray) -> np.ndarray:
        index, sums = np.zeros(levels.shape, np.int32), np.zeros(levels.shape[1])
        for row in self._rows():
            sums += row
            index += sums < levels
        return np.minimum(index, len(self.rule.nodes) - 1)
