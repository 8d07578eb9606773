"""Describe a model's sites from one trace of it, and refuse what cannot be fitted."""

import importlib.util
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.distributions import biject_to

from numpyro_fourier.almond.model.arguments import Call
from numpyro_fourier.almond.model.families import CENSORED
from numpyro_fourier.almond.model.params import in_fitting_order
from numpyro_fourier.almond.model.reader import (
    Message,
    Reader,
    innermost,
    is_unwrapped,
    layers,
    probabilities,
    site_distribution,
    unmasked,
)
from numpyro_fourier.almond.model.sites import Params, ParamSite, Refused, Series, Site, Sites

# JAX and NumPy have no exception type for shapes that disagree. A test holds them to these words.
_SHAPE_WORDS = ("broadcast", "incompatible shapes", "invalid shape")
_SEED = np.zeros(2, np.uint32)


class Initial(NamedTuple):
    """What a model says of its params."""

    values: Params
    constraints: Params
    smoothness: Params  # of each series, by the name of its penalty site


class _FailedAtFullSize(ValueError):
    def __init__(self, plate: str, batch_size: int, cause: Exception) -> None:
        super().__init__(
            f"The model does not run on the whole of plate '{plate}': {cause}. Pass all the data."
        )
        self.plate, self.batch_size = plate, batch_size


def _described(call: Call, fitting: bool = True) -> tuple[Sites, Any]:
    key = ("sites", call.signature, fitting)
    if key not in call.model.cache:
        for name, array in call.named_arrays():
            if array.ndim == 1 and array.size == 0:
                raise ValueError(f"`{name}` is empty. Pass at least one observation.")
        try:
            found = _trace(call, None)
        except _FailedAtFullSize as failure:
            found = _trace(call, failure.batch_size)
            if latents := found[0].latents:
                raise Refused(
                    f"Plate '{failure.plate}' subsamples, but the model does not run on all of its "
                    f"indices, so the chains of '{latents[0].name}' cannot be tied to rows. Pass "
                    "the whole data and select from it with the plate's indices or "
                    "numpyro.subsample."
                ) from failure.__cause__
        call.model.cache[key] = (_for_fitting(call, found[0]), found[1]) if fitting else found
    return call.model.cache[key]


def describe(call: Call, fitting: bool = True) -> Sites:
    """The sites at full size, or at batch size for a model that is handed its batches.

    A model that is only to be simulated need not be one that could be fitted.
    """
    return _described(call, fitting)[0]


def traced(call: Call, fitting: bool = True) -> Any:
    """A jaxpr of all that the model computes, with every number that it reads."""
    return _described(call, fitting)[1].trace(call, _SEED).jaxpr


def initial(call: Call, seed: np.ndarray) -> Initial:
    return jax.device_get(_described(call)[1](call, seed))


def _trace(call: Call, batch_size: int | None) -> tuple[Sites, Any]:
    """The sites, and the function that gives the initial params. One trace serves both."""
    found: list[Sites] = []

    @jax.jit
    def read(call: Call, seed: jax.Array) -> Initial:
        sites, values = _read(call, seed, batch_size)
        found.append(sites)
        # Integers and weak types would make the step compile twice.
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(float)), values)

    read.trace(call, _SEED)
    return found[0], read


def _for_fitting(call: Call, sites: Sites) -> Sites:
    sites = _without_leaves(call, sites)
    for site in sites.discrete:
        if site.obstacle:
            raise Refused(f"Site '{site.name}' is a discrete latent {site.obstacle}")
    _check_subsampling(sites)
    plain = all(site.drawable for site in sites.latents)
    if sites.discrete and not (plain and not any(s.scanned or s.masked for s in sites.discrete)):
        # A jump to a prior draw needs the density of that draw, with the discrete summed out.
        sites = replace(sites, samples=tuple(s._replace(drawable=False) for s in sites.samples))
    return sites


class _Tracer(handlers.trace):
    """Keeps each param whole, before a subsampling plate takes its rows."""

    def postprocess_message(self, msg: Message) -> None:
        super().postprocess_message(dict(msg))


