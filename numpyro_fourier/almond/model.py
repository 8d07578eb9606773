"""The one place that runs a model under handlers and reads its trace."""

import inspect
import warnings
import zlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to

from numpyro_fourier.almond.arguments import Call
from numpyro_fourier.almond.sites import Batching, Outline, Params, Refused, Term, weighted
from numpyro_fourier.almond.weights import APPLIED_BY_READER

Message = dict[str, Any]
_RECORD = "$almond:"


class Reader(handlers.substitute):
    """Gives a model its params, its latents (held in unconstrained space) and its minibatch.

    Latents named in ``draw`` (None: all) are drawn from their prior instead, as are the elements
    marked in ``unread``. With ``rows=None``
    a subsampling plate is run at full size. ``records`` collects each latent's unconstrained value
    and log Jacobian.
    """

    def __init__(
        self,
        call: Callable,
        params: Params,
        latents: Params,
        rows: jax.Array | None,
        draw: Collection[str] | None = (),
        key: jax.Array | None = None,
        constrained: bool = False,
        unread: Params | None = None,
    ) -> None:
        self.params, self.latents, self.rows, self.draw = params, latents, rows, draw
        self.constrained, self.unread = constrained, unread or {}
        self.key = jax.random.key(0) if key is None else key
        self.plates: dict[str, Batching] = {}
        self.records: dict[str, Any] = {}
        self.undrawable: set[str] = set()
        self.reverse = self.nested = False
        # NumPyro asks for a key whenever it builds a module, used or not.
        super().__init__(handlers.seed(call, self.key), substitute_fn=self._value)

    def __call__(self) -> Any:
        token = APPLIED_BY_READER.set(True)
        try:
            return super().__call__()
        finally:
            APPLIED_BY_READER.reset(token)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            given = inspect.signature(msg["fn"]).bind_partial(*msg["args"]).arguments
            self.reverse, self.nested = given.get("reverse", False), True
        elif msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            size, batch_size = msg["args"]
            self.plates[msg["name"]] = Batching(msg["name"], size, batch_size)
            msg["value"] = jnp.arange(size) if self.rows is None else self.rows
            msg["args"] = (size, len(msg["value"]))
        elif msg["type"] == "deterministic" and _RECORD in msg["name"]:
            self.records[msg["name"].split(_RECORD)[1]] = msg["value"]
        elif msg["type"] == "sample" and msg["value"] is not None:
            msg["value"] = _observation(msg)
            if not (msg.get("_control_flow_done") or msg.get("done")):
                msg["is_observed"] = True  # a value that the model substitutes is as fixed as data
        super().process_message(msg)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            self.nested = False
        elif msg["type"] == "param" and msg["name"] not in self.params:
            # Traced, as in a fit, so that a bad initial value is reported with its site's name.
            msg["value"] = jax.tree.map(lambda x: x + jnp.zeros(()), msg["value"])

    def _value(self, site: Message) -> Any:
        name = site["name"]
        if site["type"] == "param":
            return self.params.get(name)
        if site["type"] != "sample" or site["value"] is not None or site["is_observed"]:
            return None
        if site["fn"].support.is_discrete:
            return None
        time = site["infer"].get("_scan_current_index")
        fn = elementwise(site["fn"]) if time is None else site["fn"]
        try:
            transform = biject_to(fn.support)
        except NotImplementedError:
            raise Refused(
                f"Latent site '{name}' has support {fn.support}, which has no unconstrained form. "
                "Reparameterise it, for example with numpyro.infer.reparam.ProjectedNormalReparam."
            ) from None
        if self.draw is None or name in self.draw:
            z = self._draw(site, transform, time)
        else:
            z = self._now(self.latents[name], time)
            z = transform.inv(z) if self.constrained else z
            if name in self.unread:
                z = jnp.where(
                    self._now(self.unread[name], time), self._draw(site, transform, time), z
                )
        value = transform(z)
        log_det = transform.log_abs_det_jacobian(z, value)
        batch_shape = jnp.shape(value)[: jnp.ndim(value) - fn.event_dim]
        log_det = dist.util.sum_rightmost(log_det, fn.event_dim - transform.codomain.event_dim)
        record = (z, jnp.broadcast_to(log_det, batch_shape))
        if self.nested:  # only sites get out of scan and cond
            numpyro.deterministic(_RECORD + name, record)
        else:
            self.records[name] = record
        return value

    def _now(self, series: jax.Array, time: jax.Array | None) -> jax.Array:
        return series if time is None else series[len(series) - 1 - time if self.reverse else time]

    def _draw(self, site: Message, transform: Any, time: jax.Array | None) -> jax.Array:
        key = jax.random.fold_in(self.key, zlib.crc32(site["name"].encode()))
        key = key if time is None else jax.random.fold_in(key, time)
        fn, sample_shape = site["fn"], site["kwargs"]["sample_shape"]
        try:
            return transform.inv(fn.sample(key, sample_shape))
        except NotImplementedError:
            self.undrawable.add(site["name"])
            return jax.random.normal(key, transform.inverse_shape(fn.shape(sample_shape)))


