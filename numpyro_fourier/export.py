"""A fit as ArviZ data. ArviZ is imported only when called."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from numpyro_fourier.almond.inference import ALMOND
from numpyro_fourier.almond.model.arguments import whole
from numpyro_fourier.almond.results import datasets, sampling, values
from numpyro_fourier.almond.results.assessment import marginal_at, warn, warn_of_weights
from numpyro_fourier.almond.results.labels import Labels
from numpyro_fourier.almond.state.state import ALMONDRunResult, ALMONDState

_GOAL = 0.1  # nats of error in the total, since it is the terms that are exported


def to_arviz(
    almond: ALMOND,
    result: ALMONDRunResult,
    *args: Any,
    rng_key: jax.Array | None = None,
    num_samples: int = 250,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    init_state: ALMONDState | None = None,
    marginal: bool = True,
    **kwargs: Any,
) -> Any:
    """Draw from a fitted model, and return what the installed ArviZ expects.

    The groups are ``posterior`` (latent and deterministic sites), ``sample_stats``,
    ``posterior_predictive``, ``log_likelihood`` (given the latents, with no factor or penalty),
    ``observed_data`` and ``constant_data``. The last holds the params and, where units are
    independent, each unit's ``log_marginal_likelihood``. A model with no latents has no
    ``posterior``. A "/" in a name becomes ".", and a dimension named like a variable gets "_dim".

    Args:
        almond: The object that made the fit.
        result: What its ``run`` returned.
        *args: The model's arguments, for the same or new data.
        rng_key: A JAX random key. None is a fixed one.
        num_samples: Draws for each chain.
        coords: Labels along dimensions. Plates name the dimensions.
        dims: Names for the dimensions of variables, which override the plates'.
        init_state: A state whose chains to start from.
        marginal: Whether to compute the pointwise marginal log-likelihood.
        **kwargs: The model's keyword arguments.

    Returns:
        An ``xarray.DataTree`` under ArviZ 1, or an ``arviz.InferenceData`` under ArviZ 0.
    """
    num_samples = whole(num_samples, "num_samples")
    key, labels = np.zeros(2, np.uint32) if rng_key is None else rng_key, Labels.of(coords, dims)
    with almond._chains(key, result, args, kwargs, init_state, precise=False) as found:
        chains, mixing, rng = found
        sites = chains.joint.sites
        here = marginal_at(chains, mixing)[0].value(rng, _GOAL) if marginal else None
        pointwise = here.likelihood.pointwise if here else None
        data, known = values.layout(chains).data, datasets.variables(chains, pointwise)
        labels.check(known)
        warn_of_weights(chains)
        source = sampling.conditional(chains, rng)
        groups, _, mixing = values.collect(chains, source, num_samples, rng, everything=True)
        params = datasets.flattened(chains.joint.programs.space.params(chains.theta))
    warn(mixing.complaint, here.complaint if here else None)
    if not (sites.latents or sites.discrete):
        del groups["posterior"], groups["sample_stats"]
    groups["observed_data"], groups["constant_data"] = data, params
    if pointwise is not None:
        groups["constant_data"][datasets.MARGINAL] = pointwise
    masked = [site.name for site in sites.samples if site.masked]
    return datasets.assemble(groups, known, masked, labels)
