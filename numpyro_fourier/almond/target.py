"""The log joint density as a function of unconstrained params and packed latents."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from numpyro_fourier.almond.arguments import Call
from numpyro_fourier.almond.layout import Layout
from numpyro_fourier.almond.model import Reading, read
from numpyro_fourier.almond.sites import Outline, Params, constrain, weighted


class Parts(NamedTuple):
    """One chain's log density, split as inference needs it."""

    units: jax.Array  # what each unit's chain targets: free of weights and subsampling
    weights: jax.Array  # how many units of the whole data each stands for
    total: jax.Array  # the objective, penalties included
    prior: jax.Array  # each unit's density under `Target.redraw`
    terms: Params  # by site and element, as they enter the objective


def standard_normal(z: jax.Array) -> jax.Array:
    return -0.5 * (z**2 + math.log(2 * math.pi))


def _total(terms: Params) -> jax.Array:
    """The sum of every element. Terms of one shape share a reduction, which is slow on a CPU."""
    by_shape: dict[tuple[int, ...], Any] = {}
    for x in terms.values():
        by_shape[x.shape] = by_shape.get(x.shape, 0) + x
    return sum((x.sum() for x in by_shape.values()), jnp.zeros(()))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Target:
    call: Call
    outline: Outline = field(metadata={"static": True})
    layout: Layout
    constraints: Params
    rows: jax.Array | None = None  # the minibatch, or None for all the data
    # Whether the data differ from those surveyed, so that all units must move as one.
    together: jax.Array | None = None

    @property
    def can_jump(self) -> bool:
        """Whether draws from the prior are worth proposing. In many dimensions none is accepted."""
        drawable = any(site.drawable for site in self.outline.latents)
        return drawable and self.layout.structure.dim <= 10

    @property
    def size(self) -> int:
        """About how many numbers one evaluation touches."""
        count = sum(math.prod(site.shape + site.event) for site in self.outline.sites)
        return max(1, int(count / self.scale))

    @property
    def scale(self) -> float:
        batching = self.outline.batching
        return 1.0 if self.rows is None or not batching else batching.size / len(self.rows)

    def parts(self, theta: Params, z: jax.Array) -> Parts:
        return self._gather(self._read(theta, z), z)

    def redraw(self, theta: Params, z: jax.Array, key: jax.Array) -> tuple[jax.Array, Parts]:
        """Replace each drawable latent with a draw from its prior."""
        names = [site.name for site in self.outline.latents if site.drawable]
        reading = self._read(theta, z, draw=names, key=key)
        z = self.layout.pack(reading.latents, z)
        return z, self._gather(reading, z)

    def gradient(self, fn: Callable) -> Callable:
        """As ``jax.grad(fn, has_aux=True)``, in whichever mode the model allows."""
        return (jax.grad if self.layout.structure.reversible else jax.jacfwd)(fn, has_aux=True)

    def value_and_slope(self, theta: Params, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each unit's log density, and its gradient in that unit's latents."""

        def summed(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            units = self.parts(theta, z).units
            return units.sum(), units

        slope, units = self.gradient(summed)(z)
        return units, slope

    def score(self, theta: Params, z: jax.Array) -> tuple[Params, Parts]:
        """The objective's gradient in the params."""

        def total(theta: Params) -> tuple[jax.Array, Parts]:
            parts = self.parts(theta, z)
            return parts.total, parts

        return self.gradient(total)(theta) if jax.tree.leaves(theta) else (theta, total(theta)[1])

    def _read(self, theta: Params, z: jax.Array, **drawing: Any) -> Reading:
        params = constrain(self.constraints, theta)
        return read(self.call, self.outline, params, self.layout.unpack(z), self.rows, **drawing)

    def _gather(self, reading: Reading, z: jax.Array) -> Parts:
        layout, outline = self.layout, self.outline
        in_units = dict(layout.structure.terms)
        units, prior = jnp.zeros(len(z)), jnp.zeros(len(z))
        loose: Any = jnp.zeros(())
        unread = {}
        if layout.spare is not None:
            spare = layout.spare if self.rows is None else layout.spare[self.rows]
            unread = layout.unpack(spare)
        counted = [site.name for site in outline.latents if site.weighted]
        terms = {}
        for site in outline.sites:
            log_prob, weight = reading.terms[site.name]
            if site.masked and site.name in unread:
                hidden = unread[site.name].reshape(log_prob.shape + (-1,)).all(-1)
                log_prob = jnp.where(hidden, 0.0, log_prob)
            terms[site.name] = log_prob if weight is None else weighted(weight, log_prob)
            if site.name in in_units:
                # Counts on a unit's latents repeat the unit. On its data alone, they repeat those.
                inside, outside = layout.by_unit(
                    site.name, log_prob if counted else terms[site.name]
                )
                units, loose = units + inside, loose + outside
            else:
                loose += terms[site.name].sum()
            if outline.batching and outline.batching.name in dict(site.plates):
                terms[site.name] *= self.scale
            if site.name in reading.priors and site.name in in_units:
                prior += layout.by_unit(site.name, reading.priors[site.name])[0]
        if layout.spare is not None:
            # Any proper density leaves the marginal likelihood as it was.
            units += jnp.where(spare, standard_normal(z), 0.0).sum(-1)
        weights = jnp.full(len(z), self.scale)
        if counted:
            counts = {name: jnp.asarray(reading.terms[name].weight) for name in counted}
            total_count = sum(layout.by_unit(name, x)[0] for name, x in counts.items())
            elements = sum(layout.by_unit(name, jnp.ones_like(x))[0] for name, x in counts.items())
            weights *= jnp.where(elements > 0, total_count / jnp.maximum(elements, 1), 1.0)
        if self.together is not None:
            units += jnp.where(self.together, loose / max(len(z), 1), 0.0)
        return Parts(units, weights, _total(terms), prior, terms)
