"""Checks on what users pass to the fits. Each error names the argument, the row and the fix."""

import inspect
import numbers
import warnings
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from numpyro_fourier.columns import as_numpy, first_row

# Each Newton step costs the cube of this, so the fits stop short of FourierBasis's own limit.
MAX_FIT_FREQS = 256
# Fractional weights with a larger mean than this may be a table of expected counts.
_TABLE_MEAN = 10
# A row that counts as more observations than this can raise a peak by itself.
_HEAVY_ROW = 3


class FitWarning(UserWarning):
    """A fit was returned, but something about it or its input needs attention."""


def warn(message: str) -> None:
    """Issue a ``FitWarning`` that points at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("numpyro_fourier.", "numpy.", "contextlib")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def finite_array(value: Any, name: str) -> np.ndarray:
    """Real, finite numbers in 64 bits. Integers stay integers, since they may be indices."""
    array = as_numpy(value, name)
    if array.dtype.kind == "c":
        raise TypeError(f"`{name}` holds complex numbers. Pass real ones.")
    if array.size == 0:
        raise ValueError(f"`{name}` is empty. Pass at least one value.")
    for test, cause in ((np.isnan, "a missing value (NaN)"), (np.isinf, "an infinite value")):
        if (bad := test(array)).any():
            raise ValueError(
                f"`{name}` has {cause} at {first_row(bad)}, counting from 0 "
                f"({bad.sum()} in all). Remove or replace such rows."
            )
    if array.dtype.kind == "b":
        return array
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)


def as_vector(value: Any, name: str) -> np.ndarray:
    """One finite float64 for each row."""
    array = np.atleast_1d(finite_array(value, name))
    if array.size != len(array):
        raise ValueError(
            f"`{name}` must hold one number for each row; got shape {array.shape}. "
            "Pass a single column."
        )
    return array.ravel().astype(np.float64, copy=False)


def check_length(name: str, length: int, num_rows: int) -> None:
    if length != num_rows:
        raise ValueError(
            f"`{name}` has length {length} but `data` has length {num_rows}, so row "
            f"{min(length, num_rows)} has no partner. Give one entry for each row of `data`."
        )


def as_rows(data: Any, covariates: tuple[Any, ...]) -> list[np.ndarray]:
    """The data and then each covariate, all with one leading entry for each row."""
    first = np.atleast_1d(finite_array(data, "data"))
    columns = [first.astype(np.int64) if first.dtype.kind == "b" else first]
    for index, covariate in enumerate(covariates):
        name = f"covariates[{index}]"
        column = finite_array(covariate, name)
        if column.ndim == 0:
            column = np.full(len(first), column)
        check_length(name, len(column), len(first))
        columns.append(column)
    return [column[:, 0] if column.shape[1:] == (1,) else column for column in columns]


def as_weights(weights: Any, num_rows: int) -> tuple[np.ndarray, float]:
    """Frequency weights, and the factor that brings them up to a sample size.

    Whole numbers are counts. Others, such as importance weights or weights that sum to 1, are
    relative: they stand for Kish's effective sample size.
    """
    if weights is None:
        return np.ones(num_rows), 1.0
    values = as_vector(weights, "weights")
    check_length("weights", len(values), num_rows)
    if (negative := values < 0).any():
        raise ValueError(
            f"`weights` is negative at {first_row(negative)}: {values[negative][0]:g}. "
            "A weight is the number of times that its row occurs, so it must be at least 0."
        )
    if not values.any():
        raise ValueError("`weights` is zero in every row, which leaves no data to fit.")
    if np.allclose(values, np.round(values), rtol=1e-12, atol=0):
        return values, 1.0
    if values[values > 0].mean() > _TABLE_MEAN:
        warn(
            f"`weights` are not whole numbers, and count as {values.sum():.4g} observations in "
            f"{num_rows} rows. If they are sampling weights, the fit may be too rough and its "
            "band too narrow: divide them by their sum."
        )
        return values, 1.0
    factor = kish_factor(values)
    if factor * values.max() > _HEAVY_ROW:
        warn(
            f"`weights` are uneven: {num_rows} rows count as {factor * values.sum():.0f} "
            f"observations, of which row {values.argmax()} is {factor * values.max():.0f}. "
            "The fit may have false peaks at the heaviest rows. Trim or smooth the weights."
        )
    return values, factor


def kish_factor(weights: np.ndarray) -> float:
    """The multiple of the weights that sums to their effective sample size."""
    relative = weights / weights.max()
    return float(relative.sum() / (relative @ relative) / weights.max())


def check_varies(data: np.ndarray) -> None:
    """Refuse data that are the same in every row that has any weight."""
    if len(data) == 1:
        raise ValueError("`data` has a single row with any weight. A fit needs at least two.")
    if (data == data[0]).all():
        raise ValueError(
            f"`data` is constant: every row from row 0 on is {data[0]}. "
            "A fit needs at least two distinct values."
        )


def as_number(value: Any, name: str) -> float:
    """One finite real number."""
    array = np.asarray(float(value) if isinstance(value, Decimal | Fraction) else value)
    if array.ndim or array.dtype.kind not in "iuf" or not np.isfinite(array):
        raise ValueError(f"`{name}` must be one finite number; got {value!r}.")
    return float(array)


def as_probability(prob: Any) -> float:
    """The probability of an interval."""
    if not 0 < as_number(prob, "prob") < 1:
        raise ValueError(f"`prob` must lie strictly between 0 and 1, such as 0.95; got {prob}.")
    return float(prob)


def as_count(value: Any, name: str) -> int:
    """One positive integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be a positive integer; got {value!r}.")
    return int(value)


def check_settings(num_freqs: Any, smoothness: Any) -> tuple[int | None, float | None]:
    """Validate the two settings that a user may fix."""
    if num_freqs is not None:
        if isinstance(num_freqs, bool) or not isinstance(num_freqs, numbers.Integral):
            raise TypeError(f"`num_freqs` must be an integer or None; got {num_freqs!r}.")
        if not 1 <= int(num_freqs) <= MAX_FIT_FREQS:
            raise ValueError(
                f"`num_freqs` must be from 1 to the limit of {MAX_FIT_FREQS}; got {num_freqs}. "
                "Leave it out to have it chosen."
            )
        num_freqs = int(num_freqs)
    if smoothness is not None:
        smoothness = as_number(smoothness, "smoothness")
        if smoothness < 0:
            raise ValueError(
                f"`smoothness` must be at least 0, or None to have it chosen; got {smoothness}."
            )
    return num_freqs, smoothness
