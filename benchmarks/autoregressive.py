"""The autoregressive example beside its peers: ``python -m benchmarks.autoregressive``."""

from functools import partial

import numpy as np
from scipy import special, stats
from scipy.spatial.distance import cdist
from sklearn.mixture import GaussianMixture

from examples import autoregressive
from problems import two_dimensions

SEEDS = range(1, 6)
PROBLEMS = {
    "Old Faithful, 136 points": two_dimensions.old_faithful,
    "ring, 150 points": partial(two_dimensions.ring, size=150),
    "ring, 1,500 points": partial(two_dimensions.ring, size=1500),
    "earthquakes, 500 points": two_dimensions.earthquakes,
}


def fourier(train, test):
    return autoregressive.log_density(autoregressive.fit(*train.T), *test.T)


def default_kde(train, test):
    return stats.gaussian_kde(train.T).logpdf(test.T)


def tuned_kde(train, test):
    """A round kernel on standardised data, with the best leave-one-out likelihood."""
    spread = train.std(0)
    own, new = (cdist(points / spread, train / spread, "sqeuclidean") for points in (train, test))
    np.fill_diagonal(own, np.inf)

    def log_density(squares, width):
        volume = 2 * np.pi * width**2 * spread.prod() * len(train)
        return special.logsumexp(-squares / (2 * width**2), 1) - np.log(volume)

    widths = np.geomspace(0.03, 0.6, 20)
    return log_density(new, max(widths, key=lambda width: log_density(own, width).mean()))


def mixture(train, test):
    fits = [GaussianMixture(count, n_init=2, random_state=0).fit(train) for count in range(1, 17)]
    return min(fits, key=lambda fit: fit.bic(train)).score_samples(test)


MODELS = {
    "autoregressive Fourier": fourier,
    "KDE, SciPy's default": default_kde,
    "KDE, leave-one-out": tuned_kde,
    "Gaussian mixture by BIC": mixture,
}


def main():
    print(f"| data | {' | '.join(MODELS)} |\n|---|{'---|' * len(MODELS)}")
    for name, problem in PROBLEMS.items():
        scores = [[model(*problem(seed)).mean() for model in MODELS.values()] for seed in SEEDS]
        print(f"| {name} | {' | '.join(f'{s:.3f}' for s in np.mean(scores, 0))} |", flush=True)


if __name__ == "__main__":
    main()
