"""The table of a site's posterior, element by element."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from numpyro_fourier.almond import memory
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.protocol import Marginal
from numpyro_fourier.almond.mcmc.draws import Chains, Rng
from numpyro_fourier.almond.results import values
from numpyro_fourier.almond.results.labels import Labels
from numpyro_fourier.almond.results.sampling import Draw

# The most draws leave 1% of noise in an sd, and the fewest 4%. The work is in numbers.
_MOST, _FEWEST, _WORK = 4000, 300, 3e7


def num_draws(chains: Chains) -> int:
    return int(np.clip(_WORK / chains.joint.cost, _FEWEST, _MOST))


def centred(
    marginal: Marginal, chains: Chains, source: Callable[[Rng], Iterator[Draw]], rng: Rng
) -> Iterator[Draw]:
    """Draws at the estimates, shifted to the latents' mean where that is computed.

    A site that is linear in them then has no Monte Carlo error in its own.
    """
    if not isinstance(marginal, Computed):
        return source(rng)
    count = math.ceil(num_draws(chains) / len(chains.position))
    if count * chains.position.size <= memory.HELD:
        first, again = itertools.tee(source(rng))
    else:  # too many to keep, so they are made twice
        first, again = source(copy.deepcopy(own := rng.spawn(1)[0])), source(own)
    shift = marginal.mean - sum(x.position.mean(0) for x in itertools.islice(first, count)) / count
    return (x._replace(position=x.position + shift) for x in again)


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


class Spread(NamedTuple):
    """Of each element of a site."""

    mean: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def spread(parts: Iterator[np.ndarray], count: int, reach: float) -> Spread:
    """From ``count`` rows of draws, of which it holds only the tails.

    The interval leaves out as much on each side as a normal does beyond ``reach``.
    """
    place = (count - 1) * special.ndtr(-reach)
    rows = (x.reshape(len(x), -1).astype(float) for x in parts)
    start, kept = next(rows), int(place) + 2
    origin, tails, sums = start[0], start[:0], np.zeros((2, start.shape[1]))
    for x in itertools.chain([start], rows):
        sums += (x - origin).sum(0), ((x - origin) ** 2).sum(0)
        tails = np.delete(np.sort(np.concatenate([tails, x]), 0), slice(kept, -kept), 0)
    first, second = sums / count
    ends = (x[kept - 2] + place % 1 * (x[kept - 1] - x[kept - 2]) for x in (tails, tails[::-1]))
    return Spread(origin + first, np.sqrt((second - first**2) * count / (count - 1)), *ends)
