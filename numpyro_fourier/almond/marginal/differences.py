"""The observed information by differences of an exact gradient, with an estimate of its error.

One more difference, in a random direction, of another length and on a finer rule, should equal the
matrix times that direction. What it leaves shows rounding, truncation and the rule's error at once.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from numpyro_fourier.almond.backend import epsilon, is_double
from numpyro_fourier.almond.marginal.complete import Complete
from numpyro_fourier.almond.marginal.protocol import Directions
from numpyro_fourier.almond.mcmc.draws import Rng

if TYPE_CHECKING:
    from numpyro_fourier.almond.marginal.computed import Computed

_COSTLY = 3e7  # numbers for the whole matrix, from which forward differences and few nodes pay
_GOOD = 0.005  # the relative error in standard errors that needs no second attempt
_LUCK = 3  # times that one direction may understate an error which very many units share
_WIDE = 0.3  # standard errors, or units of a logarithm: a step that averages over kinks
_KINKED = 0.02  # the share of a curvature that so wide a step must change, to be looked into
_WEAKEST = 0.05  # share of the complete-data information that is assumed before any is measured


class Resolutions(NamedTuple):
    """The same likelihood by rules of several sizes."""

    coarse: Sequence["Computed"]  # from the cheapest to the one that the fit used
    fine: "Computed"
    check: "Computed | None"  # against which to try the fine one, if that may give the matrix
    refinable: bool = True  # whether a second attempt is worth its cost


def _relative_error(matrix: np.ndarray, error: np.ndarray, axes: np.ndarray) -> float:
    """Of the worst standard error, if each axis' curvature is off by ``error``."""
    values, vectors = np.linalg.eigh(matrix)
    towards = axes @ (vectors / np.maximum(abs(values), epsilon())) @ vectors.T
    return float(np.max(towards**2 @ error / (towards * axes).sum(1)) / 2)


