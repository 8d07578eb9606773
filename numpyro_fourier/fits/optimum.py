"""The penalised optimum for one base, size and smoothness, and its Laplace evidence."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import log_expit

from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.observations import Observations

# A uniform prior on the point mass's probability has this precision in the log odds.
_LOG_ODDS_PRECISION = 3 / np.pi**2
# Candidates are compared at optima that a further step would raise by fewer nats than this.
TOLERANCE = 5e-3
# A base with more parameters than this, a mixture of over eight, can mimic much of the series.
# Newton's steps then creep along the curved ridge between them for hundreds of steps.
MIMICS_SERIES = 24
# Such a fit ends when two steps gain fewer nats than this for each parameter. A typical draw from
# the posterior lies half a nat below the mode for each, so this is a tenth of the noise.
_CREEP = 0.05


@dataclass(frozen=True)
class Optimum:
    """A fitted model. ``factor @ factor.T`` is the Laplace covariance of its parameters."""

    model: Model
    smoothness: float
    log_evidence: float
    factor: np.ndarray
    converged: bool


def has_long_ridge(model: Model) -> bool:
    """Whether the base and the series trade off so freely that the optimum is found roughly."""
    return model.num_freqs > 0 and model.base.size > MIMICS_SERIES


def _coef_precision(model: Model, smoothness: float) -> np.ndarray:
    return np.tile(smoothness * np.arange(1, model.num_freqs + 1) ** 2, 2)


def nominal_precision(model: Model, smoothness: float) -> np.ndarray:
    """The reciprocal of each parameter's prior variance."""
    odds = np.full_like(model.log_odds, _LOG_ODDS_PRECISION)
    coefs = _coef_precision(model, max(smoothness, 1e-8))
    return np.concatenate([coefs, model.base.prior_precision, odds])


def log_prior(model: Model, smoothness: float) -> tuple[float, np.ndarray, np.ndarray]:
    """Minus the penalty plus the hyperpriors, with the gradient and diagonal curvature."""
    pairs = np.concatenate([model.coefs.real, model.coefs.imag])
    precision = _coef_precision(model, smoothness)
    value, gradient, curvature = model.base.log_prior(model.params)
    odds, prob = model.log_odds, np.full_like(model.log_odds, model.point_mass_prob)
    return (
        value - precision @ pairs**2 / 2 + np.sum(log_expit(odds) + log_expit(-odds)),
        np.concatenate([-precision * pairs, gradient, 1 - 2 * prob]),
        np.concatenate([precision, curvature, 2 * prob * (1 - prob)]),
    )


def log_posterior(data: Observations, model: Model, smoothness: float) -> float:
    """The objective, with -inf wherever it cannot be evaluated."""
    with np.errstate(all="ignore"):
        value = data.log_likelihood(model) + log_prior(model, smoothness)[0]
    return value if np.isfinite(value) else -np.inf


def _newton_step(
    curvature: np.ndarray, gradient: np.ndarray, metric: np.ndarray, damping: float
) -> tuple[np.ndarray, float]:
    """Solve for a step, raising the damping until the system is positive definite."""
    while True:
        system = np.array(curvature.T, order="F")  # symmetric, and LAPACK need not copy it again
        system[np.diag_indices(len(metric))] += damping * metric
        try:
            factor = cho_factor(system, lower=True, overwrite_a=True, check_finite=False)
            return cho_solve(factor, gradient, check_finite=False), damping
        except np.linalg.LinAlgError:
            damping = max(4 * damping, 1e-4)


@np.errstate(all="ignore")
def maximise(
    data: Observations,
    model: Model,
    smoothness: float,
    tolerance: float = TOLERANCE,
    max_steps: int = 25,
    creep: float = _CREEP,
) -> Optimum | None:
    """Run damped Newton steps from ``model``. None means that it cannot explain the data."""
    value = log_posterior(data, model, smoothness)
    if value == -np.inf:
        return None
    precision = nominal_precision(model, smoothness)
    damping, converged, last_gain = 0.0, False, np.inf
    expanded = None
    for _ in range(max_steps):
        if model is not expanded:
            expanded, (gradient, hessian) = model, data.derivatives(model)
            _, prior_gradient, prior_curvature = log_prior(model, smoothness)
            gradient, curvature = gradient + prior_gradient, np.diag(prior_curvature) - hessian
            if not np.isfinite(curvature.sum() + gradient.sum()):
                return None
            metric = np.abs(np.diag(hessian)) + precision
        step, damping = _newton_step(curvature, gradient, metric, damping)
        gain = 0.0
        if gradient @ step / 2 > tolerance:
            gain, step, damping = _advance(
                data, model, smoothness, value, curvature, gradient, metric, step, damping
            )
        elif damping > 1e-3:
            damping /= 100
            continue
        if gain <= 0:
            # Newton's method cannot leave an optimum whose roots lie inside the unit circle.
            reflected = model.minimum_phase()
            gain = (
                log_posterior(data, reflected, smoothness) - value if reflected is not model else 0
            )
            if gain <= tolerance:
                converged = True
                break
            model = reflected
        else:
            model = model.moved(step)
        value += gain
        if has_long_ridge(model) and last_gain + gain < creep * len(precision):
            converged = True
            break
        last_gain = gain

    # The Hessian will not do for Laplace's method. Along the curved ridge where the base and the
    # series trade off, it can be nearly singular, which would pass for evidence.
    root = np.sqrt(precision)
    whitened = data.information(model) / np.outer(root, root)
    if not np.isfinite(whitened).all():
        return None
    information, axes = np.linalg.eigh(whitened)
    information = np.maximum(information, 0.0)
    others = precision[2 * model.num_freqs :]
    occam = np.log(2 * np.pi / others).sum() / 2 - np.log1p(information).sum() / 2
    factor = axes / np.sqrt(1 + information) / root[:, None]
    return Optimum(model, smoothness, value + occam + model.base.log_prior_odds, factor, converged)


def _advance(
    data: Observations,
    model: Model,
    smoothness: float,
    value: float,
    curvature: np.ndarray,
    gradient: np.ndarray,
    metric: np.ndarray,
    step: np.ndarray,
    damping: float,
) -> tuple[float, np.ndarray, float]:
    """Damp a step until it gains. Returns the gain, the step and the next damping."""
    for _ in range(12):
        gain = log_posterior(data, model.moved(step), smoothness) - value
        promised = gradient @ step - step @ curvature @ step / 2
        if gain > 0.05 * promised:
            if gain > 0.6 * promised:
                damping = damping / 8 if damping > 1e-6 else 0.0
            return gain, step, damping
        step, damping = _newton_step(curvature, gradient, metric, max(5 * damping, 1e-4))
    return 0.0, step, 0.0
