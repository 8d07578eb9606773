"""Checks of a model on its data, and the words for what is wrong."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from numpyro import handlers

from numpyro_fourier.almond.backend import fetched, is_double, is_on_mesh, placed_as
from numpyro_fourier.almond.model.arguments import Call
from numpyro_fourier.almond.model.compilation import jitted, to_model
from numpyro_fourier.almond.model.packing import Packing
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.reader import (
    NO_WEIGHT,
    is_shown,
    probabilities,
    site_distribution,
)
from numpyro_fourier.almond.model.sites import Params, Refused
from numpyro_fourier.almond.model.units import Units
from numpyro_fourier.almond.weights import check_counts
from numpyro_fourier.columns import first_row

_BATCH_TOLERANCE = 1e-2  # a term from another row differs by far more, and rounding by far less
_JUMP_NUDGE = 0.002  # moves a jump that follows the params out of its bracket of 2^-16
_ROUNDED_PROBABILITY = 1e-3  # as when thirds are typed as 0.3333


def _once(fn: Any, programs: Programs, theta: np.ndarray, z: Params) -> Any:
    """Compile and run a program that only a rare model, or a faulty one, needs."""
    row = jax.tree.map(to_model, (programs.space.unravel(theta), {n: x[0] for n, x in z.items()}))
    return jax.tree.map(fetched, jitted(programs.call.model.cache, fn)(programs, *row))


def _data(programs: Programs, params: Params, z: Params) -> Params:
    """Each observed site's data, and where they are in its support."""
    trace = handlers.trace(programs.reader(params, z)).get_trace()
    observed = (trace[site.name] for site in programs.sites.of_kind("observed"))
    return {s["name"]: (s["value"], site_distribution(s).support(s["value"])) for s in observed}


def _incomplete_arguments(call: Call) -> str:
    found = ""
    for name, array in call.named_arrays():
        xp = jnp if is_on_mesh(array) else np
        if jnp.issubdtype(array.dtype, jnp.floating) and not xp.isfinite(array).all():
            bad = fetched(~xp.isfinite(array))
            cause = "NaN" if fetched(xp.isnan(array))[bad].flat[0] else "an infinite value"
            found += f"; `{name}` has {cause} at {first_row(bad)}"
    return found


def _bad_terms(probe: Probe, z: Params) -> Params:
    terms = probe.terms(z)
    bad = {site.name: ~np.isfinite(terms[site.name]) for site in probe.sites.samples}
    return {name: where for name, where in bad.items() if where.any()}


def check_missing(probe: Probe, z: Params) -> None:
    """Refuse missing and infinite data that no mask hides."""
    bad = _bad_terms(probe, z)
    for name, (value, _) in _once(_data, probe.programs, probe.theta, z).items() if bad else ():
        # Under enumeration, the term that suffers is filed under the discrete latent.
        where = bad.get(name, np.asarray(bool(probe.sites.discrete)))
        for cause, flawed in (("missing (NaN)", np.isnan(value)), ("infinite", np.isinf(value))):
            flawed = flawed.any(tuple(range(where.ndim, flawed.ndim))) if where.ndim else flawed
            if (flawed & where).any():
                raise ValueError(
                    f"The data of site '{name}' are {cause} at {first_row(flawed & where)}. Drop "
                    "that row, or hide it with numpyro.handlers.mask or obs_mask=."
                )


def explain(probe: Probe, z: Params) -> str | None:
    """Which site's log density is not finite at these params and latents, where, and why."""
    if not (bad := _bad_terms(probe, z)):
        return None
    name, where = next(iter(bad.items()))
    for site, (value, inside) in _once(_data, probe.programs, probe.theta, z).items():
        outside = ~inside & bad.get(site, bool(probe.sites.discrete))
        if outside.any() and (site == name or probe.sites.discrete):
            shown = f" ({value[outside].flat[0]})" if value.shape == outside.shape else ""
            return (
                f"the value of site '{site}' at {first_row(outside)}{shown} is outside its "
                "distribution's support"
            )
    place = f" at {first_row(where)}" if where.ndim else ""
    causes = _incomplete_arguments(probe.programs.call)
    return f"the log density of site '{name}' is not finite{place}{causes}"


