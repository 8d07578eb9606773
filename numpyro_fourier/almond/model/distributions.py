"""The distribution at a site of a model, where the params alone give it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.distributions.transforms import AffineTransform, LowerCholeskyAffine

from numpyro_fourier.almond.model.compilation import jitted
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.reader import Reader
from numpyro_fourier.almond.model.sites import Params


def _at_site(programs: Programs, params: Params, seed: jax.Array, *, site: str) -> Any:
    # The site's own draw takes long to trace, and only in a scan can its distribution read that.
    name = programs.sites.sampled(site)
    own = (s for s in programs.sites.latents if s.name == name and not s.scanned)
    latents = {s.name: jnp.zeros(s.shape + s.event) for s in own}
    reader = Reader(programs.call, programs.sites, seed, params, latents, rows=programs.rows)
    message = handlers.trace(reader).get_trace()[name]
    found = message["fn"]
    wrappers = dist.ExpandedDistribution | dist.MaskedDistribution
    while isinstance(found, wrappers) or getattr(found, "describes_rows", False):
        found = found.base_dist
    if isinstance(found, dist.Independent) and type(found.base_dist) is dist.ExpandedDistribution:
        inner, axes = found.base_dist.base_dist, found.reinterpreted_batch_ndims
        if len(inner.batch_shape) <= axes:  # a plate has gone inside the event
            found = inner.expand(found.event_shape[:axes]).to_event(axes)
    if name != f"{site}_decentered":
        return found
    if (scale := message["infer"].get("effects_scale")) is None:
        raise ValueError(f"Site '{site}' is reparameterised. Name '{name}' instead.")
    if found.event_dim:
        root = scale if scale.ndim > 1 else jnp.diag(scale)
        return dist.TransformedDistribution(found, LowerCholeskyAffine(0 * root[0], root))
    return dist.TransformedDistribution(found, AffineTransform(0.0, scale))


def distribution(programs: Programs, params: Params, site: str) -> Any:
    names = [s.name for s in programs.sites.samples if s.kind not in ("factor", "penalty")]
    if programs.sites.sampled(site) not in names:
        raise ValueError(f"The model has no sample site '{site}'. Name one of {names}.")
    if missing := [x.name for x in programs.space.sites if x.name not in params]:
        raise ValueError(f"`params` lacks {missing}. Pass a value for every param of the model.")
    read = jitted(programs.call.model.cache, _at_site, site=site)
    inputs = (programs, {x.name: params[x.name] for x in programs.space.sites}, programs.seed)
    jaxpr = read.trace(*inputs).jaxpr.jaxpr
    if dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]:  # the seed is read
        raise ValueError(
            f"The distribution at '{site}' depends on latents, so the params alone do not give it. "
            "Name the site of the prior, or use predict."
        )
    return read(*inputs)
