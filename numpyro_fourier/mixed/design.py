"""Design matrices and groups, which remember the data that they were made from."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import C

from numpyro_fourier.mixed.formula import Bar, Terms, names_in

_CONTEXT = {"factor": C, "sqrt": np.sqrt, "abs": np.abs, "pi": np.pi, "TRUE": True, "FALSE": False}
# Shares of a column's length that the earlier ones leave. Below the first it is rounding. Below the
# others it is centred on them, since a coefficient or a correlation would be hard to resolve.
_ALIASED, _FIXED_COLLINEAR, _RANDOM_COLLINEAR = 1e-11, 1e-3, 0.1
_ESTIMABLE = 1e-7  # of the terms that must cancel in a row that can be estimated


def _for_arithmetic(spec: Any, data: pd.DataFrame) -> pd.DataFrame:
    """With floats for integers, which overflow, and with numbers for booleans inside a call."""
    terms: Any = formulaic.Formula.from_spec(getattr(spec, "formula", spec))
    calls = [x.expr for term in terms for x in term.factors if x.expr not in data]
    coded = [x for x in calls if x.startswith(("C(", "factor("))]
    labels, computed = (names_in(x, list(data)) for x in (coded, list({*calls} - {*coded})))
    kinds: dict[str, type] = {
        x: float for x in data if data[x].dtype == np.int64 and x not in labels
    }
    flags = (x for x in computed if x in data and np.asarray(data[x]).dtype == bool)
    return data.astype(kinds | dict.fromkeys(flags, bool))


def model_matrix(spec: Any, data: pd.DataFrame, **options: Any) -> Any:
    """From a formula, or from the ``model_spec`` of an earlier matrix."""
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            options |= {"context": _CONTEXT, "na_action": "ignore"}
            found: Any = formulaic.model_matrix(spec, _for_arithmetic(spec, data), **options)
    except DataMismatchWarning as error:
        raise ValueError(_new_level(spec, data) or str(error)) from None
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"The formula cannot be evaluated: {error}") from error
    if (bad := ~np.isfinite(found.to_numpy(float))).any():
        raise ValueError(
            f"'{found.columns[bad.any(0).argmax()]}' is not finite in {bad.any(1).sum()} rows, as "
            "the log of zero would be. Correct or drop those rows."
        )
    return found


def factor_levels(spec: Any, columns: list[str]) -> dict[str, list]:
    """The levels of each factor that is made from one column, by that column."""
    found = (
        (names_in([f"`{x.expr}`" if x.expr in columns else x.expr], columns), state.levels)
        for x, state in spec.factor_contrasts.items()
    )
    return {names[0]: list(levels) for names, levels in found if len(names) == 1}


def _new_level(spec: Any, data: pd.DataFrame) -> str | None:
    known = factor_levels(spec, list(data)) if isinstance(spec, formulaic.ModelSpec) else {}
    for name, levels in known.items():
        if new := [x for x in data[name].unique().tolist() if x not in levels]:
            return (
                f"Column '{name}' has the level {new[0]!r}, which the fit has not seen, so its "
                f"effect is unknown. The fitted levels are {levels}."
            )
    return None


def numbers(text: str, data: pd.DataFrame) -> np.ndarray:
    """The values of an expression, such as an offset."""
    found = model_matrix(f"0 + I({text})" if text not in data else f"0 + I(`{text}`)", data)
    if found.shape[1] != 1 or found.model_spec.factor_contrasts:
        raise ValueError(f"'{text}' must be one column of numbers. Convert it first.")
    return found.to_numpy(float)[:, 0]


def independent(matrix: np.ndarray, tolerance: float = _ALIASED) -> np.ndarray:
    """Which columns are no combination of earlier ones."""
    basis, kept = np.zeros(matrix.T.shape), np.zeros(matrix.shape[1], bool)
    for j, column in enumerate(matrix.T):
        left, earlier = column, basis[: kept.sum()]
        for _ in range(2):  # the second pass removes the rounding of the first
            left = left - earlier @ left @ earlier
        if np.linalg.norm(left) > tolerance * np.linalg.norm(column):
            basis[kept.sum()], kept[j] = left / np.linalg.norm(left), True
    return kept


@dataclass(frozen=True)
class Matrix:
    spec: Any
    kept: np.ndarray  # which columns are not aliased
    aliases: np.ndarray  # the others, as combinations of those
    centring: np.ndarray | None  # from coefficients of centred columns to those of the kept ones

    @staticmethod
    def of(text: str, data: pd.DataFrame, collinear: float) -> "Matrix":
        found = model_matrix(text, data)
        for factor, state in found.model_spec.factor_contrasts.items():
            if len(state.levels) < 2:
                raise ValueError(f"'{factor}' has one level in these rows. Leave it out.")
            if pd.api.types.infer_dtype(state.levels).startswith(("date", "time", "period")):
                raise ValueError(
                    f"'{factor}' holds dates or times. For a trend, turn them into the time since "
                    "an origin. For a factor, turn them into text."
                )
        values = found.to_numpy(float)
        kept = independent(values)
        q, r = np.linalg.qr(values[:, kept])
        near = abs(r.diagonal()) < collinear * np.linalg.norm(r, axis=0)
        # Its determinant is 1, so that the restricted likelihood is that of the user's columns.
        centring = np.where(near, np.linalg.inv(r / r.diagonal()[:, None]), np.eye(len(r)))
        aliases = np.linalg.solve(r, q.T @ values[:, ~kept])
        return Matrix(found.model_spec, kept, aliases, centring if near.any() else None)

    @property
    def names(self) -> np.ndarray:
        return np.array(self.spec.column_names, object)

    def whole(self, data: pd.DataFrame) -> np.ndarray:
        return model_matrix(self.spec, data).to_numpy(float)

    def centred(self, whole: np.ndarray) -> np.ndarray:
        return whole[:, self.kept] if self.centring is None else whole[:, self.kept] @ self.centring

    def is_estimable(self, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Whether each row's combination of the coefficients is, for columns of typical sizes."""
        left = abs(rows[:, ~self.kept] - rows[:, self.kept] @ self.aliases)
        scale = sizes[~self.kept] + (sizes + abs(rows))[:, self.kept] @ abs(self.aliases)
        return (left <= _ESTIMABLE * scale).all(1)


