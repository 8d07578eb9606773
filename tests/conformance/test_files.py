"""Saved fits and pickles, in the awkward cases."""

import pickle
import re
import stat

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.distributions import constraints

import numpyro_fourier as nf
from tests.conformance.path import KEY, naming

X = np.random.default_rng(0).normal(0, 2, 30)


def spread(x, constraint=constraints.positive):
    sd = numpyro.param("sd", 1.0, constraint=constraint)
    with numpyro.plate("units", 30):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal(0, sd)), 1), obs=x)


def go_on(almond, state):
    return almond.run(KEY, 10, X, init_state=state, progress_bar=False)


@pytest.fixture(scope="module")
def almond():
    return nf.ALMOND(spread)


@pytest.fixture(scope="module")
def result(almond):
    return almond.run(KEY, 10, X, progress_bar=False)


@pytest.fixture
def path(almond, result, tmp_path):
    almond.save(tmp_path / "fit.npz", result.state)
    return tmp_path / "fit.npz"


def test_another_constraint_is_refused(path):
    other = nf.ALMOND(lambda x: spread(x, constraints.interval(0, 10)))
    with pytest.raises(ValueError, match=naming("sd")):
        other.load(path, X)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [lambda: optax.adam(0.05, mu_dtype=jnp.bfloat16), lambda: optax.noisy_sgd(1e-3, key=0)],
    ids=["bfloat16", "random key"],
)
def test_optimisers_whose_state_numpy_has_no_type_for(make, tmp_path):
    almond = nf.ALMOND(spread, optim=make())
    state = almond.run(KEY, 10, X, progress_bar=False).state
    almond.save(tmp_path / "fit.npz", state)
    resumed = go_on(almond, almond.load(tmp_path / "fit.npz", X))
    assert resumed.params == go_on(almond, state).params != almond.get_params(state)


# In the archive's directory: the version needed, two flags and the compression method.
@pytest.mark.parametrize(("offset", "bit"), [(6, 7), (8, 0), (8, 6), (10, 0), (10, 3)])
def test_a_flipped_bit_in_the_header(almond, path, offset, bit):
    content = bytearray(path.read_bytes())
    directory = int.from_bytes(content[-6:-2], "little")
    assert content[directory : directory + 4] == b"PK\x01\x02"
    content[directory + offset] ^= 1 << bit
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"fit\.npz.*damaged"):
        almond.load(path, X)


def test_a_missing_folder_is_named_and_the_temporary_file_is_not(almond, result, tmp_path):
    with pytest.raises((FileNotFoundError, ValueError), match="absent") as caught:
        almond.save(tmp_path / "absent" / "fit.npz", result.state)
    assert not re.search(r"absent/(?!fit\.npz(?!\.?\w))", str(caught.value))


def test_overwriting_keeps_the_mode(almond, result, path):
    path.chmod(0o600)
    almond.save(path, go_on(almond, result.state).state)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert almond.load(path, X).step == 20


def test_exceptions_cross_between_processes(result):
    for error in (nf.Diverged("Step 11 is not finite.", result), nf.Interrupted(result)):
        copy = pickle.loads(pickle.dumps(error))
        assert type(copy) is type(error) and str(copy) == str(error)
        assert copy.result.params == result.params and copy.result.state.step == 10


@pytest.mark.slow
def test_a_used_almond_crosses_between_processes(almond, result):
    copy, state = pickle.loads(pickle.dumps((almond, result.state)))
    assert go_on(copy, state).params == go_on(almond, result.state).params
