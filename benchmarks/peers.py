"""A first fit beside glmmTMB, lme4, mirt, SVI and an earlier release, each in a new process.

Our time includes compilation, the errors, the likelihood and the verdict. Nobody's includes imports
or loading the data. A bootstrap's includes the fit that it starts from, on both sides.
"""

import argparse
import inspect
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import processes
from problems import coupled, large, mixed


class InR(NamedTuple):
    """R code that fits ``m``, and that then lists its estimates in the order of our summary."""

    name: str
    library: str
    code: str
    estimates: str


class Row(NamedTuple):
    work: str
    load: Callable
    peers: list  # each an InR, "SVI" or "released"
    replicates: int = 0


def mixed_in_r(function, arguments, estimates, replicates=0):
    """``estimates`` follow the fixed effects. They can use ``v``, which is ``VarCorr(m)``."""
    library, part = ("glmmTMB", "$cond") if function == "glmmTMB" else ("lme4", "")
    listed = f"{{v <- VarCorr(m){part}; c(fixef(m){part}, {estimates})}}"
    code = f"m <- {function}({arguments})"
    if not replicates:
        return InR(function, library, code, listed)
    return InR(
        "bootMer", library, f"{code}; bootMer(m, function(m) {listed}, {replicates})", listed
    )


def rows(scale):
    def size(full):
        return max(2, round(scale * full))

    def binary(function, terms="1", estimates="sqrt(v$group)"):
        data = "data.frame(y, x = I(x), z = x[, 2], group = factor(group))"
        return mixed_in_r(function, f"y ~ 0 + x + ({terms} | group), {data}, binomial", estimates)

    many, few, long, longer, replicates = map(size, (10_000, 500, 10_000, 100_000, 200))
    columns = max(5, size(200))
    corr = "cov2cor(v[[1]])[1, 2]"
    return {
        "intercepts": Row(
            f"{many:,} groups of 10 binary rows, intercepts",
            partial(large.intercepts, many),
            [binary("glmmTMB"), binary("glmer")],
        ),
        "slopes": Row(
            f"{many:,} groups of 10 binary rows, correlated slopes",
            partial(large.slopes, many),
            [binary("glmmTMB", "z", f"NaN, NaN, {corr}, NaN, sqrt(diag(v$group))")],
        ),
        "items": Row(
            f"{many:,} people, 40 items, two-parameter logistic",
            partial(large.item_responses, many),
            [
                InR(
                    "mirt",
                    "mirt",
                    "m <- mirt(data.frame(y), 1, '2PL', SE = TRUE, verbose = FALSE)",
                    "coef(m, simplify = TRUE)$items[, c('d', 'a1')]",
                )
            ],
        ),
        "wide": Row(
            f"logistic: {few} groups of 20, {columns} fixed effects",
            partial(large.intercepts, few, 20, columns),
            [binary("glmmTMB")],
        ),
        "deep": Row(
            f"logistic: 100 groups of {many:,}",
            partial(large.intercepts, 100, many),
            [binary("glmmTMB")],
        ),
        "insteval": Row(
            "InstEval",
            coupled.insteval,
            [
                mixed_in_r(
                    "lmer",
                    "y ~ service + (1 | s) + (1 | d), InstEval, REML = FALSE",
                    "sqrt(c(v$d, v$s)), sigma(m)",
                )
            ],
        ),
        "verbagg": Row(
            "VerbAgg",
            coupled.verbagg,
            [
                mixed_in_r(
                    "glmer",
                    "r2 ~ Gender + btype + situ + Anger + (1 | id) + (1 | item), VerbAgg, binomial",
                    "sqrt(c(v$item, v$id))",
                )
            ],
        ),
        "level-1e4": Row(
            f"local level, {long:,} steps", partial(coupled.local_level, long), ["SVI"]
        ),
        "level-1e5": Row(
            f"local level, {longer:,} steps", partial(coupled.local_level, longer), ["released"]
        ),
        "bootstrap-cbpp": Row(
            f"{replicates} bootstrap replicates of cbpp",
            mixed.cbpp,
            [
                mixed_in_r(
                    "glmer",
                    "cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial",
                    "sqrt(v$herd)",
                    replicates,
                )
            ],
            replicates,
        ),
        "bootstrap-sleepstudy": Row(
            f"{replicates} bootstrap replicates of sleepstudy",
            mixed.sleepstudy,
            [
                mixed_in_r(
                    "lmer",
                    "Reaction ~ Days + (Days | Subject), sleepstudy, REML = FALSE",
                    f"{corr}, sqrt(diag(v$Subject)), sigma(m)",
                    replicates,
                )
            ],
            replicates,
        ),
    }


