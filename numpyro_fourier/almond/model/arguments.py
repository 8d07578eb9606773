"""A model and its arguments as one pytree: arrays are traced, everything else is static."""

import collections
import hashlib
import inspect
import math
import numbers
import pickle
import weakref
import zlib
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.backend import Array, fetched, is_double, is_on_mesh
from numpyro_fourier.almond.model.compilation import Cache, jitted
from numpyro_fourier.almond.model.sites import Params, Refused
from numpyro_fourier.almond.model.snapshot import Memo, snapshot
from numpyro_fourier.columns import as_numpy

# Rounding by more than this share of their spread changes what data say.
_RESOLUTION = 0.01
# A spread below this share of the values is the rounding of float64, and means a constant.
_CONSTANT = 1e-13
_MAX_DENSE = 10**8  # entries of a sparse matrix, which as an array take 800 MB


# While a call that has just copied a model lasts, the user's own function is the same computation.
# Running that lets whatever it records in its closure reach the user.
live: ContextVar["Model | None"] = ContextVar("live", default=None)


class Model:
    """A copy of a model function, as it stood at one time, with what has been compiled for it."""

    def __init__(self, source: Callable, static_kwargs: dict[str, Any]) -> None:
        self.source, self.static_kwargs = source, static_kwargs
        self.memo: Memo = {}
        self.fn = snapshot(source, self.memo)
        self.cache: Cache = {}

    def __reduce__(self) -> tuple:
        return Model, (self.source, self.static_kwargs)


@dataclass(frozen=True)
class _Constant:
    key: Hashable
    value: Any = field(compare=False)


class _InOrder:
    """A dict whose keys keep their order. JAX would sort them, and so permute ``values()``."""

    def __init__(self, mapping: dict) -> None:
        self.values = [_keeping_order(value) for value in mapping.values()]
        self.keys = tuple(mapping), getattr(mapping, "default_factory", None)

    def flatten(self) -> tuple:
        return list(
            zip(map(jax.tree_util.DictKey, self.keys[0]), self.values, strict=True)
        ), self.keys

    @staticmethod
    def unflatten(keys: tuple, values: Any) -> Any:
        items = zip(keys[0], values, strict=True)
        return collections.defaultdict(keys[1], items) if keys[1] else dict(items)


jax.tree_util.register_pytree_with_keys(_InOrder, _InOrder.flatten, _InOrder.unflatten)


def _keeping_order(tree: Any) -> Any:
    def is_dict(x: Any) -> bool:
        return type(x) in (dict, collections.defaultdict)

    return jax.tree.map(
        lambda x: _InOrder(x) if is_dict(x) else x,
        tree,
        is_leaf=lambda x: is_dict(x) or _is_column(x),
    )


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Call:
    """A model bound to its arguments. Calling it runs the model."""

    arrays: tuple[jax.Array, ...]
    model: Model
    treedef: Any
    constants: tuple[_Constant | None, ...]
    names: tuple[str, ...]
    simulated: Params = field(default_factory=dict)  # data that replace those of observed sites

    def tree_flatten(self) -> tuple[tuple, tuple]:
        # JAX's caches keep the static part, and would keep the model's programs for ever.
        static = (weakref.ref(self.model), self.treedef, self.constants, self.names)
        return (self.arrays, self.simulated), static

    @staticmethod
    def tree_unflatten(static: tuple, parts: tuple) -> "Call":
        model, treedef, constants, names = static
        return Call(parts[0], model(), treedef, constants, names, parts[1])

    def _leaves(self) -> list[Any]:
        arrays = iter(self.arrays)
        return [next(arrays) if c is None else c.value for c in self.constants]

    def __call__(self, fn: Callable | None = None) -> Any:
        args, kwargs = self.treedef.unflatten(self._leaves())
        own = self.model.source if live.get() is self.model else self.model.fn
        return (fn or own)(*args, **kwargs)

    def named_arrays(self) -> list[tuple[str, Any]]:
        """The array arguments, traced or not, under the names the model gives them."""
        pairs = zip(self.names, self._leaves(), strict=True)
        return [(name, x) for name, x in pairs if isinstance(x, jax.Array | np.ndarray) and x.ndim]

    @property
    def signature(self) -> Hashable:
        shapes = tuple((x.shape, x.dtype) for x in jax.tree.leaves(self))
        return self.treedef, self.constants, shapes, is_double()

    @property
    def is_traced(self) -> bool:
        return any(map(_is_tracer, self.arrays))


