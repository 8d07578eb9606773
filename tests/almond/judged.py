"""Fits with their warnings, and what a right one looks like."""

import warnings

import numpy as np

import numpyro_fourier as nf
from tests.almond.models import KEY


def warned(call, *args, **kwargs):
    """A call's result, and the text of its convergence warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = call(*args, **kwargs)
    return result, [str(w.message) for w in caught if issubclass(w.category, nf.ConvergenceWarning)]


def fitted(model, *args, key=KEY, **options):
    """A fit, whose warnings stay in its summary."""
    almond = model if isinstance(model, nf.ALMOND) else nf.ALMOND(model)
    return warned(almond.fit, key, *args, progress_bar=False, **options)[0]


def errors_of(fit):
    return dict(zip(fit.summary.names, fit.summary.standard_errors, strict=True))


def says(summary, *words):
    return any(all(word in message for word in words) for message in summary.messages)


def check_right(params, summary, exact):
    assert summary.converged and not summary.messages, summary.messages
    assert exact.misses(params).max() < 0.1
    errors = np.hstack([exact.errors[name] for name in sorted(exact.errors)])
    np.testing.assert_allclose(summary.standard_errors, errors, rtol=0.05)
    # The floor is for the estimates' own distance from the maximum.
    gap = abs(summary.log_likelihood - exact.log_likelihood)
    assert gap < min(0.1, 4 * summary.log_likelihood_mcse + 0.02)