def _observation(site: Message) -> jax.Array:
    try:
        value = site["value"]
        return jnp.asarray(np.asarray(value) if hasattr(value, "isna") else value)
    except TypeError as error:
        raise TypeError(
            f"The data of site '{site['name']}' are not numbers. Convert them first, for example "
            "with pandas.to_numeric."
        ) from error


def elementwise(fn: dist.Distribution) -> dist.Distribution:
    """Undo a ``to_event`` that stands in for a plate, so that its elements can be told apart."""
    while isinstance(fn, dist.Independent) and not fn.batch_shape:
        fn = fn.base_dist
    return fn


def unmasked(fn: dist.Distribution) -> dist.Distribution:
    """The distribution under any masks, or ``fn`` itself if it has none."""
    inner = fn
    while isinstance(inner, dist.ExpandedDistribution | dist.Independent):
        inner = inner.base_dist
    return unmasked(inner.base_dist) if isinstance(inner, dist.MaskedDistribution) else fn


def site_distribution(site: Message) -> dist.Distribution:
    return site["fn"] if "_scan_current_index" in site["infer"] else elementwise(site["fn"])


def user_scale(site: Message, batching: Batching | None) -> Any:
    """A site's scale without the factor for subsampling, which must not temper a chain."""
    scale = 1.0 if site["scale"] is None else site["scale"]
    for frame in site["cond_indep_stack"]:
        if batching and frame.name == batching.name:
            scale = scale / (batching.size / frame.size)
    return scale


def site_term(site: Message, batching: Batching | None) -> Term:
    log_prob = site_distribution(site).log_prob(site["value"]) * user_scale(site, batching)
    weight = site["infer"].get("frequency_weights")
    return Term(log_prob, None if weight is None else jnp.broadcast_to(weight, log_prob.shape))


class Reading(NamedTuple):
    terms: dict[str, Term]
    latents: Params  # in unconstrained space
    priors: Params  # the density that each drawable latent is drawn from, in that space
    trace: dict[str, Message]


def read(
    call: Call,
    outline: Outline,
    params: Params,
    latents: Params,
    rows: jax.Array | None,
    draw: Collection[str] = (),
    key: jax.Array | None = None,
    masked_jacobians: bool = True,
) -> Reading:
    """Run the model once and return each element of its log density in unconstrained space."""
    reader = Reader(call, params, latents, rows, draw, key)
    if outline.discrete:
        from numpyro_fourier.almond.enumeration import summed_terms

        if draw:  # with the discrete latents drawn as well, and then forgotten
            reader()
            reader = Reader(call, params, {n: z for n, (z, _) in reader.records.items()}, rows)
        terms, priors, trace = summed_terms(reader, outline)
    else:
        trace = handlers.trace(reader).get_trace()
        terms = {s.name: site_term(trace[s.name], outline.batching) for s in outline.sites}
        priors = {}
    for site in outline.latents:
        log_det = reader.records[site.name][1]
        if masked_jacobians or not site.masked:
            term = terms[site.name]
            terms[site.name] = term._replace(log_prob=term.log_prob + log_det)
        if site.drawable:
            message = trace[site.name]
            if site.name not in priors:
                priors[site.name] = site_distribution(message).log_prob(message["value"])
            priors[site.name] += log_det
    drawn = {site.name: reader.records[site.name][0] for site in outline.latents}
    return Reading(terms, drawn, priors, trace)


