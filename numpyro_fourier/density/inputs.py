"""Checks on what users pass to the distributions. Traced values cannot be checked."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_fourier.columns import as_numpy, first_row
from numpyro_fourier.density import families, supports
from numpyro_fourier.density.series import MAX_NUM_FREQS


def is_concrete(*values: Any) -> bool:
    """Return whether no value, nor any entry of a list, is being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def as_array(value: Any, name: str) -> Any:
    """Return an array or a Python number. Concrete input stays concrete, even under jit."""
    if isinstance(value, jax.Array | int | float):
        return value
    if value is None:
        raise TypeError(f"`{name}` is None. Give a number or an array.")
    return as_numpy(value, name) if is_concrete(value) else jnp.asarray(value)


def as_real(value: Any, name: str) -> Any:
    """Like :func:`as_array`, for real numbers; integers become floats."""
    value = as_array(value, name)
    if isinstance(value, int | float):
        return float(value)
    if jnp.iscomplexobj(value):
        raise TypeError(f"`{name}` is complex. Give real numbers.")
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value.astype(jnp.result_type(float))
    return value if value.dtype.itemsize >= 4 else value.astype(np.float32)


def refuse(bad: Any, problem: str, fix: str) -> None:
    """Raise a ValueError that gives the first position at which ``bad`` is true, if any."""
    if np.any(bad):
        where = f" at {first_row(np.asarray(bad))}" if np.ndim(bad) else ""
        raise ValueError(f"{problem}{where}. {fix}")


def check_finite(value: Any, name: str) -> None:
    if is_concrete(value):
        refuse(~np.isfinite(value), f"`{name}` is not finite", "Give finite numbers.")


def check_positive(value: Any, name: str) -> None:
    check_finite(value, name)
    if is_concrete(value):
        refuse(np.asarray(value) <= 0, f"`{name}` is not positive", "Give a value above zero.")


def check_not_nan(value: Any, name: str) -> None:
    if is_concrete(value):
        fix = "Drop the missing values, or hide them with numpyro.handlers.mask."
        refuse(np.isnan(value), f"`{name}` is NaN", fix)


def check_order(low: Any, high: Any, allow_equal: bool = False) -> None:
    if is_concrete(low, high):
        # Compare in the precision that the computation will have.
        low, high = (np.asarray(end, jnp.result_type(float)) for end in (low, high))
        fix = "Swap the bounds if they are reversed."
        refuse(low > high, "`low` is above `high`", fix)
        fix = f"Widen the interval; {low.dtype} cannot tell its ends apart."
        refuse((low == high) & (not allow_equal), "`low` equals `high`", fix)


def check_num_freqs(num_freqs: Any, name: str = "num_freqs") -> int:
    """Return a valid number of frequencies as an int."""
    if isinstance(num_freqs, bool) or not isinstance(num_freqs, Integral):
        raise TypeError(f"`{name}` must be a Python integer, such as 12, not {num_freqs!r}.")
    if not 0 <= int(num_freqs) <= MAX_NUM_FREQS:
        raise ValueError(
            f"`{name}` asks for {num_freqs} frequencies, but num_freqs must be from 0 to "
            f"{MAX_NUM_FREQS}. Most densities need 8 to 64."
        )
    return int(num_freqs)


def as_pairs(coefs: Any, count: str = "N + 1") -> Array:
    """Return coefficients as real pairs, of shape ``(..., count, 2)``."""
    coefs = as_array(coefs, "coefs")
    shape = np.shape(coefs)
    if jnp.iscomplexobj(coefs) and shape:
        xp = np if is_concrete(coefs) else jnp
        coefs = xp.asarray(coefs)
        coefs = xp.stack([coefs.real, coefs.imag], -1)
    if np.ndim(coefs) < 2 or coefs.shape[-1] != 2 or coefs.shape[-2] == 0:
        raise ValueError(
            f"`coefs` has shape {shape}, but must be real with shape (..., {count}, 2), as [real, "
            f"imaginary] pairs, or complex with shape (..., {count}). For coefficients with no "
            "imaginary part, pass `coefs + 0j`."
        )
    check_num_freqs(coefs.shape[-2] - 1, "coefs")
    return as_real(coefs, "coefs")


def check_pairs(coefs: Any) -> None:
    """Refuse coefficients that define no density."""
    if is_concrete(coefs):
        info = np.finfo(jnp.result_type(coefs))
        largest = np.abs(np.asarray(coefs)).max((-2, -1))
        fix = "Give finite numbers; only their ratios matter, so large ones can be scaled down."
        refuse(~(largest <= info.max), f"`coefs` is not finite in {info.dtype}", fix)
        fix = "At least one must be non-zero; (1, 0, ..., 0) gives the base distribution."
        refuse(largest < info.tiny, f"`coefs` is all zero in {info.dtype}", fix)


def check_base(base: Any, name: str = "base_dist") -> None:
    """Refuse anything but a scalar continuous distribution with a cdf."""
    example = "Use a scalar continuous distribution, such as dist.Normal(0.0, 1.0)."
    if not isinstance(base, dist.Distribution):
        raise TypeError(f"`{name}` is {base!r}, not a NumPyro distribution. {example}")
    family, steps = supports.unwrap(base)
    kind = type(family).__name__
    if base.event_shape:
        raise ValueError(
            f"`{name}` is multivariate, with event shape {base.event_shape}. {example} For a "
            "joint series, use MultivariateFourierBasis."
        )
    if family.is_discrete:
        raise ValueError(f"`{name}` is a discrete distribution, {kind}. {example}")
    if not families.has_cdf(family):
        raise ValueError(
            f"`{name}` is a {kind}, which has no cdf. Choose a family that has one; for angles, "
            "use FourierBasis.on_circle."
        )
    try:
        supports.is_decreasing(steps)
    except NotImplementedError as error:
        fix = "Give it a `sign` property: 1 if it increases and -1 if it decreases."
        raise ValueError(f"`{name}` has a transform of unknown direction. {fix}") from error
    if isinstance(family, dist.Uniform):
        check_finite(family.low, "low")
        check_finite(family.high, "high")
        check_order(family.low, family.high)
    if not type(family).__module__.startswith(("numpyro.", "numpyro_fourier.")):
        lost = set(vars(family)) - set(vars(jax.tree.map(lambda leaf: leaf, family)))
        if lost:
            raise ValueError(
                f"`{name}` is a {kind}, which loses {sorted(lost)} under jit. List arrays in its "
                "`pytree_data_fields` and anything else in its `pytree_aux_fields`."
            )


def broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Broadcast shapes, naming them if they do not match."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"The shapes of {listed} do not broadcast. Give each the same number of rows."
        ) from None
