"""Large units in which each term reads one node of each site, as crossed and nested effects do.

Which latents a term reads is then known, and so is the Hessian's pattern, without probing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import Array
from numpyro_fourier.almond.model.sites import Params


class Nodes(NamedTuple):
    """Groups of one site's elements that are independent, given all the other latents."""

    slots: Array  # (units, dim): each slot's node, or the number of nodes if it has none
    terms: Params  # the node that each term reads, likewise
    units: Array  # each node's unit


class Component(NamedTuple):
    """The same element of each node of one site. No term reads two of these."""

    slots: np.ndarray  # in the flattened latents
    read: Params  # the slot that each term reads, or -1


def components(sites: Sequence[Nodes]) -> list[Component]:
    found = []
    for nodes in sites:
        count, of_slot = len(nodes.units), np.asarray(nodes.slots).ravel()
        order, sizes = np.argsort(of_slot, kind="stable"), np.bincount(of_slot, minlength=count)
        starts, sizes = (np.cumsum(sizes) - sizes)[:count], sizes[:count]
        for k in range(sizes.max()):
            slots = np.r_[
                np.where(k < sizes, order[np.minimum(starts + k, len(order) - 1)], -1), -1
            ]
            read = {name: slots[np.asarray(x)] for name, x in nodes.terms.items()}
            found.append(Component(slots[slots >= 0], read))
    return found


class Pair(NamedTuple):
    """The terms of one site that read two components, and the entries that they add to."""

    first: int
    second: int
    site: str
    terms: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


def pairs(parts: list[Component]) -> list[Pair]:
    """Each once, with ``first`` no greater than ``second``."""
    found = []
    for j, b in enumerate(parts):
        for i, a in enumerate(parts[: j + 1]):
            for name in sorted(a.read.keys() & b.read.keys()):
                terms = np.flatnonzero((a.read[name] >= 0) & (b.read[name] >= 0))
                found.append(Pair(i, j, name, terms, a.read[name][terms], b.read[name][terms]))
    return found
