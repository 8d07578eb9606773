"""Which second derivatives of large units are not zero, and how to measure and eliminate them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from numpyro_fourier.almond.backend import Array

MAX_DENSE = 2000  # latents all tied to each other, whose factor takes about a second
_MAX_ENTRIES = MAX_DENSE**2
_MAX_WORK = 4 * MAX_DENSE**3 / 3  # the squared column counts of a factor, summed
_MAX_CROWDED = 10_000  # latents that cost a Hessian product each
# A row that responds to over half of this many random classes of latents is crowded.
_CLASSES = 32
_BRANCHES = 4
_DENSE_ENOUGH = 0.3  # a share of entries at which no order of elimination saves much
_AT_ONCE = 64  # products between two looks at how many entries are coming

Responses = Callable[[np.ndarray], np.ndarray]


class TooDense(Exception):
    """The Hessian or its factor would be past the limits."""


class Pattern(NamedTuple):
    """The entries of a symmetric matrix over the flattened latents, row by row."""

    rows: Array
    columns: Array
    directions: Array  # (colours, latents): the Hessian products that show every entry
    sources: Array  # each entry's place in those products, flattened
    order: Array  # in which to eliminate the latents


def _matrix(rows: np.ndarray, columns: np.ndarray, size: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(size, size))


def find_pattern(products: Responses, site_of: np.ndarray) -> Pattern:
    """``products`` multiplies rows by the Hessian. ``site_of`` numbers each latent's site."""
    size, rng = len(site_of), np.random.default_rng(0)

    def responses(classes: np.ndarray, count: int) -> np.ndarray:
        """For each class of latents, which rows read one of them."""
        weights = rng.uniform(1, 2, size)  # uneven, so that two entries cannot cancel
        starts = range(0, count, 8)
        masks = (classes == np.arange(k, min(k + 8, count))[:, None] for k in starts)
        return np.concatenate([np.abs(products(mask * weights)) > 0 for mask in masks])

    rows, columns, left = [np.arange(size)], [np.arange(size)], np.ones(size, bool)
    # Crowded latents are probed one by one, the smallest site first, which often relieves the rest.
    while True:
        classes = np.where(left, rng.integers(_CLASSES, size=size), -1)
        degrees = responses(classes, _CLASSES).sum(0) * left
        crowded = np.flatnonzero(degrees > _CLASSES // 2)
        if not len(crowded):
            break
        smallest = site_of[crowded][np.bincount(site_of)[site_of[crowded]].argmin()]
        crowded = rng.permutation(crowded[site_of[crowded] == smallest])
        left[crowded], entries = False, sum(map(len, rows))
        for start in range(0, len(crowded), _AT_ONCE):
            chosen, classes = crowded[start : start + _AT_ONCE], np.full(size, -1)
            classes[chosen] = np.arange(len(chosen))
            which, row = np.nonzero(responses(classes, len(chosen)))
            rows.append(row)
            columns.append(chosen[which])
            expected = entries + len(row) * len(crowded) / len(chosen)
            if expected > 1.2 * _MAX_ENTRIES or (~left).sum() > _MAX_CROWDED:
                raise TooDense
    found = _matrix(np.concatenate(rows), np.concatenate(columns), size)
    if degrees.max() > 1:
        found += _narrowed(responses, left, 8 * int(degrees.max()), rng)
    return _prepared(sparse.csr_array(found + found.T))


def _narrowed(responses: Callable, left: np.ndarray, count: int, rng: np.random.Generator) -> Array:
    """The entries among uncrowded latents, by splitting the ranges that each row may read."""
    size = len(left)
    width = _BRANCHES ** int(np.ceil(np.log(size) / np.log(_BRANCHES)))
    rows = np.flatnonzero(left)
    ranges, repeats = np.zeros_like(rows), 2
    while repeats:
        if width > 1:
            width //= _BRANCHES
            ranges = (_BRANCHES * ranges[:, None] + np.arange(_BRANCHES)).ravel()
            rows, ranges = (x[ranges * width < size] for x in (rows.repeat(_BRANCHES), ranges))
        else:
            repeats -= 1  # a false entry survives a round by chance, and would add fill
        classes = rng.permutation(-(-size // width)) % count
        seen = responses(np.where(left, classes[np.arange(size) // width], -1), classes.max() + 1)
        rows, ranges = (x[seen[classes[ranges], rows]] for x in (rows, ranges))
    found = _matrix(rows, ranges, size)
    return found.multiply(found.T)


def known_pattern(rows: np.ndarray, columns: np.ndarray, size: int, largest: np.ndarray) -> Pattern:
    """With these entries and their mirror images. No entry joins two of the ``largest`` set."""
    index = np.arange(size)
    found = _matrix(np.r_[rows, columns, index], np.r_[columns, rows, index], size)
    if found.nnz > _MAX_ENTRIES:
        raise TooDense
    rest = np.setdiff1d(index, largest)
    fill = np.sum(np.diff(found.indptr)[largest].astype(float) ** 2)
    # Where eliminating that set fills in the rest, no other order saves much.
    dense = len(rest) <= MAX_DENSE and _DENSE_ENOUGH * len(rest) ** 2 < fill < _MAX_WORK
    return _prepared(found, np.r_[largest, rest] if dense else None)


def diagonal_pattern(size: int) -> Pattern:
    """The stand-in past the limits. It has no directions, so squared gradients fill it."""
    index = np.arange(size)
    return Pattern(index, index, np.zeros((0, size), bool), np.zeros(0, int), index)


def _prepared(matrix: sparse.csr_array, order: np.ndarray | None = None) -> Pattern:
    matrix.sort_indices()
    size, order = matrix.shape[0], _elimination_order(matrix) if order is None else order
    rows, columns = matrix.nonzero()
    # An entry is read from the less crowded of its two rows, where the other has a colour alone.
    rank = np.argsort(np.argsort(np.diff(matrix.indptr), kind="stable"))
    own = rank[rows] <= rank[columns]
    colours = np.arange(size)
    if matrix.nnz < _DENSE_ENOUGH * size**2:
        clashes = _matrix(columns[own], rows[own], size) @ matrix
        clashes, colours = sparse.csr_array(clashes + clashes.T), np.full(size, -1)
        for j in np.argsort(-rank):
            taken = set(
                colours[clashes.indices[clashes.indptr[j] : clashes.indptr[j + 1]]].tolist()
            )
            colours[j] = next(k for k in range(len(taken) + 1) if k not in taken)
    sources = np.where(own, colours[columns] * size + rows, colours[rows] * size + columns)
    return Pattern(rows, columns, colours == np.arange(colours.max() + 1)[:, None], sources, order)


def _elimination_order(matrix: sparse.csr_array) -> np.ndarray:
    """Least crowded first, many at a time. It counts the factor's cost before any is built."""
    left, order, work = np.arange(matrix.shape[0]), [], 0.0
    rng = np.random.default_rng(0)
    while matrix.nnz < _DENSE_ENOUGH * len(left) ** 2:
        degrees = np.diff(matrix.indptr)
        priority = degrees + rng.random(len(left))
        first = priority == np.minimum.reduceat(priority[matrix.indices], matrix.indptr[:-1])
        first &= degrees <= max(2 * degrees.min(), np.median(degrees))
        work += float(np.sum(degrees[first].astype(float) ** 2))
        if work > _MAX_WORK or matrix.nnz > 2 * _MAX_ENTRIES:
            raise TooDense
        links = matrix[first][:, ~first]
        order.append(left[first])
        matrix, left = sparse.csr_array(matrix[~first][:, ~first] + links.T @ links), left[~first]
    if work + len(left) ** 3 / 3 > _MAX_WORK or matrix.nnz > _MAX_ENTRIES and not order:
        raise TooDense
    return np.concatenate([*order, left[np.argsort(np.diff(matrix.indptr), kind="stable")]])
