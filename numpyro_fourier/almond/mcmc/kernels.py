"""Langevin moves on arrays of shape (chains, units, dim). Each unit moves on its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import Array, Key, namespace, normal, select, subkey, uniform
from numpyro_fourier.almond.mcmc import schedules
from numpyro_fourier.almond.mcmc.preconditioners import apply_factor
from numpyro_fourier.almond.mcmc.schedules import Schedule

# The step at which split HMC reaches a quarter turn, and so draws a Gaussian afresh.
QUARTER_TURN = np.pi**2 / 8


class Particles(NamedTuple):
    """Positions, with each unit's log density and its gradient. For a kernel that is whitened."""

    position: Array
    log_density: Array
    grad_z: Array


def choose(accept: Array, new: Any, old: Any) -> Particles:
    return select(accept, *(Particles(x.position, x.log_density, x.grad_z) for x in (new, old)))


def metropolis(key: Key, log_ratio: Array, together: Array | None = None) -> tuple[Array, Array]:
    """Accept or reject each unit, or each chain as a whole. A ratio that is not finite fails."""
    xp, chance = namespace(log_ratio), uniform(key, log_ratio.shape)
    if together is not None:
        log_ratio = xp.where(together, log_ratio.sum(-1, keepdims=True), log_ratio)
        chance = xp.where(together, chance[..., :1], chance)
    probability = xp.where(log_ratio < np.inf, xp.exp(xp.minimum(log_ratio, 0.0)), 0.0)
    return chance < probability, probability


def _propose(
    key: Key, old: Particles, evaluate: Callable, factor: Array, step_size: Array
) -> tuple[Particles, Array]:
    """One Euler step of the Langevin diffusion, and the log of its Metropolis-Hastings ratio."""
    noise, gamma = normal(key, old.position.shape), step_size[..., None]
    width = namespace(noise).sqrt(2 * gamma)  # XLA takes ** 0.5 for a general power, which is slow
    new = evaluate(old.position + apply_factor(factor, gamma * old.grad_z + width * noise))
    drift = width / 2 * (old.grad_z + new.grad_z)
    return new, new.log_density - old.log_density - (drift * (noise + drift / 2)).sum(-1)


def split_hmc(
    key: Key, old: Particles, evaluate: Callable, gaussian: Any, centre: Array, step_size: Array
) -> tuple[Particles, Array]:
    """One step of split HMC, which is exact for a Gaussian of any dimension, and its log ratio.

    The position and a fresh velocity turn about the Gaussian's centre, between two half kicks by
    the gradient of what the Gaussian leaves out. Slopes here are not whitened.
    """
    xp, noise = namespace(centre), normal(key, old.position.shape)
    angle = xp.sqrt(2 * xp.minimum(step_size, QUARTER_TURN))[..., None]
    kick, offset = angle / 2, old.position - centre
    velocity = gaussian.solve(gaussian.root(noise) + kick * old.grad_z) + kick * offset
    cos, sin = xp.cos(angle), xp.sin(angle)
    offset, velocity = cos * offset + sin * velocity, cos * velocity - sin * offset
    new, velocity = evaluate(centre + offset), velocity + kick * offset
    push = kick * new.grad_z
    energy = velocity * (gaussian.times(velocity) + 2 * push) + push * gaussian.solve(push)
    return new, new.log_density - old.log_density - (energy - noise**2).sum(-1) / 2


def is_finite(particles: Particles) -> Array:
    total = particles.log_density + (particles.grad_z + particles.position).sum(-1)
    return namespace(total).isfinite(total)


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

    def default_step_size(self, step: Array) -> Array | None:
        """The preconditioned step at this step count, or None to adapt it."""
        return None

    def default_chain_length(self, step: Array) -> Array:
        """The number of moves for a one-dimensional unit."""
        return 2 + step**0.5 / 10

    def move(
        self,
        key: Key,
        old: Particles,
        evaluate: Callable[[Array], Particles],
        factor: Array,
        step_size: Array,
        together: Array | None = None,
    ) -> tuple[Particles, Array]:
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

    def default_step_size(self, step: Array) -> Array | None:
        """The preconditioned step at this step count."""
        return 0.2 * (1 + step / 20) ** -0.5

    def default_chain_length(self, step: Array) -> Array:
        """The number of moves. It grows faster than the step shrinks."""
        return 3 * (1 + step / 20) ** 0.6

    def move(
        self,
        key: Key,
        old: Particles,
        evaluate: Callable[[Array], Particles],
        factor: Array,
        step_size: Array,
        together: Array | None = None,
    ) -> tuple[Particles, Array]:
        """One move of every unit of every chain. Only a move to a non-finite density is refused."""
        new, _ = _propose(key, old, evaluate, factor, step_size)
        accept = is_finite(new)
        return choose(accept, new, old), accept.astype(new.log_density.dtype)


Kernel = MALA | ULA
