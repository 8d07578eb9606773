"""Wald's test that a function of the params is zero."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.optim.boundaries import Findings
from numpyro_fourier.almond.results.estimates import is_lost, normal_quantile
from numpyro_fourier.almond.results.satterthwaite import Satterthwaite

_REDUNDANT = 0.4  # a power of epsilon: the singular value below which an element repeats others


@dataclass(frozen=True, repr=False, eq=False)
class WaldTest:
    """What :meth:`ALMONDFit.wald_test` returns.

    Attributes:
        statistic: F, which is Wald's chi-squared statistic divided by ``df``.
        df: The number of independent elements that are tested.
        den_df: The denominator's degrees of freedom: Satterthwaite's in a normal model whose
            likelihood is exact. Otherwise they are infinite, and the test is chi-squared.
        p_value: The chance of so large a statistic, if every element is zero.
    """

    statistic: float
    df: int
    den_df: float
    p_value: float
    _elements: np.ndarray  # rows of estimates, standard errors and degrees of freedom

    def __repr__(self) -> str:
        if self.den_df < np.inf:
            found = f"F = {self.statistic:.4g} on {self.df} and {self.den_df:.4g}"
        else:
            found = f"chi-squared = {self.statistic * self.df:.4g} on {self.df}"
        return f"{found} degrees of freedom, p = {self.p_value:.3g}"

    def to_frame(self, prob: float = 0.95) -> Any:
        """Each element by itself: estimate, std_error, lower, upper, z, p_value and df.

        The interval and the two-sided test refer ``z`` to Student's t on ``df``.
        """
        import pandas

        estimate, error, df = self._elements
        reach = error * special.stdtrit(df, special.ndtr(normal_quantile(prob)))
        table = pandas.DataFrame({"estimate": estimate, "std_error": error})
        table["lower"], table["upper"] = estimate - reach, estimate + reach
        table["z"] = table.estimate / table.std_error
        table["p_value"], table["df"] = 2 * special.stdtr(df, -abs(table.z)), df
        return table


def _joint(values: np.ndarray, slopes: np.ndarray, freedom: Satterthwaite) -> tuple:
    errors = np.linalg.norm(slopes, axis=1)
    left, sizes, _ = np.linalg.svd(slopes / errors[:, None], full_matrices=False)
    df = int(np.sum(sizes > epsilon() ** _REDUNDANT))
    squares = float(np.sum((values / errors @ left[:, :df] / sizes[:df]) ** 2))
    den_df = freedom.of_all(np.linalg.svd(slopes, full_matrices=False)[2][:df])
    if den_df == np.inf:
        return squares / df, df, den_df, float(special.chdtrc(df, squares))
    return squares / df, df, den_df, float(special.fdtrc(df, den_df, squares / df))


def wald_test(
    evaluate: Callable[[np.ndarray], np.ndarray],
    found: Findings,
    freedom: Satterthwaite,
    flat: np.ndarray,
) -> tuple[WaldTest, np.ndarray]:
    """The test, and which elements change along the ``flat`` directions or run off.

    ``evaluate`` maps rows of steps in the coordinates to rows of values.
    """
    root, scale = freedom.root, found.analysis.information.scale
    running = np.eye(len(root))[: len(found.infinite)][found.infinite]
    reach = np.linalg.norm(flat * scale, axis=1, keepdims=True)
    # A coordinate that runs off has an enormous error, which must not carry the others away.
    root = np.where(running.any(0)[:, None], 0.0, root)
    steps = epsilon() ** 0.25 * np.vstack([root.T, flat / reach, running])
    rows = evaluate(np.vstack([np.zeros((1, len(root))), steps, -steps]))
    values, slopes = rows[0], np.subtract(*np.split(rows[1:], 2)) / (2 * epsilon() ** 0.25)
    firm, along_flat, off = np.split(slopes, np.cumsum([len(root), len(flat)]))
    lost, errors = is_lost(along_flat * reach, firm), np.linalg.norm(firm, axis=0)
    values, lost = np.where(lost, np.nan, values), lost | off.any(0)
    usable = ~lost & (errors > 0) & np.isfinite(values + errors)
    elements = np.array([values, *np.where(usable, [errors, freedom.of_each(firm.T)], np.nan)])
    # An element that is zero whatever the params, as on the diagonal of differences, tests nothing.
    tested = (values != 0) | (errors != 0) | lost
    if not (tested.any() and usable[tested].all()):
        return WaldTest(np.nan, int(tested.sum()), np.nan, np.nan, elements), lost
    statistic, df, den_df, p_value = _joint(values[tested], firm.T[tested], freedom)
    return WaldTest(statistic, df, den_df, p_value, elements), lost
