"""Describe a model's sites without computing anything, and refuse what cannot be fitted."""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from numpyro_fourier.almond.arguments import Call, compiled
from numpyro_fourier.almond.model import Message, Reader, site_distribution, unmasked
from numpyro_fourier.almond.sites import Outline, Params, ParamSite, Refused, Site

_SHAPE_WORDS = ("broadcast", "incompatible shapes", "invalid shape")


def describe(call: Call, batch_size: int | None = None) -> Outline:
    """The model's outline, with any subsampling plate at full size unless told otherwise."""
    key = ("outline", call.signature, batch_size)
    if key not in call.model.cache:
        for name, array in call.named_arrays():
            if array.ndim == 1 and array.size == 0:
                raise ValueError(f"`{name}` is empty. Pass at least one observation.")
        found: list[Outline] = []
        jax.eval_shape(lambda call: found.append(_outline(call, batch_size)), call)
        call.model.cache[key] = found[0]
    return call.model.cache[key]


def describe_for_fitting(call: Call) -> Outline:
    """The outline at full size, or at batch size for a model that is handed its batches."""
    key = ("fitting", call.signature)
    if key in call.model.cache:
        return call.model.cache[key]
    try:
        outline = describe(call)
    except _FailedAtFullSize as failure:
        outline = describe(call, failure.batch_size)
        if outline.latents:
            raise Refused(
                f"Plate '{failure.plate}' subsamples, but the model does not run on all of its "
                f"indices, so the chains of '{outline.latents[0].name}' cannot be tied to rows. "
                "Pass the whole data and select from it with the plate's indices or "
                "numpyro.subsample."
            ) from failure.__cause__
    call.model.cache[key] = outline
    return outline


class _FailedAtFullSize(ValueError):
    def __init__(self, plate: str, batch_size: int, cause: Exception) -> None:
        super().__init__(
            f"The model does not run on the whole of plate '{plate}': {cause}. Pass all the data."
        )
        self.plate, self.batch_size = plate, batch_size


def _outline(call: Call, batch_size: int | None) -> Outline:
    rows = None if batch_size is None else jnp.arange(batch_size)
    reader = Reader(call, {}, {}, rows, draw=None)
    try:
        trace = handlers.trace(reader).get_trace()
        sites = tuple(_site(s, reader) for s in trace.values() if s["type"] == "sample")
    except Refused:
        raise
    except (ValueError, TypeError, IndexError) as error:
        if reader.plates and rows is None and "tracer" not in str(error).lower():
            plate = next(iter(reader.plates.values()))
            raise _FailedAtFullSize(plate.name, plate.batch_size, error) from error
        if any(word in str(error).lower() for word in _SHAPE_WORDS):
            raise _mismatch(call, error) from error
        raise
    if len(reader.plates) > 1:
        raise Refused(f"Plates {list(reader.plates)} all subsample. Subsample only one of them.")
    params = tuple(_param(s) for s in trace.values() if s["type"] in ("param", "mutable"))
    outline = Outline(sites, params, next(iter(reader.plates.values()), None))
    _check_subsampling(outline)
    plain = all(site.drawable for site in outline.latents)
    if outline.discrete and not (
        plain and not any(s.scanned or s.masked for s in outline.discrete)
    ):
        # A jump to a prior draw needs the density of that draw, with the discrete summed out.
        sites = tuple(site._replace(drawable=False) for site in sites)
    return Outline(sites, params, outline.batching, whole=rows is None)


def _mismatch(call: Call, error: Exception) -> ValueError:
    shapes = {name: x.shape for name, x in call.named_arrays() if x.ndim}
    listing = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items())
    lengths = {shape[0] for shape in shapes.values()}
    unmatched = f" (row {min(lengths)} is the first without a partner)" if len(lengths) == 2 else ""
    return ValueError(
        f"Mismatched lengths or shapes in the model: {error}\nIts array arguments are {listing}"
        f"{unmatched}. Give each plate, and every array used in it, the same length."
    )


