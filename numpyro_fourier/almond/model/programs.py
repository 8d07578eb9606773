"""The few programs that are compiled from a model. Checks, fits and reports all share them.

Each takes rows of params and latents. The latents are by site, in unconstrained space, so that the
same programs serve before the independent units are known.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers

from numpyro_fourier.almond.backend import AnyArray, Array, fetched, is_on_mesh, namespace
from numpyro_fourier.almond.model.arguments import Call
from numpyro_fourier.almond.model.compilation import (
    executable,
    in_blocks,
    in_chunks,
    jitted,
    to_model,
)
from numpyro_fourier.almond.model.packing import Packing
from numpyro_fourier.almond.model.params import ParamSpace
from numpyro_fourier.almond.model.reader import (
    Reader,
    is_unwrapped,
    scaled,
    site_distribution,
    site_scale,
)
from numpyro_fourier.almond.model.scans import without_loops
from numpyro_fourier.almond.model.sites import Params, Refused, Sites
from numpyro_fourier.global_sites import held_flat

# Numbers that a call from the host should touch, so that its fixed cost hardly counts.
_CALL_SIZE = 2**15
# A small model is evaluated this many rows at a time, and this many widths of rows in one call.
_BLOCK, _WIDTHS = 16, 4
# Above this many numbers in one row, a second row at once only costs memory.
_LARGE_ROW = 2**18
# Above this many, leaving out the gradients pays for compiling one more program.
_LONG_ROW = 2**16
# Numbers that stay in cache, up to which traced evaluations are vectorised and not looped.
_VECTOR_SIZE = 2**21
# Numbers in a block of a quadrature's nodes, which share all that reads the params alone.
_NODES_SIZE, _MOST_NODES = 2**17, 32
_AFTER_MOMENTS = 2**17  # the least under a long vector's series, whose moments every block pays for
_FEW_CALLS = 8  # for a gradient, of which a fit's take less time than compiling one program
_FEW_FLOPS = 3e7  # likewise, for terms as costly as a gamma function
_SERIES = 16  # times as long as other terms that a Fourier density takes


class Values(NamedTuple):
    """The log joint density at rows of params and latents."""

    terms: Params  # by site and element, times any scale
    priors: Params  # unscaled, of the latents whose terms do not show them
    scales: Params  # of the sites that have one
    total: Array
    score: Array  # the gradient in the params
    grad_z: Params  # and in the latents


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Programs:
    call: Call
    sites: Sites = field(metadata={"static": True})
    space: ParamSpace
    strengths: Array  # a multiplier for each site's terms, by which penalties are tuned
    hidden: Params  # the elements of masked latents that nothing reads, and have no Jacobian
    seed: Array  # of `numpyro.prng_key`, on which no density may depend
    rows: Array | None = None  # the minibatch, or None for all the data
    flat: bool = field(default=False, metadata={"static": True})  # if every nuisance stays at zero

    @staticmethod
    def of(call: Call, sites: Sites, space: ParamSpace) -> "Programs":
        hidden = {site.name: np.ones(site.shape, bool) for site in sites.latents if site.masked}
        rows = None if sites.whole or not sites.batching else np.arange(sites.batching.batch_size)
        strengths, seed = np.ones(len(sites.samples)), np.zeros(2, np.uint32)
        return Programs(call, sites, space, strengths, hidden, seed, rows)

    @cached_property
    def width(self) -> int:
        """The rows that one call from the host takes."""
        size = self.sites.size + self.space.size
        if any(site.scanned for site in self.sites.samples):
            # Each turn of a loop has a fixed cost, which more rows share.
            return 2 ** int(np.clip(np.log2(_VECTOR_SIZE / size), 0, 4 + 2 * (size < 2**9)))
        return 1 if size > _LARGE_ROW else 2 ** int(np.clip(np.log2(_CALL_SIZE / size), 2, 6))

    @cached_property
    def capacity(self) -> int:
        """The rows that one evaluation takes. If above ``width``, unused ones cost nothing."""
        looped = self.width > _BLOCK and not any(site.scanned for site in self.sites.samples)
        return self.width * (_WIDTHS if looped else 1)

    def reader(
        self, params: Params, latents: Params, seed: AnyArray | None = None, **options: Any
    ) -> Reader:
        """The model at unconstrained params and latents."""
        seed = self.seed if seed is None else seed
        params = self.space.constrain(params)
        return Reader(self.call, self.sites, seed, params, latents, rows=self.rows, **options)

    @cached_property
    def _flat(self) -> tuple[tuple, Any, dict]:
        leaves, treedef = jax.tree.flatten(self)
        placed = (x if is_on_mesh(x) else jax.device_put(_for_model(x)) for x in leaves)
        return tuple(placed), treedef, {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_flat"}

    def compiled(self, fn: Callable, *inputs: Any, hot: bool = False) -> Any:
        """The future executable of ``fn(self, *inputs)``, for inputs of these shapes."""
        leaves, treedef, ready = self._flat
        if fn not in ready:
            hot |= fn in _HOT
            ready[fn] = executable(self.call.model.cache, fn, treedef, leaves, *inputs, hot=hot)
        return ready[fn]

    def run(self, fn: Callable, *rows: Any, shared: tuple = (), **options: Any) -> Any:
        """``fn(self, *shared, *rows)`` from the host, on any number of rows."""
        shared, hot = jax.tree.map(to_model, shared), options.pop("hot", False)

        def call(*chunk: Any) -> Any:
            program = self.compiled(fn, *shared, *chunk, hot=hot).result()
            return program(self._flat[0], *shared, *chunk)

        return in_chunks(call, rows, options.pop("width", self.width), **options)

    @cached_property
    def is_spread(self) -> bool:
        return any(map(is_on_mesh, self.call.arrays))

    @property
    def is_large(self) -> bool:
        return self.sites.size > _LONG_ROW

    def on_device(self, fn: Callable, *inputs: Any) -> Any:
        """``fn(self, *inputs)``, whose inputs may be on the devices, where the results stay."""
        inputs = jax.tree.map(to_model, inputs)
        if self.is_spread:  # the inputs may be split in any way, which only jit allows for
            return jitted(self.call.model.cache, fn, True)(self, *inputs)
        return self.compiled(fn, *inputs, hot=True).result()(self._flat[0], *inputs)

    def prepare(self, fn: Callable, *rows: Any, width: int | None = None) -> Any:
        """Start compiling what ``run`` will need for rows like these."""
        shape = (width or self.width,)
        return self.compiled(
            fn, *jax.tree.map(lambda x: to_model(np.zeros(shape + x.shape[1:], x.dtype)), rows)
        )

    def _no_rows(self) -> tuple[np.ndarray, Params]:
        z = {site.name: np.zeros((0, *site.shape, *site.event)) for site in self.sites.latents}
        return np.zeros((0, self.space.size)), z

    def start_compiling(self) -> None:
        """Have the programs compile side by side, the one that is needed first at the front."""
        theta, z = self._no_rows()
        if self.is_large:
            self.prepare(_tangents, theta, z, z)
        self.prepare(_curvatures, theta, z, theta, z)
        if z:
            seeds, fresh = np.zeros((0, 2), np.uint32), np.zeros((0, len(z)), bool)
            self.prepare(_redraws, theta, z, seeds, fresh, width=self._draws_at_once)
        self.prepare(_evaluations, np.zeros(0, np.int32), theta, z, width=self.capacity)

    def evaluate(self, theta: Array, z: Params, count: int, **options: Any) -> Any:
        """``Values`` at ``count`` rows of latents. On the host, the params may have rows too."""
        if isinstance(theta, jax.Array):
            return jax.vmap(lambda z: _evaluate(self, theta, z), axis_size=count)(z)
        rows = (np.arange(count, dtype=np.int32), _rows(theta, count), z)
        return self.run(_evaluations, *rows, width=self.capacity, **options)

    def curvature(self, theta: Array, z: Params, dtheta: Array, dz: Params, **options: Any) -> Any:
        """``Values`` and their derivatives along a direction for each row, from the host."""
        padded = np.zeros((len(dtheta), self.space.size))
        padded[:, : dtheta.shape[1]] = dtheta
        return self.run(_curvatures, _rows(theta, len(dtheta)), z, padded, dz, **options)

    def tangents(self, theta: Array, z: Params, dz: Params, count: int) -> tuple[Params, Params]:
        """From the host: the terms at ``count`` rows of latents, and derivatives along ``dz``."""
        if self.is_large:
            return self.run(_tangents, _rows(theta, count), z, dz)
        return self.curvature(theta, z, np.zeros((count, 0)), dz, reduce=_terms_of)

    def traced_curvature(
        self, theta: Array, z: Params, count: int, dtheta: Array, dz: Params
    ) -> Any:
        """As ``curvature``, at ``count`` rows of latents along one direction."""
        return jax.vmap(lambda z: _curvature(self, theta, z, dtheta, dz), axis_size=count)(z)

    def products(self, theta: Array, z: Params, dz: Params) -> Params:
        """The latents' Hessian at one point times rows of ``dz``, which share all that they can."""
        if isinstance(theta, jax.Array):
            return mapped(lambda dz: _product(self, theta, z, dz), dz, self.sites.size)
        return self.run(_products, dz, shared=(theta, z), width=max(8, self.width))

    @property
    def nodes_at_once(self) -> int:
        series, least = self.sites.has_series and not self.flat, 0.0
        if series and any(site.event > (2,) for site in self.sites.latents):
            least = max(least, np.log2(_AFTER_MOMENTS / self.sites.size))
        size = self.sites.size * (_SERIES if series else 1)
        return 2 ** int(min(max(np.log2(_NODES_SIZE / size), least), np.log2(_MOST_NODES)))

    def _are_few(self, nodes: int) -> bool:
        """Whether the general programs serve these nodes sooner than their own would compile."""
        small = self.width > _BLOCK and not self.sites.has_series
        if not (small and 0 < (calls := nodes * self.space.size / self.width) <= _FEW_CALLS):
            return False
        cache, key = self.call.model.cache, ("flops", self.call.signature)
        if key not in cache:
            found = self.prepare(_curvatures, *2 * self._no_rows()).result().cost_analysis()
            cache[key] = (found or {}).get("flops", 0.0)
        return bool(calls * cache[key] <= _FEW_FLOPS)

    def prepare_nodes(self, packing: Packing, nodes: int) -> None:
        """Start compiling what ``at_nodes`` and ``weighted_score`` need for so many nodes."""
        if self._are_few(nodes):
            return
        z = np.zeros((self.nodes_at_once, packing.num_units, packing.dim))
        inputs = jax.tree.map(
            to_model, (packing, np.zeros(self.space.size), z, z[..., 0], z[:, 0, 0])
        )
        self.compiled(_at_nodes, *inputs[:3])
        self.compiled(_weighted_scores, *inputs)

    def at_nodes(
        self, packing: Packing, theta: Array, z: Array, often: bool = False
    ) -> tuple[Array, Array]:
        """From the host, at rows of packed latents: each unit's terms, and those in no unit.

        A caller that will ask far more ``often`` than one fit does repays any compilation.
        """
        if self._are_few(len(z)) and not often:
            return _by_unit(packing, self.evaluate(theta, packing.unpack(z), len(z)).terms)
        return self.run(_at_nodes, z, shared=(packing, theta), width=self.nodes_at_once)

    def weighted_score(
        self, packing: Packing, theta: Array, z: Array, weights: Array, often: bool = False
    ) -> Array:
        """From the host: the score, where each unit weighs the rows of ``z`` in its own way."""
        if self._are_few(len(z)) and not often:  # by a tangent for each node and param
            size, at = len(theta), packing.unpack(z.repeat(len(theta), 0))
            along = np.tile(np.eye(size), (len(z), 1)), jax.tree.map(np.zeros_like, at)
            units, rest = _by_unit(packing, self.curvature(theta, at, *along, reduce=_terms_of)[1])
            return np.einsum("nu,npu->p", weights, units.reshape(len(z), size, -1)) + rest[:size]
        if spare := -len(z) % self.nodes_at_once:
            z, weights = np.concatenate([z, z[[-1] * spare]]), np.pad(weights, ((0, spare), (0, 0)))
        once = np.eye(1, len(z))[0]  # the terms in no unit are the same in every row
        shared, width = (packing, theta), self.nodes_at_once
        return self.run(_weighted_scores, z, weights, once, shared=shared, width=width).sum(0)

    def on_device_at_nodes(self, packing: Packing, theta: Array, z: Any) -> tuple[Any, Any]:
        """As ``at_nodes``, for one block of them."""
        return self.on_device(_at_nodes, packing.on_device, theta, z)

    def on_device_score(
        self, packing: Packing, theta: Array, z: Any, weights: Any, first: bool
    ) -> np.ndarray:
        """As ``weighted_score``, for one block. The ``first`` has the terms in no unit."""
        once = first * np.eye(1, len(z))[0]
        return fetched(
            self.on_device(_weighted_scores, packing.on_device, theta, z, weights, once)
        )[0]

    def penalty(self, theta: Array) -> Any:
        """Under a trace: the penalties' sum, with nothing else of the model to differentiate."""

        def total(programs: Programs, theta: Array) -> jax.Array:
            z = {site.name: jnp.zeros(site.shape + site.event) for site in self.sites.latents}
            terms = programs.terms(programs.space.unravel(theta), z)[0]
            return _total({site.name: terms[site.name] for site in self.sites.of_kind("penalty")})

        whole = jax.make_jaxpr(total)(self, theta)
        needed = dce_jaxpr(whole.jaxpr, [True], instantiate=True)[0]
        return jaxpr_as_fun(ClosedJaxpr(needed, whole.consts))(*jax.tree.leaves(self), theta)[0]

    @property
    def _draws_at_once(self) -> int:
        """A draw from a series takes a search for a root, too costly to pad a call with."""
        return 1 if self.sites.has_series and self.sites.size * _SERIES > _LARGE_ROW else self.width

    def redraw(self, theta: Array, z: Params, seeds: Array, everything: bool = False) -> Params:
        """Draw from the prior the latents that can be proposed so, or else all that can be."""
        fresh = np.array([everything or site.drawable for site in self.sites.latents])
        if isinstance(theta, jax.Array):
            return jax.vmap(lambda z, seed: _redraw(self, theta, z, seed, fresh))(z, seeds)
        rows = _rows(theta, len(seeds)), z, seeds, _rows(fresh, len(seeds))
        return self.run(_redraws, *rows, width=self._draws_at_once)

    def gradient(self, fn: Callable, *inputs: Any) -> Any:
        """``jax.grad(fn, has_aux=True)`` in every input, in whichever mode the model allows."""
        every = tuple(range(len(inputs)))
        try:
            return jax.grad(fn, every, has_aux=True)(*inputs)
        except Refused:
            raise
        except ValueError:  # as a while_loop raises; any other cause is raised again below
            found = jax.jacfwd(fn, every, has_aux=True)(*inputs)
        self.call.model.cache["forward mode only"] = True
        return found

    def terms(self, params: Params, z: Params) -> tuple[Params, Params, Params]:
        """The terms, priors and scales of one row. However often it is used, it is traced once."""
        fn = _terms_at_once if any(site.scanned for site in self.sites.latents) else _terms
        with held_flat(self.flat):
            return jitted(self.call.model.cache, fn)(self, params, z)