class _Axes:
    """Eigenvectors of a guess at the information, each about one standard error long."""

    def __init__(self, guess: np.ndarray, directions: Directions, complete: Complete) -> None:
        scale, self.step = complete.scale, epsilon() ** 0.2
        guess = guess + np.diag(directions.all_bounded)
        values, vectors = np.linalg.eigh(guess / np.outer(scale, scale))
        self.unit = vectors / scale[:, None]
        longest = complete.longest(self.unit)
        # A flat direction may curve, so a step along it stays short in complete-data terms.
        self.lengths = np.minimum(abs(values) ** -0.5, np.minimum(longest, _WIDE) / self.step)
        self.wide = np.minimum(_WIDE * np.minimum(self.lengths, 1.0), longest) / self.lengths
        self.axes, self.back = self.unit * self.lengths, vectors.T * scale / self.lengths[:, None]
        self.curvature, self.moves = abs(values) * self.lengths**2, directions.basis @ self.axes

    def central(
        self, marginal: "Computed", steps: np.ndarray, rng: Rng | None = None
    ) -> np.ndarray:
        """The matrix times each row of steps. With ``rng`` the nodes follow, as wide ones need."""
        thetas = marginal.theta + np.concatenate([-steps, steps]) @ self.moves.T
        if rng and marginal.joint.sites.latents:
            found = np.array([marginal.at(theta, rng).gradient for theta in thetas])
        else:
            found = marginal.gradients(thetas)
        return (found[: len(steps)] - found[len(steps) :]) @ self.moves / 2

    def probe(self, marginal: "Computed", signs: np.ndarray) -> np.ndarray:
        length = 1.5 * self.step / len(signs) ** 0.25
        return self.central(marginal, length * signs[None])[0] / length

    def matrix(self, marginal: "Computed", forward: bool) -> tuple[np.ndarray, np.ndarray]:
        """And the least error that its diagonal has."""
        if forward:
            step = self.step / 8
            found = marginal.gradient - marginal.gradients(marginal.theta + step * self.moves.T)
            found = found @ self.moves / step
        else:
            step = self.step**2
            found = self.central(marginal, self.step * np.eye(len(self.lengths))) / self.step
        rounding = epsilon() ** 0.45 * np.minimum(self.lengths, 1.0)
        return (found + found.T) / 2, rounding + step * self.curvature / 6

    def in_basis(self, matrix: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.back.T @ matrix @ self.back, self.back.T * error @ self.back


def _is_kinked(
    axes: _Axes, marginal: "Computed", matrix: np.ndarray, signs: np.ndarray, rng: Rng
) -> bool:
    """Whether wider steps see other curvature, and do not lose sight of it as they shorten."""
    step = axes.wide * signs / len(signs) ** 0.5

    def unexplained(step: np.ndarray) -> float:
        found = axes.central(marginal, step[None], rng)[0] - matrix @ step
        return float(np.linalg.norm(found * axes.wide) / np.linalg.norm(step * axes.wide))

    # A smooth function's share falls to a sixteenth.
    return (wide := unexplained(step)) > _KINKED and unexplained(step / 4) > max(wide / 4, _KINKED)


def _across_kinks(
    axes: _Axes, marginal: "Computed", bounded: np.ndarray, narrow: np.ndarray, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    """A kink, as in median regression, has curvature only on average over a range."""
    steps = axes.wide
    if not marginal.joint.sites.latents:  # which would smooth it; this is Hall and Sheather's rate
        steps = 1.5 * marginal.joint.size ** (1 / 6) * np.minimum(1 / axes.lengths, 1.0)
        steps = np.minimum(steps, _WIDE / abs(axes.axes[bounded]).max(0, initial=0.0))
    found, shorter = (
        axes.central(marginal, np.diag(x), rng) / x[:, None] for x in (steps, steps / 2)
    )
    # Along a smooth axis, half the step leaves a quarter of the gap to the narrow difference.
    gap, half = (abs(x - narrow).diagonal() for x in (found, shorter))
    smooth, error = half < gap / 3, abs(found - shorter).diagonal()
    trust = np.where(smooth, epsilon(), 1.0)[:, None]
    found = (trust * found + (trust * found).T) / (trust + trust.T)
    return np.where(np.outer(smooth, smooth), narrow, found), np.where(smooth, _GOOD * half, error)


def observed(
    resolutions: Resolutions, directions: Directions, complete: Complete, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    """The information and its error, as matrices in the coordinates of the basis."""
    (coarse, fine, check, refinable), count = resolutions, directions.basis.shape[1]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (count,))
    guess = complete.shifted + np.diag(complete.extra - directions.all_bounded)
    axes, costly = _Axes(guess, directions, complete), count * fine.cost > _COSTLY
    truth, used = axes.probe(fine, signs), coarse[-1]
    enough = _GOOD / (_LUCK if fine.joint.programs.is_large else 1)
    for trial in coarse[:-1] if costly else ():
        diagonal = np.diag(np.maximum(abs(truth), _WEAKEST))
        if _relative_error(diagonal, abs(axes.probe(trial, signs) - truth), axes.axes) < enough:
            used = trial
            break
    matrix, least = axes.matrix(used, costly and is_double())
    error = np.maximum(abs(matrix @ signs - truth), least)
    if not np.isfinite(error).all():
        return axes.in_basis(matrix, error)
    if _is_kinked(axes, used, matrix, signs, rng):
        return axes.in_basis(*_across_kinks(axes, fine, directions.all_bounded, matrix, rng))
    found = axes.in_basis(matrix, error)
    # Again along the eigenvectors just found: by a far cheaper rule if there is one, then finely.
    attempts = [(used, fine)] * (4 * used.cost < fine.cost) + ([(fine, check)] if check else [])
    if costly and refinable and not attempts:
        # Only the error again. Along the first axes, that of firm directions swamps the weak ones.
        floor, axes = axes.in_basis(matrix, least)[1], _Axes(found[0], directions, complete)
        matrix, floor = (axes.axes.T @ x @ axes.axes for x in (found[0], floor))
        error = np.maximum(abs(matrix @ signs - axes.probe(fine, signs)), floor.diagonal())
        return axes.in_basis(matrix, error) if np.isfinite(error).all() else found
    for rule, against in attempts * refinable:
        listed = axes.axes[: directions.reported or None]
        if _relative_error(matrix + np.diag(least), error, listed) < _GOOD:
            break
        axes = _Axes(found[0], directions, complete)
        matrix, least = axes.matrix(rule, False)
        error = np.maximum(abs(matrix @ signs - axes.probe(against, signs)), least)
        if not np.isfinite(error).all():
            break
        found = axes.in_basis(matrix, error)
    return found
