"""Where each small unit's nodes lie: about its mode at first, and then its posterior mean."""

from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc import positions
from numpyro_fourier.almond.mcmc.preconditioners import Blocks

_AT_THE_MODE = 0.05  # a squared Newton step, in widths
_STRETCH = 4.0  # the most by which one set of weights is believed to change a width


class Placement(NamedTuple):
    """A rule's node x is put at ``mean + factor @ x``."""

    mean: np.ndarray  # (units, dim)
    factor: np.ndarray  # (units, dim, dim)

    def points(self, nodes: np.ndarray) -> np.ndarray:
        """Of shape (n, units, dim)."""
        flat = nodes @ self.factor.reshape(-1, nodes.shape[1]).T
        flat += self.mean.ravel()
        return flat.reshape(len(nodes), *self.mean.shape)

    def own(self, nodes: np.ndarray) -> np.ndarray:
        """As ``points``, for nodes of shape (..., units, dim) that differ between units."""
        return self.mean + (self.factor * nodes[..., None, :]).sum(-1)

    def log_volume(self) -> np.ndarray:
        if self.factor.shape[1] == 1:
            return np.log(abs(self.factor[:, 0, 0]))
        return np.linalg.slogdet(self.factor)[1]

    def where(self, chosen: np.ndarray, other: "Placement") -> "Placement":
        return Placement(
            np.where(chosen[:, None], self.mean, other.mean),
            np.where(chosen[:, None, None], self.factor, other.factor),
        )

    def moved(self, mean: np.ndarray, covariance: np.ndarray) -> "Placement":
        """To these moments of the nodes. A symmetric root keeps the way that they are turned."""
        values, vectors = np.linalg.eigh(covariance)
        roots = np.sqrt(np.clip(values, _STRETCH**-2, _STRETCH**2))
        return Placement(self.own(mean), self.factor @ (vectors * roots[:, None]) @ vectors.mT)


def at_modes(joint: Joint, theta: np.ndarray, z: np.ndarray) -> list[Placement]:
    """Laplace's approximation at the mode that is uphill from each row of ``z``."""
    _, z, about = positions.climb(joint, theta, z, _AT_THE_MODE)
    assert isinstance(about, Blocks)
    factor = about.factor.reshape(*z.shape, z.shape[2])
    return [Placement(*pair) for pair in zip(z, factor, strict=True)]


def turned(placement: Placement) -> Placement:
    """Each unit at an angle of its own, so that their errors are independent."""
    noise = np.random.default_rng(0).standard_normal(placement.factor.shape)
    return placement._replace(factor=placement.factor @ np.linalg.qr(noise)[0])
