"""Pickled fits: those of every release load with the same answers, and new ones are plain data."""

import io
import json
import pickle

import numpy as np
import pytest

import numpyro_fourier as nf
from numpyro_fourier.fits.storage import VERSION
from tests.fits.common import STRICT, log_prob
from tests.fits.saved.write import FOLDER, answers

pytestmark = STRICT

RECORDS = {
    f"{path.stem}_{name}": record
    for path in sorted(FOLDER.glob("version_*.json"))
    for name, record in json.loads(path.read_text()).items()
}
each_file = pytest.mark.parametrize("name", RECORDS)


def load(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


def globals_in(pickled):
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickled)).load()
    return found


def test_every_version_has_fixtures():
    assert {name.split("_")[1] for name in RECORDS} == {str(v + 1) for v in range(VERSION)}


@each_file
def test_a_saved_fit_gives_the_answers_that_it_gave(name, x64):
    # Saved again on the way, so that the present format has to keep all of it too.
    record, fit = RECORDS[name], pickle.loads(pickle.dumps(load(name)))
    found, expected = answers(fit, **record["questions"]), record["answers"]
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if value is None or isinstance(value, str):
            assert found[key] == value
        else:
            np.testing.assert_allclose(found[key], value, rtol=1e-7, atol=1e-10, err_msg=key)
    np.testing.assert_allclose(log_prob(fit, record["questions"]["grid"]), record["log_prob"])


def is_plain(value):
    if type(value) is dict:
        return all(map(is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is np.ndarray:
        return value.dtype.kind in "fc"
    return type(value) in (str, int, float, bool, type(None))


@each_file
def test_a_new_pickle_names_only_the_fit_numpy_and_the_likelihood(name):
    fit = load(name)
    state = fit.__getstate__()
    allowed = globals_in(pickle.dumps(state.pop("likelihood", None)))
    allowed.add((type(fit).__module__, type(fit).__name__))
    others = globals_in(pickle.dumps(fit)) - allowed
    assert {module.split(".")[0] for module, _ in others} == {"numpy"}
    assert state["version"] == VERSION and is_plain(state)


def test_a_newer_format_is_refused():
    state = load("version_1_rounded").__getstate__()

    class Future:
        def __reduce__(self):
            return object.__new__, (nf.DensityFit,), {**state, "version": VERSION + 1}

    with pytest.raises(ValueError, match=f"version {VERSION + 1}.*Upgrade numpyro_fourier"):
        pickle.loads(pickle.dumps(Future()))


def test_a_users_own_attributes_are_kept():
    fit = load("version_1_regression")
    assert fit.__getstate__()["attributes"] == {}
    fit.study = "pilot"
    assert pickle.loads(pickle.dumps(fit)).study == "pilot"


def test_derived_says_what_an_old_fit_with_covariates_lacks():
    with pytest.raises(ValueError, match="Call fit_prior again"):
        load("version_1_regression").derived(lambda prior: prior.mean)
