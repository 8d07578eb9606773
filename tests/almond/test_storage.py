"""Saved fits resume exactly, and files that cannot be used say why."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import numpyro
import optax
import pytest

import numpyro_fourier as nf
from tests.almond.models import KEY, fit, normal_means, normal_means_data, normal_means_exact
from tests.almond.saved.write import CASES

X = normal_means_data()
SAVED = Path(__file__).with_name("saved")
VERSION_1 = SAVED / "version_1.npz"  # 50 steps of normal_means on X
RESUME = """
import sys
import numpyro_fourier as nf
from tests.almond.models import fit, normal_means, normal_means_data
almond, x = nf.ALMOND(normal_means), normal_means_data()
almond.save(sys.argv[1], fit(almond, x, steps=50, init_state=almond.load(sys.argv[1], x)).state)
"""


@pytest.fixture(scope="module")
def almond():
    return nf.ALMOND(normal_means)


@pytest.mark.slow
def test_50_steps_and_50_more_in_a_new_process_equal_100(almond, tmp_path):
    path = tmp_path / "fit"
    almond.save(path, fit(almond, X, steps=50).state)
    subprocess.run([sys.executable, "-c", RESUME, path], check=True, cwd=Path(__file__).parents[2])
    resumed, straight = almond.load(path, X), fit(almond, X, steps=100)
    assert almond.get_params(resumed) == straight.params
    np.testing.assert_array_equal(resumed.position, straight.state.position)
    assert [entry.name for entry in tmp_path.iterdir()] == ["fit"]


def test_version_1_opens_and_goes_on(almond):
    state = almond.load(VERSION_1, X)
    assert almond.get_trace(state)["step"].tolist() == list(range(1, 51))
    exact = normal_means_exact(X)
    assert exact.misses(almond.get_params(state)).max() < 0.3
    assert exact.misses(fit(almond, X, init_state=state).params).max() < 0.05


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_released_files_open_whole(name, version):
    make, args = CASES[name]
    almond, path = make(), SAVED / f"version_{version}_{name}.npz"
    expected, state = json.loads(path.with_suffix(".json").read_text()), almond.load(path, *args)
    assert state.step == expected["steps"] == 80
    for key, value in almond.get_params(state).items():
        np.testing.assert_allclose(value, expected["params"][key], rtol=1e-5, atol=1e-7)
    trace = almond.get_trace(state)
    np.testing.assert_allclose(trace["loss"], expected["losses"], rtol=1e-6)
    np.testing.assert_allclose(trace["params"]["mu"], expected["mu"], rtol=1e-5, atol=1e-7)
    # The loss is a function of every chain and of the latest iterate.
    assert almond.evaluate(state, *args) == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_fit_goes_on_from_a_migrated_file(name):
    make, args = CASES[name]
    almond, path = make(), SAVED / f"version_1_{name}.npz"
    expected = json.loads(path.with_suffix(".json").read_text())
    later = fit(almond, *args, steps=20, init_state=almond.load(path, *args))
    assert later.state.step == 100
    assert later.params["mu"] == pytest.approx(expected["params"]["mu"], abs=0.1)


def test_a_failed_write_leaves_the_old_file(almond, tmp_path, monkeypatch):
    path, state = tmp_path / "fit.npz", almond.load(VERSION_1, X)
    path.write_bytes(b"old")

    def full_disk(file, **_):
        file.write(b"partial")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        almond.save(path, state)
    assert path.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 1


def test_files_that_cannot_be_used(almond, tmp_path):
    path = tmp_path / "fit.npz"
    for content in (b"", b"text", VERSION_1.read_bytes()[:-100]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated"):
            almond.load(path, X)
    arrays = dict(np.load(VERSION_1))
    header = {**json.loads(arrays["header"].item()), "version": 3}
    np.savez(path, **{**arrays, "header": json.dumps(header)})
    with pytest.raises(ValueError, match="version 3.*Upgrade"):
        almond.load(path, X)

    def wider(x):
        numpyro.param("extra", 0.0)
        normal_means(x)

    for other, x, message in (
        (almond, X[:10], "data of shapes"),
        (nf.ALMOND(wider), X, "params of shapes"),
        (nf.ALMOND(normal_means, optim=optax.sgd(0.1)), X, "optimiser"),
    ):
        with pytest.raises(ValueError, match=message):
            other.load(VERSION_1, x)


def test_an_indexed_layout_and_a_users_optimiser_survive(tmp_path):
    def model(group, y):
        u = numpyro.sample("u", numpyro.distributions.Normal(numpyro.param("mu", 0.0)).expand([3]))
        numpyro.sample("y", numpyro.distributions.Normal(u[group]), obs=y)

    almond, args = nf.ALMOND(model, optim=optax.adam(0.1)), ([2, 0, 0, 1], X[:4])
    state = almond.init(KEY, *args)
    almond.save(tmp_path / "fit", state)
    loaded = almond.load(tmp_path / "fit", *args)
    np.testing.assert_array_equal(loaded.structure.packing.term_units["y"], args[0])
    assert almond.evaluate(loaded, *args) == almond.evaluate(state, *args)
