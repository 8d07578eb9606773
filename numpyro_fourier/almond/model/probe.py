"""A model's terms at points chosen to show its structure, on the host."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import words
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.sites import Params

# How far the params are nudged, since a coupling or a jump may start with a size of zero.
_NUDGES = (0.3, 1.5)
_LEAST_NUDGE = 1e-20


class Point(NamedTuple):
    """Params, and two values of the latents, each of one row."""

    theta: np.ndarray
    z: Params
    other: Params


class Probe:
    def __init__(self, programs: Programs, theta: np.ndarray) -> None:
        self.programs, self.sites, self.theta = programs, programs.sites, theta
        self.rng = np.random.default_rng(0)  # so that the structure found depends on no key

    def terms(self, z: Params, theta: np.ndarray | None = None) -> Params:
        """The terms at one row of latents."""
        terms = self.tangents(self.theta if theta is None else theta, z, z, 1)[0]
        return {name: x[0] for name, x in terms.items()}

    def tangents(
        self, theta: np.ndarray, z: Params, dz: Params, count: int
    ) -> tuple[Params, Params]:
        """The terms at ``count`` rows of latents, and their derivatives along ``dz``."""
        return self.programs.tangents(theta, z, dz, count)

    def noise(self, count: int = 1) -> Params:
        shapes = {site.name: site.shape + site.event for site in self.sites.latents}
        return {name: self.rng.standard_normal((count, *shape)) for name, shape in shapes.items()}

    def draw(self, theta: np.ndarray, count: int = 1) -> Params:
        """Latents from the prior, or from a standard normal where that gives no finite value."""
        if not (noise := self.noise(count)):
            return noise
        drawn = self.programs.redraw(theta, noise, words(self.rng, count), everything=True)
        return {
            name: np.where(np.isfinite(drawn[name]), drawn[name], x) for name, x in noise.items()
        }

    def nudged(self, theta: np.ndarray, spread: float) -> np.ndarray:
        return theta + spread * self.rng.standard_normal(theta.shape)

    @cached_property
    def points(self) -> list[Point]:
        """Where to look: at the given params first, then at others."""

        def flaws(theta: np.ndarray, z: Params) -> int:
            found = self.tangents(theta, z, z, 1)
            return sum(int((~np.isfinite(x)).sum()) for part in found for x in part.values())

        z = self.draw(self.theta)
        points = [Point(self.theta, z, self.draw(self.theta))]
        for spread in _NUDGES:
            theta = self.nudged(self.theta, spread)
            points.append(Point(theta, self.noise(), self.draw(theta)))
        # A term that overflows shows nothing, but a tangent sees a coupling however slight.
        if flaws(*points[1][:2]):
            least, spread = flaws(self.theta, z), 0.01
            while flaws(theta := self.nudged(self.theta, spread), z) > least:
                if (spread := spread / 30) < _LEAST_NUDGE:
                    break
            points.insert(1, Point(theta, z, self.draw(theta)))
        return points
