"""The simulations of Qiu and Wang's ALMOND paper, with its VAE stage and fixed-step ULA beside."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import Predictive
from scipy import stats

import numpyro_fourier as nf
from problems.normal_means import PROBLEMS, distances, empirical_cdf


def network_means(x):
    with numpyro.plate("units", len(x)):
        u = nf.implicit_prior("u", init_loc=x.mean(), init_scale=x.std())
        numpyro.sample("x", dist.Normal(u, 1.0), obs=x)


def fourier_means(x):
    scale = numpyro.param("scale", x.std(), constraint=dist.constraints.positive)
    prior = nf.fourier_param("shape", 12, dist.Normal(numpyro.param("loc", x.mean()), scale))
    with numpyro.plate("units", len(x)):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", prior), 1.0), obs=x)


def encode(features, dim):
    """An amortised normal guide for the noise of ``implicit_prior("u")``."""
    rng = np.random.default_rng(0)
    start = rng.standard_normal((features.shape[1] + 1, 32)) / np.sqrt(features.shape[1])
    inner, outer = numpyro.param("encoder", (jnp.asarray(start, float), jnp.zeros((33, 2 * dim))))
    out = jnp.tanh(features @ inner[1:] + inner[0]) @ outer[1:] + outer[0]
    with numpyro.plate("units", len(features)):
        numpyro.sample("u_z", dist.Normal(out[:, :dim], jnp.exp(out[:, dim:])).to_event(1))


def means_guide(x):
    encode(((x - x.mean()) / x.std())[:, None], 1)


def poisson_mixed(x, z, y):
    beta = numpyro.param("beta", jnp.zeros(5))
    with numpyro.plate("units", len(y)):
        u = nf.implicit_prior("u", 5)
        numpyro.sample("y", dist.Poisson(jnp.exp(x @ beta + (z * u).sum(-1))), obs=y)


def mixed_guide(x, z, y):
    count = jnp.log1p(y)[:, None]
    encode(jnp.hstack([5 * x, 5 * z, count, 5 * z * count]), 5)


MARGIN = stats.gamma(2, loc=-2)


def simulate_mixed(seed, size=10_000):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(0, 0.2, (2, size, 5))
    beta = rng.uniform(-2, 2, 5)
    # Clayton's copula, by Marshall and Olkin's construction.
    ranks = (1 + rng.exponential(size=(size, 5)) / rng.gamma(0.5, size=(size, 1))) ** -0.5
    return (x, z, rng.poisson(np.exp(x @ beta + (z * MARGIN.ppf(ranks)).sum(1)))), beta


def prior_draws(model, params, args, count=100_000):
    """Draws of u, or of its first entry, from a fitted prior."""
    predictive = Predictive(model, params=params, num_samples=count // len(args[0]), parallel=True)
    u = np.asarray(predictive(jax.random.key(0), *args)["u"])
    return u if u.ndim == 2 else u[..., 0]


def methods(model, guide, steps):
    """Each method as a function from a key and data to params."""
    default, vae = nf.ALMOND(model), nf.ALMOND(model, guide)
    # Alternating back-propagation: the paper's first step size and its chain length, held fixed.
    fixed = nf.ALMOND(
        model, optim=optax.adam(0.003), kernel=nf.ULA(0.01), chain_length=10, num_chains=1
    )
    return {
        "ALMOND": lambda key, *args: default.run(key, steps, *args, progress_bar=False).params,
        "ALMOND.fit": lambda key, *args: default.fit(key, *args, progress_bar=False).params,
        "VAE stage": lambda key, *args: vae.get_params(vae.init(key, *args)),
        "fixed-step ULA": lambda key, *args: (
            fixed.run(key, steps, *args, progress_bar=False).params
        ),
    }


def timed(method, seed, *args):
    started = time.perf_counter()
    return jax.block_until_ready(method(jax.random.key(seed), *args)), time.perf_counter() - started


def normal_means(seeds, chosen):
    print("| prior | method | " + " | ".join(f"{name}: KS / W1 / s" for name in PROBLEMS) + " |")
    fits = [
        ("network", network_means, *m) for m in methods(network_means, means_guide, 500).items()
    ]
    series = methods(fourier_means, None, 400)
    fits += [("Fourier", fourier_means, name, series[name]) for name in ("ALMOND", "ALMOND.fit")]
    for prior, model, name, method in fits:
        if chosen and name not in chosen:
            continue
        cells = []
        for problem in PROBLEMS.values():
            found = []
            for seed in seeds:
                x = problem.simulate(seed)
                params, seconds = timed(method, seed, x)
                cdf = empirical_cdf(prior_draws(model, params, (x,)))
                found.append([*distances(cdf, problem.cdf), seconds])
            cells.append("{:.3f} / {:.3f} / {:.1f}".format(*np.median(found, 0)))
        print(f"| {prior} | {name} | " + " | ".join(cells) + " |", flush=True)


def mixed_model(seeds, chosen):
    print("| method | KS | W1 | error of beta | seconds |")
    for name, method in methods(poisson_mixed, mixed_guide, 300).items():
        if chosen and name not in chosen:
            continue
        found = []
        for seed in seeds:
            args, beta = simulate_mixed(seed)
            params, seconds = timed(method, seed, *args)
            cdf = empirical_cdf(prior_draws(poisson_mixed, params, args))
            error = np.linalg.norm(params["beta"] - beta)
            found.append([*distances(cdf, MARGIN.cdf), error, seconds])
        print(
            "| {} | {:.3f} | {:.3f} | {:.3f} | {:.0f} |".format(name, *np.median(found, 0)),
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=5000)
    parser.add_argument("--replicates", type=int, default=20)
    parser.add_argument("--mixed-replicates", type=int, default=5)
    parser.add_argument("--method", action="append", help="run only this method")
    options = parser.parse_args()
    for study, count in (
        (normal_means, options.replicates),
        (mixed_model, options.mixed_replicates),
    ):
        if count:
            study(range(options.first_seed, options.first_seed + count), options.method)


if __name__ == "__main__":
    main()
