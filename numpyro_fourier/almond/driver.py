"""The host's part of a run: compiled stretches of steps, a progress bar, and clean stops."""

import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from numpyro_fourier.almond import checks, sharding
from numpyro_fourier.almond.probe import Prober
from numpyro_fourier.almond.sites import Params, constrain
from numpyro_fourier.almond.state import ALMONDRunResult, ALMONDState, Diverged, Interrupted
from numpyro_fourier.almond.step import MAX_STEPS_AT_ONCE, Settings, advance
from numpyro_fourier.almond.target import Target

# Ctrl-C waits for a stretch to end, but each one begins by copying every chain.
_STRETCH_SECONDS = 0.7

estimates = jax.jit(constrain)


def drive(
    target: Target,
    state: ALMONDState,
    settings: Settings,
    num_steps: int,
    progress_bar: bool,
    skip_failures: bool,
) -> ALMONDRunResult:
    """Take ``num_steps`` steps. How they are cut into stretches has no effect on the result."""
    progress = state, [np.zeros(0, state.position.dtype)]

    def result() -> ALMONDRunResult:
        state, losses = progress
        params = estimates(state.constraints, state.average)
        return ALMONDRunResult(params, state, jnp.asarray(np.concatenate(losses)))

    done, stretch = 0, 1
    try:
        with tqdm(total=num_steps, disable=not progress_bar) as bar:
            while done < num_steps:
                started = time.perf_counter()
                count = min(stretch, num_steps - done)
                out = advance(target, progress[0], count, skip_failures, settings=settings)
                losses = np.asarray(out.losses)[: int(out.attempts)]
                failed = np.isnan(losses[-1]) and not skip_failures
                # One assignment, so that Ctrl-C cannot part a state from its losses.
                progress = out.state, [*progress[1], losses[:-1] if failed else losses]
                if failed:
                    raise Diverged(_post_mortem(target, out.state, out.tried), result())
                done += count
                bar.set_postfix_str(f"loss: {losses.mean():.4f}", refresh=False)
                bar.update(count)
                # Processes must agree on their stretches, so there the clock has no say.
                speed = _STRETCH_SECONDS / (time.perf_counter() - started)
                stretch = 10 if jax.process_count() > 1 else int(count * min(speed, 4))
                stretch = min(max(stretch, 1), MAX_STEPS_AT_ONCE)
    except KeyboardInterrupt:
        raise Interrupted(result()) from None
    final = result()
    if skipped := int(np.isnan(final.losses).sum()):
        warnings.warn(
            f"{skipped} of {num_steps} steps were not finite and were skipped. Run without "
            "stable_update to learn which site is at fault.",
            RuntimeWarning,
            stacklevel=3,
        )
    return final


def _post_mortem(target: Target, state: ALMONDState, tried: Params) -> str:
    call, state, tried = sharding.local((target.call, state, tried))
    z = jax.device_get(state.layout.unpack(state.position[0]))
    before, after = (
        Prober(call, target.outline, state.constraints, x) for x in (state.theta, tried)
    )
    problem = (
        checks.explain(before, z)
        or checks.explain_gradient(before, z, state.layout.structure.reversible)
        or checks.explain(after, z)
        or "the loss or its gradient overflowed"
    )
    return (
        f"The fit diverged at step {int(state.step) + 1}: {problem}. Check that every scale has a "
        "positive constraint and that the data are not constant, and lower any step size that you "
        "set. This exception's .result holds the last good state."
    )
