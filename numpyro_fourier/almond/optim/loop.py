"""The host's part of a run: stretches of steps, a progress bar, and clean stops."""

import ctypes
import platform
import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from numpyro_fourier.almond import backend, countdown
from numpyro_fourier.almond.backend import Array
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.model import checks
from numpyro_fourier.almond.model.compilation import jitted
from numpyro_fourier.almond.model.params import ParamSpace
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.optim.step import MAX_STEPS_AT_ONCE, Advanced, Settings, advance
from numpyro_fourier.almond.state import sharding
from numpyro_fourier.almond.state.state import (
    ALMONDRunResult,
    ALMONDState,
    Diverged,
    Interrupted,
    as_dtype,
)

# Ctrl-C waits for a stretch to end, but each one begins by copying every chain.
_STRETCH_SECONDS = 0.7
_SHORTEST_STRETCH = 2  # steps, since fresh memory for a million units costs a fifth of one
_MANY_NUMBERS = 2**20  # in the chains, from where a step takes more memory than compiling it did


def take_steps(
    joint: Joint, state: ALMONDState, settings: Settings, count: int, skip_failures: bool
) -> Advanced:
    """On the host if the state is there, and otherwise in one compiled loop."""
    if isinstance(state.theta, np.ndarray):
        return advance(joint, state, count, np.bool_(skip_failures), settings=settings)
    # Accelerators otherwise round float32 matrix products to 10 bits.
    with jax.default_matmul_precision("highest"):
        outermost = (
            not isinstance(state.step + 0, jax.core.Tracer) and not joint.programs.call.is_traced
        )
        compiled = jitted(joint.programs.call.model.cache, advance, outermost, settings=settings)
        return compiled(joint, state, count, skip_failures)


@jax.jit
def _traced_params(space: ParamSpace, theta: jax.Array) -> Params:
    return space.constrain(space.unravel(theta))


def estimates(state: ALMONDState) -> Params:
    if isinstance(state.average, np.ndarray):
        with backend.on_host(True):
            return state.space.params(state.average)
    return _traced_params(state.space, state.average)


class Progress:
    """A fit so far, with its progress bar. Ctrl-C inside its ``with`` raises ``Interrupted``."""

    def __init__(self, shown: bool, total: int | None = None) -> None:
        self.bar = tqdm(total=total, disable=not shown, unit=" steps", desc="compiling")
        self._so_far: tuple[Any, list[np.ndarray]] = None, []
        self._left = countdown.Left()

    def __enter__(self) -> "Progress":
        self._token = countdown.shown.set(None if self.bar.disable else self._left)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.bar.close()
        countdown.shown.reset(self._token)
        if kind is KeyboardInterrupt and self.state is not None:
            raise Interrupted(self.result()) from None

    @property
    def state(self) -> ALMONDState:
        return self._so_far[0]

    @property
    def steps(self) -> int:
        return sum(map(len, self._so_far[1]))

    def phase(self, name: str) -> None:
        if not self.bar.disable and self.bar.desc != name:
            self.bar.set_description_str(name)

    def record(self, state: ALMONDState, losses: Any = ()) -> None:
        # One assignment, so that Ctrl-C cannot part a state from its losses.
        self._so_far = state, [*self._so_far[1], np.asarray(losses, state.theta.dtype)]
        if len(losses):
            self.phase("fitting")
            self.bar.set_postfix_str(f"loss: {np.mean(losses):.4f}{self._left}", refresh=False)
            self.bar.update(len(losses))

    def result(self) -> ALMONDRunResult:
        state, losses = self._so_far
        joined = backend.namespace(state.theta).asarray(np.concatenate(losses))
        return ALMONDRunResult(estimates(state), state, joined)

    def advance(
        self, joint: Joint, settings: Settings, num_steps: int, skip_failures: bool = False
    ) -> None:
        """Take steps, in stretches whose lengths have no effect on the result."""
        done, stretch = 0, 1
        while done < num_steps:
            if self.state.position.size > _MANY_NUMBERS:
                _return_free_memory()
            started, count = time.perf_counter(), min(stretch, num_steps - done)
            out = take_steps(joint, self.state, settings, count, skip_failures)
            losses, done = np.asarray(out.losses)[: int(out.attempts)], done + count
            failed = np.isnan(losses[-1]) and not skip_failures
            self.record(out.state, losses[:-1] if failed else losses)
            if failed:
                raise Diverged(_post_mortem(joint, out.state, out.tried), self.result())
            # Processes must agree on their stretches, so there the clock has no say.
            speed = _STRETCH_SECONDS / (time.perf_counter() - started)
            stretch = 10 if jax.process_count() > 1 else int(count * min(speed, 4))
            stretch = min(max(stretch, _SHORTEST_STRETCH), MAX_STEPS_AT_ONCE)


def _return_free_memory() -> None:
    """glibc keeps what the compiler has freed, in pieces too small for a step's arrays."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _post_mortem(joint: Joint, state: ALMONDState, tried: Array) -> str:
    with backend.on_host(backend.is_double()):
        programs = sharding.local(joint.programs)
        state, tried = as_dtype(sharding.local((replace(state, optim_state=None), tried)), float)
        z = state.structure.packing.unpack(state.position[:1])
        before, after = Probe(programs, state.theta), Probe(programs, tried)
        problem = (
            checks.explain(before, z)
            or checks.explain_gradient(before, z)
            or checks.explain(after, z)
            or "the loss or its gradient overflowed"
        )
    return (
        f"The fit diverged at step {int(state.step) + 1}: {problem}. Check that every scale has a "
        "positive constraint and that the data are not constant, and lower any step size that you "
        "set. This exception's .result holds the last good state."
    )
