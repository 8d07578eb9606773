"""The standard errors of ``fit`` against independent references, over several keys."""

import argparse
import warnings
from functools import partial

import jax
import numpy as np

import numpyro_fourier as nf
from problems import coupled, integrals, learned_prior, mixed, published

SHIPPED = {
    "cbpp": mixed.cbpp,
    "sleepstudy": mixed.sleepstudy,
    "penicillin": mixed.penicillin,
    "orange": published.orange,
    "theoph": published.theoph,
    "lsat7": published.lsat7,
    "wine": published.wine,
    "kidney": published.kidney,
    "bcg": published.bcg,
    "sleepstudy-reml": integrals.sleepstudy_reml,
    "oats-reml": integrals.oats_reml,
    "baseball": integrals.baseball,
    "salamanders-simulated": integrals.simulated_salamanders,
    "insteval": coupled.insteval,
    "verbagg": coupled.verbagg,
    "grouseticks": coupled.grouseticks,
    "sp500": coupled.sp500,
}


def learned_toenail(path):
    """Its reference depends on the smoothness that a fit chooses, so it has none yet."""
    x, patient, _, y = mixed.toenail(path).args
    model = learned_prior.intercepts(patient.max() + 1, 4, "auto")
    return mixed.Problem(model, (x, patient, y), None, None, None)


# Each with the option that gives its data.
FROM_FILES = {
    "toenail": (mixed.toenail, "toenail"),
    "toenail-learned": (learned_toenail, "toenail"),
    "salamanders": (integrals.salamanders, "salamanders"),
    "electricity": (integrals.electricity, "electricity"),
}


def references(problem, fits):
    """The true errors for each fit, in the order of its summary."""
    found = {}
    for fit in fits:
        smoothness = fit.smoothness.get("shape")
        if smoothness not in found:
            found[smoothness] = (
                problem.errors
                or integrals.learned_binary(*problem.args, smoothness, fit.params).errors
            )
        yield np.hstack([x for _, x in sorted(found[smoothness].items())])


def measure(problem, keys, **options):
    """A model's cells of the table. A missing error shows as NaN."""
    almond, fits, warned = nf.ALMOND(problem.model), [], []
    for key in map(jax.random.key, range(keys)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            fits.append(almond.fit(key, *problem.args, progress_bar=False, **options))
        warned.append([str(x.message) for x in caught if x.category is nf.ConvergenceWarning])
    rough = np.array([any("rough" in message for message in x) for x in warned])
    summaries, true = [fit.summary for fit in fits], np.array(list(references(problem, fits)))
    estimates, errors = np.array([(x.estimates, x.standard_errors) for x in summaries]).swapaxes(
        0, 1
    )
    off = abs(errors / true - 1)
    return (
        ", ".join(sorted({x.integration for x in summaries})),
        f"{off.max():.2%} ({summaries[0].names[off.max(0).argmax()]})",
        "" if rough.all() else f"{off[~rough].max():.2%}",
        *(f"{(np.ptp(x, axis=0) / true[0]).max():.1e}" for x in (estimates, errors)),
        rough.sum(),
        sum(map(bool, warned)),
        sum(fit.converged for fit in fits),
    )


def main():
    parser, names = argparse.ArgumentParser(description=__doc__), [*SHIPPED, *FROM_FILES]
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--keys", type=int, default=5, metavar="N")
    for name, (load, option) in FROM_FILES.items():
        if name == option:
            parser.add_argument(f"--{option}", metavar="CSV", help=load.__doc__.splitlines()[0])
    options = parser.parse_args()
    if options.keys < 1:
        parser.error("--keys must be at least 1")
    loads = SHIPPED | {
        name: partial(load, path)
        for name, (load, option) in FROM_FILES.items()
        if (path := getattr(options, option))
    }

    print(
        "| model | method | worst SE error | of fits not called rough "
        "| range over keys, SE: estimates | errors "
        f"| called rough, of {options.keys} | any warning | converged |\n{'|---' * 9}|"
    )
    for name in options.rows:
        if name in loads:
            reml = {"integrate_out": ("beta",)} if name.endswith("-reml") else {}
            cells = measure(loads[name](), options.keys, **reml)
        else:
            cells = (f"skipped without --{FROM_FILES[name][1]}", *[""] * 7)
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