def ours(row):
    """The summary, the verdict and the cost."""
    import numpyro_fourier as nf

    problem, key = row.load(), jax.random.key(0)

    def work():
        fit = nf.ALMOND(problem.model).fit(key, *problem.args, progress_bar=False)
        verdict = "converged" if fit.converged else "NOT converged"
        verdict += ", rough" * any("rough" in message for message in fit.summary.messages)
        if row.replicates:
            refits = fit.bootstrap(key, row.replicates, progress_bar=False)
            verdict += f", {np.isnan(refits['beta'][:, 0]).sum()} replicates failed"
        return fit.summary, verdict

    (summary, verdict), cost = processes.measured(work)
    return summary, verdict, cost


def in_r(peer, problem, rscript):
    """The peer's estimates and cost, or None for both if it cannot run, with the reason printed."""
    if not shutil.which(rscript):
        print(f"Skipping {peer.name}: there is no {rscript}.", file=sys.stderr)
        return None, None
    with tempfile.TemporaryDirectory() as folder:
        lines = [f"library({peer.library})", "set.seed(0)"]
        if isinstance(problem, large.Simulated):  # the other data come with lme4
            names = inspect.signature(problem.model).parameters
            for name, x in zip(names, problem.args, strict=True):
                x.astype(float).tofile(Path(folder, name))
                numbers = f"readBin('{name}', 'double', {x.size})"
                lines.append(f"{name} <- drop(matrix({numbers}, {len(x)}, byrow = TRUE))")
        lines += [
            f"t <- system.time({{{peer.code}}})",
            f"writeBin(c(t[3], t[1] + t[2], {peer.estimates}), 'found')",
        ]
        done = subprocess.run(
            [Path(shutil.which(rscript)).absolute(), "-e", "; ".join(lines)],
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            print(
                f"{peer.name} failed with status {done.returncode}:\n{done.stderr}", file=sys.stderr
            )
            return None, None
        wall, cpu, *estimates = np.fromfile(Path(folder, "found"))
    return np.array(estimates), processes.Cost(wall, cpu)


def against(peer, row, summary, cost, options):
    """A peer's cells of the table."""
    if peer == "SVI":
        theirs = processes.apart(processes.first_svi, row.load)
        return processes.beside(cost, peer, theirs) + " |"
    if peer == "released":
        theirs = options.released and processes.apart(
            processes.released_fit, row.load, options.released
        )
        return processes.beside(cost, peer, theirs) + " |"
    estimates, theirs = in_r(peer, row.load(), options.mirt if peer.name == "mirt" else "Rscript")
    cells = processes.beside(cost, peer.name, theirs) + " |"
    if theirs is None or np.isnan(summary.standard_errors).all():
        return cells
    gaps = (estimates - summary.estimates) / summary.standard_errors
    worst = np.nanargmax(abs(gaps))
    return f"{cells} {gaps[worst]:+.2f} ({summary.names[worst]})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(rows(1)), default=list(rows(1)))
    parser.add_argument("--mirt", metavar="RSCRIPT", default="Rscript", help="one that has mirt")
    parser.add_argument(
        "--released",
        metavar="PATH",
        type=lambda path: Path(path).resolve(),
        help="a checkout of an earlier release",
    )
    parser.add_argument("--ours-only", action="store_true")
    parser.add_argument("--scale", type=float, default=1.0, help="of the sizes, for a quick trial")
    options = parser.parse_args()

    headings = ["work", "method", "verdict", "wall, s", "CPU, s"]
    if not options.ours_only:
        headings += ["peer", "wall, s", "CPU, s", "our wall time over its"]
        headings += ["its furthest estimate less ours, SE"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    for row in map(rows(options.scale).get, options.rows):
        summary, verdict, cost = processes.apart(ours, row)
        cells = f"| {row.work} | {summary.integration} | {verdict} | {cost} |"
        if options.ours_only:
            print(cells, flush=True)
            continue
        for peer in row.peers:
            print(f"{cells} {against(peer, row, summary, cost, options)} |", flush=True)


if __name__ == "__main__":
    main()
