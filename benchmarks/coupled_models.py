"""A first fit of large coupled models: its cost beside a peer's, and its distance from exact."""

import argparse
from functools import partial

import jax
import numpy as np

import numpyro_fourier as nf
from benchmarks import processes
from problems import coupled

PROBLEMS = {
    "insteval": coupled.insteval,
    "verbagg": coupled.verbagg,
    "grouseticks": coupled.grouseticks,
    "sp500": coupled.sp500,
    "level-1e4": partial(coupled.local_level, 10**4),
    "level-1e5": partial(coupled.local_level, 10**5),
}
LME4 = {
    "insteval": "lmer(y ~ service + (1 | s) + (1 | d), InstEval, REML = FALSE)",
    "verbagg": "glmer(r2 ~ Gender + btype + situ + Anger + (1|id) + (1|item), VerbAgg, binomial)",
    "grouseticks": "glmer(TICKS ~ YEAR + cHEIGHT + (1 | BROOD) + (1 | INDEX) + (1 | LOCATION), "
    "grouseticks, poisson)",
}
SVI = ("grouseticks", "sp500")


def accuracy(problem, params, summary):
    """The worst miss in standard errors, the worst error's, and the log-likelihood's."""
    return (
        np.abs(problem.misses(params)).max(),
        np.abs(coupled.error_ratios(problem, summary) - 1).max(),
        summary.log_likelihood - problem.log_likelihood,
    )


def first_calls(names):
    print(
        "| model | wall, s | CPU, s | peak GiB | converged | worst miss, SE | worst SE error "
        "| log-likelihood error (mcse) |"
    )
    costs = {}
    for name in names:
        params, summary, costs[name] = processes.apart(processes.first_fit, PROBLEMS[name])
        miss, error, gap = accuracy(PROBLEMS[name](), params, summary)
        print(
            f"| {name} | {costs[name]} | {costs[name].gib:.2f} | {summary.converged} | {miss:.3f} "
            f"| {error:.1%} | {gap:+.3f} ({summary.log_likelihood_mcse:.3f}) |",
            flush=True,
        )
    if {"level-1e4", "level-1e5"} <= set(costs):
        wall, cpu, memory = np.divide(costs["level-1e5"], costs["level-1e4"])
        print(f"\nTen times the steps: {wall:.1f} times the wall time, {cpu:.1f} the CPU time")
        print(f"and {memory:.1f} the peak memory.")
    return costs


def peers(costs):
    print("\n| model | peer | wall, s | CPU, s | our wall time over its |")
    for name, ours in costs.items():
        if name in LME4:
            cells = processes.beside(ours, LME4[name].split("(")[0], processes.in_r(LME4[name]))
            print(f"| {name} | {cells} |", flush=True)
        if name in SVI:
            theirs = processes.apart(processes.first_svi, PROBLEMS[name])
            print(f"| {name} | {processes.beside(ours, 'SVI', theirs)} |", flush=True)


def over_seeds(names, seeds):
    """A true Monte Carlo error is about the root mean square of the actual ones."""
    print(
        f"| model | converged, of {seeds} | worst miss, SE | worst SE error "
        "| log-likelihood error: worst | mean | root mean square | stated |"
    )
    for name in names:
        problem = PROBLEMS[name]()
        almond, rows = nf.ALMOND(problem.model), []
        for key in jax.random.split(jax.random.key(1), seeds):
            fit = almond.fit(key, *problem.args, progress_bar=False)
            found = accuracy(problem, fit.params, fit.summary)
            rows.append((*found, fit.summary.log_likelihood_mcse, fit.converged))
        misses, errors, gaps, stated, converged = np.transpose(rows)
        print(
            f"| {name} | {converged.sum():.0f} | {misses.max():.3f} | {errors.max():.1%} "
            f"| {np.abs(gaps).max():.3f} | {gaps.mean():+.3f} | {np.sqrt(np.mean(gaps**2)):.3f} "
            f"| {np.sqrt(np.mean(stated**2)):.3f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="?",
        const=10,
        help="in place of timing, check the stated Monte Carlo error over this many seeds (10)",
    )
    options = parser.parse_args()
    if options.seeds:
        over_seeds(options.rows, options.seeds)
    else:
        peers(first_calls(options.rows))


if __name__ == "__main__":
    main()
