"""The hypotheses of type III, and the grid of levels over which marginal means are taken."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from numpyro_fourier.mixed.data import select
from numpyro_fourier.mixed.design import Matrix, factor_levels, independent, model_matrix
from numpyro_fourier.mixed.problem import Problem

_ZERO = 1e-10  # a singular value, among columns of at most unit length
_MOST_CELLS = 200_000


def _spaces(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal rows that span the matrix's columns, and others that span the rest."""
    left, sizes, _ = np.linalg.svd(matrix)
    return left.T[: (rank := np.sum(sizes > _ZERO))], left.T[rank:]


def type_three(matrix: Matrix, data: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """For each term, rows of weights on the kept coefficients, by SAS's definition.

    In a design with a column for every level, they are the estimable functions of the term and of
    those that contain it, orthogonal to any of the latter alone. So they depend on no contrasts.
    """
    full = model_matrix(matrix.spec.formula, data, ensure_full_rank=False)
    places, factors = full.model_spec.term_indices, set(full.model_spec.factor_contrasts)
    q, r = np.linalg.qr(matrix.whole(data)[:, matrix.kept])
    loadings = q.T @ full.to_numpy(float)
    sizes = {term: np.linalg.norm(loadings[:, own]) or 1.0 for term, own in places.items()}
    for term, own in places.items():
        loadings[:, own] /= sizes[term]
    for term, own in places.items():
        if not term.degree:
            continue
        parts = set(term.factors)
        others = [
            j
            for other, columns in places.items()
            for j in columns
            if not (parts <= set(other.factors) and set(other.factors) - parts <= factors)
        ]
        allowed = _spaces(loadings[:, others])[1]
        found, containing = (x @ allowed for x in _spaces(allowed @ loadings[:, own]))
        found = (
            found
            - np.linalg.lstsq((containing @ loadings).T, (found @ loadings).T)[0].T @ containing
        )
        # Satterthwaite's joint test depends on the rows. These are differences from first levels.
        weights = (found @ loadings[:, own])[:, ::-1]
        weights = weights * (abs(weights) > _ZERO * abs(weights).max(initial=0.0))
        chosen = independent(weights, _ZERO**0.5)
        yield str(term), np.linalg.lstsq(weights[:, chosen], found @ r)[0] / sizes[term]


def reference_grid(
    problem: Problem, factors: Any, texts: list[str]
) -> tuple[pd.DataFrame, pd.Index]:
    """Every combination of levels, with covariates at their means, and the cells of ``factors``.

    The rows of each cell are consecutive.
    """
    asked: Mapping = (
        factors
        if isinstance(factors, Mapping)
        else dict.fromkeys([factors] if isinstance(factors, str) else factors)
    )
    data = select(problem.data, texts)
    if unknown := [name for name in asked if name not in data]:
        raise ValueError(
            f"'{unknown[0]}' is not one of the columns that the means depend on, {list(data)}."
        )
    coded = {
        k: x
        for p in problem.predictors.values()
        for k, x in factor_levels(p.matrix.spec, list(problem.data)).items()
    }
    grouping = {name for *_, x in problem.terms() for name in x.bar.columns}
    values: dict[str, Any] = {}
    for name in dict.fromkeys([*asked, *data]):
        column, distinct = data[name], data[name].drop_duplicates().sort_values().tolist()
        few = len(distinct) <= max(2, len(coded.get(name, ())))
        if asked.get(name) is not None:
            values[name] = list(asked[name]) if np.ndim(asked[name]) else [asked[name]]
        elif (
            few
            or isinstance(column.dtype, pd.CategoricalDtype)
            or (name in grouping and name in asked)
        ):
            values[name] = distinct
        else:
            values[name] = [np.average(column, weights=problem.weights)]
    if (size := math.prod(map(len, values.values()))) > _MOST_CELLS:
        raise ValueError(
            f"The levels of {list(values)} make {size:,} combinations, and means are limited to "
            f"{_MOST_CELLS:,}. Give fewer values, as in means({{'x': [0, 1]}})."
        )
    grid = (
        pd.MultiIndex.from_product(values.values(), names=values).to_frame() if values else data[:1]
    )
    if not asked:
        return grid, pd.Index(["overall"])
    cells = pd.MultiIndex.from_product([values[name] for name in asked], names=asked)
    return grid, cells if len(asked) > 1 else cells.get_level_values(0)