def _read(call: Call, seed: jax.Array, batch_size: int | None) -> tuple[Sites, Initial]:
    rows = None if batch_size is None else jnp.arange(batch_size)
    reader = Reader(call, None, seed, {}, rows=rows)
    try:
        trace = _Tracer(reader).get_trace()
        samples = tuple(_site(s, reader) for s in trace.values() if s["type"] == "sample")
    except (Refused, jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        raise
    except (ValueError, TypeError, IndexError) as error:
        if reader.plates and rows is None:
            plate = next(iter(reader.plates.values()))
            raise _FailedAtFullSize(plate.name, plate.batch_size, error) from error
        if any(word in str(error).lower() for word in _SHAPE_WORDS):
            raise _mismatch(call, error) from error
        raise
    # A constant that no operation here has read would be missing from the jaxpr.
    held = jax.tree.leaves([(site["value"], site.get("scale")) for site in trace.values()])
    jax.lax.optimization_barrier([x for x in held if isinstance(x, jax.typing.ArrayLike)])
    if len(reader.plates) > 1:
        raise Refused(f"Plates {list(reader.plates)} all subsample. Subsample only one of them.")
    declared = {name: s for name, s in trace.items() if s["type"] in ("param", "mutable")}
    params = in_fitting_order([_param(site) for site in declared.values()])
    batching = next(iter(reader.plates.values()), None)
    values = Initial(
        {name: site["value"] for name, site in declared.items()},
        {name: _constraint(site) for name, site in declared.items()},
        {site.name: trace[site.name]["infer"]["smoothness"] for site in samples if site.series},
    )
    return Sites(samples, params, batching, rows is None, (), tuple(reader.aliases.items())), values


def _mismatch(call: Call, error: Exception) -> ValueError:
    shapes = {name: x.shape for name, x in call.named_arrays()}
    listing = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items())
    lengths = {shape[0] for shape in shapes.values()}
    unmatched = f" (row {min(lengths)} is the first without a partner)" if len(lengths) == 2 else ""
    return ValueError(
        f"Mismatched lengths or shapes in the model: {error}\nIts array arguments are {listing}"
        f"{unmatched}. Give each plate, and every array used in it, the same length."
    )


def _series(infer: dict[str, Any], prefix: str) -> Series:
    base_of = infer["base_of"] and prefix + infer["base_of"]
    return Series(
        prefix + infer["series"], infer["auto_smoothness"], infer["standardized"], base_of
    )


def _site(site: Message, reader: Reader) -> Site:
    name, fn, infer = site["name"], site_distribution(site), site["infer"]
    shape = jnp.shape(fn.log_prob(site["value"]))
    event: tuple[int, ...] = ()
    kind: Any
    if name in reader.records:
        kind, event = "latent", reader.records[name][0].shape[len(shape) :]
        if jnp.iscomplexobj(site["value"]):
            raise Refused(f"Latent site '{name}' is complex. Sample its two parts as real pairs.")
    elif isinstance(innermost(fn), dist.Unit):
        kind = "penalty" if infer.get("is_penalty") else "factor"
    elif site["is_observed"] or not fn.support.is_discrete:
        # A reparameteriser files its Jacobian as an observed Delta, which is no datum.
        kind = "factor" if isinstance(innermost(fn), dist.Delta) else "observed"
        _check_data_shape(site, fn, shape, reader)
    else:
        kind = "discrete"
    if site["scale"] is not None and jnp.broadcast_shapes(jnp.shape(site["scale"]), shape) != shape:
        raise Refused(
            f"Site '{name}' has shape {shape} but is under a scale or counts of shape "
            f"{jnp.shape(site['scale'])}. Put that handler inside the plate, around its sites only."
        )
    masked = unmasked(fn) is not fn
    # An undone to_event leaves axes to the right of the plates'.
    rank = len(shape) - (site["fn"].event_dim - fn.event_dim)
    observed = kind == "observed"
    prefix = name.removesuffix(f"{infer.get('series')}_penalty")
    return Site(
        name,
        kind,
        shape,
        tuple((frame.name, rank + frame.dim) for frame in site["cond_indep_stack"]),
        event,
        drawable=kind == "latent"
        and not masked
        and (name not in reader.undrawable or is_unwrapped(site)),
        masked=masked,
        scaled=site["scale"] is not None,
        scanned="_scan_current_index" in infer,
        counted=observed and fn.support.is_discrete,
        computed_support=observed
        and not fn.support.is_discrete
        and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(fn.support)),
        obstacle=_obstacle(site, reader) if kind == "discrete" else None,
        series=_series(infer, prefix) if "series" in infer else None,
        improper=kind == "latent" and name in reader.undrawable and not is_unwrapped(site),
        censored=observed and any(map(_is_censored, layers(fn))),
        inflated=observed and any(hasattr(x, "gate") for x in layers(fn)),
        probabilities=observed and bool(probabilities(fn)),
        width=int(np.prod(fn.event_shape)) if observed else 1,
    )


def _is_censored(fn: dist.Distribution) -> bool:
    return isinstance(fn, CENSORED) or hasattr(fn, "censored")


