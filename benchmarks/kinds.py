"""Whether the verdict and the errors can be trusted, on seeded models of many kinds and units."""

import argparse
import time
import warnings
from collections import Counter

import jax
import numpy as np

import numpyro_fourier as nf
from problems import kinds
from problems.judging import TOLERANCE, judge

OUTCOMES = (
    "not converged",
    "falsely converged",
    "at a lower maximum",
    "wrong likelihood",
    "false diagnosis",
    "wrong degrees of freedom",
    "exception",
)


def study(name, seeds):
    """Counts for one kind. Whatever goes wrong is printed with its seed."""
    almond, counts, slowest = nf.ALMOND(kinds.KINDS[name].model), Counter(), 0.0
    for seed in seeds:
        args, started = kinds.draw(seed)[1], time.perf_counter()
        try:
            summary = almond.fit(jax.random.key(seed), *args, progress_bar=False).summary
        except Exception as error:  # counting these is part of the study
            counts["exception"] += 1
            print(f"seed {seed}, {name}: {error!r}", flush=True)
            continue
        slowest = max(slowest, time.perf_counter() - started)
        faults, misses, at_boundary = judge(seed, summary)
        off = int(np.sum(~(misses < TOLERANCE)))
        counts.update(faults, errors=len(misses), off=off, boundary=int(at_boundary))
        if faults or off:
            print(
                f"seed {seed}, {name}: {faults}, {off} errors off. {summary.messages}", flush=True
            )
    return counts, slowest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=600)
    parser.add_argument("--kind", action="append", help="only kinds whose names hold this")
    options = parser.parse_args()
    warnings.simplefilter("ignore", nf.ConvergenceWarning)
    seeds, total = range(options.first_seed, options.first_seed + options.count), Counter()
    columns = ("models", "boundary", *OUTCOMES, "errors", "off")
    print("| kind | " + " | ".join(columns) + " | slowest, s |")
    for k, name in enumerate(kinds.KINDS):
        if options.kind and not any(part in name for part in options.kind):
            continue
        own = [seed for seed in seeds if seed % len(kinds.KINDS) == k]
        counts, slowest = study(name, own)
        counts["models"] = len(own)
        total += counts
        cells = " | ".join(str(counts[x]) for x in columns)
        print(f"| {name} | {cells} | {slowest:.0f} |", flush=True)
    print("| all | " + " | ".join(str(total[x]) for x in columns) + " | |")


if __name__ == "__main__":
    main()
