"""The user's likelihood: the one place where a fit calls JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from numpyro_fourier.fits.rowwise import NoUnknowns
from numpyro_fourier.fits.supports import Support

# Every call has this shape, so a likelihood is compiled once for any number of rows.
_BATCH = 2048
NODES = 11


class Likelihood:
    """``function(u, *covariates).log_prob(data)`` in float64, for any pairs of row and u."""

    def __init__(self, function: Callable[..., dist.Distribution], support: Support) -> None:
        if not callable(function) or isinstance(function, dist.Distribution):
            raise TypeError(
                "`likelihood` must be a function of the latent u that returns a NumPyro "
                "distribution, such as `lambda u: dist.Normal(u, 1.0)`; "
                f"got {type(function).__name__}."
            )
        self.function, self.support = function, support
        # Beyond these links the function loses its digits, and is held at its last good value.
        self.limits = support.link_range
        self._compile()

    def _compile(self) -> None:
        # Not shared between fits: the function may read variables that have since changed.
        def batch(u: jax.Array, row: list[jax.Array]) -> jax.Array:
            return jax.vmap(jax.vmap(self._one, (0, None)))(u, row)

        self._batch = jax.jit(batch)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_batch"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._compile()

    def _distribution(self, u: Any, row: list[Any]) -> tuple[dist.Distribution, Any]:
        """The function sees a data set of one row, so that it may index columns."""
        data, *covariates = (column[None] for column in row)
        result = NoUnknowns(self.function)(jnp.reshape(u, (1,)), *covariates)
        if not isinstance(result, dist.Distribution):
            raise TypeError(
                f"`likelihood` returned {type(result).__name__}. It must return a NumPyro "
                "distribution of the data, not a log density or a sample."
            )
        shape = result.batch_shape + result.event_shape
        if len(shape) > data.ndim or any(
            size not in (1, wanted)
            for size, wanted in zip(shape[::-1], data.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"For one row of data, of shape {data.shape[1:]}, `likelihood` returned a "
                f"distribution of shape {shape}. Pass each array that varies by row as a "
                "covariate: fit_prior(lambda u, se: dist.Normal(u, se), data, se)."
            )
        return result, data

    def _one(self, u: jax.Array, row: list[jax.Array]) -> jax.Array:
        distribution, data = self._distribution(u, row)
        support = distribution.support
        if support is constraints.circular:
            data = jnp.mod(data + jnp.pi, 2 * jnp.pi) - jnp.pi
        value = jnp.sum(distribution.log_prob(data))
        if support is not None and not constraints.is_dependent(support):
            value = jnp.where(jnp.all(support(data)), value, -jnp.inf)
        # Overflow far in a tail gives NaN. check_defined looks where it would matter.
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def at_values(self, columns: list[np.ndarray], rows: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The log-likelihood of row ``rows[i]`` at each ``u[i, j]``."""
        if u.shape[1] != NODES:
            wide = np.pad(u, [(0, 0), (0, -u.shape[1] % NODES)], mode="edge")
            repeated = np.repeat(rows, wide.shape[1] // NODES)
            values = self.at_values(columns, repeated, wide.reshape(-1, NODES))
            return values.reshape(wide.shape)[:, : u.shape[1]]
        result = np.empty(u.shape)
        with jax.enable_x64(True):
            for start in range(0, len(rows), _BATCH):
                stop = min(start + _BATCH, len(rows))
                index: Any = slice(start, stop)
                if stop - start < _BATCH:
                    index = np.minimum(np.arange(start, start + _BATCH), stop - 1)
                try:
                    values = self._batch(u[index], [column[rows[index]] for column in columns])
                except (
                    jax.errors.TracerArrayConversionError,
                    jax.errors.ConcretizationTypeError,
                ) as error:
                    raise TypeError(
                        "`likelihood` is compiled by JAX, so it must use jax.numpy in place of "
                        "numpy or math, and jnp.where in place of `if`."
                    ) from error
                result[start:stop] = np.asarray(values)[: stop - start]
        return result

    def complaint(self, columns: list[np.ndarray], row: int, u: float) -> str | None:
        """NumPyro's objection to the distribution's arguments for one row and u, if it has one.

        Compiled code skips these checks, and some distributions then clip silently.
        """
        with jax.enable_x64(True):
            try:
                values = [jnp.asarray(column[row]) for column in columns]
                self._distribution(u, values)[0].validate_args(strict=False)
            except ValueError as error:
                return str(error)
        return None
