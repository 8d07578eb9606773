"""The values of a model's sites at draws of its params and latents, and data simulated there."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental import checkify
from numpyro import handlers

from numpyro_fourier.almond import memory
from numpyro_fourier.almond.backend import as_key, fetched, words
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing, Rng, Watch
from numpyro_fourier.almond.model import checks
from numpyro_fourier.almond.model.compilation import jitted, to_model
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.reader import (
    RECORD,
    is_shown,
    layers,
    plate_axes,
    scaled,
    site_distribution,
    site_scale,
)
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.results.sampling import Draw
from numpyro_fourier.almond.results.warning import warn

_AT_ONCE = 2**21  # numbers
_COMPOSITIONS = (
    dist.MultinomialProbs,
    dist.MultinomialLogits,
    dist.DirichletMultinomial,
    dist.Dirichlet,
)


def _trace(programs: Programs, theta: jax.Array, z: Params, seed: Any) -> dict[str, Any]:
    """With discrete latents drawn from their posterior, and those that nothing reads afresh."""
    sites, params, given = programs.sites, programs.space.unravel(theta), {}
    if sites.discrete:
        from numpyro_fourier.almond.model.enumeration import draw_discrete

        given = draw_discrete(programs.reader(params, z, seed), sites, as_key(~seed))
    fresh = {
        site.name: programs.hidden[site.name].reshape(site.shape + (1,) * len(site.event))
        for site in sites.latents
        if site.masked
    }
    trace = handlers.trace(programs.reader(params, z, seed, given=given, fresh=fresh)).get_trace()
    return {name: site for name, site in trace.items() if RECORD not in name}


def _unobserved(programs: Programs, trace: dict[str, Any]) -> Params:
    sites = programs.sites
    names = [*(site.name for site in sites.latents + sites.discrete), *sites.leaves]
    return {n: s["value"] for n, s in trace.items() if n in names or s["type"] == "deterministic"}


def _posterior(programs: Programs, theta: jax.Array, z: Params, seeds: jax.Array) -> Params:
    def one(*row: Any) -> Params:
        trace = _trace(programs, *row)
        observed = (trace[site.name] for site in programs.sites.of_kind("observed"))
        terms = {
            s["name"]: scaled(site_distribution(s).log_prob(s["value"]), site_scale(s))
            for s in observed
        }
        return {"posterior": _unobserved(programs, trace), "log_likelihood": terms}

    # Under vmap and JAX 0.10, NumPyro's binomial sampler can loop for ever. The likely cause, two
    # copies of the loop's test that round differently, could strike any rejection sampler.
    return jax.lax.map(lambda row: one(*row), (theta, z, seeds))


def _simulation(programs: Programs, theta: jax.Array, given: Params, seeds: jax.Array) -> Params:
    sites = programs.sites
    names = [
        s.name for s in sites.samples if s.kind not in ("factor", "penalty") and s.name not in given
    ]
    observed = [site.name for site in sites.of_kind("observed")]

    def one(theta: jax.Array, given: Params, seed: jax.Array) -> Params:
        reader = programs.reader(
            programs.space.unravel(theta), {}, seed, given=given, simulate=observed
        )
        trace = handlers.trace(reader).get_trace()
        shown = {
            *names,
            *(n for n, s in trace.items() if s["type"] == "deterministic" and RECORD not in n),
        }
        return {name: trace[name]["value"] for name in shown - reader.undrawable}

    return jax.lax.map(lambda row: one(*row), (theta, given, seeds))


@functools.cache
def _simulation_given(names: tuple[str, ...]) -> Any:
    """A function of its own for each set of inputs, since programs are kept by function."""
    return functools.partial(_simulation)


def simulate(programs: Programs, theta: np.ndarray, given: Params, rng: Rng) -> Params:
    """For rows of params: every site that is not ``given``, drawn from the model."""
    return programs.run(
        _simulation_given(tuple(sorted(given))), theta, given, words(rng, len(theta))
    )


def _slopes(programs: Programs, theta: jax.Array, given: Params, directions: jax.Array) -> Params:
    drawn = jax.tree.map(
        lambda x: x[0], _simulation(programs, theta[None], given, jnp.asarray(programs.seed)[None])
    )
    data = {name: x[0] for name, x in given.items()} | drawn

    def terms(theta: jax.Array) -> Params:
        reader = programs.reader(programs.space.unravel(theta), {}, given=data)
        trace = handlers.trace(reader).get_trace()
        sites = (trace[site.name] for site in programs.sites.samples if site.name in drawn)
        return {x["name"]: site_distribution(x).log_prob(x["value"]) for x in sites}

    return jax.vmap(lambda x: jax.jvp(terms, (theta,), (x,))[1])(directions)


def slopes(programs: Programs, theta: np.ndarray, given: Params, directions: np.ndarray) -> Params:
    """Of the log density of each simulated value, along rows of ``directions`` in the params."""
    inputs = jax.tree.map(to_model, (theta, {n: x[:1] for n, x in given.items()}, directions))
    return jax.tree.map(fetched, jitted(programs.call.model.cache, _slopes)(programs, *inputs))


def check_indices(programs: Programs, theta: np.ndarray, given: Params) -> None:
    """Refuse to predict for a group that the latents do not have."""
    theta, given = jax.tree.map(lambda x: to_model(x[: programs.width]), (theta, given))

    def outputs(programs: Programs) -> Params:
        return simulate(programs, theta, given, np.random.default_rng(0))

    def confirmed() -> bool:
        checked = jax.jit(checkify.checkify(_simulation, checkify.index_checks))
        return bool(checked(programs, theta, given, np.zeros((len(theta), 2), np.uint32))[0].get())

    fix = "For a new group, make its plate large enough and name its site in `redraw`."
    checks.check_indices(programs, outputs, confirmed, fix)


class Layout(NamedTuple):
    """The observed data."""

    data: Params
    shares: Params  # how much of an observation each number of the data is: 0 if it is masked


def _shares(site: dict[str, Any]) -> jax.Array:
    fn = site_distribution(site)
    shown = is_shown(fn).reshape(fn.batch_shape + (1,) * fn.event_dim)
    # The counts or shares of several categories are one observation.
    whole = [x.event_shape[-1] for x in layers(fn) if isinstance(x, _COMPOSITIONS)]
    return shown / (whole[0] if whole else 1.0)


def _data(programs: Programs, theta: jax.Array, z: Params) -> tuple[Params, Params]:
    trace = _trace(programs, theta[0], {name: x[0] for name, x in z.items()}, programs.seed)
    sites = {
        n: s for n, s in trace.items() if s["type"] != "plate" and hasattr(s["value"], "shape")
    }
    found = {name: (site["value"].shape, plate_axes(site)) for name, site in sites.items()}
    programs.call.model.cache["variables", programs.sites] = found
    observed = [trace[site.name] for site in programs.sites.of_kind("observed")]
    data = {site["name"]: jnp.asarray(site["value"])[None] for site in observed}
    return data, {site["name"]: _shares(site)[None] for site in observed}


def variables(chains: Chains) -> dict[str, tuple[tuple[int, ...], dict[int, str]]]:
    """The shape and the plates of every site, for which nothing need be compiled."""
    programs, z = chains.joint.programs, chains.joint.packing.unpack(chains.position[:1])
    cache, key = programs.call.model.cache, ("variables", programs.sites)
    if key not in cache:
        inputs = jax.tree.map(to_model, (chains.theta[None], z))
        jax.eval_shape(functools.partial(_data), programs, *inputs)
    return cache[key]


def layout(chains: Chains) -> Layout:
    programs, z = chains.joint.programs, chains.joint.packing.unpack(chains.position[:1])
    return Layout(
        *jax.tree.map(lambda x: x[0], programs.run(_data, chains.theta[None], z, width=1))
    )


def _latents(joint: Joint, posterior: Params) -> Params:
    return {site.name: posterior[site.name] for site in joint.sites.latents + joint.sites.discrete}


def _store(whole: Params, part: Params, first: int, chains: int, count: int) -> Params:
    """Put rows, which are by draw and then chain, in their places by chain and then draw."""
    if not first:
        whole = jax.tree.map(
            lambda x: np.empty((chains, count, *x.shape[1:]), to_model(x[:0]).dtype), part
        )
    for out, x in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
        used = len(x) // chains
        out[:, first : first + used] = x.reshape(used, chains, *x.shape[1:]).swapaxes(0, 1)
    return whole


def collect(
    chains: Chains,
    source: Iterator[Draw],
    count: int,
    rng: Rng,
    everything: bool = False,
    with_params: bool = False,
    watch: Watch | None = None,
) -> tuple[dict[str, Params], np.ndarray, Mixing]:
    """ArviZ's groups, or the posterior alone, and the params, by chain and then draw.

    Without ``with_params`` the draws must be at the chains' own params, which are not returned.
    A ``watch`` that is given has seen earlier draws of the same chains.
    """
    joint, num_chains, watch = chains.joint, len(chains.position), watch or Watch(chains, count)
    programs, length = joint.programs, max(1, _AT_ONCE // (num_chains * joint.cost))
    groups: Params = {}
    predictive: Params = {}
    for first in range(0, count, length):
        used = min(length, count - first)
        theta, z, rates = map(np.concatenate, zip(*itertools.islice(source, used), strict=True))
        found = programs.run(_posterior, theta, joint.packing.unpack(z), words(rng, len(z)))
        if everything:
            found["sample_stats"] = {"lp": joint.evaluate(theta, z).total, "acceptance_rate": rates}
            # A sampler takes long to compile, which it can do while the chains go on.
            given = _latents(joint, found["posterior"])
            programs.prepare(_simulation_given(tuple(sorted(given))), theta, given, words(rng, 1))
        else:
            del found["log_likelihood"]
        found["theta"] = theta[:, : theta.shape[1] * with_params]
        if not first:  # the predictive draws, still to come, are about as many as their densities
            kept = jax.tree.leaves((found, found.get("log_likelihood")))
            memory.check_draws(sum(x[:num_chains].nbytes for x in kept), count)
        groups = _store(groups, found, first, num_chains, count)
        for draw in np.split(z, used):
            watch.add(draw)
    thetas = groups.pop("theta")
    at = thetas if with_params else np.broadcast_to(chains.theta, (*thetas.shape[:2], len(theta.T)))
    for first in range(0, count if everything else 0, length):
        theta, given = jax.tree.map(
            lambda x, k=first: np.concatenate(x[:, k : k + length].swapaxes(0, 1)),
            (at, _latents(joint, groups["posterior"])),
        )
        fresh = simulate(programs, theta, given, rng)
        fresh = {name: fresh[name] for name in groups["log_likelihood"] if name in fresh}
        predictive = groups["posterior_predictive"] = _store(
            predictive, fresh, first, num_chains, count
        )
    return groups, thetas, watch.mixing()


def portions(
    chains: Chains, source: Iterator[Draw], count: int, rng: Rng
) -> Iterator[tuple[np.ndarray, Params]]:
    """Rows of the params and the posterior's sites, ``count`` in all, a portion at a time."""
    width = len(chains.position)
    rows = width * max(1, memory.HELD // (width * chains.joint.size))
    watch = Watch(chains, -(-count // width))  # a portion alone may be too short for R-hat

    def merged(x: np.ndarray) -> np.ndarray:
        return x.swapaxes(0, 1).reshape(x.shape[0] * x.shape[1], *x.shape[2:])[: count - first]

    for first in range(0, count, rows):
        each = -(-min(rows, count - first) // width)
        groups, theta, mixing = collect(chains, source, each, rng, with_params=True, watch=watch)
        if first + rows >= count:
            warn(mixing.complaint)
        yield jax.tree.map(merged, (theta, groups["posterior"]))


def joined(parts: Iterator[Any], count: int) -> Any:
    """Trees of rows, ``count`` in all, as one tree."""
    whole, first = None, 0
    for part in parts:
        leaves = jax.tree.leaves(part)
        if len(leaves[0] if leaves else range(count)) == count:
            return part
        if whole is None:
            memory.check_draws(sum(x[:1].nbytes for x in leaves), count)
            whole = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), part)
        for out, x in zip(jax.tree.leaves(whole), leaves, strict=True):
            out[first : first + len(x)] = x
        first += len(leaves[0])
    return whole
