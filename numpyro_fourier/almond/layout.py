"""How latents are packed by independent unit, and how terms are summed by unit. Arrays only.

The latents of one chain form a matrix with a row for each unit. Where every latent site has an
axis that is the unit, packing is a reshape, which keeps minibatches and shards local. Otherwise
it is a gather.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.sites import Params, Shape

# How a site's elements map to units, where no axis of it does.
WHOLE, INDEXED = "whole", "indexed"


class Block(NamedTuple):
    """A latent site's place in the packed matrix."""

    name: str
    shape: Shape
    axis: int | str


class Structure(NamedTuple):
    num_units: int
    dim: int
    blocks: tuple[Block, ...]
    terms: tuple[tuple[str, int | str], ...]  # the sites that belong to units, and how
    smooth: bool  # no jumps in the latents, so their gradient has mean zero
    reversible: bool  # reverse-mode differentiation works


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layout:
    structure: Structure = field(metadata={"static": True})
    slots: dict[str, jax.Array]  # indexed latents: each element's place in the flattened matrix
    units: dict[str, jax.Array]  # indexed terms: each element's unit, or num_units for none
    spare: jax.Array | None  # slots that pad a small unit, or that no term reads

    def unpack(self, z: jax.Array) -> Params:
        latents, start = {}, 0
        for name, shape, axis in self.structure.blocks:
            if axis == INDEXED:
                latents[name] = z.reshape(-1)[self.slots[name]]
                continue
            others = shape if isinstance(axis, str) else shape[:axis] + shape[axis + 1 :]
            columns = z[:, start : start + math.prod(others)]
            start += math.prod(others)
            if isinstance(axis, str):
                latents[name] = columns.reshape(shape)
            else:
                latents[name] = jnp.moveaxis(columns.reshape(len(z), *others), 0, axis)
        return latents

    def pack(self, latents: Params, into: jax.Array) -> jax.Array:
        """The inverse of ``unpack``. Padding keeps the values it has in ``into``."""
        if self.slots:
            flat = into.reshape(-1)
            for name, slots in self.slots.items():
                flat = flat.at[slots].set(latents[name])
            return flat.reshape(into.shape)
        columns = [
            latents[name] if isinstance(axis, str) else jnp.moveaxis(latents[name], axis, 0)
            for name, _, axis in self.structure.blocks
        ]
        return jnp.concatenate([x.reshape(len(into), -1) for x in columns], axis=1)

    def by_unit(self, name: str, values: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """Sum one site's elements by unit. Also returns the sum of those in no unit."""
        axis = dict(self.structure.terms)[name]
        if axis == WHOLE:
            return jnp.sum(values)[None], 0.0
        if isinstance(axis, int):
            return jnp.sum(values, tuple(a for a in range(values.ndim) if a != axis)), 0.0
        count = self.structure.num_units + 1
        sums = jax.ops.segment_sum(values.reshape(-1), self.units[name].reshape(-1), count)
        return sums[:-1], sums[-1]


def unit_axis(units: np.ndarray, num_units: int) -> int | str:
    """The axis whose index is each element's unit. Elements in no unit (-1) fit any axis."""
    if num_units == 1 and (units >= 0).all():
        return WHOLE
    for axis, size in enumerate(units.shape):
        if size == num_units and ((units == axis_index(units.shape, axis)) | (units < 0)).all():
            return axis
    return INDEXED


def axis_index(shape: Shape, axis: int) -> np.ndarray:
    """Each element's index along one axis."""
    column = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.broadcast_to(column, shape)


def assign_slots(units: dict[str, np.ndarray], num_units: int) -> tuple[dict[str, np.ndarray], int]:
    """Give each latent element a slot in its unit's row, in the order that ``unpack`` reads."""
    flat = np.concatenate([unit.reshape(-1) for unit in units.values()])
    counts = np.bincount(flat, minlength=num_units)
    order = np.argsort(flat, kind="stable")
    column = np.empty_like(flat)
    column[order] = np.arange(len(flat)) - np.repeat(np.cumsum(counts) - counts, counts)
    dim = int(counts.max())
    pieces = np.split(flat * dim + column, np.cumsum([unit.size for unit in units.values()])[:-1])
    return {n: p.reshape(units[n].shape) for n, p in zip(units, pieces, strict=True)}, dim
