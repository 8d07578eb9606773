"""The one handler under which a model runs, and what is read from a site's message."""

import inspect
import warnings
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to

from numpyro_fourier.almond.backend import AnyArray, as_key
from numpyro_fourier.almond.model import simplexes
from numpyro_fourier.almond.model.families import differentiable
from numpyro_fourier.almond.model.sites import Batching, Params, Refused, Sites

Message = dict[str, Any]
RECORD = "$almond:"
NO_WEIGHT = 2.0**-60  # lost beside any real weight, and far from underflow in float32
_MULTINOMIALS = (dist.MultinomialProbs, dist.MultinomialLogits, dist.DirichletMultinomial)


class Reader(handlers.substitute):
    """Gives a model its params, its latents and its minibatch.

    A latent takes its value from ``given``, in constrained space, or else from ``latents``, in
    unconstrained space, or else from its prior. ``fresh`` marks elements of ``latents`` to draw
    from the prior all the same, and ``simulate`` names observed sites to draw. With ``rows=None`` a
    subsampling plate runs at full size. ``records`` collects each latent's unconstrained value and
    log Jacobian.
    """

    def __init__(
        self,
        call: Any,
        sites: Sites | None,
        seed: Any,
        params: Params,
        latents: Params | None = None,
        *,
        given: Params | None = None,
        fresh: Params | None = None,
        simulate: Collection[str] = (),
        rows: AnyArray | None = None,
    ) -> None:
        self.params, self.latents, self.fresh = params, latents or {}, fresh or {}
        self.given = {**getattr(call, "simulated", {}), **(given or {})}
        self.simulate, self.rows, self.key = simulate, rows, as_key(jnp.asarray(seed))
        self.leaves = sites.leaves if sites else ()
        self.aliases = dict(sites.aliases) if sites else {}
        self.plates: dict[str, Batching] = {}
        self.records: dict[str, Any] = {}
        self.undrawable: set[str] = set()
        self.reversed: set[str] = set()
        self._flows, self._reverse, self._nested = 0, False, False
        # NumPyro asks for a key whenever it builds a module, used or not.
        super().__init__(handlers.seed(call, self.key), substitute_fn=self._value)

    def __enter__(self) -> None:
        self._flows = 0
        super().__enter__()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            given = inspect.signature(msg["fn"]).bind_partial(*msg["args"]).arguments
            self._reverse, self._nested = given.get("reverse", False), True
            self._flows += 1
        elif msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            size, batch_size = msg["args"]
            self.plates[msg["name"]] = Batching(msg["name"], size, batch_size)
            msg["value"] = jnp.arange(size) if self.rows is None else self.rows
            msg["args"] = (size, len(msg["value"]))
        elif msg["type"] == "deterministic" and RECORD in msg["name"]:
            prefix, name = msg["name"].split(RECORD)
            self.aliases[self._flows, name] = prefix + name
            self.records[prefix + name] = msg["value"]
        elif msg["type"] == "sample" and msg["value"] is not None:
            msg["value"] = _observation(msg)
            if not (msg.get("_control_flow_done") or msg.get("done")):
                msg["is_observed"] = True  # a value that the model substitutes is as fixed as data
        super().process_message(msg)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            self._nested = False
        elif msg["type"] == "param" and msg["name"] not in self.params:
            # Traced, as in a fit, so that a bad initial value is reported with its site's name.
            msg["value"] = jax.tree.map(lambda x: x + jnp.zeros(()), msg["value"])

    def _value(self, site: Message) -> Any:
        if site["type"] != "sample":
            return self.params.get(site["name"]) if site["type"] == "param" else None
        name, time = site["name"], site["infer"].get("_scan_current_index")
        if self._nested:
            name = self.aliases.get((self._flows, name), name)
            if self._reverse:
                self.reversed.add(str(name))
            if isinstance(site["scale"], jax.core.Tracer):
                raise Refused(
                    f"Site '{name}' has a scale or frequency weights computed inside scan or cond, "
                    "which NumPyro cannot carry out. Put that handler around the scan instead."
                )
        if name in self.simulate or name in self.leaves:
            return self._simulated(site, name, time)
        if name in self.given:
            return self._now(self.given[name], time)
        if site["value"] is not None or site["is_observed"] or site["fn"].support.is_discrete:
            return None
        fn = site_distribution(site)
        transform = bijection(site)
        if name not in self.latents:
            z = self._draw(site, name, transform, time)
        else:
            z = self._now(self.latents[name], time)
            if name in self.fresh:
                fresh = jnp.broadcast_to(self.fresh[name], self.latents[name].shape)
                z = jnp.where(self._now(fresh, time), self._draw(site, name, transform, time), z)
        value = transform(z)
        if (alpha := simplexes.concentration(fn)) is None:
            log_det, axes = transform.log_abs_det_jacobian(z, value), transform.codomain.event_dim
        else:
            log_det, axes = simplexes.log_jacobian(alpha, z, value), int(z.shape != value.shape)
        batch_shape = jnp.shape(value)[: jnp.ndim(value) - fn.event_dim]
        log_det = dist.util.sum_rightmost(log_det, fn.event_dim - axes)
        record = (z, jnp.broadcast_to(log_det, batch_shape))
        if self._nested:  # only sites get out of scan and cond
            numpyro.deterministic(RECORD + site["name"], record)
        else:
            self.records[name] = record
        return value

    def _now(self, series: jax.Array, time: jax.Array | None) -> jax.Array:
        return series if time is None else series[len(series) - 1 - time if self._reverse else time]

    def _key(self, name: str, time: jax.Array | None) -> jax.Array:
        # Offsets, which unlike `fold_in` add no hash to compile.
        step = jnp.uint32(1 if time is None else time + 1)
        offset = jnp.stack([np.uint32(zlib.crc32(name.encode())), step])
        return as_key(jax.random.key_data(self.key) + offset)

    def _draw(self, site: Message, name: str, transform: Any, time: jax.Array | None) -> jax.Array:
        key, fn, sample_shape = self._key(name, time), site["fn"], site["kwargs"]["sample_shape"]
        if (alpha := simplexes.concentration(fn)) is not None:
            shape = fn.shape(sample_shape)
            return simplexes.draw(key, alpha, shape, transform.inverse_shape(shape) == shape)
        try:
            return transform.inv(fn.sample(key, sample_shape))
        except NotImplementedError:
            self.undrawable.add(name)
            noise = jax.random.logistic if is_unwrapped(site) else jax.random.normal
            return noise(key, transform.inverse_shape(fn.shape(sample_shape)))

    def _simulated(self, site: Message, name: str, time: jax.Array | None) -> jax.Array | None:
        fn = jax.lax.stop_gradient(site["fn"]) if name in self.leaves else site["fn"]
        if site["value"] is not None:
            shape = np.shape(site["value"])[: np.ndim(site["value"]) - fn.event_dim]
            fn = fn.expand(jnp.broadcast_shapes(fn.batch_shape, shape))
        elif sample_shape := site["kwargs"].get("sample_shape"):
            fn = fn.expand((*sample_shape, *fn.batch_shape))
        base, key = innermost(fn), self._key(name, time)
        if type(base) in (dist.BinomialProbs, dist.BinomialLogits):
            # NumPyro draws these one element at a time, several times slower under JAX 0.10.
            return jax.random.binomial(key, base.total_count, base.probs, fn.shape()).astype(int)
        if type(base) in _MULTINOMIALS:  # whose own sampler needs totals that are not traced
            return _multinomial(key, base, fn.shape())
        try:
            return fn.sample(key)
        except (NotImplementedError, TypeError, ValueError) as error:
            self.undrawable.add(name)
            warnings.warn(
                f"Site '{name}' cannot be sampled ({error!r}), so it has no predictive draws.",
                stacklevel=1,
            )
            return None


