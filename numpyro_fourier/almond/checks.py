"""Checks of a model on its data, and the words for what is wrong."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from numpyro_fourier.almond.arguments import Call, compiled
from numpyro_fourier.almond.layout import Layout
from numpyro_fourier.almond.model import read, site_distribution
from numpyro_fourier.almond.probe import Arrays, Prober, log_probs
from numpyro_fourier.almond.sites import Outline, Params, Refused, constrain
from numpyro_fourier.almond.weights import check_counts
from numpyro_fourier.columns import first_row


@compiled
def _inspect(call: Call, constraints: Params, theta: Params, z: Params, *, outline: Outline) -> Any:
    """Each observed site's data and where they are in its support, and the frequency weights."""
    reading = read(call, outline, constrain(constraints, theta), z, outline.rows)
    data = {}
    for site in outline.sites:
        if site.kind == "observed":
            message = reading.trace[site.name]
            inside = site_distribution(message).support(message["value"])
            # Under enumeration the support may have further axes to the left.
            inside = jnp.any(inside, tuple(range(max(0, jnp.ndim(inside) - len(site.shape)))))
            data[site.name] = (message["value"], inside)
    weights = {name: term.weight for name, term in reading.terms.items() if term.weight is not None}
    return data, weights


def details(prober: Prober, z: Arrays) -> Any:
    """As ``_inspect``, on the host."""
    z = {name: np.asarray(x, prober.dtype) for name, x in z.items()}
    found = _inspect(prober.call, prober.constraints, prober.theta, z, outline=prober.outline)
    return jax.device_get(found)


def _incomplete_arguments(call: Call) -> list[str]:
    found = []
    for name, array in call.named_arrays():
        if jnp.issubdtype(array.dtype, jnp.floating) and not np.isfinite(array).all():
            bad = ~np.isfinite(array)
            cause = "NaN" if np.isnan(np.asarray(array)[bad].flat[0]) else "an infinite value"
            found.append(f"`{name}` has {cause} at {first_row(bad)}")
    return found


def _bad_terms(prober: Prober, z: Arrays) -> Arrays:
    terms = prober.terms(prober.theta, z)[0]
    bad = {site.name: ~np.isfinite(terms[site.name]) for site in prober.outline.sites}
    return {name: where for name, where in bad.items() if where.any()}


def check_missing(prober: Prober, z: Arrays) -> None:
    """Refuse missing and infinite data that no mask hides."""
    bad = _bad_terms(prober, z)
    for name, (value, _) in details(prober, z)[0].items() if bad else ():
        # Under enumeration, the term that suffers is filed under the discrete latent.
        where = bad.get(name, np.asarray(bool(prober.outline.discrete)))
        for cause, flawed in (("missing (NaN)", np.isnan(value)), ("infinite", np.isinf(value))):
            flawed = flawed.any(tuple(range(where.ndim, flawed.ndim))) if where.ndim else flawed
            if (flawed & where).any():
                raise ValueError(
                    f"The data of site '{name}' are {cause} at {first_row(flawed & where)}. Drop "
                    "that row, or hide it with numpyro.handlers.mask or obs_mask=."
                )


def explain(prober: Prober, z: Arrays) -> str | None:
    """Which site's log density is not finite at these params and latents, where, and why."""
    bad = _bad_terms(prober, z)
    if not bad:
        return None
    name, where = next(iter(bad.items()))
    for site, (value, inside) in details(prober, z)[0].items():
        outside = ~inside & bad.get(site, bool(prober.outline.discrete))
        if outside.any() and (site == name or prober.outline.discrete):
            shown = f" ({value[outside].flat[0]})" if value.shape == outside.shape else ""
            return (
                f"the value of site '{site}' at {first_row(outside)}{shown} is outside its "
                "distribution's support"
            )
    place = f" at {first_row(where)}" if where.ndim else ""
    causes = "".join(f"; {cause}" for cause in _incomplete_arguments(prober.call))
    return f"the log density of site '{name}' is not finite{place}{causes}"


