"""The families of a response, and their links."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy.special
from jax import nn
from jax.scipy import special

_FAR_BELOW = -30.0  # where the complementary log-log is the logit, to rounding


class Link(NamedTuple):
    forward: Callable  # in NumPy, since no model needs it
    inverse: Callable
    logit: Callable = special.logit  # of the inverse, without its rounding to 0 or 1


def _same(x: Any) -> Any:
    return x


def _probit_logit(eta: jax.Array) -> jax.Array:
    sign = jnp.where(eta > 0, 1.0, -1.0)
    tail = special.log_ndtr(-sign * eta)
    return sign * (jnp.log1p(-jnp.exp(tail)) - tail)


def _cloglog_logit(eta: jax.Array) -> jax.Array:
    hazard = jnp.exp(jnp.maximum(eta, _FAR_BELOW))
    return jnp.where(eta < _FAR_BELOW, eta, hazard + jnp.log(-jnp.expm1(-hazard)))


LINKS = {
    "identity": Link(_same, _same),
    "log": Link(np.log, jnp.exp),
    "inverse": Link(np.reciprocal, jnp.reciprocal),
    "sqrt": Link(np.sqrt, jnp.square),
    "logit": Link(scipy.special.logit, nn.sigmoid, _same),
    "probit": Link(scipy.special.ndtri, special.ndtr, _probit_logit),
    "cloglog": Link(
        lambda p: np.log(-np.log1p(-p)), lambda x: -jnp.expm1(-jnp.exp(x)), _cloglog_logit
    ),
}
_OF_PROBABILITIES = ("logit", "probit", "cloglog")


class Given(NamedTuple):
    """What a response's distribution depends on."""

    link: Link
    eta: Any
    dispersion: Any = None
    extra: Any = None  # the trials, the degrees of freedom, or the cutpoints

    @property
    def mean(self) -> jax.Array:
        return self.link.inverse(self.eta)

    @property
    def logit(self) -> jax.Array:
        return self.link.logit(self.eta)


def _beta(x: Given) -> dist.Distribution:
    return dist.Beta(x.dispersion * nn.sigmoid(x.logit), x.dispersion * nn.sigmoid(-x.logit))


class Ordinal(dist.Distribution):
    """The cumulative link model. A row's probability reads only the two cutpoints around it."""

    pytree_data_fields, pytree_aux_fields = ("eta", "cutpoints"), ("link",)

    def __init__(self, link: Link, eta: jax.Array, cutpoints: jax.Array) -> None:
        self.link, self.eta, self.cutpoints = link, eta, jnp.asarray(cutpoints)
        super().__init__(jnp.shape(eta))

    @dist.constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> dist.constraints.Constraint:
        return dist.constraints.integer_interval(0, len(self.cutpoints))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        noise = jax.random.logistic(key, (*self.shape(sample_shape), 1))
        return (self.link.logit(self.cutpoints - self.eta[..., None]) < noise).sum(-1)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        """As a product, which no difference of cdfs rounds away."""
        first, last = value == 0, value == len(self.cutpoints)
        ends = (jnp.take(self.cutpoints, k, mode="clip") for k in (value - 1, value))
        below, above = (self.link.logit(x - self.eta) for x in ends)
        between = jnp.log(-jnp.expm1(jnp.where(first | last, -1.0, below - above)))
        found = jnp.where(first, 0.0, nn.log_sigmoid(-below))
        found += jnp.where(last, 0.0, nn.log_sigmoid(above))
        return found + jnp.where(first | last, 0.0, between)


def _chances(x: Given) -> jax.Array:
    return jnp.exp(Ordinal(x.link, x.eta[..., None], x.extra).log_prob(np.arange(len(x.extra) + 1)))


class Range(NamedTuple):
    words: str
    holds: Callable[[np.ndarray], np.ndarray]


_REAL = Range("finite numbers", np.isfinite)
_POSITIVE = Range("positive numbers", lambda y: y > 0)
_COUNTS = Range("whole numbers from 0", lambda y: (y >= 0) & (y == y.round()))


