"""The bases of a series in several dimensions: a multivariate normal, or independent scalars.

Independent scalars are a batch under ``to_event(1)``, or a tuple of any families.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import erf
from numpyro.distributions import constraints

from numpyro_fourier.density import bases, batching, inputs, special, supports
from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.density.warped import WarpedNormal, whitened

_KINDS = (
    "Use a MultivariateNormal, scalar bases under .to_event(1), or a list of scalar bases with one "
    "for each coordinate."
)


def is_vector(base: Any) -> bool:
    return isinstance(base, list | tuple) or bool(getattr(base, "event_shape", ()))


def is_normal(base: Any) -> bool:
    return isinstance(base, dist.MultivariateNormal | WarpedNormal)


def _unexpanded(base: Any) -> Any:
    return _unexpanded(base.base_dist) if isinstance(base, dist.ExpandedDistribution) else base


def _is_circle(margin: Any) -> bool:
    return isinstance(margin, FourierBasis) and margin.is_circular


def _check_margin(margin: Any, name: str) -> None:
    inputs.check_base(margin, name)
    if _is_circle(margin := _unexpanded(margin)) and margin.num_freqs:
        raise ValueError(
            f"`{name}` is a circle with a series of its own, but a circle has a uniform base. Use "
            "FourierBasis.on_circle([[1, 0]], period), and leave its shape to the joint series."
        )


def shapes(base: Any) -> tuple[tuple[int, ...], int]:
    """The batch shape and the dimension of a base, which is checked."""
    if isinstance(base, list | tuple) and base:
        for j, margin in enumerate(base):
            _check_margin(margin, f"base_dist[{j}]")
        named = {f"`base_dist[{j}]`": margin.batch_shape for j, margin in enumerate(base)}
        return inputs.broadcast(**named), len(base)
    if not isinstance(base, dist.Distribution):
        raise TypeError(f"`base_dist` is {base!r}, not a NumPyro distribution. {_KINDS}")
    plain = _unexpanded(base)
    if len(base.event_shape) != 1 or not (is_normal(plain) or isinstance(plain, dist.Independent)):
        raise ValueError(
            f"`base_dist` is a {type(plain).__name__} with event shape {base.event_shape}. {_KINDS}"
        )
    if isinstance(plain, dist.Independent):
        _check_margin(plain.base_dist, "base_dist")
    return base.batch_shape, base.event_shape[0]


def padded(base: Any, rank: int) -> Any:
    """As ``batching.pad``, and without any expansion."""
    if isinstance(base, list | tuple):
        return tuple(batching.pad(_unexpanded(margin), rank) for margin in base)
    if is_normal(base := _unexpanded(base)):
        return batching.pad(base, rank)
    margins = batching.pad(_unexpanded(base.base_dist), rank + 1)
    return dist.Independent(margins.expand(margins.batch_shape[:-1] + base.event_shape), 1)


def _each(base: Any, method: Callable[..., Any], *arrays: Array) -> Any:
    """Call ``method(margin, *entries)`` for independent scalars, along the arrays' last axis."""
    if not isinstance(base, tuple):
        return method(_unexpanded(base.base_dist), *arrays)
    found = [method(margin, *(x[..., j] for x in arrays)) for j, margin in enumerate(base)]
    return jax.tree.map(lambda *x: jnp.stack(jnp.broadcast_arrays(*x), -1), *found)


def _on_line(margin: Any) -> Any:
    return margin.base_dist if _is_circle(margin) else margin


def circles(base: Any) -> np.ndarray:
    """Which coordinates are angles."""
    if isinstance(base, tuple):
        return np.array([_is_circle(margin) for margin in base])
    circular = isinstance(base, dist.Independent) and _is_circle(_unexpanded(base.base_dist))
    return np.full(base.event_shape, circular)


