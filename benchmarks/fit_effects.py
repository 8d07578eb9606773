"""Empirical Bayes with covariates, and selection: ``python -m benchmarks.fit_effects``."""

import argparse
from functools import partial

import numpy as np
import numpyro.distributions as dist
from scipy import stats

import numpyro_fourier as nf
from benchmarks.fit_speed import measure
from problems.effects import precision_dependent, schools, sparse

LEVEL = 0.1


def against_the_oracle(seeds: range) -> None:
    ratios = []
    for seed in seeds:
        x, se, u = precision_dependent(seed)
        means = [se + 0.09 / (0.09 + se**2) * (x - se)]
        for design in ({"prior_mean": se}, {}):
            fit = nf.fit_prior(dist.Normal, x, se, **design)
            means.append(fit.posterior(x, se, **design).mean)
        oracle, *errors = np.mean((np.array([*means, x]) - u) ** 2, axis=1)
        ratios.append(np.array(errors) / oracle)
    print("error over the oracle's, with the covariate, without, and unshrunk:")
    print(np.mean(ratios, axis=0).round(3), flush=True)


def on_schools() -> None:
    table = schools()
    x = table[["gcse", "log_n"]]
    for design in ({}, {"prior_mean": x}, {"prior_mean": x, "prior_log_scale": x}):
        fit = partial(nf.fit_prior, dist.Normal, table.score, table.se, **design)
        measure(f"Chem97 with {list(design)}", lambda fit=fit: print(fit()))


def selection(seeds: range) -> None:
    print("| nulls | q-value: false, power | s-value: false, power | BH: false, power |")
    for nulls in (0.5, 0.9, 1.0):
        results = []
        for seed in seeds:
            z, u = sparse(seed, nulls)
            posterior = nf.fit_prior(dist.Normal, z, 1.0, point_mass_at=0).posterior(z, 1.0)
            wrong_sign = np.sign(posterior.mean) != np.sign(u)
            adjusted = stats.false_discovery_control(2 * stats.norm.sf(np.abs(z)))
            rules = [(posterior.qvalue, u == 0), (posterior.svalue, wrong_sign), (adjusted, u == 0)]
            for values, wrong in rules:
                chosen = values <= LEVEL
                power = (chosen & ~wrong).sum() / max((u != 0).sum(), 1)
                results.append([(chosen & wrong).sum() / max(chosen.sum(), 1), power])
        table = np.reshape(results, (len(seeds), 3, 2))
        errors = table[..., 0].std(axis=0, ddof=1) / np.sqrt(len(seeds))
        cells = [
            f"{false:.3f} (se {error:.3f}), {power:.3f}"
            for (false, power), error in zip(table.mean(axis=0), errors, strict=True)
        ]
        print(f"| {nulls:.0%} | {' | '.join(cells)} |", flush=True)


def scaling() -> None:
    rng = np.random.default_rng(0)
    for size in (25_000, 100_000):
        x, se = rng.normal(size=(size, 5)), rng.uniform(0.3, 1.5, size)
        e = rng.gamma(2.0, size=size) - 2
        data = rng.normal(x @ np.linspace(-1, 1, 5) + np.exp(x @ np.linspace(0, 0.2, 5)) * e, se)
        fit = partial(nf.fit_prior, dist.Normal, data, se, prior_mean=x, prior_log_scale=x)
        measure(f"five covariates in each part, n = {size:,}", lambda fit=fit: print(fit()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=30)
    replicates = parser.parse_args().replicates
    against_the_oracle(range(8000, 8003))
    on_schools()
    selection(range(8000, 8000 + replicates))
    scaling()


if __name__ == "__main__":
    main()