def _multinomial(key: jax.Array, fn: Any, shape: tuple[int, ...]) -> jax.Array:
    if isinstance(fn, dist.DirichletMultinomial):
        key, other = jax.random.split(key)
        probs = jax.random.dirichlet(other, fn.concentration, shape[:-1])
    else:
        probs = jnp.broadcast_to(fn.probs, shape)
    totals = jnp.broadcast_to(fn.total_count, shape[:-1])
    return jax.random.multinomial(key, totals, probs).astype(int)


def is_unwrapped(site: Message) -> bool:
    """Whether this is ``CircularReparam``'s flat latent, whose density repeats along the line.

    One turn holds all its mass. Logistic noise in unconstrained space is uniform on that turn.
    """
    flat = isinstance(innermost(site_distribution(site)), dist.ImproperUniform)
    return flat and site["name"].endswith("_unwrapped")


def bijection(site: Message) -> Any:
    """The map from unconstrained space to a latent's support."""
    fn = site_distribution(site)
    if is_unwrapped(site):
        return biject_to(dist.constraints.circular)
    try:
        return biject_to(fn.support)
    except NotImplementedError:
        raise Refused(
            f"Latent site '{site['name']}' has support {fn.support}, which has no unconstrained "
            "form. Reparameterise it, for example with "
            "numpyro.infer.reparam.ProjectedNormalReparam."
        ) from None


