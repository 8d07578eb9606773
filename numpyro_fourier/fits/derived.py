"""The uncertainty in a function of a fitted distribution, by the delta method."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtri

from numpyro_fourier.fits.bases import Frame
from numpyro_fourier.fits.draws import shares
from numpyro_fourier.fits.inputs import warn
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.optimum import Optimum
from numpyro_fourier.threads import one_blas_thread

# The candidates are resampled to this many equal shares, since each costs a call per parameter.
_SHARES = 20
# Slopes are differences over this many standard errors: far above rounding error in float64.
_STEP = 1e-3
# A value is followed to these multiples of the interval's reach, and interpolated between them.
_STOPS = np.linspace(-1.5, 1.5, 7)
# The stops reach at least as far as this many standard errors would need, however low `prob` is.
_MIN_REACH = 2.0
# Quantiles of each candidate's values, from which those of their mixture are read.
_LEVELS = 4000


class Derived(NamedTuple):
    """A function of the distribution, with its standard error and its interval."""

    estimate: np.ndarray
    standard_error: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def _evaluator(fn: Callable[..., Any]) -> Callable[[Model], np.ndarray]:
    """``fn`` of a model's distribution, compiled once for each kind of base if JAX can trace it."""
    compiled = jax.jit(lambda distribution: fn(distribution))

    def evaluate(model: Model) -> np.ndarray:
        nonlocal compiled
        distribution = model.to_numpyro(np.dtype(np.float64))
        try:
            value = compiled(distribution)
        except jax.errors.JAXTypeError:  # written in NumPy
            compiled, value = fn, fn(distribution)  # type: ignore[assignment]
        try:
            if value is not None:
                return np.asarray(value, float)
        except (TypeError, ValueError):
            pass
        raise TypeError(f"`fn` must return a number or an array; got {type(value).__name__}.")

    return evaluate


def _resampled(fits: list[Optimum]) -> list[tuple[Optimum, float]]:
    """Some candidates, with weights in proportion to their evidence."""
    counts = np.bincount(shares(fits, _SHARES))
    return [(fits[i], counts[i] / _SHARES) for i in np.flatnonzero(counts)]


def _placed(model: Model, shift: float, log_stretch: float) -> Model:
    """The model of ``(e + shift) * exp(log_stretch)``. Only real support is ever shifted."""
    frame, support = model.base.frame, model.base.support
    if support.kind == "real":
        stretch = np.exp(log_stretch)
        frame = Frame((frame.centre + shift) * stretch, frame.spread * stretch)
    else:
        frame = Frame(frame.centre + support.side * log_stretch, frame.spread)
    return replace(model, base=replace(model.base, frame=frame))


def _follow(
    value_at: Callable[[np.ndarray], np.ndarray], size: int, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For a function of standard normal errors: each value's slopes, and its path up the steepest.

    A path stays within the function's range, as a probability's must, where a line would not.
    """
    here = value_at(np.zeros(size))
    slopes = np.array([value_at(step) - here for step in _STEP * np.eye(size)]).T / _STEP
    paths = np.tile(here, (len(stops), 1))
    for j, length in enumerate(np.linalg.norm(slopes, axis=1)):
        if 0 < length < np.inf:
            paths[:, j] = [value_at(x * slopes[j] / length)[j] if x else here[j] for x in stops]
    return slopes, paths


@one_blas_thread()
@np.errstate(all="ignore")
def derive(
    fn: Callable[..., Any], fits: list[Optimum], coef_axes: np.ndarray, prob: float
) -> Derived:
    """The value at the first fit, with its error over all. ``coef_axes`` is ``Profile.axes``."""
    if not callable(fn):
        raise TypeError(
            "`fn` must be a function of the distribution, such as `lambda prior: prior.mean`; "
            f"got {type(fn).__name__}."
        )
    evaluate, leader = _evaluator(fn), fits[0].model
    # Only the first fit is estimated together with the coefficients of covariates.
    chosen = [(fits[0], 1.0)] if len(coef_axes) else _resampled(fits)
    # At one length, the series of a base all share a compiled program.
    length = max(model.num_freqs for model in [leader, *(fit.model for fit, _ in chosen)])
    stops = max(ndtri((1 + prob) / 2), _MIN_REACH) * _STOPS
    normal = ndtri((np.arange(_LEVELS) + 0.5) / _LEVELS)

    def value_at(fit: Optimum, z: np.ndarray) -> np.ndarray:
        """The first errors are the shape's, given b and g, and the rest are those of b and g."""
        own, rest = np.split(z, [len(fit.factor)])
        model = fit.model.moved(fit.factor @ own)
        if len(rest):
            move = rest @ coef_axes
            model = _placed(model.moved(move[2:]), move[0], move[1])
        return evaluate(model.resized(length)).ravel()

    with jax.enable_x64(True):
        estimate = evaluate(leader.resized(length))
        shape, estimate = estimate.shape, estimate.ravel()
        variance, values = np.zeros_like(estimate), []
        for fit, weight in chosen:
            size = len(fit.factor) + len(coef_axes)
            slopes, paths = _follow(partial(value_at, fit), size, stops)
            variance += weight * ((slopes**2).sum(axis=1) + (paths[stops == 0][0] - estimate) ** 2)
            values.append([np.interp(normal, stops, path) for path in paths.T])

    weights = np.repeat([weight for _, weight in chosen], _LEVELS)
    tails = [(1 - prob) / 2, (1 + prob) / 2]
    lower, upper = np.quantile(np.hstack(values), tails, 1, method="inverted_cdf", weights=weights)
    found = estimate, np.sqrt(variance), np.minimum(lower, estimate), np.maximum(upper, estimate)
    if not np.isfinite(np.array(found)).all():
        warn(
            "`fn` is not finite for some priors that fit the data, so neither is its error or its "
            "interval. If it is a moment, the data may not bound the tails: use quantiles."
        )
    return Derived(*(x.reshape(shape)[()] for x in found))
