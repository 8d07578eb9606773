"""First fits of large data with every default, each in a new process, and glmmTMB's beside them.

`sharded` reports the peak memory of two processes that each make and hold half of the data.
"""

import argparse
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from benchmarks import processes
from problems import large

SIZES = {
    "two_humps": [1_000, 100_000, 1_000_000],
    "intercepts": [100_000, 1_000_000],
    "crossed": [200_000, 1_000_000, 5_000_000],
    "sharded": [100_000],
}
PREDICTIONS, EXPORTED = 20, 2  # draws, and draws for each of four chains
TMB = "glmmTMB::glmmTMB(y ~ x1 + x2 + (1 | user) + (1 | item), d, binomial)"
COLUMNS = 20  # of the sharded data


def first_fit(name, size, afterwards):
    import numpyro_fourier as nf

    (model, args), key = getattr(large, name)(size), jax.random.key(0)
    fit, cost = processes.measured(nf.ALMOND(model).fit, key, *args, progress_bar=False)
    site = {"two_humps": "u", "intercepts": "group", "crossed": "item"}[name]
    later = {
        "effects": lambda: fit.effects(site),
        "predict": lambda: fit.predict(key, *args, num_samples=PREDICTIONS),
        "to_arviz": lambda: fit.to_arviz(key, EXPORTED),
    }
    return fit.summary, cost, {n: processes.measured(x)[1] for n, x in later.items() if afterwards}


def by_glmmtmb(size):
    """Its estimates, in the order of ours, its log-likelihood and its cost."""
    x, *others = large.crossed(size).args
    with tempfile.TemporaryDirectory() as folder:
        path, names = Path(folder, "rows.csv"), "x1,x2,user,item,y"
        np.savetxt(path, np.c_[x[:, 1:], *others], delimiter=",", header=names, comments="")
        numbers = "c(fixef(m)$cond, rev(exp(tail(m$fit$par, 2))), logLik(m))"
        found, cost = processes.measured_in_r(
            f"{{m <- {TMB}; {numbers}}}", f"{{options(digits = 12); d <- read.csv('{path}')}}"
        )
    return np.array(found[:-1]), found[-1], cost


def sizes(name, chosen, afterwards):
    print("| size | seconds | ratio | GiB | converged | log-likelihood | its error |")
    first = None
    for size in chosen:
        summary, cost, later = processes.apart(first_fit, name, size, afterwards)
        first = first or cost
        print(
            f"| {size:,} | {cost.wall:.0f} | {cost.wall / first.wall:.1f} | {cost.gib:.1f} | "
            f"{summary.converged} | {summary.log_likelihood:.2f} | "
            f"{summary.log_likelihood_mcse:.2g} |",
            flush=True,
        )
        for method, spent in later.items():
            print(f"  {method}: {spent.wall:.0f} s, {spent.gib:.1f} GiB so far")
        if name == "crossed":
            beside_the_truth(summary, cost, size)


def beside_the_truth(summary, cost, size):
    truth = np.hstack([x for _, x in sorted(large.CROSSED_TRUTH.items())])
    print(" ", *summary.names)
    print("  estimates", summary.estimates.round(4), "errors", summary.standard_errors.round(4))
    errors = summary.standard_errors
    print("  ours less the truth, in errors", ((summary.estimates - truth) / errors).round(2))
    if size <= SIZES["crossed"][0] and processes.has_lme4():
        estimates, likelihood, theirs = by_glmmtmb(size)
        print("  glmmTMB's less the truth", ((estimates - truth) / errors).round(2))
        print(f"  glmmTMB: {likelihood:.2f}, {theirs.wall:.0f} s")
        print(f"  our time over its: {cost.wall / theirs.wall:.2f}")


def part_of_a_fit(groups, count, index, port):
    """In one of ``count`` processes, which makes only its own groups."""
    if count > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, count, index, coordinator_bind_address=address)
    import numpyro_fourier as nf

    halves = [
        large.wide_panel(groups // 2, COLUMNS, k) for k in ((index,) if count > 1 else (0, 1))
    ]
    data = [np.concatenate(x) for x in zip(*(half.args for half in halves), strict=True)]
    model, halves = halves[0].model, None
    if count > 1:
        sharding = jax.NamedSharding(jax.make_mesh((count,), ("data",)), jax.P("data"))
        data = [jax.make_array_from_process_local_data(sharding, x) for x in data]
    fit, cost = processes.measured(
        nf.ALMOND(model).fit, jax.random.key(0), *data, progress_bar=False
    )
    return fit.summary.log_likelihood, cost


def sharded(groups):
    print("| processes | seconds | GiB of each | log-likelihood |")
    for count in (1, 2):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        with ThreadPoolExecutor(count) as pool:
            jobs = [(processes.apart, part_of_a_fit, groups, count, k, port) for k in range(count)]
            found = [x.result() for x in [pool.submit(*job) for job in jobs]]
        peaks = ", ".join(f"{cost.gib:.2f}" for _, cost in found)
        print(f"| {count} | {found[0][1].wall:.0f} | {peaks} | {found[0][0]:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=list(SIZES))
    parser.add_argument("--sizes", type=int, nargs="+")
    parser.add_argument("--afterwards", action="store_true", help="also use the fit")
    options = parser.parse_args()
    chosen = options.sizes or SIZES[options.study]
    if options.study == "sharded":
        sharded(chosen[0])
    else:
        sizes(options.study, chosen, options.afterwards)


if __name__ == "__main__":
    main()
