"""A fit as ArviZ data. ArviZ is imported only when called."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from numpyro_fourier.almond.arguments import compiled
from numpyro_fourier.almond.evidence import marginal_likelihood
from numpyro_fourier.almond.inference import ALMOND, whole
from numpyro_fourier.almond.model import observations, plate_axes, predict
from numpyro_fourier.almond.posterior import Block, Posterior, each_draw, trace_at
from numpyro_fourier.almond.sites import Params, constrain
from numpyro_fourier.almond.state import ALMONDRunResult, ALMONDState
from numpyro_fourier.almond.target import Target

MARGINAL = "log_marginal_likelihood"


@compiled
def _groups(target: Target, theta: Params, block: Block, key: jax.Array) -> dict[str, Params]:
    outline, params = target.outline, constrain(target.constraints, theta)

    def one_draw(z: jax.Array, key: jax.Array) -> dict[str, Params]:
        trace, values = trace_at(target, theta, z, key)
        return {
            "posterior": values,
            "log_likelihood": {name: x[1] for name, x in observations(trace, outline).items()},
            "sample_stats": {"lp": target.parts(theta, z).total},
        }

    def fresh_data(draw: tuple[Params, jax.Array]) -> Params:
        return predict(target.call, outline, params, *draw)

    trace_key, predict_key = jax.random.split(key)
    groups = each_draw(one_draw, block, trace_key)
    groups["sample_stats"]["acceptance_rate"] = block.acceptance
    latents = {s.name: groups["posterior"][s.name] for s in outline.latents + outline.discrete}
    # Under vmap and JAX 0.10, NumPyro's binomial sampler can loop for ever. The likely cause, two
    # copies of the loop's test that round differently, could strike any rejection sampler.
    draws = latents, jax.random.split(predict_key, block.acceptance.shape)
    groups["posterior_predictive"] = jax.lax.map(lambda row: jax.lax.map(fresh_data, row), draws)
    return groups


def _fixed(posterior: Posterior) -> tuple[Params, Params, dict[str, dict[int, str]]]:
    """The data, the params, and which axes of each site are plates."""
    axes: dict[str, dict[int, str]] = {}

    def read(target: Target, theta: Params, z: jax.Array) -> tuple[Params, Params]:
        trace, _ = trace_at(target, theta, z, jax.random.key(0))
        axes.update({name: plate_axes(site) for name, site in trace.items()})
        data = {name: x[0] for name, x in observations(trace, target.outline).items()}
        return data, constrain(target.constraints, theta)

    found = jax.jit(read)(posterior.target, posterior.theta, posterior.position[0])
    data, params = jax.device_get(found)
    return data, params, axes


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
    rng_key = jax.random.key(0) if rng_key is None else rng_key
    posterior = almond._posterior_of_result(rng_key, result, args, kwargs, init_state)
    groups = posterior.collect(_groups, num_samples)
    outline = posterior.outline
    if not (outline.latents or outline.discrete):
        del groups["posterior"], groups["sample_stats"]
    groups["observed_data"], params, axes = _fixed(posterior)
    groups["constant_data"] = {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree_util.tree_leaves_with_path(params)
    }
    if marginal and (pointwise := marginal_likelihood(posterior, goal=0.1).pointwise) is not None:
        groups["constant_data"][MARGINAL] = pointwise
        plates = (
            name
            for site in outline.latents or outline.sites
            for name, axis in site.plates
            if site.shape[axis] == math.prod(site.shape) == len(pointwise)
        )
        axes[MARGINAL] = {0: next(plates, "unit")}
    masked = [site.name for site in outline.sites if site.masked]
    return _assemble(groups, axes, masked, dict(coords or {}), dict(dims or {}))


def _assemble(
    groups: dict[str, Params], axes: dict, masked: list[str], coords: dict, dims: dict
) -> Any:
    import arviz
    import xarray

    def variable(name: str) -> str:
        name = name.replace("/", ".")
        return f"{name}_value" if name in ("chain", "draw") else name

    taken = {"chain", "draw", *(variable(name) for group in groups.values() for name in group)}

    def dimension(name: str) -> str:
        name = name.replace("/", ".")
        return f"{name}_dim" if name in taken else name

    labels = {dimension(name): np.asarray(values) for name, values in coords.items()}
    datasets = {}
    for group, values in groups.items():
        lead = () if group in ("observed_data", "constant_data") else ("chain", "draw")
        arrays = {}
        for name, value in values.items():
            own = {} if group == "sample_stats" else axes.get(name, {})
            own = {**own, **dict(enumerate(dims.get(name, ())))}
            names = [
                dimension(own.get(axis, f"{name}_dim_{axis}"))
                for axis in range(np.ndim(value) - len(lead))
            ]
            sizes = dict(zip([*lead, *names], np.shape(value), strict=True))
            ticks = {dim: labels.get(dim, np.arange(size)) for dim, size in sizes.items()}
            array = xarray.DataArray(np.asarray(value), ticks, list(sizes))
            if group == "log_likelihood" and name in masked and len(names) == 1:
                # A masked row is no observation, and its constant zero would stop az.loo.
                array = array[:, :, (value != 0).any((0, 1))].rename({names[0]: f"{name}_unmasked"})
            arrays[variable(name)] = array
        if arrays:
            datasets[group] = xarray.Dataset(arrays, attrs={"inference_library": "numpyro_fourier"})
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)
