"""All that changes during a fit."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from numpyro_fourier.almond.chains import Tuning
from numpyro_fourier.almond.layout import Layout
from numpyro_fourier.almond.sites import Params

_PER_DOUBLING = 32
HISTORY_LENGTH = 27 * _PER_DOUBLING  # enough for 2^31 steps


class History(NamedTuple):
    """One row for each recorded step. A row whose ``step`` is 0 is unused."""

    step: jax.Array
    loss: jax.Array
    acceptance_rate: jax.Array
    step_size: jax.Array
    chain_length: jax.Array
    iterates: jax.Array
    params: jax.Array


def history_row(step: jax.Array) -> jax.Array:
    """Where a step is recorded: each of the first 64, then 32 for every doubling of the count.

    Steps that share a row overwrite each other, so the latest is always there.
    """
    coarseness = jnp.maximum(0, 26 - jax.lax.clz(step))
    return _PER_DOUBLING * coarseness + (step >> coarseness)


def new_history(num_params: int) -> History:
    counts, numbers = jnp.zeros(HISTORY_LENGTH, jnp.int32), jnp.zeros(HISTORY_LENGTH)
    vectors = jnp.zeros((HISTORY_LENGTH, num_params))
    return History(counts, numbers, numbers, numbers, counts, vectors, vectors)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ALMONDState:
    """The state of a fit: a pytree, enough by itself to resume.

    ``step`` counts the steps taken. The other fields are internal, and may change.
    """

    step: jax.Array
    key: jax.Array
    theta: Params  # the latest iterate, in unconstrained space
    average: Params  # the estimate, in that space
    constraints: Params
    optim_state: Any
    position: jax.Array  # (chains, units, dim)
    tuning: Tuning
    next_refresh: jax.Array
    order: jax.Array  # the shuffled rows from which minibatches are taken in turn
    cursor: jax.Array
    layout: Layout
    fingerprint: jax.Array  # of the data that the layout was found for
    recent: jax.Array  # that of the last update's data, and how many updates running it changed
    history: History
    small: tuple[str, ...] = field(metadata={"static": True})
    data_shapes: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})


class ALMONDRunResult(NamedTuple):
    """What :meth:`ALMOND.run` returns, in the order of NumPyro's ``SVIRunResult``.

    Attributes:
        params: The estimates, in constrained space.
        state: The state, from which the fit can go on.
        losses: For each step, the negative log joint density averaged over the chains. It is
            not the marginal likelihood, and need not fall.
    """

    params: Params
    state: ALMONDState
    losses: jax.Array


class ConvergenceWarning(UserWarning):
    """A result that should not be trusted as it stands. The message says what to do."""


class Interrupted(KeyboardInterrupt):
    """Raised by :meth:`ALMOND.run` on Ctrl-C. ``result`` holds the fit so far."""

    def __init__(self, result: ALMONDRunResult) -> None:
        super().__init__(
            f"Interrupted after step {int(result.state.step)}. This exception's .result holds the "
            "fit so far; pass its state to run as init_state to go on."
        )
        self.result = result


class Diverged(FloatingPointError):
    """Raised by :meth:`ALMOND.run` when a step is not finite. ``result`` is the last good fit."""

    def __init__(self, message: str, result: ALMONDRunResult) -> None:
        super().__init__(message)
        self.result = result
