"""Draws as ArviZ data. ArviZ is imported only when called."""

import datetime
import math
from typing import Any

import jax
import numpy as np

import numpyro_fourier
from numpyro_fourier.almond.mcmc.draws import Chains
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.results import values
from numpyro_fourier.almond.results.labels import Labels

MARGINAL = "log_marginal_likelihood"
_BY_ROW = ("log_likelihood", "observed_data", "posterior_predictive")


def flattened(params: Params) -> Params:
    leaves = jax.tree_util.tree_leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def variables(chains: Chains, pointwise: np.ndarray | None) -> dict:
    """The shape and plates of all that an export can hold."""
    found, sites = values.variables(chains), chains.joint.sites
    params = flattened(chains.joint.programs.space.params(chains.theta))
    found = {**found, **{name: (x.shape, {}) for name, x in params.items()}}
    if pointwise is not None:
        plates = (
            name
            for site in sites.latents or sites.samples
            for name, axis in site.plates
            if site.shape[axis] == math.prod(site.shape) == len(pointwise)
        )
        found[MARGINAL] = (pointwise.shape, {0: next(plates, "unit")})
    return found


def assemble(
    groups: dict[str, Params], known: dict, masked: list[str], labels: Labels, **attrs: str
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

    def labelled(group: str, name: str, value: np.ndarray) -> Any:
        lead = [] if group in ("observed_data", "constant_data") else ["chain", "draw"]
        shape, plates = value.shape[len(lead) :], known.get(name, ((), {}))[1]
        if group in _BY_ROW and name in masked:  # data may be shared along an axis of the mask
            rows = groups["log_likelihood"][name].shape[2:]
            shape = rows + shape[len(rows) :]
            value = np.broadcast_to(value, value.shape[: len(lead)] + shape)
        # The log-likelihood has no event axes, so the user's dims may be too many for it.
        own = labels._replace(dims={name: labels.dims.get(name, ())[: len(shape)]})
        axes = own.axes(name, shape, plates) if group != "sample_stats" else []
        sizes = dict(zip(lead + [*map(dimension, axes)], value.shape, strict=True))
        ticks = [labels.ticks(axis, *x) for axis, x in zip(lead + axes, sizes.items(), strict=True)]
        array = xarray.DataArray(
            value, {k: x for part in ticks for k, x in part.items()}, list(sizes)
        )
        if group not in _BY_ROW or name not in masked:
            return array
        # A masked row is no observation, and its constant zero would stop az.loo.
        kept, rows = (groups["log_likelihood"][name] != 0).any((0, 1)), f"{variable(name)}_unmasked"
        if kept.all() or not kept.ndim:
            return array
        places = zip(array.dims[len(lead) :], np.nonzero(kept), strict=False)
        array = array.isel({dim: xarray.DataArray(index, dims=rows) for dim, index in places})
        names = {x: f"{rows}_{x}" for x, coord in array.coords.items() if coord.dims == (rows,)}
        index = array[next(iter(names))].values if kept.ndim == 1 else np.flatnonzero(kept)
        return array.rename(names).assign_coords({rows: index})

    attrs |= {
        "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
        "arviz_version": arviz.__version__,
        "inference_library": "numpyro_fourier",
        "inference_library_version": numpyro_fourier.__version__,
    }
    datasets = {
        group: xarray.Dataset(
            {variable(n): labelled(group, n, x) for n, x in found.items()}, attrs=attrs
        )
        for group, found in groups.items()
        if found
    }
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)
