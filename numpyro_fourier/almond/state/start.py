"""From a model and its data to a state, on the host: at the start, or when the data change."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_fourier.almond.backend import words
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc import positions
from numpyro_fourier.almond.mcmc.chains import new_tuning
from numpyro_fourier.almond.mcmc.preconditioners import has_matrix
from numpyro_fourier.almond.model import checks
from numpyro_fourier.almond.model.arguments import Call, fingerprint
from numpyro_fourier.almond.model.compilation import to_model
from numpyro_fourier.almond.model.description import describe, initial
from numpyro_fourier.almond.model.packing import INDEXED, Packing, Placement
from numpyro_fourier.almond.model.params import ParamSpace
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.sites import Params, Sites
from numpyro_fourier.almond.model.sparsity import MAX_DENSE
from numpyro_fourier.almond.model.structure import Structure, find_structure
from numpyro_fourier.almond.state import newton, sharding
from numpyro_fourier.almond.state.state import ALMONDState, as_dtype, new_history

_EDGE = 80.0  # in unconstrained space: as good as on a boundary, and finite in float32
_MAX_WEIGHTED_CHAINS, _WEIGHTED_NUMBERS = 512, 50_000


def read_params(
    call: Call,
    rng: np.random.Generator,
    given: Params | None,
    argument: str,
    fixed: Params | None = None,
    on_boundary: bool = False,
) -> tuple[Programs, np.ndarray]:
    """The model's programs, and its params as a vector. ``given`` and ``fixed`` override it.

    Fixed params may lie on a boundary, and with ``on_boundary`` any may.
    """
    sites = describe(call)
    values, constraints, _ = initial(call, words(rng))
    space = ParamSpace(constraints, sites.params)
    for label, source in ((argument, given), ("fixed", fixed)):
        for name, value in (source or {}).items():
            values[name] = _like(values, name, value, label)
    theta = space.vector(jax.tree.map(to_model, values))
    held = space.marks(lambda site: on_boundary or site.name in (fixed or {}))
    theta = np.where(held & np.isinf(theta), np.sign(theta) * _EDGE, theta)
    again, free = space.params(theta), space.unravel(theta)
    for name, value in values.items():
        pairs = zip(*map(jax.tree.leaves, (free[name], again[name], value)), strict=True)
        if not all(np.isfinite(x).all() and np.allclose(a, b, 1e-3, 1e-4) for x, a, b in pairs):
            raise ValueError(
                f"Param '{name}' is {value}, which is not finite or not strictly inside its "
                f"constraint, {constraints[name]}. Give it a value in the interior."
            )
    return Programs.of(call, sites, space), theta


def _like(values: Params, name: str, value: Any, argument: str) -> Any:
    if name not in values:
        raise ValueError(
            f"`{argument}` has '{name}', which is not a param of the model. Its params are "
            f"{sorted(values)}."
        )
    value = sharding.local(value)
    value = np.asarray(value) if isinstance(values[name], np.ndarray) else value
    if jax.tree.map(np.shape, value) != jax.tree.map(np.shape, values[name]):
        raise ValueError(
            f"`{argument}` gives '{name}' the shape {jax.tree.map(np.shape, value)}, but the "
            f"model's is {jax.tree.map(np.shape, values[name])}."
        )
    return jax.tree.map(lambda x: np.asarray(x, float), value)


def examine(programs: Programs, theta: np.ndarray) -> Joint:
    """Check the model on its data, and find its structure."""
    programs.start_compiling()
    return Joint.of(programs, find_structure(Probe(programs, theta)), programs.strengths)


def too_dense(joint: Joint) -> str | None:
    if joint.structure.pattern is None or has_matrix(joint.structure):
        return None
    name = max(joint.packing.all_slots().items(), key=lambda item: item[1].size)[0]
    advice = (
        "Write the model so that each term reads few latents: the centred form of a time series, "
        "a sparse precision, or basis functions for a Gaussian process."
    )
    if joint.structure.components:
        advice = (
            "Past it, fit takes crossed effects only with its default optimiser and integration, "
            "at most two effects for each level of the largest factor, and one effect and many "
            "rows for each level of the others, which must not be nested. Pool rare levels, make "
            "a small factor's levels params, or fit part of the data."
        )
    return (
        f"The {joint.packing.dim} coupled latents around '{name}' have a dense Hessian, or one "
        f"whose factor is as costly, and the limit for that is {MAX_DENSE}. {advice}"
    )


def default_chains(joint: Joint, theta: np.ndarray, allow_for_weights: bool = True) -> int:
    """Small problems need more chains for one precision, and can afford them."""
    size = joint.sites.size
    count = 16 if size <= 1000 else 8 if size <= 10_000 else 4
    names = [site.name for site in joint.sites.latents if site.scaled]
    if names and allow_for_weights:
        # Chains that stand for k units have k times their noise.
        scales = checks.scales(Probe(joint.programs, theta))
        counts = np.hstack([scales[name].ravel() for name in names])
        wanted = count * np.sum(counts**2) / np.sum(counts)
        count = max(count, int(min(wanted, _MAX_WEIGHTED_CHAINS, _WEIGHTED_NUMBERS / size)))
    return count


def data_shapes(call: Call) -> tuple:
    return tuple((name, tuple(x.shape)) for name, x in call.named_arrays())


def assemble(
    programs: Programs,
    structure: Structure,
    theta: np.ndarray,
    z: np.ndarray,
    rng: np.random.Generator,
    uses_newton: bool,
) -> ALMONDState:
    """A state at step 0, on the host. A user's optimiser has yet to be started."""
    space, zero, batching = programs.space, np.zeros((), np.int32), programs.sites.batching
    return ALMONDState(
        step=zero,
        key=words(rng),
        theta=theta,
        average=theta,
        free=np.ones(len(theta), bool),
        strengths=programs.strengths,
        space=space,
        optim_state=newton.init(space) if uses_newton else None,
        position=z,
        tuning=new_tuning(structure, space.newton.size * uses_newton),
        next_refresh=zero,
        order=rng.permutation(batching.size if batching else 0).astype(np.int32),
        cursor=zero,
        structure=structure,
        fingerprint=fingerprint(programs.call),
        recent=np.zeros(2, np.uint32),
        history=new_history(space.newton.size),
        data_shapes=data_shapes(programs.call),
    )


