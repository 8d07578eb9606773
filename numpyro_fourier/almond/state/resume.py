"""Going on from a state, with the same data or others, inside ``jit`` or outside."""

import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond import backend
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.model.arguments import Call, fingerprint, same_data
from numpyro_fourier.almond.model.description import describe
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.state import sharding, start
from numpyro_fourier.almond.state.state import ALMONDState, ConvergenceWarning, as_dtype

_CHANGES = 5  # updates running with other data, which mean a loop over batches


def joint_of(call: Call, state: ALMONDState) -> Joint:
    if not isinstance(state, ALMONDState):
        raise TypeError(f"Expected a state, not {type(state).__name__}. Pass result.state.")
    start.check_fits(state, sites := describe(call))
    return Joint.of(Programs.of(call, sites, state.space), state.structure, state.strengths)


def is_own(call: Call, state: ALMONDState) -> backend.Array:
    """Whether these are the data for which the state's structure and chains were made."""
    if isinstance(state.fingerprint, np.ndarray) and not call.is_traced:
        return same_data(fingerprint(call), state.fingerprint)
    return same_data(fingerprint(call, on_device=True), state.fingerprint)


def to_host(state: ALMONDState) -> ALMONDState:
    return as_dtype(sharding.local(state), float)


def to_device(state: ALMONDState, call: Call) -> ALMONDState:
    dtype = jnp.result_type(float)
    if isinstance(state.theta, np.ndarray) or state.theta.dtype != dtype:
        state = as_dtype(sharding.local(state), dtype)
    return sharding.place(state, call)


def on_host(call: Call, state: ALMONDState) -> tuple[Joint, ALMONDState]:
    """The joint and the state on the host, with the structure found again if the data are new."""
    state = to_host(state)
    joint = joint_of(call, state)
    joint.programs.start_compiling()
    return (joint, state) if is_own(call, state) else start.for_new_data(joint.programs, state)


def on_device(call: Call, state: ALMONDState) -> tuple[Joint, ALMONDState]:
    joint, own = joint_of(call, state), is_own(call, state)
    if isinstance(own, jax.core.Tracer) or isinstance(state.theta, jax.core.Tracer):
        # Under jit nothing can be probed. Moving all units as one is right for any data.
        together = ~own if joint.sites.latents else None
        return replace(joint, together=together), jax.tree.map(jnp.asarray, state)
    if not own:
        with backend.on_host(backend.is_double()):
            state = on_host(call, state)[1]
    state = to_device(state, call)
    return joint_of(call, state), state


def loss(joint: Joint, state: ALMONDState) -> jax.Array:
    found = -joint.evaluate(state.theta, state.position).total.mean()
    if joint.together is None:
        return found
    warn_if(
        joint.together,
        "These are not the data of the state's chains, so the loss is NaN. Call evaluate outside "
        "jit, or use log_marginal_likelihood.",
    )
    return jnp.where(joint.together, jnp.nan, found)


def watch_for_batches(call: Call, recent: jax.Array) -> jax.Array:
    """Warn of a loop that hands each update another batch, as is usual with SVI."""
    checksum = fingerprint(call, on_device=True)[0]
    changes = jnp.where(checksum == recent[0], 0, recent[1] + 1)
    warn_if(
        changes == _CHANGES,
        "Each update is getting different data, so the chains belong to other rows and the fit "
        "will be biased. Pass the whole data every time, and give the plate a subsample_size.",
    )
    return jnp.stack([checksum, changes])


def warn_if(condition: backend.AnyArray, message: str) -> None:
    def warn(condition: np.ndarray) -> None:
        if condition.any():  # under vmap, both branches of a cond run
            warnings.warn(message, ConvergenceWarning, stacklevel=1)

    jax.lax.cond(condition, lambda: jax.debug.callback(warn, condition), lambda: None)
