"""Find which latents each term of a model reads, by changing some and watching the terms.

A dependence counts if either a finite change or a tangent reveals it: the first sees step
functions, and the second sees changes that are lost to rounding. Both are tried at random params
as well as the given ones, since a coupling may start at zero.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from numpyro_fourier.almond.model.packing import NONE, axis_index
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.sites import Params, Site

_MANY = -2


class Units(NamedTuple):
    latents: Params  # the unit of each latent element
    terms: Params  # and of each term, or NONE if it reads no latent
    num_units: int
    # For each latent site, groups of its elements of which no term reads two, and which each reads.
    nodes: dict[str, tuple[np.ndarray, Params]]


def _differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a != b) & ~(np.isnan(a) & np.isnan(b))


def _codes(count: int) -> tuple[np.ndarray, int]:
    """Ascending bit patterns with equally many ones, so that no union of two is a third."""
    bits = next(k for k in range(1, 32) if math.comb(k, (k + 1) // 2) >= count)
    patterns = np.arange(2**bits, dtype=np.int32)
    return patterns[np.bitwise_count(patterns) == (bits + 1) // 2][:count], bits


def _indices_read(probe: Probe, site: Site, index: np.ndarray) -> Params:
    """For each term element, which one ``index`` of a latent site it reads, or NONE or _MANY."""
    codes, bits = _codes(int(index.max()) + 1)
    code = codes[index].reshape(site.shape + (1,) * len(site.event))
    seen = {s.name: np.zeros(s.shape, np.int32) for s in probe.sites.samples}
    for theta, z, other in probe.points:
        still = {name: np.zeros_like(x) for name, x in z.items()}
        before = probe.tangents(theta, z, still, 1)
        for first in range(0, bits, probe.programs.width):
            tried = np.arange(first, min(bits, first + probe.programs.width), dtype=np.int32)
            masks = (1 << tried).reshape(-1, *[1] * code.ndim)
            rows, dz = ({n: x.repeat(len(tried), 0) for n, x in y.items()} for y in (z, still))
            rows[site.name] = np.where(code & masks, other[site.name], z[site.name])
            dz[site.name] = rows[site.name] - z[site.name]
            after = probe.tangents(theta, rows, dz, len(tried))
            for name in seen:
                changed = _differs(after[0][name], before[0][name])
                changed |= _differs(after[1][name], before[1][name])
                for bit, row in zip(tried, changed, strict=True):
                    seen[name] |= row << bit
            del after  # before the next are made
    places = np.full(2**bits, _MANY, np.int32)
    places[0], places[codes] = NONE, np.arange(len(codes))
    return {name: places[pattern] for name, pattern in seen.items()}


def _nodes(probe: Probe, site: Site) -> tuple[np.ndarray, Params]:
    """Group a site's elements so that each term reads at most one group, and say which."""
    own = np.zeros(site.shape, np.int32)
    node = {s.name: np.zeros(s.shape, np.int32) for s in probe.sites.samples}
    indices = [axis_index(site.shape, a) for a, size in enumerate(site.shape) if size > 1]
    readings = [_indices_read(probe, site, index) for index in indices or [own]]
    reads = {name: np.any([found[name] != NONE for found in readings], axis=0) for name in node}
    for index, found in zip(indices, readings, strict=False):
        if any((found[name][reads[name]] < 0).any() for name in node):
            continue  # some term mixes along this axis
        size = int(index.max()) + 1
        own = own * size + index
        node = {name: node[name] * size + found[name] for name in node}
    return own, {name: np.where(reads[name], node[name], NONE) for name in node}


def find_units(probe: Probe) -> Units:
    sites = probe.sites
    nodes_by_site = {site.name: _nodes(probe, site) for site in sites.latents}
    latent_node: Params = {}
    term_node = {site.name: np.full(site.shape, NONE, np.int32) for site in sites.samples}
    links = [np.zeros((2, 0), np.int64)]
    count = 0

    def link(name: str, nodes: np.ndarray) -> None:
        both = (term_node[name] >= 0) & (nodes >= 0) & (term_node[name] != nodes)
        links.append(np.stack([term_node[name][both], nodes[both]]))
        term_node[name] = np.where(term_node[name] >= 0, term_node[name], nodes)

    for site in sites.latents:
        own, nodes_read = nodes_by_site[site.name]
        latent_node[site.name] = own + count
        for name, nodes in nodes_read.items():
            link(name, np.where(nodes >= 0, nodes + count, NONE))
        count += int(own.max()) + 1
    for latent in sites.latents:
        link(latent.name, latent_node[latent.name])
        # What shares an element of the same plates is one row of the user's data.
        for site in sites.samples:
            if site.plates and (site.plates, site.shape) == (latent.plates, latent.shape):
                link(site.name, latent_node[latent.name])
        axis = dict(latent.plates).get(sites.batching.name) if sites.batching else None
        if axis is not None:
            nodes = np.moveaxis(latent_node[latent.name], axis, 0).reshape(latent.shape[axis], -1)
            links.append(np.stack(np.broadcast_arrays(nodes, nodes[:, :1])).reshape(2, -1))
            if latent == sites.latents[0]:
                row_node = nodes[:, 0]
            links.append(np.stack([row_node, nodes[:, 0]]))

    first, second = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    num_units, unit = csgraph.connected_components(graph, directed=False)
    return Units(
        {name: np.asarray(unit[nodes]) for name, nodes in latent_node.items()},
        {name: np.where(nodes >= 0, unit[nodes], NONE) for name, nodes in term_node.items()},
        num_units,
        nodes_by_site,
    )


def find_unread(probe: Probe) -> Params:
    """Elements of masked latents that nothing reads. Left alone, they would walk off for ever."""
    unread = {name: np.ones(x.shape, bool) for name, x in probe.programs.hidden.items()}
    for theta, z, _ in probe.points if unread else ():
        slopes = probe.programs.evaluate(theta, z, 1).grad_z
        for name, flat in unread.items():
            flat &= ~(np.abs(slopes[name].reshape(flat.shape + (-1,))) > 0).any(-1)
    return unread