def site_values(
    call: Call, outline: Outline, params: Params, latents: Params, unread: Params, key: jax.Array
) -> dict[str, Message]:
    """The full-size trace at these latents, with discrete latents drawn from their posterior."""
    key, discrete_key = jax.random.split(key)
    model: Callable = Reader(call, params, latents, None, key=key, unread=unread)
    if outline.discrete:
        from numpyro_fourier.almond.enumeration import draw_discrete

        values = draw_discrete(Reader(call, params, latents, None), outline, discrete_key)
        model = handlers.substitute(model, data=values)
    trace = handlers.trace(model).get_trace()
    return {name: site for name, site in trace.items() if _RECORD not in name}


def _sample(fn: dist.Distribution, key: jax.Array) -> jax.Array:
    base = fn.base_dist if isinstance(fn, dist.ExpandedDistribution) else fn
    if type(base) in (dist.BinomialProbs, dist.BinomialLogits):
        # NumPyro draws these one element at a time, several times slower under JAX 0.10.
        return jax.random.binomial(key, base.total_count, base.probs, fn.shape()).astype(int)
    return fn.sample(key)


def predict(call: Call, outline: Outline, params: Params, values: Params, key: jax.Array) -> Params:
    """Fresh data at every observed site, given the latents' constrained ``values``."""
    observed = [site.name for site in outline.sites if site.kind == "observed"]
    skipped: list[str] = []

    def fresh(site: Message) -> jax.Array | None:
        if site["type"] != "sample" or site["name"] not in observed:
            return None
        fn = site["fn"]
        batch_shape = jnp.shape(site["value"])[: jnp.ndim(site["value"]) - fn.event_dim]
        fn = fn.expand(jnp.broadcast_shapes(fn.batch_shape, batch_shape))
        site_key = jax.random.fold_in(key, observed.index(site["name"]))
        site_key = jax.random.fold_in(site_key, site["infer"].get("_scan_current_index", 0))
        try:
            return _sample(fn, site_key)
        except (NotImplementedError, TypeError, ValueError) as error:
            skipped.append(site["name"])
            warnings.warn(
                f"Site '{site['name']}' cannot be sampled ({error!r}), so it has no posterior "
                "predictive draws.",
                stacklevel=1,
            )
            return None

    model = handlers.substitute(handlers.substitute(call, data=values), substitute_fn=fresh)
    reader = Reader(model, params, {}, None)
    trace = handlers.trace(reader).get_trace()
    return {name: trace[name]["value"] for name in observed if name not in skipped}


def observations(trace: dict[str, Message], outline: Outline) -> dict[str, tuple[Any, jax.Array]]:
    """Each observed site's data, and their log density given the latents."""
    found = {}
    for site in outline.sites:
        if site.kind == "observed":
            log_prob, weight = site_term(trace[site.name], outline.batching)
            log_prob = log_prob if weight is None else weighted(weight, log_prob)
            found[site.name] = (trace[site.name]["value"], log_prob)
    return found


def plate_axes(site: Message) -> dict[int, str]:
    """The plate along each axis of a site's value. A deterministic site's are told by size."""
    frames = site.get("cond_indep_stack", ())
    if site["type"] not in ("sample", "deterministic") or not hasattr(site["value"], "shape"):
        return {}
    shape = site["value"].shape
    for event_dim in [site["fn"].event_dim] if site["type"] == "sample" else range(len(shape)):
        axes = {len(shape) - event_dim + frame.dim: frame for frame in frames}
        if all(axis >= 0 and shape[axis] == frame.size for axis, frame in axes.items()):
            return {axis: frame.name for axis, frame in axes.items()}
    return {}
