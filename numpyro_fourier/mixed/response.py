"""The response, as numbers in its family's range."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from numpyro_fourier.mixed.design import numbers
from numpyro_fourier.mixed.families import FAMILIES

_MOST_CATEGORIES = 100  # beyond which a response is a measurement, not a rating


class Response(NamedTuple):
    values: np.ndarray
    trials: np.ndarray | None = None
    levels: list | None = None  # what the values stand for, if they are codes


def _categories(name: str, column: pd.Series, family: str) -> Response:
    labels = column.astype("category").cat
    levels = labels.categories.tolist()
    if family != "ordinal" and len(levels) != 2:
        raise ValueError(
            f"The {family} family needs two labels, and the response '{name}' has {len(levels)}."
        )
    if family == "ordinal" and not 1 < len(levels) <= _MOST_CATEGORIES:
        raise ValueError(
            f"'{name}' has {len(levels)} levels. An ordinal response has 2 to {_MOST_CATEGORIES}."
        )
    if not labels.ordered and pd.api.types.is_numeric_dtype(labels.categories):
        labels = labels.reorder_categories(levels := sorted(levels)).cat
    elif family == "ordinal" and not labels.ordered:
        raise ValueError(
            f"The labels of the response '{name}' have no order. Give them one, with "
            "pandas.Categorical(values, categories=[...], ordered=True) or a polars Enum."
        )
    return Response(labels.codes.to_numpy(np.int64), levels=levels)


def read_response(
    texts: list[str], data: pd.DataFrame, index: pd.Index, family: str, zeros: bool
) -> Response:
    """With ``zeros``, those are in range whatever the family. ``index`` labels the rows."""
    if len(texts) == 2 and family != "binomial":
        raise ValueError(f'cbind(successes, failures) is for family="binomial", not "{family}".')
    texts = [x.strip("`") if x.strip("`") in data else x for x in texts]
    column = data[texts[0]] if texts[0] in data else pd.Series(numbers(texts[0], data))
    binary = family in ("bernoulli", "binomial") and len(texts) == 1
    if family == "ordinal" or (binary and isinstance(column.dtype, pd.CategoricalDtype)):
        return _categories(texts[0], column, family)
    found, allowed = (
        [numbers(x, data) for x in texts],
        FAMILIES["bernoulli" if binary else family].range,
    )
    for name, y in zip(texts, found, strict=True):
        if (bad := ~(allowed.holds(y) | (zeros & (y == 0)))).any():
            advice = (
                ' For several trials, write cbind(successes, failures) with family="binomial".'
                * binary
            )
            advice += ' For exact zeros, add zero_inflation="1".' * bool((y[bad] == 0).all())
            raise ValueError(
                f"The {family} family is for {allowed.words}, but the response '{name}' is "
                f"{y[bad][0]:g} at row {index[bad].tolist()[0]!r}.{advice}"
            )
    y = found[0]
    if len(texts) == 1 and np.ptp(y) == 0:
        raise ValueError(f"The response '{texts[0]}' is {y[0]:g} in every row, so it says nothing.")
    if zeros and not y.any():
        raise ValueError(f"The response '{texts[0]}' is 0 in every row, so it says nothing.")
    return Response(y, (y + found[1]).astype(np.int64) if len(found) == 2 else None)
