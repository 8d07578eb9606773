"""Comparing fits to the same data."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from numpyro_fourier.almond import backend
from numpyro_fourier.almond.model import checks
from numpyro_fourier.almond.model.arguments import same_data, whole
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.results import refits, values
from numpyro_fourier.almond.results.fitted import ALMONDFit, unwrapped
from numpyro_fourier.almond.results.warning import warn

_DEFAULT_REPLICATES = 99
# Besag and Clifford's rule: once this many replicates reach the statistic, more cannot make the
# p-value small.
_ENOUGH = 10
_EDGE = 60.0  # in unconstrained space, beyond which a param is held on its boundary
_NESTED = 0.1  # nats by which the null may fit better, beyond the noise


class LikelihoodRatioTest(NamedTuple):
    """What :func:`likelihood_ratio_test` returns.

    Attributes:
        statistic: Twice the gain in log-likelihood.
        df: The difference in degrees of freedom.
        p_value: The chance of so large a statistic under the null. NaN if no replicate converged.
        replicates: The statistics of the bootstrap, or none if the test was chi-squared.
    """

    statistic: float
    df: float
    p_value: float
    replicates: np.ndarray

    def __repr__(self) -> str:
        simulated = len(self.replicates) or math.isnan(self.p_value)
        method = f"bootstrap of {len(self.replicates)}" if simulated else "chi-squared"
        return (
            f"likelihood ratio {self.statistic:.2f} on {self.df:.3g} degrees of freedom, "
            f"p = {self.p_value:.3g} ({method})"
        )


def _data(fit: ALMONDFit) -> Params:
    with backend.on_host(fit._double):
        return values.layout(fit._chains).data


def _observations(fit: ALMONDFit) -> tuple[np.ndarray, np.ndarray, float]:
    """The numbers that a fit's likelihood is for, in order of size, and how often each counts.

    Last comes how many observations they make.
    """
    programs, found = fit._programs, [np.zeros((3, 0))]
    with backend.on_host(fit._double):
        scales = checks.scales(Probe(programs, fit._chains.theta))
        data, shares = values.layout(fit._chains)
    for site in programs.sites.of_kind("observed"):
        x, share = data[site.name], shares[site.name]
        counts = np.broadcast_to(scales.get(site.name, 1.0), site.shape)
        counts = counts.reshape(site.shape + (1,) * max(0, x.ndim - len(site.shape)))
        columns = np.broadcast_arrays(x, counts * (share > 0), counts * share)
        found.append(np.array(columns, float).reshape(3, -1))
    if len(found) == 1:  # the data enter by factors alone, so the largest argument stands for them
        arrays = [backend.fetched(x).ravel() for _, x in programs.call.named_arrays()]
        largest = max(arrays, key=len, default=np.zeros(1))
        found.append(np.array(np.broadcast_arrays(largest, 1.0, 1.0)))
    numbers, counts, sizes = np.hstack(found)
    distinct, places = np.unique(numbers[counts > 0].astype(np.float32), return_inverse=True)
    return distinct, np.bincount(places, counts[counts > 0]), float(sizes.sum())


def _are_reordered_alike(*fits: ALMONDFit) -> bool:
    """Whether outcomes that come in another order have taken the rest of their rows with them.

    Two sets of binary outcomes often have the same number of ones, and differ only in that.
    """
    data = [list(_data(fit).values()) for fit in fits]
    if any(len(x) != 1 or not x[0].ndim or x[0].shape != data[0][0].shape for x in data):
        return True
    (a,), (b,) = data
    if np.array_equal(a.astype(np.float32), b.astype(np.float32), equal_nan=True):
        return True
    first, second = (dict(fit._programs.call.named_arrays()) for fit in fits)
    shared = [
        (x, second[name])
        for name, x in first.items()
        if x.shape[:1] == a.shape[:1] and name in second and second[name].shape == x.shape
    ]
    tables = (
        np.hstack([backend.fetched(x).astype(np.float32).reshape(len(a), -1) for x in columns])
        for columns in zip((a, b), *shared, strict=True)
    )
    one, other = (x[np.lexsort(x.T)] for x in tables)
    return np.array_equal(one, other, equal_nan=True)


def _check_restrictions(fits: Mapping[str, ALMONDFit], same_design: bool) -> None:
    """A restricted likelihood is that of the data's residuals from its own fixed effects."""
    (first, one), *others = fits.items()
    for name, other in others:
        sizes = [sum(np.size(x.params[n]) for n in x.summary.integrated_out) for x in (one, other)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"'{first}' and '{name}' integrate out different params, as a fit by REML and one "
                "by maximum likelihood do, so their likelihoods cannot be compared. Fit both "
                "without integrate_out."
            )
        alike = one.summary.integrated_out == other.summary.integrated_out
        fingerprints = (x.result.state.fingerprint for x in (one, other))
        if sizes[0] and not (same_design or (alike and same_data(*fingerprints))):
            warn(
                f"'{first}' and '{name}' are fits by REML to different arguments. They can be "
                "compared only if their fixed effects have the same design matrix."
            )


