"""The table of a site's posterior, element by element."""

import itertools
import math
from typing import Any

import numpy as np
from scipy import special

from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.protocol import Marginal
from numpyro_fourier.almond.mcmc.draws import Chains, Rng
from numpyro_fourier.almond.results import sampling, values
from numpyro_fourier.almond.results.labels import Labels

# The most draws leave 1% of noise in an sd, and the fewest 4%. The work is in numbers.
_MOST, _FEWEST, _WORK = 4000, 300, 3e7


def num_draws(chains: Chains) -> int:
    return int(np.clip(_WORK / chains.joint.cost, _FEWEST, _MOST))


def conditional_draws(marginal: Marginal, chains: Chains, site: str, rng: Rng) -> tuple:
    """A site's draws at the estimates, and any complaint about their mixing.

    Where the latents' mean is computed, the draws are shifted to it. A site that is linear in them
    then has no Monte Carlo error in its own.
    """
    chains = chains.copies(max(len(chains.position), chains.joint.programs.width))
    count = math.ceil(num_draws(chains) / len(chains.position))
    found = list(itertools.islice(sampling.conditional(chains, rng), count))
    if isinstance(marginal, Computed):
        shift = marginal.mean - sum(x.position.mean(0) for x in found) / count
        found = [x._replace(position=x.position + shift) for x in found]
    groups, _, mixing = values.collect(chains, iter(found), count, rng)
    return np.concatenate(groups["posterior"][site]), mixing.complaint


def index_of(chains: Chains, labels: Labels, site: str) -> Any:
    import pandas

    variables, sites = values.variables(chains), chains.joint.sites
    others = {x.name for x in sites.samples if x.kind not in ("latent", "discrete")}
    names = sorted(variables.keys() - others - {x.name for x in sites.params})
    if site not in names:
        raise ValueError(f"'{site}' is not one of the latent or deterministic sites {names}.")
    shape, plates = variables[site]
    if not shape:
        return pandas.Index([site])
    axes = labels.axes(site, shape, plates)
    ticks = [labels.coords.get(axis, range(size)) for axis, size in zip(axes, shape, strict=True)]
    levels = [x if isinstance(x, pandas.Index) else pandas.Index(x) for x in ticks]
    if len(levels) > 1:
        return pandas.MultiIndex.from_product([x.to_flat_index() for x in levels], names=axes)
    return levels[0] if levels[0].nlevels > 1 else levels[0].rename(axes[0])


def table(mean: np.ndarray, draws: np.ndarray, reach: float, index: Any) -> Any:
    """The interval leaves out as much on each side as a normal does beyond ``reach``."""
    import pandas

    draws = draws.reshape(len(draws), -1).astype(float)
    lower, upper = np.quantile(draws, special.ndtr([-reach, reach]), axis=0)
    columns = {"mean": mean.ravel(), "sd": draws.std(0, ddof=1), "lower": lower, "upper": upper}
    return pandas.DataFrame(columns, index)
