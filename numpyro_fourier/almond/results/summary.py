"""The table that a statistician reads after a fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from numpyro_fourier.almond.optim import verdict
from numpyro_fourier.almond.optim.boundaries import Findings
from numpyro_fourier.almond.optim.maximum import Maximum, Stop
from numpyro_fourier.almond.results.estimates import Entries, intervals, normal_quantile
from numpyro_fourier.almond.state.state import ALMONDState

_CONSTANT = "constant"  # an entry that its constraint fixes, which the table leaves out


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A fit's estimates and diagnostics. Print it for a table.

    Attributes:
        names: One for each entry of each param, other than Fourier coefficients and networks.
        estimates: Their values.
        standard_errors: From the observed information. NaN for an entry that is fixed, infinite,
            at a boundary or not identified.
        covariance: Of the estimates, in the order of ``names``.
        intervals: 95% Wald intervals, of shape (names, 2). For a positive or bounded param they
            are formed on the log or logit scale.
        log_likelihood: The log marginal likelihood, without any penalty.
        log_likelihood_mcse: Its error: a Monte Carlo standard error, or under quadrature how much
            it changes with fewer nodes.
        degrees_of_freedom: The number of params that the data identify, or with a penalty the
            effective number. None with a large network.
        aic: Akaike's criterion, or None where the degrees of freedom are.
        acceptance_rate: The mean over units, late in the fit.
        min_acceptance_rate: The least over units.
        rhat: The largest split R-hat of any latent at the estimates. NaN on large data if the
            likelihood was computed, since nothing then rests on the chains.
        converged: Whether the estimates are finite and within 0.2 standard errors of a local
            maximum, and the chains are healthy.
        messages: Why not, and why any standard error is missing.
        integration: How the latents were integrated out: "exact", "quadrature", "importance" or
            "langevin".
        integrated_out: The params that had a flat prior. If any did, the log-likelihood is the
            restricted one (REML).
    """

    names: list[str]
    estimates: np.ndarray
    standard_errors: np.ndarray
    covariance: np.ndarray
    intervals: np.ndarray
    log_likelihood: float
    log_likelihood_mcse: float
    degrees_of_freedom: float | None
    aic: float | None
    acceptance_rate: float
    min_acceptance_rate: float
    rhat: float
    converged: bool
    messages: list[str]
    _flags: list[str]
    integration: str = "langevin"
    integrated_out: tuple[str, ...] = ()
    _median_rhat: float = math.nan  # from so few draws, the largest is mostly chance

    @property
    def _method(self) -> str:
        error = self.log_likelihood_mcse
        return {
            "exact": "exact",
            "quadrature": "by quadrature" + f", error {error:.2f}" * (error >= 0.005),
            "importance": f"by importance sampling, Monte Carlo error {error:.2f}",
            "langevin": f"by Langevin chains, Monte Carlo error {error:.2f}",
        }[self.integration]

    def __repr__(self) -> str:
        width = max(map(len, self.names), default=0)
        headings = ("estimate", "std. error", "2.5%", "97.5%")
        lines = [" " * width + "".join(f"{heading:>12}" for heading in headings)] * bool(width)
        columns = (self.names, self.estimates, self.standard_errors, self.intervals, self._flags)
        for name, estimate, error, (low, high), flag in zip(*columns, strict=True):
            rest = f"{flag:>12}" if flag else f"{error:>12.4g}{low:>12.5g}{high:>12.5g}"
            lines += [f"{name:<{width}}{estimate:>12.5g}{rest}"] * (flag != _CONSTANT)
        kind = "restricted " * bool(self.integrated_out)
        lines += ["", f"{kind}log-likelihood {self.log_likelihood:.2f} ({self._method})"]
        if self.aic is not None:
            lines.append(f"AIC {self.aic:.1f} on {self.degrees_of_freedom:.3g} degrees of freedom")
        if self.integration == "langevin":
            lines.append(
                f"acceptance rate {self.acceptance_rate:.2f} "
                f"(least {self.min_acceptance_rate:.2f}), median R-hat {self._median_rhat:.2f}"
            )
        return "\n".join(
            [*lines, f"converged: {'yes' if self.converged else 'NO'}", *self.messages]
        )