def mapped(fn: Callable, xs: Any, size: int) -> Any:
    """``jax.vmap`` if the evaluations, each of ``size`` numbers, fit in cache; else one by one."""
    count = len(jax.tree.leaves(xs)[0])
    return jax.vmap(fn)(xs) if count * size <= _VECTOR_SIZE else jax.lax.map(fn, xs)


def _for_model(leaf: Any) -> Any:
    return to_model(leaf) if isinstance(leaf, np.ndarray) else leaf


def _rows(vector: np.ndarray, count: int) -> np.ndarray:
    return np.broadcast_to(vector, (count, vector.shape[-1]))


def _terms(programs: Programs, params: Params, z: Params) -> tuple[Params, Params, Params]:
    sites, reader = programs.sites, programs.reader(params, z)
    priors: Params = {}
    if sites.discrete:
        from numpyro_fourier.almond.model.enumeration import summed_terms

        terms, priors, trace = summed_terms(reader, sites)
    else:
        trace, terms = handlers.trace(reader).get_trace(), {}
        for name in (site.name for site in sites.samples):
            log_prob = site_distribution(trace[name]).log_prob(trace[name]["value"])
            terms[name] = scaled(log_prob, site_scale(trace[name]))
    for site in sites.latents:
        log_det = reader.records[site.name][1]
        if site.masked:
            hidden = programs.hidden[site.name]
            if programs.rows is not None and sites.batching:
                hidden = jnp.take(hidden, programs.rows, dict(site.plates)[sites.batching.name])
            log_det = jnp.where(hidden, 0.0, log_det)
        terms[site.name] += scaled(log_det, site_scale(trace[site.name]))
        if site.drawable and is_unwrapped(trace[site.name]):
            priors[site.name] = jnp.full_like(log_det, -np.log(2 * np.pi))
        if site.name in priors:
            priors[site.name] += log_det
    scales = {}
    for strength, site in zip(programs.strengths, sites.samples, strict=True):
        terms[site.name] = jnp.asarray(terms[site.name], float) * strength
        if (scale := site_scale(trace[site.name])) is not None:
            scales[site.name] = jnp.broadcast_to(scale, terms[site.name].shape)
    return terms, priors, scales


