"""ALMOND with every default, and SVI with AutoNormal, against lme4's maximum-likelihood fits."""

import argparse
import time

import jax
import numpy as np
import optax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import numpyro_fourier as nf
from problems import mixed

SVI_STEPS = 20_000


def timed(fn, *args, **kwargs):
    started = time.perf_counter()
    return jax.block_until_ready(fn(*args, **kwargs)), time.perf_counter() - started


def best_svi(problem):
    """SVI's least worst miss over three learning rates, and that run's time."""
    runs = []
    for rate in (0.3, 0.1, 0.01):
        optim = optax.adam(optax.cosine_decay_schedule(rate, SVI_STEPS))
        svi = SVI(problem.model, AutoNormal(problem.model), optim, Trace_ELBO())
        result, seconds = timed(
            svi.run, jax.random.key(0), SVI_STEPS, *problem.args, progress_bar=False
        )
        runs.append(
            (np.nan_to_num(np.abs(problem.misses(result.params)).max(), nan=np.inf), seconds)
        )
    return min(runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toenail", help=mixed.toenail.__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--run", action="store_true", help="2,000 steps of run, in place of fit")
    parser.add_argument("--no-svi", action="store_true")
    options = parser.parse_args()
    names = ("cbpp", "sleepstudy", "penicillin")
    problems = {name: getattr(mixed, name)() for name in names}
    if options.toenail:
        problems["toenail"] = mixed.toenail(options.toenail)

    print(
        "| data | seeds within 0.1 SE | worst miss, SE | first run, s | later, s "
        "| log-likelihood error (mcse) | worst SE error | converged "
        "| SVI: worst miss, SE | SVI, s |"
    )
    for name, problem in problems.items():
        almond, keys = nf.ALMOND(problem.model), jax.random.split(jax.random.key(1), options.seeds)
        method, steps = (almond.run, [2000]) if options.run else (almond.fit, [])
        runs = [timed(method, key, *steps, *problem.args, progress_bar=False) for key in keys]
        misses = np.array([np.abs(problem.misses(result.params)).max() for result, _ in runs])
        first = runs[0][0]
        summary = almond.summary(keys[0], first, *problem.args) if options.run else first.summary
        errors = np.hstack([problem.errors[param] for param in sorted(problem.errors)])
        svi_miss, svi_seconds = (np.nan, np.nan) if options.no_svi else best_svi(problem)
        print(
            f"| {name} | {(misses < 0.1).sum()} of {len(misses)} | {misses.max():.3f} "
            f"| {runs[0][1]:.1f} | {np.median([seconds for _, seconds in runs[1:]]):.1f} "
            f"| {summary.log_likelihood - problem.log_likelihood:+.3f} "
            f"({summary.log_likelihood_mcse:.3f}) "
            f"| {np.abs(summary.standard_errors / errors - 1).max():.1%} | {summary.converged} "
            f"| {svi_miss:.2f} | {svi_seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
