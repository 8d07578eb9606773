"""Beta and Dirichlet latents in logarithms, since much of their mass may round to 1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist


def concentration(fn: Any) -> jax.Array | None:
    """By category, if the distribution is one of these and has no mask."""
    while isinstance(fn, dist.ExpandedDistribution | dist.Independent):
        fn = fn.base_dist
    if type(fn) in (dist.Beta, dist.BetaProportion):
        return jnp.stack(jnp.broadcast_arrays(fn.concentration1, fn.concentration0), -1)
    return fn.concentration if type(fn) is dist.Dirichlet else None


def _offsets(count: int) -> jax.Array:
    """By which NumPyro's stick-breaking makes zero the centre."""
    return jnp.log(count - 1.0 - jnp.arange(count - 1))


def draw(key: jax.Array, alpha: jax.Array, shape: tuple[int, ...], is_beta: bool) -> jax.Array:
    """In unconstrained space. ``shape`` is that of the constrained values."""
    logs = jax.random.loggamma(key, alpha, (*shape, 2) if is_beta else shape)
    later = jax.lax.cumlogsumexp(logs[..., 1:], logs.ndim - 1, reverse=True)
    z = logs[..., :-1] - later + _offsets(logs.shape[-1])
    return z[..., 0] if is_beta else z


def log_jacobian(alpha: jax.Array, z: jax.Array, value: jax.Array) -> jax.Array:
    """With what the density loses by being evaluated at the rounded ``value``."""
    if value.shape == z.shape:
        z, value = z[..., None], jnp.stack([value, 1 - value], -1)
    z, zero = z - _offsets(value.shape[-1]), jnp.zeros_like(z[..., :1])
    left = jnp.concatenate([zero, jnp.cumsum(jax.nn.log_sigmoid(-z), -1)], -1)
    logs = left + jnp.concatenate([jax.nn.log_sigmoid(z), zero], -1)
    return (alpha * logs - (alpha - 1) * jnp.log(value)).sum(-1)
