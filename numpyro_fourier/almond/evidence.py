"""The marginal likelihood, by importance sampling for each independent unit.

Small units use randomised quasi-Monte Carlo from a heavy-tailed fit to their posterior, mixed with
the prior in case that fit misses a mode. Where the weights still degenerate, as in large units
that are not Gaussian, the draws are annealed from the fit to the posterior.
"""

import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special as jspecial
from scipy import special
from scipy.stats import qmc

from numpyro_fourier.almond.arguments import compiled
from numpyro_fourier.almond.chains import Tuning
from numpyro_fourier.almond.curvature import mapped
from numpyro_fourier.almond.kernels import MALA, Particles, colour
from numpyro_fourier.almond.posterior import Block, Posterior
from numpyro_fourier.almond.sites import Params
from numpyro_fourier.almond.state import ConvergenceWarning
from numpyro_fourier.almond.target import Target, standard_normal

_WORK = 4e8  # numbers to evaluate before settling for the error reached
_REPLICATES = 16
_SMALL = 24  # dimensions up to which a unit's covariance can be taken from its draws


class MarginalLikelihood(NamedTuple):
    """The log marginal likelihood, with all constants and without any penalty.

    Attributes:
        value: The total, in nats.
        mcse: The Monte Carlo standard error of the total.
        pointwise: One entry for each independent unit, in the order of its plate, times any
            frequency weight. Observations that involve no latent follow, so that the entries sum
            to ``value``. None if the latents are all coupled.
    """

    value: float
    mcse: float
    pointwise: np.ndarray | None


class Proposal(NamedTuple):
    """``mean + factor @ x`` for each unit, where x has independent entries."""

    mean: jax.Array
    factor: jax.Array
    inverse: jax.Array
    log_det: jax.Array

    def at(self, uniform: jax.Array) -> jax.Array:
        tiny = jnp.finfo(uniform.dtype).eps
        p, dim = jnp.clip(uniform, tiny, 1 - tiny), uniform.shape[-1]
        # Heavy tails are safe, but their cost multiplies over dimensions.
        if dim <= 3:
            x = (2 * p - 1) / jnp.sqrt(2 * p * (1 - p))  # Student's t with 2 degrees of freedom
        else:
            x = 0.6 * jspecial.logit(p) if dim <= _SMALL else jspecial.ndtri(p)
        return self.mean + colour(self.factor, x)

    def log_prob(self, z: jax.Array) -> jax.Array:
        x, dim = colour(self.inverse, z - self.mean), z.shape[-1]
        if dim <= 3:
            each = -1.5 * jnp.log(2 + x**2)
        elif dim <= _SMALL:
            each = -2 * jnp.logaddexp(x / 1.2, -x / 1.2) - math.log(0.6)
        else:
            each = standard_normal(x)
        return each.sum(-1) - self.log_det


@compiled
def slopes(target: Target, theta: Params, block: Block) -> jax.Array:
    slope = jax.vmap(lambda z: target.value_and_slope(theta, z)[1])
    return jax.vmap(slope)(block.position)


def _fit_proposal(posterior: Posterior) -> Proposal:
    count, dim = posterior.structure[:2]
    num_draws = int(np.clip(2e7 / posterior.target.size / posterior.num_chains, 16, 256))
    small = dim <= _SMALL and posterior.tuning.factor.shape[1:] in ((1,), (dim, dim))
    first, second = np.zeros((count, dim)), np.zeros((count, dim, dim if small else 0))
    slope = np.zeros((count, dim))
    origin: Any = None
    for block, used in posterior.blocks(num_draws):
        z = np.asarray(block.position, float)[:used].reshape(-1, count, dim)
        origin = z[0] if origin is None else origin
        first += (z - origin).sum(0)
        if small:
            second += np.einsum("nui,nuj->uij", z - origin, z - origin)
        else:
            slope += np.asarray(slopes(posterior.target, posterior.theta, block))[:used].sum((0, 1))
    total = num_draws * posterior.num_chains
    mean, factor = first / total, np.asarray(posterior.tuning.factor, float)
    if small:
        root = factor.reshape(count, dim, dim)
        # A few pseudo-draws from the curvature keep the covariance of few real ones invertible.
        scatter = second - total * mean[..., None] * mean[:, None] + 2 * dim * root @ root.mT
        factor = np.linalg.cholesky(scatter / (total + 2 * dim))
    elif factor.ndim == 3 and posterior.structure.smooth:
        # A Newton step removes the noise in the mean, entirely so for a Gaussian.
        mean += (factor @ factor.mT @ slope[..., None])[..., 0] / total
    if factor.ndim == 2:
        inverse, log_det = 1 / factor, np.log(factor).sum(-1)
    else:
        inverse, log_det = np.linalg.inv(factor), np.linalg.slogdet(factor)[1]
    return Proposal(*(jnp.asarray(x, float) for x in (origin + mean, factor, inverse, log_det)))