def _site(site: Message, reader: Reader) -> Site:
    name, fn, infer = site["name"], site_distribution(site), site["infer"]
    shape = jnp.shape(fn.log_prob(site["value"]))
    event: tuple[int, ...] = ()
    kind: Any
    if name in reader.records:
        kind, event = "latent", reader.records[name][0].shape[len(shape) :]
    elif isinstance(_innermost(fn), dist.Unit):
        kind = "penalty" if infer.get("is_penalty") else "factor"
    elif site["is_observed"] or not fn.support.is_discrete:
        kind = "observed"
        value_shape = site["value"].shape[: site["value"].ndim - fn.event_dim]
        for frame in site["cond_indep_stack"]:
            single = len(value_shape) >= -frame.dim and value_shape[frame.dim] == 1 < frame.size
            if single and frame.name in reader.plates:
                raise ValueError(f"site '{name}' has one row for all of them")
        if np.prod(shape) > max(np.prod(value_shape), np.prod(fn.batch_shape)):
            raise Refused(
                f"The data of site '{name}' have shape {value_shape} and its distribution has "
                f"batch shape {fn.batch_shape}, so every row would be scored against every other. "
                "Give them the same shape, for example with ravel()."
            )
    else:
        kind = "discrete"
        _check_enumerable(site)
    for label, factor in (("scale", site["scale"]), ("counts", infer.get("frequency_weights"))):
        if factor is not None and jnp.broadcast_shapes(jnp.shape(factor), shape) != shape:
            raise Refused(
                f"Site '{name}' has shape {shape} but is under {label} of shape "
                f"{jnp.shape(factor)}. Put that handler inside the plate, around its sites only."
            )
    masked = unmasked(fn) is not fn
    # An undone to_event leaves axes to the right of the plates'.
    rank = len(shape) - (site["fn"].event_dim - fn.event_dim)
    return Site(
        name,
        kind,
        shape,
        tuple((frame.name, rank + frame.dim) for frame in site["cond_indep_stack"]),
        event,
        drawable=kind == "latent" and not masked and name not in reader.undrawable,
        masked=masked,
        weighted="frequency_weights" in infer,
        scanned="_scan_current_index" in infer,
        computed_support=kind == "observed"
        and not fn.support.is_discrete
        and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(fn.support)),
    )


def _innermost(fn: dist.Distribution) -> dist.Distribution:
    while isinstance(fn, dist.ExpandedDistribution | dist.MaskedDistribution):
        fn = fn.base_dist
    return fn


def _check_enumerable(site: Message) -> None:
    name, fn = site["name"], site["fn"]
    # NumPyro enumerates every site as 0, 1, 2, ..., whatever its lower bound.
    if not fn.has_enumerate_support or isinstance(_innermost(fn), dist.DiscreteUniform):
        raise Refused(
            f"Site '{name}' is a discrete latent ({type(_innermost(fn)).__name__}) that cannot be "
            "summed out. If it is data, pass it as obs=, and hide missing rows with "
            "handlers.mask. Otherwise write it as a Categorical."
        )
    if importlib.util.find_spec("funsor") is None:
        raise Refused(
            f"Site '{name}' is a discrete latent. Summing it out needs funsor: "
            'pip install "numpyro_fourier[enumeration]". If it is data, pass it as obs=.'
        )


def _param(site: Message) -> ParamSite:
    name = site["name"]
    if site["type"] == "mutable":
        raise Refused(
            f"Site '{name}' is mutable, as batch normalisation is, so the model has no fixed "
            "density to maximise. Use layer normalisation instead."
        )
    if site.get("_control_flow_done"):
        raise Refused(f"Param '{name}' is declared inside scan or cond. Declare it before them.")
    leaves = jax.tree.leaves(site["value"])
    if not leaves and site["value"] is None:
        raise Refused(f"Param '{name}' has no initial value. Give numpyro.param one.")
    if any(jnp.iscomplexobj(leaf) for leaf in leaves):
        raise Refused(f"Param '{name}' is complex. Learn its real and imaginary parts as pairs.")
    module = name.endswith("$params")
    size = sum(jnp.size(leaf) for leaf in leaves)
    return ParamSite(name, size, module or bool(site["kwargs"].get("nuisance")), module)


def _check_subsampling(outline: Outline) -> None:
    if outline.batching is None:
        return
    plate = outline.batching.name
    for site in outline.latents + outline.discrete:
        if plate not in dict(site.plates):
            raise Refused(
                f"Latent site '{site.name}' is outside plate '{plate}', which subsamples, so its "
                "chain would move on part of its data. Make it a numpyro.param, subsample the "
                "plate that holds it, or drop subsample_size."
            )
        if site.scanned:
            raise Refused(f"Site '{site.name}' is subsampled inside scan. Drop subsample_size.")


class _WholeParams(handlers.trace):
    """Records each param before a subsampling plate takes its rows."""

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "param":
            self.trace[msg["name"]] = dict(msg)


@compiled
def initial_params(call: Call, key: jax.Array, rows: jax.Array | None) -> tuple[Params, Params]:
    """The params' initial values, as floats, and their constraints."""
    trace = _WholeParams(Reader(call, {}, {}, rows, draw=None, key=key)).get_trace()
    values = {name: site["value"] for name, site in trace.items()}
    constraints = {
        name: site["kwargs"].get("constraint", dist.constraints.real)
        for name, site in trace.items()
    }
    return as_floats((values, constraints))


def as_floats(tree: Any) -> Any:
    """Cast integers and weak types, either of which would make the step compile twice."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype=jnp.result_type(float)), tree)