_terms_at_once = partial(without_loops, _terms)


def _total(terms: Params) -> jax.Array:
    """The sum of every element. Terms of one shape share a reduction, which is slow on a CPU."""
    by_shape: dict[tuple[int, ...], Any] = {}
    for x in terms.values():
        by_shape[x.shape] = by_shape.get(x.shape, 0) + x
    return sum((x.sum() for x in by_shape.values()), jnp.zeros(()))


def _evaluate(programs: Programs, theta: Array, z: Params, head: Array | None = None) -> Values:
    def total(params: Params, z: Params) -> tuple[jax.Array, tuple]:
        found = programs.terms(params, z)
        value = _total(found[0])
        return value, (*found, value)

    # In both at once, so that forward mode meets no custom_vjp that reverse mode has not opened.
    (score, grad_z), found = programs.gradient(total, programs.space.unravel(theta, head=head), z)
    return Values._make((*found, jnp.asarray(programs.space.ravel(score), theta.dtype), grad_z))


def _curvature(programs: Programs, theta: Array, z: Params, dtheta: Array, dz: Params) -> Any:
    def evaluate(head: Array, z: Params) -> Values:
        return _evaluate(programs, theta, z, head)

    return jax.jvp(evaluate, (theta[: len(dtheta)], z), (dtheta, dz))


