"""The Fourier basis distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from numpyro_fourier.density import series


class FourierBasis(dist.Distribution):
    """A base distribution reshaped by a non-negative Fourier series."""

    arg_constraints = {"coefs": constraints.independent(constraints.real, 2)}
    reparametrized_params = ["coefs"]
    pytree_data_fields = ("coefs", "base_dist")
    pytree_aux_fields = ("is_circular",)

    def __init__(self, coefs: Any, base_dist: Any = None, *, validate_args: Any = None) -> None:
        coefs = jnp.asarray(coefs)
        self.coefs = jnp.stack([coefs.real, coefs.imag], -1) if jnp.iscomplexobj(coefs) else coefs
        self.base_dist = dist.Uniform(-1.0, 1.0) if base_dist is None else base_dist
        self.is_circular = False
        shape = jnp.broadcast_shapes(self.coefs.shape[:-2], self.base_dist.batch_shape)
        super().__init__(shape, validate_args=validate_args)

    @classmethod
    def on_real(cls, coefs: Any, loc: Any = 0.0, scale: Any = 1.0) -> "FourierBasis":
        return cls(coefs, dist.Logistic(loc, scale / 2))

    @classmethod
    def on_positive(cls, coefs: Any, loc: Any = 0.0, scale: Any = 1.0) -> "FourierBasis":
        exp = dist.transforms.ExpTransform()
        return cls(coefs, dist.TransformedDistribution(dist.Logistic(loc, scale / 2), exp))

    @classmethod
    def on_interval(cls, coefs: Any, low: Any, high: Any) -> "FourierBasis":
        return cls(coefs, dist.Uniform(low, high))

    @classmethod
    def on_circle(cls, coefs: Any, period: Any = 2 * jnp.pi, low: Any = None) -> "FourierBasis":
        low = -period / 2 if low is None else low
        circle = cls(coefs, dist.Uniform(low, low + period))
        circle.is_circular = True
        return circle

    @property
    def period(self) -> Any:
        """The length of the circle, or None on any other support."""
        return self.base_dist.high - self.base_dist.low if self.is_circular else None

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def _wrap(self, value: Any) -> Any:
        value = jnp.asarray(value)
        if self.is_circular:
            return self.base_dist.low + (value - self.base_dist.low) % self.period
        return value

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        value = self._wrap(value)
        v = self.base_dist.cdf(value)
        return series.log_density(self.coefs, v) + self.base_dist.log_prob(value)

    def cdf(self, value: Any) -> Any:
        return series.cdf(self.coefs, self.base_dist.cdf(self._wrap(value)))

    def icdf(self, q: Any) -> Any:
        def halve(i: Any, v: Any) -> Any:
            return v + jnp.sign(q - series.cdf(self.coefs, v)) * 0.5 ** (i + 2)

        shape = jnp.broadcast_shapes(jnp.shape(q), self.batch_shape)
        return self.base_dist.icdf(jax.lax.fori_loop(0, 23, halve, jnp.full(shape, 0.5)))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self.icdf(jax.random.uniform(key, sample_shape + self.batch_shape))