def _gradients(programs: Programs, params: Params, z: Params) -> Params:
    def gradient(name: str) -> Any:
        return programs.gradient(lambda *x: (programs.terms(*x)[0][name].sum(), None), params, z)[0]

    return {site.name: gradient(site.name) for site in programs.sites.samples}


def explain_gradient(probe: Probe, z: Params) -> str | None:
    """Which site has a finite log density but not a finite gradient, and in what."""
    values = probe.programs.evaluate(probe.theta, z, 1)
    if all(np.isfinite(x).all() for x in (values.score, *values.grad_z.values())):
        return None
    found = _once(_gradients, probe.programs, probe.theta, z)
    for site in probe.sites.samples:
        for name, gradient in {**found[site.name][0], **found[site.name][1]}.items():
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(gradient)):
                causes = _incomplete_arguments(probe.programs.call)
                return f"the gradient of site '{site.name}' in '{name}' is not finite{causes}"
    return None


def check_start(probe: Probe, z: Params) -> None:
    """Refuse a start at which the loss is not finite, or the data are misread."""
    if problem := explain(probe, z):
        check_missing(probe, z)
        raise ValueError(
            f"The loss is not finite at the start: {problem}. Correct or mask that row, or start "
            "the params where the data are possible and give every scale a positive constraint."
        )
    if _incomplete_arguments(probe.programs.call) and (problem := explain_gradient(probe, z)):
        raise ValueError(
            f"At the start, {problem}. A mask hides a row's data but not its covariates: fill "
            "those with any finite number."
        )

    def terms(programs: Programs) -> Params:
        return programs.evaluate(probe.theta, z, 1).terms

    def confirmed() -> bool:
        return bool(_once(_index_error, probe.programs, probe.theta, z).get())

    fix = "Number the groups from 0, for example with pandas.factorize."
    check_indices(probe.programs, terms, confirmed, fix)


def _invalid(programs: Programs, params: Params, z: Params) -> dict[tuple, jax.Array]:
    """By site and argument: each probability, or sum of them, that is none, and NaN elsewhere."""
    trace, found = handlers.trace(programs.reader(params, z)).get_trace(), {}
    for name in (site.name for site in programs.sites.samples if site.probabilities):
        fn = site_distribution(trace[name])
        for argument, (p, sums) in probabilities(fn).items():
            p, shown = jnp.asarray(p, float), is_shown(fn)
            bad = abs(p - 0.5) > 0.5 + _ROUNDED_PROBABILITY
            if sums:
                bad, p = bad.any(-1) | (abs(p.sum(-1) - 1) > _ROUNDED_PROBABILITY), p.sum(-1)
            shown = shown.reshape(shown.shape + (1,) * max(0, bad.ndim - shown.ndim))
            found[name, argument, sums] = jnp.where(bad & shown, p, jnp.nan)
    return found


def check_probabilities(probe: Probe, z: Params) -> None:
    """Refuse estimates at which a distribution is none. NumPyro does not look, under ``jit``."""
    suspected = any(site.probabilities for site in probe.sites.samples)
    found: Any = _once(_invalid, probe.programs, probe.theta, z) if suspected else {}
    for (name, argument, sums), values in found.items():
        if (bad := ~np.isnan(values)).any():
            raise Refused(
                f"At the estimates, `{argument}` of site '{name}' {'sums to' if sums else 'is'} "
                f"{values[bad].flat[0]:.3g} at {first_row(bad)}, but probabilities lie between 0 "
                f"and 1{' and sum to 1' * sums}. Pass a linear predictor as logits=, or give the "
                "params a constraint."
            )
    counted = [site.name for site in probe.sites.samples if site.counted]
    terms = probe.terms(z) if counted and not probe.sites.discrete else {}
    for name in counted if terms else ():
        if (bad := terms[name] > _ROUNDED_PROBABILITY).any() and is_double():
            raise Refused(
                f"At the estimates, the data of site '{name}' have a probability above 1 at "
                f"{first_row(bad)}, as under a negative rate. Use a link that keeps it valid, such "
                "as exp."
            )


