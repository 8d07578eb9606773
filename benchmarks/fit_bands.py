"""How often fit_density's 95% band holds the true density: ``python -m benchmarks.fit_bands``.

Coverage is measured at 49 equally spaced quantiles of the truth, over fresh samples.
"""

import argparse

import numpy as np
from scipy import stats

import numpyro_fourier as nf
from problems.normal_means import GRID, Problem

_CLAW = (stats.norm(), *(stats.norm(loc, 0.1) for loc in np.linspace(-1, 1, 5)))
DENSITIES = {
    "normal": (Problem((1.0,), (stats.norm(),)), "real"),
    "Student's t, 3 df": (Problem((1.0,), (stats.t(3),)), "real"),
    "two peaks": (Problem((0.35, 0.65), (stats.norm(0, 0.4), stats.norm(3, 0.8))), "real"),
    "five peaks": (Problem((0.5, *[0.1] * 5), _CLAW), "real"),
    "gamma, shape 2": (Problem((1.0,), (stats.gamma(2),)), "positive"),
    "beta(2, 5)": (Problem((1.0,), (stats.beta(2, 5),)), (0, 1)),
    "von Mises, kappa 2": (Problem((1.0,), (stats.vonmises(2),)), "circle"),
}


def report(name: str, problem: Problem, fits: list) -> None:
    grid = np.interp(np.linspace(0.02, 0.98, 49), problem.cdf(GRID), GRID)
    truth = problem.pdf(grid)
    lower, upper = np.stack([fit.band(grid) for fit in fits], axis=1)
    covered = (lower <= truth) & (truth <= upper)
    error = covered.mean(axis=1).std(ddof=1) / np.sqrt(len(fits))
    print(
        f"{name:42} coverage {covered.mean():.2f} (se {error:.2f}), worst point "
        f"{covered.mean(axis=0).min():.2f}, width / truth {np.median((upper - lower) / truth):.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=30)
    seeds = range(5000, 5000 + parser.parse_args().replicates)
    for name, (problem, support) in DENSITIES.items():
        for size in (100, 1000):
            samples = (problem.sample(np.random.default_rng(seed), size) for seed in seeds)
            fits = [nf.fit_density(sample, support=support) for sample in samples]
            report(f"fit_density, {name}, n = {size}", problem, fits)


if __name__ == "__main__":
    main()