def _check_data_shape(site: Message, fn: dist.Distribution, shape: tuple, reader: Reader) -> None:
    value_shape = site["value"].shape[: site["value"].ndim - fn.event_dim]
    for frame in site["cond_indep_stack"]:
        single = len(value_shape) >= -frame.dim and value_shape[frame.dim] == 1 < frame.size
        if single and frame.name in reader.plates:
            raise ValueError(f"site '{site['name']}' has one row for all of them")
    if np.prod(shape) > max(np.prod(value_shape), np.prod(fn.batch_shape)):
        raise Refused(
            f"The data of site '{site['name']}' have shape {value_shape} and its distribution has "
            f"batch shape {fn.batch_shape}, so every row would be scored against every other. "
            "Give them the same shape, for example with ravel()."
        )


def _obstacle(site: Message, reader: Reader) -> str | None:
    """Why a discrete latent cannot be summed out, and what to do."""
    base = innermost(site["fn"])
    # NumPyro enumerates every site as 0, 1, 2, ..., whatever its lower bound.
    if not site["fn"].has_enumerate_support or isinstance(base, dist.DiscreteUniform):
        return (
            f"({type(base).__name__}) that cannot be summed out. If it is data, pass it as obs=, "
            "and hide missing rows with handlers.mask. Otherwise write it as a Categorical."
        )
    if site["name"] in reader.reversed:
        return (
            "in a reversed scan, which NumPyro sums in the wrong order. Reverse the data instead."
        )
    if importlib.util.find_spec("funsor") is None:
        return (
            'that needs funsor to be summed out: pip install "numpyro_fourier[enumeration]". If it '
            "is data, pass it as obs=."
        )
    return None


def _without_leaves(call: Call, sites: Sites) -> Sites:
    """Drop the discrete sites that ``obs_mask`` makes for missing data, if nothing reads them."""
    names = [site.name for site in sites.discrete if site.name.endswith("_unobserved")]
    if not names:
        return sites

    def terms(nudges: list[jax.Array], call: Call) -> list[jax.Array]:
        def nudged(site: Message) -> jax.Array | None:
            if site["type"] != "sample" or site["name"] not in names:
                return None
            return jnp.zeros(site["fn"].shape(), int) + nudges[names.index(site["name"])]

        rows = None if sites.whole or not sites.batching else jnp.arange(sites.batching.batch_size)
        model = handlers.substitute(call, substitute_fn=nudged)
        trace = handlers.trace(Reader(model, sites, _SEED, {}, rows=rows)).get_trace()
        others = [trace[site.name] for site in sites.samples if site.name not in names]
        return [site["fn"].log_prob(site["value"]) for site in others]

    jaxpr = jax.make_jaxpr(terms)([0] * len(names), call).jaxpr
    read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    leaves = tuple(name for name, is_read in zip(names, read, strict=False) if not is_read)
    return replace(
        sites, samples=tuple(s for s in sites.samples if s.name not in leaves), leaves=leaves
    )


def _constraint(site: Message) -> Any:
    return site["kwargs"].get("constraint", dist.constraints.real)


def _param(site: Message) -> ParamSite:
    name = site["name"]
    if site["type"] == "mutable":
        raise Refused(
            f"Site '{name}' is mutable, as batch normalisation is, so the model has no fixed "
            "density to maximise. Use layer normalisation instead."
        )
    if site.get("_control_flow_done"):
        raise Refused(f"Param '{name}' is declared inside scan or cond. Declare it before them.")
    if site["value"] is None:
        raise Refused(f"Param '{name}' has no initial value. Give numpyro.param one.")
    leaves, treedef = jax.tree.flatten(site["value"])
    if _constraint(site) is dist.constraints.complex or any(map(jnp.iscomplexobj, leaves)):
        raise Refused(f"Param '{name}' is complex. Learn its real and imaginary parts as pairs.")
    try:
        transform = biject_to(_constraint(site))
    except NotImplementedError:
        raise Refused(
            f"Param '{name}' has the constraint {_constraint(site)}, which has no unconstrained "
            "form. Declare a real param, and compute this one from it."
        ) from None
    free = [jax.eval_shape(transform.inv, leaf) for leaf in leaves]
    constrained = tuple(jax.eval_shape(transform, leaf).shape for leaf in free)
    module = name.endswith("$params")
    nuisance = module or bool(site["kwargs"].get("nuisance"))
    return ParamSite(name, treedef, tuple(x.shape for x in free), constrained, nuisance, module)


def _check_subsampling(sites: Sites) -> None:
    if sites.batching is None:
        return
    plate = sites.batching.name
    for site in sites.latents + sites.discrete:
        if plate not in dict(site.plates):
            raise Refused(
                f"Latent site '{site.name}' is outside plate '{plate}', which subsamples, so its "
                "chain would move on part of its data. Make it a numpyro.param, subsample the "
                "plate that holds it, or drop subsample_size."
            )
        if site.scanned:
            raise Refused(f"Site '{site.name}' is subsampled inside scan. Drop subsample_size.")
