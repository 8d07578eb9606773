"""An approximation to the outer latents' posterior, as a map from standard normal numbers.

Each latent has a location, a scale and a skewness. A few directions, such as that in which one
factor's levels all rise while another's fall, are stretched besides. All these are one vector.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, special

from numpyro_fourier.almond.backend import Array, namespace
from numpyro_fourier.almond.model.compilation import to_model

MOST_DIRECTIONS = 16
_STRETCHED = 0.4  # the log of an eigenvalue, from which its direction is worth a place
_DEPTH = 4  # of the first Krylov space. Crossed designs have a wide gap below the other eigenvalues
_SPANNED = 1e-4  # the length that is left of a unit vector which adds nothing to a space
_BALANCINGS = 100
_EXTREME = 80.0  # a log scale that is still finite in float32
# The information of the evidence lower bound in a log scale and in a skewness.
_IN_SCALES, _IN_SKEWS = 2.0, 2.5


class Frame(NamedTuple):
    """What stays as it is while the vector changes."""

    directions: Array  # (latents, rank): orthonormal, among the standard normal numbers
    images: Array  # of those among the latents, up to their lengths
    design: Array  # (points, latents): where the evidence lower bound is evaluated

    @staticmethod
    def of(directions: np.ndarray, scales: np.ndarray) -> "Frame":
        return Frame(directions, scales[:, None] * directions, _design(directions))

    def parts(self, vector: Any) -> tuple[Any, Any, Any, Any]:
        """Locations, log scales, skewnesses, and a triangle with logs on its diagonal."""
        size, rank = self.directions.shape
        rows, triangle = vector[: 3 * size].reshape(3, size), vector[3 * size :]
        return rows[0], rows[1], rows[2], triangle.reshape(rank, rank)

    def _linear(self, vector: Any) -> tuple[Any, Any]:
        """The scales, and what each direction adds to them."""
        xp, (_, logs, _, triangle) = namespace(vector), self.parts(vector)
        scales, identity = xp.exp(logs.clip(-_EXTREME, _EXTREME)), xp.eye(len(triangle))
        stretch = xp.exp(triangle.diagonal())[:, None] * (identity + xp.tril(triangle, -1))
        overlap = self.directions.T / scales @ self.images
        return scales, self.images @ xp.linalg.solve(overlap, stretch - identity)

    def mapped(self, vector: Any, x: Any) -> tuple[Any, Any]:
        """The latents at rows of normal numbers, and the logs of the Jacobians."""
        (mean, _, skew, triangle), (scales, added) = self.parts(vector), self._linear(vector)
        bent = x + skew * (x**2 - 1) + skew**2 * x**3  # Cornish and Fisher's, for a log-gamma
        slopes = namespace(vector).log1p(2 * skew * x + 3 * (skew * x) ** 2).sum(1)
        found = mean + scales * bent + bent @ self.directions @ added.T
        return found, namespace(vector).log(scales).sum() + triangle.trace() + slopes

    def pulled(self, vector: np.ndarray, x: np.ndarray, slopes: np.ndarray) -> tuple:
        """From gradients in the latents to each row's in the vector and ``x``, with Jacobians."""
        found = _pulled(*jax.tree.map(to_model, (self, vector, x, slopes)))
        return tuple(np.asarray(part, float) for part in found)

    def preconditioned(self, vector: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The natural gradient."""
        (scales, added), (mean, logs, skew, triangle) = self._linear(vector), self.parts(gradient)
        y = scales * mean + self.directions @ (mean @ added)
        mean = scales * y + added @ (y @ self.directions)
        triangle = triangle / (1 + np.eye(len(triangle)))
        return np.r_[mean, logs / _IN_SCALES, skew / _IN_SKEWS, triangle.ravel()]


@jax.jit
def _pulled(frame: Frame, vector: Array, x: Array, slopes: Array) -> Any:
    def linearised(vector: Array, x: Array, slopes: Array) -> jax.Array:
        latents, jacobians = frame.mapped(vector, x[None])
        return jnp.vdot(latents, slopes) + jacobians[0]

    return jax.vmap(jax.grad(linearised, (0, 1)), (None, 0, 0))(vector, x, slopes)


def _design(directions: np.ndarray) -> np.ndarray:
    """Antithetic pairs with the exact covariance in each latent, and among the directions."""
    (size, rank), rng = directions.shape, np.random.default_rng(0)
    pairs = max(2, rank + 1)
    sizes = special.ndtri(0.5 + (np.arange(pairs) + 0.5) / (2 * pairs))
    x = rng.permuted(np.tile(sizes, (size, 1)), axis=1).T * rng.choice([-1, 1], (pairs, size))
    for _ in range(_BALANCINGS):
        x /= np.sqrt((x**2).mean(0))
        if rank:
            along = x @ directions
            x += (pairs**0.5 * linalg.polar(along)[0] - along) @ directions.T
    return np.concatenate([x, -x])


def stretched(product: Callable, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Eigenvalues that are far from 1 and their vectors, or None if there are too many.

    One Krylov space shows only one of several that are alike, so random ones are added until the
    last has shown no more.
    """
    size, rng, count = starts.shape[1], np.random.default_rng(0), -1
    basis, images = np.zeros((2, 0, size))
    few = size <= MOST_DIRECTIONS
    block, depth = np.eye(size) if few else starts, _DEPTH
    while True:
        for _ in range(depth):
            known = len(basis)
            for x in block / np.linalg.norm(block, axis=1, keepdims=True):
                for _ in range(2):  # since what is left may be tiny
                    x = x - basis @ x @ basis
                if (length := np.linalg.norm(x)) > _SPANNED:
                    basis = np.vstack([basis, x / length])
                    images = np.vstack([images, product(basis[-1])])
            block = images[known:]
        values, vectors = np.linalg.eigh(np.nan_to_num(basis @ images.T + images @ basis.T) / 2)
        values = np.maximum(abs(values), _SPANNED**2)
        kept = few | (abs(np.log(values)) > _STRETCHED)
        if kept.sum() > MOST_DIRECTIONS:
            return None
        if kept.sum() <= count:
            return values[kept], basis.T @ vectors[:, kept]
        block, depth, count = rng.standard_normal((1, size)), 2 * _DEPTH, kept.sum()
