"""Sites that belong to the whole model, wherever they are declared."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger, apply_stack

is_flat = ContextVar("is_flat", default=False)


@contextmanager
def held_flat(flat: bool) -> Iterator[None]:
    """Within it every nuisance param is zero, so a component may take a far cheaper form."""
    token = is_flat.set(flat)
    try:
        yield
    finally:
        is_flat.reset(token)


class _EveryPlate:
    """Stands for the names of all enclosing plates, which a component cannot know."""

    def __contains__(self, name: str) -> bool:
        return True

    def __repr__(self) -> str:
        return "<every plate>"


_EVERY_PLATE = _EveryPlate()


class _GlobalMessage(dict):
    """A site's message that keeps out what handlers mean for single observations.

    Masks and arrays of weights would repeat the site once for each row. A scalar scale applies
    to all that it encloses, as when a loss is divided by the number of rows, and is kept.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        masks = key == "fn" and isinstance(value, dist.MaskedDistribution)
        weights = key == "scale" and value is not None and jnp.ndim(value) > 0
        if not (masks or weights):
            super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        # A reparameteriser strips the site that it replaces, which would let plates back in.
        if key != "infer":
            super().__delitem__(key)


class _Global(Messenger):
    """Sends each site on as a global one, with any that a handler declares in its place."""

    def process_message(self, msg: dict[str, Any]) -> None:
        is_site = msg["type"] in ("sample", "param", "deterministic")
        if isinstance(msg, _GlobalMessage) or not is_site:
            return
        infer = {**msg.get("infer", {}), "block_plates": _EVERY_PLATE, "counts_once": True}
        sent = apply_stack(_GlobalMessage(msg, infer=infer))
        if "_scan_current_index" in sent["infer"]:
            raise ValueError(
                f"Site '{msg['name']}' is declared in the body of a scan, which would repeat it at "
                "every step. Call the component that declares it once before the scan, and use "
                "what it returns in the body."
            )
        msg.update(value=sent["value"], stop=True)


def global_param(name: str, init_value: Any, **kwargs: Any) -> Any:
    """Declare a ``numpyro.param`` that carries no plate."""
    with _Global():
        return numpyro.param(name, init_value, **kwargs)


def global_deterministic(name: str, value: Array) -> Any:
    """Record a ``numpyro.deterministic`` that carries no plate."""
    with _Global():
        return numpyro.deterministic(name, value)


def global_sample(name: str, fn: dist.Distribution, obs: Any = None, **infer: Any) -> Any:
    """Declare a ``numpyro.sample`` that counts once inside any plates, masks and row weights."""
    with _Global():
        return numpyro.sample(name, fn, obs=obs, infer=infer)
