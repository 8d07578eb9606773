"""A copy of a model or an argument that the user's later edits do not reach.

Programs are traced when they are first needed, which may be long after the fit. ``copy.deepcopy``
would not do: it leaves a function's closure and globals shared, and fails on many library objects.
"""

import copy
import dis
import enum
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

# By the original's id: the original, which keeps that id in use, and its copy.
Memo = dict[int, tuple[Any, Any]]

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(jax.__file__).parents[1]),
    str(Path(__file__).parents[2] / "_")[:-1],
)


class _Globals(dict):
    """The globals that a function's code names. Any other is looked up in the module."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({n: x for n, x in module.items() if n[:2] == "__" == n[-2:]})
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def _is_users(kind: type) -> bool:
    """Whether a class rests on no library's, whose objects may not bear copying."""
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    own = kind.__module__ not in sys.stdlib_module_names and not path.startswith(_LIBRARIES)
    plain = (
        x is object or x.__module__ in ("abc", "typing") or _is_users(x) for x in kind.__bases__
    )
    return own and all(plain)


def _function(fn: types.FunctionType, memo: Memo) -> types.FunctionType:
    cells, scope = tuple(types.CellType() for _ in fn.__closure__ or ()), _Globals(fn.__globals__)
    found = types.FunctionType(fn.__code__, scope, fn.__name__, None, cells)
    memo[id(fn)] = fn, found  # before its parts, which may refer to it
    vars(found).update(vars(fn))
    found.__defaults__ = snapshot(fn.__defaults__, memo)
    found.__kwdefaults__ = snapshot(fn.__kwdefaults__, memo)
    for new, old in zip(cells, fn.__closure__ or (), strict=True):
        if old != types.CellType():  # a variable that has been assigned
            new.cell_contents = snapshot(old.cell_contents, memo)
    for name in fn.__globals__.keys() & set(_global_names(fn.__code__)):
        scope[name] = snapshot(fn.__globals__[name], memo)
    return found


def snapshot(value: Any, memo: Memo) -> Any:
    """Arrays, tables, containers and the user's own functions and objects are copied."""
    kind: Any = type(value)
    if id(value) in memo:
        return memo[id(value)][1]
    if isinstance(value, int | float | str | type | enum.Enum | types.ModuleType | jax.Array):
        return value
    if kind is types.FunctionType:
        return (
            value if value.__code__.co_filename.startswith(_LIBRARIES) else _function(value, memo)
        )
    if kind is types.MethodType:
        return types.MethodType(snapshot(value.__func__, memo), snapshot(value.__self__, memo))
    if kind is functools.partial:
        fn, args, keywords = snapshot((value.func, value.args, value.keywords), memo)
        return functools.partial(fn, *args, **keywords)
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return getattr(kind, "_make", tuple)(snapshot(x, memo) for x in value)
    if hasattr(kind, "shape") and hasattr(kind, "copy"):
        memo[id(value)] = value, value.copy()
        return memo[id(value)][1]
    is_object = kind is types.SimpleNamespace or (_is_users(kind) and hasattr(value, "__dict__"))
    if not (is_object or kind in (list, set, dict)):
        return value
    memo[id(value)] = value, (found := kind.__new__(kind) if not is_object else copy.copy(value))
    if is_object:
        vars(found).update(snapshot(dict(vars(value)), memo))
    elif kind is dict:
        found.update({snapshot(k, memo): snapshot(x, memo) for k, x in value.items()})
    else:
        (found.extend if kind is list else found.update)([snapshot(x, memo) for x in value])
    return found