def entry_covariance(
    found: Findings, entries: Entries, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The covariance of the entries, and for each that has no error, a word for why."""
    solution, count = found.analysis.solution, entries.reads.shape[1]
    # A weight of a simplex reads every coordinate, and is at the boundary only if it vanishes.
    drawn = abs(entries.jacobian[:, solution.boundary]).max(1, initial=0) > 0.1 * abs(
        entries.values
    )
    causes = {
        _CONSTANT: ~entries.reads.any(1)
        & np.isin(entries.sites, entries.sites[entries.reads.any(1)]),
        "fixed": ~entries.reads.any(1),
        "unbounded": np.full(len(drawn), found.unbounded is not None),
        "infinite": entries.reads[:, found.infinite].any(1),
        "boundary": drawn | ~entries.reads[:, ~solution.boundary].any(1),
        "singular": entries.reads[:, solution.singular].any(1),
    }
    flags = np.select(list(causes.values()), list(causes), "")
    matrix = entries.jacobian @ covariance[:count, :count] @ entries.jacobian.T
    return np.where((flags == "")[:, None] & (flags == ""), matrix, np.nan), flags


def summarise(
    maximum: Maximum,
    entries: Entries,
    covariance: np.ndarray,
    state: ALMONDState,
    more: Sequence[str] = (),
) -> tuple[Summary, list[str]]:
    """The summary, and those of its messages that deserve a warning."""
    found, here, _, mixing, stop = maximum
    analysis, likelihood = found.analysis, here.likelihood
    programs, (basis, bounded, projected) = analysis.marginal.joint.programs, analysis.directions
    matrix, flags = entry_covariance(found, entries, covariance)

    def values(x: np.ndarray) -> np.ndarray:
        theta = here.marginal.theta + x @ basis.T[: len(bounded)]
        return programs.space.entries(theta)[0][:, entries.places]

    block = covariance[: len(bounded), : len(bounded)]
    ends = intervals(values, entries.values, entries.jacobian, block, 0.95, constrained=True)
    # On the log scale, a variance that is weakly known would reach to absurd sizes.
    reach = normal_quantile(0.95) * np.sqrt(matrix.diagonal())
    nearer = np.clip(ends, (entries.values - reach)[:, None], (entries.values + reach)[:, None])
    ends = np.where(entries.reads[:, analysis.vague].any(1)[:, None], nearer, ends)
    freedom = float(analysis.solution.rank)
    if analysis.penalties:
        # In each direction, the penalty's share of the information takes that much of a degree.
        penalty = np.sum([programs.strengths[x.site] * x.matrix for x in analysis.penalties], 0)
        freedom -= np.clip(
            np.linalg.eigvals(analysis.solution.covariance @ penalty).real, 0, 1
        ).sum()
    visited = state.tuning.visits > 0
    acceptance = state.tuning.acceptance[visited] if visited.any() else [math.nan]
    rounding = verdict.rounding_error(here.marginal)
    faults = verdict.faults(found, entries, state, rounding, stop is Stop.OUT_OF_STEPS) + [*more]
    faults += [mixing.complaint] if mixing.complaint else []
    caveats = verdict.caveats(found, entries, stop is not None and not faults)
    caveats += [here.complaint] if here.complaint else []
    summary = Summary(
        entries.names,
        entries.values,
        np.sqrt(matrix.diagonal()),
        matrix,
        np.where((flags == "")[:, None], ends, np.nan),
        likelihood.value,
        math.hypot(likelihood.mcse, rounding),
        None if projected else float(freedom),
        None if projected else float(2 * (freedom - likelihood.value)),
        float(np.mean(acceptance)),
        float(np.min(acceptance)),
        mixing.rhat,
        not faults,
        faults + caveats + verdict.notes(found, entries),
        flags.tolist(),
        here.marginal.integration,
        _median_rhat=mixing.median,
    )
    return summary, faults + caveats
