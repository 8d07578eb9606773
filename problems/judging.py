"""A fit to one of ``kinds`` held against the maximum of that kind's own likelihood."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import optimize

from problems import kinds

FALSE_BEYOND = 0.045  # nats short, which is 0.3 standard errors
TOLERANCE = 0.03  # of a standard error
_AT_THE_END = 0.005  # nats that may be lost by putting a param at the end of its range
_INSIDE = 1e-7  # by which the search keeps within a range, in typical sizes


class Judgement(NamedTuple):
    faults: list[str]
    errors: np.ndarray  # the relative miss of each standard error that was given
    at_boundary: bool


@functools.cache
def _derivatives(name):
    def loss(x, like, units, *args):
        return -kinds.KINDS[name].log_likelihood(ravel_pytree(like)[1](x * units), *args)

    return jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))


def _names(truth):
    found = []
    for name, x in sorted(truth.items()):
        ticks = [f"[{k}]" for k in range(np.size(x.value))] if np.ndim(x.value) else [""]
        found += ["L[1, 0]"] if name == "L" else [name + tick for tick in ticks]
    return found


@jax.enable_x64(True)
def judge(seed, summary):
    name, args, truth = kinds.draw(seed)
    like = {n: np.asarray(x.value, float) for n, x in truth.items()}

    def flat(part):
        return np.hstack([np.broadcast_to(part(truth[n]), like[n].shape) for n in sorted(truth)])

    units = flat(lambda x: x.unit)
    low, high = (flat(lambda x, k=k: x.range[k]) / units + (1 - 2 * k) * _INSIDE for k in (0, 1))
    gradient, hessian = (
        lambda x, fn=fn: jax.device_get(fn(x, like, units, *args)) for fn in _derivatives(name)
    )

    def finite(x):
        value, slope = gradient(x)
        return (value, slope) if np.isfinite(value + slope.sum()) else (1e10, np.zeros(len(x)))

    rows = [summary.names.index(x) for x in _names(truth)]
    found, errors = (
        np.clip(summary.estimates[rows] / units, low, high),
        summary.standard_errors[rows],
    )
    options = {"bounds": optimize.Bounds(low, high), "options": {"ftol": 1e-14, "gtol": 1e-7}}
    own, true = (
        optimize.minimize(finite, x, jac=True, method="L-BFGS-B", **options)
        for x in (found, flat(lambda x: x.value) / units)
    )
    here, held = finite(found)[0], np.isnan(errors)
    if not summary.converged:
        return Judgement(["not converged"], np.zeros(0), False)
    ends = np.where(found - low < high - found, low, high)
    moved = np.where(held & np.isfinite(ends), ends, found)
    faults = {
        "falsely converged": here - own.fun > FALSE_BEYOND,
        "at a lower maximum": here - own.fun <= FALSE_BEYOND < here - true.fun,
        "wrong likelihood": abs(here + summary.log_likelihood)
        > FALSE_BEYOND + 3 * summary.log_likelihood_mcse,
        "false diagnosis": (held & ~np.isfinite(ends)).any()
        or finite(moved)[0] - here > _AT_THE_END
        or any("singular" in x for x in summary.messages),
        "wrong degrees of freedom": summary.degrees_of_freedom != len(rows),
    }
    # A correlation has no meaning beside a variance of zero, so its row may be empty.
    information = np.nan_to_num(hessian(own.x))[~held][:, ~held]
    exact = np.sqrt(abs(np.linalg.pinv(information).diagonal()))
    misses = abs(errors[~held] / units[~held] / exact - 1)
    return Judgement([x for x, failed in faults.items() if failed], misses, bool(held.any()))
