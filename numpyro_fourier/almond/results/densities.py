"""The distribution at a site of a fitted model, and the uncertainty in its density."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers

from numpyro_fourier.almond.model.compilation import jitted, to_model
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.reader import Reader
from numpyro_fourier.almond.model.sites import Params


def _at_site(programs: Programs, params: Params, seed: jax.Array, *, site: str) -> Any:
    # The site's own draw takes long to trace, and only in a scan can its distribution read that.
    own = (s for s in programs.sites.latents if s.name == site and not s.scanned)
    latents = {s.name: jnp.zeros(s.shape + s.event) for s in own}
    reader = Reader(programs.call, programs.sites, seed, params, latents, rows=programs.rows)
    found = handlers.trace(reader).get_trace()[site]["fn"]
    wrappers = dist.ExpandedDistribution | dist.MaskedDistribution
    while isinstance(found, wrappers) or getattr(found, "describes_rows", False):
        found = found.base_dist
    return found


def distribution(programs: Programs, params: Params, site: str) -> Any:
    names = [s.name for s in programs.sites.samples if s.kind not in ("factor", "penalty")]
    site = f"{site}_observed" if f"{site}_observed" in names else site  # as obs_mask names it
    if site not in names:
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


def _roots(
    programs: Programs, theta: jax.Array, basis: jax.Array, grid: jax.Array, *, site: str
) -> Any:
    def root(theta: jax.Array) -> jax.Array:
        found = distribution(
            programs, programs.space.constrain(programs.space.unravel(theta)), site
        )
        if found.shape() or found.is_discrete:
            raise ValueError(
                f"A band is for one continuous scalar distribution, and site '{site}' has a "
                f"{type(found).__name__} of shape {found.shape()}. Write it as a shift and a "
                "scale of one shared distribution, and name that site."
            )
        inside = found.support(grid)
        safe = jnp.where(inside, grid, found.support.feasible_like(grid))
        return jnp.where(inside, jnp.exp(found.log_prob(safe) / 2), 0.0)

    return jax.vmap(lambda x: jax.jvp(root, (theta,), (x,)), out_axes=(None, 0))(basis.T)


def band(
    programs: Programs,
    theta: np.ndarray,
    basis: np.ndarray,
    covariances: list[np.ndarray],
    site: str,
    grid: np.ndarray,
    reach: float,
) -> tuple[np.ndarray, np.ndarray]:
    """With the square root of the density taken as linear in the params.

    The base and the low frequencies trade off along a curved ridge, which draws of the params
    themselves would leave. The square root keeps the band positive, and open at a near-zero.
    """
    inputs = jax.tree.map(to_model, (theta, basis, grid))
    root, slopes = map(
        np.asarray, jitted(programs.call.model.cache, _roots, site=site)(programs, *inputs)
    )
    slopes = np.nan_to_num(slopes)
    error = np.sqrt(np.max([(slopes * (x @ slopes)).sum(0) for x in covariances], axis=0))
    return np.maximum(root - reach * error, 0.0) ** 2, (root + reach * error) ** 2
