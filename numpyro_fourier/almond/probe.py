"""Find which latents each term of a model reads, by changing some and watching the terms.

A dependence counts if either a finite change or a tangent reveals it: the first sees step
functions, and the second sees changes that are lost to rounding. Both are tried at random params
as well as the given ones, since a coupling may start at zero.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from numpyro_fourier.almond.arguments import Call, compiled
from numpyro_fourier.almond.layout import axis_index
from numpyro_fourier.almond.model import Reader, read
from numpyro_fourier.almond.sites import Outline, Params, Site, constrain

Arrays = dict[str, np.ndarray]
NONE, MANY = -1, -2


def log_probs(
    call: Call, constraints: Params, theta: Params, latents: Params, outline: Outline, **kw: Any
) -> Params:
    """Every site's log density, element by element, at full size unless given ``rows``."""
    params = constrain(constraints, theta)
    terms = read(call, outline, params, latents, **{"rows": outline.rows, **kw}).terms
    return {name: term.log_prob for name, term in terms.items()}


@compiled
def _terms(
    call: Call,
    constraints: Params,
    theta: Params,
    z: Params,
    dz: Params,
    key: Any,
    *,
    outline: Any,
    forward: bool,
) -> tuple[Params, Params]:
    def terms(z: Params) -> Params:
        return log_probs(call, constraints, theta, z, outline, key=key, masked_jacobians=False)

    if forward:
        return jax.jvp(terms, (z,), (dz,))
    # Reverse mode twice gives the same tangents.
    values, pullback = jax.vjp(terms, z)
    return values, jax.vjp(pullback, values)[1]((dz,))[0]


@compiled
def _draw(call: Call, constraints: Params, theta: Params, key: jax.Array) -> Params:
    reader = Reader(call, constrain(constraints, theta), {}, None, draw=None, key=key)
    reader()
    return {name: z for name, (z, _) in reader.records.items()}


class Prober:
    """Evaluates a model's terms from the host."""

    def __init__(self, call: Call, outline: Outline, constraints: Params, theta: Params) -> None:
        self.call, self.outline, self.constraints, self.theta = call, outline, constraints, theta
        self.rng = np.random.default_rng(0)
        self.dtype = jnp.result_type(float)
        self._points: list[tuple[Params, Arrays, Arrays]] = []

    def terms(
        self, theta: Params, z: Arrays, dz: Arrays | None = None, seed: int = 0
    ) -> tuple[Arrays, Arrays]:
        """The terms at ``z`` and their derivatives along ``dz``."""
        z = {name: np.asarray(x, self.dtype) for name, x in z.items()}
        dz = {n: np.asarray((dz or {}).get(n, np.zeros_like(x)), self.dtype) for n, x in z.items()}
        key = np.array([0, seed], np.uint32)
        inputs = (self.call, self.constraints, theta, z, dz, key)
        cache, mode = self.call.model.cache, "has forward mode"
        try:
            found = _terms(*inputs, outline=self.outline, forward=cache.get(mode, True))
        except TypeError as error:
            if "custom_vjp" not in str(error):
                raise
            cache[mode] = False
            found = _terms(*inputs, outline=self.outline, forward=False)
        return jax.device_get(found)

    def noise(self) -> Arrays:
        shapes = {site.name: site.shape + site.event for site in self.outline.latents}
        return {name: self.rng.standard_normal(shape) for name, shape in shapes.items()}

    def draw(self, theta: Params) -> Arrays:
        """Latents from the prior, or from a standard normal where that gives no finite value."""
        key = self.rng.integers(2**32, size=2, dtype=np.uint32)
        drawn = jax.device_get(_draw(self.call, self.constraints, theta, key))
        return {n: np.where(np.isfinite(drawn[n]), drawn[n], x) for n, x in self.noise().items()}

    def nudged(self, theta: Params, spread: float) -> Params:
        return jax.tree.map(
            lambda x: (x + spread * self.rng.standard_normal(x.shape)).astype(x.dtype),
            jax.device_get(theta),
        )

    def points(self) -> list[tuple[Params, Arrays, Arrays]]:
        """Params, and two values of the latents, at which to look."""
        if self._points:
            return self._points

        def flaws(theta: Params, z: Arrays) -> int:
            return sum(int((~np.isfinite(x)).sum()) for x in jax.tree.leaves(self.terms(theta, z)))

        z = self.draw(self.theta)
        self._points = [(self.theta, z, self.draw(self.theta))]
        for spread in (0.3, 1.5):
            theta = self.nudged(self.theta, spread)
            self._points.append((theta, self.noise(), self.draw(theta)))
        # A term that overflows shows nothing, but a tangent sees a coupling however slight.
        if flaws(*self._points[1][:2]):
            least, spread = flaws(self.theta, z), 0.01
            while flaws(theta := self.nudged(self.theta, spread), z) > least and spread > 1e-20:
                spread /= 30
            self._points.insert(1, (theta, z, self.draw(theta)))
        return self._points


def _differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a != b) & ~(np.isnan(a) & np.isnan(b))


