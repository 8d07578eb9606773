"""The tables of a mixed model's params, on the scale of the data's own columns."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import numpyro_fourier as nf
from numpyro_fourier.mixed.model import MEAN
from numpyro_fourier.mixed.problem import Problem

_REACH = special.ndtri(0.975)
_ROUNDING = 1e-9  # of an estimate: a standard error that is only the rounding of a constant
_VAGUE = 2.0  # a standard error in a logarithm, beyond which its interval would be absurd
_SPREAD = ["estimate", "std_error", "lower", "upper"]


def _each(fit: nf.ALMONDFit, fn: Any) -> pd.DataFrame:
    with warnings.catch_warnings():  # the fit has said why, and the table shows NaN
        warnings.filterwarnings("ignore", "The function .*is not estimable")
        return fit.wald_test(fn).to_frame()


def coefficients(problem: Problem, fit: nf.ALMONDFit, role: str) -> pd.DataFrame:
    """With NaN for an aliased column."""
    matrix, held = problem.predictors[role].matrix, problem.model.linears[0].held
    table = _each(fit, lambda params: problem.coefficients(params)[role])
    return table.set_axis(matrix.names[matrix.kept]).reindex(matrix.names[held:])


def _spreads(fit: nf.ALMONDFit, fn: Any, is_correlation: Any = False) -> pd.DataFrame:
    """With intervals on the scale of the logarithm, or of Fisher's z."""
    table = _each(fit, fn)
    x = table.estimate.to_numpy()
    error = table.std_error.where(table.std_error > _ROUNDING * abs(x)).to_numpy()
    reach = np.array([[-_REACH], [_REACH]]) * error
    with np.errstate(all="ignore"):
        ends = np.where(
            is_correlation, np.tanh(np.arctanh(x) + reach / (1 - x**2)), x * np.exp(reach / x)
        )
    ends = np.where(
        error > _VAGUE * x * np.where(is_correlation, np.nan, 1), np.clip(x + reach, *ends), ends
    )
    return pd.DataFrame(dict(zip(_SPREAD, (x, error, *ends), strict=True)))


def variance_components(problem: Problem, fit: nf.ALMONDFit) -> pd.DataFrame:
    labels, pairs = [], {}
    for linear, effects, grouping in problem.terms():
        group, terms = grouping.name + f" ({linear.name})" * (linear.name != MEAN), grouping.terms
        pairs[effects] = np.triu_indices(effects.dim if effects.correlated else 0, 1)
        labels += [(group, f"sd({x})") for x in terms]
        labels += [
            (group, f"corr({terms[i]}, {terms[j]})") for i, j in zip(*pairs[effects], strict=True)
        ]
    residual = problem.model.dispersion == "sigma" and problem.model.family != "student_t"
    table = pd.DataFrame(labels + [("Residual", "sd")] * residual, columns=["group", "term"])

    def values(params: Mapping) -> np.ndarray:
        found = [np.zeros(0)]
        for effects, (i, j) in pairs.items():
            sd = np.linalg.norm(root := problem.root(effects, params), axis=1)
            found += [sd, (root @ root.T)[i, j] / (sd[i] * sd[j])]
        return np.hstack(found + [np.asarray(params["sigma"])] if residual else found)

    return table.join(
        _spreads(fit, values, np.array([x.startswith("corr(") for x in table.term], bool))
    )


def family_params(problem: Problem, fit: nf.ALMONDFit) -> pd.DataFrame:
    model = problem.model
    powers = {str(model.dispersion): 1, "inverse_df": -1}
    powers = {name: x for name, x in powers.items() if name in fit.params}
    table = _spreads(fit, lambda x: np.array([x[name] ** k for name, k in powers.items()]))
    tables = [table.set_axis([name.removeprefix("inverse_") for name in powers])]
    if model.family == "ordinal":
        table = _each(fit, lambda params: problem.coefficients(params)["cutpoints"])
        tables.append(
            table.set_axis([f"cutpoints[{x}]" for x in problem.labels["coords"]["cutpoint"]])
        )
    for role in list(problem.predictors)[1:]:
        tables.append(coefficients(problem, fit, role).rename(lambda x, k=role: f"{k}[{x}]"))
    return pd.concat([x for x in tables if len(x)] or tables)[_SPREAD]
