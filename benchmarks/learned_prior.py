"""A learned prior by simulation: its accuracy, band and test, and the intervals that follow."""

import argparse
import functools
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import numpyro_fourier as nf
from benchmarks import processes
from problems import learned_prior, mixed, shape_posterior
from problems.normal_means import PROBLEMS, distances

# No default was tuned on the seeds from here on.
FIRST_SEED = 7000
TRUTHS = {
    "normal means": {"normal": PROBLEMS["normal"], "bimodal": PROBLEMS["mixture"]},
    "logistic": learned_prior.EFFECTS,
}


@functools.cache
def almond(setting, flexible):
    """One object for each model, so that each is compiled once."""
    model = learned_prior.logistic if setting == "logistic" else learned_prior.normal_means
    return nf.ALMOND(model) if flexible else nf.ALMOND(model, num_freqs=0)


def fitted(setting, truth, seed, flexible=True, size=500):
    if setting == "logistic":
        data = learned_prior.simulate_logistic(truth, seed)
    else:
        data = (truth.simulate(seed, size),)
    return almond(setting, flexible).fit(jax.random.key(seed), *data, progress_bar=False)


def seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def accuracy(count=20):
    print(f"| truth, 1,000 units | converged, of {count} | median W1 | median KS | smoothness |")
    for name, truth in PROBLEMS.items():
        rows = []
        for seed in seeds(count):
            fit = fitted("normal means", truth, seed, size=1000)
            found = distances(fit.distribution("u").cdf, truth.cdf)
            rows.append((fit.converged, *found, fit.smoothness["shape"]))
        _, ks, w1, smoothness = np.median(rows, axis=0)
        converged = sum(row[0] for row in rows)
        print(f"| {name} | {converged} | {w1:.3f} | {ks:.3f} | {smoothness:.3g} |", flush=True)


def _warned(fn, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        return fn(*args), any(x.category is nf.ConvergenceWarning for x in caught)


def bands(count=50):
    """For normal means, beside the band of NUTS on the same data."""
    print(
        f"| model | truth | warned, of {count} | coverage of the 95% band (error) "
        "| mean width | NUTS's coverage | NUTS's width | mean true density |"
    )
    for setting, truths in TRUTHS.items():
        for name, truth in truths.items():
            grid, rows = learned_prior.bulk(truth), []
            density = truth.pdf(grid)

            def judged(lower, upper, density=density):
                return np.mean((lower <= density) & (density <= upper)), np.mean(upper - lower)

            for seed in seeds(count):
                band, warned = _warned(fitted(setting, truth, seed).band, "u", grid)
                nuts = (np.nan, np.nan)
                if setting == "normal means":
                    at, draws = shape_posterior.densities(
                        truth.simulate(seed, 500), jax.random.key(seed)
                    )
                    ends = np.quantile(draws, [0.025, 0.975], axis=0)
                    nuts = judged(*(np.interp(grid, at, end) for end in ends))
                rows.append((warned, *judged(*band), *nuts))
            warned, coverage, *others = np.transpose(rows)
            cells = " | ".join(f"{x.mean():.3f}" for x in (*others, density))
            print(
                f"| {setting} | {name} | {warned.sum():.0f} | {coverage.mean():.3f} "
                f"({stats.sem(coverage):.3f}) | {cells} |",
                flush=True,
            )


def masses(count=50):
    """The bimodal truth's mass about each mode, and between them."""
    truth, ends = PROBLEMS["mixture"], np.array([[-0.5, 1, 2.5], [0.5, 2, 3.5]])

    def interval(seed):
        fit = fitted("normal means", truth, seed)

        def mass(params):
            below, above = fit.distribution("u", params).cdf(ends)
            return above - below

        found = fit.derived(mass)
        return found.lower, found.upper

    lower, upper = np.stack([interval(seed) for seed in seeds(count)], -1)
    print("| stretch | true mass | coverage of the 95% interval | mean lower end | mean width |")
    for (a, b), low, high in zip(ends.T, lower, upper, strict=True):
        true = truth.cdf(b) - truth.cdf(a)
        print(
            f"| {a} to {b} | {true:.3f} | {np.mean((low <= true) & (true <= high)):.2f} "
            f"| {low.mean():.3f} | {np.mean(high - low):.3f} |"
        )


def rejections(name, count, setting):
    """One replicate from each simulation, pooled, stands in for each one's own bootstrap."""
    statistics, pool = [], []
    for seed in seeds(count):
        fits = (
            fitted(setting, TRUTHS[setting][name], seed, flexible) for flexible in (False, True)
        )
        test = nf.likelihood_ratio_test(jax.random.key(seed + 10**6), *fits, num_replicates=1)
        statistics.append(test.statistic)
        pool.extend(x for x in test.replicates if np.isfinite(x))
    p_values = (1 + np.sum(np.array(pool) >= np.c_[statistics], axis=1)) / (1 + len(pool))
    print("| model | truth | simulations | failed replicates | rejected at 5% | at 10% |")
    print(
        f"| {setting} | {name} | {count} | {count - len(pool)} | {np.mean(p_values <= 0.05):.3f} "
        f"| {np.mean(p_values <= 0.1):.3f} |"
    )


def size(count=200, setting="normal means"):
    rejections("normal", count, setting)


def power(count=50, setting="normal means"):
    rejections("bimodal", count, setting)


def one_way(group, num_groups, y=None):
    prior = dist.Normal(numpyro.param("mean", 0.0), mixed.positive("sd", 1.0))
    sigma = mixed.positive("sigma", 1.0)
    with numpyro.plate("groups", num_groups):
        u = numpyro.sample("u", prior)
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("level", u[group]), sigma), obs=y)