def _observation(site: Message) -> jax.Array:
    try:
        value = site["value"]
        return jnp.asarray(np.asarray(value) if hasattr(value, "isna") else value)
    except TypeError as error:
        raise TypeError(
            f"The data of site '{site['name']}' are not numbers. Convert them first, for example "
            "with pandas.to_numeric."
        ) from error


def site_distribution(site: Message) -> dist.Distribution:
    """A site's distribution, without a ``to_event`` that only stands in for a plate."""
    fn = site["fn"]
    while isinstance(fn, dist.Independent) and not fn.batch_shape:
        if "_scan_current_index" in site["infer"]:
            break
        fn = fn.base_dist
    return differentiable(fn)


def layers(fn: Any) -> Iterator[dist.Distribution]:
    """A distribution, and then each that it wraps."""
    while isinstance(fn, dist.Distribution):
        yield fn
        fn = vars(fn).get("base_dist")


def probabilities(fn: dist.Distribution) -> dict[str, tuple[Any, bool]]:
    """The arguments that are held as probabilities, and whether each must sum to 1."""
    found = {}
    for layer in layers(fn):
        for part in (layer, vars(layer).get("_mixing_distribution")):
            # OrderedLogistic, for one, works out its parent's probabilities.
            kinds = [vars(kind).get("arg_constraints") for kind in type(part).__mro__]
            for name, constraint in (x for c in kinds if isinstance(c, dict) for x in c.items()):
                sums = constraint is dist.constraints.simplex
                if (sums or constraint is dist.constraints.unit_interval) and name in vars(part):
                    found[name] = vars(part)[name], sums
    return found


def is_shown(fn: dist.Distribution) -> jax.Array:
    """Which elements of the batch no mask hides."""
    shown = jnp.ones(fn.batch_shape, bool)
    for layer in layers(fn):
        if isinstance(layer, dist.MaskedDistribution) and layer.event_dim == fn.event_dim:
            shown &= layer._mask
    return shown


def innermost(fn: dist.Distribution) -> dist.Distribution:
    while isinstance(fn, dist.ExpandedDistribution | dist.MaskedDistribution):
        fn = fn.base_dist
    return fn


def unmasked(fn: dist.Distribution) -> dist.Distribution:
    """The distribution under any masks, or ``fn`` itself if it has none."""
    inner = fn
    while isinstance(inner, dist.ExpandedDistribution | dist.Independent):
        inner = inner.base_dist
    return unmasked(inner.base_dist) if isinstance(inner, dist.MaskedDistribution) else fn


def site_scale(site: Message) -> jax.Array | None:
    """What multiplies a site's term: weights, a user's scale and subsampling alike.

    A weight of 0 becomes one too small to count, so that the unit's chain still has a target.
    """
    if site["scale"] is None:
        return None
    scale = jnp.asarray(site["scale"], float)
    return jnp.where(scale == 0, NO_WEIGHT, scale)


def scaled(log_prob: jax.Array, scale: jax.Array | None) -> jax.Array:
    if scale is None:
        return log_prob
    # A row that stands for nothing may be impossible.
    return scale * jnp.where((scale == NO_WEIGHT) & ~jnp.isfinite(log_prob), 0.0, log_prob)


def plate_axes(site: Message) -> dict[int, str]:
    """The plate along each axis of a site's value. A deterministic site's are told by size."""
    frames = site.get("cond_indep_stack", ())
    if site["type"] not in ("sample", "deterministic") or not hasattr(site["value"], "shape"):
        return {}
    shape = site["value"].shape
    for event_dim in [site["fn"].event_dim] if site["type"] == "sample" else range(len(shape)):
        axes = {len(shape) - event_dim + frame.dim: frame for frame in frames}
        if all(axis >= 0 and shape[axis] == frame.size for axis, frame in axes.items()):
            return {axis: frame.name for axis, frame in axes.items()}
    return {}
