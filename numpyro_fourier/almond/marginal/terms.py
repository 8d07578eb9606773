"""The parts of the likelihood that need no integral: rows without latents, and penalties."""

import math

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.protocol import Marginal, MarginalLikelihood, Value
from numpyro_fourier.almond.model.sites import Params


def outside_units(joint: Joint, terms: Params) -> np.ndarray:
    """For rows of terms, those of each observation that involves no latent."""
    sites = [site for site in joint.sites.samples if site.kind != "penalty"]
    count = len(next(iter(terms.values()), [0]))
    shared = set.intersection(*(set(dict(site.plates)) for site in sites)) if sites else set()
    if shared and not joint.sites.latents:
        rows, in_time = 0.0, all(site.scanned for site in sites)
        for site in sites:
            kept = [axis for name, axis in site.plates if name in shared] + [0] * in_time
            others = tuple(a + 1 for a in range(len(site.shape)) if a not in kept)
            rows = rows + terms[site.name].sum(others)
        return np.reshape(rows, (count, -1))
    loose = []
    for site in sites:
        # Terms that involve a discrete latent are filed under it, and leave a zero behind.
        apart = joint.packing.units_of(site.name, site.shape) < 0
        if site.masked or site.kind != "observed" or joint.sites.discrete:
            apart = apart & (terms[site.name] != 0).any(0)
        loose.append(terms[site.name][:, apart])
    return np.concatenate([np.zeros((count, 0)), *loose], axis=1)


def is_coupled(joint: Joint) -> bool:
    """Whether the likelihood has no independent parts."""
    sites = [site for site in joint.sites.samples if site.kind != "penalty"]
    if joint.sites.latents:
        return joint.packing.num_units == 1 and any(math.prod(s.shape) > 1 for s in sites)
    shared = set.intersection(*(set(dict(site.plates)) for site in sites)) if sites else set()
    return bool(joint.sites.discrete) and (not shared or any(site.scanned for site in sites))


def independent_parts(joint: Joint, theta: np.ndarray, z: np.ndarray) -> int:
    terms = joint.evaluate(theta, z[:1], terms=True).terms or {}
    scaled = any(site.scaled for site in joint.sites.samples)
    weights = (
        joint.programs.evaluate(theta, joint.packing.unpack(z[:1]), 1).scales if scaled else {}
    )
    count = joint.packing.num_units + outside_units(joint, terms).shape[1]
    return max([count, *(int(x.sum()) for x in weights.values())])  # a row may stand for many


def total(marginal: Marginal, integrals: np.ndarray, error: float, complaint: str | None) -> Value:
    """The whole value, from each unit's log integral."""
    joint = marginal.joint
    here = joint.evaluate(marginal.theta, marginal.position[:1], terms=True)
    terms = here.terms or {}
    pointwise = np.hstack([here.weights[0] * integrals, outside_units(joint, terms)[0]])
    found = MarginalLikelihood(
        float(pointwise.sum()), error, None if is_coupled(joint) else pointwise
    )
    penalty = sum(float(terms[site.name].sum()) for site in joint.sites.of_kind("penalty"))
    return Value(marginal, found, penalty, complaint)


def loose_scores(marginal: Marginal, steps: np.ndarray) -> np.ndarray:
    """How each row without latents changes over short steps, divided by the root of its weight."""
    joint, theta, z = marginal.joint, marginal.theta, marginal.position[:1]
    sites = (site for site in joint.sites.samples if site.kind != "penalty")
    if all((joint.packing.units_of(site.name, site.shape) >= 0).all() for site in sites):
        return np.zeros((len(steps), 0))
    rows = np.concatenate([theta + steps, theta - steps])
    terms = joint.evaluate(rows, z.repeat(len(rows), 0), terms=True).terms or {}
    scales = joint.programs.evaluate(theta, joint.packing.unpack(z), 1).scales
    rooted = outside_units(joint, {n: x * scales.get(n, 1.0) ** -0.5 for n, x in terms.items()})
    above, below = np.split(rooted, 2)
    return (above - below) / 2
