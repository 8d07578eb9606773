"""Randomised quantile residuals, by simulation.

Given one draw of the latents from their posterior, data from the true model are a draw from their
own distribution, so their ranks among other draws are uniform and independent. Averaging over the
posterior would use each row twice, and pull its residual towards a half.
"""

from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.mcmc.draws import Chains, Rng
from numpyro_fourier.almond.model.sites import Params, Sites
from numpyro_fourier.almond.results import values

_MOST, _FEWEST, _WORK = 1000, 100, 2e7  # simulations, and the numbers that they may cost
_AT_ONCE = 2**21  # numbers


class Residuals(NamedTuple):
    site: str
    quantiles: np.ndarray
    predicted: np.ndarray  # the mean of the simulations


def observed_site(sites: Sites, site: str | None) -> str:
    found = {x.name: x for x in sites.of_kind("observed")}
    site = next(iter(found)) if site is None and len(found) == 1 else sites.sampled(str(site))
    if site not in found:
        raise ValueError(
            f"Give `site` as one of the model's observed sites, {list(found)}."
            if found
            else "The model has no observed site to simulate. Write its data as obs=, not a factor."
        )
    if found[site].censored:
        raise ValueError(
            f"Site '{site}' is censored, and the model does not say how that comes about, so its "
            "data cannot be simulated. Use the cdf of fit.distribution instead."
        )
    return site


def quantile_residuals(chains: Chains, site: str, given: Params, rng: Rng) -> Residuals:
    """``given`` is one draw of the latents to keep, with a leading axis."""
    joint, layout = chains.joint, values.layout(chains)
    data, total = layout.data[site], int(np.clip(_WORK / joint.cost, _FEWEST, _MOST))
    length = int(np.clip(_AT_ONCE // joint.cost, 1, total))
    theta = np.broadcast_to(chains.theta, (length, len(chains.theta)))
    given = {name: np.broadcast_to(x, (length, *x.shape[1:])) for name, x in given.items()}
    sums, total = np.zeros(()), total // length * length
    for _ in range(total // length):
        if site not in (found := values.simulate(joint.programs, theta, given, rng)):
            raise ValueError(f"Site '{site}' has no residuals, since it cannot be sampled.")
        drawn = found[site]
        sums = sums + np.array([(drawn < data).sum(0), (drawn == data).sum(0), drawn.sum(0)])
    below, tied, summed = sums
    quantiles = (below + rng.random(below.shape) * (tied + 1)) / (total + 1)
    shown = layout.shares[site] > 0
    return Residuals(site, np.where(shown, quantiles, np.nan), summed / total)