def explain_gradient(prober: Prober, z: Arrays, reversible: bool) -> str | None:
    """Which site has a finite log density but not a finite gradient, and in what."""
    z = {name: np.asarray(x, prober.dtype) for name, x in z.items()}
    static = {"outline": prober.outline, "reversible": reversible}
    found = jax.device_get(_gradients(prober.call, prober.constraints, prober.theta, z, **static))
    for site in prober.outline.sites:
        for name, gradient in {**found[site.name][0], **found[site.name][1]}.items():
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(gradient)):
                causes = "".join(f"; {cause}" for cause in _incomplete_arguments(prober.call))
                return f"the gradient of site '{site.name}' in '{name}' is not finite{causes}"
    return None


@compiled
def _gradients(
    call: Call, constraints: Params, theta: Params, z: Params, *, outline: Outline, reversible: bool
) -> Any:
    def gradient(name: str) -> Any:
        def total(theta: Params, z: Params) -> jax.Array:
            return log_probs(call, constraints, theta, z, outline)[name].sum()

        return (jax.grad if reversible else jax.jacfwd)(total, (0, 1))(theta, z)

    return {site.name: gradient(site.name) for site in outline.sites}


def check_start(prober: Prober, z: Arrays, term_units: Arrays, layout: Layout) -> None:
    """Refuse a start at which the loss is not finite, or the data are misread."""
    if any(site.weighted for site in prober.outline.sites):
        _check_weights(prober.outline, details(prober, z)[1], term_units)
    if problem := explain(prober, z):
        check_missing(prober, z)
        raise ValueError(
            f"The loss is not finite at the start: {problem}. Correct or mask that row, or start "
            "the params where the data are possible and give every scale a positive constraint."
        )
    if _incomplete_arguments(prober.call):
        if problem := explain_gradient(prober, z, layout.structure.reversible):
            raise ValueError(
                f"At the start, {problem}. A mask hides a row's data but not its covariates: fill "
                "those with any finite number."
            )
    _check_indices(prober, z)


def _check_weights(outline: Outline, weights: Arrays, term_units: Arrays) -> None:
    for counts in weights.values():
        check_counts(counts)
    counted = [site.name for site in outline.latents if site.weighted]
    if outline.discrete and outline.discrete[0].weighted:
        first = outline.discrete[0]
        for site in outline.sites:
            inside = site.weighted and set(dict(site.plates)) >= set(dict(first.plates))
            if inside and not (weights[site.name] == weights[first.name]).all():
                raise Refused(
                    f"Sites '{first.name}' and '{site.name}' have different frequency weights. Put "
                    "a discrete latent and its data under one frequency_weights."
                )
    if not counted:
        return
    of_unit = np.ones(max(unit.max() for unit in term_units.values()) + 1)
    for name in counted:
        of_unit[term_units[name]] = weights[name]
    for name, unit in term_units.items():
        if ((weights.get(name, 1.0) != of_unit[unit]) & (unit >= 0)).any():
            raise Refused(
                f"Sites '{counted[0]}' and '{name}' belong to one unit, but have different "
                "frequency weights. Weights on a latent need independent units, with all of a "
                "unit's sites under the same frequency_weights."
            )


@compiled
def _index_error(
    call: Call, constraints: Params, theta: Params, z: Params, *, outline: Outline
) -> checkify.Error:
    def evaluate() -> Params:
        return log_probs(call, constraints, theta, z, outline)

    return checkify.checkify(evaluate, checkify.index_checks)()[0]


def _check_indices(prober: Prober, z: Arrays) -> None:
    """JAX reads an index past the end as the last, so that codes counted from 1 fit silently."""
    call = prober.call
    names = [name for name, held in zip(call.names, call.constants, strict=True) if held is None]

    def terms(position: int, array: np.ndarray) -> list[np.ndarray]:
        arrays = (*call.arrays[:position], jnp.asarray(array), *call.arrays[position + 1 :])
        other = Prober(
            replace(call, arrays=arrays), prober.outline, prober.constraints, prober.theta
        )
        return jax.tree.leaves(other.terms(prober.theta, z)[0])

    for position, held in enumerate(call.arrays):
        if not jnp.issubdtype(held.dtype, jnp.integer) or not held.size:
            continue
        array = np.asarray(held)
        top = array == array.max()
        given, beyond, first = (terms(position, x) for x in (array, array + top, array * ~top))
        if not all(map(np.array_equal, given, beyond)) or all(map(np.array_equal, given, first)):
            continue
        if _index_error(call, prober.constraints, prober.theta, z, outline=prober.outline).get():
            raise ValueError(
                f"`{names[position]}` is used as an index, but its value {array.max()} at "
                f"{first_row(top)} is past the end. Number the groups from 0, for example with "
                "pandas.factorize."
            )


