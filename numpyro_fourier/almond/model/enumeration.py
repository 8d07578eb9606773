"""Discrete latents, summed out with funsor. Imported only for models that have them."""

import math
from collections.abc import Callable

import funsor
import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.contrib import funsor as enumerated
from numpyro.primitives import Messenger

from numpyro_fourier.almond.model.reader import (
    Message,
    scaled,
    site_distribution,
    site_scale,
    unmasked,
)
from numpyro_fourier.almond.model.sites import Params, Refused, Site, Sites

_PREVIOUS = "_PREV_"  # NumPyro's prefix for a site of the step before


class _Unmask(Messenger):
    """A masked discrete latent must still sum to one, not to its number of values."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["infer"].get("enumerate") == "parallel":
            if unmasked(msg["fn"]) is not msg["fn"]:
                msg["fn"] = unmasked(msg["fn"]).expand(msg["fn"].batch_shape)


class _Silence(Messenger):
    def __init__(self, fn: Callable, names: list[str]) -> None:
        self.names = names
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] in self.names:
            msg["fn"] = msg["fn"].mask(False)


def _first_free_dim(sites: Sites) -> int:
    return -1 - max((len(s.shape) - s.scanned for s in sites.samples if s.plates), default=0)


def _marked(model: Callable) -> Callable:
    # The seed handler only supplies keys, so marking may come after it.
    return _Unmask(enumerated.config_enumerate(model))


def _factor(log_prob: jax.Array, site: Message) -> funsor.Funsor:
    return funsor.to_funsor(log_prob, funsor.Real, site["infer"]["dim_to_name"])


def summed_terms(model: Callable, sites: Sites) -> tuple[Params, Params, dict[str, Message]]:
    """The scaled terms, the unscaled priors of the sites involved, and the trace.

    All that involves a discrete latent is filed under the first of them, and is zero elsewhere.
    """
    model = enumerated.enum(_marked(model), _first_free_dim(sites))
    first = sites.discrete[0]
    if any(site.scanned for site in sites.discrete):
        return _summed_over_time(model, sites)
    discrete = frozenset(site.name for site in sites.discrete)
    with enumerated.plate_to_enum_plate():
        trace = enumerated.trace(model).get_trace()
    terms, involved = {}, []
    for site in sites.samples:
        message = trace[site.name]
        if discrete & set(message["infer"]["dim_to_name"].values()):
            involved.append(site)
            terms[site.name] = jnp.zeros(term_shape(site, message))
        else:
            log_prob = site_distribution(message).log_prob(message["value"])
            terms[site.name] = scaled(log_prob, site_scale(message))

    # Plates around every discrete latent hold independent sums, and are kept.
    kept = set.intersection(*(set(dict(site.plates)) for site in involved))
    plates = frozenset(name for site in involved for name, _ in site.plates) - kept
    dims = {name: axis - len(first.shape) for name, axis in first.plates if name in kept}
    like, weight = terms[first.name], site_scale(trace[first.name])
    for site in sites.discrete:
        scale = site_scale(trace[site.name])
        varies = scale is not None and scale.ndim > 0
        if (scale is None) != (weight is None) or (varies and set(dict(site.plates)) != kept):
            raise Refused(
                f"Discrete latent '{(first if scale is None else site).name}' has frequency "
                "weights or a scale, but not around every discrete latent in one plate. Put them "
                "all in that plate, or repeat the rows."
            )

    def sum_out(log_probs: Params) -> jax.Array:
        factors = [_factor(x, trace[name]) for name, x in log_probs.items()]
        ops = (funsor.ops.logaddexp, funsor.ops.add)
        total = funsor.sum_product.sum_product(*ops, factors, discrete | plates, plates)
        total = funsor.to_data(total, name_to_dim=dims)
        # Spread evenly over the site's other plates, so that the term has the site's shape.
        return jnp.broadcast_to(total, like.shape) * (jnp.size(total) / like.size)

    plain = {s.name: trace[s.name]["fn"].log_prob(trace[s.name]["value"]) for s in involved}
    inside = {s.name: _within_sum(s, plain[s.name], trace[s.name], weight) for s in involved}
    terms[first.name] = scaled(sum_out(inside), weight)
    hidden = [site.name for site in involved if site.kind in ("latent", "discrete")]
    priors = {name: jnp.zeros_like(terms[name]) for name in hidden}
    priors[first.name] = sum_out({name: plain[name] for name in hidden})
    return terms, priors, trace


def term_shape(site: Site, message: Message) -> tuple[int, ...]:
    """A site's shape on this minibatch, without the axes that enumeration adds."""
    sizes = {frame.name: frame.size for frame in message["cond_indep_stack"]}
    axes = {axis: sizes[name] for name, axis in site.plates}
    return tuple(axes.get(axis, size) for axis, size in enumerate(site.shape))


def _within_sum(
    site: Site, log_prob: jax.Array, message: Message, weight: jax.Array | None
) -> jax.Array:
    """A term without the weight of its discrete latents, which multiplies the sum as a whole."""
    in_plates = [axis for _, axis in site.plates]
    if any(size > 1 and axis not in in_plates for axis, size in enumerate(site.shape)):
        raise Refused(
            f"Site '{site.name}' involves a discrete latent and has a batch axis that no plate "
            "declares. Put it in a numpyro.plate."
        )
    scale = site_scale(message)
    if weight is None:
        return scaled(log_prob, scale)
    if scale is None:
        raise Refused(
            f"Site '{site.name}' depends on a discrete latent that has frequency weights or a "
            "scale. Put both under the same handler."
        )
    return log_prob * (scale / weight)


