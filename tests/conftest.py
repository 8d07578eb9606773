import os

import jax
import matplotlib
import numpy as np
import pytest

matplotlib.use("Agg")
# Most of the suite's time is compilation of small programs, which this nearly halves.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false"
    * (jax.__version_info__ < (0, 11)),  # gone since
)
# With a worker on each core, handing every small call to another thread takes longer than the call.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def pytest_collection_modifyitems(items):
    # The README's fit is the longest, so started last it would leave the other core idle.
    items.sort(key=lambda item: item.path.name != "test_readme.py")


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run a test in each precision."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