def fingerprint(call: Call, on_device: bool = False) -> Array:
    """A checksum of the data: a word for their float32 part, and one, 0 if unseen, for the rest."""
    if not (on_device or any(map(is_on_mesh, call.arrays))):
        return _fingerprint(call)
    found = jitted(call.model.cache, _fingerprint, xp=jnp)(call)
    return found if on_device else fetched(found)


def _fingerprint(call: Call, xp: Any = np) -> Array:
    plain = [c.key for c in call.constants if c and isinstance(c.value, numbers.Number | str)]
    digests = [c.key for c in call.constants if c and isinstance(c.key, bytes)]
    total = xp.full(2, np.uint32(zlib.crc32(repr((plain, digests)).encode())))
    for x in jax.tree.leaves(call):
        if not (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool):
            continue
        x = xp.atleast_1d(xp.asarray(x)).real.astype(float)
        rough = x.astype(np.float32)
        # The last bits of the mantissa, which float32 drops.
        rest = x.view(np.uint64).astype(np.uint32) if is_double() else xp.zeros(x.shape, np.uint32)
        word = xp.stack([rough.view(np.uint32), rest])
        for axis, size in enumerate(x.shape):
            place = xp.arange(size, dtype=np.uint32).reshape(-1, *[1] * (x.ndim - axis - 1))
            word = (word ^ (word >> 15) ^ place) * np.uint32(0x2C1B3C6D)
        sums = (word ^ (word >> 13)).sum(tuple(range(1, word.ndim)), dtype=np.uint32)
        total = total * np.uint32(31) + sums
    return (total | np.array([0, 1], np.uint32)) * np.array([1, is_double()], np.uint32)


def same_data(a: Array, b: Array) -> Array:
    """Whether two fingerprints agree, as far as the coarser of them sees."""
    return (a[0] == b[0]) & ((a[1] == b[1]) | (a[1] == 0) | (b[1] == 0))


