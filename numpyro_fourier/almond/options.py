"""The options of ALMOND's methods: their checks, and telling them from a model's own keywords."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import optax
from jax.example_libraries import optimizers
from numpyro.optim import Minimize, _NumPyroOptim, optax_to_numpyro
from numpyro.primitives import Messenger

from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.state.state import ALMONDState

# Objects of their own, so that a default can be told from the same value when it is passed.
AUTO, NO_NAMES = type("Default", (str,), {})("auto"), type("Default", (tuple,), {})()


class Request(NamedTuple):
    """The options of one call of ``fit``."""

    fixed: Params
    init_params: Params | None
    init_state: ALMONDState | None
    max_steps: int
    robust: bool
    compute: bool
    progress_bar: bool


def _is_integration(value: Any) -> bool:
    return isinstance(value, str) and value in ("auto", "langevin")


def _is_models(model: Callable, name: str, usable: bool) -> bool:
    """Whether a keyword is the model's: by its name, or as one that ``fit`` could not use."""
    while isinstance(model, Messenger):
        model = model.fn
    parameters = inspect.signature(model).parameters
    gathers = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    return name in parameters or (gathers and not usable)


def integration_options(
    model: Callable, integration: Any, integrate_out: Any
) -> tuple[bool, list[str], dict[str, Any]]:
    """Whether to compute the likelihood, the params to integrate out, and the model's keywords."""
    keywords = {}
    if integration is not AUTO and _is_models(model, "integration", _is_integration(integration)):
        keywords["integration"], integration = integration, AUTO
    usable = isinstance(integrate_out, str | list | tuple | set)
    if integrate_out is not NO_NAMES and _is_models(model, "integrate_out", usable):
        keywords["integrate_out"], integrate_out = integrate_out, NO_NAMES
    if not _is_integration(integration):
        raise ValueError(f'`integration` is {integration!r}. Choose "auto" or "langevin".')
    if not isinstance(integrate_out, Iterable):
        raise TypeError(f"`integrate_out` is {integrate_out!r}. Pass a list of names of params.")
    names = [integrate_out] if isinstance(integrate_out, str) else list(integrate_out)
    return integration == "auto", names, keywords


def checked_params(params: Any) -> Params:
    if not hasattr(params, "keys"):
        raise TypeError(f"`params` is a {type(params).__name__}. Pass result.params.")
    return params


def check_one_start(init_state: ALMONDState | None, init_params: Params | None) -> None:
    if init_state is not None and init_params is not None:
        raise ValueError("Pass init_state to go on with a fit, or init_params, but not both.")


def as_numpyro(optim: Any) -> Any:
    if isinstance(optim, optax.GradientTransformation):
        return optax_to_numpyro(optim)
    if isinstance(optim, optimizers.Optimizer):
        return _NumPyroOptim(functools.partial(tuple, optim))
    if optim is not None and (
        isinstance(optim, Minimize | type) or not hasattr(optim, "get_params")
    ):
        raise TypeError(
            f"`optim` is {optim!r}. Pass an Optax or NumPyro optimiser that steps on gradients, "
            "such as optax.adam(0.01), or None for the default."
        )
    return optim
