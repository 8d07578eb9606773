"""Pickles this folder's fits with whichever release is installed, beside the answers they give.

``python -m tests.fits.saved.write VERSION [CASE ...]``. Version 1 is from commit 6d4a682.

The pickles refer to the likelihoods here by name, as a user's do to the user's own.
"""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import numpyro_fourier as nf

FOLDER = Path(__file__).parent
# A fit holds a covariance for each candidate, so a short series keeps its file small.
SHORT = {"num_freqs": 3}


def binomial(u, trials):
    return dist.Binomial(trials, u)


def poisson(u, exposure):
    return dist.Poisson(u * exposure)


def censored(u, is_censored):
    return dist.RightCensoredDistribution(dist.Exponential(u), is_censored)


def von_mises(u, concentration):
    return dist.VonMises(u, concentration)


def densities():
    """For each case, the data and the options of ``fit_density``."""
    rng = np.random.default_rng(0)
    clusters = np.append(rng.normal(0, 0.1, 100), rng.normal(6, 2, 100))
    spending = rng.gamma(2.0, size=150) * (rng.random(150) < 0.7)
    return {
        "mixture": (clusters, SHORT),
        "heavy": (rng.standard_cauchy(200), SHORT),
        "skewed": (rng.gumbel(size=200), SHORT),
        "edge": (rng.exponential(size=300), SHORT),
        "plateau": (rng.uniform(size=300), SHORT),
        "point_mass": (spending, {"support": "positive", "point_mass_at": 0, **SHORT}),
        "below": (5 - rng.weibull(2.0, 150), {"support": (-np.inf, 5), **SHORT}),
        "interval": (1 + 2 * rng.beta(2, 5, 150), {"support": (1, 3), **SHORT}),
        "rounded": (
            np.arange(11.0),
            {"support": (0, 10), "weights": 30 - 2 * np.arange(11), "smoothness": 9.0, **SHORT},
        ),
        "circle": (rng.normal(18, 3, 80) % 24, {"support": "circle", "period": 24}),
    }


def priors():
    """For each case, the likelihood, its data and covariates, and the options of ``fit_prior``."""
    rng, size = np.random.default_rng(1), 120
    se, trials = rng.uniform(0.3, 1.0, size), rng.integers(5, 40, size)
    rates, w = rng.gamma(4.0, size=size), rng.normal(size=size)
    x = pd.DataFrame({"age": rng.normal(40, 9, size), "one": 1.0})
    effects = 0.1 * x.age.to_numpy() + np.exp(0.3 * w) * rng.normal(size=size)
    times = rng.exponential(1 / rates[:, None], (size, 6))
    angles = rng.vonmises(rng.vonmises(1.0, 2.0, size), 8.0)
    return {
        "sparse": (
            dist.Normal,
            (rng.normal(rng.normal(0, 4, size) * (rng.random(size) < 0.4), se), se),
            {"point_mass_at": 0},
        ),
        "binomial": (
            binomial,
            (rng.binomial(trials, rng.beta(2, 4, size)), trials),
            {"support": (0, 1)},
        ),
        "exposure": (
            poisson,
            (rng.poisson(rates * np.exp(0.3 * w) * trials), trials),
            {"support": "positive", "prior_log_scale": w},
        ),
        "censored": (censored, (np.minimum(times, 0.5), times > 0.5), {"support": "positive"}),
        "angles": (partial(von_mises, concentration=8.0), (angles,), {"support": "circle"}),
        "regression": (
            dist.Normal,
            (rng.normal(effects, se), se),
            {"prior_mean": x, "prior_log_scale": w},
        ),
    }


def fit_case(name):
    """The fit, and what to ask it: a grid, and for a prior some rows and their covariates."""
    if name in densities():
        data, options = densities()[name]
        grid = np.quantile(data, [0.35, 0.6, 0.9])
        return nf.fit_density(data, **options), {"grid": grid.tolist()}
    likelihood, columns, options = priors()[name]
    fit = nf.fit_prior(likelihood, *columns, **options, **SHORT)
    design = {k: pd.DataFrame(v)[:4].to_dict("list") for k, v in options.items() if "prior_" in k}
    grid = np.asarray(fit.distribution.icdf(np.array([0.1, 0.6, 0.9])))
    return fit, {"grid": grid.tolist(), "rows": [c[:4].tolist() for c in columns], "design": design}


def answers(fit, grid, rows=None, design=None):
    """What each public method and attribute gives, apart from ``distribution``."""
    names = ["log_likelihood", "num_freqs", "smoothness", "point_mass_at", "point_mass_prob"]
    found = {"repr": repr(fit), "band": fit.band(grid, 0.9)}
    if rows is not None:
        names += ["mean_coefs", "scale_coefs", "mean_coef_errors", "scale_coef_errors"]
        posterior = fit.posterior(*rows, **{k: pd.DataFrame(v) for k, v in design.items()})
        summaries = ["mean", "sd", "lfsr", "svalue", "point_mass_prob", "log_marginal"]
        summaries += ["qvalue"] * (fit.point_mass_at is not None)
        found |= {f"posterior.{name}": getattr(posterior, name) for name in summaries}
        found["posterior.quantile"] = posterior.quantile([0.1, 0.8])
        found["posterior.cdf"] = posterior.cdf(grid)
        found["posterior.sample"] = posterior.sample(jax.random.key(0), 2)
    found |= {name: getattr(fit, name) for name in names}
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def main(version, *names):
    jax.config.update("jax_enable_x64", True)
    record = {}
    for name in names or [*densities(), *priors()]:
        fit, questions = fit_case(name)
        (FOLDER / f"version_{version}_{name}.pkl").write_bytes(pickle.dumps(fit))
        record[name] = {
            "questions": questions,
            "answers": answers(fit, **questions),
            "log_prob": fit.distribution.log_prob(np.array(questions["grid"])).tolist(),
        }
        print(name, fit)
    lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in record.items())
    (FOLDER / f"version_{version}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    # Under its own name, so that the pickles do not look for the likelihoods in __main__.
    from tests.fits.saved import write

    write.main(*sys.argv[1:])