def _codes(count: int) -> tuple[np.ndarray, int]:
    """Ascending bit patterns with equally many ones, so that no union of two is a third."""
    bits = next(k for k in range(1, 32) if math.comb(k, (k + 1) // 2) >= count)
    patterns = np.arange(2**bits, dtype=np.int32)
    return patterns[np.bitwise_count(patterns) == (bits + 1) // 2][:count], bits


def _indices_read(prober: Prober, bases: list, site: Site, index: np.ndarray) -> Arrays:
    """For each term element, which one ``index`` of a latent site it reads, or NONE or MANY."""
    codes, bits = _codes(int(index.max()) + 1)
    code = codes[index].reshape(site.shape + (1,) * len(site.event))
    seen = {s.name: np.zeros(s.shape, np.int32) for s in prober.outline.sites}
    for theta, z, other, (values, slopes) in bases:
        for bit in range(bits):
            moved = np.where(code & (1 << bit), other[site.name], z[site.name])
            dz = {site.name: moved - z[site.name]}
            new_values, new_slopes = prober.terms(theta, {**z, site.name: moved}, dz)
            for name in seen:
                changed = _differs(new_values[name], values[name])
                changed |= _differs(new_slopes[name], slopes[name])
                seen[name] |= changed.astype(np.int32) << bit
    found = {}
    for name, pattern in seen.items():
        place = np.minimum(np.searchsorted(codes, pattern), len(codes) - 1)
        found[name] = np.where(codes[place] == pattern, place, np.where(pattern, MANY, NONE))
    return found


def _nodes(prober: Prober, bases: list, site: Site) -> tuple[np.ndarray, Arrays]:
    """Group a site's elements so that each term reads at most one group, and say which."""
    own = np.zeros(site.shape, np.int64)
    node = {s.name: np.zeros(s.shape, np.int64) for s in prober.outline.sites}
    indices = [axis_index(site.shape, a) for a, size in enumerate(site.shape) if size > 1]
    readings = [_indices_read(prober, bases, site, index) for index in indices or [own]]
    reads = {name: np.any([found[name] != NONE for found in readings], axis=0) for name in node}
    for index, found in zip(indices, readings, strict=False):
        if any((found[name][reads[name]] < 0).any() for name in node):
            continue  # some term mixes along this axis
        size = index.max() + 1
        own = own * size + index
        node = {name: node[name] * size + found[name] for name in node}
    return own, {name: np.where(reads[name], node[name], NONE) for name in node}


def find_units(prober: Prober) -> tuple[Arrays, Arrays, int]:
    """The unit of each latent element and of each term element (NONE if it reads no latent)."""
    outline = prober.outline
    bases = [(theta, z, other, prober.terms(theta, z)) for theta, z, other in prober.points()]
    latent_node: Arrays = {}
    term_node = {site.name: np.full(site.shape, NONE) for site in outline.sites}
    links = [np.zeros((2, 0), np.int64)]
    count = 0

    def link(name: str, nodes: np.ndarray) -> None:
        both = (term_node[name] >= 0) & (nodes >= 0) & (term_node[name] != nodes)
        links.append(np.stack([term_node[name][both], nodes[both]]))
        term_node[name] = np.where(term_node[name] >= 0, term_node[name], nodes)

    for site in outline.latents:
        own, nodes_read = _nodes(prober, bases, site)
        latent_node[site.name] = own + count
        for name, nodes in nodes_read.items():
            link(name, np.where(nodes >= 0, nodes + count, NONE))
        count += int(own.max()) + 1
    for latent in outline.latents:
        link(latent.name, latent_node[latent.name])
        # What shares an element of the same plates is one row of the user's data.
        for site in outline.sites:
            if site.plates and (site.plates, site.shape) == (latent.plates, latent.shape):
                link(site.name, latent_node[latent.name])
        axis = dict(latent.plates).get(outline.batching.name) if outline.batching else None
        if axis is not None:
            nodes = np.moveaxis(latent_node[latent.name], axis, 0).reshape(latent.shape[axis], -1)
            links.append(np.stack(np.broadcast_arrays(nodes, nodes[:, :1])).reshape(2, -1))
            if latent == outline.latents[0]:
                row_node = nodes[:, 0]
            links.append(np.stack([row_node, nodes[:, 0]]))

    first, second = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    num_units, unit = csgraph.connected_components(graph, directed=False)
    return (
        {name: np.asarray(unit[nodes]) for name, nodes in latent_node.items()},
        {name: np.where(nodes >= 0, unit[nodes], NONE) for name, nodes in term_node.items()},
        num_units,
    )


@compiled
def _reach(
    call: Call, constraints: Params, theta: Params, z: Params, *, outline: Any, reversible: bool
) -> Params:
    def mixed(z: Params) -> Any:
        terms = log_probs(call, constraints, theta, z, outline, masked_jacobians=False).values()
        # Uneven weights, so that two terms cannot cancel.
        return sum(jnp.vdot(2 + jnp.sin(jnp.arange(x.size)), x) for x in terms)

    return (jax.grad if reversible else jax.jacfwd)(mixed)(z)


def find_unread(prober: Prober, reversible: bool) -> Arrays:
    """Elements of masked latents that nothing reads. Left alone, they would walk off for ever."""
    masked = [site for site in prober.outline.latents if site.masked]
    unread = {site.name: np.ones(site.shape, bool) for site in masked}
    for theta, z, _ in prober.points() if masked else ():
        z = {name: x.astype(prober.dtype) for name, x in z.items()}
        static = {"outline": prober.outline, "reversible": reversible}
        slopes = jax.device_get(_reach(prober.call, prober.constraints, theta, z, **static))
        for site in masked:
            flat = slopes[site.name].reshape(site.shape + (-1,))
            unread[site.name] &= ~(np.abs(flat) > 0).any(-1)
    return unread
