"""Data sharded along the plate give the single-device answer."""

import json
import math
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numpyro_fourier as nf
from tests.almond.models import (
    KEY,
    answers,
    normal_means_data,
    normal_means_exact,
    panel,
    panel_data,
)

pytestmark = pytest.mark.slow


def run(task, argument_lists):
    command = [sys.executable, "-m", "tests.almond.sharded_fit", task]
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command + arguments, **options) for arguments in argument_lists]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [json.loads(next(x for x in out.splitlines() if x.startswith("{"))) for out in outputs]


def pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    return [port, "0"], [port, "1"]


def reports(*argument_lists):
    found = run("steps", argument_lists)
    for report in found:
        assert normal_means_exact(normal_means_data(400)).misses(report).max() < 0.1
        assert report["shard"] == [16, 100, 1]
    return found


def test_four_devices_exchange_nothing_the_size_of_their_units():
    (report,) = reports([])
    sizes = [math.prod(int(n) for n in shape.split(",") if n) for shape in report["exchanged"]]
    assert sizes and max(sizes) < 100


def test_two_processes():
    first, second = reports(*pair())
    assert first == second


@pytest.fixture(scope="module")
def on_one_device():
    fit = nf.ALMOND(panel).fit(KEY, *panel_data(), progress_bar=False)
    return answers(fit), fit.effects("u", param_uncertainty=False)["mean"][:5]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_whole_fit_stays_sharded(on_one_device, processes):
    expected, effects = on_one_device
    for report in run("whole_fit", pair() if processes == 2 else [[]]):
        assert set(report["shares"]) == {0.25}  # of the data, the nodes and their weights
        np.testing.assert_allclose(report["numbers"], expected["numbers"], rtol=1e-5)
        np.testing.assert_allclose(report["effects"], effects, atol=1e-4)
        assert report["sd"] == pytest.approx(expected["numbers"][2], rel=1e-5)
