"""Where each small unit's nodes lie: about its mode at first, and then its posterior mean."""

from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import fetched, namespace
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc import positions
from numpyro_fourier.almond.mcmc.preconditioners import Blocks
from numpyro_fourier.almond.model.compilation import to_model

_AT_THE_MODE = 0.05  # a squared Newton step, in widths
LOST = 3.0  # a mismatch past which the weights no longer say where a posterior is
COLLAPSED = 0.05  # a variance among the nodes, which shows that one of them has all the weight
NO_WEIGHT = 1e-30  # below which a node is left out, since its gradient may overflow
_STRETCH = 4.0  # the most by which one set of weights is believed to change a width


class Placement(NamedTuple):
    """A rule's node x is put at ``mean + factor @ x``. The arrays may be on the devices."""

    mean: np.ndarray  # (units, dim)
    factor: np.ndarray  # (units, dim, dim)

    def on_host(self) -> "Placement":
        return Placement(*(fetched(x).astype(float, copy=False) for x in self))

    def for_model(self) -> "Placement":
        return Placement(*map(to_model, self))

    def points(self, nodes: np.ndarray) -> np.ndarray:
        """Of shape (n, units, dim)."""
        if namespace(self.mean) is not np:
            return self.own(nodes[:, None])
        flat = nodes @ self.factor.reshape(-1, nodes.shape[1]).T
        flat += self.mean.ravel()
        return flat.reshape(len(nodes), *self.mean.shape)

    def own(self, nodes: np.ndarray) -> np.ndarray:
        """As ``points``, for nodes of shape (..., units, dim) that differ between units."""
        return self.mean + (self.factor * nodes[..., None, :]).sum(-1)

    def log_volume(self) -> np.ndarray:
        xp = namespace(self.factor)
        if self.factor.shape[1] == 1:
            return xp.log(abs(self.factor[:, 0, 0]))
        return xp.linalg.slogdet(self.factor)[1]

    def where(self, chosen: np.ndarray, other: "Placement") -> "Placement":
        xp = namespace(chosen)
        return Placement(
            xp.where(chosen[:, None], self.mean, other.mean),
            xp.where(chosen[:, None, None], self.factor, other.factor),
        )

    def moved(self, mean: np.ndarray, covariance: np.ndarray) -> "Placement":
        """To these moments of the nodes. A symmetric root keeps the way that they are turned."""
        xp, limits = namespace(mean), (_STRETCH**-2, _STRETCH**2)
        if mean.shape[1] == 1:
            return Placement(self.own(mean), self.factor * xp.sqrt(xp.clip(covariance, *limits)))
        values, vectors = xp.linalg.eigh(covariance)
        roots = xp.sqrt(xp.clip(values, *limits))
        return Placement(self.own(mean), self.factor @ (vectors * roots[:, None]) @ vectors.mT)


def mismatch_of(mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Of each unit's nodes' moments from a standard normal's, as twice a divergence (KL)."""
    return (mean**2).sum(1) + ((covariance - np.eye(mean.shape[1])) ** 2).sum((1, 2)) / 2


def at_modes(joint: Joint, theta: np.ndarray, z: np.ndarray) -> list[Placement]:
    """Laplace's approximation at the mode that is uphill from each row of ``z``."""
    _, z, about = positions.climb(joint, theta, z, _AT_THE_MODE)
    assert isinstance(about, Blocks)
    factor = about.factor.reshape(*z.shape, z.shape[2])
    return [Placement(*pair) for pair in zip(z, factor, strict=True)]


def turned(placement: Placement, seed: int = 0) -> Placement:
    """Each unit at a uniform angle of its own, so that their errors are independent."""
    turns, triangles = np.linalg.qr(np.random.default_rng(seed).normal(size=placement.factor.shape))
    signs = np.sign(triangles.diagonal(axis1=1, axis2=2))
    return placement._replace(factor=placement.factor @ (turns * signs[:, None]))
