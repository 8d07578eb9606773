"""Schedules. Each depends on the step count alone, so that 50 + 50 steps equal 100."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.backend import Array, namespace

Schedule = float | Callable[[Any], Any]


def at(schedule: Schedule, step: Array) -> Array:
    """A schedule's value. A number is a constant schedule."""
    return namespace(step).asarray(schedule(step) if callable(schedule) else schedule, dtype=float)


def check_positive(schedule: Schedule | None, name: str) -> None:
    if schedule is None:
        return
    first = np.asarray(schedule(jnp.int32(0)) if callable(schedule) else schedule)
    if first.shape or first.dtype.kind not in "iuf" or not 0 < first < np.inf:
        raise ValueError(
            f"`{name}` must be a positive number, or a function from the step count to one; "
            f"at step 0 it is {first}."
        )


def averaging_weight(step: Array) -> Array:
    """The newest iterate's share of the estimate. Iterate t ends with a weight like t^5.

    That forgets a rough start without knowing the number of steps, and keeps 31% of the precision
    that a plain mean of all the iterates would have.
    """
    return 6.0 / (step + 6.0)


def gain(step: Array, subsampled: bool) -> tuple[Array, Array]:
    """The default optimiser's fraction of a Newton step, and its momentum."""
    momentum = 0.85 * step / (step + 20.0)
    ramp = (step + 1) / (step + 4.0)  # lets the chains arrive before the params move far
    if subsampled:
        # The batch's noise dwarfs the chains', so momentum only smooths, and the gain falls sooner.
        return 0.7 * ramp * (1 - momentum) * (1 + step / 100) ** -0.7, momentum
    return 0.5 * ramp * (1 + step / 500) ** -0.6, momentum


def learning_rate(step: Array) -> Array:
    """Adam's rate, for networks."""
    return 0.025 * (1 + step / 300) ** -0.6


def refresh_period(step: Array, directions: int) -> Array:
    """Steps until curvature is measured again. It costs a Hessian product for each direction."""
    return namespace(step).clip(step * max(directions, 6) // 60, 1, max(directions, 10))


def forgetting(count: Array) -> Array:
    """The weight of new curvature against old: all of it while the params move, then a tenth."""
    return namespace(count).maximum(0.1, 1 / (1 + (count / 40) ** 2))
