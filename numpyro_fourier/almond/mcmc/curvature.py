"""Second derivatives of the log joint, for the chains and for the params' steps."""

from typing import NamedTuple

import jax
import numpy as np

from numpyro_fourier.almond.backend import Array, namespace
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc.preconditioners import has_matrix, matrix_shape, times
from numpyro_fourier.almond.model.structure import Structure

_PLENTY = 100_000  # numbers in one chain, whose own average is then good enough
_PRODUCT_WORK = 2e7  # numbers to differentiate for one sparse Hessian, over all chains
_LONG_STEP = 100.0  # times the largest latent
_HOST_NUMBERS = 2**22  # held at once on the host
_CANCELLED = 1e-4  # rounding swamps a curvature that has cancelled to this share of itself


class Hessian(NamedTuple):
    """Blocks of the Hessian in p directions and each unit's d latents, averaged over chains."""

    precision: Array  # negated, in the form of `matrix_shape`
    cross: Array  # (p, units, d)
    information: Array  # (p, params), negated and weighted
    squares: Array  # (p,), the sum over terms of their squared derivatives


def chains_needed(joint: Joint, z: Array) -> Array:
    """The chains to measure on. Hessians are costly, and far less noisy than gradients."""
    return z[: 1 if joint.programs.rows is not None or joint.size > _PLENTY else 4]


def _mean_derivative(joint: Joint, theta: Array, z: Array, dtheta: Array, dz: Array) -> tuple:
    def mean(dtheta: Array, dz: Array) -> tuple:
        return tuple(x.mean(1) for x in joint.derivative(theta, z, dtheta, dz)[1:])

    if isinstance(z, jax.Array):
        return mean(dtheta, dz)
    group = max(1, _HOST_NUMBERS // max(1, z.size))
    found = [mean(dtheta[k : k + group], dz[k : k + group]) for k in range(0, len(dz), group)]
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def sparse_precision(joint: Joint, theta: Array, z: Array, weights: Array) -> Array:
    pattern, xp = joint.structure.pattern, namespace(z)
    assert pattern is not None
    if not has_matrix(joint.structure):
        return xp.zeros(pattern.rows.shape)
    dz = pattern.directions.reshape(-1, *z.shape[1:]).astype(z.dtype)
    count = int(np.clip(_PRODUCT_WORK / (len(dz) * joint.size), 1, len(z)))

    def at(z: Array) -> Array:
        return -joint.products(theta, z, dz, weights).reshape(-1)[pattern.sources]

    # One point alone is best placed in the middle.
    points = z[:count] if count > 1 else z.mean(0, keepdims=True)
    return (jax.lax.map(at, points) if xp is not np else np.array([*map(at, points)])).mean(0)


def _passes_by_term(structure: Structure) -> float:
    count = len(structure.components)
    return count * (count + 3) / 2 or np.inf


def passes_for_precision(structure: Structure) -> float:
    """Over the data, by ``quadratic_precision``."""
    if structure.pattern is None:
        return structure.packing.dim
    return min(len(structure.pattern.directions), _passes_by_term(structure))


def quadratic_precision(joint: Joint, theta: Array, z: Array, weights: Array) -> Array:
    """From the host, at one chain, of a log density that is quadratic in the latents.

    Crossed effects need a colour for each level of a factor, but only a few differences of each
    term's own derivatives. Those are exact here, and the longer the step the less the rounding.
    """
    structure, pattern = joint.structure, joint.structure.pattern
    if pattern is None or len(pattern.directions) <= _passes_by_term(structure):
        return measure(joint, theta, z, np.zeros((0, 0)), weights).precision
    count, step = len(structure.components), _LONG_STEP * float(abs(z).max(initial=1.0))
    along = np.zeros((count + 1, z.size))
    for k, part in enumerate(structure.components):
        along[k, part.slots] = 1.0
    rows = [(i, j) for j in range(count + 1) for i in range(min(j + 1, count))]
    lines, moves = (along[list(x)].reshape(-1, *z.shape[1:]) for x in zip(*rows, strict=True))
    at, dz = joint.packing.unpack(z + step * moves), joint.packing.unpack(lines)
    slopes, found = (
        joint.programs.tangents(theta, at, dz, len(rows))[1],
        np.zeros(len(pattern.rows)),
    )
    for pair, places in structure.entries:
        moved, still = (
            slopes[pair.site][rows.index((pair.first, j))] for j in (pair.second, count)
        )
        change = (still - moved).ravel()[pair.terms] / step
        found += sum(np.bincount(x, change, len(found) + 1)[:-1] for x in places)
    found /= weights[pattern.rows // z.shape[2]]
    if joint.spare is not None:
        found[(pattern.rows == pattern.columns) & joint.spare.ravel()[pattern.rows]] = 1.0
    return found


def measure(
    joint: Joint,
    theta: Array,
    z: Array,
    directions: Array,
    weights: Array,
    known: Array | None = None,
) -> Hessian:
    """The Hessian at chains ``z``, along rows of ``directions`` in the leading params.

    Units are independent, so one Hessian-vector product gives a column of every unit's block.
    A sparse precision, which costs far more than the rest, may be ``known`` already.
    """
    xp, structure, (_, count, dim), p = namespace(z), joint.structure, z.shape, len(directions)
    columns = dim if count and structure.pattern is None and has_matrix(structure) else 0
    rows = max(1, p + columns)
    dtheta = xp.concatenate([directions, xp.zeros((rows - p, directions.shape[1]))])
    dz = xp.eye(rows, dim, -p)[:, None] * bool(columns)
    precision = xp.zeros((count, *matrix_shape(structure)[1:]))
    if structure.pattern is not None:
        precision = sparse_precision(joint, theta, z, weights) if known is None else known
        if not p:
            return Hessian(precision, xp.zeros((0, count, dim)), directions, xp.zeros(0))
    slopes, scores, squares = _mean_derivative(joint, theta, chains_needed(joint, z), dtheta, dz)
    if columns:
        precision = -xp.moveaxis(slopes[p:], 0, -1).reshape(precision.shape)
    usable = structure.smooth and has_matrix(structure)
    cross = slopes[:p] if usable else xp.zeros_like(slopes[:p])
    return Hessian(precision, cross, -scores[:p], squares[:p] / joint.subsampling)


def shift_terms(
    joint: Joint, hessian: Hessian, shift: Array, weights: Array
) -> tuple[Array, Array]:
    """The matrices G and P by which moving the latents with the params changes the information.

    With the latents moved by ``shift`` it becomes ``information - G - G' + P``. That bounds the
    observed information from above for any shift, and is least for the right one.
    """
    shape = (len(shift), shift.shape[1] * shift.shape[2])
    heavy = (shift * weights[:, None]).reshape(shape)
    paid = times(joint.structure.pattern, hessian.precision, shift) if shift.size else shift
    return heavy @ hessian.cross.reshape(shape).T, heavy @ paid.reshape(shape).T


def natural_scale(
    shifted: Array, hessian: Hessian, plain: Array, bounded: Array
) -> tuple[Array, Array]:
    """What to add to the diagonal of the shifted information, and a unit for each direction."""
    xp = namespace(shifted)
    # A kink has no curvature to show. A log-scale that claims none would run off to the boundary.
    extra = xp.where(plain == 0, hessian.squares, 0.0) + bounded
    return extra, diagonal_scale(abs(shifted.diagonal()) + extra + _CANCELLED * plain)


def diagonal_scale(diagonal: Array) -> Array:
    return namespace(diagonal).where(diagonal > 0, diagonal, 1.0) ** 0.5
