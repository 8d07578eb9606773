"""One algorithm, two ways to run it: on the host in NumPy, or traced by JAX.

The engine's functions follow their inputs. Given NumPy arrays they run at once, and only the model
is compiled, which makes a first answer quick. Given JAX arrays they can be put under ``jit``.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from numpyro_fourier.threads import one_blas_thread

# Of NumPy or of JAX. The engine keeps to the interface that they share, so it is checked as NumPy
# code. A union would make host code narrow every field that it reads.
Array = np.ndarray
AnyArray = Array | jax.Array  # for an input that code written for JAX alone passes too
Count = Array | int
Flag = Array | np.bool_ | bool
Key = np.random.Generator | jax.Array  # a NumPy generator on the host, and a JAX key otherwise

# NumPyro has one stack of handlers for all threads, so those that may trace a model take turns.
turn = threading.RLock()


def namespace(array: AnyArray | None) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def fetched(array: Any) -> np.ndarray:
    """On the host. If it lies in several processes, they must all ask for it."""
    spread = isinstance(array, jax.Array) and not array.is_fully_addressable
    if spread and not array.is_fully_replicated:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def is_on_mesh(x: Any) -> bool:
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return concrete and isinstance(x.sharding, jax.sharding.NamedSharding)


def placed_as(array: np.ndarray, sharding: Any) -> jax.Array:
    """From an array that every process holds whole."""
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def unit_axis(arrays: Any, count: int) -> tuple[Any, Any]:
    """The mesh of the data, and the name of any axis of it that splits ``count`` units."""
    spread = [x for x in arrays if is_on_mesh(x)]
    splits = (zip(x.shape, x.sharding.spec, strict=False) for x in spread)
    names = (name for split in splits for size, name in split if name and size == count)
    return spread[0].sharding.mesh, next(names, None)


@contextmanager
def _fresh_constants() -> Iterator[None]:
    """Keep a NumPy array that a model closes over from being remembered in one precision.

    JAX remembers each array's conversion by identity, for as long as some trace holds the result,
    and hands it back in the other precision too. The types of a program then disagree, here or in
    the user's next SVI run. There is no public switch, so JAX is shown a new view each time.
    """
    names = getattr(sys.modules.get("jax._src.dtypes"), "__dict__", {})
    if (convert := names.get("canonicalize_value")) is None:
        yield
        return
    names["canonicalize_value"] = lambda x: convert(x.view() if type(x) is np.ndarray else x)
    try:
        yield
    finally:
        names["canonicalize_value"] = convert


@contextmanager
def on_host(double: bool) -> Iterator[None]:
    """Work from the host, in float64 or float32. NaN and overflow are dealt with by value."""
    # Accelerators otherwise round float32 matrix products to 10 bits.
    with jax.enable_x64(double), jax.default_matmul_precision("highest"), jax.set_mesh(None):
        with turn, np.errstate(all="ignore"), one_blas_thread(), _fresh_constants():
            yield


def is_double() -> bool:
    return bool(jnp.result_type(float) == np.float64)


def epsilon() -> float:
    """The relative rounding error of what the model computes."""
    return float(np.finfo(jnp.result_type(float)).eps)


def cond(condition: Flag, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if isinstance(condition, jax.Array):
        return jax.lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def repeat(count: Count, body: Callable[[Count, Any], Any], carry: Any) -> Any:
    if isinstance(jax.tree.leaves(carry)[0], jax.Array):
        return jax.lax.fori_loop(0, count, body, carry)
    for index in range(int(count)):
        carry = body(index, carry)
    return carry


def loop(unfinished: Callable[[Any], Flag], body: Callable[[Any], Any], carry: Any) -> Any:
    if isinstance(jax.tree.leaves(carry)[0], jax.Array):
        return jax.lax.while_loop(unfinished, body, carry)
    while unfinished(carry):
        carry = body(carry)
    return carry


def put(array: Array, index: Any, values: Array | float) -> Array:
    """A copy of ``array`` with ``values`` at ``index``, whose entries must differ."""
    if isinstance(array, jax.Array):
        return array.at[index].set(jnp.asarray(values, array.dtype), unique_indices=True)
    array = np.array(array)
    array[index] = values
    return array


def select(condition: Array, new: Any, old: Any) -> Any:
    """``where`` over two pytrees, with ``condition`` along their leading axes."""
    xp = namespace(condition)

    def one(a: Array, b: Array) -> Array:
        return xp.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)

    if xp is np and np.ndim(condition) == 0:
        return new if condition else old
    return jax.tree.map(one, new, old)


def segment_sum(values: Array, segments: Array, count: int) -> Array:
    """Sum the last axis of ``values`` into ``count`` segments."""
    if isinstance(values, jax.Array):
        return jnp.zeros((*values.shape[:-1], count), values.dtype).at[..., segments].add(values)
    rows = math.prod(values.shape[:-1])
    places = (count * np.arange(rows)[:, None] + segments).ravel()
    return np.bincount(places, values.ravel(), rows * count).reshape(*values.shape[:-1], count)


def finite(array: Array) -> Array:
    """The array with 0 for every NaN and infinity."""
    xp = namespace(array)
    return xp.where(xp.isfinite(array), array, 0.0)


def subkey(key: Key, index: Count) -> Key:
    """An independent key for each ``index``, without the cost of ``jax.random.fold_in``.

    Threefry gives unrelated streams for any two keys, however alike. Each hash is a loop to
    compile and run, and a step of a small model is otherwise mostly those. Offsets add up, so
    space the indices out if the result is to have subkeys of its own.
    """
    if isinstance(key, np.random.Generator):
        return key
    offset = jnp.array([0, 1], jnp.uint32) * jnp.uint32(index + 1)
    return as_key(jax.random.key_data(key)[:2] + offset)


@overload
def as_key(words: jax.Array) -> jax.Array: ...
@overload
def as_key(words: Array) -> Key: ...
def as_key(words: AnyArray) -> Key:
    """The key that two 32-bit words seed, whatever JAX's default generator."""
    if isinstance(words, jax.Array):
        return jax.random.wrap_key_data(words, impl="threefry2x32")
    return np.random.default_rng(words)


