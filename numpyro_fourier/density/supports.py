"""The support of a base distribution, followed through its transforms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions import constraints, transforms

from numpyro_fourier.density.spans import Span


def unwrap(base: dist.Distribution) -> tuple[Any, list[transforms.Transform]]:
    """Split a distribution into a plain family and the transforms applied to it, in order."""
    if isinstance(base, dist.ExpandedDistribution):
        return unwrap(base.base_dist)
    if not isinstance(base, dist.TransformedDistribution):
        return base, []
    family, steps = unwrap(base.base_dist)
    pending = list(base.transforms)
    while pending:
        step = pending.pop(0)
        if isinstance(step, transforms.ComposeTransform):
            pending = list(step.parts) + pending
        else:
            steps.append(step)
    return family, steps


def push(steps: list[transforms.Transform], x: Array) -> Array:
    """Apply the transforms."""
    for step in steps:
        # NumPyro's sigmoid is clipped, and would never reach the ends of its range.
        x = jax.nn.sigmoid(x) if isinstance(step, transforms.SigmoidTransform) else step(x)
    return x


def is_decreasing(steps: list[transforms.Transform]) -> Any:
    """Return whether the transforms together reverse the order."""
    flipped: Any = False
    for step in steps:
        flipped = flipped ^ (step.sign < 0)
    return flipped


def limits(support: constraints.Constraint) -> tuple[Any, Any]:
    """Return the ends of a scalar constraint, infinite where it has none."""
    return getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)


def interior_point(family: dist.Distribution, like: Array) -> Array:
    """Return a point at which a family's density and cdf have finite derivatives."""
    support: Any = family.support
    point = getattr(family, "loc", 0.0) if support is constraints.real else None
    # A light tail overflows at a fixed point such as 1 if the family's own scale is small.
    if isinstance(family, dist.Weibull | dist.HalfNormal | dist.HalfCauchy | dist.Dagum):
        point = family.scale
    elif isinstance(family, dist.Exponential | dist.Gamma | dist.Gompertz):
        point = 1 / family.rate
    point = support.feasible_like(like) if point is None else point
    return lax.stop_gradient(jnp.zeros_like(like) + point)


def ends(base: dist.Distribution, like: Array) -> tuple[Array, Array]:
    """Return the lowest and highest values of a distribution."""
    family, steps = unwrap(base)

    def image(end: Any) -> Array:
        end = jnp.zeros_like(like) + end
        limit = lax.stop_gradient(push(steps, end))
        finite = jnp.isfinite(end) & jnp.isfinite(limit)
        moved = push(steps, jnp.where(finite, end, interior_point(family, like)))
        return jnp.where(finite, moved, limit)

    first, second = map(image, limits(family.support))
    return jnp.minimum(first, second), jnp.maximum(first, second)


def _has_one_sign(value: Any) -> bool:
    """Return whether a value is known to be all positive or all negative."""
    return not isinstance(value, jax.core.Tracer) and np.unique(np.sign(value)).size == 1


def support_of(base: dist.Distribution) -> constraints.Constraint:
    """Return a base's support, which NumPyro overstates for a bounded family once transformed."""
    if isinstance(base, dist.ExpandedDistribution):
        return support_of(base.base_dist)
    family, steps = unwrap(base)
    if type(base).support is not dist.TransformedDistribution.support:
        steps = []
        family = base
    support = family.support
    for step in steps:
        low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
        if support is constraints.real:
            support = step.codomain
        elif isinstance(support, Span):
            return Span(*ends(base, jnp.zeros(())))
        elif low is not None and high is not None:
            first, second = push([step], low), push([step], high)
            support = constraints.interval(jnp.minimum(first, second), jnp.maximum(first, second))
        elif isinstance(step, transforms.AffineTransform):
            if not _has_one_sign(step.scale):
                # NumPyro would take the scale to be positive, and might give the wrong half-line.
                return Span(*ends(base, jnp.zeros(())))
            support = transforms.AffineTransform(step.loc, step.scale, support).codomain
        elif isinstance(step, transforms.ExpTransform):
            one_sided = low is not None
            support = (
                constraints.greater_than(step(low))
                if one_sided
                else constraints.interval(0.0, step(high))
            )
        else:
            support = step.codomain
    return support
