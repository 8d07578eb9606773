"""Sample sites that belong to the whole model, wherever they are declared."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger, apply_stack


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


class _OutsidePlates(Messenger):
    def process_message(self, msg: dict[str, Any]) -> None:
        msg["infer"] = {"block_plates": _EVERY_PLATE}


def global_param(name: str, init_value: Any, **kwargs: Any) -> Any:
    """Declare a ``numpyro.param`` that carries no plate."""
    with _OutsidePlates():
        return numpyro.param(name, init_value, **kwargs)


def global_deterministic(name: str, value: Array) -> Any:
    """Record a ``numpyro.deterministic`` that carries no plate."""
    with _OutsidePlates():
        return numpyro.deterministic(name, value)


def global_sample(name: str, fn: dist.Distribution, obs: Any = None, **infer: Any) -> Any:
    """Declare a ``numpyro.sample`` that counts once inside any plates, masks and row weights."""
    message = _GlobalMessage(
        type="sample",
        name=name,
        fn=fn,
        args=(),
        kwargs={"rng_key": None, "sample_shape": ()},
        value=obs,
        scale=None,
        is_observed=obs is not None,
        intermediates=[],
        cond_indep_stack=[],
        infer={"block_plates": _EVERY_PLATE, "counts_once": True, **infer},
    )
    apply_stack(message)
    if "_scan_current_index" in message["infer"]:
        raise ValueError(
            f"Site '{name}' is declared in the body of a scan, which would repeat it at every "
            "step. Call the component that declares it once before the scan, and use "
            "what it returns in the body."
        )
    return message["value"]