@compiled
def _batch_terms(
    call: Call, constraints: Params, theta: Params, z: Params, rows: jax.Array, *, outline: Outline
) -> Params:
    return log_probs(call, constraints, theta, z, outline, rows=rows, masked_jacobians=False)


def check_batches(prober: Prober) -> None:
    """Refuse a model whose terms on a minibatch are not those of the same rows of the whole."""
    outline, batching = prober.outline, prober.outline.batching
    assert batching
    axes = {site.name: dict(site.plates).get(batching.name) for site in outline.sites}
    z = {name: x.astype(prober.dtype) for name, x in prober.draw(prober.theta).items()}
    whole = prober.terms(prober.theta, z)[0]
    rows = np.arange(batching.size, dtype=np.int32)[: -batching.batch_size - 1 : -1]

    def batch(values: Arrays) -> Arrays:
        return {n: x if axes[n] is None else x.take(rows, axes[n]) for n, x in values.items()}

    found = _batch_terms(
        prober.call, prober.constraints, prober.theta, batch(z), rows, outline=outline
    )
    for name, expected in batch(whole).items():
        same_shape = found[name].shape == expected.shape
        if not (same_shape and np.allclose(found[name], expected, 1e-2, 1e-2, equal_nan=True)):
            raise Refused(
                f"On a minibatch, site '{name}' does not follow the indices of plate "
                f"'{batching.name}'. Pass the whole data, and select every array in the plate with "
                "its indices or numpyro.subsample."
            )


def check_deterministic(prober: Prober) -> None:
    z = prober.noise()
    first, second = (prober.terms(prober.theta, z, seed=seed)[0] for seed in (0, 1))
    for site in prober.outline.sites:
        if not np.allclose(first[site.name], second[site.name], equal_nan=True):
            raise Refused(
                f"The density of site '{site.name}' depends on numpyro.prng_key(), as under "
                "dropout, so it is not one fixed function. Turn that randomness off, or draw it "
                "with numpyro.sample."
            )


@compiled
def _support_slopes(
    call: Call, constraints: Params, theta: Params, z: Params, *, outline: Outline
) -> Any:
    def bounds(theta: Params, z: Params) -> Params:
        trace = read(call, outline, constrain(constraints, theta), z, None).trace
        return {
            site.name: [
                jnp.asarray(x, float) for x in jax.tree.leaves(trace[site.name]["fn"].support)
            ]
            for site in outline.sites
            if site.computed_support
        }

    def uneven(tree: Params) -> Params:
        leaves, treedef = jax.tree.flatten(tree)
        slopes = (
            2 + jnp.sin(k + jnp.arange(x.size)).reshape(x.shape) for k, x in enumerate(leaves)
        )
        return jax.tree.unflatten(treedef, slopes)

    by_params = jax.jvp(lambda theta: bounds(theta, z), (theta,), (uneven(theta),))[1]
    return by_params, jax.jvp(lambda z: bounds(theta, z), (z,), (uneven(z),))[1]


def check_supports(prober: Prober) -> None:
    """Refuse data whose support moves with both params and latents: the gradient misses that."""
    if not any(site.computed_support for site in prober.outline.sites):
        return
    for theta, z, _ in prober.points():
        z = {name: x.astype(prober.dtype) for name, x in z.items()}
        found = _support_slopes(prober.call, prober.constraints, theta, z, outline=prober.outline)
        for name in found[0]:
            if all(any((np.abs(x) > 0).any() for x in slopes[name]) for slopes in found):
                raise Refused(
                    f"The support of observed site '{name}' depends on both params and latents, "
                    "and no gradient sees a moving edge. Let the edge depend on a latent alone "
                    "(the centred form), or use a likelihood without hard edges."
                )
