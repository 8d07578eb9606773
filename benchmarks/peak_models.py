"""The density models that ``many_peaks`` compares, each fitted to standardised data.

Every ``fit_*`` function takes training and validation data, a budget of parameters and a seed,
and returns a function that gives the log density. Each model gets several candidate fits, and the
validation data choose among them.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from scipy import special, stats
from sklearn.mixture import GaussianMixture

import numpyro_fourier as nf

STEPS = 1500
BATCH = 512


@partial(jax.jit, static_argnums=0)
def _adam(log_prob, params, rate, key, train, valid):
    """Maximise the likelihood on minibatches, and return the params with their validation score."""
    optimiser = optax.adam(optax.cosine_decay_schedule(rate, STEPS))

    def step(carry, batch):
        params, state = carry
        gradient = jax.grad(lambda p: -log_prob(p, batch).mean())(params)
        updates, state = optimiser.update(gradient, state)
        return (optax.apply_updates(params, updates), state), None

    batches = jax.random.choice(key, train, (STEPS, BATCH))
    params = jax.lax.scan(step, (params, optimiser.init(params)), batches)[0][0]
    return params, log_prob(params, valid).mean()


def _best_by_adam(log_prob, starts, rates, train, valid, seed):
    key = jax.random.key(seed)
    fits = [_adam(log_prob, start, rate, key, train, valid) for start in starts for rate in rates]
    params = fits[int(np.nanargmax([score for _, score in fits]))][0]
    return lambda x: np.asarray(log_prob(params, jnp.asarray(x, jnp.float32)))


@jax.jit
def _fourier(params, x):
    coefs = jnp.concatenate([jnp.array([[1.0, 0.0]]), params["coefs"]])
    return nf.FourierBasis.on_real(coefs, params["loc"], jnp.exp(params["log_scale"])).log_prob(x)


def fit_fourier(train, valid, budget, seed):
    """The paper's model: 2 N coefficients, a location and a scale, without a penalty."""
    zeros = np.zeros(((budget - 2) // 2, 2), np.float32)
    starts = [{"coefs": zeros, "loc": 0.0, "log_scale": float(np.log(s))} for s in (1, 1.5, 2)]
    return _best_by_adam(_fourier, starts, (0.003, 0.02), train, valid, seed)


@jax.jit
def _mixture(params, x):
    components = dist.Normal(params["loc"], jnp.exp(params["log_scale"]))
    return dist.MixtureSameFamily(dist.Categorical(logits=params["logits"]), components).log_prob(x)


def _components(budget):
    return (budget + 1) // 3


def fit_mixture_from_quantiles(train, valid, budget, seed):
    """Gaussians started at quantiles of the data, once narrow and once wide."""
    count = _components(budget)
    loc = np.quantile(train, (np.arange(count) + 0.5) / count)
    starts = [
        {"logits": np.zeros(count), "loc": loc, "log_scale": np.full(count, np.log(width / count))}
        for width in (1.0, 3.0)
    ]
    return _best_by_adam(_mixture, starts, (0.003, 0.01, 0.03), train, valid, seed)


def fit_mixture_from_random_starts(train, valid, budget, seed):
    """Gaussians started as a network's weights are, with no regard to where the data lie."""
    count, rng = _components(budget), np.random.default_rng(seed)
    starts = [
        {name: rng.normal(size=count) for name in ("logits", "loc", "log_scale")} for _ in range(2)
    ]
    return _best_by_adam(_mixture, starts, (0.003, 0.01, 0.03), train, valid, seed)


def fit_mixture_by_em(train, valid, budget, seed):
    """scikit-learn's EM from six k-means starts, at a tenth of its usual tolerance."""
    fits = [
        GaussianMixture(
            _components(budget),
            covariance_type="spherical",
            tol=1e-4,
            max_iter=500,
            random_state=6 * seed + start,
        ).fit(train[:, None])
        for start in range(6)
    ]
    best = max(fits, key=lambda fit: fit.score(valid[:, None]))
    return lambda x: best.score_samples(x[:, None])


def _layer(hidden, layer):
    hidden = (jax.nn.softplus(layer["matrix"])[..., None] * hidden).sum(1) + layer["bias"]
    return hidden + jnp.tanh(layer["gate"]) * jnp.tanh(hidden) if "gate" in layer else hidden


def deep_logit_cdf(network, x):
    """The monotone network of the deep factorized model (Ballé et al. 2018, arXiv 1802.01436)."""
    first, middle, last = network
    hidden = _layer(x[None], first)
    hidden = jax.lax.scan(lambda h, layer: (_layer(h, layer), None), hidden, middle)[0]
    return _layer(hidden, last)[0]


@jax.jit
def _deep_factorized(network, x):
    logit, slope = jax.jvp(partial(deep_logit_cdf, network), (x,), (jnp.ones_like(x),))
    return jnp.log(slope) + jax.nn.log_sigmoid(logit) + jax.nn.log_sigmoid(-logit)


def _deep_start(width, depth, train):
    """Start at a logistic cdf, with each unit's bend at its own quantile of the data."""
    units = width * depth
    centres = np.quantile(train, (np.arange(units) + 0.5) / units).reshape(width, depth).T
    steepness = float(units)

    def layer(inputs, gain, bias, gated=True):
        matrix = np.full((len(bias), inputs), np.log(np.expm1(gain / inputs)))
        gate = {"gate": np.zeros((len(bias), 1))} if gated else {}
        return {"matrix": matrix, "bias": bias[:, None], **gate}

    shifts = steepness * (centres[:-1].mean(1, keepdims=True) - centres[1:])
    middle = jax.tree.map(lambda *parts: np.stack(parts), *(layer(width, 1, s) for s in shifts))
    last = layer(width, 1.7 / steepness, 1.7 * centres[-1:].mean(1), gated=False)
    return layer(1, steepness, -steepness * centres[0]), middle, last


def fit_deep_factorized(train, valid, budget, seed):
    """The largest networks within the budget: three hidden layers, or many of width one."""

    def largest(shapes):
        networks = [_deep_start(*shape, train) for shape in shapes]
        return [n for n in networks if sum(a.size for a in jax.tree.leaves(n)) <= budget][-1]

    wide = largest((width, 3) for width in range(1, budget // 6))
    deep = largest((1, depth) for depth in range(2, budget // 3 + 1))
    return _best_by_adam(_deep_factorized, [wide, deep], (0.01, 0.03, 0.1), train, valid, seed)


def fit_kde(train, valid, budget, seed):
    """A Gaussian kernel on finely binned data. It keeps all the data, so has no budget."""
    counts, edges = np.histogram(train, 1024)
    centres, counts = ((edges[1:] + edges[:-1]) / 2)[counts > 0], counts[counts > 0]

    def log_density(width, x):
        kernels = stats.norm.logpdf(x[:, None], centres, width)
        return special.logsumexp(kernels, 1, counts / counts.sum())

    widths = np.geomspace(0.004, 0.03, 6)
    return partial(log_density, max(widths, key=lambda width: log_density(width, valid).mean()))


MODELS = {
    "FourierBasis": fit_fourier,
    "mixture, EM": fit_mixture_by_em,
    "mixture, quantile start": fit_mixture_from_quantiles,
    "mixture, random start": fit_mixture_from_random_starts,
    "deep factorized": fit_deep_factorized,
    "KDE": fit_kde,
}
