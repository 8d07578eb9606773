"""Reading a fitted density back out of a model."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers

from numpyro_fourier.columns import check_grid
from numpyro_fourier.density import inputs
from numpyro_fourier.density.censoring import Censored

# Draws are evaluated in groups of about this many densities, to bound memory.
_DENSITIES_AT_ONCE = 2**20


class _Reached(BaseException):
    """Not an Exception, so that a model's own error handling lets it pass."""


class _Until(handlers.trace):
    """A trace that ends at a sample site, before the cost of compiling a draw from it."""

    def __init__(self, fn: Callable, site: str | None) -> None:
        super().__init__(fn)
        self.site = site

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] == self.site:
            self.trace[msg["name"]] = msg
            raise _Reached


def _trace(
    model: Callable, values: Mapping, site: str | None, args: Any, kwargs: Any, seed: int = 0
) -> dict[str, Any]:
    tracer = _Until(handlers.substitute(handlers.seed(model, seed), dict(values)), site)
    with handlers.block(), suppress(_Reached):
        tracer(*args, **kwargs)
    return tracer.trace


def _at_site(trace: dict[str, Any], site: str) -> Any:
    """Return a site's distribution without the wrappers that describe the rows of data."""
    names = [name for name, s in trace.items() if s["type"] == "sample"]
    if site not in names and f"{site}_observed" in names:
        site = f"{site}_observed"  # obs_mask splits a site in two, with one distribution.
    if site not in names:
        names = [name for name in names if not trace[name]["infer"].get("is_auxiliary")]
        raise ValueError(
            f"The model has no sample site '{site}'. Name the site that is drawn from the "
            f"density, one of {names}."
        )
    found = trace[site]["fn"]
    while isinstance(found, dist.ExpandedDistribution | dist.MaskedDistribution | Censored):
        found = found.base_dist
    return found


def _missing(trace: dict[str, Any], values: Mapping, site: str) -> dict[str, Any]:
    """Return the params, latents and subsamples that a trace made up, for want of ``values``."""
    return {
        name: s["value"]
        for name, s in trace.items()
        if name not in (*values, site)
        and not s.get("_control_flow_done")
        and (
            s["type"] == "param"
            or (s["type"] == "sample" and not s["is_observed"])
            or (s["type"] == "plate" and s["args"][1] not in (None, s["args"][0]))
        )
    }


def _needed(model: Callable, values: Mapping, site: str, args: Any, kwargs: Any) -> list[str]:
    """Return the params, latents and subsamples that ``values`` lacks and the site depends on."""
    trace = _trace(model, values, site, args, kwargs)
    _at_site(trace, site)
    missing = _missing(trace, values, site)

    def reaches_site(name: str) -> bool:
        # Whatever is computed from a traced value is traced too, even where it has no effect yet.
        traced = []

        def run(value: Any) -> None:
            with jax.ensure_compile_time_eval():
                found = _at_site(_trace(model, {**values, name: value}, site, args, kwargs), site)
            traced.append(not inputs.is_concrete(found))

        try:
            jax.eval_shape(run, missing[name])
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # The model needs this value to build itself, so see whether another changes the site.
            other = _at_site(_trace(model, values, site, args, kwargs, seed=1), site)
            pairs = zip(*map(jax.tree.leaves, (other, _at_site(trace, site))), strict=False)
            return not all(np.array_equal(a, b) for a, b in pairs)
        return traced[0]

    return [name for name in missing if reaches_site(name)]


