"""First fits on this machine's GPU beside the same on its CPU: their answers, and their times.

It exits with an error if any pair disagrees.
"""

import argparse
import os
import re
import sys
import warnings
from functools import partial

import jax
import numpy as np

from benchmarks import processes
from problems import coupled, large

ROWS = {
    "a local level, 10,000 steps": partial(coupled.local_level, 10_000),
    "10,000 groups, correlated slopes": partial(large.slopes, 10_000),
    "10,000 people, 40 items": partial(large.item_responses, 10_000),
    "a learned prior, 10,000 units": partial(large.two_humps, 10_000),
    "crossed, 10,000 rows": partial(large.crossed, 10_000),
    "100,000 groups of 10": partial(large.intercepts, 100_000),
    "1,000,000 groups of 10": partial(large.intercepts, 1_000_000),
}
# In standard errors, as a share of those, and in nats. Rounding can send chains along other paths.
COMPUTED, DRAWN = (0.01, 0.005, 0.02), (0.1, 0.03, 0.5)


def first_fit(load, platform):
    warnings.simplefilter("ignore")
    jax.config.update("jax_platforms", platform)
    jax.device_put(0.0).block_until_ready()  # starting the device is not the fit's time
    return *processes.first_fit(load)[1:], jax.devices()[0].device_kind


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--platform", default="cuda", help="JAX's name for the accelerator")
    parser.add_argument("--only", default="", help="a pattern for the rows to run")
    options, agree = parser.parse_args(), True
    if not (names := [x for x in ROWS if re.search(options.only, x)]):
        parser.error(f"--only matches none of {list(ROWS)}")
    print("| fit | method | estimates, in SE | errors | log-likelihood | CPU, s | GPU, s | ratio |")
    for name in names:
        gpu, gpu_cost, kind = processes.apart(first_fit, ROWS[name], f"{options.platform},cpu")
        cpu, cpu_cost, _ = processes.apart(first_fit, ROWS[name], "cpu")
        gaps = (
            np.nanmax(abs(gpu.estimates - cpu.estimates) / cpu.standard_errors),
            np.nanmax(abs(gpu.standard_errors / cpu.standard_errors - 1)),
            abs(gpu.log_likelihood - cpu.log_likelihood),
        )
        limits = DRAWN if cpu.integration == "langevin" else COMPUTED
        same = np.less(gaps, limits).all() and gpu.converged and cpu.converged
        # The gaps pass over missing errors, so the same ones must be missing.
        same &= np.array_equal(np.isnan(gpu.standard_errors), np.isnan(cpu.standard_errors))
        agree &= same
        print(
            f"| {name} | {gpu.integration} | {gaps[0]:.4f} | {gaps[1]:.2%} | {gaps[2]:.3f} | "
            f"{cpu_cost.wall:.1f} | {gpu_cost.wall:.1f} | {cpu_cost.wall / gpu_cost.wall:.1f} |"
            + ("" if same else " DISAGREE"),
            flush=True,
        )
    print(f"{kind}, {len(os.sched_getaffinity(0))} cores, JAX {jax.__version__}")
    sys.exit(not agree)


if __name__ == "__main__":
    main()
