"""Every unit's likelihood at the same points, by programs that leave out the latents' prior."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.backend import Array
from numpyro_fourier.almond.countdown import counted
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.placement import NO_WEIGHT
from numpyro_fourier.almond.marginal.prior import Places
from numpyro_fourier.almond.model.packing import Packing
from numpyro_fourier.almond.model.programs import Programs, at_node

_CALL_SIZE, _CACHED = 2**19, 2**17  # numbers for one call of the model, and for one product
# Nats from the likelihood at a typical draw. Past them an entry is cut, to suit single precision.
_LOWEST, _HIGHEST = -60.0, 80.0


def _terms(programs: Programs, packing: Packing, theta: Array, z: Any) -> Any:
    z = jnp.broadcast_to(z, (len(z), packing.num_units, packing.dim))
    return jax.vmap(lambda row: at_node(programs, packing, theta, row, priors=False)[0])(z)


def _score(programs: Programs, packing: Packing, theta: Array, safe: Array, *rows: Any) -> Any:
    z, shares = rows
    z = jnp.where(abs(shares[..., None]) < NO_WEIGHT, safe, z)

    def total(theta: Array) -> tuple[Any, None]:
        return (shares * _terms(programs, packing, theta, z)).sum(), None

    return programs.gradient(total, theta)[0][0][None]


# A program has one shape, so these are for a row of points that the units share.
_shared_terms, _shared_score = partial(_terms), partial(_score)


@dataclass(frozen=True, eq=False)
class Likelihoods:
    """Only the params that change them matter in ``theta``."""

    joint: Joint
    theta: np.ndarray
    points: np.ndarray  # (count, dim)
    typical: np.ndarray  # (draws, units, dim)
    weights: np.ndarray

    @property
    def _width(self) -> int:
        return 2 ** int(np.clip(np.log2(_CALL_SIZE / self.joint.size), 3, 8))

    def _at(self, z: np.ndarray) -> np.ndarray:
        fn, width = (_shared_terms, self._width) if z.shape[1] == 1 else (_terms, len(self.typical))
        shared = (self.joint.packing, self.theta)
        return self.joint.programs.run(fn, z, shared=shared, width=width, hot=True) / self.weights

    def _score_at(self, z: np.ndarray, shares: np.ndarray) -> np.ndarray:
        fn, width = (_shared_score, self._width) if z.shape[1] == 1 else (_score, 1)
        spare, shared = -len(z) % width, (self.joint.packing, self.theta, self.typical[0])
        rows = np.concatenate([z, z[[-1] * spare]]), np.pad(shares, ((0, spare), (0, 0)))
        return self.joint.programs.run(fn, *rows, shared=shared, width=width, hot=True).sum(0)

    def _blocks(self, width: int) -> list[slice]:
        return [slice(k, k + width) for k in range(0, len(self.points), width)]

    @cached_property
    def places(self) -> Places:
        rows = Places.rows_of(self.points, len(self.weights))
        return Places(rows, self._at(rows), len(self.points))

    @cached_property
    def offsets(self) -> np.ndarray:
        """The logarithms of what each unit's entries are divided by."""
        return self._at(self.typical).max(0)

    @cached_property
    def matrix(self) -> np.ndarray:
        """Of shape (points, units)."""
        found = np.empty((len(self.points), len(self.weights)), np.float32)
        for rows in counted(self._blocks(self._width), "points"):
            logs = np.minimum(self._at(self.points[rows, None]) - self.offsets, _HIGHEST)
            found[rows] = np.exp(logs, where=logs > _LOWEST, out=np.zeros_like(logs))
        return found

    def _in_double(self, width: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
        """Sums in single precision would be too rough to take differences of."""
        blocks = self._blocks(width or max(8, _CACHED // len(self.weights)))
        return ((rows, self.matrix[rows].astype(float)) for rows in blocks)

    def over_points(self, factors: np.ndarray, power: int = 1) -> Any:
        """For each unit, the sum of its entries to a ``power`` times each row of ``factors``."""
        width = max(_CACHED // len(self.weights), factors.size // len(self.points), 8)
        blocks = self._in_double(width)
        return sum(factors[..., rows] @ (x if power == 1 else x**power) for rows, x in blocks)

    def over_units(self, factors: np.ndarray) -> np.ndarray:
        return np.concatenate([x @ factors for _, x in self._in_double()])

    def score(self, masses: np.ndarray, sums: np.ndarray, at_places: np.ndarray) -> np.ndarray:
        """Of the likelihoods under the prior's ``masses``, less theirs under weights at the places.

        Those cancel the part that the likelihoods have in a score of the places.
        """
        found = -self._score_at(self.places.rows, self.places.spread(at_places) / self.weights)
        for rows, x in self._in_double(self._width):
            found += self._score_at(self.points[rows, None], x * masses[rows, None] / sums)
        return found

    def draw(self, masses: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """A point of each unit's posterior, for each row of uniform numbers."""
        index, width = np.empty(levels.shape, int), 64
        for first in range(0, levels.shape[1], width):
            sums = (self.matrix[:, first : first + width] * masses[:, None]).cumsum(0).T
            for k, row in enumerate(sums, first):
                index[:, k] = np.searchsorted(row, levels[:, k] * row[-1])
        return self.points[index]