def _sums(log_weights: jax.Array) -> jax.Array:
    """The logs of the sum of the weights and of their squares."""
    log_weights = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
    return jnp.stack([jspecial.logsumexp(k * log_weights, 0) for k in (1, 2)])


@compiled
def _importance(
    target: Target, theta: Params, proposal: Proposal, points: jax.Array, key: jax.Array
) -> jax.Array:
    shift_key, prior_key = jax.random.split(key)
    shape = proposal.mean.shape
    shift = jax.random.uniform(shift_key, shape)  # makes the units' errors independent
    num_prior = len(points) // 8 if target.can_jump else 0
    drawn = {s.name: jnp.full(s.shape + s.event, s.drawable) for s in target.outline.latents}
    undrawn = ~target.layout.pack(drawn, jnp.zeros(shape, bool))

    def log_weight(z: jax.Array, parts: Any) -> jax.Array:
        mixture = proposal.log_prob(z) + math.log(len(points))
        if num_prior:
            prior = parts.prior + jnp.where(undrawn, standard_normal(z), 0.0).sum(-1)
            mixture = jnp.logaddexp(mixture, prior + math.log(num_prior))
        return parts.units - mixture

    def from_fit(point: jax.Array) -> jax.Array:
        z = proposal.at((point + shift) % 1.0)
        return log_weight(z, target.parts(theta, z))

    def from_prior(key: jax.Array) -> jax.Array:
        noise_key, key = jax.random.split(key)
        return log_weight(*target.redraw(theta, jax.random.normal(noise_key, shape), key))

    found = [mapped(from_fit, points, target.size)]
    if num_prior:
        found.append(mapped(from_prior, jax.random.split(prior_key, num_prior), target.size))
    return _sums(jnp.concatenate(found))


@compiled
def _annealed(
    target: Target,
    theta: Params,
    proposal: Proposal,
    tuning: Tuning,
    key: jax.Array,
    num_stages: Any,
    *,
    count: int,
) -> jax.Array:
    def evaluate(z: jax.Array, beta: jax.Array) -> Particles:
        value, slope = jax.vmap(target.value_and_slope, (None, 0))(theta, z)
        base, pullback = jax.vjp(proposal.log_prob, z)
        slope = beta * slope + (1 - beta) * pullback(jnp.ones_like(base))[0]
        return Particles(z, beta * value + (1 - beta) * base, colour(tuning.factor, slope, True))

    def stage(index: jax.Array, carry: tuple) -> tuple:
        old, log_weight = carry
        # Short stages at both ends, where the tails of one density or the other are found.
        beta = jnp.sin(jnp.pi / 2 * (index + 1) / num_stages) ** 2
        new = evaluate(old.position, beta)
        log_weight += new.log_density - old.log_density
        move = (lambda z: evaluate(z, beta), tuning.factor, 0.7 * jnp.exp(tuning.log_step))
        return MALA().move(jax.random.fold_in(key, index + 1), new, *move)[0], log_weight

    z = proposal.at(jax.random.uniform(jax.random.fold_in(key, 0), (count, *proposal.mean.shape)))
    first = Particles(z, proposal.log_prob(z), jnp.zeros_like(z))
    _, log_weight = jax.lax.fori_loop(0, num_stages, stage, (first, jnp.zeros(z.shape[:2])))
    return _sums(log_weight - math.log(count))


