"""The largest site of a large unit, integrated level by level given all the other latents."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.backend import Array, fetched, finite, segment_sum
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal import rules
from numpyro_fourier.almond.marginal.jitter import Jitter
from numpyro_fourier.almond.marginal.placement import (
    COLLAPSED,
    LOST,
    NO_WEIGHT,
    Placement,
    mismatch_of,
)
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.sites import Params

# Mismatches of the nodes' moments, as twice a Kullback-Leibler divergence, that call for a move:
# on average and at worst.
_TYPICAL, _WORST = 0.02, 0.5
_MOVES = 30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """The inner latents, by level, and the outer ones. The indices are on the device."""

    count: int = field(metadata={"static": True})  # of levels
    places: Params  # of each site's elements among the inner latents, followed by the outer
    reads: Params  # the level that each term reads, or the count if it reads none

    def terms(self, programs: Programs, theta: Any, outer: Any, inner: Any) -> tuple[Any, Any]:
        """Under a trace: the sum of the terms of each level, and of the others."""
        flat = jnp.concatenate([inner.ravel(), outer])
        latents = {name: flat[x] for name, x in self.places.items()}
        terms = programs.terms(programs.space.unravel(theta), latents)[0]
        found: Any = sum(
            segment_sum(terms[name].ravel(), x, self.count + 1) for name, x in self.reads.items()
        )
        return found[:-1], found[-1] + sum(x.sum() for n, x in terms.items() if n not in self.reads)


@dataclass(frozen=True, eq=False)
class Slots:
    """Where the inner and the outer latents lie among the packed ones, flattened."""

    inner: np.ndarray  # (levels, dim)
    outer: np.ndarray
    split: Split

    @staticmethod
    def of(joint: Joint) -> "Slots":
        nodes, slots = max(joint.structure.nodes, key=lambda x: len(x.units)), joint.packing
        count, level = len(nodes.units), np.asarray(nodes.slots).ravel()
        inner = np.argsort(level, kind="stable")[: (level < count).sum()].reshape(count, -1)
        by_site = slots.all_slots()
        outer = np.setdiff1d(np.concatenate([x.ravel() for x in by_site.values()]), inner)
        place = np.zeros(len(level), np.int32)
        place[np.r_[inner.ravel(), outer]] = np.arange(inner.size + outer.size)
        places = {name: place[x] for name, x in by_site.items()}
        reads = {name: np.asarray(x, np.int32) for name, x in nodes.terms.items()}
        return Slots(inner, outer, jax.device_put(Split(count, places, reads)))

    def packed(self, joint: Joint, inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
        z = np.zeros(joint.packing.num_units * joint.packing.dim)
        z[self.inner], z[self.outer] = inner, outer
        return z.reshape(-1, joint.packing.dim)


def _terms(programs: Programs, split: Split, theta: Array, outer: Array, inner: Array) -> Any:
    return split.terms(programs, theta, outer, inner)


def _gradients(
    programs: Programs, split: Split, theta: Array, outer: Array, inner: Array, weights: Array
) -> Any:
    """The last weight is that of the terms which read no level."""

    def total(theta: Array, outer: Array) -> tuple[Any, None]:
        levels, rest = split.terms(programs, theta, outer, inner)
        return weights[:-1] @ levels + weights[-1] * rest, None

    return programs.gradient(total, theta, outer)[0]


@dataclass(frozen=True, eq=False)
class Inner:
    """One pass of a Gauss-Hermite rule, at one value of the params and the outer latents."""

    joint: Joint
    slots: Slots
    theta: np.ndarray
    outer: np.ndarray
    placement: Placement
    level: int

    @property
    def rule(self) -> rules.Rule:
        return rules.quadrature(self.level, self.slots.inner.shape[1])

    def _at_each(self, fn: Any, *rows: np.ndarray) -> list[np.ndarray]:
        shared, run = (self.slots.split, self.theta, self.outer), self.joint.programs.on_device
        found = [run(fn, *shared, *row) for row in zip(*rows, strict=True)]
        return [np.array([*map(fetched, x)], float) for x in zip(*found, strict=True)]

    @cached_property
    def _logs(self) -> tuple[np.ndarray, float]:
        """Each level's terms at the nodes, and the other terms."""
        logs, rest = self._at_each(_terms, self.placement.points(self.rule.nodes))
        return np.where(logs < np.inf, logs, -np.inf), float(rest[0])

    @cached_property
    def _summed(self) -> tuple[np.ndarray, np.ndarray]:
        logs = self._logs[0] + self.rule.log_weights[:, None]
        shares = np.exp(logs - (top := logs.max(0)))
        return top + np.log(total := shares.sum(0)), shares / total

    @cached_property
    def value(self) -> float:
        """The log joint density of the data and the outer latents, or -inf."""
        found = self._summed[0].sum() + self.placement.log_volume().sum() + self._logs[1]
        return float(found) if math.isfinite(found) else -math.inf

    @cached_property
    def gradients(self) -> tuple[np.ndarray, np.ndarray]:
        """In the params and in the outer latents."""
        shares, z = self._summed[1], self.placement.points(self.rule.nodes)
        if (empty := shares < NO_WEIGHT).any():
            z = np.where(empty[..., None], self._best(), z)
        score, slopes = self._at_each(_gradients, z, np.c_[shares, np.eye(len(z), 1)])
        return score.sum(0), slopes.sum(0)

    def _best(self) -> np.ndarray:
        return self.placement.own(self.rule.nodes[self._logs[0].argmax(0)])

    def _moments(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self.rule.nodes
        return weights.T @ x, np.tensordot(weights, x[:, None] * x[..., None], (0, 0))

    @property
    def mean(self) -> np.ndarray:
        return self.placement.own(self._moments(self._summed[1])[0])

    def _by_parabolas(self) -> Placement:
        """Newton's step, by the quadratic that fits the logs at the nodes."""
        x, logs = self.rule.nodes, self._logs[0]
        weights = np.exp(self.rule.log_weights - (x**2).sum(1) / 2)
        weights = (weights / weights.sum())[:, None] * (logs - logs.max(0))
        slope, second = self._moments(weights)
        values, vectors = np.linalg.eigh(
            finite(weights.sum(0)[:, None, None] * np.eye(x.shape[1]) - second)
        )
        inverse = vectors / np.maximum(abs(values), COLLAPSED)[:, None] @ vectors.mT
        found = self.placement.moved((inverse @ slope[..., None])[..., 0], inverse)
        shrunk = Placement(self._best(), self.placement.factor / 4)
        return found.where(np.isfinite(slope).all(1), shrunk)

    def placed(self) -> Self:
        """With the nodes where they are if they serve, and otherwise moved until they do."""
        best, top = self.placement.mean, np.full(len(self.slots.inner), -np.inf)
        for _ in range(_MOVES):
            mean, second = self._moments(self._summed[1])
            covariance = second - mean[:, None] * mean[..., None]
            mismatch = mismatch_of(mean, covariance)
            if mismatch.mean() < _TYPICAL and mismatch.max() < _WORST:
                break
            peak, least = self._logs[0].max(0), covariance.diagonal(axis1=1, axis2=2).min(1)
            if not np.isfinite(top := np.maximum(top, peak)).all():
                break
            placement = self.placement.moved(finite(mean), finite(covariance))
            if (lost := ~((mismatch < LOST) & (least > COLLAPSED))).any():
                best = np.where((peak == top)[:, None], self._best(), best)
                back = self.placement._replace(mean=(self.placement.mean + best) / 2)
                overshot = peak < top - LOST
                placement = back.where(overshot, self._by_parabolas()).where(lost, placement)
            self = replace(self, placement=placement)
        return self

    def draw(self, rng: Rng) -> np.ndarray:
        """Packed latents, with the inner ones drawn given the outer."""
        x = Jitter.of(self.rule.nodes, self._summed[1].copy()).draws(1, rng)[0]
        return self.slots.packed(self.joint, self.placement.own(x), self.outer)
