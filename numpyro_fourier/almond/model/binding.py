"""Binding a model as it is now, and finding what has been compiled for the same computation."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from numpyro_fourier.almond.model.arguments import Arguments, Call, Model
from numpyro_fourier.almond.model.description import describe, traced

_KEPT = 16  # shapes of data whose programs are kept, at some 20 MB each


def _digest(part: Any, known: dict[int, bytes]) -> bytes:
    """Of a jaxpr or one of its params. Its printed form would abbreviate the constants."""
    if isinstance(part, tuple | list):
        return b"(" + b",".join(_digest(x, known) for x in part) + b")"
    if isinstance(part, Literal):
        return _digest(np.asarray(part.val), known)
    if isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
        return _digest(jax.random.key_data(part), known)
    if hasattr(part, "__array__") and not isinstance(part, type):
        return hashlib.blake2b(np.asarray(part).tobytes()).digest()
    if not isinstance(part, Jaxpr | ClosedJaxpr):
        # Such as a derivative rule, which is a new object in each trace.
        return b"" if " at 0x" in (text := repr(part)) or callable(part) else text.encode()
    if id(part) not in known:
        jaxpr = getattr(part, "jaxpr", part)
        made = (x for eqn in jaxpr.eqns for x in eqn.outvars)
        numbers = {x: k for k, x in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

        def read(atoms: list) -> list:
            return [x if isinstance(x, Literal) else numbers[x] for x in atoms]

        steps = [(x.primitive.name, read(x.invars), list(x.params.values())) for x in jaxpr.eqns]
        whole = (list(getattr(part, "consts", ())), steps, read(jaxpr.outvars))
        known[id(part)] = hashlib.blake2b(_digest(whole, known)).digest()
    return known[id(part)]


class Binder:
    """A user's model function, with the copies of it that were used last.

    A model that is only to be simulated is not for ``fitting``.
    """

    def __init__(
        self,
        fn: Callable,
        static_kwargs: dict[str, Any],
        prepare: Callable[[Call], Call],
        fitting: bool = True,
    ) -> None:
        self.fn, self.static_kwargs, self.prepare, self.fitting = (
            fn,
            static_kwargs,
            prepare,
            fitting,
        )
        self._recent: dict[tuple[Hashable, Hashable], Model] = {}

    def __reduce__(self) -> tuple:
        return Binder, (self.fn, self.static_kwargs, self.prepare, self.fitting)

    def _bound(self, arguments: Arguments, model: Model) -> Call:
        return self.prepare(
            arguments.bound(model, lambda x: describe(self.prepare(x), self.fitting))
        )

    def bind(self, args: tuple, kwargs: dict[str, Any], afresh: bool = True) -> Call:
        """With ``afresh`` the model is traced again, which shows any change in what it reads."""
        arguments = Arguments(self.fn, args, self.static_kwargs | kwargs)
        alike = [key for key in self._recent if key[0] == arguments.signature]
        if alike and not afresh:
            key, model = alike[-1], self._recent[alike[-1]]
        else:
            call = self._bound(arguments, model := Model(self.fn, self.static_kwargs))
            sites = describe(call, self.fitting)
            digest = _digest(traced(call, self.fitting), {}) if afresh else None
            key = (arguments.signature, (sites, digest))
        self._recent[key] = model = self._recent.pop(key, model)
        if len(self._recent) > _KEPT:
            del self._recent[next(iter(self._recent))]
        return self._bound(arguments, model)
