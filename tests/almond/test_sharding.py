"""Data sharded along the plate give the single-device answer."""

import json
import math
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.almond.models import normal_means_data, normal_means_exact

pytestmark = pytest.mark.slow


def reports(*argument_lists):
    command = [sys.executable, "-m", "tests.almond.sharded_fit"]
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command + arguments, **options) for arguments in argument_lists]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    found = [json.loads(next(x for x in out.splitlines() if x.startswith("{"))) for out in outputs]
    for report in found:
        assert normal_means_exact(normal_means_data(400)).misses(report).max() < 0.1
        assert report["shard"] == [16, 100, 1]
    return found


def test_four_devices_exchange_nothing_the_size_of_their_units():
    (report,) = reports([])
    sizes = [math.prod(int(n) for n in shape.split(",") if n) for shape in report["exchanged"]]
    assert sizes and max(sizes) < 100


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    first, second = reports([port, "0"], [port, "1"])
    assert first == second
