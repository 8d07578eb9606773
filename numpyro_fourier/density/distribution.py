"""The Fourier basis distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_fourier.density import bases, batching, inputs, inversion, series, special, supports
from numpyro_fourier.density.continuous import Continuous
from numpyro_fourier.density.moments import Window
from numpyro_fourier.density.truncated import Truncated


def _equals(value: Any, number: float) -> bool:
    return isinstance(value, float) and value == number


def _logistic(loc: Any, scale: Any) -> dist.Logistic:
    loc, scale = inputs.as_real(loc, "loc"), inputs.as_real(scale, "scale")
    inputs.broadcast(loc=np.shape(loc), scale=np.shape(scale))
    inputs.check_finite(loc, "loc")
    inputs.check_positive(scale, "scale")
    return dist.Logistic(loc, scale / 2)


class FourierBasis(Continuous):
    r"""A base distribution reshaped by a non-negative Fourier series.

    With :math:`g` and :math:`G` the base's density and cdf, the density is

    .. math::

        q(y) = g(y) \, \frac{|\sum_{k=0}^N a_k e^{-i \pi k (2 G(y) - 1)}|^2}{\sum_k |a_k|^2}.

    It integrates to 1 for any coefficients, has the base's support and tails, and is the base
    itself for :math:`a = (1, 0, \dots, 0)`. See De la Fuente, Singh and Ballé, "Fourier Basis
    Density Model", arXiv 2402.15345.

    Args:
        coefs: :math:`a_0, \dots, a_N`, not all zero: real with shape ``(..., N + 1, 2)`` as
            ``[real, imaginary]`` pairs, or complex with shape ``(..., N + 1)``. Learn pairs,
            since NumPyro's optimisers and samplers do not handle complex parameters.
        base_dist: A scalar continuous distribution with a cdf. None means ``Uniform(-1, 1)``.
        validate_args: Whether to check the values of arguments that are not being traced.

    Attributes:
        coefs: The coefficients as pairs. Many give one density; report :attr:`autocorrelation`.
        base_dist: The base distribution.
    """

    arg_constraints = {"coefs": constraints.independent(constraints.real, 2)}
    reparametrized_params = ["coefs"]
    pytree_data_fields = ("coefs", "base_dist")
    pytree_aux_fields = ("is_circular", "_named_support")

    def __init__(
        self,
        coefs: ArrayLike,
        base_dist: dist.Distribution | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        pairs = inputs.as_pairs(coefs)
        if self._validate_args if validate_args is None else validate_args:
            inputs.check_pairs(pairs)
        base = dist.Uniform(-1.0, 1.0) if base_dist is None else base_dist
        inputs.check_base(base)
        shape = inputs.broadcast(**{"`coefs`' batch": pairs.shape[:-2], "the base": base.shape()})
        while isinstance(base, dist.ExpandedDistribution):
            base = base.base_dist
        self.coefs = batching.pad_array(jnp.asarray(pairs), len(shape) + 2)
        self.base_dist: Any = batching.pad(base, len(shape))
        self.is_circular = False
        # Mixtures and CircularReparam recognise only NumPyro's parameter-free constraints.
        unit = isinstance(base, dist.Uniform) and _equals(base.low, 0) and _equals(base.high, 1)
        self._named_support = "unit_interval" if unit else None
        super().__init__(shape, validate_args=validate_args)

    @classmethod
    def on_real(
        cls,
        coefs: ArrayLike,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        *,
        validate_args: bool | None = None,
    ) -> "FourierBasis":
        """Return the density on the real line whose series is in ``tanh((y - loc) / scale)``."""
        return cls(coefs, _logistic(loc, scale), validate_args=validate_args)

    @classmethod
    def on_positive(
        cls,
        coefs: ArrayLike,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        *,
        validate_args: bool | None = None,
    ) -> "FourierBasis":
        """Return the density of ``y > 0`` whose series is in ``tanh((log y - loc) / scale)``.

        Its upper tail is a power: the mean is finite for ``scale < 2``, and the variance for
        ``scale < 1``.
        """
        base = dist.TransformedDistribution(_logistic(loc, scale), dist.transforms.ExpTransform())
        return cls(coefs, base, validate_args=validate_args)

    @classmethod
    def on_interval(
        cls, coefs: ArrayLike, low: ArrayLike, high: ArrayLike, *, validate_args: bool | None = None
    ) -> "FourierBasis":
        """Return the density on ``[low, high]`` with a uniform base. Its two ends are equal."""
        low, high = inputs.as_real(low, "low"), inputs.as_real(high, "high")
        inputs.broadcast(low=np.shape(low), high=np.shape(high))
        return cls(coefs, dist.Uniform(low, high), validate_args=validate_args)

    @classmethod
    def on_circle(
        cls,
        coefs: ArrayLike,
        period: ArrayLike = 2 * math.pi,
        low: ArrayLike | None = None,
        *,
        validate_args: bool | None = None,
    ) -> "FourierBasis":
        """Return a periodic density: any angle wraps, and the mean and variance are circular.

        Args:
            coefs: As for :class:`FourierBasis`.
            period: The length of the circle, such as 360 for degrees or 24 for hours.
            low: Draws lie in ``[low, low + period)``, and the cdf starts at ``low``. None means
                ``-period / 2``.
            validate_args: As for :class:`FourierBasis`.
        """
        length = inputs.as_real(period, "period")
        inputs.check_positive(length, "period")
        start = -length / 2 if low is None else inputs.as_real(low, "low")
        inputs.broadcast(low=np.shape(start), period=np.shape(length))
        circle = cls.on_interval(coefs, start, start + length, validate_args=validate_args)
        circle.is_circular = True
        if _equals(start, -math.pi) and _equals(length, 2 * math.pi):
            circle._named_support = "circular"
        return circle

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        """The base's support."""
        if self._named_support is not None:
            return getattr(constraints, self._named_support)
        return supports.support_of(self.base_dist)

    @property
    def period(self) -> Any:
        """The length of the circle, or None on any other support."""
        return self.base_dist.high - self.base_dist.low if self.is_circular else None

    @property
    def num_freqs(self) -> int:
        """N, the highest frequency."""
        return self.coefs.shape[-2] - 1

    @property
    def autocorrelation(self) -> Array:
        """The complex :math:`r_0, \\dots, r_N`, which unlike ``coefs`` identify the series."""
        r = series.autocorrelation(self.coefs)
        return jnp.broadcast_to(r, self._shape() + r.shape[-1:])

    @property
    def roughness(self) -> Array:
        """The integral of the squared slope of the series' density on ``[-1, 1]``."""
        return jnp.broadcast_to(series.roughness(self.coefs), self._shape())

    @property
    def mean(self) -> Array:
        """The mean, or on a circle the mean direction. Tails that are too heavy give inf or NaN."""
        if not self.is_circular:
            return super().mean
        resultant = self._resultant()
        turn = -jnp.angle(jnp.where(resultant == 0, 1, resultant)) / (2 * math.pi)
        return self._before_seam(self.base_dist.low + self.period * (0.5 + turn))

    @property
    def variance(self) -> Array:
        """The variance, or on a circle 1 less the mean resultant length. It may be infinite."""
        return 1 - jnp.abs(self._resultant()) if self.is_circular else super().variance

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw by inverse cdf. Draws are differentiable in every parameter."""
        draws = super().sample(key, sample_shape)
        return self._before_seam(draws) if self.is_circular else draws

    def truncated(self, low: ArrayLike | None = None, high: ArrayLike | None = None) -> Truncated:
        """Return the distribution given that the value lies in ``[low, high]``.

        None leaves a side open. On a circle the interval is an arc, as for :meth:`log_mass`.
        """
        return Truncated(self, low, high, validate_args=self._validate_args)

    def _resultant(self) -> Array:
        return self.autocorrelation[..., 1:2].sum(-1)

    def _before_seam(self, angle: Array) -> Array:
        return jnp.where(angle < self.base_dist.high, angle, self.base_dist.low)

    def _shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.batch_shape, self.coefs.shape[:-2])

    def _terms(self, like: Array) -> Array:
        return series.normalise(self.coefs.astype(like.dtype))

    def _wrap(self, value: Any) -> Any:
        if not self.is_circular:
            return value
        low, high = self.base_dist.low, self.base_dist.high
        # The closed upper end is left alone, so that its cdf is 1.
        wraps = ((value < low) | (value > high)) & jnp.isfinite(value)
        angle = jnp.where(wraps, value, low)
        angle = angle - jnp.floor((angle - low) / self.period) * self.period
        angle = angle + jax.lax.stop_gradient(jnp.clip(angle, low, high) - angle)
        return jnp.where(wraps, angle, value)

    def _covering(self, low: Any, high: Any) -> "FourierBasis":
        if not self.is_circular:
            return self
        old, period = self.base_dist.low, self.period
        seam = jnp.where(low < old, low, jnp.where(high > old + period, high - period, old))
        turns = jnp.asarray((seam - old) / period)[..., None] * np.arange(self.num_freqs + 1)
        turned = jax.lax.complex(*jnp.unstack(self.coefs, axis=-1)) * jnp.exp(-2j * math.pi * turns)
        moved = self.on_interval(turned, seam, jnp.maximum(seam + period, high))
        moved.is_circular = True
        return moved

    def _ends(self, like: Array) -> tuple[Array, Array]:
        return supports.ends(self.base_dist, like)

    def _window(self) -> Window:
        (zero,) = self._align(0.0)
        nothing = zero - jnp.inf
        return Window(self._terms(zero), self.base_dist, nothing, zero, nothing, *self._ends(zero))

    def _log_density(self, value: Array) -> Array:
        position = bases.locate(self.base_dist, self._wrap(value))
        # Measure the angle from the median or from the end, whichever is nearer.
        central = position.tail > 0.25
        turn = jnp.where(central, -position.inner, position.tail)
        turn = jnp.where(position.upper, -turn, turn)
        flip = jnp.where(central, -1, 1).astype(value.dtype)
        return series.log_density(self._terms(value), turn, flip) + position.log_density

    def _cdf_at(self, position: bases.Position) -> Array:
        signed = series.integral(self._terms(position.tail), bases.turn(position))
        return jnp.where(position.upper, 1 + signed, signed)

    def _cumulative(self, value: Array) -> Array:
        cdf = self._cdf_at(bases.locate(self.base_dist, self._wrap(value)))
        return cdf + jax.lax.stop_gradient(jnp.clip(cdf, 0, 1) - cdf)

    def _log_tails(self, value: Array) -> tuple[Array, Array]:
        position = bases.locate(self.base_dist, self._wrap(value))
        upper = jax.lax.stop_gradient(self._cdf_at(position)) > 0.5
        width = jnp.where(upper == position.upper, position.tail, 1 - position.tail)
        log_mean = series.log_mean_density(
            self._terms(value), jnp.zeros_like(width), jnp.where(upper, -width, width)
        )
        return special.both_tails(bases.log_side(position, upper) + log_mean, upper)

    def _log_between(self, low: Array, high: Array) -> Array:
        if self.is_circular:
            first, last = self._ends(low)
            low = jnp.where(jnp.isinf(low), jnp.where(low < 0, first, last), low)
            high = jnp.where(jnp.isinf(high), jnp.where(high < 0, first, last), high)
            width = (high - low) / self.period
            width = jnp.where(width < 0, width % 1, jnp.where(width < 1, width, 1))
            start = bases.locate(self.base_dist, self._wrap(low))
            log_width = special.log_positive(width)
        else:
            start, log_width = bases.log_mass(self.base_dist, low, high)
        terms = self._terms(low)
        log_mass = log_width + series.log_mean_density(terms, bases.turn(start), jnp.exp(log_width))
        return jnp.where(log_mass > 0, 0, log_mass)

    def _quantile(self, mass: Array, upper: Array) -> Array:
        distance = inversion.distance_from_end(self.coefs, mass, upper)
        crossed = distance > 0.5
        tail = jnp.where(crossed, 1 - distance, distance)
        tail = jnp.maximum(tail, jnp.finfo(tail.dtype).tiny)
        return bases.quantile(self.base_dist, upper ^ crossed, special.log_positive(tail), tail)
