"""How latents are packed by independent unit, and how terms are summed by unit. Arrays only.

The latents of one chain form a matrix with a row for each unit. Where every latent site has an
axis that is the unit, packing is a reshape, which keeps minibatches and shards local. Otherwise
it is a gather. Every method takes arrays with one leading axis, for the chains.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_fourier.almond.backend import AnyArray, Array, namespace, put, segment_sum
from numpyro_fourier.almond.model.sites import Params, Shape

NONE = -1  # the unit of a term that reads no latent
# How a site's elements map to units, where no axis of it does.
WHOLE, INDEXED = "whole", "indexed"


class Placement(NamedTuple):
    """A latent site's place in the packed matrix."""

    name: str
    shape: Shape
    axis: int | str


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packing:
    num_units: int = field(metadata={"static": True})
    dim: int = field(metadata={"static": True})
    placements: tuple[Placement, ...] = field(metadata={"static": True})
    term_axes: tuple[tuple[str, int | str], ...] = field(metadata={"static": True})
    slots: Params  # indexed latents: each element's place in the flattened matrix
    term_units: Params  # indexed terms: each element's unit, or num_units for none
    spare: Array | None  # slots that pad a small unit or that no term reads, or None

    @staticmethod
    def of(count: int, dim: int, slots: Params, term_units: Params, spare: np.ndarray) -> "Packing":
        """From each latent number's slot and each term's unit, by reshapes wherever they serve."""
        terms = {name: unit for name, unit in term_units.items() if (unit >= 0).any()}
        axes = {name: _unit_axis(unit, count) for name, unit in terms.items()}
        indexed = {n: terms[n] % (count + 1) for n, axis in axes.items() if axis == INDEXED}

        def packing(placements: Any, slots: Params) -> Packing:
            rest = (tuple(axes.items()), slots, indexed, spare if spare.any() else None)
            return Packing(count, dim, tuple(placements), *rest)

        plain = [Placement(n, x.shape, _unit_axis(x // dim, count)) for n, x in slots.items()]
        if all(placement.axis != INDEXED for placement in plain):
            found = packing(plain, {})
            if all(np.array_equal(x, slots[name]) for name, x in found.all_slots().items()):
                return found
        return packing([placement._replace(axis=INDEXED) for placement in plain], slots)

    @cached_property
    def on_device(self) -> "Packing":
        """So that its indices, one for each row of the data, are not sent with every call."""
        return jax.device_put(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "on_device"}

    def all_slots(self) -> Params:
        xp = namespace(next(iter(self.slots.values()), None))
        places = xp.arange(self.num_units * self.dim).reshape(1, self.num_units, self.dim)
        return {name: x[0] for name, x in self.unpack(places).items()}

    def units_of(self, name: str, shape: Shape) -> np.ndarray:
        """The unit under which each of a site's terms is summed, or NONE."""
        axis = dict(self.term_axes).get(name)
        if axis == INDEXED:
            units = np.asarray(self.term_units[name])
            return np.where(units < self.num_units, units, NONE)
        if isinstance(axis, int):
            return axis_index(shape, axis)
        return np.full(shape, NONE if axis is None else 0)

    def unpack(self, z: AnyArray) -> Params:
        latents, start = {}, 0
        for name, shape, axis in self.placements:
            if axis == INDEXED:
                latents[name] = z.reshape(len(z), -1)[:, self.slots[name]]
                continue
            others = shape if isinstance(axis, str) else shape[:axis] + shape[axis + 1 :]
            columns = z[..., start : start + math.prod(others)]
            start += math.prod(others)
            if isinstance(axis, str):
                latents[name] = columns.reshape(len(z), *shape)
            else:
                columns = columns.reshape(*z.shape[:2], *others)
                latents[name] = namespace(z).moveaxis(columns, 1, axis + 1) if axis else columns
        return latents

    def pack(self, latents: Params, like: Array) -> Array:
        """The inverse of ``unpack``. Padding keeps the values that it has in ``like``."""
        xp = namespace(like)
        if self.slots:
            flat = like.reshape(len(like), -1)
            for name, slots in self.slots.items():
                flat = put(flat, (slice(None), slots), latents[name])
            return flat.reshape(like.shape)
        columns = [
            latents[name] if axis in (WHOLE, 0) else xp.moveaxis(latents[name], int(axis) + 1, 1)
            for name, _, axis in self.placements
        ]
        columns = [x.reshape(len(x), like.shape[1], -1) for x in columns]
        return xp.concatenate(columns, axis=2) if len(columns) > 1 else [*columns, like][0]

    def by_unit(self, terms: Params) -> Array:
        """The sum in each unit of those of ``terms`` that belong to one."""
        total: Any = 0.0
        for name, axis in self.term_axes:
            if name not in terms:
                continue
            x = terms[name]
            if axis == INDEXED:
                units = self.term_units[name].reshape(-1)
                x = segment_sum(x.reshape(len(x), -1), units, self.num_units + 1)[:, :-1]
            elif axis == WHOLE:
                x = x.sum(tuple(range(1, x.ndim)))[:, None]
            elif x.ndim > 2:
                x = x.sum(tuple(a for a in range(1, x.ndim) if a != int(axis) + 1))
            total = total + x
        return total


def _unit_axis(units: np.ndarray, num_units: int) -> int | str:
    """The axis whose index is each element's unit. Elements in no unit fit any axis."""
    if num_units == 1:
        return WHOLE
    for axis, size in enumerate(units.shape):
        if size == num_units and ((units == axis_index(units.shape, axis)) | (units < 0)).all():
            return axis
    return INDEXED


def axis_index(shape: Shape, axis: int) -> np.ndarray:
    """Each element's index along one axis."""
    column = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.broadcast_to(column, shape)


def assign_slots(units: Params, num_units: int) -> tuple[Params, int]:
    """Give each latent number a slot in its unit's row, in the order that ``unpack`` reads."""
    flat = np.concatenate([unit.reshape(-1) for unit in units.values()])
    counts = np.bincount(flat, minlength=num_units)
    order = np.argsort(flat, kind="stable")
    column = np.empty_like(flat)
    column[order] = np.arange(len(flat)) - np.repeat(np.cumsum(counts) - counts, counts)
    dim = int(counts.max())
    pieces = np.split(flat * dim + column, np.cumsum([unit.size for unit in units.values()])[:-1])
    return {n: p.reshape(units[n].shape) for n, p in zip(units, pieces, strict=True)}, dim
