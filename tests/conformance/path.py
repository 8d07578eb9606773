"""The path that every case takes, from the fit to a file and back, and what it must find."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from scipy import stats

import numpyro_fourier as nf
from problems.exact import Exact

KEY = jax.random.key(0)
NUM_SAMPLES = 250


class Case(NamedTuple):
    model: Callable
    args: tuple
    exact: Exact


class Outcome(NamedTuple):
    almond: nf.ALMOND
    result: nf.ALMONDRunResult
    summary: nf.Summary
    draws: dict  # by chain, then draw
    idata: Any


def published(problem):
    exact = Exact(problem.estimates, problem.errors, problem.log_likelihood)
    return Case(problem.model, problem.args, exact)


def total(exacts):
    """The answer for independent models with distinct params."""
    return Exact(
        {name: x for exact in exacts for name, x in exact.estimates.items()},
        {name: x for exact in exacts for name, x in exact.errors.items()},
        sum(exact.log_likelihood for exact in exacts),
    )


def together(*cases):
    """Several cases as one model, which compiles sooner than they would apart."""

    def model(*arguments):
        for case, args in zip(cases, arguments, strict=True):
            case.model(*args)

    return Case(model, tuple(case.args for case in cases), total([case.exact for case in cases]))


def mean_of(name, x, variance, weight=1):
    """The answer for the mean of independent normal data, each counted ``weight`` times."""
    log_likelihood = weight * stats.norm.logpdf(x, np.mean(x), np.sqrt(variance)).sum()
    error = np.sqrt(variance / weight / np.size(x))
    return Exact({name: np.mean(x)}, {name: error}, log_likelihood)


def naming(*names):
    """A pattern for a message that names one of these sites or arguments."""
    return f"['`]({'|'.join(names)})['`]"


def quietly():
    return warnings.catch_warnings(action="error", category=nf.ConvergenceWarning)


def flat(values):
    return np.hstack([[], *(np.ravel(values[name]) for name in sorted(values))])


def check(params, summary, exact, unchecked=()):
    """An exact error of NaN marks an element that is fixed, or at a boundary.

    ``unchecked`` lists the places in ``summary.names`` of errors that the caller checks itself.
    """
    assert summary.converged, summary.messages
    assert sorted(params) == sorted(exact.estimates)
    estimates, errors = flat(exact.estimates), flat(exact.errors)
    free = np.isfinite(errors)
    assert len(summary.names) == len(estimates)
    for found in (flat(params), summary.estimates):
        np.testing.assert_allclose(((found - estimates) / errors)[free], 0, atol=0.1)
    others = np.delete(np.arange(len(errors)), list(unchecked))
    np.testing.assert_allclose(summary.standard_errors[others], errors[others], rtol=0.05)
    low, high = summary.intervals[free].T
    assert np.all((low < estimates[free]) & (estimates[free] < high))
    np.testing.assert_allclose(summary.log_likelihood, exact.log_likelihood, rtol=0, atol=0.1)


def one_call(case, unchecked=()):
    with quietly():
        fit = nf.ALMOND(case.model).fit(KEY, *case.args, progress_bar=False)
    assert fit.converged
    check(fit.params, fit.summary, case.exact, unchecked)
    return fit


def whole_path(case, *, steps=1000, expect=None, **kwargs):
    """Fit, summarise, draw, export, save and load. ``expect`` is in the only warning allowed."""
    almond, args = nf.ALMOND(case.model), case.args
    with quietly():
        if expect:
            warnings.filterwarnings("ignore", f"(?s).*{expect}", nf.ConvergenceWarning)
        result = almond.run(KEY, steps, *args, progress_bar=False, **kwargs)
        # From here on the keywords come in the opposite order, which must not matter.
        kwargs = dict(reversed(kwargs.items()))
        summary = almond.summary(KEY, result, *args, **kwargs)
        check(result.params, summary, case.exact)
        assert not expect or expect in " ".join(summary.messages)

        options = {"num_samples": NUM_SAMPLES, "init_state": result.state}
        draws = almond.sample_posterior(
            KEY, result.params, *args, group_by_chain=True, **options, **kwargs
        )
        idata = nf.to_arviz(almond, result, *args, num_samples=NUM_SAMPLES, **kwargs)
    for name, value in draws.items():
        assert value.shape[1] == NUM_SAMPLES and np.isfinite(value).all(), name
        if hasattr(idata, "posterior"):
            assert idata.posterior[name.replace("/", ".")].shape == value.shape
    for name, value in result.params.items():
        np.testing.assert_allclose(idata.constant_data[name.replace("/", ".")], value, 1e-5, 1e-6)

    with tempfile.TemporaryDirectory() as folder:
        almond.save(Path(folder) / "fit.npz", result.state)
        loaded = almond.load(Path(folder) / "fit.npz", *args, **kwargs)
    assert loaded.step == steps
    resumed, straight = (
        almond.run(KEY, 5, *args, init_state=state, progress_bar=False, **kwargs)
        for state in (loaded, result.state)
    )
    np.testing.assert_array_equal(flat(resumed.params), flat(straight.params))
    np.testing.assert_array_equal(resumed.losses, straight.losses)
    return Outcome(almond, result, summary, draws, idata)


def check_means(draws, mean, sd):
    """That draws, by chain and then draw, have this mean, to five Monte Carlo errors."""
    draws = np.asarray(draws, float)
    count = draws.shape[0] * draws.shape[1]
    with np.errstate(all="ignore"):
        size = effective_sample_size(draws)
    size = np.where(size > 0, np.minimum(size, count), count)
    assert size.min() > 50
    # The second term allows for rare events, whose counts are not normal.
    allowed = 5 * sd / np.sqrt(size) + 5 / count
    np.testing.assert_array_less(np.abs(draws.mean((0, 1)) - mean), allowed)
