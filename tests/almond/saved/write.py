"""Writes this folder's fits in the format of whichever release is installed.

``python tests/almond/saved/write.py VERSION``. Version 1 is from commit bc1a178.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax

import numpyro_fourier as nf

X = np.random.default_rng(0).normal(2.0, 1.8, 60)


def scale():
    return numpyro.param("sd", 1.0, constraint=dist.constraints.positive)


def nested(school, room, y):
    mu = numpyro.param("mu", 0.0)
    with numpyro.plate("schools", 3):
        a = numpyro.sample("a", dist.Normal(mu, 2.0))
    with numpyro.plate("rooms", len(school)):
        b = numpyro.sample("b", dist.Normal(a[school], 1.0))
    numpyro.sample("y", dist.Normal(b[room], scale()), obs=y)


def means(x, num_freqs=0, subsample_size=None):
    prior = dist.Normal(numpyro.param("mu", 0.0), scale())
    prior = nf.fourier_param("shape", num_freqs, prior) if num_freqs else prior
    with numpyro.plate("units", len(x), subsample_size=subsample_size):
        u = numpyro.sample("u", prior)
        numpyro.sample("x", dist.Normal(u, 1.0), obs=numpyro.subsample(x, event_dim=0))


CASES = {
    "default": (
        lambda: nf.ALMOND(nested, num_chains=4),
        (np.array([0, 1, 1, 2, 2, 2]), np.arange(60) % 6, X),
    ),
    "adam": (
        lambda: nf.ALMOND(means, optim=optax.adam(0.1), num_chains=4, subsample_size=20),
        (X,),
    ),
    "fourier": (lambda: nf.ALMOND(means, num_chains=4, num_freqs=3), (X,)),
}

if __name__ == "__main__":
    for name, (make, args) in CASES.items():
        almond, path = make(), Path(__file__).with_name(f"version_{sys.argv[1]}_{name}.npz")
        result = almond.run(jax.random.key(0), 80, *args)
        almond.save(path, result.state)
        trace = almond.get_trace(result)
        expected = {
            "steps": result.state.step,
            "params": result.params,
            "losses": trace["loss"],
            "mu": trace["params"]["mu"],
            "loss": almond.evaluate(result.state, *args),
        }
        path.with_suffix(".json").write_text(
            json.dumps(jax.tree.map(lambda x: x.tolist(), expected))
        )
