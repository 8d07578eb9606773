"""The paper's first stage: a variational fit that starts both the params and the chains."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO
from numpyro.optim import Adam

from numpyro_fourier.almond.arguments import Call
from numpyro_fourier.almond.model import Reader
from numpyro_fourier.almond.sites import Outline, Params


def warm_start(
    call: Call,
    outline: Outline,
    seed: np.ndarray,
    params: Params,
    guide: Callable,
    loss: Any,
    optim: Any,
    num_steps: int,
    num_chains: int,
    **run_kwargs: Any,
) -> tuple[Params, list[Params]]:
    """The model's params after SVI, and a draw from the guide for each chain, unconstrained."""
    svi = SVI(call, lambda: call(guide), optim or Adam(0.01), loss or Trace_ELBO())
    fit_key, draw_key = jax.random.split(jax.numpy.asarray(seed))
    if num_steps:
        options = {"progress_bar": False, "stable_update": True, **run_kwargs}
        fitted = svi.run(fit_key, num_steps, init_params=params, **options).params
    else:
        fitted = svi.get_params(svi.init(fit_key, init_params=params))

    @jax.jit
    def draw(key: jax.Array) -> Params:
        trace = handlers.trace(Reader(svi.guide, fitted, {}, None, None, key)).get_trace()
        values = {
            site.name: trace[site.name]["value"] for site in outline.latents if site.name in trace
        }
        others = [site.name for site in outline.latents if site.name not in values]
        reader = Reader(call, fitted, values, None, others, key, constrained=True)
        reader()
        return {name: z for name, (z, _) in reader.records.items()}

    drawn = [jax.device_get(draw(key)) for key in jax.random.split(draw_key, num_chains)]
    return {site.name: fitted[site.name] for site in outline.params}, drawn
