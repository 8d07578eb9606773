"""The compression example writes real bytes, and reads them back."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from examples import transform_code
from problems import fourier

WEIGHT = 3.0


@pytest.fixture(scope="module")
def params():
    return transform_code.train(jax.random.key(5), WEIGHT, num_steps=1000)


@pytest.fixture(scope="module")
def points():
    return np.asarray(transform_code.banana(jax.random.key(6), 20_000))


def test_the_bytes_are_within_one_percent_of_the_models_rate(params, points):
    table = transform_code.probability_table(params)
    symbols = transform_code.quantise(params, points)
    data = transform_code.encode(table, symbols)
    assert_array_equal(transform_code.decode(table, data), symbols)
    rate, distortion = transform_code.rate_and_distortion(params, points)
    assert_allclose(8 * len(data) / len(points), rate, rtol=0.01)
    # At equal error, the code takes fewer bits than ideally coded rounding of each coordinate.
    cells = np.rint(points / np.sqrt(6 * distortion))
    assert rate < sum(stats.entropy(np.unique(c, return_counts=True)[1], base=2) for c in cells.T)


def test_the_table_holds_the_masses_of_the_definition(params):
    entropy, table = jax.device_get((params["entropy"], transform_code.probability_table(params)))
    for i, row in enumerate(table):
        scale = transform_code.START_SCALE * np.exp(entropy["log_scale"][i])
        pairs = np.vstack([[1, 0], entropy["coefs"][i]])
        exact = fourier.Density(pairs, stats.logistic(entropy["loc"][i], scale / 2))
        edges = (
            float(params["offset"][i])
            + np.arange(-transform_code.REACH, transform_code.REACH)
            + 0.5
        )
        assert_allclose(row, np.diff(exact.cdf(edges), prepend=0, append=1), atol=1e-5)


def test_outliers_decode_exactly(params):
    table, end = transform_code.probability_table(params), transform_code.REACH
    far = np.array([0, end - 1, end, end + 1, 70_000, 2**31 - 1])
    made_up = np.column_stack([np.r_[far, -far], np.r_[-far - 1, far[::-1]]])
    from_points = transform_code.quantise(params, [[1e5, -1e5], [-1e6, 0], [0, 0]])
    assert np.abs(from_points).max() > end
    for symbols in (made_up, from_points, made_up[:0]):
        assert_array_equal(
            transform_code.decode(table, transform_code.encode(table, symbols)), symbols
        )
    with pytest.raises(ValueError, match="not finite"):
        transform_code.quantise(params, [[np.nan, 0]])


@pytest.mark.parametrize("has_standard_module", [False, True])
def test_the_script_does_not_hide_the_standard_module_of_its_name(has_standard_module, tmp_path):
    code = "import jax"
    if has_standard_module:
        (tmp_path / "compression").mkdir()
        (tmp_path / "compression" / "__init__.py").touch()
        (tmp_path / "compression" / "part.py").touch()
        code = "from compression import part"
    subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=Path(transform_code.__file__).parent,
        env=os.environ | ({"PYTHONPATH": str(tmp_path)} if has_standard_module else {}),
        check=True,
    )
