"""How long a user waits: a first fit, the quickstart and a second fit, each in a new process."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks import processes
from problems import mixed, published

ROOT = Path(__file__).parents[1]
PROBLEMS = {
    "cbpp": mixed.cbpp,
    "sleepstudy": mixed.sleepstudy,
    "penicillin": mixed.penicillin,
    "lsat7": published.lsat7,
}
ROWS = (*PROBLEMS, "toenail", "quickstart", "second-fit")


def first_fit(load):
    _, summary, cost = processes.apart(processes.first_fit, load)
    if not summary.converged:
        print(f"This fit did not converge: {summary.messages}", file=sys.stderr)
    return cost


def quickstart(checkout):
    """The cost of a checkout's own quickstart, imports included."""

    def children_cpu():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    processes.without_cache()
    environment = {**os.environ, "PYTHONPATH": str(checkout), "MPLBACKEND": "Agg"}
    command = [sys.executable, checkout / "examples" / "quickstart.py"]
    with tempfile.TemporaryDirectory() as folder:
        wall, cpu = time.perf_counter(), children_cpu()
        subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
        return processes.Cost(time.perf_counter() - wall, children_cpu() - cpu)


def second_fit():
    """The cost of cbpp on new data, once compiled."""
    import numpyro_fourier as nf

    problem, key = mixed.cbpp(), jax.random.key(0)
    almond = nf.ALMOND(problem.model)

    def fit(*args):
        return almond.fit(key, *args, progress_bar=False)

    fit(*problem.args)
    x, herd, trials, y = problem.args
    resampled = np.random.default_rng(0).binomial(trials, y / trials)
    return processes.measured(fit, x, herd, trials, resampled)[1]


def contenders(row, options):
    """Functions that measure a row once: ours, and the others by name. A missing one gives None."""
    released, apart = options.released, processes.apart
    if row == "quickstart":
        return partial(quickstart, ROOT), {"released": lambda: released and quickstart(released)}
    if row == "second-fit":
        glmer = processes.cbpp_in_r(25)
        others = {"glmer, 25 nodes": partial(processes.in_r, glmer, setup=glmer)}
        return partial(apart, second_fit), others
    load = partial(mixed.toenail, options.toenail) if row == "toenail" else PROBLEMS[row]
    return partial(first_fit, load), {
        "SVI": partial(apart, processes.first_svi, load),
        "released": lambda: released and apart(processes.released_fit, load, released),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--toenail", metavar="FILE", help=mixed.toenail.__doc__)
    parser.add_argument(
        "--released",
        metavar="DIR",
        type=lambda path: Path(path).resolve(),
        help="a checkout of an earlier release that has ALMOND.fit",
    )
    options = parser.parse_args()

    print("| work | wall, s | CPU, s | against | wall, s | CPU, s | our wall time over its |")
    for row in options.rows:
        if row == "toenail" and not options.toenail:
            print("| toenail | skipped | | | | | |")
            continue
        ours, others = contenders(row, options)
        # In turns, so that other load hits them alike.
        rounds = [[run() for run in (ours, *others.values())] for _ in range(options.repeats)]
        mine, *theirs = map(processes.median, zip(*rounds, strict=True))
        for name, cost in zip(others, theirs, strict=True):
            print(f"| {row} | {mine} | {processes.beside(mine, name, cost)} |", flush=True)


if __name__ == "__main__":
    main()
