"""All that changes during a fit."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.backend import Array, Flag, namespace, put
from numpyro_fourier.almond.mcmc.chains import Tuning
from numpyro_fourier.almond.model.params import ParamSpace
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.model.structure import Structure

_PER_DOUBLING = 32
_HISTORY_LENGTH = 27 * _PER_DOUBLING  # enough for 2^31 steps


class History(NamedTuple):
    """One row for each recorded step. A row whose ``step`` is 0 is unused."""

    step: Array
    loss: Array
    acceptance_rate: Array
    step_size: Array
    chain_length: Array
    iterates: Array
    params: Array

    def with_row(self, record: "History", ok: Flag) -> "History":
        """Record each of the first 64 steps, then 32 for every doubling of the count.

        Steps that share a row overwrite each other, so the latest is always there.
        """
        xp, step = namespace(self.step), record.step - 1
        coarseness = (step >= 2 ** np.arange(6, 31, dtype=np.int32)).sum()
        row = _PER_DOUBLING * coarseness + (step >> coarseness)
        return jax.tree.map(lambda x, y: put(x, row, xp.where(ok, y, x[row])), self, record)


def new_history(num_params: int) -> History:
    counts, numbers = np.zeros(_HISTORY_LENGTH, np.int32), np.zeros(_HISTORY_LENGTH)
    vectors = np.zeros((_HISTORY_LENGTH, num_params))
    return History(counts, numbers, numbers, numbers, counts, vectors, vectors)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ALMONDState:
    """The state of a fit: a pytree, enough by itself to resume.

    ``step`` counts the steps taken. The other fields are internal, and may change.
    """

    step: Array
    key: Array
    theta: Array  # the latest iterate, in unconstrained space
    average: Array  # the estimate, in that space
    free: Array  # which of its coordinates are not held fixed
    strengths: Array  # as in `Programs`
    space: ParamSpace
    optim_state: Any
    position: Array  # (chains, units, dim)
    tuning: Tuning
    next_refresh: Array
    order: Array  # the shuffled rows from which minibatches are taken in turn
    cursor: Array
    structure: Structure
    fingerprint: Array  # of the data that the structure was found for
    recent: Array  # that of the last update's data, and how many updates running it changed
    history: History
    data_shapes: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})


def as_dtype(tree: Any, dtype: Any) -> Any:
    """Host arrays with every float32 or float64 one in ``dtype``, and every integer in 32 bits."""

    def cast(x: Any) -> Any:
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        x = np.asarray(x)
        if x.dtype in (np.float32, np.float64):
            return x.astype(dtype, copy=False)
        return x.astype(np.int32) if x.dtype == np.int64 else x

    return jax.tree.map(cast, tree)


class ALMONDRunResult(NamedTuple):
    """What :meth:`ALMOND.run` returns, in the order of NumPyro's ``SVIRunResult``.

    Attributes:
        params: The estimates, in constrained space.
        state: The state, from which the fit can go on.
        losses: For each step, the negative log joint density averaged over the chains. It is
            not the marginal likelihood, and need not fall. For a step of :meth:`ALMOND.fit` on a
            computed likelihood, it is minus the penalised log-likelihood, up to a constant.
    """

    params: Params
    state: ALMONDState
    losses: jax.Array


class ConvergenceWarning(UserWarning):
    """A result that should not be trusted as it stands. The message says what to do."""


class Interrupted(KeyboardInterrupt):
    """Raised by :meth:`ALMOND.fit` and ``run`` on Ctrl-C. ``result`` holds the fit so far."""

    def __init__(self, result: ALMONDRunResult) -> None:
        super().__init__(
            f"Interrupted after step {int(result.state.step)}. This exception's .result holds the "
            "fit so far; pass its state as init_state to go on."
        )
        self.result = result

    def __reduce__(self) -> tuple:
        return Interrupted, (self.result,)


class Diverged(FloatingPointError):
    """Raised when a step is not finite. ``result`` is the last good fit."""

    def __init__(self, message: str, result: ALMONDRunResult) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple:
        return Diverged, (str(self), self.result)


def state_of(result: Any) -> ALMONDState:
    state = getattr(result, "state", result)
    if not isinstance(state, ALMONDState):
        raise TypeError(
            f"Expected what ALMOND.run returns, or a state, not {type(result).__name__}."
        )
    return state
