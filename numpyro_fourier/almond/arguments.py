"""A model and its arguments as one pytree: arrays are traced, everything else is static."""

import functools
import hashlib
import inspect
import numbers
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.columns import as_numpy

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Model:
    """A model function with what has been compiled for it.

    The caches live here and not in the module, so that a new ``ALMOND`` sees the present values
    of the function's globals, and compiled code is freed with it.
    """

    def __init__(self, fn: Callable, static_kwargs: dict[str, Any]) -> None:
        self.fn = fn
        self.static_kwargs = static_kwargs
        self.cache: dict[Hashable, Any] = {}


@dataclass(frozen=True)
class _Constant:
    key: Hashable
    value: Any = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Call:
    """A model bound to its arguments. Calling it runs the model."""

    arrays: tuple[jax.Array, ...]
    model: Model = field(metadata={"static": True})
    treedef: Any = field(metadata={"static": True})
    constants: tuple[_Constant | None, ...] = field(metadata={"static": True})
    names: tuple[str, ...] = field(metadata={"static": True})

    def _leaves(self) -> list[Any]:
        arrays = iter(self.arrays)
        return [next(arrays) if c is None else c.value for c in self.constants]

    def __call__(self, fn: Callable | None = None) -> Any:
        args, kwargs = self.treedef.unflatten(self._leaves())
        return (fn or self.model.fn)(*args, **kwargs)

    def named_arrays(self) -> list[tuple[str, Any]]:
        """The array arguments, traced or not, under the names the model gives them."""
        pairs = zip(self.names, self._leaves(), strict=True)
        return [(name, x) for name, x in pairs if isinstance(x, jax.Array | np.ndarray)]

    @property
    def signature(self) -> Hashable:
        return self.treedef, self.constants, tuple((x.shape, x.dtype) for x in self.arrays)

    @property
    def is_traced(self) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in self.arrays)

    @property
    def call(self) -> "Call":
        return self


def compiled(fn: Callable) -> Callable:
    """``jax.jit``, cached on the model of the first argument. Keywords are static."""

    @functools.wraps(fn)
    def wrapper(first: Any, *args: Any, **static: Hashable) -> Any:
        cache = first.call.model.cache
        key = (fn, tuple(sorted(static.items())))
        if key not in cache:
            cache[key] = jax.jit(functools.partial(fn, **static))
        # Accelerators otherwise round float32 matrix products to 10 bits.
        with jax.default_matmul_precision("highest"):
            return cache[key](first, *args)

    return wrapper


@compiled
def fingerprint(call: Call) -> jax.Array:
    """A checksum that tells whether these are the data the units were found for."""
    plain = [c.key for c in call.constants if c and isinstance(c.value, numbers.Number | str)]
    digests = [c.key for c in call.constants if c and isinstance(c.key, bytes)]
    total = jnp.uint32(zlib.crc32(repr((plain, digests)).encode()))
    for x in call.arrays:
        if not (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool):
            continue
        word = jax.lax.bitcast_convert_type(jnp.real(x).astype(jnp.float32), jnp.uint32)
        for axis in range(x.ndim):
            place = jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
            word = (word ^ (word >> 15) ^ place) * jnp.uint32(0x2C1B3C6D)
        total = total * jnp.uint32(31) + jnp.sum(word ^ (word >> 13), dtype=jnp.uint32)
    return total


def bind(model: Model, args: tuple, kwargs: dict[str, Any], check: Callable[[Call], Any]) -> Call:
    """Bind a model to its arguments, tracing every array whose values the model does not need.

    ``check`` traces a candidate and raises if the model cannot run that way.
    """
    tree = (args, {**model.static_kwargs, **kwargs})
    paths, treedef = jax.tree_util.tree_flatten_with_path(tree, is_leaf=_is_column)
    names = tuple(_argument_name(model.fn, path) for path, _ in paths)
    raw = [leaf for _, leaf in paths]
    clean = [_as_array(leaf, name) for leaf, name in zip(raw, names, strict=True)]

    def build(static: tuple[int, ...], untouched: bool) -> Call:
        constants: list[_Constant | None] = []
        arrays = []
        for i, array in enumerate(clean):
            if array is None or (untouched and i in static):
                constants.append(_constant(raw[i]))
            elif i in static:
                constants.append(_constant(np.asarray(array)))
            else:
                constants.append(None)
                arrays.append(_on_device(array, names[i]))
        return Call(tuple(arrays), model, treedef, tuple(constants), names)

    call = build((), False)
    key = ("form", call.signature)
    if key not in model.cache:
        model.cache[key] = _first_form(build, _forms(raw, clean), check, call.is_traced)
    return build(*model.cache[key]) if model.cache[key][0] else call


