"""Langevin moves on arrays of shape (chains, units, dim). Each unit moves on its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from numpyro_fourier.almond import schedules
from numpyro_fourier.almond.schedules import Schedule


class Particles(NamedTuple):
    """Positions, with each unit's log density and its gradient in whitened coordinates."""

    position: jax.Array
    log_density: jax.Array
    slope: jax.Array


def colour(factor: jax.Array, x: jax.Array, transpose: bool = False) -> jax.Array:
    """Multiply each unit's vector by its ``factor``, which is a matrix or a diagonal."""
    if factor.ndim == 2:
        return factor * x
    if factor.shape[-1] > 8:
        return jnp.einsum("uji,...uj->...ui" if transpose else "uij,...uj->...ui", factor, x)
    # Many tiny matrix products are far slower than this sum, which fuses with its neighbours.
    columns = jnp.moveaxis(factor, 1 if transpose else 2, 0)
    return sum((column * x[..., j, None] for j, column in enumerate(columns)), jnp.zeros(()))


def subkey(key: jax.Array, index: Any) -> jax.Array:
    """An independent key for each ``index``, without the cost of ``jax.random.fold_in``.

    Threefry gives unrelated streams for any two keys, however alike. Each hash is a loop to
    compile and run, and a step of a small model is otherwise mostly those. Offsets add up, so
    space the indices out if the result is to have subkeys of its own.
    """
    words = jax.random.key_data(key) + jnp.array([0, 1], jnp.uint32) * jnp.uint32(index + 1)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def choose(accept: jax.Array, new: Particles, old: Particles) -> Particles:
    return Particles(
        jnp.where(accept[..., None], new.position, old.position),
        jnp.where(accept, new.log_density, old.log_density),
        jnp.where(accept[..., None], new.slope, old.slope),
    )


def metropolis(
    key: jax.Array, log_ratio: jax.Array, together: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Accept or reject each unit, or each chain as a whole. A NaN is rejected."""
    uniform = jax.random.uniform(key, log_ratio.shape)
    if together is not None:
        log_ratio = jnp.where(together, log_ratio.sum(-1, keepdims=True), log_ratio)
        uniform = jnp.where(together, uniform[..., :1], uniform)
    probability = jnp.where(jnp.isnan(log_ratio), 0.0, jnp.exp(jnp.minimum(log_ratio, 0.0)))
    return uniform < probability, probability


def _propose(
    key: jax.Array, old: Particles, evaluate: Callable, factor: jax.Array, step_size: jax.Array
) -> tuple[Particles, jax.Array]:
    """One Euler step of the Langevin diffusion, and the log of its Metropolis-Hastings ratio."""
    # Without the barrier, XLA works the noise out again for everything that depends on it.
    noise = jax.lax.optimization_barrier(jax.random.normal(key, old.position.shape))
    gamma = step_size[..., None]
    new = evaluate(old.position + colour(factor, gamma * old.slope + jnp.sqrt(2 * gamma) * noise))
    drift = jnp.sqrt(gamma / 2) * (old.slope + new.slope)
    log_ratio = new.log_density - old.log_density - jnp.sum(drift * (noise + drift / 2), -1)
    return new, jnp.where(log_ratio < jnp.inf, log_ratio, -jnp.inf)


@dataclass(frozen=True)
class MALA:
    """The Metropolis-adjusted Langevin kernel, accepted separately for each independent unit.

    Args:
        step_size: The step gamma in ``z + gamma * grad + sqrt(2 * gamma) * noise``, as a number
            or a function of the step count. None adapts a step and a preconditioner to each unit.
        prior_proposals: Whether to propose a fresh draw from the prior once a step, which lets a
            chain change mode. Units of more than ten dimensions never do.
    """

    step_size: Schedule | None = None
    prior_proposals: bool = True
    adjusted: ClassVar[bool] = True

    def __post_init__(self) -> None:
        schedules.check_positive(self.step_size, "step_size")

    def default_step_size(self, step: jax.Array) -> jax.Array | None:
        """The preconditioned step at this step count, or None to adapt it."""
        return None

    def default_chain_length(self, step: jax.Array) -> jax.Array:
        """The number of moves for a one-dimensional unit."""
        return 2 + jnp.sqrt(step) / 10

    def move(
        self,
        key: jax.Array,
        old: Particles,
        evaluate: Callable[[jax.Array], Particles],
        factor: jax.Array,
        step_size: jax.Array,
        together: jax.Array | None = None,
    ) -> tuple[Particles, jax.Array]:
        """One move of every unit of every chain. Returns the acceptance probabilities too."""
        new, log_ratio = _propose(key, old, evaluate, factor, step_size)
        accept, probability = metropolis(subkey(key, 0), log_ratio, together)
        return choose(accept, new, old), probability


@dataclass(frozen=True)
class ULA:
    """The unadjusted Langevin kernel of the ALMOND paper, whose bias shrinks with its step.

    Args:
        step_size: The step gamma in ``z + gamma * grad + sqrt(2 * gamma) * noise``, as a number
            or a function of the step count. A number never shrinks, and so biases the fit. None
            is a shrinking schedule, in units of each latent's posterior variance.
    """

    step_size: Schedule | None = None
    prior_proposals: ClassVar[bool] = False
    adjusted: ClassVar[bool] = False

    def __post_init__(self) -> None:
        schedules.check_positive(self.step_size, "step_size")

    def default_step_size(self, step: jax.Array) -> jax.Array | None:
        """The preconditioned step at this step count."""
        return 0.2 * (1 + step / 20) ** -0.5

    def default_chain_length(self, step: jax.Array) -> jax.Array:
        """The number of moves. It grows faster than the step shrinks."""
        return 3 * (1 + step / 20) ** 0.6

    def move(
        self,
        key: jax.Array,
        old: Particles,
        evaluate: Callable[[jax.Array], Particles],
        factor: jax.Array,
        step_size: jax.Array,
        together: jax.Array | None = None,
    ) -> tuple[Particles, jax.Array]:
        """One move of every unit of every chain. Only a move to a non-finite density is refused."""
        new, _ = _propose(key, old, evaluate, factor, step_size)
        accept = jnp.isfinite(new.log_density + new.slope.sum(-1))
        return choose(accept, new, old), accept.astype(new.log_density.dtype)


Kernel = MALA | ULA
