"""The object that ``fit_mixed`` returns."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

import numpyro_fourier as nf
from numpyro_fourier.mixed import components
from numpyro_fourier.mixed.contrasts import reference_grid, type_three
from numpyro_fourier.mixed.data import select
from numpyro_fourier.mixed.design import Rows
from numpyro_fourier.mixed.model import MEAN
from numpyro_fourier.mixed.predictions import COLUMNS, Predictions
from numpyro_fourier.mixed.problem import Problem

_MOST_PAIRS = 50_000


def _check_choices(scale: str, effects: str) -> None:
    if scale not in ("response", "link"):
        raise ValueError(f'`scale` is {scale!r}. Choose "response" or "link".')
    if effects not in ("fitted", "zero", "average"):
        raise ValueError(f'`effects` is {effects!r}. Choose "fitted", "zero" or "average".')


def _averaged(rows: Rows, cells: int) -> Rows:
    """Over the consecutive rows of each cell, whose groups are the same."""
    found = jax.tree.map(lambda x: x.reshape(cells, len(x) // cells, *x.shape[1:]).mean(1), rows)
    return found._replace(codes=[x[:: len(x) // cells] for x in rows.codes])


def _holm(p_values: pd.Series) -> np.ndarray:
    order = np.argsort(found := p_values.to_numpy(copy=True))
    found[order] = np.maximum.accumulate(found[order] * (p_values.count() - np.arange(len(order))))
    return np.minimum(found, 1.0)


def _moments(problem: Problem) -> np.ndarray:
    """Sums that tell one fixed design from another, whatever the order of its rows and columns."""
    rows, ranks = problem.rows[MEAN], pd.Series(problem.response.values).rank().to_numpy()
    design = rows.fixed[:, problem.predictors[MEAN].matrix.kept]
    return np.sort(np.array([ranks**0, ranks]) @ np.hstack([abs(design), design**2]))


class MixedFit:
    """A mixed model fitted from a formula. :func:`fit_mixed` makes one, and printing it summarises.

    Attributes:
        fit: The :class:`ALMONDFit`, for residuals, draws, profiles and the bootstrap.
        model: The NumPyro model.
        args: Its arguments: a dict of design matrices and groups, and the response.
        log_likelihood: The marginal log-likelihood, or under ``reml`` the restricted one.
        aic: Akaike's criterion.
        converged: As ``fit.converged``.
    """

    def __init__(
        self, formula: str, problem: Problem, fit: nf.ALMONDFit, dropped: pd.Index
    ) -> None:
        self._formula, self._problem, self._dropped = formula, problem, dropped
        self._predictions = Predictions(problem, fit)
        self.fit, self.model, self.args = (
            fit,
            problem.model,
            (problem.design, problem.response.values),
        )
        self.log_likelihood, self.aic = fit.summary.log_likelihood, fit.summary.aic
        self.converged = fit.converged

    @property
    def fixed_effects(self) -> pd.DataFrame:
        """By the design's columns: estimate, std_error, lower, upper, z, p_value and df.

        The 95% interval and the test use Student's t on ``df``, as in :meth:`ALMONDFit.wald_test`.
        """
        return components.coefficients(self._problem, self.fit, MEAN)

    @property
    def variance_components(self) -> pd.DataFrame:
        """The effects' sds and correlations: group, term, estimate, std_error, lower and upper."""
        return components.variance_components(self._problem, self.fit)

    @property
    def family_params(self) -> pd.DataFrame:
        """Any dispersion, zero inflation, cutpoints or ``df``, each with its error and interval."""
        return components.family_params(self._problem, self.fit)

    def __repr__(self) -> str:
        problem, model = self._problem, self.model
        groups = {
            x.name: f"{len(x.levels)} of {x.name}" + " (learned shape)" * (e.shape == "learned")
            for _, e, x in problem.terms()
        }
        rows = f"{len(problem.data)} rows" + f" ({len(self._dropped)} dropped)" * bool(
            len(self._dropped)
        )
        family = f"{model.family} family, {model.link} link"
        if (levels := problem.response.levels) and model.family != "ordinal":
            family += f", for the chance of {levels[1]!r}"
        parts = [f"{self._formula}\n{family}\n{', '.join([rows, *groups.values()])}"]
        with warnings.catch_warnings():  # the summary's messages come last
            warnings.simplefilter("ignore", nf.ConvergenceWarning)
            fixed, spreads = (
                self.fixed_effects,
                self.variance_components.set_index(["group", "term"]),
            )
            tables = {
                "Fixed effects": fixed.drop(columns="df")
                if not np.isfinite(fixed.df).any()
                else fixed.rename(columns={"z": "t"}),
                "Variance components": spreads,
                "Family": self.family_params.drop(
                    ["sigma"] * ("Residual" in spreads.index), errors="ignore"
                ),
            }
        shown = {
            title: x.to_string(float_format="{:.5g}".format, index_names=False)
            for title, x in tables.items()
            if len(x)
        }
        parts += [f"{title}\n{text}" for title, text in shown.items()]
        return "\n\n".join([*parts, repr(self.fit.summary).rpartition("\n\n")[2].lstrip()])

    def _terms(self, group: str | None) -> list[Any]:
        terms = [(x, g) for linear, x, g in self._problem.terms()]
        own = [
            (x, g)
            for linear, x, g in self._problem.terms()
            if linear.name == MEAN and g.name == group
        ]
        found = own or [
            (x, g) for x, g in terms if x.name == group or (group is None and len(terms) == 1)
        ]
        if not found:
            raise ValueError(
                f"Name one of the grouping factors {[x.name for x, _ in terms]}, not {group!r}."
            )
        return found

    def _sampled_site(self, group: str | None) -> str:
        return self._terms(group)[0][0].site

    def effects(self, group: str, prob: float = 0.95) -> pd.DataFrame:
        """A grouping factor's effects, as in :meth:`ALMONDFit.effects`, by level and any term."""
        tables = {}
        for effects, grouping in self._terms(group):
            table = self.fit.effects(effects.name, prob)
            for k, term in enumerate(grouping.terms):
                tables[term if term not in tables else f"{term} ({effects.name})"] = table[
                    k :: effects.dim
                ].set_axis(grouping.levels)
        if len(tables) == 1:
            return next(iter(tables.values()))
        found = pd.concat(tables, names=["term"])
        found = found.reorder_levels([*range(1, found.index.nlevels), 0])
        return found.iloc[np.arange(len(found)).reshape(len(tables), -1).T.ravel()]

    def anova(self) -> pd.DataFrame:
        """Wald's test of each fixed term, of type III: statistic (F), df, den_df and p_value.

        A factor's levels are averaged equally over those of other factors, with any covariate that
        it interacts with at zero. The tests do not depend on the contrasts.
        """
        problem, rows = self._problem, {}
        for term, weights in type_three(problem.predictors[MEAN].matrix, problem.data):
            test = self.fit.wald_test(lambda x, w=weights: w @ problem.coefficients(x)[MEAN])
            rows[term] = (test.statistic, test.df, test.den_df, test.p_value)
        return pd.DataFrame(rows.values(), list(rows), ["statistic", "df", "den_df", "p_value"])

    def _texts(self, effects: str) -> list[str]:
        return [text for x in self._problem.predictors.values() for text in x.texts(effects)]

    def _table(self, found: np.ndarray, index: pd.Index, scale: str) -> pd.DataFrame:
        table = pd.DataFrame(found.reshape(-1, len(COLUMNS)), index.repeat(found.shape[1]), COLUMNS)
        if levels := self._predictions.categories(scale):
            table = table.set_index(
                pd.Index(levels * len(index), name=self.model.response), append=True
            )
        return table

    def predict(
        self, data: Any = None, *, scale: str = "response", effects: str = "fitted"
    ) -> pd.DataFrame:
        """Each row's expected response: estimate, std_error, df, and lower and upper at 95%.

        A binomial response gives a probability, and an ordinal one a probability for each category.
        A row with a missing value, or that cannot be estimated, is NaN.

        Args:
            data: A table. None is the rows that were fitted.
            scale: "response", or "link" for the linear predictor.
            effects: "fitted" gives a known group its own effects, and averages over the population
                for a new one. "average" treats every group as new. "zero" sets the effects to zero.
        """
        _check_choices(scale, effects)
        own = self._problem.data.set_axis(self._problem.index)
        table = select(own if data is None else data, self._texts(effects))
        complete = table.notna().all(axis=1).to_numpy(bool)
        found = np.full(
            (len(table), len(self._predictions.categories(scale) or [0]), len(COLUMNS)), np.nan
        )
        if complete.any():
            if data is None:
                design = {k: x.rows(own, effects) for k, x in self._problem.predictors.items()}
            else:
                design = self._problem.rows_of(table[complete], effects)
            with jax.enable_x64(True):
                found[complete] = self._predictions.table(design, scale)
        return self._table(found, table.index, scale)

    def means(
        self,
        factors: str | Iterable[str] | Mapping[str, Any],
        *,
        scale: str = "response",
        effects: str = "zero",
        pairwise: bool = False,
    ) -> pd.DataFrame:
        """Estimated marginal means, as emmeans gives them, in the columns of :meth:`predict`.

        The linear predictor is averaged equally over the levels of the other factors, with
        covariates at their means. A covariate with two values counts as a factor.

        Args:
            factors: Columns, for each combination of whose levels there is a mean. A dict gives the
                values to use, or None for all, as in ``{"trt": None, "time": [0, 6]}``.
            scale: As for :meth:`predict`.
            effects: Likewise. For "fitted", the grouping factors must be among ``factors``.
            pairwise: Whether to give the difference of each pair of means instead, with two more
                columns: ``p_value``, and ``p_holm``, which is adjusted by Holm's method. The
                intervals are not adjusted.
        """
        _check_choices(scale, effects)
        grid, cells = reference_grid(self._problem, factors, self._texts(effects))
        groups = {name for *_, x in self._problem.terms() for name in x.bar.columns}
        if effects == "fitted" and (unnamed := sorted(groups - set(cells.names))):
            raise ValueError(f'effects="fitted" needs known groups. Add {unnamed} to `factors`.')
        design = {
            k: _averaged(x, len(cells)) for k, x in self._problem.rows_of(grid, effects).items()
        }
        with jax.enable_x64(True):
            if not pairwise:
                return self._table(self._predictions.table(design, scale), cells, scale)
            if not 0 < (count := len(cells) * (len(cells) - 1) // 2) <= _MOST_PAIRS:
                raise ValueError(f"These means make {count:,} pairs. Ask for 1 to {_MOST_PAIRS:,}.")
            pairs = np.triu_indices(len(cells), 1)
            found = self._predictions.differences(design, scale, *pairs)
        names = [", ".join(map(str, x)) if cells.nlevels > 1 else str(x) for x in cells]
        index = pd.Index([f"{names[i]} - {names[j]}" for i, j in zip(*pairs, strict=True)])
        table = self._table(found, index, scale)
        table["p_value"] = 2 * special.stdtr(table.df, -abs(table.estimate / table.std_error))
        return table.assign(p_holm=_holm(table.p_value))

    def to_arviz(self, rng_key: jax.Array | None = None, num_samples: int = 250) -> Any:
        """As :meth:`ALMONDFit.to_arviz`, under the names of the data's columns, levels and rows."""
        return self.fit.to_arviz(rng_key, num_samples)

    def _unlike(self, other: "MixedFit") -> str | None:
        """Why the two likelihoods cannot be compared, beyond what the responses show."""
        dropped = [set(x._dropped) for x in (self, other)]
        if (
            all(dropped)
            and dropped[0] != dropped[1]
            or len(self._problem.data) != len(other._problem.data)
            and any(dropped)
        ):
            return "they were fitted to different rows. Drop the rows with missing values first."
        if bool(self.fit.summary.integrated_out) != bool(other.fit.summary.integrated_out):
            return "only one is by REML. Fit both with reml=False."
        one, two = (_moments(x._problem) for x in (self, other))
        same = one.shape == two.shape and np.allclose(one, two, rtol=1e-9, atol=0)
        if self.fit.summary.integrated_out and not same:
            return "they are by REML with different fixed effects. Fit both with reml=False."
        return None
