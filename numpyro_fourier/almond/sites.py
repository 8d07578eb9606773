"""What is known of a model before any number is computed."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.distributions import biject_to

Params = dict[str, Any]
Shape = tuple[int, ...]


class Refused(ValueError):
    """The model has a site that ALMOND cannot treat correctly."""


class Site(NamedTuple):
    """A sample site. ``shape`` is that of its log density, one entry for each element."""

    name: str
    kind: Literal["latent", "discrete", "observed", "factor", "penalty"]
    shape: Shape
    plates: tuple[tuple[str, int], ...]  # each plate's name and axis in `shape`
    event: Shape = ()  # a latent's further axes, in unconstrained space
    drawable: bool = False  # a latent whose prior can be sampled
    masked: bool = False
    weighted: bool = False
    scanned: bool = False
    computed_support: bool = False  # continuous data whose bounds the model computes


class Batching(NamedTuple):
    """A plate that subsamples."""

    name: str
    size: int
    batch_size: int


class ParamSite(NamedTuple):
    name: str
    size: int
    nuisance: bool  # Fourier coefficients and network weights, which get no standard error
    module: bool


@dataclass(frozen=True)
class Outline:
    """The sites of a model, for arguments of one shape."""

    sites: tuple[Site, ...]
    params: tuple[ParamSite, ...]
    batching: Batching | None
    whole: bool = True  # False for a model that is handed its batches, and runs on no more

    @property
    def rows(self) -> jax.Array | None:
        """The minibatch to which the sites' shapes refer."""
        return None if self.whole or not self.batching else jnp.arange(self.batching.batch_size)

    @property
    def latents(self) -> tuple[Site, ...]:
        return tuple(site for site in self.sites if site.kind == "latent")

    @property
    def discrete(self) -> tuple[Site, ...]:
        return tuple(site for site in self.sites if site.kind == "discrete")

    @property
    def penalised(self) -> bool:
        return any(site.kind == "penalty" for site in self.sites)


class Term(NamedTuple):
    """One site's part of the log joint density, before frequency weights and subsampling."""

    log_prob: jax.Array
    weight: jax.Array | None = None


def weighted(weight: jax.Array, log_prob: jax.Array) -> jax.Array:
    """Multiply by frequency weights. A row that stands for nothing may be impossible."""
    return weight * jnp.where(weight == 0, 0.0, log_prob)


def constrain(constraints: Params, theta: Params) -> Params:
    """Take params from unconstrained space to the space the model reads them in."""
    return {name: jax.tree.map(biject_to(constraints[name]), x) for name, x in theta.items()}


def unconstrain(constraints: Params, params: Params) -> Params:
    return {name: jax.tree.map(biject_to(constraints[name]).inv, x) for name, x in params.items()}