def support(base: Any) -> constraints.Constraint:
    if is_normal(base):
        return constraints.real_vector
    margins = base if isinstance(base, tuple) else [_unexpanded(base.base_dist)]
    own = [x.support if _is_circle(x) else supports.support_of(x) for x in margins]
    if len(own) == 1 and not isinstance(base, tuple):
        return constraints.independent(own[0], 1)
    own = jax.tree.map(lambda bound: bound[..., None] if np.ndim(bound) else bound, own)
    return constraints.independent(constraints.cat(own, -1), 1)


def wrap(base: Any, value: Array) -> Array:
    """Bring any angles into the support."""
    if not circles(base).any():
        return value
    return _each(base, lambda margin, x: margin._wrap(x) if _is_circle(margin) else x, value)


def locate(base: Any, value: Array) -> tuple[Array, Array]:
    """Each coordinate's cdf less one half, after any whitening, and the log density."""
    if not is_normal(base):
        found = _each(base, lambda x, y: bases.locate(_on_line(x), y), wrap(base, value))
        return jnp.where(found.upper, found.inner, -found.inner), found.log_density.sum(-1)
    finite = jnp.isfinite(value).all(-1)
    value = jnp.where(finite[..., None], value, base.loc)
    z, log_det = base.to_normal(value) if isinstance(base, WarpedNormal) else whitened(base, value)
    logs = log_det - (z * z + math.log(2 * math.pi)).sum(-1) / 2
    return erf(z / math.sqrt(2)) / 2, jnp.where(finite, logs, -jnp.inf)


def _quantile(margin: Any, tail: Array, upper: Array) -> Array:
    value = bases.quantile(_on_line(margin), upper, special.log_positive(tail), tail)
    return margin._before_seam(value) if _is_circle(margin) else value


def quantile(base: Any, tail: Array, upper: Array) -> Array:
    """The value whose coordinates, after any whitening, have these probabilities beyond them."""
    if not is_normal(base):
        return _each(base, _quantile, tail, upper)
    z = _quantile(dist.Normal(), tail, upper)
    if isinstance(base, WarpedNormal):
        return base.from_normal(z)
    return base.loc + (base.scale_tril * z[..., None, :]).sum(-1)


def independent_waves(base: Any, reach: int, like: Array) -> tuple[Array, Array]:
    """Each scalar base's mean, and about it what ``cube.moments`` needs.

    A series of two equal terms is 1 plus a cosine or a sine, so its own moments give the integrals.
    """
    coefs = np.zeros((2, reach + 1, reach + 1, 2), like.dtype)
    coefs[..., 0, 0] = 1
    coefs[0, 1:, 1:, 0] = np.eye(reach)
    coefs[1, 1:, 1:, 1] = -np.eye(reach)

    def of(margin: Any, zero: Array) -> tuple[Array, Array]:
        pairs = coefs.reshape(2, reach + 1, *(1,) * zero.ndim, reach + 1, 2)
        waved = FourierBasis(pairs + zero[..., None, None], _on_line(margin), validate_args=False)
        mean, variance = waved.mean, waved.variance
        both = jnp.stack([mean - mean[0, 0], variance + (mean - mean[0, 0]) ** 2], 1)
        own = both[0, :, :1]
        parts = (both - own)[:, :, 1:]
        return mean[0, 0], jnp.concatenate([own, jax.lax.complex(*parts)], 1)

    centre, waves = _each(base, of, like)
    return centre, jnp.moveaxis(waves, (0, 1), (-2, -1))


def mean_direction(base: Any, resultants: Array) -> Array:
    """For the coordinates that are angles. The others get zero."""

    def of(margin: Any, resultant: Array) -> Array:
        if not _is_circle(margin):
            return jnp.zeros_like(resultant.real)
        turn = jnp.angle(jnp.where(resultant == 0, 1, resultant)) / (2 * math.pi)
        return margin._before_seam(margin.base_dist.low + margin.period * (0.5 + turn))

    return _each(base, of, resultants)