class Family(NamedTuple):
    links: tuple[str, ...]  # the usual one first
    range: Range
    distribution: Callable[[Given], dist.Distribution]
    dispersion: str | None = None  # its name
    start: Callable[[np.ndarray], float] = lambda y: 1.0  # for that, from the response alone
    inflatable: bool = True
    mean: Callable[[Given], jax.Array] = lambda x: x.mean
    mean_link: str | None = None  # for intervals of the mean, if the family's own does not serve


FAMILIES = {
    "normal": Family(
        ("identity", "log"),
        _REAL,
        lambda x: dist.Normal(x.mean, x.dispersion),
        "sigma",
        np.std,
        False,
    ),
    "student_t": Family(
        ("identity", "log"),
        _REAL,
        lambda x: dist.StudentT(x.extra, x.mean, x.dispersion),
        "sigma",
        np.std,
        False,
    ),
    "bernoulli": Family(
        _OF_PROBABILITIES,
        Range("0 or 1, or two labels", lambda y: (y == 0) | (y == 1)),
        lambda x: dist.Bernoulli(logits=x.logit),
        inflatable=False,
    ),
    "binomial": Family(
        _OF_PROBABILITIES, _COUNTS, lambda x: dist.Binomial(x.extra, logits=x.logit)
    ),
    "poisson": Family(("log", "identity", "sqrt"), _COUNTS, lambda x: dist.Poisson(x.mean)),
    "negative_binomial": Family(
        ("log", "identity", "sqrt"),
        _COUNTS,
        lambda x: dist.NegativeBinomial2(x.mean, x.dispersion),
        "concentration",
    ),
    "gamma": Family(
        ("log", "inverse", "identity"),
        _POSITIVE,
        lambda x: dist.Gamma(x.dispersion, x.dispersion / x.mean),
        "concentration",
        lambda y: y.mean() ** 2 / y.var(),
        mean_link="log",
    ),
    "beta": Family(
        _OF_PROBABILITIES,
        Range("numbers strictly between 0 and 1", lambda y: (y > 0) & (y < 1)),
        _beta,
        "concentration",
        lambda y: y.mean() * (1 - y.mean()) / y.var(),
    ),
    "lognormal": Family(
        ("log",),
        _POSITIVE,
        lambda x: dist.LogNormal(x.eta, x.dispersion),
        "sigma",
        lambda y: np.log(y).std(),
        mean=lambda x: jnp.exp(x.eta + x.dispersion**2 / 2),
    ),
    "ordinal": Family(
        _OF_PROBABILITIES,
        _COUNTS,
        lambda x: Ordinal(x.link, x.eta, x.extra),
        inflatable=False,
        mean=_chances,
        mean_link="logit",
    ),
}


class Hurdle(dist.Distribution):
    """Zero with the probability ``gate``, and otherwise a continuous, positive draw."""

    pytree_data_fields = ("base_dist", "gate_logits")
    support = dist.constraints.nonnegative

    def __init__(self, base_dist: dist.Distribution, gate_logits: jax.Array) -> None:
        self.base_dist, self.gate_logits = base_dist, gate_logits
        super().__init__(jnp.broadcast_shapes(base_dist.batch_shape, jnp.shape(gate_logits)))

    @property
    def gate(self) -> jax.Array:
        return nn.sigmoid(self.gate_logits)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        first, second = jax.random.split(key)
        zero = jax.random.bernoulli(first, self.gate, self.shape(sample_shape))
        return jnp.where(zero, 0.0, self.base_dist.sample(second, sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        positive = self.base_dist.log_prob(jnp.where(value == 0, 0.5, value))
        return jnp.where(value == 0, self.gate_logits, positive) + nn.log_sigmoid(-self.gate_logits)


def inflated(base: dist.Distribution, logits: jax.Array) -> dist.Distribution:
    if base.is_discrete:
        return dist.ZeroInflatedDistribution(base, gate_logits=logits)
    return Hurdle(base, logits)
