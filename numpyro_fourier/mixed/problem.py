"""A formula's predictors on its data, as a model with its arguments, labels and starts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numpyro_fourier.mixed.data import like
from numpyro_fourier.mixed.design import Grouping, Predictor, Rows
from numpyro_fourier.mixed.families import FAMILIES, LINKS
from numpyro_fourier.mixed.model import DISPERSION, MEAN, ZEROS, Effects, Linear, Model
from numpyro_fourier.mixed.response import Response

_TAKEN = (
    MEAN,
    DISPERSION,
    ZEROS,
    "sigma",
    "concentration",
    "inverse_df",
    "cutpoints",
    "rows",
    "trials",
    "weights",
)
_SUFFIXES = ("", "_sd", "_corr", "_coefs", "_groups", "_term", "_centred", "_decentered")
_START_ZEROS = -1.0  # a logit: far enough from no inflation to have a gradient
_PROBED = 32  # rows, each with the largest value of some column
_LINKED_SD = 0.5  # the start of an sd on a log or logit scale
_JITTER = 1e-13  # so that correlations of 1 have a Cholesky factor


def _unique(name: str, taken: set[str]) -> str:
    """As lme4 does, a second term for g is g.1."""
    tried = (f"{name}.{k}" if k else name for k in range(len(taken) + 1))
    found = next(x for x in tried if not taken & {x + suffix for suffix in _SUFFIXES})
    taken |= {found + suffix for suffix in _SUFFIXES}
    return found


def _least_squares(matrix: np.ndarray, target: Any) -> np.ndarray:
    sizes = np.maximum(np.linalg.norm(matrix, axis=0), np.finfo(float).tiny)
    return np.linalg.lstsq(matrix / sizes, np.broadcast_to(target, len(matrix)))[0] / sizes


@dataclass(frozen=True)
class Problem:
    model: Model
    predictors: dict[str, Predictor]
    data: pd.DataFrame
    index: pd.Index  # the user's labels for its rows
    response: Response
    weights: np.ndarray | None

    @staticmethod
    def model_of(
        family: str,
        link: str,
        name: str,
        response: Response,
        predictors: dict[str, Predictor],
        shape: Any,
    ) -> Model:
        groups = [x.name for predictor in predictors.values() for x in predictor.groupings]
        shapes = shape if isinstance(shape, Mapping) else dict.fromkeys(groups, shape)
        if unknown := [x for x in shapes if x not in groups]:
            raise ValueError(f"`shape` has {unknown[0]!r}, but the grouping factors are {groups}.")
        if not (groups or shape == "normal" or shape == {}):
            raise ValueError(f"`shape` is {shape!r}, but there is no random term, such as (1 | g).")
        taken, linears = {*_TAKEN, *(f"{x}_centred" for x in predictors)}, []
        for role, predictor in predictors.items():
            effects = tuple(
                Effects(
                    _unique(x.name if role == MEAN else f"{x.name}_{role}", taken),
                    len(x.levels),
                    len(x.terms),
                    x.bar.correlated,
                    shapes.get(x.name, "normal"),
                    x.matrix.centring is not None,
                )
                for x in predictor.groupings
            )
            matrix, held = predictor.matrix, int(family == "ordinal")
            size = int(matrix.kept.sum()) - held
            linears.append(Linear(role, size, held, matrix.centring is not None, effects))
        return Model(family, link, _unique(name, taken), len(response.levels or ()), tuple(linears))

    def terms(self) -> Iterator[tuple[Linear, Effects, Grouping]]:
        for linear in self.model.linears:
            for pair in zip(linear.effects, self.predictors[linear.name].groupings, strict=True):
                yield linear, *pair

    @cached_property
    def rows(self) -> dict[str, Rows]:
        return {role: x.rows(self.data) for role, x in self.predictors.items()}

    @cached_property
    def _is_by_row(self) -> bool:
        """Whether some rows are the same when they are evaluated alone."""
        for role, predictor in self.predictors.items():
            whole = np.column_stack([*self.rows[role][:2], *self.rows[role].slopes])
            for row in list(dict.fromkeys(whole.argmax(0)[::-1]))[:_PROBED]:
                try:
                    own = predictor.rows(self.data.iloc[[row]], "average")
                except ValueError:  # as when one row has no spread to divide by
                    return False
                if not np.allclose(
                    np.column_stack([*own[:2], *own.slopes]), whole[row], atol=1e-12
                ):
                    return False
        return True

    def rows_of(self, data: pd.DataFrame, effects: str) -> dict[str, Rows]:
        """For other data."""
        if not self._is_by_row:
            raise ValueError(
                "An expression in the formula reads a whole column, as x - x.mean() does, so it "
                "would mean something else for other rows. Use center(x) or scale(x), or put it in "
                "a column of its own."
            )
        data = like(data, self.data)
        return {role: x.rows(data, effects) for role, x in self.predictors.items()}

    @cached_property
    def design(self) -> dict[str, Any]:
        """The model's first argument."""
        found: dict[str, Any] = {"trials": self.response.trials, "weights": self.weights}
        for linear in self.model.linears:
            predictor, rows = self.predictors[linear.name], self.rows[linear.name]
            found[linear.name] = {
                "X": predictor.matrix.centred(rows.fixed)[:, linear.held :],
                "offset": rows.offset if predictor.terms.offsets else None,
                "centring": predictor.matrix.centring,
            }
            for effects, grouping, slopes, codes in zip(
                linear.effects, predictor.groupings, rows.slopes, rows.codes, strict=True
            ):
                centring = grouping.matrix.centring
                slopes = slopes if centring is None else slopes @ centring
                slopes = slopes[:, 0] if effects.dim == 1 else slopes
                found[effects.name] = {
                    "group": codes,
                    "Z": None if (slopes == 1).all() else slopes,
                    "centring": centring,
                }

        def present(x: Any) -> Any:
            return (
                {k: present(y) for k, y in x.items() if y is not None} if isinstance(x, dict) else x
            )

        return present(found)

    @property
    def labels(self) -> dict[str, Any]:
        """``coords`` and ``dims`` for the fit."""
        coords: dict[str, Any] = {"rows": self.index}
        dims = {}
        for linear in (x for x in self.model.linears if x.size):
            matrix, axis = self.predictors[linear.name].matrix, f"{linear.name}_term"
            coords[axis] = list(matrix.names[matrix.kept][linear.held :])
            dims[linear.name] = dims[linear.param] = [axis]
        for _, effects, grouping in self.terms():
            site, axis = effects.site, f"{effects.name}_term"
            coords[f"{site}_groups"] = grouping.levels
            if effects.dim > 1:
                coords[axis], dims[f"{site}_sd"] = grouping.terms, [axis]
                for name in (effects.name, site, f"{site}_decentered"):
                    dims[name] = [f"{site}_groups", axis]
            if effects.dim > 1 and effects.correlated:
                coords[f"{axis}_2"], dims[f"{site}_corr"] = grouping.terms, [axis, f"{axis}_2"]
        if self.model.family == "ordinal":
            levels = self.response.levels or []
            coords["cutpoint"] = [f"{a}|{b}" for a, b in zip(levels, levels[1:], strict=False)]
            dims["cutpoints"] = ["cutpoint"]
        return {"coords": coords, "dims": dims}

    def _mean_start(self, used: np.ndarray) -> tuple[np.ndarray, float]:
        """Least squares on the link's scale, and the spread that it leaves."""
        model, link, (y, trials, _) = self.model, LINKS[self.model.link], self.response
        matrix, offset = self.design[MEAN]["X"][used], self.rows[MEAN].offset[used]
        if model.family in ("bernoulli", "binomial"):
            y = (y + 0.5) / (2.0 if trials is None else trials + 1)
        y = y[used] + 0.5 * (model.family in ("poisson", "negative_binomial"))
        y = np.maximum(y, abs(y).mean() / 100) if model.link == "log" and y.min() <= 0 else y
        target = np.asarray(link.forward(y)) - offset
        coefs = _least_squares(matrix, target)
        spread = float(np.std(target - matrix @ coefs)) or 1.0
        if model.link in ("logit", "probit", "cloglog", "log"):
            return coefs, min(spread, 1.0)
        if FAMILIES[model.family].links[0] == "identity":
            return coefs, spread
        # A positive mean under a link that does not keep it so starts far from its edge.
        level = float(link.forward(y.mean()))
        return _least_squares(matrix, level - offset), min(spread, level / 20)

    def starts(self) -> dict[str, Any]:
        model, y, found = self.model, self.response.values, {}
        used = (y != 0) | (ZEROS not in self.predictors)
        dispersion = float(np.nan_to_num(FAMILIES[model.family].start(y[used]), posinf=0)) or 1.0
        if model.dispersion:
            found[model.dispersion] = np.array(dispersion)
        if model.family == "ordinal":
            coefs, spread = np.zeros(model.linears[0].size), 1.0
            shares = np.bincount(y).cumsum()[:-1] / len(y)
            found["cutpoints"] = (
                np.asarray(LINKS[model.link].forward(shares)) + self.rows[MEAN].offset.mean()
            )
        else:
            coefs, spread = self._mean_start(used)
        for linear in (x for x in model.linears if x.size):
            level = np.log(dispersion) if linear.name == DISPERSION else _START_ZEROS
            matrix, offset = self.design[linear.name]["X"], self.rows[linear.name].offset
            found[linear.param] = (
                coefs if linear.name == MEAN else _least_squares(matrix, level - offset)
            )
        for linear, effects, _ in self.terms():
            sizes = np.sqrt(np.mean(self.design[effects.name].get("Z", np.ones(1)) ** 2, 0))
            share = spread / (1 + len(linear.effects)) ** 0.5 if linear.name == MEAN else _LINKED_SD
            found[f"{effects.site}_sd"] = share / sizes
        return found

    def coefficients(self, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """For the data's own columns that were kept, with any cutpoints to match."""
        found = {}
        for linear in self.model.linears:
            coefs = np.r_[np.zeros(linear.held), np.asarray(params.get(linear.param, []))]
            centring = self.predictors[linear.name].matrix.centring
            found[linear.name] = coefs if centring is None else centring @ coefs
        if self.model.family == "ordinal":
            found["cutpoints"] = np.asarray(params["cutpoints"]) - found[MEAN][0]
            found[MEAN][0] = 0.0
        return found

    def root(self, effects: Effects, params: Mapping[str, Any]) -> np.ndarray:
        """The map from a term's standardised effects to those of the data's own columns."""
        sd = np.atleast_1d(np.asarray(params[f"{effects.site}_sd"]))
        corr = np.asarray(params.get(f"{effects.site}_corr", np.eye(len(sd))))
        root = sd[:, None] * np.linalg.cholesky(corr + _JITTER * np.eye(len(sd)))
        return self.design[effects.name].get("centring", np.eye(len(sd))) @ root
