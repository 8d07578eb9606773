"""Compiling a function of a model once, and calling it from the host on any number of rows."""

import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.backend import fetched, is_on_mesh

# On a CPU this compiles in about two thirds of the time, but what it makes may run half as fast.
_HASTY = {"xla_backend_optimization_level": 1}
# XLA otherwise hands small sums to a library whose threads cost more than the work, and which
# under JAX 0.10 has got one inside a loop wrong.
_PLAIN_LOOPS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
# By default it orders the work so that parts can overlap, and holds the arrays of all at once.
_FRUGAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

Cache = dict[Hashable, Any]


@functools.cache
def _accepts(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except (jax.errors.JaxRuntimeError, ValueError):  # XLA's options come and go between releases
        return False
    return True


def _options(hot: bool) -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    wanted = _PLAIN_LOOPS | _FRUGAL | ({} if hot else _HASTY)
    return {name: value for name, value in wanted.items() if _accepts(name, value)}


def jitted(cache: Cache, fn: Callable, outermost: bool = False, **static: Hashable) -> Any:
    """``jax.jit`` of ``fn``, kept in a model's cache and so freed with it.

    Only one that is ``outermost``, and so under no other trace, can have the compiler's options.
    """
    key = (fn, outermost, *static.items())
    if key not in cache:
        options = _options(True) if outermost else None
        cache[key] = jax.jit(functools.partial(fn, **static), compiler_options=options)
    return cache[key]


def executable(
    cache: Cache, fn: Callable, treedef: Any, leaves: tuple, *inputs: Any, hot: bool
) -> Future:
    """``fn(tree, *inputs)``, compiling in a thread of its own. It is called with the tree's leaves.

    Flattening the tree at every call would cost more than a small model does. Only a ``hot``
    function, which is called far more often than the others, is worth optimising fully.
    """
    shapes = tuple((x.shape, x.dtype) for x in (*leaves, *jax.tree.leaves(inputs)))
    splits = tuple(x.sharding for x in leaves if is_on_mesh(x))
    key = (fn, treedef, shapes, splits, jnp.result_type(float))
    if key not in cache:
        lowered = jax.jit(lambda x, *rest: fn(treedef.unflatten(x), *rest)).lower(leaves, *inputs)
        pool = ThreadPoolExecutor(1)
        cache[key] = pool.submit(lambda: lowered.compile(_options(hot)))
        pool.shutdown(wait=False)
    return cache[key]


def in_blocks(fn: Callable, tree: Any, rows: tuple, block: int, count: jax.Array) -> Any:
    """``fn(tree, *rows)`` on the first ``count`` rows, by a compiled loop that skips the others."""
    fn, size = jax.jit(fn), len(jax.tree.leaves(rows)[0])  # so that it is traced once

    def part(start: Any) -> tuple:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, block), rows)

    def fill(k: jax.Array, whole: Any) -> Any:
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=k * block, axis=0)
        return jax.tree.map(put, whole, fn(tree, *part(k * block)))

    shapes = jax.eval_shape(fn, tree, *part(0))
    empty = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), shapes)
    return jax.lax.fori_loop(0, -(-count // block), fill, empty)


def to_model(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    return array.astype(jax.dtypes.canonicalize_dtype(np.float64), copy=False)


def _to_host(array: jax.Array, count: int) -> np.ndarray:
    found = fetched(array)[:count]
    return found.astype(float, copy=False) if found.dtype.kind == "f" else found


def in_chunks(call: Callable, rows: tuple, width: int, reduce: Callable = lambda x: x) -> Any:
    """``call(*rows)`` on exactly ``width`` rows at a time, so that it compiles for one shape.

    ``reduce`` shrinks each chunk's results, in float64 on the host, before they are joined.
    """
    treedef: Any
    leaves, treedef = jax.tree.flatten(rows)
    count, found, waiting = len(leaves[0]), [], []
    if not count:
        padded = [np.zeros((width, *x.shape[1:]), x.dtype) for x in leaves]
        waiting.append((call(*treedef.unflatten(map(to_model, padded))), 0))

    def collect(out: Any, used: int) -> None:
        found.append(reduce(jax.tree.map(lambda x: _to_host(x, used), out)))

    for start in range(0, count, width):
        used = min(width, count - start)
        index = slice(start, start + width) if used == width else start + np.arange(width) % used
        # The device works on this chunk while the host reduces the last.
        waiting.append((call(*treedef.unflatten([to_model(x[index]) for x in leaves])), used))
        if len(waiting) > 1:
            collect(*waiting.pop(0))
    collect(*waiting.pop())
    return found[0] if len(found) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *found)
