"""Rows of noisy data integrated against a prior, a block at a time so that memory is bounded."""

import numpy as np
from scipy.special import log_expit

from numpyro_fourier.fits import quadrature
from numpyro_fourier.fits.bases import Frame
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.observations import Kernel
from numpyro_fourier.fits.quadrature import POINTS, RULE, LogDensity, Panels
from numpyro_fourier.fits.rows import Rows

# Beyond this many distinct rows, those with nearly the same likelihood share a row of the kernel.
_MAX_UNGROUPED = 1000
_GROUP_WIDTH = 0.15
_NULL_ROWS, _NULL_SHARE = 9.0, 0.01


def null_rows(total: float) -> float:
    """The pseudo-count at a point mass, beside this many rows.

    Data cannot tell a point mass from a narrow peak around it. These settle the tie in its favour,
    which errs towards fewer false discoveries.
    """
    return min(_NULL_ROWS, _NULL_SHARE * total)


def mesh_nodes(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes of a mesh, and the places of each panel's among them."""
    nodes = np.append(quadrature.panel_nodes(edges[:-1], edges[1:])[:, :-1], edges[-1])
    stride = len(POINTS) - 1
    return nodes, stride * np.arange(len(edges) - 1)[:, None] + np.arange(len(POINTS))


def combine(model: Model, panels: Panels, at_mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log marginal density, and its posterior probability of the point mass."""
    log_odds = model.log_odds[0] if len(model.log_odds) else -np.inf
    mass = at_mass + log_expit(log_odds)
    total = np.logaddexp(panels.log_integral + log_expit(-log_odds), mass)
    return total, np.exp(mass - total)


def posterior_on_nodes(
    rows: Rows, model: Model, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log marginal density, and its posterior on the nodes and then any point mass."""
    panels, at_mass = rows.integrate(model.log_density, edges, 1e-4)
    log_marginal, prob = combine(model, panels, at_mass)
    masses = _project(panels, edges, *mesh_nodes(edges), np.zeros_like) * (1 - prob[:, None])
    return log_marginal, masses if rows.point_mass_at is None else np.column_stack([masses, prob])


def build_kernel(
    rows: Rows, weights: np.ndarray, edges: np.ndarray, frame: Frame, near: Model | None
) -> Kernel:
    """Tabulate the likelihoods on the mesh's nodes, so that each trial prior costs one product.

    Averaging a group's likelihoods, each divided by its marginal under ``near``, leaves the
    gradient at ``near`` exactly as it was.
    """
    nodes, places = mesh_nodes(edges)
    rule = np.bincount(places.ravel(), np.outer(np.diff(edges) / 2, RULE).ravel())

    def log_vague(t: np.ndarray) -> np.ndarray:
        return -2 * np.log1p(((t - frame.centre) / frame.spread) ** 2) - np.log(frame.spread)

    vague = np.exp(log_vague(nodes))
    position = np.arcsinh((nodes - frame.centre) / frame.spread)
    with_mass = rows.point_mass_at is not None
    if near is None:
        density = np.append(vague, 1.0) if with_mass else vague
    else:
        density = np.exp(np.maximum(near.mix(near.log_density(nodes)), -460.0))

    sums: dict[int, np.ndarray] = {}
    for block, part in rows.blocks(edges):
        panels, at_mass = part.integrate(log_vague, edges, 1e-4)
        matrix = _project(panels, edges, nodes, places, log_vague)
        total = np.logaddexp(panels.log_integral, at_mass)
        keys = np.arange(len(part)) + block.start
        if len(rows) > _MAX_UNGROUPED:
            keys = _group_keys(matrix * vague, position, at_mass - panels.log_integral)
        matrix *= np.exp(panels.log_integral - total)[:, None]
        if with_mass:
            matrix = np.column_stack([matrix, np.exp(at_mass - total)])
        matrix *= (weights[block] / (matrix @ density))[:, None]
        matrix = np.column_stack([matrix, weights[block]])
        order = np.argsort(keys, kind="stable")
        groups, first = np.unique(keys[order], return_index=True)
        for key, row in zip(groups.tolist(), np.add.reduceat(matrix[order], first), strict=True):
            sums[key] = sums.get(key, 0.0) + row

    table = np.stack(list(sums.values()))
    matrix, counts = table[:, :-1] / (table[:, :-1] @ density)[:, None], table[:, -1]
    matrix[matrix < 1e-100 * matrix.max(axis=1, keepdims=True)] = 0.0
    if with_mass:
        matrix = np.vstack([matrix, np.arange(len(density)) == len(nodes)])
        counts = np.append(counts, null_rows(counts.sum()))
    matrix = np.vstack([matrix, np.append(rule, 1.0) if with_mass else rule])
    return Kernel(nodes, matrix, np.append(counts, -counts.sum()))


def _project(
    panels: Panels, edges: np.ndarray, nodes: np.ndarray, places: np.ndarray, log_prior: LogDensity
) -> np.ndarray:
    """Weights on the shared nodes. A split panel's mass goes to its two nearest, linearly."""
    shape = len(panels.log_integral), len(nodes)
    masses, offsets = panels.masses, len(nodes) * panels.row[:, None]
    whole = (panels.lower == edges[panels.parent]) & (panels.upper == edges[panels.parent + 1])
    index = offsets[whole] + places[panels.parent[whole]]
    matrix = np.bincount(index.ravel(), masses[whole].ravel(), np.prod(shape)).reshape(shape)
    matrix = matrix * np.exp(-log_prior(nodes))

    t = quadrature.panel_nodes(panels.lower[~whole], panels.upper[~whole])
    weights = masses[~whole] * np.exp(-log_prior(t))
    left = np.clip(np.searchsorted(nodes, t) - 1, 0, len(nodes) - 2)
    gaps = np.maximum(nodes[left + 1] - nodes[left], 1e-300)
    share = np.clip((t - nodes[left]) / gaps, 0, 1)
    for index, part in ((left, 1 - share), (left + 1, share)):
        flat = (offsets[~whole] + index).ravel()
        matrix += np.bincount(flat, (weights * part).ravel(), matrix.size).reshape(shape)
    return matrix


@np.errstate(all="ignore")
def _group_keys(masses: np.ndarray, position: np.ndarray, log_ratio: np.ndarray) -> np.ndarray:
    """Equal for rows whose likelihoods agree in position, width and support for the point mass."""
    total, first, second = (masses @ position[:, None] ** np.arange(3)).T
    mean = np.nan_to_num(first / total)
    variance = np.maximum(np.nan_to_num(second / total) - mean**2, 0.0)
    # Below this width no series can tell two likelihoods apart.
    level = np.round(np.log(variance + 0.03**2) / (2 * _GROUP_WIDTH))
    cell = np.round(mean / (_GROUP_WIDTH * np.exp(_GROUP_WIDTH * level)))
    ratio = np.round(2 * np.clip(log_ratio, -8, 8))
    return ((cell * 256 + level) * 64 + ratio).astype(np.int64)
