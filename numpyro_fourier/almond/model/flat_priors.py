"""A model in which some params are latents with a flat prior, as REML treats fixed effects."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from numpyro_fourier.almond.model.params import ParamSpace
from numpyro_fourier.almond.model.sites import Shape


def shapes_of(names: Iterable[str], space: ParamSpace, fixed: Iterable[str]) -> dict[str, Shape]:
    sites, found = {site.name: site for site in space.sites}, {}
    for name in sorted(set(names), key=str):
        if name not in sites:
            raise ValueError(
                f"`integrate_out` has {name!r}, which is not a param of the model. Its params are "
                f"{sorted(sites)}."
            )
        constraint, site = space.constraints[name], sites[name]
        real = getattr(constraint, "base_constraint", constraint) == dist.constraints.real
        if name in fixed or site.nuisance or not real or site.treedef.num_nodes > 1:
            raise ValueError(
                f"'{name}' cannot be integrated out. That is for plain arrays of fixed effects, "
                "which have no constraint and are not in `fixed`."
            )
        found[name] = site.shapes[0]
    return found


def with_flat_priors(model: Callable, shapes: dict[str, Shape]) -> Callable:
    """Those sites come first, in the order of ``shapes``."""

    def is_replaced(site: dict[str, Any]) -> bool:
        return site["type"] == "param" and site["name"] in shapes

    @functools.wraps(model, updated=())
    def restricted(*args: Any, **kwargs: Any) -> Any:
        values = {
            name: numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))
            for name, shape in shapes.items()
        }
        with handlers.block(hide_fn=is_replaced), handlers.substitute(data=values):
            return model(*args, **kwargs)

    return restricted
