"""A table as its user holds it, turned into numbers and categoricals."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from numpyro_fourier.mixed.formula import names_in

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")


def _series(column: Any) -> pd.Series:
    if isinstance(column, pd.Series) or not hasattr(column, "to_list"):
        return pd.Series(column)
    # Polars' own conversion needs pyarrow. An Enum is its ordered categorical.
    if type(column.dtype).__name__ == "Enum":
        return pd.Series(pd.Categorical(column.to_list(), list(column.dtype.categories), True))
    return pd.Series(column.to_list())


def select(data: Any, texts: list[str]) -> pd.DataFrame:
    """The columns that these parts of a formula name."""
    if not (isinstance(data, Mapping) or hasattr(data, "columns")):
        raise TypeError(
            f"`data` is a {type(data).__name__}. Give a pandas or polars DataFrame, or a dict of "
            "columns."
        )
    columns = list(data.columns if hasattr(data, "columns") else data)
    for name in (names := names_in(texts, columns)):
        if columns.count(name) > 1:
            raise ValueError(f"The data have several columns named '{name}'. Keep one.")
        if name not in columns:
            near = difflib.get_close_matches(name, list(map(str, columns)), 5, 0.0)
            raise ValueError(
                f"The data have no column '{name}'. The nearest are {near}. Put a name that has "
                "spaces in backticks."
            )
    if isinstance(data, pd.DataFrame):
        return data[names]
    found = {name: _series(data[name]).array for name in names or columns[:1]}
    return pd.DataFrame(found)[names]


def _tidy(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    if (kind := pd.api.types.infer_dtype(column)) in _NUMBERS:
        return column.astype(np.int64 if kind == "integer" else float)
    return column.astype(bool if kind == "boolean" else object).astype("category")


def tidy(data: pd.DataFrame) -> pd.DataFrame:
    """Complete rows, with booleans, text and dates as categoricals that have no unused level."""
    data = data.reset_index(drop=True)
    return pd.DataFrame({name: _tidy(data[name]) for name in data}, data.index)


def like(data: pd.DataFrame, fitted: pd.DataFrame) -> pd.DataFrame:
    """Tidy rows, with each column a factor if it was one in the fit, and otherwise numbers."""
    found = tidy(data)
    for name, column in found.items():
        if isinstance(kind := fitted[name].dtype, pd.CategoricalDtype):
            codes = {x: k for k, x in enumerate(kind.categories)}
            given = [codes.setdefault(x, len(codes)) for x in column]
            found[name] = pd.Categorical.from_codes(given, pd.Index(list(codes)), kind.ordered)
        elif pd.api.types.infer_dtype(column.tolist()) in (*_NUMBERS, "boolean"):
            found[name] = pd.to_numeric(np.array(column.tolist()) * 1)
        else:
            raise ValueError(
                f"Column '{name}' held numbers in the fit, but now has {column.tolist()[0]!r}. "
                "Give them one type."
            )
    return found
