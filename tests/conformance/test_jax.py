"""JAX's transformations, generators, optimisers and meshes, all of which SVI takes."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.example_libraries import optimizers

import numpyro_fourier as nf
from tests.almond.models import normal_means, normal_means_data, normal_means_exact
from tests.conformance.path import KEY, check

pytestmark = pytest.mark.slow

X = normal_means_data()
ON_A_MESH = """
import json
import jax
jax.config.update("jax_num_cpu_devices", 2)
import numpyro_fourier as nf
from tests.almond.models import normal_means, normal_means_data

mesh, key, almond = jax.make_mesh((2,), ("data",)), jax.random.key(0), nf.ALMOND(normal_means)
x = jax.device_put(normal_means_data(), jax.NamedSharding(mesh, jax.P("data")))
state, update = almond.init(key, x), jax.jit(almond.update)
for _ in range(200):
    state, _ = jax.block_until_ready(update(state, x))
with jax.set_mesh(mesh):
    params = almond.run(key, 200, x, progress_bar=False).params
found = [almond.get_params(state), params]
print(json.dumps(jax.tree.map(float, found)))
"""


def test_vmap_fits_several_data_sets_at_once():
    almond, data = nf.ALMOND(normal_means), np.stack([X, 3 + normal_means_data(seed=1)])
    states = jax.tree.map(lambda *x: jnp.stack(x), *(almond.init(KEY, x) for x in data))
    update = jax.jit(jax.vmap(almond.update))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(200):
            states, _ = update(states, data)
        jax.effects_barrier()
    assert not [w for w in caught if issubclass(w.category, nf.ConvergenceWarning)]
    for k, x in enumerate(data):
        params = almond.get_params(jax.tree.map(lambda leaf, k=k: leaf[k], states))
        assert normal_means_exact(x).misses(params).max() < 0.1


def test_another_default_generator():
    with jax.default_prng_impl("rbg"):
        almond, key = nf.ALMOND(normal_means), jax.random.key(0)
        result = almond.run(key, 500, X, progress_bar=False)
        check(result.params, almond.summary(key, result, X), normal_means_exact(X))


def test_an_optimiser_from_jaxs_examples():
    almond = nf.ALMOND(normal_means, optim=optimizers.adam(0.02))
    params = almond.run(KEY, 2000, X, progress_bar=False).params
    assert normal_means_exact(X).misses(params).max() < 0.1


def test_jit_on_a_default_mesh_and_run_inside_one():
    # The number of devices is fixed once JAX has started, hence the new process.
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "check": True}
    output = subprocess.run([sys.executable, "-c", ON_A_MESH], **options).stdout
    stepped, run = json.loads(output.splitlines()[-1])
    assert normal_means_exact(X).misses(stepped).max() < 0.1
    assert normal_means_exact(X).misses(run).max() < 0.1