def _to_substitute(
    model: Callable, values: Any, name: str, site: str, args: Any, kwargs: Any
) -> dict[str, Any]:
    """Return ``values`` less its deterministic sites, which may be for other arguments.

    Refuse to fill in, with initial values or prior draws, anything that the site depends on.
    """
    recorded = []

    def fill(msg: dict[str, Any]) -> Any:
        if msg["type"] == "deterministic" and msg["name"] in values:
            recorded.append(msg["name"])
            return None
        return values.get(msg["name"])

    trace = _trace(handlers.substitute(model, substitute_fn=fill), {}, site, args, kwargs)
    causes = {key: value for key, value in values.items() if key not in recorded}
    # Dependence is found by tracing, which tells nothing if all is being traced already.
    can_tell = inputs.is_concrete(dict(values), args, kwargs, jnp.zeros(()) + 0)
    needed = list(_missing(trace, causes, site))
    if needed and can_tell:
        needed = _needed(model, causes, site, args, kwargs)
    if needed and recorded and not (can_tell and _needed(model, values, site, args, kwargs)):
        warnings.warn(
            f"`{name}` lacks {needed}, so the deterministic sites {recorded} keep their given "
            "values and do not follow the model's arguments. Add the missing values to have them "
            "recomputed.",
            stacklevel=3,
        )
        return dict(values)
    if needed and can_tell:
        raise ValueError(
            f"The distribution at '{site}' depends on {needed}, which `{name}` lacks. Add fitted "
            "values for params and latents; for a subsampled plate, add the rows' indices."
        )
    return causes


def _check_mapping(values: Any, name: str, source: str) -> None:
    if not isinstance(values, Mapping):
        kind = type(values).__name__
        raise TypeError(f"`{name}` must be a dict by site name, such as {source}, not a {kind}.")


def fitted_distribution(
    model: Callable, params: Mapping[str, Any], site: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Return the distribution at a sample site, without its plates, masks or censoring.

    Args:
        model: The NumPyro model.
        params: Fitted values by site name, such as ``result.params``. They must cover every
            param and latent on which the distribution depends. Deterministic sites are recomputed.
        site: The name of the site that is drawn from the distribution.
        *args: The model's arguments.
        **kwargs: The model's keyword arguments.
    """
    _check_mapping(params, "params", "result.params")
    values = _to_substitute(model, params, "params", site, args, kwargs)
    return _at_site(_trace(model, values, site, args, kwargs), site)


def density_draws(
    model: Callable,
    samples: Mapping[str, Any],
    site: str,
    grid: ArrayLike,
    /,
    *args: Any,
    **kwargs: Any,
) -> Array:
    """Return a site's density on a grid, for each posterior draw.

    Args:
        model: The NumPyro model. Wrap it in ``handlers.substitute`` to fix any params.
        samples: Draws by site name with the chains joined, as ``mcmc.get_samples()`` gives.
            Deterministic sites are recomputed, so the arguments may be new ones.
        site: The name of the site that is drawn from the density.
        grid: The values at which to evaluate it, or for a density of vectors a row for each.
        *args: The model's arguments.
        **kwargs: The model's keyword arguments.

    Returns:
        An array of shape ``(draws, len(grid))``. If the density differs between rows, their
        batch shape follows.
    """
    _check_mapping(samples, "samples", "mcmc.get_samples()")
    points = inputs.as_real(grid, "grid")
    inputs.check_finite(points, "grid")
    draws = {name: jnp.asarray(value) for name, value in samples.items()}
    counts = {value.shape[:1] for value in draws.values()}
    if len(counts) != 1 or counts & {(), (0,)}:
        shapes = {name: value.shape for name, value in draws.items()}
        raise ValueError(f"`samples` needs one row a draw in every entry, but has shapes {shapes}.")

    trace = _trace(model, {}, None, args, kwargs)
    for name in draws.keys() & trace.keys():
        if draws[name].ndim != jnp.ndim(trace[name]["value"]) + 1:
            raise ValueError(
                f"`samples['{name}']` has shape {draws[name].shape}, but one draw has shape "
                f"{jnp.shape(trace[name]['value'])}. Use mcmc.get_samples(group_by_chain=False)."
            )
    check_grid(points, _at_site(trace, site).event_shape)
    first = {name: value[0] for name, value in draws.items()}
    kept = _to_substitute(model, first, "samples", site, args, kwargs)

    def density(draw: dict[str, Array]) -> Array:
        given = {name: draw[name] for name in kept}
        found = _at_site(_trace(model, given, site, args, kwargs), site)
        values = jnp.reshape(points, (-1,) + (1,) * len(found.batch_shape) + found.event_shape)
        return jnp.exp(found.log_prob(values))

    size = len(points) * int(np.prod(_at_site(trace, site).batch_shape))
    group = int(np.clip(_DENSITIES_AT_ONCE // max(size, 1), 1, counts.pop()[0]))
    return jax.lax.map(density, draws, batch_size=group)