@dataclass(frozen=True)
class Grouping:
    """One random term."""

    bar: Bar
    matrix: Matrix
    levels: pd.Index

    @staticmethod
    def of(bar: Bar, data: pd.DataFrame) -> "Grouping":
        found = data.groupby(list(bar.columns), observed=True).size().index
        # Centring would change what it means for effects to be uncorrelated.
        matrix = Matrix.of(bar.effects, data, _RANDOM_COLLINEAR * bar.correlated)
        grouping = Grouping(bar, matrix, pd.Index(found.tolist()).set_names(found.names))
        if len(found) < 2 or not matrix.kept.any():
            lack = "a single group" if len(found) < 2 else "no effect"
            raise ValueError(
                f"The term ({bar.effects} | {grouping.name}) has {lack}. Leave it out."
            )
        return grouping

    @property
    def name(self) -> str:
        return ":".join(self.bar.columns)

    @property
    def terms(self) -> list[str]:
        return list(self.matrix.names[self.matrix.kept])

    def codes(self, data: pd.DataFrame) -> np.ndarray:
        """Each row's group, or -1 for a new one."""
        given = [pd.Index(data[name].tolist()) for name in self.bar.columns]
        for name, labels in zip(self.bar.columns, given, strict=True):
            known = self.levels.get_level_values(name)
            if {"string"} < {known.inferred_type, labels.inferred_type} - {"mixed-integer"}:
                raise ValueError(
                    f"Column '{name}' has labels such as {labels.tolist()[0]!r}, but the fit had "
                    f"{known.tolist()[0]!r}, so that no group would be known. Give them one type."
                )
        return self.levels.get_indexer(pd.MultiIndex.from_arrays(given) if given[1:] else given[0])


class Rows(NamedTuple):
    """What a linear predictor needs of some rows, with every column of its design."""

    fixed: np.ndarray
    offset: np.ndarray
    slopes: list[np.ndarray]  # for each random term, or none if the effects are taken as zero
    codes: list[np.ndarray]


@dataclass(frozen=True)
class Predictor:
    terms: Terms
    matrix: Matrix
    groupings: list[Grouping]

    @staticmethod
    def of(terms: Terms, data: pd.DataFrame) -> "Predictor":
        groupings = [Grouping.of(bar, data) for bar in terms.bars]
        return Predictor(terms, Matrix.of(terms.fixed, data, _FIXED_COLLINEAR), groupings)

    def texts(self, effects: str) -> list[str]:
        """The parts of the formula that ``rows`` reads."""
        terms = self.terms
        return (
            terms.covariates
            + terms.slopes * (effects != "zero")
            + terms.groups * (effects == "fitted")
        )

    def rows(self, data: pd.DataFrame, effects: str = "fitted") -> Rows:
        offset = sum((numbers(x, data) for x in self.terms.offsets), np.zeros(len(data)))
        used, new = self.groupings * (effects != "zero"), np.full(len(data), -1)
        slopes = [x.matrix.whole(data)[:, x.matrix.kept] for x in used]
        codes = [x.codes(data) if effects == "fitted" else new for x in used]
        return Rows(self.matrix.whole(data), offset, slopes, codes)
