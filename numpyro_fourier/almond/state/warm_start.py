"""The paper's first stage: a variational fit that starts both the params and the chains."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO
from numpyro.optim import Adam

from numpyro_fourier.almond.backend import as_key, words
from numpyro_fourier.almond.model.arguments import Call
from numpyro_fourier.almond.model.description import describe
from numpyro_fourier.almond.model.reader import Reader, bijection
from numpyro_fourier.almond.model.sites import Params


class WarmStart(NamedTuple):
    guide: Callable
    loss: Any
    optim: Any
    num_steps: int


def warm_start(
    call: Call, how: WarmStart, rng: np.random.Generator, params: Params, num_chains: int
) -> tuple[Params, Params]:
    """The model's params after SVI, and rows of draws from the guide, unconstrained."""
    svi = SVI(call, lambda: call(how.guide), how.optim or Adam(0.01), how.loss or Trace_ELBO())
    key, sites = as_key(jax.numpy.asarray(words(rng))), describe(call)
    params = jax.tree.map(jax.numpy.asarray, params)
    if how.num_steps:
        forward = call.model.cache.get("forward mode only", False)
        options = {"progress_bar": False, "stable_update": True, "init_params": params}
        fitted = svi.run(key, how.num_steps, forward_mode_differentiation=forward, **options).params
    else:
        fitted = svi.get_params(svi.init(key, init_params=params))

    @jax.jit
    def draw(seed: jax.Array) -> Params:
        trace = handlers.trace(Reader(svi.guide, None, seed, fitted)).get_trace()
        values = {s.name: trace[s.name]["value"] for s in sites.latents if s.name in trace}
        trace = handlers.trace(Reader(call, sites, seed, fitted, given=values)).get_trace()
        return {s.name: bijection(trace[s.name]).inv(trace[s.name]["value"]) for s in sites.latents}

    drawn = jax.tree.map(lambda *x: np.array(x, float), *map(draw, words(rng, num_chains)))
    return {site.name: fitted[site.name] for site in sites.params}, drawn
