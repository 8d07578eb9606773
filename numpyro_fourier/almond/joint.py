"""The log joint density, as a function of one vector of params and of latents packed by unit."""

import math
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from numpyro_fourier.almond.backend import Array, Key, namespace, words
from numpyro_fourier.almond.model.packing import Packing
from numpyro_fourier.almond.model.programs import Programs, Values, mapped
from numpyro_fourier.almond.model.sites import Params, Sites
from numpyro_fourier.almond.model.structure import BLIND_DIM, Structure

_OVERHEAD = 400  # numbers that could be evaluated in the time that it takes to pass one row
_SERIES = 10  # and in the time of a Fourier density at one point


class Evaluation(NamedTuple):
    """The log density of some chains, split as inference needs it."""

    units: Array  # (chains, units): what each unit's chain targets, free of its weight
    grad_z: Array  # (chains, units, dim): the gradient of that in the latents
    total: Array  # (chains,): the objective, with weights and penalties
    score: Array  # (chains, params): the gradient of that
    weights: Array  # (chains, units): how many units of the whole data each stands for
    # (chains, units): the density of what `Joint.redraw` proposes. Read only where asked for.
    prior: Array = cast(Array, None)
    terms: Params | None = None


class Derivative(NamedTuple):
    """How an evaluation changes, for each direction on the first axis and chain on the second."""

    units: Array
    grad_z: Array
    score: Array
    squares: Array  # the sum over terms of their squared derivatives


