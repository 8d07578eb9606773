"""Expected responses, given the effects of known groups and averaged over those of the others."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special, stats

import numpyro_fourier as nf
from numpyro_fourier.mixed.design import Rows
from numpyro_fourier.mixed.families import FAMILIES, LINKS
from numpyro_fourier.mixed.model import MEAN, ZEROS
from numpyro_fourier.mixed.problem import Problem

COLUMNS = ["estimate", "std_error", "df", "lower", "upper"]
_AT_ONCE = 2**22  # numbers
# The most draws leave 1.6% of noise in a standard error, and the fewest 4%.
_MOST_DRAWS, _FEWEST_DRAWS, _WORK = 2000, 300, 2e7
_TRAPEZOIDS = {1: np.linspace(-9, 9, 257), 2: np.linspace(-7, 7, 65)}  # in sds, by dimension
_POINTS, _WIDER = 4096, 1.5  # beyond those, Sobol points from a normal with this sd

Design = dict[str, Rows]
_log_density = jax.jit(lambda distribution, x: distribution.log_prob(x))


@functools.cache
def _rule(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes for standardised effects, and their log weights up to a constant."""
    if dim in _TRAPEZOIDS:
        nodes = np.stack(np.meshgrid(*[_TRAPEZOIDS[dim]] * dim), -1).reshape(-1, dim)
        return nodes, np.zeros(len(nodes))
    scores = special.ndtri(stats.qmc.Sobol(dim, rng=0).random(_POINTS))
    return _WIDER * scores, (scores**2).sum(1) / 2


def _taken(design: Design, rows: Any) -> Design:
    return jax.tree.map(lambda x: x[rows], design)


