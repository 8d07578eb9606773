"""Where chains start: at good draws from the prior, or near a mode if those are all far off."""

import numpy as np

from numpyro_fourier.almond.backend import finite
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc import curvature
from numpyro_fourier.almond.mcmc.preconditioners import (
    Gaussian,
    gaussian,
    has_matrix,
    matrix_shape,
    precondition,
)
from numpyro_fourier.almond.model import checks
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.sites import Params

_DRAWS = 4  # of which each chain takes the best; the last is standard normal
# The density favours the prior's mode, so a standard normal must win by this many nats a term.
_HANDICAP = 20
_MAX_NEWTON_STEPS, _HALVINGS = 40, 30
_SEARCHES = 4  # chains that look for a mode each, so that they can find different ones
_CHEAP = 5000  # numbers. No jump finds a large unit's other modes, so a cheap one is searched more


def start_chains(
    joint: Joint,
    theta: np.ndarray,
    rng: np.random.Generator,
    count: int,
    given: Params | None = None,
) -> np.ndarray:
    """Points of shape (chains, units, dim). Rows of ``given`` are kept wherever they are finite."""
    probe, packing = Probe(joint.programs, theta), joint.packing
    probe.rng, shape = rng, (count, packing.num_units, packing.dim)
    z, best = rng.standard_normal(shape), np.full(shape[:2], -np.inf)
    handicap = _HANDICAP * joint.size / max(packing.num_units, 1)
    for attempt in range(max(_DRAWS, min(100, 2**24 // z.size)) if z.size else 0):
        plain = attempt % _DRAWS == _DRAWS - 1
        if given and not attempt:
            latents = {name: x[np.arange(count) % len(x)] for name, x in given.items()}
        else:
            # A vague prior's draws are absurd, and a standard normal's ignore the units.
            latents = probe.noise(count) if plain else probe.draw(theta, count)
        tried = packing.pack(latents, z)
        value = joint.evaluate(theta, tried).units - plain * handicap
        better = np.isfinite(value) & (value > best) & (np.isinf(best) | (not given))
        z, best[better] = np.where((better | (not attempt))[..., None], tried, z), value[better]
        if not attempt and not better.all():
            checks.check_missing(probe, packing.unpack(z[:1]))
        if (attempt >= _DRAWS - 1 or (given and better.all())) and np.isfinite(best).any(0).all():
            break
    # A chain that found no footing for a unit borrows another's.
    z = np.where(np.isinf(best)[..., None], z[best.argmax(0), np.arange(shape[1])], z)
    checks.check_start(probe, packing.unpack(z[:1]))
    return z


def approach(
    joint: Joint,
    theta: np.ndarray,
    z: np.ndarray,
    rng: np.random.Generator,
    about: Gaussian | None = None,
) -> np.ndarray:
    """Bring by Newton's method the units that are too far out for Langevin moves to return soon.

    An earlier Gaussian, ``about``, may show that none is, and so save measuring a Hessian.
    """
    structure = joint.structure
    if not (z.size and structure.smooth and has_matrix(structure)):
        return z
    if about is not None:
        grad_z = joint.evaluate(theta, z[:_SEARCHES]).grad_z
        if ((about.solve(grad_z) * grad_z).sum(-1) < _typical(z.shape[2])).all():
            return z
    z, searches = z.copy(), min(len(z), _SEARCHES)
    if structure.pattern is not None:
        searches = min(len(z), 2 * _SEARCHES) if joint.cost < _CHEAP else 1
    at_once = searches if structure.pattern is None and searches <= joint.programs.width else 1
    for k in range(searches // at_once):
        rows = np.flatnonzero(np.arange(len(z)) % searches // at_once == k)
        moved, mode, about = climb(joint, theta, z[rows[:at_once]])
        if moved.any():
            own, (_, units, dim) = np.arange(len(rows)) % at_once, z.shape
            noise = rng.standard_normal((-(-len(rows) // at_once), at_once * units, dim))
            draws = mode[own] + about.solve(about.root(noise)).reshape(-1, units, dim)[: len(rows)]
            drop = joint.evaluate(theta, mode).units[own] - joint.evaluate(theta, draws).units
            draws = np.where((drop < _typical(dim))[..., None], draws, mode[own])
            z[rows] = np.where(moved[own, :, None], draws, z[rows])
    return z


def _typical(dim: int) -> float:
    """A bound that a Gaussian draw's squared whitened gradient practically never passes."""
    return dim + 5 * (2 * dim) ** 0.5 + 20


def _gaussian_at(joint: Joint, theta: np.ndarray, z: np.ndarray, weights: np.ndarray) -> Gaussian:
    """For one chain, or for the small units of several, one chain's after another's."""
    (count, units, dim), structure = z.shape, joint.structure
    if count == 1:
        precision = curvature.measure(joint, theta, z, np.zeros((0, 0)), weights).precision
    else:
        columns = joint.derivative(theta, z, np.zeros((dim, 0)), np.eye(dim)[:, None]).grad_z
        precision = -np.moveaxis(columns, 0, -1).reshape(-1, *matrix_shape(structure)[1:])
    nothing = np.zeros((count * units, dim))
    return gaussian(structure, precondition(structure, precision, nothing, nothing))


def climb(joint: Joint, theta: np.ndarray, z: np.ndarray, near: float | None = None) -> tuple:
    """Which units moved, to where, and the Gaussian there.

    ``near`` is a squared Newton step at which to stop. Without it, only units far out move.
    """
    moved, stuck = np.zeros((2, *z.shape[:2]), bool)
    masses: list[float] = []
    before: tuple = ()
    for _ in range(_MAX_NEWTON_STEPS):
        here = joint.evaluate(theta, z)
        about = _gaussian_at(joint, theta, z, here.weights[0])
        if joint.structure.followers:
            # A funnel's density rises all the way down its neck, where there is no mass.
            masses.append(np.sum(here.units - about.log_det() / 2))
            if before and masses[-1] < masses[-2]:
                far = masses[-2] - masses[0] > _typical(z.shape[2]) / 2
                return before[0] & far, *before[1:]
            before = moved, z, about
        change = finite(about.solve(here.grad_z.reshape(1, -1, z.shape[2]))).reshape(z.shape)
        # Once under way a unit goes on to the mode, about which its draws are then spread.
        limit = near or np.where(moved, z.shape[2] / 2, _typical(z.shape[2]))
        lost = ((change * here.grad_z).sum(-1) > limit) & ~stuck
        if not lost.any():
            break
        best, size, trying, origin = here.units, np.ones(lost.shape), lost, z
        for _ in range(_HALVINGS):
            tried = origin + size[..., None] * change
            value = joint.evaluate(theta, tried).units
            better = trying & (value > best) & (value < np.inf)
            z, best = np.where(better[..., None], tried, z), np.where(better, value, best)
            size = size * np.where(better & (size >= 1), 2.0, 0.5)
            trying = better | (trying & (best == here.units))
            if not trying.any():
                break
        moved, stuck = moved | (best > here.units), stuck | (lost & (best == here.units))
    return moved, z, about
