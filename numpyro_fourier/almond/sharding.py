"""Keep each unit's chains on the device that holds its data. JAX partitions the rest."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from numpyro_fourier.almond.arguments import Call
from numpyro_fourier.almond.state import ALMONDState


def _is_spread(x: Any) -> bool:
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return concrete and isinstance(x.sharding, NamedSharding) and len(x.sharding.device_set) > 1


def local(tree: Any) -> Any:
    """A copy on this process's first device of every array that is spread over several."""

    def gather(x: jax.Array) -> jax.Array:
        whole = x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
        return jax.numpy.asarray(np.asarray(whole))

    return jax.tree.map(lambda x: gather(x) if _is_spread(x) else x, tree)


def automatic(call: Call) -> Call:
    """The same data on a mesh that the compiler partitions, so that no model needs annotating."""

    def convert(x: jax.Array) -> jax.Array:
        assert isinstance(x.sharding, NamedSharding) and isinstance(x.sharding.mesh, Mesh)
        mesh = Mesh(x.sharding.mesh.devices, x.sharding.mesh.axis_names)
        shards = [shard.data for shard in x.addressable_shards]
        sharding = NamedSharding(mesh, x.sharding.spec)
        return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)

    return jax.tree.map(lambda x: convert(x) if _is_spread(x) else x, call)


def place(state: ALMONDState, call: Call) -> ALMONDState:
    """Split the state by unit as the data are split, and copy the rest to every device."""
    spread: list[Any] = [x for x in call.arrays if _is_spread(x)]
    if not spread:
        return state
    mesh = spread[0].sharding.mesh
    count = state.layout.structure.num_units
    splits = (zip(x.shape, x.sharding.spec, strict=False) for x in spread)
    axis = next((name for split in splits for size, name in split if name and size == count), None)

    def put(tree: Any, *spec: Any) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec(*spec))

        def one(x: jax.Array) -> jax.Array:
            if _is_spread(x) and x.sharding.is_equivalent_to(sharding, x.ndim):
                return x
            host = np.asarray(local(x))
            return jax.make_array_from_callback(host.shape, sharding, host.__getitem__, host.dtype)

        return jax.tree.map(one, tree)

    nothing: Any = None
    rest = put(replace(state, position=nothing, tuning=nothing))
    return replace(rest, position=put(state.position, None, axis), tuning=put(state.tuning, axis))