@dataclass(frozen=True)
class Predictions:
    """Its tables have a row for each row of a design, or for each category of an ordinal one."""

    problem: Problem
    fit: nf.ALMONDFit

    def _population(self, design: Design, params: Mapping) -> tuple[dict, np.ndarray, np.ndarray]:
        """Each predictor's loadings on nodes for the unknown effects; those, and their weights."""
        parts: list[tuple[str, np.ndarray, Any]] = []
        for linear in self.problem.model.linears:
            rows, variance = design[linear.name], np.zeros(1)
            for effects, slopes, codes in zip(
                linear.effects, rows.slopes, rows.codes, strict=False
            ):
                loadings = (slopes * (codes < 0)[:, None]) @ self.problem.root(effects, params)
                if effects.shape == "normal":  # of which any sum is one normal
                    variance = variance + (loadings**2).sum(1)
                elif (codes < 0).any():
                    shape = self.fit.distribution(f"{effects.site}_decentered", dict(params))
                    parts.append((linear.name, loadings, shape))
            if variance.any():
                parts.append((linear.name, np.sqrt(variance)[:, None], None))
        if not parts:
            return {}, np.zeros((1, 0)), np.ones(1)
        nodes, logs = _rule(sum(sizes := [x.shape[1] for _, x, _ in parts]))
        for (_, _, shape), x in zip(parts, np.split(nodes, np.cumsum(sizes)[:-1], 1), strict=True):
            own = (
                -(x[:, 0] ** 2) / 2
                if shape is None
                else _log_density(shape, x.reshape(-1, *shape.event_shape))
            )
            logs = logs + np.asarray(own)
        taken = {role: np.hstack([x * (name == role) for name, x, _ in parts]) for role in design}
        return taken, nodes, special.softmax(logs)

    def values(self, design: Design, scale: str, params: Mapping) -> np.ndarray:
        """Of shape (rows, categories). For known groups, ``params`` must hold their effects too."""
        model, coefs, etas = self.problem.model, self.problem.coefficients(params), {}
        for linear in model.linears:
            rows, kept = design[linear.name], self.problem.predictors[linear.name].matrix.kept
            etas[linear.name] = rows.fixed[:, kept] @ coefs[linear.name] + rows.offset
            for effects, slopes, codes in zip(
                linear.effects, rows.slopes, rows.codes, strict=False
            ):
                if (codes >= 0).any():
                    b = np.reshape(params[effects.name], (effects.groups, -1))[codes]
                    etas[linear.name] += (slopes * b).sum(1) * (codes >= 0)
        if self.is_linear(scale):
            return etas[MEAN][:, None]
        taken, nodes, weights = self._population(design, params)
        if taken and model.link == "inverse":
            raise ValueError(
                "Under the inverse link the mean has a pole, so it has no average over the "
                'population, nor for a new group. Use effects="zero", or the log link.'
            )
        found, count = [], len(etas[MEAN])
        for first in range(0, count, length := _AT_ONCE // len(nodes)):
            block = slice(first, first + length)
            at = {
                k: x[block, None] + (taken[k][block] @ nodes.T if taken else 0)
                for k, x in etas.items()
            }
            mean = np.asarray(
                FAMILIES[model.family].mean(model.given(at, dict(params), coefs.get("cutpoints")))
            )
            mean = mean * special.expit(-at[ZEROS]) if ZEROS in at else mean
            found.append(np.einsum("rnc,n->rc", np.atleast_3d(mean), weights))
        return np.concatenate(found)

    def is_linear(self, scale: str) -> bool:
        return scale == "link" or (
            self.problem.model.link == "identity" and ZEROS not in self.problem.predictors
        )

    @functools.cached_property
    def _estimates(self) -> dict[str, Any]:
        names = [x.name for x in self.problem.model.effects]
        found = {x: self.fit.effects(x, param_uncertainty=False)["mean"].to_numpy() for x in names}
        return self.fit.params | found

    @functools.cached_property
    def _draws(self) -> list[dict[str, Any]]:
        count = int(np.clip(_WORK / len(self.problem.data), _FEWEST_DRAWS, _MOST_DRAWS))
        found = self.fit.sample_posterior(jax.random.key(0), count)
        return [{name: found[name][k] for name in self._estimates} for k in range(count)]

    def by_draws(self, fn: Any) -> pd.DataFrame:
        drawn = np.array([fn(params).ravel() for params in self._draws])
        columns = (
            fn(self._estimates).ravel(),
            drawn.std(0, ddof=1),
            np.inf,
            *np.quantile(drawn, [0.025, 0.975], 0),
        )
        return pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)))

    def _by_delta_method(self, design: Design, scale: str) -> pd.DataFrame:
        """On the link's scale, so that an interval stays within the response's range."""
        model = self.problem.model
        link = LINKS[
            "identity" if scale == "link" else FAMILIES[model.family].mean_link or model.link
        ]
        table = self.fit.wald_test(lambda x: link.forward(self.values(design, scale, x))).to_frame()
        estimate, error = jax.jvp(
            link.inverse, (table.estimate.to_numpy(),), (table.std_error.to_numpy(),)
        )
        ends = (link.inverse(table[end].to_numpy()) for end in ("lower", "upper"))
        return pd.DataFrame(
            dict(zip(COLUMNS, map(np.asarray, (estimate, error, table.df, *ends)), strict=True))
        )

    def is_estimable(self, design: Design, scale: str) -> np.ndarray:
        sizes = {role: abs(x.fixed).mean(0) for role, x in self.problem.rows.items()}
        roles = [MEAN] if self.is_linear(scale) else design
        return np.all(
            [
                self.problem.predictors[k].matrix.is_estimable(design[k].fixed, sizes[k])
                for k in roles
            ],
            0,
        )

    def categories(self, scale: str) -> list | None:
        ordinal = self.problem.model.family == "ordinal" and scale == "response"
        return self.problem.response.levels if ordinal else None

    def table(self, design: Design, scale: str) -> np.ndarray:
        """Of shape (rows, categories, columns)."""
        count, width = len(design[MEAN].offset), len(self.categories(scale) or [0])
        found = np.full((count, width, len(COLUMNS)), np.nan)
        known, estimable = has_known_groups(design), self.is_estimable(design, scale)
        for by_draws in (False, True):
            chosen = np.flatnonzero(estimable & (known == by_draws))
            for first in range(0, len(chosen), length := _AT_ONCE * 4 // (_MOST_DRAWS * width)):
                part = _taken(design, rows := chosen[first : first + length])
                if by_draws:
                    own = self.by_draws(functools.partial(self.values, part, scale))
                else:
                    own = self._by_delta_method(part, scale)
                found[rows] = own.to_numpy().reshape(len(rows), width, -1)
        return found

    def differences(
        self, design: Design, scale: str, first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        """As ``table``, for some rows less others."""

        def fn(params: Mapping) -> np.ndarray:
            found = self.values(design, scale, params)
            return found[first] - found[second]

        table = (
            self.by_draws(fn)
            if has_known_groups(design).any()
            else self.fit.wald_test(fn).to_frame()
        )
        one, other = _taken(design, first), _taken(design, second)
        if self.is_linear(scale):  # where a difference may be estimable though its rows are not
            estimable = self.is_estimable(jax.tree.map(np.subtract, one, other), scale)
        else:
            estimable = self.is_estimable(one, scale) & self.is_estimable(other, scale)
        found = table[COLUMNS].to_numpy().reshape(len(first), -1, len(COLUMNS))
        return np.where(estimable[:, None, None], found, np.nan)


def has_known_groups(design: Design) -> np.ndarray:
    codes = [x for rows in design.values() for x in rows.codes]
    return np.max([np.full(len(design[MEAN].offset), -1), *codes], 0) >= 0
