"""Second derivatives of the log joint, and what the chains and the optimiser make of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from numpyro_fourier.almond.kernels import colour
from numpyro_fourier.almond.layout import Structure
from numpyro_fourier.almond.sites import Params
from numpyro_fourier.almond.target import Target

# Numbers held at once when independent evaluations are vectorised.
VECTOR_BUDGET = 2**21


class Hessian(NamedTuple):
    """Blocks of the Hessian in p params and each unit's d latents, averaged over chains."""

    precision: jax.Array  # (units, d, d), negated; (units, d) for d = 1, and zero if not dense
    squares: jax.Array  # (units, d), the squared gradient, whose mean is the diagonal of that
    cross: jax.Array  # (units, d, p)
    information: jax.Array  # (p, p), negated and weighted
    fisher: jax.Array  # (p,), the sum over terms of their squared derivatives
    weights: jax.Array  # (units,)


def is_dense(structure: Structure) -> bool:
    """Whether each unit gets a full matrix and not just a diagonal."""
    dim = structure.dim
    return dim == 1 or (dim <= 1024 and structure.num_units * dim**2 <= 2**25)


def chains_needed(target: Target, num_chains: int) -> int:
    """How many chains to measure on. Squared slopes are cheap and noisy, Hessians the reverse."""
    if not is_dense(target.layout.structure):
        return num_chains
    return 1 if target.rows is not None or target.size > 100_000 else max(4, num_chains // 8)


def mapped(fn: Callable, xs: Any, size: int) -> Any:
    """``jax.vmap`` if the evaluations, each of ``size`` numbers, fit in cache; else one by one."""
    count = len(jax.tree.leaves(xs)[0])
    return jax.vmap(fn)(xs) if count * size <= VECTOR_BUDGET else jax.lax.map(fn, xs)


def measure(
    target: Target, params_at: Callable[[jax.Array], Params], x: jax.Array, z: jax.Array
) -> Hessian:
    """The Hessian at params ``params_at(x)`` and chains ``z``.

    Units are independent, so one Hessian-vector product gives a column of every unit's block.
    """
    _, count, dim = z.shape
    dense = is_dense(target.layout.structure)
    num_latent = dim if dense and count else 0

    def gradients(x: jax.Array, z: jax.Array) -> tuple:
        # Both are taken in both arguments, so that forward mode meets no untouched custom_vjp.
        def total(pair: tuple) -> tuple:
            parts = target.parts(params_at(pair[0]), pair[1])
            return parts.total, parts

        def units(pair: tuple) -> tuple:
            return total(pair)[1].units.sum(), None

        (score, _), parts = target.gradient(total)((x, z))
        slope = target.gradient(units)((x, z))[0][1] if count else z
        return (score, slope, parts.terms), parts.weights

    def product(direction: jax.Array) -> tuple:
        def one_chain(z: jax.Array) -> tuple:
            dz = jnp.broadcast_to(direction[len(x) :] if num_latent else 0.0, z.shape)
            _, (score, slope, terms), _ = jax.jvp(
                gradients, (x, z), (direction[: len(x)], dz.astype(z.dtype)), has_aux=True
            )
            return score, slope, sum(jnp.sum(t**2) for t in terms.values()) / target.scale

        return jax.tree.map(lambda y: y.mean(0), jax.vmap(one_chain)(z))

    directions = jnp.eye(max(1, len(x) + num_latent), len(x) + num_latent)
    scores, slopes, fisher = mapped(product, directions, target.size * len(z))
    (_, slope, _), weights = jax.vmap(gradients, (None, 0))(x, z)
    columns = jnp.moveaxis(slopes, 0, -1)
    precision = -columns[..., len(x) :] if num_latent else jnp.zeros((count, dim))
    if dim == 1:
        precision = precision.reshape(count, 1)
    information = -scores[: len(x)]
    squares = jnp.mean(slope**2, 0)
    return Hessian(
        precision, squares, columns[..., : len(x)], information, fisher[: len(x)], weights[0]
    )


def absolute(matrix: jax.Array, scale: jax.Array, power: float) -> jax.Array:
    """A factor F with F F' = |matrix|^power, for power 1 or -1.

    Eigenvalues are taken in units of ``scale``, so that the result follows the units of the data.
    """
    scaled = matrix / scale[..., None] / scale[..., None, :]
    values, vectors = jnp.linalg.eigh(scaled)
    floor = jnp.finfo(matrix.dtype).eps ** 0.75
    values = jnp.maximum(jnp.abs(values), floor)
    return scale[..., None] ** power * vectors * values[..., None, :] ** (power / 2)


def preconditioner(
    precision: jax.Array, squares: jax.Array, spread: jax.Array, dense: bool
) -> jax.Array:
    """A square root of each unit's approximate posterior covariance.

    The squared gradient and ``spread``, the variance between chains, stand in where the Hessian is
    missing or blind, as it is to the kink of a Laplace prior. The first misleads for chains far
    from the mode and the second for chains that start together, so neither is believed alone.
    """
    diagonal = precision if precision.ndim == 2 else jnp.diagonal(precision, axis1=1, axis2=2)
    inverse = jnp.where(spread > 0, 1 / spread, squares)
    least = 0.1 * jnp.minimum(squares, inverse) if dense else jnp.sqrt(squares) * jnp.sqrt(inverse)
    safe = jnp.maximum(jnp.abs(diagonal), least)
    safe = jnp.where((safe > 0) & (safe < jnp.inf), safe, 1.0)
    if precision.ndim == 2:
        return jax.lax.rsqrt(safe)
    raised = precision + (safe - diagonal)[..., None] * jnp.eye(safe.shape[-1])
    # Raising a negative diagonal can leave a matrix near singular, which its spread belies.
    flipped = jnp.where(diagonal < 0, safe, 0.0)[..., None] * jnp.eye(safe.shape[-1])
    return absolute(raised + flipped, jnp.sqrt(safe), -1)


def response(factor: jax.Array, cross: jax.Array) -> jax.Array:
    """How each unit's posterior mean moves with the params, to first order: (p, units, d)."""
    return colour(factor, colour(factor, jnp.moveaxis(cross, -1, 0), transpose=True))


def shift_terms(hessian: Hessian, shift: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The matrices G and P by which moving the latents with the params changes the information.

    With the latents moved by ``shift`` it becomes ``information - G - G' + P``. That bounds the
    observed information from above for any shift, and is least for the right one.
    """
    heavy = shift * hessian.weights[:, None]
    gained = jnp.einsum("pud,udq->pq", heavy, hessian.cross)
    return gained, jnp.einsum("pud,qud->pq", heavy, colour(hessian.precision, shift))