def _terms_of(pair: tuple[Values, Values]) -> tuple[Params, Params]:
    return pair[0].terms, pair[1].terms


def _tangent(programs: Programs, theta: Array, z: Params, dz: Params) -> tuple[Params, Params]:
    return _terms_of(_curvature(programs, theta, z, theta[:0], dz))


def _product(programs: Programs, theta: Array, z: Params, dz: Params) -> Params:
    return jax.jvp(lambda z: _evaluate(programs, theta, z).grad_z, (z,), (dz,))[1]


def _by_unit(packing: Packing, terms: Params) -> tuple[Array, Array]:
    """For rows of terms, the sum in each unit, and that of the terms in no unit."""
    units = packing.by_unit(terms)
    xp = namespace(units)
    rest = {name: x for name, x in terms.items() if name not in dict(packing.term_axes)}
    for name, own in packing.term_units.items():
        rest[name] = xp.where(own == packing.num_units, terms[name], 0.0)
    return units, sum((x.reshape(len(x), -1).sum(1) for x in rest.values()), xp.zeros(len(units)))


def at_node(
    programs: Programs, packing: Packing, theta: Array, z: Array, priors: bool = True
) -> tuple[Any, Any]:
    """Under a trace: each unit's terms, with or without the latents' own, and those in no unit."""
    latents = {name: x[0] for name, x in packing.unpack(z[None]).items()}
    terms = programs.terms(programs.space.unravel(theta), latents)[0]
    if not priors:
        terms = terms | {name: jnp.zeros_like(terms[name]) for name in latents}
    units, rest = _by_unit(packing, {name: x[None] for name, x in terms.items()})
    return units[0], rest[0]


