"""Many-peaked targets at equal parameter counts: ``python -m benchmarks.many_peaks``."""

import argparse
import time

import numpy as np
from scipy import signal, special, stats

from benchmarks.peak_models import MODELS

PEAKS = 25
TRAIN, VALID = 10_000, 2_000
GRID = 4_000


class LogitNormal:
    def __init__(self, loc, scale):
        self.normal = stats.norm(loc, scale)

    def pdf(self, x):
        inside = (x > 0) & (x < 1)
        x = np.where(inside, x, 0.5)
        return inside * self.normal.pdf(special.logit(x)) / (x * (1 - x))

    def rvs(self, size, random_state):
        return special.expit(self.normal.rvs(size, random_state))


def _beta(mean, sd):
    total = mean * (1 - mean) / sd**2 - 1
    return stats.beta(mean * total, (1 - mean) * total)


# Each makes a component with roughly this mean and standard deviation.
FAMILIES = {
    "betas": _beta,
    "logit-normals": lambda mean, sd: LogitNormal(special.logit(mean), sd / (mean * (1 - mean))),
    "Gaussians": stats.norm,
    "Laplaces": lambda mean, sd: stats.laplace(mean, sd / np.sqrt(2)),
}


def make_problem(family, seed):
    """Return standardised draws, a grid, and the true density on it."""
    rng = np.random.default_rng([seed, list(FAMILIES).index(family)])
    means = 0.04 + 0.92 * (np.arange(PEAKS) + rng.uniform(0.2, 0.8, PEAKS)) / PEAKS
    components = list(map(FAMILIES[family], means, rng.uniform(0.004, 0.012, PEAKS)))
    weights = rng.dirichlet(np.full(PEAKS, 4.0))
    counts = rng.multinomial(TRAIN + VALID, weights)
    pairs = zip(components, counts, strict=True)
    draws = rng.permutation(np.concatenate([c.rvs(n, random_state=rng) for c, n in pairs]))
    grid = np.linspace(-0.1, 1.1, GRID)
    truth = weights @ [component.pdf(grid) for component in components]
    centre, spread = draws[:TRAIN].mean(), draws[:TRAIN].std()
    return (draws - centre) / spread, (grid - centre) / spread, truth * spread


def kl_divergence(grid, truth, log_density):
    return np.trapezoid(special.xlogy(truth, truth) - truth * log_density, grid)


def count_modes(grid, truth, density):
    """Return the shares of true modes that are found, and the number of false ones.

    A mode must rise above its surroundings by a fiftieth of the truth's highest peak. It finds
    the nearest true mode if it lies within a quarter of the mean gap between them.
    """
    true, found = (
        grid[signal.find_peaks(curve, prominence=truth.max() / 50)[0]] for curve in (truth, density)
    )
    gaps = np.abs(found[:, None] - true)
    hits = set(gaps.argmin(1)[gaps.min(1) < np.diff(true).mean() / 4])
    return len(hits) / len(true), len(found) - len(hits)


def score(fit, family, budget, seed):
    draws, grid, truth = make_problem(family, seed)
    start = time.process_time()
    log_density = fit(draws[:TRAIN], draws[TRAIN:], budget, seed)
    seconds = time.process_time() - start
    fitted = log_density(grid)
    return kl_divergence(grid, truth, fitted), *count_modes(grid, truth, np.exp(fitted)), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budgets", type=int, nargs="+", default=[44, 80, 164])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    options = parser.parse_args()

    print("Medians of: KL divergence in nats, true modes found, (false modes)\n")
    print(f"| target | parameters | {' | '.join(MODELS)} |\n|---|---|{'---|' * len(MODELS)}")
    times = {}
    for budget in options.budgets:
        for family in options.families:
            cells = []
            for name, fit in MODELS.items():
                scores = [score(fit, family, budget, seed) for seed in options.seeds]
                kl, found, false, _ = np.median(scores, axis=0)
                times.setdefault(budget, {}).setdefault(name, []).extend(s[-1] for s in scores)
                cells.append(f"{kl:.3f}, {found:.0%} ({false:g})")
            print(f"| {family} | {budget} | {' | '.join(cells)} |", flush=True)

    print("\nMedian CPU seconds for all of a model's candidates; the first fit also compiles\n")
    print(f"| parameters | {' | '.join(MODELS)} |\n|---|{'---|' * len(MODELS)}")
    for budget, by_model in times.items():
        print(f"| {budget} | {' | '.join(f'{np.median(t):.1f}' for t in by_model.values())} |")


if __name__ == "__main__":
    main()