def words(key: Key, *shape: int) -> Array:
    """Fresh seeds, of two words each."""
    if isinstance(key, np.random.Generator):
        return key.integers(2**32, size=(*shape, 2), dtype=np.uint32)
    return cast(Array, jax.random.bits(key, (*shape, 2), jnp.uint32))


def normal(key: Key, shape: tuple[int, ...]) -> Array:
    if isinstance(key, np.random.Generator):
        return key.standard_normal(shape)
    # Without the barrier, XLA works the noise out again for everything that depends on it.
    return jax.lax.optimization_barrier(jax.random.normal(key, shape))


def uniform(key: Key, shape: tuple[int, ...]) -> Array:
    if isinstance(key, np.random.Generator):
        return key.random(shape)
    return cast(Array, jax.random.uniform(key, shape))


def refuse_traced(tree: Any) -> None:
    # Under jit even a constant is traced.
    if any(isinstance(x, jax.core.Tracer) for x in (jax.device_put(0), *jax.tree.leaves(tree))):
        raise TypeError(
            "ALMOND looks at the data here, so this cannot run under jit or vmap. Call init "
            "outside, and transform update."
        )


def generator(rng_key: Any) -> np.random.Generator:
    """The host's generator for a user's JAX key, of either kind."""
    if not hasattr(rng_key, "dtype") or isinstance(rng_key, np.generic):
        raise TypeError(f"`rng_key` is {rng_key!r}. Pass a JAX key, such as jax.random.key(0).")
    refuse_traced(rng_key)
    typed = jnp.issubdtype(rng_key.dtype, jax.dtypes.prng_key)
    return np.random.default_rng(np.asarray(jax.random.key_data(rng_key) if typed else rng_key))