def new_state(
    joint: Joint,
    theta: np.ndarray,
    rng: np.random.Generator,
    num_chains: int,
    uses_newton: bool,
    given: Params | None = None,
    near: bool = True,
) -> ALMONDState:
    """Start the chains, ``near`` a mode if asked. ``given`` has a guide's draws of the latents."""
    z = positions.start_chains(joint, theta, rng, num_chains if joint.sites.latents else 1, given)
    if near and not (given or joint.sites.batching):
        z = positions.approach(joint, theta, z, rng)
    return assemble(joint.programs, joint.structure, theta, z, rng, uses_newton)


def blank_state(call: Call, uses_newton: bool) -> ALMONDState:
    """A state with the model's shapes and no structure, for a file to fill in."""
    rng = np.random.default_rng(0)
    programs, theta = read_params(call, rng, None, "")
    placements = tuple(
        Placement(s.name, s.shape + s.event, INDEXED) for s in programs.sites.latents
    )
    structure = Structure(Packing(0, 1, placements, (), {}, {}, None), True, programs.hidden)
    return assemble(programs, structure, theta, np.zeros((1, 0, 1)), rng, uses_newton)


def holding(joint: Joint, state: ALMONDState, fixed: Params | None, optim: Any) -> ALMONDState:
    """The state with these params held, and no others."""
    free = ~state.space.marks(lambda site: site.name in (fixed or {}))
    if not fixed:
        return replace(state, free=free)
    held = read_params(joint.programs.call, np.random.default_rng(0), None, "", fixed)[1]
    theta, average = (np.where(free, x, held) for x in (state.theta, state.average))
    return with_optimiser(replace(state, theta=theta, average=average, free=free), optim)


def with_optimiser(state: ALMONDState, optim: Any) -> ALMONDState:
    """Start a user's optimiser at the state's params."""
    if optim is None:
        return state
    params = jax.tree.map(lambda x: jax.device_put(to_model(x)), state.space.unravel(state.theta))
    return replace(state, optim_state=as_dtype(optim.init(params), float))


def check_fits(
    state: ALMONDState, sites: Sites, subject: str = "The state", latents_only: bool = False
) -> None:
    """Refuse a state whose chains or params belong to a model or data of another shape."""
    pairs = {
        "latents of shapes": (
            {name: shape for name, shape, _ in state.structure.packing.placements},
            {site.name: site.shape + site.event for site in sites.latents},
        ),
        "params of sizes": tuple(
            {s.name: s.size for s in x} for x in (state.space.sites, sites.params)
        ),
        "a subsampled plate of size": (state.order.shape[-1], getattr(sites.batching, "size", 0)),
    }
    for what, (held, needed) in list(pairs.items())[: 1 if latents_only else None]:
        if held != needed:
            raise ValueError(
                f"{subject} has {what} {held}, but this model and data have {needed}. Pass the "
                "model and data that it was fitted to, or start a new fit with init_params."
            )


def same_units(a: Packing, b: Packing) -> bool:
    """Whether the two pack the latents alike."""
    theirs = b.all_slots()
    return (a.num_units, a.dim) == (b.num_units, b.dim) and all(
        np.array_equal(slots, theirs[name]) for name, slots in a.all_slots().items()
    )


def for_new_data(programs: Programs, state: ALMONDState) -> tuple[Joint, ALMONDState]:
    """Find the structure again. Keep the chains, and their tuning if the units are the same."""
    joint = examine(replace(programs, strengths=state.strengths), state.theta)
    given, rng = state.structure.packing.unpack(state.position), np.random.default_rng(state.key)
    z = positions.start_chains(joint, state.theta, rng, len(state.position), given)
    tuning = new_tuning(joint.structure, state.tuning.cross.shape[-1])
    if same_units(state.structure.packing, joint.packing):
        kept = state.tuning
        if joint.structure.pattern is not None or kept.factor.shape != tuning.factor.shape:
            kept = tuning._replace(acceptance=kept.acceptance, log_step=kept.log_step)
        tuning = kept
    return joint, replace(
        state,
        position=z,
        tuning=tuning,
        next_refresh=np.zeros((), np.int32),
        structure=joint.structure,
        fingerprint=fingerprint(programs.call),
        data_shapes=data_shapes(programs.call),
    )
