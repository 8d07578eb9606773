"""The params as one unconstrained vector, and the way back to what the model reads."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from numpyro_fourier.almond.backend import AnyArray, Array, namespace
from numpyro_fourier.almond.model.compilation import in_chunks
from numpyro_fourier.almond.model.sites import Params, ParamSite

# Newton's matrix costs a Hessian product for each param, and a network's is far from definite.
_MAX_NEWTON_PARAMS = 256
_MAX_NEWTON_WEIGHTS = 32
# A slope that changes by this share over one unit is that of a logarithm or a logit.
_BEND = 0.1
_LISTED = 6  # names, beyond which a message is no longer read


def in_fitting_order(sites: list[ParamSite]) -> tuple[ParamSite, ...]:
    """Mark the smallest params for Newton steps, and put them first."""
    marked, room = [], _MAX_NEWTON_PARAMS
    for site in sorted(sites, key=lambda site: (site.nuisance, site.size)):
        fits = site.size <= min(room, _MAX_NEWTON_WEIGHTS if site.module else room)
        marked.append(site._replace(newton=fits))
        room -= site.size * fits
    return tuple(sorted(marked, key=lambda site: (not site.newton, site.name)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ParamSpace:
    constraints: Params
    sites: tuple[ParamSite, ...] = field(metadata={"static": True})

    @property
    def size(self) -> int:
        return sum(site.size for site in self.sites)

    @property
    def newton(self) -> "ParamSpace":
        """The space of the params that take Newton steps, which lead the vector."""
        sites = tuple(site for site in self.sites if site.newton)
        return ParamSpace({site.name: self.constraints[site.name] for site in sites}, sites)

    def marks(self, chosen: Any, constrained: bool = False) -> np.ndarray:
        """Which coordinates, or constrained entries, belong to sites for which ``chosen`` holds."""
        sizes = [sum(map(math.prod, _shapes(site, constrained))) for site in self.sites]
        return np.repeat(np.array([chosen(site) for site in self.sites], bool), sizes)

    def unravel(
        self, theta: AnyArray, constrained: bool = False, head: Array | None = None
    ) -> Params:
        """Split the last axis by site. ``head`` stands in for the leading coordinates."""
        found, start = {}, 0
        for site in self.sites:
            leaves = []
            for shape in _shapes(site, constrained):
                end = start + math.prod(shape)
                source = theta if head is None or end > head.shape[-1] else head
                leaves.append(source[..., start:end].reshape(theta.shape[:-1] + shape))
                start = end
            found[site.name] = site.treedef.unflatten(leaves)
        return found

    def ravel(self, values: Params) -> Array:
        leaves = [leaf for site in self.sites for leaf in jax.tree.leaves(values[site.name])]
        xp = namespace(leaves[0]) if leaves else np
        return xp.concatenate([xp.zeros(0), *(leaf.reshape(-1) for leaf in leaves)])

    def constrain(self, values: Params) -> Params:
        return {n: jax.tree.map(biject_to(self.constraints[n]), x) for n, x in values.items()}

    def entries(self, theta: Array, direction: Array | float = 0.0) -> tuple[Array, Array]:
        """The constrained entries at rows of ``theta``, and their slopes along ``direction``."""
        rows = tuple(namespace(theta).broadcast_arrays(theta, direction))
        if isinstance(theta, jax.Array):
            return _entries(self, *rows)
        width = int(np.clip(2**16 // max(1, self.size), 1, 64))
        return in_chunks(lambda *chunk: _entries(self, *chunk), rows, width)

    def params(self, theta: np.ndarray) -> Params:
        """The params that the model reads, on the host. ``theta`` may have leading axes."""
        flat = self.entries(theta.reshape(math.prod(theta.shape[:-1]), self.size))[0]
        found = self.unravel(flat.reshape(*theta.shape[:-1], flat.shape[1]), constrained=True)
        return dict(sorted(found.items()))

    def vector(self, params: Params) -> np.ndarray:
        """The inverse of ``params``. It is infinite on a boundary, and NaN beyond."""
        return np.array(_vector(self, params), float)

    def bounded(self, theta: Array, directions: Array) -> Array:
        """Which directions act here as logarithms or logits, and so are free of units."""
        xp = namespace(theta)
        points = xp.concatenate([theta + shift * directions for shift in (-1, 0, 1)])
        slopes = self.entries(points, xp.tile(directions, (3, 1)))[1]
        below, here, above = xp.split(slopes, 3)
        change = xp.maximum(abs(below - here), abs(above - here)).max(1, initial=0.0)
        return change >= _BEND * abs(here).max(1, initial=0.0)


class Entries(NamedTuple):
    """One row for each constrained entry of each param that is not a nuisance, by name."""

    names: list[str]
    sites: np.ndarray
    places: np.ndarray  # in `ParamSpace.entries`
    values: np.ndarray
    jacobian: np.ndarray  # in the reported coordinates
    reads: np.ndarray  # which of those it depends on

    def listed(self, coordinates: np.ndarray) -> str:
        """The names of the entries that these coordinates move."""
        names = list(
            np.array(self.names)[self.reads[:, coordinates].reshape(len(self.names), -1).any(1)]
        )
        return ", ".join(names[:_LISTED]) + (", ..." if len(names) > _LISTED else "")


def _shapes(site: ParamSite, constrained: bool) -> tuple:
    return site.constrained_shapes if constrained else site.shapes


@jax.jit
def _entries(space: ParamSpace, theta: jax.Array, direction: jax.Array) -> tuple[Array, Array]:
    def entries(theta: jax.Array) -> jax.Array:
        return jnp.asarray(space.ravel(space.constrain(space.unravel(theta))), theta.dtype)

    return jax.jvp(jax.vmap(entries), (theta,), (direction,))


@jax.jit
def _vector(space: ParamSpace, params: Params) -> Array:
    inverses = {n: jax.tree.map(biject_to(space.constraints[n]).inv, x) for n, x in params.items()}
    return space.ravel(inverses)