def scales(probe: Probe) -> Params:
    """The weight of each element of the sites that have weights."""
    found = probe.programs.evaluate(probe.theta, probe.noise(), 1).scales
    return {name: np.where(x[0] == NO_WEIGHT, 0.0, x[0]) for name, x in found.items()}


def check_weights(probe: Probe, units: Units | None) -> None:
    """Weights on a unit's latents repeat the unit, so they must cover all of it alike."""
    if not any(site.scaled for site in probe.sites.samples):
        return
    found = scales(probe)
    for name, counts in found.items():
        if counts.any() or counts.size > 1:
            check_counts(counts, f"The weights of site '{name}'")
    weighted = [site.name for site in probe.sites.latents if site.scaled]
    if not (units and weighted):
        return
    of_unit, is_weighted = np.ones(units.num_units), np.zeros(units.num_units, bool)
    for name in weighted:
        of_unit[units.latents[name]], is_weighted[units.latents[name]] = found[name], True
    for name, unit in units.terms.items():
        inside = is_weighted[unit] & (unit >= 0)
        uneven = name in weighted and (found[name] != of_unit[unit]).any()
        if uneven or (name not in found and inside.any()):
            raise Refused(
                f"Sites '{weighted[0]}' and '{name}' belong to one unit, but have different "
                "frequency weights or scales. Those on a latent repeat its unit, so they need "
                "independent units, with all of a unit's sites under the same handler."
            )


def _index_error(programs: Programs, params: Params, z: Params) -> checkify.Error:
    return checkify.checkify(lambda: programs.terms(params, z), checkify.index_checks)()[0]


def check_indices(
    programs: Programs,
    outputs: Callable[[Programs], Params],
    confirmed: Callable[[], bool],
    fix: str,
) -> None:
    """JAX reads an index past the end as the last, so that codes counted from 1 fit silently."""
    call = programs.call
    names = [name for name, held in zip(call.names, call.constants, strict=True) if held is None]

    def given(position: int, array: np.ndarray) -> list[np.ndarray]:
        placed = placed_as(array, call.arrays[position].sharding)
        arrays = (*call.arrays[:position], placed, *call.arrays[position + 1 :])
        return jax.tree.leaves(outputs(replace(programs, call=replace(call, arrays=arrays))))

    for position, held in enumerate(call.arrays):
        if not jnp.issubdtype(held.dtype, jnp.integer) or not held.size or not held.ndim:
            continue
        array = fetched(held)
        top, found = array == array.max(), given(position, array)
        # Past the end, an index reads what its neighbours read, and the first element is another.
        tried = (array + top, np.where(top, array - 1, array), array * ~top)
        same = (all(map(np.array_equal, found, given(position, x))) for x in tried)
        if next(same) and next(same) and not next(same) and confirmed():
            raise ValueError(
                f"`{names[position]}` is used as an index, but its value {array.max()} at "
                f"{first_row(top)} is past the end. {fix}"
            )