class Arguments:
    """The arguments of one call of a model function, sorted into arrays and the rest."""

    def __init__(self, fn: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        parameters, kwargs = inspect.signature(fn).parameters, dict(kwargs)
        kwargs.update(kwargs.pop("model_kwargs", None) or {})
        # Only a model that gathers its keywords can tell in what order they came.
        kwargs = {**{name: kwargs[name] for name in parameters if name in kwargs}, **kwargs}
        paths, self.treedef = jax.tree_util.tree_flatten_with_path(
            _keeping_order((args, kwargs)), is_leaf=_is_column
        )
        self.names = tuple(_argument_name(parameters, path) for path, _ in paths)
        self.raw = [leaf for _, leaf in paths]
        self.clean = [_as_array(*pair) for pair in zip(self.raw, self.names, strict=True)]
        self.arrays = {
            i: _on_device(x, self.names[i]) for i, x in enumerate(self.clean) if x is not None
        }
        self.keys = {i: _key(x) for i, x in enumerate(self.raw) if i not in self.arrays}
        shapes = tuple((x.shape, x.dtype) for x in self.arrays.values())
        self.signature = self.treedef, tuple(self.keys.items()), shapes, is_double()

    def _call(self, model: Model, static: tuple[int, ...], untouched: bool) -> Call:
        constants: list[_Constant | None] = []
        memo = dict(model.memo)  # so that an object which the model also closes over stays one
        for i, value in enumerate(self.raw):
            if i in static and not (untouched or isinstance(value, np.generic)):
                value = fetched(self.clean[i])
            key = _key(value) if i in static else self.keys.get(i)
            constants.append(None if key is None else _Constant(key, snapshot(value, memo)))
        arrays = tuple(x for i, x in self.arrays.items() if i not in static)
        return Call(arrays, model, self.treedef, tuple(constants), self.names)

    def bound(self, model: Model, check: Callable[[Call], Any]) -> Call:
        """With every array traced whose values the model does not need.

        ``check`` traces a candidate and raises if the model cannot run that way.
        """
        if (key := ("form", self.signature)) not in model.cache:
            model.cache[key] = self._first_form(model, check)
        return self._call(model, *model.cache[key])

    def _first_form(self, model: Model, check: Callable) -> tuple[tuple[int, ...], bool]:
        """Which arrays to hold static, the fewest that serve, and whether as the user gave them."""

        def failure(static: tuple[int, ...], untouched: bool) -> Exception | None:
            try:
                check(self._call(model, static, untouched))
            except Exception as error:  # a model that needs a value may say so in any way at all
                return error
            return None

        if not (first := failure((), False)):
            return (), False
        arrays, is_traced = tuple(self.arrays), any(map(_is_tracer, self.arrays.values()))
        if is_traced or not arrays or isinstance(first, Refused):
            raise self._explained(first)
        integers = tuple(i for i in arrays if not jnp.issubdtype(self.clean[i].dtype, jnp.inexact))
        columns = tuple(i for i in arrays if _is_column(self.raw[i]))
        # With everything static the model runs as under SVI, so what fails then is at fault itself.
        if not (error := failure(arrays, False)):
            forms = dict.fromkeys([*((i,) for i in arrays), integers, arrays])
            return next(form for form in forms if form and not failure(form, False)), False
        for form in dict.fromkeys([columns, arrays]) if columns else ():
            if not (untouched := failure(form, True)):
                return form, True
            # A model written for a data frame fails on the array before it reaches its real fault.
            error = untouched if isinstance(error, AttributeError | IndexError) else error
        raise self._explained(error)

    def _explained(self, error: Exception) -> Exception:
        """A type error, with any argument that holds text or dates named as its likely cause."""
        # pandas raises a ValueError when text meets a tracer.
        for i in self.keys if isinstance(error, TypeError) or "Tracer" in str(error) else ():
            value, name = self.raw[i], self.names[i]
            if _is_sparse(value):
                return TypeError(
                    f"`{name}` is a SciPy sparse matrix of over {_MAX_DENSE:,} entries. Pass "
                    f"jax.experimental.sparse.BCOO.from_scipy_sparse({name}). ({error})"
                )
            if isinstance(value, np.ndarray) or _is_column(value):
                try:
                    as_numpy(value, name)
                except (TypeError, ValueError) as cause:
                    found = TypeError(f"{cause} The model failed with: {error}")
                    found.__cause__ = error
                    return found
        return error


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_sparse(value: Any) -> bool:
    return hasattr(value, "toarray") and hasattr(value, "nnz")


def _is_column(value: Any) -> bool:
    if isinstance(value, list):
        while isinstance(value, list) and value:
            value = value[0]
        return isinstance(value, numbers.Number | np.bool_ | list) or value is None
    labelled = hasattr(value, "isna") or (hasattr(value, "dims") and hasattr(value, "dtype"))
    return isinstance(value, range) or labelled or _is_sparse(value)


def _as_array(value: Any, name: str) -> Any:
    """The argument as an array, or None if it is to stay static."""
    if isinstance(value, jax.Array):
        return value
    if _is_sparse(value):
        return value.toarray() if math.prod(value.shape) <= _MAX_DENSE else None
    if not (isinstance(value, np.ndarray | np.number) or _is_column(value)):
        return None
    try:
        return as_numpy(value, name)
    except (TypeError, ValueError):
        return None  # labels and ragged lists are the model's own business


def _on_device(array: Any, name: str) -> jax.Array:
    if isinstance(array, jax.Array):
        if not (is_double() and array.dtype == np.float32):
            return array
        return array.astype(float) if isinstance(array, jax.core.Tracer) else _widened(array)
    if array.dtype.kind in "iu" and array.size:
        # Narrow and unsigned integers wrap in arithmetic; huge ones wrap in conversion.
        limits = np.iinfo(jnp.result_type(int))
        fits = limits.min < array.min() and array.max() < limits.max
        array = array.astype(limits.dtype if fits else float)
    if array.dtype.kind == "f":
        finite = array[np.isfinite(array)].astype(float)
        if finite.size > 1 and not is_double():
            rounding = np.abs(finite.astype(np.float32) - finite).max()
            varies = np.ptp(finite) > _CONSTANT * np.abs(finite).max()
            if varies and rounding > _RESOLUTION * np.std(finite):
                raise ValueError(
                    f"float32 cannot resolve `{name}`: its values lie near {finite.mean():.6g} "
                    f"with a spread of {finite.std():.3g}. Use ALMOND.fit, which computes in "
                    "float64, or subtract their mean."
                )
        array = array.astype(jnp.result_type(float))
    return jax.device_put(array.copy())


def _widened(array: jax.Array) -> jax.Array:
    # By way of the host where it can be, which compiles nothing.
    spread = len(array.sharding.device_set) > 1
    return array.astype(float) if spread else jax.device_put(np.asarray(array, float))


def _key(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        # By content, so that an object changed in place is not mistaken for its old self.
        return hashlib.blake2b(pickle.dumps(value)).digest()
    return type(value).__name__, value


def _argument_name(parameters: Any, path: tuple) -> str:
    inner = jax.tree_util.keystr(path[2:])
    if path[0].idx == 1:
        return f"{path[1].key}{inner}"
    names = [p.name for p in parameters.values() if p.kind < p.VAR_POSITIONAL]
    return (names[path[1].idx] if path[1].idx < len(names) else f"args[{path[1].idx}]") + inner


def whole(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, not {value!r}.")
    return int(value)