def standard_normal(z: Array) -> Array:
    return -0.5 * (z**2 + math.log(2 * math.pi))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joint:
    programs: Programs
    structure: Structure
    # Whether the data differ from those of the structure, so that all units must move as one.
    together: Array | None = None

    @staticmethod
    def of(programs: Programs, structure: Structure, strengths: Array) -> "Joint":
        return Joint(replace(programs, hidden=structure.hidden, strengths=strengths), structure)

    def with_programs(self, **changes: Any) -> "Joint":
        return replace(self, programs=replace(self.programs, **changes))

    @property
    def sites(self) -> Sites:
        return self.programs.sites

    @property
    def packing(self) -> Packing:
        return self.structure.packing

    @property
    def can_jump(self) -> bool:
        return self.packing.dim <= BLIND_DIM and any(site.drawable for site in self.sites.latents)

    @property
    def subsampling(self) -> float:
        """How many times more rows the whole data have than this batch."""
        batching, rows = self.sites.batching, self.programs.rows
        return 1.0 if rows is None or not batching else batching.size / len(rows)

    @property
    def size(self) -> int:
        """About how many numbers one evaluation touches."""
        return max(1, int(self.sites.size / (self.subsampling if self.sites.whole else 1)))

    @property
    def cost(self) -> int:
        """As ``size``, with what else takes time: passing a row, sparse algebra, and a series."""
        pattern, series = self.structure.pattern, self.sites.has_series
        entries = 0 if pattern is None else len(pattern.rows)
        # Long rows of a matrix are worked through far faster than short ones.
        algebra = min(entries // 2, 10 * self.packing.dim + entries // 32)
        latents = self.packing.num_units * (1 if pattern is None else self.packing.dim)
        return self.size + _OVERHEAD + algebra + series * _SERIES * latents

    @property
    def streams(self) -> bool:
        """Whether a quadrature's nodes stay on the devices, which takes a little more compiling."""
        programs = self.programs
        return programs.is_large or programs.is_spread or jax.default_backend() != "cpu"

    @property
    def spare(self) -> Array | None:
        spare, rows = self.packing.spare, self.programs.rows
        return spare if spare is None or rows is None else spare[rows]

    def evaluate(
        self, theta: Array, z: Array, prior: bool = False, terms: bool = False
    ) -> Evaluation:
        def reduce(values: Values) -> Evaluation:
            weights = self._weights(values, z.shape[1])
            units, grad_z = self._by_unit(values, weights)
            found = Evaluation(units, grad_z, values.total, values.score, weights)
            return found._replace(
                prior=self._prior(values, weights) if prior else found.prior,
                terms=values.terms if terms else None,
            )

        inputs = (theta, self.packing.unpack(z), len(z))
        if isinstance(theta, jax.Array):
            found = reduce(self.programs.evaluate(*inputs))
        else:
            found = self.programs.evaluate(*inputs, reduce=reduce)
        xp, units, grad_z = namespace(theta), found.units, found.grad_z
        if self.together is not None:
            loose = found.total - (units * found.weights).sum(1)
            units += xp.where(self.together, loose / found.weights.sum(1), 0.0)[:, None]
        if (spare := self.spare) is not None:
            # Any proper density leaves the marginal likelihood as it was.
            units = units + xp.where(spare, standard_normal(z), 0.0).sum(-1)
            grad_z = xp.where(spare, -z, grad_z)
        return found._replace(units=units, grad_z=grad_z)

    def weights(self, theta: np.ndarray, z: np.ndarray) -> np.ndarray:
        """From the host: how many units of the whole data each stands for."""
        if any(site.scaled for site in self.sites.latents):
            return self.evaluate(theta, z[:1]).weights[0]
        return np.full(z.shape[1], self.subsampling)

    def evaluate_both(self, theta: Array, a: Array, b: Array, **options: bool) -> list[Evaluation]:
        """As ``evaluate``, twice: in one call, or under a trace in a loop, which compiles once."""
        if not isinstance(theta, jax.Array):
            rows = theta if theta.ndim == 1 else np.concatenate([theta, theta])
            both = self.evaluate(rows, np.concatenate([a, b]), **options)
            halves = (slice(len(a)), slice(len(a), None))
            return [jax.tree.map(itemgetter(half), both) for half in halves]
        found = jax.lax.map(lambda z: self.evaluate(theta, z, **options), jax.numpy.stack([a, b]))
        return [jax.tree.map(itemgetter(k), found) for k in (0, 1)]

    def derivative(self, theta: Array, z: Array, dtheta: Array, dz: Array) -> Derivative:
        """At chains ``z``, along rows of ``dtheta``, for the leading params, and of ``dz``."""

        def reduce(pair: tuple[Values, Values]) -> Derivative:
            units, grad_z = self._by_unit(pair[1], self._weights(pair[0], z.shape[1]))
            squares = sum((x**2).sum(tuple(range(1, x.ndim))) for x in pair[1].terms.values())
            score = pair[1].score[:, : dtheta.shape[1]]
            return Derivative(units, grad_z, score, squares + namespace(theta).zeros(len(score)))

        def traced(direction: tuple) -> Derivative:
            packed = jax.numpy.broadcast_to(direction[1], z.shape[1:])
            dz = {name: x[0] for name, x in self.packing.unpack(packed[None]).items()}
            inputs = (theta, self.packing.unpack(z), len(z), direction[0], dz)
            return reduce(self.programs.traced_curvature(*inputs))

        if isinstance(theta, jax.Array):
            found = mapped(traced, (dtheta, dz), self.size * len(z))
        else:
            shape = (len(dz) * len(z), *z.shape[1:])
            rows = (
                np.broadcast_to(x, (len(dz), *z.shape)).reshape(shape) for x in (z, dz[:, None])
            )
            at, along = map(self.packing.unpack, rows)
            found = self.programs.curvature(
                theta, at, dtheta.repeat(len(z), 0), along, reduce=reduce
            )
            found = jax.tree.map(lambda x: x.reshape(len(dz), len(z), *x.shape[1:]), found)
        if (spare := self.spare) is None:
            return found
        return found._replace(grad_z=namespace(theta).where(spare, -dz[:, None], found.grad_z))

    def products(self, theta: Array, z: Array, dz: Array, weights: Array) -> Array:
        """The Hessian in the latents of one chain, ``z``, times each row of ``dz``."""
        at = {name: x[0] for name, x in self.packing.unpack(z[None]).items()}
        found = self.programs.products(theta, at, self.packing.unpack(dz))
        found = self.packing.pack(found, dz) / weights[:, None]
        return found if self.spare is None else namespace(theta).where(self.spare, -dz, found)

    def redraw(self, theta: Array, z: Array, key: Key) -> Array:
        """Replace each drawable latent with a draw from its prior."""
        drawn = self.programs.redraw(theta, self.packing.unpack(z), words(key, len(z)))
        return self.packing.pack(drawn, z)

    def _weights(self, values: Values, num_units: int) -> Array:
        xp, shape = namespace(values.total), (len(values.total), num_units)
        scales = {
            s.name: values.scales[s.name] for s in self.sites.latents if s.name in values.scales
        }
        if not (scales and any(site.scaled for site in self.sites.latents)):
            return xp.full(shape, self.subsampling)
        elements = self.packing.by_unit(jax.tree.map(xp.ones_like, scales))
        return xp.where(elements > 0, self.packing.by_unit(scales) / xp.maximum(elements, 1), 1.0)

    def _by_unit(self, values: Values, weights: Array) -> tuple[Array, Array]:
        like = partial(namespace(weights).zeros, (*weights.shape, self.packing.dim))
        if not self.sites.latents:
            return weights, like()
        units, grad_z = self.packing.by_unit(values.terms), self.packing.pack(values.grad_z, like())
        return (units / weights, grad_z / weights[..., None]) if values.scales else (units, grad_z)

    def _prior(self, values: Values, weights: Array) -> Array:
        names = [site.name for site in self.sites.latents if site.drawable]
        shown = {name: values.terms[name] for name in names if name not in values.priors}
        return self.packing.by_unit(shown) / weights + self.packing.by_unit(values.priors)
