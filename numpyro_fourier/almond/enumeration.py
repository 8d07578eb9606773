"""Discrete latents, summed out with funsor. Imported only for models that have them."""

from collections.abc import Callable

import funsor
import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.contrib import funsor as enumerated
from numpyro.primitives import Messenger

from numpyro_fourier.almond.model import Message, site_term, unmasked, user_scale
from numpyro_fourier.almond.sites import Outline, Params, Refused, Site, Term, weighted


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


def _first_free_dim(outline: Outline) -> int:
    dims = [len(s.shape) - s.scanned for s in outline.sites if s.plates]
    return -1 - max(dims, default=0)


def _marked(model: Callable) -> Callable:
    # The seed handler only supplies keys, so marking may come after it.
    return _Unmask(enumerated.config_enumerate(model))


def summed_terms(model: Callable, outline: Outline) -> tuple[dict[str, Term], Params, dict]:
    """The terms, the priors of the sites involved, and the trace.

    All that involves a discrete latent is filed under the first of them, and is zero elsewhere.
    """
    model = enumerated.enum(_marked(model), _first_free_dim(outline))
    first = outline.discrete[0]
    if any(site.scanned for site in outline.discrete):
        return _summed_over_time(model, outline)
    discrete = frozenset(site.name for site in outline.discrete)
    with enumerated.plate_to_enum_plate():
        trace = enumerated.trace(model).get_trace()
    terms, involved = {}, []
    for site in outline.sites:
        message = trace[site.name]
        if discrete & set(message["infer"]["dim_to_name"].values()):
            involved.append(site)
            terms[site.name] = Term(jnp.zeros(_shape(site, message)), _counts(site, message))
        else:
            terms[site.name] = site_term(message, outline.batching)

    # Plates around every discrete latent hold independent sums, and are kept.
    kept = set.intersection(*(set(dict(site.plates)) for site in involved))
    plates = frozenset(name for site in involved for name, _ in site.plates) - kept
    dims = {name: axis - len(first.shape) for name, axis in first.plates if name in kept}
    like = terms[first.name].log_prob
    counted = [site for site in outline.discrete if site.weighted]
    if counted and not (first.weighted and set(dict(first.plates)) == kept):
        raise Refused(
            f"Discrete latent '{counted[0].name}' has frequency weights, but its plate does not "
            "hold every discrete latent. Put them all in that plate, or repeat the rows."
        )

    def sum_out(log_probs: Params) -> jax.Array:
        factors = [
            funsor.to_funsor(x, funsor.Real, trace[name]["infer"]["dim_to_name"])
            for name, x in log_probs.items()
        ]
        ops = (funsor.ops.logaddexp, funsor.ops.add)
        total = funsor.sum_product.sum_product(*ops, factors, discrete | plates, plates)
        total = funsor.to_data(total, name_to_dim=dims)
        # Spread evenly over the site's other plates, so that the term has the site's shape.
        return jnp.broadcast_to(total, like.shape) * (jnp.size(total) / like.size)

    plain = {s.name: trace[s.name]["fn"].log_prob(trace[s.name]["value"]) for s in involved}
    scaled = {s.name: _scaled(s, plain[s.name], trace[s.name], outline) for s in involved}
    terms[first.name] = terms[first.name]._replace(log_prob=sum_out(scaled))
    hidden = [site.name for site in involved if site.kind in ("latent", "discrete")]
    priors = {name: jnp.zeros_like(terms[name].log_prob) for name in hidden}
    priors[first.name] = sum_out({name: plain[name] for name in hidden})
    return terms, priors, trace


def _shape(site: Site, message: Message) -> tuple[int, ...]:
    sizes = {frame.name: frame.size for frame in message["cond_indep_stack"]}
    axes = {axis: sizes[name] for name, axis in site.plates}
    return tuple(axes.get(axis, size) for axis, size in enumerate(site.shape))


def _counts(site: Site, message: Message) -> jax.Array | None:
    if not site.weighted:
        return None
    return jnp.broadcast_to(message["infer"]["frequency_weights"], _shape(site, message))


def _scaled(site: Site, log_prob: jax.Array, message: Message, outline: Outline) -> jax.Array:
    in_plates = [axis for _, axis in site.plates]
    if any(size > 1 and axis not in in_plates for axis, size in enumerate(site.shape)):
        raise Refused(
            f"Site '{site.name}' involves a discrete latent and has a batch axis that no plate "
            "declares. Put it in a numpyro.plate."
        )
    log_prob = log_prob * user_scale(message, outline.batching)
    if outline.discrete[0].weighted and not site.weighted:
        raise Refused(
            f"Site '{site.name}' depends on '{outline.discrete[0].name}', which has frequency "
            "weights. Put both under the same frequency_weights."
        )
    if site.weighted and not outline.discrete[0].weighted:
        log_prob = weighted(message["infer"]["frequency_weights"], log_prob)
    return log_prob


def _summed_over_time(model: Callable, outline: Outline) -> tuple[dict[str, Term], Params, dict]:
    """Hidden Markov models, whose forward algorithm NumPyro offers only as a total."""
    for site in outline.sites:
        if site.weighted or (site.scanned and site.kind == "latent"):
            raise Refused(
                f"Site '{site.name}' is weighted, or a continuous latent inside scan, in a model "
                "whose scan has discrete latents. Sum those out by hand, or move the site."
            )
    apart = [site.name for site in outline.sites if site.kind == "penalty"]
    total, trace = enumerated.log_density(_Silence(model, apart), (), {}, {})
    terms = {site.name: Term(jnp.zeros(site.shape)) for site in outline.sites}
    for name in apart:
        terms[name] = Term(unmasked(trace[name]["fn"]).log_prob(trace[name]["value"]))
    first = outline.discrete[0]
    terms[first.name] = Term(jnp.full(first.shape, total / terms[first.name].log_prob.size))
    return terms, {}, trace


def draw_discrete(model: Callable, outline: Outline, key: jax.Array) -> dict[str, jax.Array]:
    """One joint draw of the discrete latents, given the data and the other latents."""
    # Inside infer_discrete the model runs twice: to sum, and then with the drawn values.
    drawn = enumerated.infer_discrete(_marked(model), _first_free_dim(outline), rng_key=key)
    trace = handlers.trace(drawn).get_trace()
    return {site.name: trace[site.name]["value"].reshape(site.shape) for site in outline.discrete}
