"""Keep each unit's chains on the device that holds its data. JAX partitions the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from numpyro_fourier.almond.backend import fetched, is_on_mesh, placed_as, unit_axis
from numpyro_fourier.almond.model.arguments import Call
from numpyro_fourier.almond.state.state import ALMONDState


def is_spread(tree: Any) -> bool:
    return any(map(is_on_mesh, jax.tree.leaves(tree)))


def local(tree: Any) -> Any:
    """A copy on this process's first device of every array that is on a mesh."""
    device = jax.local_devices()[0]
    return jax.tree.map(lambda x: jax.device_put(fetched(x), device) if is_on_mesh(x) else x, tree)


def automatic(tree: Any) -> Any:
    """The same data on a mesh that the compiler partitions, so that no model needs annotating."""

    def convert(x: jax.Array) -> jax.Array:
        assert isinstance(x.sharding, NamedSharding) and isinstance(x.sharding.mesh, Mesh)
        mesh = Mesh(x.sharding.mesh.devices, x.sharding.mesh.axis_names)
        shards = [shard.data for shard in x.addressable_shards]
        sharding = NamedSharding(mesh, x.sharding.spec)
        return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)

    return jax.tree.map(lambda x: convert(x) if is_on_mesh(x) else x, tree)


def explicit_mesh(tree: Any) -> Any:
    """The mesh of any array whose split is part of its type, as on a default ``jax.make_mesh``."""
    for x in jax.tree.leaves(tree):
        if isinstance(x, jax.Array) and (mesh := jax.typeof(x).sharding.mesh).explicit_axes:
            return mesh
    return None


def with_automatic_axes(
    update: Callable, mesh: Any, state: ALMONDState, args: tuple, kwargs: dict
) -> Any:
    """An update under a trace, with the compiler partitioning and the results replicated."""
    leaves, treedef = jax.tree.flatten((state, args, kwargs))

    def traced(arrays: dict[int, jax.Array]) -> Any:
        state, args, kwargs = jax.tree.unflatten(
            treedef, [arrays.get(k, x) for k, x in enumerate(leaves)]
        )
        return update(state, *args, **kwargs)

    arrays = {k: x for k, x in enumerate(leaves) if isinstance(x, jax.Array)}
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(traced, out_sharding=PartitionSpec())(arrays)


def place(state: ALMONDState, call: Call) -> ALMONDState:
    """Split the state by unit as the data are split, and copy the rest to every device."""
    if not is_spread(call):
        return jax.device_put(local(state))
    mesh, axis = unit_axis(call.arrays, state.structure.packing.num_units)

    def put(tree: Any, *spec: Any) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec(*spec))

        def one(x: Any) -> jax.Array:
            if is_on_mesh(x) and x.sharding == sharding:
                return x
            return placed_as(fetched(x), sharding)

        return jax.tree.map(one, tree)

    nothing: Any = None
    rest = put(replace(state, position=nothing, tuning=nothing))
    tuning = put(state.tuning, axis if state.structure.pattern is None else None)
    return replace(rest, position=put(state.position, None, axis), tuning=tuning)