def _forms(raw: list[Any], clean: list[Any]) -> Iterator[tuple[tuple[int, ...], bool]]:
    """Which arrays to hold static, and whether as given: the fewest first."""
    arrays = tuple(i for i, x in enumerate(clean) if x is not None)
    integers = tuple(i for i in arrays if not jnp.issubdtype(clean[i].dtype, jnp.inexact))
    converted = tuple(i for i in arrays if _is_column(raw[i]))
    forms = [(), *((i,) for i in arrays), integers, arrays]
    yield from ((static, False) for static in dict.fromkeys(forms))
    if converted:
        yield from ((static, True) for static in dict.fromkeys([converted, arrays]))


def _first_form(
    build: Callable, forms: Iterator, check: Callable, traced: bool
) -> tuple[tuple[int, ...], bool]:
    errors: list[Exception] = []
    for static, untouched in forms:
        # Holding values only cures a model that asked for them, or for its own pandas object.
        if errors and not untouched and not any(map(_needs_values, errors)):
            continue
        try:
            check(build(static, untouched))
            return static, untouched
        except Exception as error:
            if traced:
                raise
            errors.append(error)
    raise next((e for e in errors if not _needs_values(e)), errors[0])


def _needs_values(error: Exception) -> bool:
    return isinstance(error, _NEEDS_VALUES) or "tracer" in str(error).lower()


def _is_column(value: Any) -> bool:
    if isinstance(value, list):
        while isinstance(value, list) and value:
            value = value[0]
        return isinstance(value, numbers.Number | np.bool_ | list) or value is None
    return isinstance(value, range) or hasattr(value, "isna")


def _as_array(value: Any, name: str) -> Any:
    """The argument as an array, or None if it is to stay static."""
    if isinstance(value, jax.Array):
        return value
    if not (isinstance(value, np.ndarray) or _is_column(value)):
        return None
    try:
        return as_numpy(value, name)
    except (TypeError, ValueError):
        return None  # labels and ragged lists are the model's own business


def _on_device(array: Any, name: str) -> jax.Array:
    if isinstance(array, jax.Array):
        return array
    if array.dtype.kind in "iu" and array.size:
        # Narrow and unsigned integers wrap in arithmetic; huge ones wrap in conversion.
        limits = np.iinfo(jnp.result_type(int))
        array = array.astype(
            int if limits.min < array.min() and array.max() < limits.max else float
        )
    if array.dtype.kind != "f":
        return jnp.asarray(array)
    finite = array[np.isfinite(array)].astype(float)
    if finite.size > 1:
        rounding = np.abs(finite.astype(jnp.result_type(float)) - finite).max()
        if rounding > 0.01 * np.std(finite) and np.ptp(finite) > 1e-13 * np.abs(finite).max():
            raise ValueError(
                f"float32 cannot resolve `{name}`: its values lie near {finite.mean():.6g} with a "
                f"spread of {finite.std():.3g}. Subtract their mean, or call numpyro.enable_x64()."
            )
    return jnp.asarray(array, dtype=float)


def _constant(value: Any) -> _Constant:
    try:
        hash(value)
    except TypeError:
        # Keyed by content, so that an object changed in place is not mistaken for its old self.
        return _Constant(hashlib.blake2b(pickle.dumps(value)).digest(), value)
    return _Constant((type(value).__name__, value), value)


def _argument_name(fn: Callable, path: tuple) -> str:
    inner = jax.tree_util.keystr(path[2:])
    if path[0].idx == 1:
        return f"{path[1].key}{inner}"
    parameters = _positional_names(fn)
    index = path[1].idx
    return (parameters[index] if index < len(parameters) else f"args[{index}]") + inner


def _positional_names(fn: Callable) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
