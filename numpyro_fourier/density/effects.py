"""Random effects that declare their own sds, correlations and shape."""

from numbers import Integral
from typing import Any, Literal

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from numpyro_fourier.density.learned import learned_prior
from numpyro_fourier.global_sites import global_param

# Times epsilon, on the diagonal, so that correlations of 1 still have a Cholesky factor.
_JITTER = 1e3


def _check_size(value: Any, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(
            f"`{name}` must be a Python integer, not {value!r}. Work it out before the model runs."
        )
    if int(value) < 1:
        raise ValueError(f"`{name}` is {value}. Give at least 1.")


def random_effects(
    name: str,
    num_groups: int,
    dim: int | None = None,
    *,
    correlated: bool = True,
    shape: Literal["normal", "learned"] = "normal",
) -> Array:
    """Declare an effect for each group, with mean 0, and return them all.

    The params are ``f"{name}_sd"`` and, for correlated vectors, the matrix ``f"{name}_corr"``.
    The site ``name`` holds the effects. They are a linear map of the standardised latent
    ``f"{name}_decentered"``, so that a fit converges even at an sd of 0 or a correlation of 1.
    Call this outside any plate: it makes its own, ``f"{name}_groups"``.

    Args:
        name: The effects' site, and the prefix of the other names.
        num_groups: How many groups there are.
        dim: None for one number a group, or the length of each group's vector.
        correlated: Whether a vector's entries may be correlated.
        shape: ``"normal"``, or ``"learned"`` for the shape of a :func:`learned_prior`.

    Returns:
        An array of shape ``(num_groups,)`` or ``(num_groups, dim)``, to index by each row's group.
    """
    _check_size(num_groups, "num_groups")
    if dim is not None:
        _check_size(dim, "dim")
    if shape not in ("normal", "learned"):
        raise ValueError(f'`shape` is {shape!r}. Choose "normal" or "learned".')
    event = () if dim is None else (int(dim),)
    scale = global_param(f"{name}_sd", jnp.ones(event), constraint=constraints.positive)
    if correlated and dim is not None and dim > 1:
        corr = global_param(f"{name}_corr", jnp.eye(dim), constraint=constraints.corr_matrix)
        jitter = _JITTER * jnp.finfo(jnp.result_type(corr)).eps * jnp.eye(dim)
        scale = scale[:, None] * jnp.linalg.cholesky(corr + jitter)
    if shape == "learned":
        standard = learned_prior(name, dim, standardize=True)
    else:
        standard = dist.Normal(jnp.zeros(event), 1.0).to_event(len(event))
    with numpyro.plate(f"{name}_groups", int(num_groups)):
        z: Any = numpyro.sample(f"{name}_decentered", standard, infer={"effects_scale": scale})
        if z.shape != (num_groups, *event):
            raise ValueError(
                f"The effects '{name}' have shape {z.shape}, not {(num_groups, *event)}. Call "
                "random_effects outside any plate, and index what it returns by each row's group."
            )
        return jnp.asarray(
            numpyro.deterministic(name, z @ scale.T if scale.ndim > 1 else z * scale)
        )
