import jax
import matplotlib
import numpy as np
import pytest

matplotlib.use("Agg")


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run a test in each precision."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