def _common_size(given: Mapping[str, Any], what: str) -> float:
    """The number of observations, after checking that all the fits have the same ones."""
    fits = {name: unwrapped(fit, name) for name, fit in given.items()}
    # Fits from formulas know which rows they dropped, and what their fixed effects are.
    from_formulas = [(name, x) for name, x in given.items() if x is not fits[name]]
    for (first, one), (name, other) in itertools.pairwise(from_formulas):
        if reason := one._unlike(other):
            raise ValueError(f"'{first}' and '{name}' cannot be compared, because {reason}")
    _check_restrictions(fits, len(from_formulas) == len(fits))
    (first, expected), *others = ((name, _observations(fit)) for name, fit in fits.items())
    for name, found in others:
        same = np.array_equal(found[0], expected[0]) and np.allclose(found[1], expected[1])
        if not (same and _are_reordered_alike(fits[first], fits[name])):
            raise ValueError(
                f"'{first}' and '{name}' were fitted to different data, so their likelihoods "
                "cannot be compared. Fit both to the same rows, on the same scale."
            )
    for fit in fits.values():
        fit._warn_if_unfinished(what)
    return expected[2]


def _freedom(fit: ALMONDFit) -> float:
    return math.nan if fit.summary.degrees_of_freedom is None else fit.summary.degrees_of_freedom


def compare(fits: Mapping[str, Any]) -> Any:
    """A pandas table of fits to the same data, with the best by AIC first.

    Each is the result of ``ALMOND.fit`` or ``fit_mixed``.
    The columns are log_likelihood, mcse, df, aic and bic. BIC counts observations, as lme4 does.
    """
    import pandas

    if not isinstance(fits, Mapping) or not fits:
        raise TypeError('Pass the fits by name, as in compare({"normal": a, "flexible": b}).')
    size = _common_size(fits, "the comparison")
    rows = [
        (x.summary.log_likelihood, x.summary.log_likelihood_mcse, _freedom(x))
        for x in map(unwrapped, fits.values(), fits)
    ]
    table = pandas.DataFrame(rows, list(fits), ["log_likelihood", "mcse", "df"])
    table["aic"] = 2 * table.df - 2 * table.log_likelihood
    table["bic"] = math.log(size) * table.df - 2 * table.log_likelihood
    return table.sort_values("aic", kind="stable")


def _is_regular(null: ALMONDFit, fit: ALMONDFit) -> bool:
    """Whether the null lies inside the larger model, where the statistic is chi-squared."""
    for each in (null, fit):
        solution = each._analysis.solution
        if each._analysis.penalties or solution.boundary.any() or solution.singular.any():
            return False
    if (abs(null._chains.theta[~null.result.state.free]) > _EDGE).any():
        return False
    sizes = [
        sum(
            math.prod(s.shape + s.event)
            for s in x._programs.sites.latents + x._programs.sites.discrete
        )
        for x in (null, fit)
    ]

    def vanishing(each: ALMONDFit) -> int:
        """How many params have zero as their limit, as scales and weights do."""
        space, (basis, bounded, _) = each._programs.space, each._analysis.directions
        with backend.on_host(True):
            far = space.entries(each._chains.theta - 2 * _EDGE * basis.T[: len(bounded)])[0]
        gone = (abs(far[:, each._entries.places]) < 1e-20) & each._entries.reads.T
        return int((gone.any(1) & bounded).sum())

    same = (
        null._programs.space.sites == fit._programs.space.sites
    )  # so that the null holds some fixed
    return sizes[0] == sizes[1] and (same or vanishing(null) == vanishing(fit))