def check_batches(probe: Probe) -> None:
    """Refuse a model whose terms on a minibatch are not those of the same rows of the whole."""
    batching = probe.sites.batching
    assert batching
    axes = {site.name: dict(site.plates).get(batching.name) for site in probe.sites.samples}
    z = probe.draw(probe.theta)
    rows = np.arange(batching.size, dtype=np.int32)[: -batching.batch_size - 1 : -1]
    batch = {name: x.take(rows, (axes[name] or 0) + 1) for name, x in z.items()}
    found = _once(Programs.terms, replace(probe.programs, rows=rows), probe.theta, batch)[0]
    for name, expected in probe.terms(z).items():
        term = found[name]
        if axes[name] is not None:
            expected, term = expected.take(rows, axes[name]), term * len(rows) / batching.size
        close = (_BATCH_TOLERANCE, _BATCH_TOLERANCE, True)
        if not (term.shape == expected.shape and np.allclose(term, expected, *close)):
            raise Refused(
                f"On a minibatch, site '{name}' does not follow the indices of plate "
                f"'{batching.name}'. Pass the whole data, and select every array in the plate with "
                "its indices or numpyro.subsample."
            )


def check_deterministic(probe: Probe) -> None:
    z, other = probe.noise(), replace(probe.programs, seed=probe.programs.seed + 1)
    first, second = probe.terms(z), Probe(other, probe.theta).terms(z)
    for site in probe.sites.samples:
        if not np.allclose(first[site.name], second[site.name], equal_nan=True):
            raise Refused(
                f"The density of site '{site.name}' depends on numpyro.prng_key(), as under "
                "dropout, so it is not one fixed function. Turn that randomness off, or draw it "
                "with numpyro.sample."
            )


def _support_slopes(programs: Programs, params: Params, z: Params) -> Any:
    def bounds(params: Params, z: Params) -> Params:
        trace = handlers.trace(programs.reader(params, z)).get_trace()
        names = [site.name for site in programs.sites.samples if site.computed_support]
        supports = {name: jax.tree.leaves(trace[name]["fn"].support) for name in names}
        return jax.tree.map(lambda x: jnp.asarray(x, float), supports)

    def uneven(tree: Params) -> Params:
        leaves, treedef = jax.tree.flatten(tree)
        slopes = (
            2 + jnp.sin(k + jnp.arange(x.size)).reshape(x.shape) for k, x in enumerate(leaves)
        )
        return jax.tree.unflatten(treedef, slopes)

    by_params = jax.jvp(lambda params: bounds(params, z), (params,), (uneven(params),))[1]
    return by_params, jax.jvp(lambda z: bounds(params, z), (z,), (uneven(z),))[1]


def check_supports(probe: Probe) -> None:
    """Refuse data whose support moves with both params and latents: the gradient misses that."""
    if not (probe.sites.latents and any(site.computed_support for site in probe.sites.samples)):
        return
    for theta, z, _ in probe.points:
        found = _once(_support_slopes, probe.programs, theta, z)
        for name in found[0]:
            if all(any((np.abs(x) > 0).any() for x in slopes[name]) for slopes in found):
                raise Refused(
                    f"The support of observed site '{name}' depends on both params and latents, "
                    "and no gradient sees a moving edge. Let the edge depend on a latent alone "
                    "(the centred form), or use a likelihood without hard edges."
                )


def check_jumps_stay(
    probe: Probe, packing: Packing, theta: np.ndarray, ends: np.ndarray, size: np.ndarray
) -> None:
    """Refuse a jump between ``ends`` that leaves when the params move: no gradient sees that."""

    def gaps(theta: np.ndarray) -> Params:
        terms = probe.programs.evaluate(theta, packing.unpack(ends), 2).terms
        return {n: np.abs(packing.by_unit({n: np.diff(x, axis=0)})) for n, x in terms.items()}

    before, after = gaps(theta), gaps(probe.nudged(theta, _JUMP_NUDGE))
    for name, gap in before.items():
        if ((size > 0) & (gap > size / 2) & (after[name] < gap / 20)).any():
            raise Refused(
                f"The density of site '{name}' jumps at a value of the latents that moves with "
                "the params, and no gradient sees that. Let the threshold apply to a latent "
                "alone (the centred form), or smooth it with a sigmoid."
            )
