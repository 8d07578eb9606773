"""The coverage and width of fit_mixed's 95% intervals, over simulated data."""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy import special

import numpyro_fourier as nf

GROUPS, ROWS, LEVEL, DIFFERENCE, SD = 24, 8, -0.5, 1.0, 1.0
NODES, WEIGHTS = special.roots_hermitenorm(40)


def one(family, rng):
    """For each kind of interval, its coverage and its width. The treatment is by group."""
    group, effects = np.repeat(np.arange(GROUPS), ROWS), rng.normal(0, SD, GROUPS)
    inverse = special.expit if family == "bernoulli" else np.positive
    mean = inverse(LEVEL + DIFFERENCE * (group % 2) + effects[group])
    y = rng.binomial(1, mean) if family == "bernoulli" else rng.normal(mean)
    data = {"y": y, "treated": group % 2, "g": group}
    fit = nf.fit_mixed(
        "y ~ treated + (1 | g)", data, family, reml=family == "normal", progress_bar=False
    )
    average = inverse(np.array([[LEVEL], [LEVEL + DIFFERENCE]]) + SD * NODES) @ WEIGHTS
    tables = {
        "fixed effects": (fit.fixed_effects, [LEVEL, DIFFERENCE]),
        "means over the population": (
            fit.means("treated", effects="average"),
            average / WEIGHTS.sum(),
        ),
        "the groups' effects": (fit.effects("g"), effects),
        "predictions for known groups": (fit.predict(), mean),
    }
    return [
        (family, name, ((x.lower < truth) & (truth < x.upper)).mean(), (x.upper - x.lower).mean())
        for name, (x, truth) in tables.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    count, rng = parser.parse_args().count, np.random.default_rng(0)
    warnings.simplefilter("ignore")
    rows = [x for family in ("normal", "bernoulli") for _ in range(count) for x in one(family, rng)]
    table = pd.DataFrame(rows, columns=["family", "interval", "coverage", "width"])
    print(table.groupby(["family", "interval"], sort=False).agg(["mean", "sem"]).round(3))


if __name__ == "__main__":
    main()
