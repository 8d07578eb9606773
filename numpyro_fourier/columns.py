"""Data as users hold it, turned into plain NumPy arrays."""

from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np


def _plain(entry: Any) -> Any:
    """An entry of an object array, as something that NumPy reads as a number if it is one."""
    if entry is None:
        return np.nan
    beyond_int64 = isinstance(entry, int) and abs(entry) >= 2**63
    return float(entry) if beyond_int64 or isinstance(entry, Decimal | Fraction) else entry


def as_numpy(value: Any, name: str) -> np.ndarray:
    """Return the numbers in a list, an array, or a pandas Series or frame.

    A single-column frame becomes a vector. Missing entries (``None``, ``pandas.NA``, masked)
    become NaN, for the caller to accept or refuse. Rows are taken by position, never by label.
    Decimals, as databases return them, become floats.
    """
    if hasattr(value, "columns") and hasattr(value, "iloc"):
        columns = [as_numpy(value.iloc[:, j], name) for j in range(value.shape[1])]
        return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)
    if hasattr(value, "isna") and value.isna().any():
        value = value.to_numpy(dtype=object, na_value=np.nan)
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array([_plain(x) for x in array.flat]).reshape(array.shape)
    except ValueError as error:
        raise ValueError(f"`{name}` has rows of different lengths; make them equal.") from error
    if array.dtype.kind not in "biufc":
        example = f", such as {array.flat[0]!s}" if array.size else ""
        raise TypeError(
            f"`{name}` holds values that are not numbers{example}. Convert them first, "
            "with pandas.to_numeric for numbers held as text or pandas.factorize for labels. "
            "Turn dates into the time since an origin."
        )
    return array


def first_row(bad: np.ndarray) -> str:
    """Describe the position of the first true entry, for an error message."""
    index = tuple(int(i) for i in np.argwhere(np.atleast_1d(bad))[0])
    return f"row {index[0]}" if len(index) == 1 else f"index {index}"


def check_grid(grid: Any, event_shape: tuple[int, ...]) -> None:
    """That it holds points of a distribution with this event shape."""
    if not np.ndim(grid) or np.shape(grid)[1:] != event_shape:
        wanted = f"rows of {event_shape[0]} coordinates" if event_shape else "a vector of values"
        raise ValueError(f"`grid` has shape {np.shape(grid)}. Give {wanted}.")
