"""The table that a statistician reads after a fit, and whether to believe it."""

import math
import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from numpyro_fourier.almond.arguments import fingerprint
from numpyro_fourier.almond.evidence import MarginalLikelihood, marginal_likelihood
from numpyro_fourier.almond.information import along
from numpyro_fourier.almond.posterior import Posterior
from numpyro_fourier.almond.state import ALMONDState, ConvergenceWarning
from numpyro_fourier.almond.uncertainty import Uncertainty, constrained_at

TOLERANCE = 0.2  # standard errors that an estimate may still have to go


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A fit's estimates and diagnostics. Print it for a table.

    Attributes:
        names: One for each entry of each param, other than Fourier coefficients and networks.
        estimates: Their values.
        standard_errors: From the observed information. NaN at a boundary or where it is singular.
        covariance: Of the estimates, in the order of ``names``.
        intervals: 95% Wald intervals, of shape (names, 2). For a positive or bounded param they
            are formed on the log or logit scale.
        log_likelihood: The log marginal likelihood, without any penalty.
        log_likelihood_mcse: Its Monte Carlo standard error.
        degrees_of_freedom: The number of params, or with a penalty the effective number. None
            with a large network.
        aic: Akaike's criterion, or None where the degrees of freedom are.
        acceptance_rate: The mean over units, late in the fit.
        min_acceptance_rate: The least over units.
        rhat: The largest R-hat of any latent at the estimates.
        converged: Whether the estimates are within 0.2 standard errors of the maximum, as far as
            the gradient shows, and the chains are healthy.
        messages: Why not, and why any standard error is missing.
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

    def __repr__(self) -> str:
        width = max(map(len, self.names), default=0)
        headings = ("estimate", "std. error", "2.5%", "97.5%")
        lines = [" " * width + "".join(f"{heading:>12}" for heading in headings)] * bool(width)
        columns = (self.names, self.estimates, self.standard_errors, self.intervals, self._flags)
        for name, estimate, error, (low, high), flag in zip(*columns, strict=True):
            rest = f"{flag:>12}" if flag else f"{error:>12.4g}{low:>12.5g}{high:>12.5g}"
            lines.append(f"{name:<{width}}{estimate:>12.5g}{rest}")
        lines += [
            "",
            f"log-likelihood {self.log_likelihood:.2f} "
            f"(Monte Carlo error {self.log_likelihood_mcse:.2f})",
        ]
        if self.aic is not None:
            lines.append(f"AIC {self.aic:.1f} on {self.degrees_of_freedom:.3g} degrees of freedom")
        if not math.isnan(self.acceptance_rate):
            lines.append(
                f"acceptance rate {self.acceptance_rate:.2f} "
                f"(least {self.min_acceptance_rate:.2f}), largest R-hat {self.rhat:.3f}"
            )
        return "\n".join(
            [*lines, f"converged: {'yes' if self.converged else 'NO'}", *self.messages]
        )


def summarise(posterior: Posterior, state: ALMONDState) -> Summary:
    uncertainty = Uncertainty(posterior)
    likelihood = marginal_likelihood(posterior)
    rhat, stuck = posterior.rhat()
    estimates, intervals = _intervals(uncertainty)
    visited = np.asarray(state.tuning.visits) > 0
    acceptance = np.asarray(state.tuning.acceptance)[visited] if visited.any() else [math.nan]
    faults = [*_chain_faults(posterior, state), stuck, _unfinished(uncertainty, int(state.step))]
    if not any(faults):
        faults.append(_trapped(uncertainty, likelihood))
    messages = [fault for fault in faults if fault] + uncertainty.caveats()
    for message in messages:
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    freedom = None if uncertainty.projected else uncertainty.solution.degrees_of_freedom
    flags = np.where(
        uncertainty.boundary, "boundary", np.where(uncertainty.singular, "singular", "")
    )
    return Summary(
        uncertainty.names,
        estimates,
        uncertainty.errors,
        uncertainty.covariance,
        intervals,
        likelihood.value,
        likelihood.mcse,
        freedom,
        None if freedom is None else 2 * (freedom - likelihood.value),
        float(np.mean(acceptance)),
        float(np.min(acceptance)),
        rhat,
        not any(faults),
        messages + uncertainty.notes(),
        flags.tolist(),
    )


