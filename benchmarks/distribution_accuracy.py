"""FourierBasis in float32 against SciPy: ``python -m benchmarks.distribution_accuracy``."""

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import numpyro_fourier as nf
from problems import fourier

SEEDS = 10
BASES = {
    "uniform": (dist.Uniform(-1.0, 1.0), stats.uniform(-1, 2)),
    "`on_real`": (dist.Logistic(0.0, 0.5), stats.logistic(0, 0.5)),
    "normal": (dist.Normal(0.0, 1.0), stats.norm()),
}


def worst_errors(base, frozen, num_freqs, seed):
    pairs = fourier.random_pairs(seed, num_freqs)
    ours, exact = nf.FourierBasis(pairs, base), fourier.Density(pairs, frozen)
    q = np.random.default_rng(seed).uniform(size=10_000).astype(np.float32)
    y = frozen.ppf(q).astype(np.float32)
    kept = exact.series_pdf(y) > 1e-3
    errors = [
        (ours.log_prob(y) - exact.logpdf(y))[kept],
        ours.cdf(y) - exact.cdf(y),
        ours.cdf(ours.icdf(q)) - q,
    ]
    if np.isinf(frozen.support()[1]):
        far = np.array([-50.0, 50.0])
        tails = [0, exact.log_mass(50, 90)]
        errors.append(
            np.r_[ours.log_prob(far) - exact.logpdf(far), ours.log_sf(far) - np.array(tails)]
        )
    return [np.abs(error).max() for error in errors]


def main():
    assert not jax.config.jax_enable_x64
    print("| base | N | `log_prob` | `cdf` | `cdf(icdf(q))` | `log_prob`, `log_sf` 50 scales out |")
    print("|---|---|---|---|---|---|")
    for name, (base, frozen) in BASES.items():
        for num_freqs in (8, 32, 128):
            worst = np.max([worst_errors(base, frozen, num_freqs, s) for s in range(SEEDS)], axis=0)
            cells = [f"{error:.1e}" for error in worst] + [""] * (4 - len(worst))
            print(f"| {name} | {num_freqs} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
