"""Whether "converged" can be trusted, on seeded random mixed models, against quadrature."""

import argparse
import warnings
from collections import Counter

import jax

import numpyro_fourier as nf
from problems import random_mixed

RUN_STEPS = 1000


def by_fit(almond, key, data, start):
    fit = almond.fit(key, *data.args, init_params=start, progress_bar=False)
    return fit.params, fit.summary


def by_run(almond, key, data, start):
    result = almond.run(key, RUN_STEPS, *data.args, init_params=start, progress_bar=False)
    return result.params, almond.summary(key, result, *data.args)


def outcome(method, almond, seed, data, start):
    """What became of one model, and the particulars."""
    try:
        with warnings.catch_warnings(action="ignore", category=nf.ConvergenceWarning):
            params, summary = method(almond, jax.random.key(seed), data, start)
    except nf.Diverged as error:
        return "diverged", str(error)
    except Exception as error:  # counting these is part of the study
        return "exception", repr(error)
    if not summary.converged:
        return "not converged", " ".join(summary.messages)
    miss = random_mixed.miss(data, params)
    verdict = "converged" if miss <= random_mixed.FALSE_BEYOND else "falsely converged"
    return verdict, f"{miss:.2g} standard errors from a maximum"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds alone")
    parser.add_argument("--run", action="store_true", help="run and summary in float32, not fit")
    options = parser.parse_args()
    almonds = {family: nf.ALMOND(random_mixed.model(family)) for family in random_mixed.FAMILIES}
    method, counts = by_run if options.run else by_fit, Counter()
    for seed in options.seeds or range(options.count):
        data, start = random_mixed.draw(seed)
        kind = random_mixed.kind(data)
        found, details = outcome(method, almonds[data.family], seed, data, start)
        counts[kind, found] += 1
        if found != ("converged" if kind in ("regular", "boundary") else "not converged"):
            print(f"seed {seed}, {data.family} {data.y.shape}, {kind}: {found}. {details}")

    outcomes = ("converged", "not converged", "falsely converged", "diverged", "exception")
    print("\n| maximum | " + " | ".join(outcomes) + " |")
    for kind in ("regular", "boundary", "separated", "runaway"):
        print(f"| {kind} | " + " | ".join(str(counts[kind, found]) for found in outcomes) + " |")

    def total(found):
        return sum(n for key, n in counts.items() if key[1] == found)

    posed = sum(n for key, n in counts.items() if key[0] in ("regular", "boundary"))
    good = counts["regular", "converged"] + counts["boundary", "converged"]
    print(f'\nfalse "converged": {total("falsely converged")} of {counts.total()}')
    print(f"well-posed and converged: {good} of {posed} ({good / max(posed, 1):.1%})")
    print(f"exceptions: {total('exception')}, and Diverged: {total('diverged')}")


if __name__ == "__main__":
    main()