def _pool(replicates: list[jax.Array]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each unit's log marginal likelihood, the variance of that, and its effective sample size."""
    first, second = np.moveaxis(np.array(replicates, float), 1, 0)
    total = special.logsumexp(first, axis=0)
    variance = np.var(np.exp(first - total) * len(first), axis=0, ddof=1) / len(first)
    size = np.exp(2 * total - special.logsumexp(second, axis=0))
    # The log of an unbiased estimate is low by half its variance, which adds up over units.
    return total - math.log(len(first)) + variance / 2, variance, size


def _integrate(posterior: Posterior, weights: np.ndarray, goal: float) -> tuple[np.ndarray, float]:
    target, theta, dim = posterior.target, posterior.theta, posterior.structure.dim
    proposal = _fit_proposal(posterior)
    cost = target.size + posterior.tuning.factor.size // 16
    count = 2 ** int(np.clip(math.log2(_WORK / 32 / cost), 4, 8))

    def replicate(stages: int) -> jax.Array:
        if stages:
            state = (proposal, posterior.tuning, posterior.key(), stages)
            return _annealed(target, theta, *state, count=count // 4)
        if dim <= _SMALL:
            points = qmc.Sobol(dim, seed=posterior.rng).random(count)
        else:
            points = posterior.rng.random((count, dim))
        return _importance(target, theta, proposal, jnp.asarray(points), posterior.key())

    for stages in (0, 32, 128, 512, 2048, 8192):
        work = cost * count * max(1, stages)
        found = [replicate(stages) for _ in range(_REPLICATES)]
        value, variance, size = _pool(found)
        efficiency = size.min() / (_REPLICATES * (count // 4 if stages else count))
        # The mean of degenerate weights is low, and their variance does not show it.
        if (
            efficiency > (0.2 if stages else 0.03)
            or work * (4 if stages else 32) * _REPLICATES > 10 * _WORK
        ):
            break
    # A large unit's proposal is normal, so uneven weights may have infinite variance. More
    # replicates then shrink the error far more slowly than its estimate, and earn no credit.
    uneven = (dim > _SMALL and not stages) & (size < _REPLICATES * count / 2)
    least = np.where(uneven, 1 / size, 0.0)
    goal = 0.0 if uneven.any() else goal  # stopping when it looks precise would favour low values
    limit = min(max(_WORK / work, _REPLICATES), 2**24 / len(value), 1024)
    while np.sum(weights**2 * variance) > goal**2 and 2 * len(found) <= limit:
        found += [replicate(stages) for _ in found]
        value, variance, size = _pool(found)
    if not size.min() >= 30:
        warnings.warn(
            f"The marginal likelihood rests on only {size.min():.0f} effective draws for some "
            "unit, so it may be too low by more than its mcse. Reparameterise the latents so that "
            "their posterior is nearer to normal.",
            ConvergenceWarning,
            stacklevel=4,
        )
    return value, float(np.sqrt(np.sum(weights**2 * np.maximum(variance, least))))


@compiled
def _terms(target: Target, theta: Params, z: jax.Array) -> tuple[Params, jax.Array]:
    parts = target.parts(theta, z)
    return parts.terms, parts.weights


def marginal_likelihood(posterior: Posterior, goal: float = 0.02) -> MarginalLikelihood:
    """Estimate it to a standard error of ``goal``, or as near as a few seconds' work allows."""
    terms, weights = jax.device_get(
        _terms(posterior.target, posterior.theta, posterior.position[0])
    )
    outline = posterior.outline
    sites = [site for site in outline.sites if site.kind != "penalty"]
    terms = {site.name: terms[site.name].astype(float) for site in sites}
    if not outline.latents:
        value = sum(float(x.sum()) for x in terms.values())
        shared = set.intersection(*(set(dict(site.plates)) for site in sites)) if sites else set()
        if outline.discrete and (not shared or any(site.scanned for site in sites)):
            return MarginalLikelihood(value, 0.0, None)
        if not shared:
            return MarginalLikelihood(value, 0.0, np.hstack([[], *map(np.ravel, terms.values())]))
        rows = 0.0
        for site in sites:
            kept = [axis for name, axis in site.plates if name in shared] + [0] * all(
                s.scanned for s in sites
            )
            others = tuple(axis for axis in range(len(site.shape)) if axis not in kept)
            rows = rows + terms[site.name].sum(others)
        return MarginalLikelihood(value, 0.0, np.ravel(rows))

    units, mcse = _integrate(posterior, weights.astype(float), goal)
    loose = [x[(posterior.survey.term_units[name] < 0) & (x != 0)] for name, x in terms.items()]
    pointwise = np.hstack([weights * units, *loose])
    coupled = len(units) == 1 and any(math.prod(site.shape) > 1 for site in sites)
    return MarginalLikelihood(float(pointwise.sum()), mcse, None if coupled else pointwise)
