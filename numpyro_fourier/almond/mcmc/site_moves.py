"""Moves of one site within a large unit, where a Gaussian over the whole unit fits badly."""

import numpy as np

from numpyro_fourier.almond import backend
from numpyro_fourier.almond.backend import Array, Count, Key, namespace, select, subkey
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc.kernels import metropolis
from numpyro_fourier.almond.model.crossed import Nodes
from numpyro_fourier.almond.model.sites import Params

_TRIES = 2  # which share the work of one start


def by_node(nodes: Nodes, terms: Params) -> Array:
    """For each chain, the sum of the terms that read each node."""
    count = len(nodes.units)
    sums = [
        backend.segment_sum(terms[name].reshape(len(terms[name]), -1), read, count + 1)[:, :count]
        for name, read in nodes.terms.items()
    ]
    return sum(sums[1:], sums[0])


def move_nodes(
    joint: Joint, theta: Array, z: Array, key: Key, nodes: Nodes, centre: Array, width: Array
) -> Array:
    """Move one site's elements, each on its own terms, so that each can change mode alone."""
    xp, count = namespace(z), len(nodes.units)
    mine = nodes.slots < count
    # Modes lie about as far apart as the site's elements do.
    middle = xp.where(mine, centre, 0.0).sum() / mine.sum()
    across = xp.sqrt(xp.where(mine, (centre - middle) ** 2, 0.0).sum() / mine.sum())
    far = backend.uniform(subkey(key, 0), (len(z), 1, 1)) < 0.5
    size = 2.4 * width + 1.5 * across * far
    proposal = z + xp.where(mine, size * backend.normal(key, z.shape), 0.0)
    old, new = joint.evaluate_both(theta, z, proposal, terms=True)
    assert old.terms and new.terms
    change = by_node(nodes, {name: new.terms[name] - old.terms[name] for name in nodes.terms})
    log_ratio = change / old.weights[:, nodes.units]
    accept = metropolis(subkey(key, 1), log_ratio)[0][:, xp.minimum(nodes.slots, count - 1)]
    if joint.spare is not None:
        accept &= ~joint.spare
    return xp.where(accept if joint.together is None else accept & ~joint.together, proposal, z)


def given_the_rest(
    joint: Joint, theta: Array, z: Array, mine: Array, centre: Array, width: Array
) -> tuple[Array, Array, Array]:
    """Each unit's density, and a mean and sd for the slots in ``mine`` that do not depend on them.

    They come from one Newton step at ``centre``, and are 0 and 1 for every other slot.
    """
    xp = namespace(z)
    points = [z, *(xp.where(mine, centre + side * width, z) for side in (-1, 1))]
    found = joint.evaluate(theta, xp.concatenate(points))
    _, below, above = xp.split(found.grad_z, 3)
    precision = (below - above) / (2 * width)
    usable = mine & (precision > 0) & (precision < np.inf)
    mean = xp.where(usable, centre + (above + below) / (2 * precision), 0.0)
    return found.units[: len(z)], mean, xp.where(usable, precision, 1.0) ** -0.5


def move_hub(
    joint: Joint, theta: Array, z: Array, key: Key, nodes: Nodes, centre: Array, width: Array
) -> Array:
    """Move a latent that many others hang on, and shift and stretch one site to follow it.

    In a funnel, those others would otherwise hold it nearly still.
    """
    xp, mine = namespace(z), nodes.slots < len(nodes.units)
    slots = xp.concatenate([xp.ravel(x) for x in joint.structure.hubs])
    hubs = backend.put(xp.zeros(mine.size, bool), slots, True).reshape(mine.shape)

    def move(index: Count, old: tuple) -> tuple:
        (z, units, mean, sd), here = old, subkey(key, 4 * index)
        chances = xp.where(hubs, backend.uniform(subkey(here, 0), z.shape), -1.0)
        chosen = hubs & (chances == chances.max(-1, keepdims=True))
        # Set free of n latents, a hub can range up to about root n times as far.
        reach = z.shape[-1] ** (backend.uniform(subkey(here, 1), (*z.shape[:2], 1)) / 2)
        moved = z + xp.where(chosen, 2.4 * width * reach * backend.normal(here, z.shape), 0.0)
        _, new_mean, new_sd = given_the_rest(joint, theta, moved, mine, centre, width)
        moved = xp.where(mine, new_mean + new_sd / sd * (z - mean), moved)
        new = (moved, joint.evaluate(theta, moved).units, new_mean, new_sd)
        log_ratio = new[1] - units + xp.log(new_sd / sd).sum(-1)
        return select(metropolis(subkey(here, 2), log_ratio, joint.together)[0], new, old)

    start = (z, *given_the_rest(joint, theta, z, mine, centre, width))
    return backend.repeat(_TRIES, move, start)[0]
