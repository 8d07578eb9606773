"""The paper's implicit prior: a neural network applied to standard normal noise."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_fourier.global_sites import global_param, global_sample


def _initial_weights(latent_dim: int, hidden: Sequence[int], dim: int) -> dict[str, Any]:
    """A linear map plus a residual of zero, so that the prior starts as a normal."""
    rng = np.random.default_rng(0)
    layers = []
    for fan_in, fan_out in pairwise([latent_dim, *hidden]):
        weight = rng.standard_normal((fan_in, fan_out)) / np.sqrt(fan_in)
        layers.append({"weight": weight, "bias": rng.standard_normal(fan_out)})
    weights = {
        # With fewer latents than outputs, every output still starts with a variance of one.
        "linear": np.eye(latent_dim)[:, np.arange(dim) % latent_dim],
        "offset": np.zeros(dim),
        "layers": layers,
        "skew": np.zeros(dim if hidden else 0),
        "residual": np.zeros((hidden[-1] if hidden else 0, dim)),
    }
    return jax.tree.map(lambda x: jnp.asarray(x, float), weights)


def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    # A product with one row or column fuses with its neighbours only if written out.
    return jnp.sum(x[..., None] * matrix, axis=-2) if 1 in matrix.shape else x @ matrix


def _departure(weights: dict[str, Any]) -> jax.Array:
    """The price in nats of leaving the normal: for skew, for the rest, and for each hidden unit.

    Logarithms make it nearly a fixed charge: noise cannot pay it, and a real feature is hardly
    shrunk. The inner weights decay too, or they would grow in place of the outer ones.
    """
    squares = jnp.mean(weights["residual"] ** 2, axis=1)
    at_all, units = jnp.log1p(squares.sum() / 0.05**2), jnp.log1p(squares / 0.1**2)
    inner = sum(jnp.sum(layer["weight"] ** 2) for layer in weights["layers"])
    skewed = jnp.log1p(jnp.mean(weights["skew"] ** 2) / 0.05**2)
    return 2 * at_all + 0.5 * skewed + 0.3 * units.sum() + 0.05 * inner


def implicit_prior(
    name: str,
    dim: int | None = None,
    *,
    latent_dim: int | None = None,
    hidden: int | Sequence[int] = (16,),
    init_loc: Any = 0.0,
    init_scale: Any = 1.0,
    penalty: float = 1.0,
) -> jax.Array:
    """A latent ``u = h(z)``, where z is standard normal and the network h is learned.

    Call it inside the plate. The noise is the site ``f"{name}_z"``, the weights are the param
    ``f"{name}$params"``, and u is recorded as the deterministic site ``name``. To draw from the
    fitted prior, use ``numpyro.infer.Predictive(model, params=result.params, ...)``.

    Args:
        name: The site's name.
        dim: The length of u, or None for a scalar.
        latent_dim: The length of z, which may be less than that of u. None makes them equal.
        hidden: The widths of the hidden layers.
        init_loc: The mean at which the prior starts.
        init_scale: The standard deviation at which it starts. The network works in these units,
            so give the rough location and size of u if those are far from 0 and 1.
        penalty: Multiplies a penalty of a few nats on departures from the normal. With 0, as in
            the paper, a long fit drifts towards a spiky prior.

    Returns:
        u, with the plate's shape followed by ``dim``.
    """
    hidden = (hidden,) if isinstance(hidden, int) else tuple(hidden)
    outputs = 1 if dim is None else dim
    inputs = outputs if latent_dim is None else latent_dim
    for label, size in (("dim", outputs), ("latent_dim", inputs), *(("hidden", h) for h in hidden)):
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"implicit_prior: `{label}` must be a positive integer, not {size!r}.")
    if not isinstance(init_scale, jax.core.Tracer) and not (np.asarray(init_scale) > 0).all():
        raise ValueError(f"implicit_prior: `init_scale` must be positive, not {init_scale}.")

    if not isinstance(penalty, jax.core.Tracer) and not 0 <= penalty < np.inf:
        raise ValueError(f"implicit_prior: `penalty` must be zero or positive, not {penalty}.")

    weights = global_param(f"{name}$params", _initial_weights(inputs, hidden, outputs))
    z = numpyro.sample(f"{name}_z", dist.Normal(jnp.zeros(inputs), 1.0).to_event(1))
    u = _product(z, weights["linear"])
    if hidden:
        features = z
        for layer in weights["layers"]:
            features = jax.nn.squareplus(_product(features, layer["weight"]) + layer["bias"], 1)
        # In units of the linear part, so that the penalty is free of the units of u.
        spread = jnp.sqrt(jnp.sum(weights["linear"] ** 2, axis=0))
        y = u / spread + _product(features, weights["residual"])
        # The last layer is a monotone cubic, so that skewing a margin takes one weight, not many.
        bend = weights["skew"] * y
        u = spread * y * (1 + bend + bend**2 / 3)
        cost = dist.Unit(-penalty * _departure(weights))
        global_sample(f"{name}_penalty", cost, jnp.zeros(0), is_auxiliary=True, is_penalty=True)
    u = u + weights["offset"]
    u = u[..., 0] if dim is None else u
    return numpyro.deterministic(name, jnp.asarray(init_loc) + jnp.asarray(init_scale) * u)
