"""Metropolis-corrected draws of the latents at fixed params, a block at a time."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond import chains, curvature, schedules, sharding, start
from numpyro_fourier.almond.arguments import Call, compiled
from numpyro_fourier.almond.chains import Tuning
from numpyro_fourier.almond.kernels import MALA
from numpyro_fourier.almond.model import site_values
from numpyro_fourier.almond.outline import describe
from numpyro_fourier.almond.sites import Params, constrain
from numpyro_fourier.almond.state import ALMONDState, ConvergenceWarning
from numpyro_fourier.almond.survey import Survey
from numpyro_fourier.almond.target import Target


class Block(NamedTuple):
    position: jax.Array  # (draws, chains, units, dim)
    acceptance: jax.Array  # (draws, chains)


@compiled
def _run(
    target: Target,
    theta: Params,
    position: jax.Array,
    tuning: Tuning,
    key: jax.Array,
    count: Any,
    adapting: Any,
    *,
    length: int,
) -> tuple[jax.Array, Tuning, Block]:
    """``count`` sweeps. One function warms up and draws, since compiling is the larger cost."""
    structure = target.layout.structure
    dense = curvature.is_dense(structure)
    num_moves = math.ceil(4 * chains.moves_for(structure.dim) ** (1 if dense else 1.5))

    def refresh(index: jax.Array, z: jax.Array, tuning: Tuning) -> Tuning:
        used = z[: curvature.chains_needed(target, len(z))]
        hessian = curvature.measure(target, lambda _: theta, jnp.zeros(0), used)
        return chains.learn(tuning, hessian, z, dense, schedules.forgetting(3 * index))

    def sweep(index: jax.Array, carry: tuple) -> tuple:
        z, tuning, block = carry
        due = adapting & ((index < 4) | (index % max(2, structure.dim // 32) == 0))
        tuning = jax.lax.cond(due, refresh, lambda _, __, same: same, index, z, tuning)
        sweep_key, step_size = jax.random.fold_in(key, index), jnp.exp(tuning.log_step)
        z, acceptance, _ = chains.sweep(
            target, MALA(), theta, z, sweep_key, tuning.factor, step_size, num_moves
        )
        adapted = chains.adapt(tuning, acceptance.mean(0))
        tuning = jax.tree.map(lambda a, b: jnp.where(adapting, a, b), adapted, tuning)
        row = Block(z, acceptance.mean(1))
        return z, tuning, jax.tree.map(lambda x, y: x.at[index % length].set(y), block, row)

    block = Block(jnp.zeros((length, *position.shape)), jnp.zeros((length, len(position))))
    return jax.lax.fori_loop(0, count, sweep, (position, tuning, block))


class Posterior:
    """Chains on the whole data at fixed params.

    Whatever the fit used, these are MALA chains, and they stop adapting before the first draw.
    ``precise`` asks for enough of them to estimate totals and their Monte Carlo errors.
    """

    def __init__(
        self,
        call: Call,
        rng_key: Any,
        params: Params,
        state: ALMONDState | None,
        num_chains: int | None,
        precise: bool = False,
    ) -> None:
        if not hasattr(params, "keys"):
            raise TypeError(f"`params` is a {type(params).__name__}. Pass result.params.")
        call, seed = sharding.local(call), start.seed_of(rng_key)
        self.outline = outline = describe(call)
        if missing := [site.name for site in outline.params if site.name not in params]:
            raise ValueError(
                f"`params` lacks {missing}. Pass a value for every param of the model."
            )
        self.theta, constraints = start.read_params(call, outline, seed, params, "params")
        drawn = None
        if state is not None:
            start.check_fits(state, outline, "`init_state`", latents_only=True)
            drawn = start.chain_values(sharding.local(state))
        self.survey = Survey(call, outline, constraints, self.theta)
        self.num_chains = max(4 * precise, num_chains or self.survey.num_chains(precise))
        # Asking for more chains must buy more work, and not only split the same work further.
        self.effort = max(1.0, (num_chains or 0) / self.survey.num_chains(False))
        self.position = jnp.asarray(self.survey.start(seed, self.num_chains, drawn))
        self.rng = self.survey.prober.rng
        self.target = Target(call, outline, self.survey.layout, constraints)
        self.structure = self.survey.layout.structure
        self.tuning = chains.new_tuning(self.structure, 0)
        self.block_length = int(np.clip(2**21 // (self.num_chains * self.target.size), 1, 64))
        self._warm = False
        self._count = 0

    def key(self) -> np.ndarray:
        return self.rng.integers(2**32, size=2, dtype=np.uint32)

    def _advance(self, count: int, adapting: bool) -> Block:
        state = (self.theta, self.position, self.tuning, self.key(), count, adapting)
        self.position, self.tuning, block = _run(self.target, *state, length=self.block_length)
        return block

    def move_to(self, theta: Params) -> None:
        """Follow the params somewhere else."""
        self.theta, self._warm, self._count = theta, False, 0
        self.tuning = chains.new_tuning(self.structure, 0)

    def blocks(self, count: int) -> Iterator[tuple[Block, int]]:
        """Blocks of one shape that hold ``count`` draws a chain, each with the number it holds."""
        if self.outline.latents and not self._warm:
            dim, large = self.structure.dim, self.target.size > 100_000
            self._advance((25 if large else 100) * (1 if dim <= 10 else 3), True)
            self._warm = True
        for done in range(0, count, self.block_length):
            used = min(self.block_length, count - done)
            if self.outline.latents:
                block = self._advance(used, False)
                self._tally(np.array(np.asarray(block.position)[:used], float))
            else:
                shape = (self.block_length, *self.position.shape)
                block = Block(jnp.zeros(shape), jnp.ones(shape[:2]))
            yield block, used

    def _tally(self, z: np.ndarray) -> None:
        if not self._count:
            self._centre, self._sums = z[0, 0].copy(), np.zeros((2, *z.shape[1:]))
        z -= self._centre
        self._count += len(z)
        self._sums[0] += z.sum(0)
        self._sums[1] += (z**2).sum(0)

    def rhat(self) -> tuple[float, str | None]:
        """The largest R-hat of any latent so far, and a complaint if chance cannot explain it."""
        if self.num_chains < 2 or self._count < 4:
            return math.nan, None
        count, (first, second) = self._count, self._sums
        within = np.mean(second - first**2 / count, 0) / (count - 1)
        between = np.var(first / count, axis=0, ddof=1)
        rhat = np.sqrt((count - 1) / count + between / np.maximum(within, 1e-300))
        worst = float(rhat.max())
        if worst < 1.1 + 40 / count:
            return worst, None
        name = max(self.survey.unpack(rhat).items(), key=lambda item: item[1].max())[0]
        return worst, (
            f"The chains of '{name}' are stuck apart (R-hat {worst:.3g}). Its posterior may have "
            "several modes or a funnel: try the other of its centred and non-centred forms, or "
            "remove the symmetry."
        )

    def warn_if_stuck(self) -> None:
        if complaint := self.rhat()[1]:
            warnings.warn(complaint, ConvergenceWarning, stacklevel=4)

    def collect(self, fn: Callable, count: int) -> Any:
        """``fn(target, theta, block, key)`` over ``count`` draws, by chain and then draw."""
        shape = (self.block_length, *self.position.shape)
        example = jax.eval_shape(lambda: Block(jnp.zeros(shape), jnp.zeros(shape[:2])))
        shapes = jax.eval_shape(fn, self.target, self.theta, example, self.key())
        draw_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
        _check_memory(draw_bytes // self.block_length * count)
        out = jax.tree.map(lambda x: np.empty((x.shape[1], count, *x.shape[2:]), x.dtype), shapes)
        done = 0
        for block, used in self.blocks(count):
            found = fn(self.target, self.theta, block, self.key())
            for whole, part in zip(jax.tree.leaves(out), jax.tree.leaves(found), strict=True):
                whole[:, done : done + used] = np.swapaxes(np.asarray(part)[:used], 0, 1)
            done += used
        self.warn_if_stuck()
        return out


def _check_memory(needed: int) -> None:
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > 0.8 * memory:
        raise MemoryError(
            f"These draws would take {needed / 2**30:.1f} GiB, and this machine has "
            f"{memory / 2**30:.1f} GiB. Lower num_samples, or pass part of the data at a time."
        )


def each_draw(fn: Callable, block: Block, key: jax.Array) -> Any:
    """``fn(z, key)`` for every draw of every chain in a block."""
    return jax.vmap(jax.vmap(fn))(block.position, jax.random.split(key, block.acceptance.shape))


def trace_at(target: Target, theta: Params, z: jax.Array, key: jax.Array) -> tuple[dict, Params]:
    """The model's trace at one draw, and the values of its latent and deterministic sites."""
    outline, params = target.outline, constrain(target.constraints, theta)
    layout = target.layout
    spare = {} if layout.spare is None else layout.unpack(layout.spare)
    unread = {site.name: spare[site.name] for site in outline.latents if site.masked and spare}
    trace = site_values(target.call, outline, params, layout.unpack(z), unread, key)
    hidden = [site.name for site in outline.latents + outline.discrete]
    return trace, {
        name: site["value"]
        for name, site in trace.items()
        if name in hidden or site["type"] == "deterministic"
    }


@compiled
def latent_values(target: Target, theta: Params, block: Block, key: jax.Array) -> Params:
    return each_draw(lambda z, key: trace_at(target, theta, z, key)[1], block, key)