def _intervals(uncertainty: Uncertainty) -> tuple[np.ndarray, np.ndarray]:
    posterior, solution = uncertainty.posterior, uncertainty.solution
    if not uncertainty.names:
        return np.zeros(0), np.zeros((0, 2))
    params_at = along(posterior.theta, jnp.asarray(uncertainty.basis[:, : len(solution.boundary)]))

    def value(x: jax.Array) -> jax.Array:
        return constrained_at(posterior.target, params_at(x), uncertainty.sites)

    ends = np.array([0.0, -1.96, 1.96])[:, None]
    found = jax.jit(jax.vmap(value))(ends * np.sqrt(np.diag(solution.covariance)))
    estimates, *mapped = np.asarray(found, float)
    # An entry that depends on several coordinates, as in a simplex, has no such scale of its own.
    alone = ((uncertainty.jacobian != 0).sum(1) == 1) & np.isfinite(uncertainty.errors)
    return estimates, np.where(
        alone, np.sort(mapped, 0), estimates + ends[1:] * uncertainty.errors
    ).T


def _chain_faults(posterior: Posterior, state: ALMONDState) -> list[str]:
    visits, acceptance = np.asarray(state.tuning.visits), np.asarray(state.tuning.acceptance)
    faults = []
    batching = posterior.outline.batching
    if unvisited := int((visits == 0).sum()):
        steps = math.ceil(10 * batching.size / batching.batch_size) if batching else 1000
        faults.append(
            f"{unvisited} of {len(visits)} units were never visited. Run at least {steps} steps, "
            "or raise subsample_size."
        )
    if stuck := int(((visits >= 5) & (acceptance < 0.05)).sum()):
        faults.append(
            f"The chains of {stuck} of {len(visits)} units were stuck during the fit, accepting "
            "under 5% of their moves. Leave the kernel's step_size at None, or lower it."
        )
    same_data = fingerprint(posterior.target.call) == np.asarray(state.fingerprint)
    if same_data and posterior.structure.num_units < len(visits):
        faults.append(
            "At the estimates, latents are coupled that were independent at the start. Fit again "
            "with init_params=result.params."
        )
    return faults


def _unfinished(uncertainty: Uncertainty, step: int) -> str | None:
    solution = uncertainty.solution
    # A network can always fit a little more of the noise.
    allowed_gain = 1 + 4 * any(site.module for site in uncertainty.posterior.outline.params)
    if solution.remaining.max(initial=0) > TOLERANCE:
        worst = uncertainty.jacobian[:, solution.remaining.argmax()] != 0
        reason = (
            f"{uncertainty.listed(worst)} has about {solution.remaining.max():.2g} standard errors "
            "still to go"
        )
    elif solution.saddle:
        reason = "the estimates are not at a maximum"
    elif solution.nuisance_gain > allowed_gain:
        reason = f"the log-likelihood can still rise by about {solution.nuisance_gain:.2g}"
    elif solution.resolution > 0.25:
        return (
            "Convergence cannot be confirmed: the gradient's Monte Carlo error is "
            f"{solution.resolution:.2g} standard errors. Raise num_chains."
        )
    else:
        return None
    return (
        f"The fit has not converged after {step} steps: {reason}. Go on with run(..., "
        "init_state=result.state). If that does not help, start nearer, with init_params, and use "
        "the default optimiser and kernel."
    )


def _trapped(uncertainty: Uncertainty, at_estimate: MarginalLikelihood) -> str | None:
    """Near zero a scale's gradient vanishes whether or not zero is best, so look further out."""
    posterior = uncertainty.posterior
    theta, position = posterior.theta, posterior.position
    for j in np.flatnonzero(uncertainty.solution.boundary)[:4]:
        direction = jnp.asarray(uncertainty.basis[:, j : j + 1])
        origin = float(ravel_pytree(theta)[0] @ direction[:, 0])

        def reach(x: float, direction: jax.Array = direction) -> np.ndarray:
            params = along(theta, direction)(jnp.array([x]))
            return np.asarray(constrained_at(posterior.target, params, uncertainty.sites), float)

        # Inwards is where the param changes faster. A huge scale is at its other boundary.
        sign = 1 if np.abs(reach(1) - reach(0)).max() > np.abs(reach(-1) - reach(0)).max() else -1
        posterior.position = position
        for distance in np.arange(1.0, 16 + abs(origin), 1.5):
            posterior.move_to(along(theta, direction)(jnp.array([sign * distance])))
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                there = marginal_likelihood(posterior, goal=0.1)
            gain = there.value - at_estimate.value
            noise = 3 * math.hypot(there.mcse, at_estimate.mcse)
            if gain > 0.2 + noise:
                name = uncertainty.listed(uncertainty.jacobian[:, j] != 0)
                value = reach(sign * distance)[np.abs(uncertainty.jacobian[:, j]).argmax()]
                return (
                    f"The fit has not converged: {name} is trapped near its boundary, and the "
                    f"likelihood is higher at {value:.3g}. Start it beyond that with init_params."
                )
            if not gain > -1 - noise:
                break
    return None