def intervals(count=200):
    """95% intervals for the means of 10 groups of 4, and for that of a new group."""
    model, group, rows = nf.ALMOND(one_way), np.repeat(np.arange(10), 4), []
    for seed in seeds(count):
        rng, keys = np.random.default_rng(seed), jax.random.split(jax.random.key(seed), 4)
        u = rng.standard_normal(10)
        fit = model.fit(keys[0], group, 10, rng.normal(u[group], 1.5), progress_bar=False)
        draws = (
            fit.sample_posterior(keys[1])["u"],
            fit.sample_posterior(keys[2], param_uncertainty=False)["u"],
            fit.predict(keys[3], group[:1], 1, None, redraw=["u"])["level"],
            rng.normal(fit.params["mean"], fit.params["sd"], (1000, 1)),
        )
        ends = [np.quantile(x, [0.025, 0.975], axis=0) for x in draws]
        known = [np.mean((lower <= u) & (u <= upper)) for lower, upper in ends[:2]]
        # The truth for a new group is N(0, 1), so its coverage needs no simulation.
        new = [np.ptp(stats.norm.cdf(x)) for x in ends[2:]]
        rows.append([known + new, [np.mean(upper - lower) for lower, upper in ends]])
    print(
        "| coverage for | with the params' uncertainty | mean width | conditional | mean width "
        "| difference (error) |"
    )
    coverages, widths = np.transpose(rows, (1, 2, 0)).reshape(2, 2, 2, -1)
    for name, (joint, given), width in zip(
        ("known groups", "a new group"), coverages, widths.mean(-1), strict=True
    ):
        print(
            f"| {name} | {joint.mean():.3f} | {width[0]:.2f} | {given.mean():.3f} | {width[1]:.2f} "
            f"| {np.mean(joint - given):+.3f} ({stats.sem(joint - given):.3f}) |"
        )


def cbpp_profiles():
    problem = mixed.cbpp()
    fit = nf.ALMOND(problem.model).fit(jax.random.key(0), *problem.args, progress_bar=False)
    entries = [("sd", ()), *(("beta", i) for i in range(4))]
    return processes.measured(lambda: [fit.profile_interval(*entry) for entry in entries])


def profiles():
    """The first profiles after a fit, in a new process, with any compilation that they need."""
    found = {"ALMOND": processes.apart(cbpp_profiles)}
    for nodes in (25, 1) if processes.has_lme4() else ():
        setup = f"fit <- {processes.cbpp_in_r(nodes)}"
        found[f"confint, nAGQ = {nodes}"] = processes.measured_in_r("t(confint(fit))", setup)
    print("| cbpp | wall, s | CPU, s | sd | intercept | period 2 | period 3 | period 4 |")
    for name, (ends, cost) in found.items():
        cells = " | ".join(f"{low:.4f} to {high:.4f}" for low, high in np.reshape(ends, (5, 2)))
        print(f"| {name} | {cost} | {cells} |")


STUDIES = {
    study.__name__: study for study in (accuracy, bands, masses, size, power, intervals, profiles)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--simulations", type=int, help="in place of each study's own number")
    parser.add_argument(
        "--test-on", choices=list(TRUTHS), default="normal means", help="for size and power"
    )
    options = parser.parse_args()
    # Fits that end at a boundary or do not converge stay in every figure.
    warnings.simplefilter("ignore", nf.ConvergenceWarning)
    for name in options.studies:
        given = {"count": options.simulations} if options.simulations and name != "profiles" else {}
        if name in ("size", "power"):
            given["setting"] = options.test_on
        print(f"\n{name}", flush=True)
        STUDIES[name](**given)


if __name__ == "__main__":
    main()
