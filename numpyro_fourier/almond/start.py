"""From a model and its data to a state: at the start, or when the data change."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond import optimiser, sharding
from numpyro_fourier.almond.arguments import Call, compiled, fingerprint
from numpyro_fourier.almond.chains import new_tuning
from numpyro_fourier.almond.layout import WHOLE, Block, Layout, Structure
from numpyro_fourier.almond.outline import as_floats, initial_params
from numpyro_fourier.almond.sites import Outline, Params, constrain, unconstrain
from numpyro_fourier.almond.state import ALMONDState, ConvergenceWarning, new_history
from numpyro_fourier.almond.step import Settings
from numpyro_fourier.almond.survey import Survey
from numpyro_fourier.almond.target import Target


def seed_of(rng_key: Any) -> np.ndarray:
    """Two words of entropy from a JAX key of either kind."""
    if not hasattr(rng_key, "dtype") or (np.ndim(rng_key) == 0 and isinstance(rng_key, np.generic)):
        raise TypeError(f"`rng_key` is {rng_key!r}. Pass a JAX key, such as jax.random.key(0).")
    return np.asarray(jax.random.bits(rng_key, (2,), jnp.uint32))


def read_params(
    call: Call, outline: Outline, seed: np.ndarray, given: Params | None, argument: str
) -> tuple[Params, Params]:
    """The params in unconstrained space, and their constraints. ``given`` overrides the model."""
    values, constraints = initial_params(call, seed, outline.rows)
    for name, value in (given or {}).items():
        if name not in values:
            raise ValueError(
                f"`{argument}` has '{name}', which is not a param of the model. Its params are "
                f"{sorted(values)}."
            )
        if isinstance(values[name], jax.Array):
            value = value if isinstance(value, jax.Array) else np.asarray(value)
        if jax.tree.map(np.shape, value) != jax.tree.map(np.shape, values[name]):
            raise ValueError(
                f"`{argument}` gives '{name}' the shape {jax.tree.map(np.shape, value)}, but the "
                f"model's is {jax.tree.map(np.shape, values[name])}."
            )
        values[name] = as_floats(sharding.local(value))
    theta, again = _both_ways(call, constraints, values)
    for name in values:
        pairs = zip(*map(jax.tree.leaves, (theta[name], again[name], values[name])), strict=True)
        if not all(np.isfinite(x).all() and np.allclose(a, b, 1e-3, 1e-4) for x, a, b in pairs):
            raise ValueError(
                f"Param '{name}' is {values[name]}, which is not finite or not strictly inside its "
                f"constraint, {constraints[name]}. Give it a value in the interior."
            )
    return theta, constraints


@compiled
def _both_ways(call: Call, constraints: Params, values: Params) -> tuple[Params, Params]:
    theta = as_floats(unconstrain(constraints, values))
    return theta, constrain(constraints, theta)


def _data_shapes(call: Call) -> tuple:
    return tuple((name, tuple(x.shape)) for name, x in call.named_arrays())


def new_state(
    call: Call,
    outline: Outline,
    settings: Settings,
    seed: np.ndarray,
    theta: Params,
    constraints: Params,
    num_chains: int | None,
    drawn: list[Params] | None = None,
) -> ALMONDState:
    """Survey the model and start its chains. ``drawn`` has a guide's draw for each chain."""
    survey = Survey(call, outline, constraints, theta)
    position = survey.start(
        seed, (num_chains or survey.num_chains()) if outline.latents else 1, drawn
    )
    small = optimiser.small_params(outline)
    size = outline.batching.size if outline.batching else 0
    order = survey.prober.rng.permutation(size).astype(np.int32)
    arrays = (seed, theta, constraints, position, order, survey.layout)
    return _assemble(call, *arrays, settings=settings, small=small)


def blank_state(call: Call, outline: Outline, settings: Settings) -> ALMONDState:
    """A state with the model's params and latents but no chains, for a saved fit to fill in."""
    seed = np.zeros(2, np.uint32)
    theta, constraints = read_params(call, outline, seed, None, "")
    blocks = tuple(Block(site.name, site.shape + site.event, WHOLE) for site in outline.latents)
    layout = Layout(Structure(0, 1, blocks, (), True, True), {}, {}, None)
    arrays = (seed, theta, constraints, np.zeros((1, 0, 1)), np.zeros(0, np.int32), layout)
    return _assemble(call, *arrays, settings=settings, small=optimiser.small_params(outline))