def _renamed(data: Params, wanted: Params) -> Params:
    """Simulated data under the other model's names for its observed sites."""
    if data.keys() != wanted.keys() and len(data) == len(wanted) == 1:
        data = dict(zip(wanted, data.values(), strict=True))
    if {n: x.shape for n, x in data.items()} != {n: x.shape for n, x in wanted.items()}:
        raise ValueError(
            f"The bootstrap needs both models to have the same observed sites, but they have "
            f"{sorted(data)} and {sorted(wanted)}. Give them the same names and shapes."
        )
    return data


def likelihood_ratio_test(
    rng_key: jax.Array,
    null_fit: Any,
    fit: Any,
    num_replicates: int | None = None,
    *,
    progress_bar: bool = True,
) -> LikelihoodRatioTest:
    """Test a model against a larger one that contains it.

    Args:
        rng_key: A JAX random key.
        null_fit: The fit of the smaller model, by ``ALMOND.fit`` or ``fit_mixed``.
        fit: That of the larger, to the same data.
        num_replicates: Data sets for a parametric bootstrap, each simulated from ``null_fit`` and
            fitted by both models. None uses the chi-squared distribution where that holds. At a
            boundary, such as a variance of zero, or under a penalty, None bootstraps 99 times, and
            stops early once ten replicates have reached the statistic.
        progress_bar: Whether the bootstrap shows one.
    """
    rng = backend.generator(rng_key)
    _common_size({"null_fit": null_fit, "fit": fit}, "the test")
    null_fit, fit = fits = unwrapped(null_fit, "null_fit"), unwrapped(fit, "fit")
    gain, df = (
        fit.summary.log_likelihood - null_fit.summary.log_likelihood,
        _freedom(fit) - _freedom(null_fit),
    )
    noise = 4 * math.hypot(*(x.summary.log_likelihood_mcse for x in fits))
    regular, statistic = _is_regular(*fits), max(2 * gain, 0.0)
    if (regular and not df > 0) or (gain < -_NESTED - noise and not fit._analysis.penalties):
        raise ValueError(
            f"`fit` gains {gain:.2f} nats and {df:.3g} degrees of freedom over `null_fit`, so it "
            "does not contain it. Pass the smaller model first, or use compare for models that are "
            "not nested."
        )
    if regular and num_replicates is None:
        return LikelihoodRatioTest(statistic, df, float(special.chdtrc(df, statistic)), np.zeros(0))

    count = (
        _DEFAULT_REPLICATES if num_replicates is None else whole(num_replicates, "num_replicates")
    )
    found, failed = [], 0
    with backend.on_host(null_fit._double and fit._double):
        null, full = (x._refit() for x in fits)
        if not all(
            np.array_equal(x, full.data[n], equal_nan=True)
            for n, x in _renamed(null.data, full.data).items()
        ):
            raise ValueError(
                "The bootstrap needs the rows of both fits in the same order. Sort them alike."
            )
        full.forget_shapes()
        for data in refits.simulations(null_fit._chains, count, rng, progress_bar):
            small, large = null(data, rng), full(_renamed(data, full.data), rng)
            failed += not (small and large)
            if small and large:
                found.append(max(2 * (large.likelihood.value - small.likelihood.value), 0.0))
            reached = sum(x >= statistic for x in found)
            if num_replicates is None and reached >= _ENOUGH and len(found) >= 2 * _ENOUGH:
                break
    refits.warn_of_failures(failed, failed + len(found), "The test leaves them out.")
    p_value = (1 + reached) / (1 + len(found)) if found else math.nan
    return LikelihoodRatioTest(statistic, df, p_value, np.array(found))
