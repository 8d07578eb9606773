"""The Fourier basis distribution in several dimensions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_fourier.density import batching, cube, inputs, roots, vector_bases, warped
from numpyro_fourier.density.series import MAX_NUM_FREQS


def _checked_frequencies(frequencies: Any, count: int, dim: int) -> cube.Frequencies:
    if not inputs.is_concrete(frequencies):
        raise TypeError(
            "`frequencies` is being traced, but it sets the shape of the computation. Make it a "
            "NumPy array, and not an argument of a model or of a function under jit."
        )
    rows = np.asarray(inputs.as_array(frequencies, "frequencies"))
    if rows.shape != (count, dim):
        raise ValueError(
            f"`frequencies` has shape {rows.shape}, but there are {count} coefficients and the "
            f"base has {dim} dimensions. Give it the shape ({count}, {dim})."
        )
    inputs.refuse(
        ~np.isfinite(rows) | (rows != np.round(rows.real)),
        "`frequencies` is not a whole number",
        "Give integers, or the density would not integrate to 1.",
    )
    inputs.refuse(
        abs(rows) > MAX_NUM_FREQS,
        f"`frequencies` is beyond {MAX_NUM_FREQS} in size",
        "Most densities need no more than 8.",
    )
    first = np.unique(rows, axis=0, return_index=True)[1]
    inputs.refuse(
        ~np.isin(np.arange(count), first),
        "`frequencies` repeats a vector",
        "Keep each once, with the sum of its coefficients.",
    )
    return cube.Frequencies(rows.real)


@jax.jit
def _log_prob(density: "MultivariateFourierBasis", value: Array) -> Array:
    value = density._aligned(value)
    missing = jnp.isnan(value)
    centred, log_base = vector_bases.locate(density.base_dist, jnp.where(missing, 0.5, value))
    found = cube.log_density(density.coefs.astype(value.dtype), density._frequencies, centred)
    return jnp.where(missing.any(-1), jnp.nan, found + log_base)


@jax.jit
def _draw(density: "MultivariateFourierBasis", uniform: Array) -> Array:
    coefs = density.coefs.astype(uniform.dtype)
    tail, upper = cube.invert(coefs, density._frequencies, *roots.from_nearer_end(uniform))
    return vector_bases.quantile(density.base_dist, tail, upper)


def _normal_moments(coefs: Array, frequencies: cube.Frequencies, base: Any) -> tuple[Array, Array]:
    if isinstance(base, warped.WarpedNormal):
        return warped.moments(base, coefs, frequencies)
    (mean, covariance), root = cube.normal_moments(coefs, frequencies), base.scale_tril
    covariance = jnp.einsum("...ij,...jk,...lk", root, covariance, root, precision="highest")
    return base.loc + (root * mean[..., None, :]).sum(-1), covariance


@jax.jit
def _moments(density: "MultivariateFourierBasis") -> tuple[Array, Array]:
    """With any angle taken as a number on a line."""
    base, frequencies, zero = density.base_dist, density._frequencies, density._aligned(0.0)
    coefs = density.coefs.astype(zero.dtype)
    if vector_bases.is_normal(base):
        mean, covariance = _normal_moments(coefs, frequencies, base)
    else:
        centre, own = vector_bases.independent_waves(base, frequencies.reach, zero)
        mean, covariance = cube.moments(coefs, frequencies, own)
        # Differences of infinite moments are NaN, where the base's own say which they are.
        mean = jnp.where(jnp.isfinite(centre), centre + mean, centre)
        unbounded = own[..., 1, :1].real * np.eye(zero.shape[-1]) == jnp.inf
        covariance = jnp.where(unbounded, jnp.inf, covariance)
    return mean + zero, covariance + zero[..., None]


class _Expanded(dist.ExpandedDistribution):
    """What ``expand`` and plates return: NumPyro's expansion, with the covariance it would drop."""

    base_dist: Any

    def expand(self, batch_shape: Sequence[int]) -> dist.Distribution:
        shape = tuple(batch_shape)
        return self if shape == self.batch_shape else _Expanded(self, shape)

    @property
    def covariance_matrix(self) -> Array:
        return jnp.broadcast_to(self.base_dist.covariance_matrix, self.shape() + self.event_shape)