@compiled
def _assemble(
    call: Call,
    key: jax.Array,
    theta: Params,
    constraints: Params,
    position: jax.Array,
    order: jax.Array,
    layout: Layout,
    *,
    settings: Settings,
    small: tuple[str, ...],
) -> ALMONDState:
    zero = jnp.zeros((), jnp.int32)
    optim_state = (
        optimiser.init(theta, small) if settings.optim is None else settings.optim.init(theta)
    )
    return ALMONDState(
        step=zero,
        key=key,
        theta=theta,
        average=theta,
        constraints=constraints,
        optim_state=jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), optim_state),
        position=position,
        tuning=new_tuning(
            layout.structure, len(optimiser.flatten(theta, settings.newton_params(small))[0])
        ),
        next_refresh=zero,
        order=order,
        cursor=zero,
        layout=layout,
        fingerprint=fingerprint(call),
        recent=jnp.zeros(2, jnp.uint32),
        history=new_history(len(optimiser.flatten(theta, small)[0])),
        small=small,
        data_shapes=_data_shapes(call),
    )


def check_fits(
    state: ALMONDState, outline: Outline, subject: str = "The state", latents_only: bool = False
) -> None:
    """Refuse a state whose chains or params belong to a model or data of another shape."""
    sizes = {name: sum(map(np.size, jax.tree.leaves(x))) for name, x in state.theta.items()}
    pairs = {
        "latents of shapes": (
            {block.name: block.shape for block in state.layout.structure.blocks},
            {site.name: site.shape + site.event for site in outline.latents},
        ),
        "params of sizes": (sizes, {site.name: site.size for site in outline.params}),
        "a subsampled plate of size": (len(state.order), getattr(outline.batching, "size", 0)),
    }
    for what, (held, needed) in list(pairs.items())[: 1 if latents_only else None]:
        if held != needed:
            raise ValueError(
                f"{subject} has {what} {held}, but this model and data have {needed}. Pass the "
                "model and data that it was fitted to, or start a new fit with init_params."
            )


def same_units(a: Layout, b: Layout) -> bool:
    """Whether two layouts pack the latents alike."""
    return a.structure[:3] == b.structure[:3] and all(
        np.array_equal(sharding.local(a.slots[name]), sharding.local(b.slots[name]))
        for name in a.slots
    )


def chain_values(state: ALMONDState) -> list[Params]:
    """Each chain's latents by site, in unconstrained space, on the host."""
    latents = jax.device_get(
        jax.jit(jax.vmap(Layout.unpack, (None, 0)))(state.layout, state.position)
    )
    return [{name: x[c] for name, x in latents.items()} for c in range(len(state.position))]


def resume(call: Call, outline: Outline, state: ALMONDState) -> tuple[Target, ALMONDState]:
    """The target for these data, and the state, surveyed again if the data have changed."""
    check_fits(state, outline)
    unchanged = fingerprint(call) == state.fingerprint
    if isinstance(unchanged, jax.core.Tracer):
        # Under jit nothing can be probed. Moving all units as one is right for any data.
        together = ~unchanged if outline.latents else None
        return Target(call, outline, state.layout, state.constraints, together=together), state
    if not unchanged:
        state = _for_new_data(sharding.local(call), outline, sharding.local(state))
    state = sharding.place(state, call)
    return Target(call, outline, state.layout, state.constraints), state


@compiled
def watch_for_batches(call: Call, recent: jax.Array) -> jax.Array:
    """Warn of a loop that hands each update another batch, as is usual with SVI."""
    checksum = fingerprint(call)
    changes = jnp.where(checksum == recent[0], 0, recent[1] + 1)
    jax.lax.cond(changes == 5, lambda: jax.debug.callback(_warn_of_batches), lambda: None)
    return jnp.stack([checksum, changes])


def _warn_of_batches() -> None:
    warnings.warn(
        "Each update is getting different data, so the chains belong to other rows and the fit "
        "will be biased. Pass the whole data every time, and give the plate a subsample_size.",
        ConvergenceWarning,
        stacklevel=1,
    )


def _for_new_data(call: Call, outline: Outline, state: ALMONDState) -> ALMONDState:
    survey = Survey(call, outline, state.constraints, state.theta)
    drawn = chain_values(state)
    position = survey.start(np.asarray(state.key), len(drawn), drawn)
    tuning = state.tuning
    if not same_units(state.layout, survey.layout):
        tuning = new_tuning(survey.layout.structure, tuning.cross.shape[-1])
    return replace(
        state,
        position=jnp.asarray(position),
        tuning=tuning,
        next_refresh=state.next_refresh * (tuning is state.tuning),
        layout=survey.layout,
        fingerprint=fingerprint(call),
        data_shapes=_data_shapes(call),
    )