def _summed_over_time(model: Callable, sites: Sites) -> tuple[Params, Params, dict[str, Message]]:
    """Hidden Markov models, whose forward algorithm NumPyro offers only as a total."""
    for site in sites.samples:
        if site.kind in ("latent", "discrete") and site.scaled:
            raise Refused(
                f"Latent site '{site.name}' is weighted or scaled, in a model whose scan has "
                "discrete latents. Repeat the rows, or drop the scale."
            )
        if site.scanned and site.kind == "latent":
            raise Refused(
                f"Site '{site.name}' is a continuous latent inside a scan that has discrete "
                "latents. Sum those out by hand, or move the site."
            )
    apart = [site.name for site in sites.of_kind("penalty")]
    total, trace = enumerated.log_density(_Silence(model, apart), (), {}, {})
    terms = {site.name: jnp.zeros(site.shape) for site in sites.samples}
    for name in apart:
        terms[name] = unmasked(trace[name]["fn"]).log_prob(trace[name]["value"])
    first = sites.discrete[0]
    terms[first.name] = jnp.full(first.shape, total / math.prod(first.shape))
    return terms, {}, trace


class _PerUnit(Messenger):
    """Weights repeat a unit, and must not sharpen the posterior of its discrete latents."""

    def __init__(self, fn: Callable, first: str) -> None:
        self.first = first
        self.weight: jax.Array | None = None
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and (scale := site_scale(msg)) is not None:
            self.weight = scale if msg["name"] == self.first else self.weight
            if self.weight is not None and jnp.shape(self.weight) in ((), scale.shape):
                msg["scale"] = scale / self.weight


def draw_discrete(model: Callable, sites: Sites, key: jax.Array) -> Params:
    """One joint draw of the discrete latents, given the data and the other latents."""
    if any(site.scanned for site in sites.discrete):
        return _draw_states(model, sites, key)
    model = _PerUnit(_marked(model), sites.discrete[0].name)
    # Inside infer_discrete the model runs twice: to sum, and then with the drawn values.
    drawn = enumerated.infer_discrete(model, _first_free_dim(sites), rng_key=key)
    trace = handlers.trace(drawn).get_trace()
    return {site.name: trace[site.name]["value"].reshape(site.shape) for site in sites.discrete}


def _draw_states(model: Callable, sites: Sites, key: jax.Array) -> Params:
    """A path of a hidden Markov model, by filtering forwards and sampling backwards."""
    with enumerated.plate_to_enum_plate():
        trace = enumerated.trace(
            enumerated.enum(_marked(model), _first_free_dim(sites))
        ).get_trace()
    names, first = [site.name for site in sites.discrete], sites.discrete[0]
    plates = [name for name, _ in sorted(first.plates, key=lambda plate: plate[1])]
    before = [_PREVIOUS + name for name in names]
    start = step = funsor.Number(0.0)
    for name, site in trace.items():
        if site["type"] == "sample" and {*names, *before} & {
            *site["infer"]["dim_to_name"].values()
        }:
            factor = _factor(scaled(site["fn"].log_prob(site["value"]), site_scale(site)), site)
            inner = {frame.name for frame in site["cond_indep_stack"]} - set(plates)
            factor = factor.reduce(funsor.ops.add, inner & set(factor.inputs))
            start, step = (start + factor, step) if _PREVIOUS in name else (start, step + factor)
    times = [name for name in step.inputs if name not in (*plates, *before, *names)]
    alike = all(site.scanned and site.shape == first.shape for site in sites.discrete)
    if not alike or len(times) != 1 or not set(start.inputs) <= {*plates, *before}:
        raise Refused(
            f"The states of '{first.name}' cannot be drawn. That needs every discrete latent in "
            "one scan of history 1, under the same plates. Merge them into one state."
        )
    sizes = [step.inputs[name].size for name in names]
    count, rows = math.prod(sizes), [step.inputs[n].size if n in step.inputs else 1 for n in plates]

    def table(factor: funsor.Funsor, order: list[str], shape: list[int]) -> jax.Array:
        dims = {name: k - len(order) for k, name in enumerate(order)}
        return jnp.broadcast_to(funsor.to_data(factor, name_to_dim=dims), shape)

    belief = table(start, plates + before, rows + sizes).reshape(-1, count)
    length = step.inputs[times[0]].size
    moves = table(step, times + plates + before + names, [length, *rows, *sizes, *sizes])

    def forwards(belief: jax.Array, move: jax.Array) -> tuple[jax.Array, jax.Array]:
        pairs = belief[..., None] + move
        return jax.nn.log_softmax(jax.nn.logsumexp(pairs, 1)), pairs

    def backwards(state: jax.Array, inputs: tuple) -> tuple[jax.Array, jax.Array]:
        logits = jnp.take_along_axis(inputs[0], state[:, None, None], 2)[..., 0]
        return jax.random.categorical(inputs[1], logits), state

    belief, pairs = jax.lax.scan(forwards, belief, moves.reshape(length, -1, count, count))
    keys = jax.random.split(key, length + 1)
    last = jax.random.categorical(keys[0], belief)
    earliest, path = jax.lax.scan(backwards, last, (pairs, keys[1:]), reverse=True)
    states = jnp.unravel_index(jnp.concatenate([earliest[None], path]), sizes)
    return {name: state.reshape(first.shape) for name, state in zip(names, states, strict=True)}
