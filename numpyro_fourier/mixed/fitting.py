"""``fit_mixed``: from a formula and a table to a fit."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

import numpyro_fourier as nf
from numpyro_fourier.mixed.data import select, tidy
from numpyro_fourier.mixed.design import Predictor
from numpyro_fourier.mixed.families import FAMILIES
from numpyro_fourier.mixed.formula import Terms, one_sided, parse
from numpyro_fourier.mixed.model import DISPERSION, MEAN, ZEROS, Model
from numpyro_fourier.mixed.problem import Problem
from numpyro_fourier.mixed.response import read_response
from numpyro_fourier.mixed.results import MixedFit

_KEPT_MODELS = 4  # with their compiled programs, as for a simulation that compares a few


@functools.lru_cache(_KEPT_MODELS)
def _almond(model: Model) -> nf.ALMOND:
    return nf.ALMOND(model)


def _check_family(family: str, link: str | None) -> str:
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f"`family` is {family!r}. Choose one of {list(FAMILIES)}.")
    links = FAMILIES[family].links
    if link not in (None, *links):
        raise ValueError(f"`link` is {link!r}, but the {family} family has {list(links)}.")
    return link or links[0]


def _sides(terms: Terms, family: str, dispersion: str, zeros: str | None) -> dict[str, Terms]:
    # Cutpoints stand in for an intercept, whether or not the formula has one.
    found = {MEAN: terms._replace(fixed=terms.fixed + " + 1" * (family == "ordinal"))}
    if (own := one_sided(dispersion, "dispersion")) != one_sided("1", ""):
        if not FAMILIES[family].dispersion:
            raise ValueError(f"The {family} family has no dispersion. Leave `dispersion` out.")
        found[DISPERSION] = own
    if zeros is not None:
        if not FAMILIES[family].inflatable:
            able = [name for name, x in FAMILIES.items() if x.inflatable]
            raise ValueError(f"The {family} family takes no `zero_inflation`. These do: {able}.")
        found[ZEROS] = one_sided(zeros, "zero_inflation")
    return found


def _frequencies(weights: Any, data: Any, count: int) -> np.ndarray:
    column = select(data, [f"`{weights}`"])[weights] if isinstance(weights, str) else weights
    if np.ndim(column) != 1 or len(column) != count:
        raise ValueError(f"`weights` must name a column, or have a number for all {count} rows.")
    if isinstance(column, pd.Series) and isinstance(data, pd.DataFrame):
        if not column.index.equals(data.index):
            raise ValueError(
                "`weights` and `data` have different indexes. Make it a column of theirs."
            )
    found = pd.to_numeric(pd.Series(list(column))).to_numpy(float, na_value=np.nan)
    if (bad := (found < 0) | np.isinf(found)).any():
        raise ValueError(
            f"`weights` is {found[bad][0]:g} at row {bad.argmax()}. They are frequencies, which "
            "are finite and not negative."
        )
    return found


def _warn(message: str) -> None:
    warnings.warn(message, nf.FitWarning, stacklevel=3)


def fit_mixed(
    formula: str,
    data: Any,
    family: str = "normal",
    *,
    link: str | None = None,
    shape: str | Mapping[str, str] = "normal",
    dispersion: str = "1",
    zero_inflation: str | None = None,
    weights: Any = None,
    reml: bool = False,
    rng_key: jax.Array | None = None,
    progress_bar: bool = True,
) -> MixedFit:
    """Fit a mixed model, written as in lme4, by its exact marginal likelihood.

    Rows with a missing value and aliased columns are dropped, each with a :class:`FitWarning`.

    Args:
        formula: Such as ``"y ~ x * f + offset(log(t)) + (1 + x | g)"``. Its expressions are
            evaluated as Python, so never build one from untrusted text.
        data: A pandas or polars DataFrame, or a dict of columns.
        family: "normal", "student_t", "bernoulli", "binomial", "poisson", "negative_binomial",
            "gamma", "beta", "lognormal" or "ordinal".
        link: None is the identity for the first two, the logit for probabilities and ratings, and
            otherwise the log.
        shape: Of the random effects: "normal", "learned", or a dict of those by grouping factor.
        dispersion: A formula for the log of the family's ``sigma`` or ``concentration``.
        zero_inflation: A formula for the logit of the chance of an extra zero.
        weights: How many times each row occurs: a column's name, or a number for each row.
        reml: Whether to maximise the restricted likelihood.
        rng_key: A JAX random key. None is a fixed one.
        progress_bar: Whether to show one.
    """
    link, (left, right) = _check_family(family, link), parse(formula)
    sides = _sides(right, family, dispersion, zero_inflation)
    table = select(
        data, left + [x for s in sides.values() for x in s.covariates + s.slopes + s.groups]
    )
    counts = np.ones(len(table)) if weights is None else _frequencies(weights, data, len(table))
    absent = pd.concat(
        [table.isna().reset_index(drop=True), pd.Series(np.isnan(counts), name="weights")], axis=1
    )
    missing, places = absent.any(axis=1).to_numpy(), list(absent.columns[absent.any()])
    if not (used := ~missing & (counts > 0)).any():
        raise ValueError(
            "There are no rows to fit." + f" Values are missing in {places}." * bool(places)
        )
    if missing.any():
        _warn(f"Dropped {missing.sum()} of {len(table)} rows, for missing values in {places}.")
    rows, index = tidy(table[used]), table.index[used]
    response = read_response(left, rows, index, family, ZEROS in sides)
    predictors = {role: Predictor.of(terms, rows) for role, terms in sides.items()}
    matrices = [
        m for x in predictors.values() for m in (x.matrix, *(g.matrix for g in x.groupings))
    ]
    if aliased := [name for x in matrices for name in x.names[~x.kept]]:
        _warn(f"Dropped the columns {aliased}, which are aliased: earlier ones determine them.")
    model = Problem.model_of(family, link, left[0].strip("`"), response, predictors, shape)
    problem = Problem(
        model,
        predictors,
        rows,
        index,
        response,
        None if (counts[used] == 1).all() else counts[used],
    )
    with np.errstate(all="ignore"):
        starts = problem.starts()
    key: Any = np.zeros(2, np.uint32) if rng_key is None else rng_key
    fit = _almond(model).fit(
        key,
        problem.design,
        response.values,
        init_params=starts,
        integrate_out=[model.linears[0].param] * bool(reml and model.linears[0].size),
        progress_bar=progress_bar,
        **problem.labels,
    )
    return MixedFit(formula, problem, fit, table.index[missing])