class MultivariateFourierBasis(batching.Stackable):
    r"""A base distribution of vectors, reshaped by a non-negative Fourier series.

    With :math:`g` the base's density, and :math:`t` the vector of each coordinate's cdf, it is

    .. math::

        q(y) = g(y) \, \frac{|\sum_k a_k e^{-i \pi k \cdot (2 t - 1)}|^2}{\sum_k |a_k|^2}.

    It integrates to 1 for any coefficients. A multivariate normal is first whitened by its
    ``scale_tril``. In one dimension, the frequencies 0 to N give :class:`FourierBasis`.

    Args:
        coefs: K coefficients, not all zero: real with shape ``(..., K, 2)`` as ``[real,
            imaginary]`` pairs, or complex with shape ``(..., K)``.
        frequencies: Their K distinct vectors of integers, of shape ``(K, d)``. It cannot be traced.
        base_dist: A ``MultivariateNormal``, scalar bases under ``.to_event(1)``, or a list of d
            scalar bases. ``FourierBasis.on_circle([[1, 0]], period)`` makes a coordinate an angle.
        validate_args: Whether to check the values of arguments that are not being traced.

    Attributes:
        coefs: The coefficients as pairs.
        base_dist: The base distribution, or a tuple of scalar ones.
    """

    arg_constraints = {"coefs": constraints.independent(constraints.real, 2)}
    reparametrized_params = ["coefs"]
    pytree_data_fields = ("coefs", "base_dist")
    pytree_aux_fields = ("_frequencies",)

    def __init__(
        self,
        coefs: ArrayLike,
        frequencies: ArrayLike,
        base_dist: dist.Distribution | Sequence[dist.Distribution],
        *,
        validate_args: bool | None = None,
    ) -> None:
        pairs = inputs.as_pairs(coefs, "K")
        if self._validate_args if validate_args is None else validate_args:
            inputs.check_pairs(pairs)
        batch, dim = vector_bases.shapes(base_dist)
        self._frequencies = _checked_frequencies(frequencies, pairs.shape[-2], dim)
        shape = inputs.broadcast(**{"`coefs`' batch": pairs.shape[:-2], "the base's": batch})
        self.coefs = batching.pad_array(jnp.asarray(pairs), len(shape) + 2)
        self.base_dist: Any = vector_bases.padded(base_dist, len(shape))
        super().__init__(shape, (dim,), validate_args=validate_args)

    @property
    def frequencies(self) -> np.ndarray:
        """The vectors of integers, one row for each coefficient."""
        return self._frequencies.rows

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        """The base's support."""
        return vector_bases.support(self.base_dist)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """Return the log density, which is ``-inf`` outside the support. Angles wrap."""
        given = inputs.as_real(value, "value")
        if np.shape(given)[-1:] != self.event_shape:
            raise ValueError(
                f"`value` has shape {np.shape(given)}, but the distribution has "
                f"{self.event_shape[0]} dimensions. Put the coordinates along the last axis."
            )
        inputs.broadcast(**{"`value`'s rows": given.shape[:-1], "the batch": self.batch_shape})
        if self._validate_args:
            inputs.check_not_nan(given, "value")
            if inputs.is_concrete(given, self.base_dist):
                with jax.ensure_compile_time_eval():
                    self._validate_sample(vector_bases.wrap(self.base_dist, jnp.asarray(given)))
        return _log_prob(self, given)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw each coordinate by inverse cdf, given the earlier ones. Draws are differentiable."""
        shape = tuple(sample_shape) + self._shape() + self.event_shape
        return _draw(self, jax.random.uniform(key, shape, self._dtype()))

    @property
    def mean(self) -> Array:
        """The mean, with the mean direction of any angle. Too heavy a tail gives inf or NaN."""
        mean, angles = _moments(self)[0], vector_bases.circles(self.base_dist)
        if not angles.any():
            return mean
        directions = vector_bases.mean_direction(self.base_dist, self._resultants())
        return jnp.where(angles, directions, mean)

    @property
    def variance(self) -> Array:
        """Each coordinate's variance, or for an angle 1 less the mean resultant length."""
        found, angles = (
            jnp.diagonal(_moments(self)[1], 0, -2, -1),
            vector_bases.circles(self.base_dist),
        )
        return jnp.where(angles, 1 - abs(self._resultants()), found) if angles.any() else found

    @property
    def covariance_matrix(self) -> Array:
        """The covariance. It takes any angle as a number between its circle's ends."""
        return _moments(self)[1]

    def expand(self, batch_shape: Sequence[int]) -> Any:
        """Return the distribution with a larger batch shape."""
        shape = tuple(batch_shape)
        return self if shape == self.batch_shape else _Expanded(self, shape)

    def _resultants(self) -> Array:
        return cube.resultants(self.coefs, self._frequencies) + self._aligned(0.0)

    def _shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.batch_shape, self.coefs.shape[:-2])

    def _dtype(self, *points: Any) -> np.dtype:
        return jnp.result_type(float, *jax.tree.leaves(self), *points)

    def _aligned(self, value: Any) -> Array:
        shape = jnp.broadcast_shapes(self._shape() + self.event_shape, jnp.shape(value))
        return jnp.broadcast_to(jnp.asarray(value, self._dtype(value)), shape)


def _plain_normal(loc: Any, scale_tril: Any) -> dist.MultivariateNormal:
    return dist.MultivariateNormal(loc, scale_tril=scale_tril, validate_args=False)


def with_moments(
    coefs: Array, frequencies: np.ndarray, mean: Any, scale_tril: Any, normal: Any = _plain_normal
) -> MultivariateFourierBasis:
    """One series, on the base that gives it this mean and root of its covariance.

    ``normal`` makes that base from a location and a root.
    """
    dim, dtype = frequencies.shape[1], jnp.result_type(coefs, float)
    standard = normal(np.zeros(dim, dtype), np.eye(dim, dtype=dtype))
    own_mean, covariance = _normal_moments(coefs, cube.Frequencies(frequencies), standard)
    own_root = jnp.linalg.cholesky(covariance)
    root = jax.lax.linalg.triangular_solve(own_root, jnp.asarray(scale_tril, dtype), lower=True)
    return MultivariateFourierBasis(
        coefs, frequencies, normal(mean - (root * own_mean).sum(-1), root)
    )