def _weighted_scores(
    programs: Programs, packing: Packing, theta: Array, z: Array, weights: Array, once: Array
) -> Array:
    def total(theta: Array) -> tuple[Array, None]:
        units, rest = _at_nodes(programs, packing, theta, z)
        return (weights * units).sum() + once @ rest, None

    return programs.gradient(total, theta)[0][0][None]


def _redraw(programs: Programs, theta: Array, z: Params, seed: Array, fresh: Array) -> Params:
    marks = {site.name: fresh[k] for k, site in enumerate(programs.sites.latents)}
    reader = programs.reader(programs.space.unravel(theta), z, seed, fresh=marks)
    reader()
    return {name: reader.records[name][0] for name in z}


def _by_row(fn: Callable, shared: int = 0) -> Callable:
    def rows(*inputs: Any) -> Any:
        return jax.vmap(lambda row: fn(*inputs[: shared + 1], *row))(inputs[shared + 1 :])

    return rows


def _evaluations(programs: Programs, index: Array, theta: Array, z: Params) -> Values:
    """A short chunk is padded with copies of its rows, so ``index`` shows how many count."""
    if programs.capacity == programs.width:
        return _by_row(_evaluate)(programs, theta, z)
    return in_blocks(_by_row(_evaluate), programs, (theta, z), _BLOCK, index.max() - index[0] + 1)


_curvatures, _redraws, _tangents = _by_row(_curvature), _by_row(_redraw), _by_row(_tangent)
_products, _at_nodes = _by_row(_product, shared=2), _by_row(at_node, shared=2)
_HOT = (_evaluations, _products, _tangents, _at_nodes, _weighted_scores)
