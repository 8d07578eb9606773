"""Control variates for the mean of a function of the latents, from its expansion at their centre.

With d a draw's offset from the centre and s = -H^-1 slope, Stein's identity gives s the mean zero
and d s' the mean H^-1, whatever the posterior. For a Gaussian s is d, so these cancel the linear
and the quadratic part of the function.
"""

from collections.abc import Callable

import numpy as np

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.mcmc.preconditioners import Gaussian

_WORTH_IT = 4  # the factor by which a control must cut the variance, so that chance does not choose
_AT_ONCE = 256  # points of the trace


class Controls:
    """Running sums for groups of draws. ``function`` takes points of shape (n, units, dim)."""

    def __init__(
        self, function: Callable, about: Gaussian, centre: np.ndarray, groups: int
    ) -> None:
        self.function, self.about, self.centre = function, about, centre
        self.slope, self.step = np.zeros((groups, *centre.shape)), epsilon() ** 0.2
        self.trace: np.ndarray | None = None
        self.bilinear = np.zeros(())

    def _near(self, offsets: np.ndarray) -> np.ndarray:
        return self.function(self.centre + self.step * offsets)

    def _linear(self, offsets: np.ndarray) -> np.ndarray:
        above, below = np.split(self._near(np.concatenate([offsets, -offsets])), 2)
        return (above - below) / (2 * self.step)

    def start_quadratic(self) -> None:
        """Begin again, with the quadratic part too. Its mean takes a point for each dimension."""
        dim, total = self.centre.shape[-1], np.zeros(())
        middle = self.function(self.centre[None])
        for first in range(0, dim, _AT_ONCE):
            noise = np.eye(min(_AT_ONCE, dim - first), dim, first)[:, None] + 0 * self.centre
            axes = self.about.solve(self.about.root(noise))
            slope = self._linear(axes.sum(0, keepdims=True))[0]
            total = total + (self._near(axes) - middle).sum(0) - self.step * slope
        self.trace, self.slope = total / self.step**2, 0 * self.slope

    def add(self, z: np.ndarray, slope: np.ndarray, marks: np.ndarray) -> None:
        self.slope += np.tensordot(marks, slope, 1)
        if self.trace is not None:
            d, s = z - self.centre, -self.about.solve(slope)
            change = (self._near(d + s) - self._near(d - s)) / (4 * self.step**2)
            self.bilinear = self.bilinear + np.tensordot(marks, change, 1)

    def steadied(self, means: np.ndarray, count: int) -> np.ndarray:
        """Each group's mean of ``count`` draws, less those controls that cut its variance."""
        linear = self._linear(-self.about.solve(self.slope / count))
        candidates = [means - linear]
        if self.trace is not None:
            # The differences that give the bilinear part hold the linear one too.
            quadratic = self.bilinear / count - linear / (2 * self.step) - self.trace
            candidates.append(means - linear - quadratic)
        for found in candidates:
            means = np.where(found.var(0) < means.var(0) / _WORTH_IT, found, means)
        return means
