"""The cost of a first call, measured in a new process, and of lme4's, measured in R.

The package is imported only inside a worker, which can therefore be given another version of it.
"""

import functools
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpyro
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal


class Cost(NamedTuple):
    """Wall and CPU seconds, and the peak memory of the process, where that is known."""

    wall: float
    cpu: float
    gib: float | None = None

    def __str__(self):
        return f"{self.wall:.2f} | {self.cpu:.2f}"


def measured(fn, *args, **kwargs):
    """A call's result and its cost."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(fn(*args, **kwargs))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return result, Cost(time.perf_counter() - wall, time.process_time() - cpu, peak)


def median(costs):
    """The median of each figure, or None if any cost is."""
    if None in costs:
        return None
    return Cost(*(None if None in x else statistics.median(x) for x in zip(*costs, strict=True)))


def beside(ours, name, theirs):
    """Table cells for a peer: its name, its cost, and our wall time over its own."""
    if theirs is None:
        return f"{name} | skipped | |"
    return f"{name} | {theirs} | {ours.wall / theirs.wall:.2f}"


def without_cache():
    """Keep the processes started from now on from reading compiled code off the disk."""
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"


def apart(fn, *args):
    """Call ``fn`` in a new process."""
    without_cache()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def first_fit(load):
    """Fit the problem that ``load`` returns. Gives the params, the summary and the cost."""
    import numpyro_fourier as nf

    problem, key = load(), jax.random.key(0)
    fit, cost = measured(nf.ALMOND(problem.model).fit, key, *problem.args, progress_bar=False)
    return fit.params, fit.summary, cost


def released_fit(load, checkout):
    """The cost alone: another version's summary may not unpickle in this one."""
    sys.path.insert(0, str(checkout))
    import numpyro_fourier as nf

    if not Path(nf.__file__).is_relative_to(checkout):
        raise RuntimeError(f"Imported {nf.__file__}, which is not under {checkout}.")
    return first_fit(load)[2]


def first_svi(load):
    """The cost of 5,000 steps of SVI with AutoNormal."""
    problem, key = load(), jax.random.key(0)
    svi = SVI(problem.model, AutoNormal(problem.model), numpyro.optim.Adam(0.01), Trace_ELBO())
    return measured(svi.run, key, 5000, *problem.args, progress_bar=False)[1]


def _r(code):
    command = ["Rscript", "-e", f"suppressMessages(library(lme4)); {code}"]
    return subprocess.run(command, capture_output=True, text=True)


@functools.cache
def has_lme4():
    return bool(shutil.which("Rscript")) and _r("0").returncode == 0


def measured_in_r(expression, setup="NULL"):
    """An R expression's numbers, if it gives any, and its cost once ``setup`` has run."""
    done = _r(
        f"invisible({setup}); t <- system.time(value <- {expression}); "
        "cat(t[3], t[1] + t[2], if (is.numeric(value)) value)"
    )
    if done.returncode:
        raise RuntimeError(f"R failed on {expression}:\n{done.stderr}")
    wall, cpu, *numbers = map(float, done.stdout.split())
    return numbers, Cost(wall, cpu)


def in_r(expression, setup="NULL"):
    """The cost alone, or None without R and lme4."""
    return measured_in_r(expression, setup)[1] if has_lme4() else None


def cbpp_in_r(nodes):
    formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
    return f"glmer({formula}, cbpp, binomial, nAGQ = {nodes})"
