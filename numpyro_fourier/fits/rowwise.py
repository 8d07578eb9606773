"""Checks that a likelihood is a fixed function of one row, which is how a fit evaluates it."""

from collections.abc import Callable
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

# The size of the trial block. A prime is unlikely to broadcast against a constant by accident.
_BLOCK = 61
# Compiled for one row or for many, the same arithmetic differs by far less, even in float32.
_SAME = 1e-5


class NoUnknowns(Messenger):
    """Refuses the sites that would be frozen or ignored, since only the prior is learned."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("param", "sample", "mutable"):
            raise TypeError(
                f"`likelihood` has the {msg['type']} site {msg['name']!r}, but fit_prior learns "
                "only the prior. Put a number in its place, pass regression covariates as "
                "`prior_mean`, or write the whole model with fourier_param and fit it by ALMOND."
            )


def _differs(together: np.ndarray, alone: np.ndarray) -> bool:
    """Compare an argument of the distribution, with the rows first in both or shared by all."""
    a, b = (np.asarray(x, float).reshape(len(x), -1) for x in (together, alone))
    size = np.abs(b[np.isfinite(b)]).max(initial=0.0)
    return not np.allclose(a, b, rtol=0, atol=_SAME * size, equal_nan=True)


def _mixes(function: Callable[..., Any], arguments: list[np.ndarray]) -> bool | None:
    """Whether rows get other distributions together than alone. None if they cannot be together."""

    def leaves(*values: jax.Array) -> list[jax.Array]:
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(function(*values))]

    def both_ways(*values: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        return leaves(*values), jax.vmap(leaves)(*(value[:, None] for value in values))

    try:
        with jax.enable_x64(True):
            together, alone = jax.jit(both_ways)(*arguments)
    except (TypeError, ValueError):
        # JAX and NumPyro raise these for shapes that do not broadcast. One row is known to work.
        return None
    size = len(arguments[0])
    if len(together) != len(alone) or not any(size in leaf.shape for leaf in together):
        return None
    by_row = [
        np.moveaxis(leaf, leaf.shape.index(size), 0) if size in leaf.shape else leaf[None]
        for leaf in map(np.asarray, together)
    ]
    if any(a[0].size != b.size // size for a, b in zip(by_row, alone, strict=True)):
        return None
    return any(_differs(a, np.asarray(b)) for a, b in zip(by_row, alone, strict=True))


def check_rowwise(
    function: Callable[..., Any], latents: np.ndarray, covariates: list[np.ndarray]
) -> None:
    """Refuse a function, such as ``x / x.mean()``, that reads other rows than its own."""
    flat = [column.reshape(len(column), -1) for column in covariates]
    # With each covariate's extremes in the block, a rare value cannot hide a dependence.
    extremes = [int(row) for x in flat for row in (*x.argmin(axis=0), *x.argmax(axis=0))]
    widths = {width for column in covariates for width in column.shape[1:]}
    size = next(n for n in count(max(_BLOCK, len(extremes))) if n not in widths)
    spread = np.linspace(0, len(latents) - 1, size - len(extremes)).astype(int).tolist()
    arguments = [column[extremes + spread] for column in (latents, *covariates)]
    mixes = _mixes(function, arguments)
    if mixes is None:
        # Beside a matrix, one value for each row has to be a column.
        mixes = _mixes(function, [x[:, None] if x.ndim == 1 else x for x in arguments])
    if mixes:
        raise ValueError(
            "`likelihood` reads across rows, as x.mean(), x[0] and len(x) do, but a fit gives it "
            "one row at a time. Work such things out first and pass the result as a covariate: "
            "fit_prior(lambda u, x: ..., data, x / x.mean()). Within a row, use axis=-1."
        )
