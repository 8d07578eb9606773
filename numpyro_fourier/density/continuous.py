"""The probability methods that a Fourier density shares with its truncations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_fourier.density import inputs, moments, roots, supports
from numpyro_fourier.density.batching import Expanded, Stackable
from numpyro_fourier.density.binned import Binned
from numpyro_fourier.density.modes import find_modes


def _compiled(method: Callable[..., Array]) -> Callable[..., Array]:
    """Compile a function of a distribution and points, which it receives aligned and not NaN."""

    def call(distribution: "Continuous", *points: Array) -> Array:
        points = distribution._align(*points)
        missing = jnp.isnan(points[0]) | jnp.isnan(points[-1])
        result = method(distribution, *(jnp.where(missing, 0.5, point) for point in points))
        return jnp.where(missing, jnp.nan, result)

    call.__name__ = method.__name__
    return jax.jit(call)


@_compiled
def _log_prob(distribution: "Continuous", value: Array) -> Array:
    return distribution._log_density(value)


@_compiled
def _cdf(distribution: "Continuous", value: Array) -> Array:
    return distribution._cumulative(value)


@_compiled
def _log_cdf(distribution: "Continuous", value: Array) -> Array:
    return distribution._log_tails(value)[0]


@_compiled
def _log_sf(distribution: "Continuous", value: Array) -> Array:
    return distribution._log_tails(value)[1]


@_compiled
def _log_mass(distribution: "Continuous", low: Array, high: Array) -> Array:
    return distribution._log_between(low, high)


@_compiled
def _icdf(distribution: "Continuous", q: Array) -> Array:
    inside = (q >= jnp.finfo(q.dtype).tiny) & (q < 1)
    safe = jnp.where(inside, q, 0.5)
    value = distribution._quantile(jnp.where(safe > 0.5, 1 - safe, safe), safe > 0.5)
    end = jnp.where(q < 0.5, *distribution._ends(q))
    return jnp.where(inside, value, jnp.where((q < 0) | (q > 1), jnp.nan, end))


@jax.jit
def _draw(distribution: "Continuous", uniform: Array) -> Array:
    return distribution._quantile(*roots.from_nearer_end(uniform))


@jax.jit
def _mean(distribution: "Continuous") -> Array:
    return moments.mean(distribution._window())


@jax.jit
def _variance(distribution: "Continuous") -> Array:
    return moments.variance(distribution._window())


@jax.jit
def _entropy(distribution: "Continuous") -> Array:
    return moments.entropy(distribution._window())


class Continuous(Stackable):
    """A scalar distribution built on a Fourier series. Subclasses supply the private methods."""

    def _log_density(self, value: Array) -> Array:
        raise NotImplementedError

    def _cumulative(self, value: Array) -> Array:
        raise NotImplementedError

    def _log_tails(self, value: Array) -> tuple[Array, Array]:
        """The logs of the probabilities below and above."""
        raise NotImplementedError

    def _log_between(self, low: Array, high: Array) -> Array:
        raise NotImplementedError

    def _quantile(self, mass: Array, upper: Array) -> Array:
        """The value with ``mass <= 1/2`` below it, or above it where ``upper``."""
        raise NotImplementedError

    def _ends(self, like: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def _window(self) -> moments.Window:
        raise NotImplementedError

    def _wrap(self, value: Any) -> Any:
        """Bring an angle into the support; leave any other value alone."""
        raise NotImplementedError

    def _covering(self, low: Any, high: Any) -> Any:
        """The same distribution, with a circle's seam moved out of the interval."""
        return self

    @property
    def period(self) -> Any:
        """The length of the circle, or None on any other support."""
        return None

    def _dtype(self, *points: Any) -> np.dtype:
        return jnp.result_type(float, *jax.tree.leaves(self), *points)

    def _align(self, *points: Any) -> tuple[Array, ...]:
        """Give points one float type and the shape of the result."""
        shape = jnp.broadcast_shapes(self._shape(), *map(jnp.shape, points))
        dtype = self._dtype(*points)
        return tuple(jnp.broadcast_to(jnp.asarray(point, dtype), shape) for point in points)

    def _checked(self, value: Any, name: str) -> Any:
        value = inputs.as_real(value, name)
        inputs.broadcast(**{name: np.shape(value), "the batch": self.batch_shape})
        if self._validate_args:
            inputs.check_not_nan(value, name)
        return value

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """Return the log density, which is ``-inf`` outside the support."""
        value = self._checked(value, "value")
        if self._validate_args and inputs.is_concrete(value):
            with jax.ensure_compile_time_eval():
                if inputs.is_concrete(supports.limits(self.support), self.period):
                    self._validate_sample(self._wrap(value))
        return _log_prob(self, value)

    def cdf(self, value: ArrayLike) -> Array:
        """Return the probability of ``value`` or less."""
        return _cdf(self, self._checked(value, "value"))

    def log_cdf(self, value: ArrayLike) -> Array:
        """Return the log of :meth:`cdf`, accurate however small the probability."""
        return _log_cdf(self, self._checked(value, "value"))

    def log_sf(self, value: ArrayLike) -> Array:
        """Return the log probability of exceeding ``value``, accurate however small it is."""
        return _log_sf(self, self._checked(value, "value"))

    def log_mass(self, low: ArrayLike, high: ArrayLike) -> Array:
        """Return the log probability of an interval, accurate when it is narrow or far out.

        Either end may be infinite. On a circle the interval is the arc that runs in the positive
        direction from ``low`` to ``high``, so 350 to 10 degrees crosses north.
        """
        low, high = self._checked(low, "low"), self._checked(high, "high")
        inputs.broadcast(low=np.shape(low), high=np.shape(high))
        if self._validate_args and self.period is None:
            inputs.check_order(low, high, allow_equal=True)
        return _log_mass(self, low, high)

    def icdf(self, q: ArrayLike) -> Array:
        """Return quantiles. Probabilities 0 and 1 give the ends of the support."""
        q = self._checked(q, "q")
        if self._validate_args and inputs.is_concrete(q):
            outside = np.less(np.asarray(q), 0) | np.greater(np.asarray(q), 1)
            inputs.refuse(outside, "`q` is outside [0, 1]", "Give probabilities, not percentages.")
        return _icdf(self, q)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw by inverse cdf. Draws are differentiable in every parameter."""
        shape = tuple(sample_shape) + self._shape()
        return _draw(self, jax.random.uniform(key, shape, self._dtype()))

    @property
    def mean(self) -> Array:
        """The mean, by quadrature. It is not finite where the base's tails are too heavy."""
        return _mean(self)

    @property
    def variance(self) -> Array:
        """The variance, by quadrature. It is infinite where the base's tails are too heavy."""
        return _variance(self)

    def entropy(self) -> Array:
        """Return the differential entropy in nats, by quadrature."""
        return _entropy(self)

    def modes(self) -> Array:
        """Return the local maxima of the density on its own support, in ascending order.

        A finite end counts when the density falls away from it. A flat density has no mode.
        The distribution must be unbatched, and the call outside ``jit``.
        """
        return find_modes(self)

    def binned(self, edges: ArrayLike) -> Binned:
        """Return the distribution of the bin, 0 to K - 1, in which a draw falls.

        Args:
            edges: K + 1 increasing edges, as for a histogram. The first and last bins also take
                the tails beyond them, so that the masses sum to 1.
        """
        return Binned(self, edges, validate_args=self._validate_args)

    def expand(self, batch_shape: Sequence[int]) -> Any:
        """Return the distribution with a larger batch shape, and the same methods."""
        shape = tuple(batch_shape)
        return self if shape == self.batch_shape else Expanded(self, shape)
