"""A Fourier density restricted to an interval."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_fourier.density import bases, batching, inputs, moments, roots, series, special
from numpyro_fourier.density.continuous import Continuous
from numpyro_fourier.density.spans import Span


def _bound(value: Any, name: str, open_end: float) -> Any:
    """Return a bound as an array, or None if it leaves its side open."""
    if value is None:
        return None
    value = inputs.as_real(value, name)
    if not inputs.is_concrete(value):
        return value
    inputs.refuse(np.isnan(value), f"`{name}` is NaN", f"Use {open_end} for a side that is open.")
    return None if np.all(np.asarray(value) == open_end) else value


class Truncated(Continuous):
    """A :class:`FourierBasis` given that its value lies in ``[low, high]``.

    Made by :meth:`FourierBasis.truncated`. An arc of a circle counts as an interval: angles
    still wrap, but the mean and variance are the ordinary ones along it.

    Attributes:
        base_dist: The distribution before truncation.
        low: The lower end of the support, possibly ``-inf``.
        high: The upper end, possibly ``inf``.
    """

    pytree_data_fields = ("base_dist", "low", "high")
    pytree_aux_fields = ("_bounded",)

    def __init__(
        self, base_dist: Any, low: Any, high: Any, *, validate_args: bool | None = None
    ) -> None:
        low, high = _bound(low, "low", -np.inf), _bound(high, "high", np.inf)
        shapes = {"low": np.shape(low), "high": np.shape(high), "the batch": base_dist.batch_shape}
        shape = inputs.broadcast(**shapes)
        support = base_dist.support
        self._bounded = (
            low is not None or hasattr(support, "lower_bound"),
            high is not None or hasattr(support, "upper_bound"),
        )
        low, high = -np.inf if low is None else low, np.inf if high is None else high
        # Bounds that are known stay known under jit, so that they and the data can be checked.
        with jax.ensure_compile_time_eval():
            first = getattr(support, "lower_bound", -np.inf)
            last = getattr(support, "upper_bound", np.inf)
            if base_dist.period is None:
                inputs.check_order(low, high)
                low, high = jnp.where(low < first, first, low), jnp.where(high > last, last, high)
            else:
                period = base_dist.period
                low, high = (
                    jnp.where(low == -np.inf, first, low),
                    jnp.where(high == np.inf, last, high),
                )
                high = high - period * jnp.minimum(jnp.floor((high - low) / period), 0)
                high = jnp.where(high > low + period, low + period, high)
                base_dist = base_dist._covering(low, high)
        if inputs.is_concrete(low, high):
            empty = np.asarray(low) >= np.asarray(high)
            problem = "The interval from `low` to `high` misses the support"
            inputs.refuse(empty, problem, "Check the bounds and their units.")
        self.base_dist = batching.pad(base_dist, len(shape))
        self.low, self.high = (batching.pad_array(end, len(shape)) for end in (low, high))
        super().__init__(shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        """The interval, or half-line, that is left."""
        ends = [end for end, kept in zip((self.low, self.high), self._bounded, strict=True) if kept]
        if not (inputs.is_concrete(ends) and all(np.isfinite(end).all() for end in ends)):
            return Span(self.low, self.high)
        if all(self._bounded):
            return constraints.interval(self.low, self.high)
        if self._bounded[0]:
            return constraints.greater_than_eq(self.low)
        return constraints.less_than_eq(self.high) if self._bounded[1] else constraints.real

    def truncated(self, low: ArrayLike | None = None, high: ArrayLike | None = None) -> "Truncated":
        """Return the distribution given that the value also lies in ``[low, high]``."""
        ends = []
        for name, new, old, bounded, tighter, open_end in (
            ("low", low, self.low, self._bounded[0], jnp.maximum, -np.inf),
            ("high", high, self.high, self._bounded[1], jnp.minimum, np.inf),
        ):
            new = _bound(new, name, open_end)
            ends.append(
                (old if bounded else None) if new is None else tighter(self._wrap(new), old)
            )
        if all(end is not None for end in ends):
            inputs.check_order(ends[0], ends[1])
        return Truncated(self.base_dist, *ends, validate_args=self._validate_args)

    def _shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.batch_shape, self.base_dist._shape(), jnp.shape(self.low))

    def _wrap(self, value: Any) -> Any:
        return self.base_dist._wrap(value)

    def _ends(self, like: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(like) + self.low, jnp.zeros_like(like) + self.high

    def _bounds(self) -> tuple[Array, Array]:
        """The ends in the batch's shape, so that work on them is not repeated for each value."""
        return self._ends(*self._align(0.0))

    def _clip(self, value: Array) -> Array:
        return jnp.where(value < self.low, self.low, jnp.where(value > self.high, self.high, value))

    def _log_total(self) -> Array:
        return self.base_dist._log_between(*self._bounds())

    def _window(self) -> moments.Window:
        low, high = self._bounds()
        base = self.base_dist.base_dist
        start, log_inside = bases.log_mass(base, low, high)
        log_below = bases.log_side(start, False)
        log_above = bases.log_side(bases.locate(base, high), True)
        terms = self.base_dist._terms(low)
        return moments.Window(terms, base, log_below, log_inside, log_above, low, high)

    def _log_density(self, value: Array) -> Array:
        value = self._wrap(value)
        log_density = self.base_dist._log_density(value) - self._log_total()
        return jnp.where((self.low <= value) & (value <= self.high), log_density, -jnp.inf)

    def _cumulative(self, value: Array) -> Array:
        return jnp.exp(self._log_tails(value)[0])

    def _log_tails(self, value: Array) -> tuple[Array, Array]:
        low, high = self._ends(value)
        value = self._clip(self._wrap(value))
        below, above = self.base_dist._log_between(
            jnp.stack([low, value]), jnp.stack([value, high])
        )
        log_odds, zero = below - above, jnp.zeros_like(value)
        upper = log_odds > 0
        smaller = jnp.where(upper, -log_odds, log_odds)
        return special.both_tails(smaller - special.log_add(zero, smaller), upper)

    def _log_between(self, low: Array, high: Array) -> Array:
        period = self.base_dist.period
        if period is None:
            return self._log_overlap(low, high)
        # An arc that crosses the seam can meet this one twice.
        finite, start = jnp.isfinite(low) & jnp.isfinite(high), self._wrap(low)
        length = jnp.minimum(jnp.where(finite, high - low, 0), period)
        stop = jnp.where(finite, start + length, self._wrap(high))
        starts = jnp.stack([start, jnp.full_like(start, -jnp.inf)])
        stops = jnp.stack([stop, jnp.where(finite, stop - period, -jnp.inf)])
        return special.log_add(*self._log_overlap(starts, stops))

    def _log_overlap(self, low: Array, high: Array) -> Array:
        low, high = self._clip(low), self._clip(high)
        log_mass = self.base_dist._log_between(low, high) - self._log_total()
        return jnp.where(low < high, jnp.where(log_mass > 0, 0, log_mass), -jnp.inf)

    def _first_guess(self, mass: Array, upper: Array, log_total: Array) -> Array:
        """Invert the whole cdf, unless the interval holds too little for that to resolve."""
        whole = self.base_dist
        before = whole._cumulative(self._bounds()[0])
        q = before + jnp.where(upper, 1 - mass, mass) * jnp.exp(log_total)
        smaller = jnp.minimum(q, 1 - q)
        from_whole = whole._quantile(jnp.maximum(smaller, 1e-7), q > 0.5)
        from_base = moments.point(self._window(), jnp.log(mass), upper)[0]
        resolved = (mass * jnp.exp(log_total) > 1e-6) & (smaller > 1e-6)
        return jnp.where(resolved, from_whole, from_base)

    def _quantile(self, mass: Array, upper: Array) -> Array:
        low, high = self._ends(mass)
        log_total = self._log_total()
        target = special.log_positive(mass) + log_total
        side = jnp.where(upper, -1, 1)

        def log_reached(value: Array) -> Array:
            ends = jnp.where(upper, value, low), jnp.where(upper, high, value)
            return self.base_dist._log_between(*ends)

        def probe(value: Array) -> tuple[Array, Array, Array]:
            reached = log_reached(value)
            slope = roots.log_mass_slope(self.base_dist._log_density(value), reached)
            # Stop at rounding error: in the log mass, or in a value a few floats from the end.
            noise = 8 + jnp.abs(target) + jnp.where(jnp.isfinite(slope), jnp.abs(value) * slope, 0)
            return side * (reached - target), slope, jnp.finfo(mass.dtype).eps * noise

        def residual(value: Array) -> Array:
            reached = log_reached(value)
            # A root that rounds onto an end moves with that end.
            at_end = value - jnp.where(upper, high, low)
            return jnp.where(reached > -jnp.inf, side * (reached - target), at_end)

        def solve() -> Array:
            guess = self._clip(self._first_guess(mass, upper, log_total))
            return roots.newton(probe, lax.stop_gradient(guess), low, high)

        return roots.implicit_root(residual, solve, mass, series.floor(mass.dtype))
