"""A learned prior by simulation: its accuracy, band and test, and the intervals that follow."""

import argparse
import functools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from scipy import special, stats

import numpyro_fourier as nf
from benchmarks import processes
from problems import learned_prior, mixed, shape_posterior
from problems.normal_means import PROBLEMS, distances

# No default was tuned on the seeds from here on.
FIRST_SEED = 7000
_NAMES = {"normal": "normal", "bimodal": "mixture", "skewed": "exponential"}
TRUTHS = {
    "means": {name: PROBLEMS[key] for name, key in _NAMES.items()},
    "logistic": learned_prior.EFFECTS,
}
_DRAWS = 400  # of the latents, whose Monte Carlo error adds 0.25% to a squared error
_STRETCHES = np.array([[-0.5, 1, 2.5], [0.5, 2, 3.5]])  # about the two modes, and between them


@functools.cache
def almond(setting, flexible):
    """One object for each model, so that each is compiled once."""
    if flexible:
        return nf.ALMOND(
            learned_prior.learned_means if setting == "means" else learned_prior.logistic
        )
    if setting == "means":
        return nf.ALMOND(learned_prior.normal_means, num_freqs=0)
    return nf.ALMOND(learned_prior.logistic, prior=dist.Normal)


def simulated(setting, truth, seed, size=1000):
    """The model's arguments, and the true effects."""
    if setting == "logistic":
        return learned_prior.simulate_logistic(truth, seed)
    return (truth.simulate(seed, size),), truth.sample(np.random.default_rng(seed), size)


def fitted(setting, data, seed, flexible=True):
    return almond(setting, flexible).fit(jax.random.key(seed), *data, progress_bar=False)


def noise(u):
    return dist.Normal(u, 1.0)


@jax.jit
def cdf(prior, u):
    return prior.cdf(u)


@jax.jit
def pdf(prior, u):
    return jnp.exp(prior.log_prob(u))


def seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def accuracy(count=20):
    """Median distances, and in brackets how many fits did not converge."""
    print(f"| truth, {count} sets of 1,000 | learned_prior | fit_prior | seconds for each |")
    for name, truth in (PROBLEMS | learned_prior.MORE_TRUTHS).items():
        rows = []
        for seed in seeds(count):
            x, started = truth.simulate(seed), time.perf_counter()
            fit, between = fitted("means", (x,), seed), time.perf_counter()
            priors = fit.distribution("u"), nf.fit_prior(noise, x).distribution
            seconds = between - started, time.perf_counter() - between
            # Padded to one length, the series share a compiled cdf.
            priors = (
                nf.FourierBasis(np.pad(p.coefs, ((0, -len(p.coefs) % 65), (0, 0))), p.base_dist)
                for p in priors
            )
            found = [distances(functools.partial(cdf, p), truth.cdf)[1] for p in priors]
            rows.append((*found, *seconds, not fit.converged))
        medians, failed = np.median(rows, 0), sum(row[-1] for row in rows)
        print(
            "| {} | {:.3f} ({}) | {:.3f} | {:.1f}, {:.1f} |".format(
                name, medians[0], failed, *medians[1:4]
            ),
            flush=True,
        )


def _warned(fn, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        return fn(*args), any(x.category in (nf.ConvergenceWarning, nf.FitWarning) for x in caught)


def _judged(ends, truth):
    return np.mean((ends[0] <= truth) & (truth <= ends[1])), np.mean(ends[1] - ends[0])


def _central(draws):
    return np.quantile(draws, [0.025, 0.975], axis=0)


def _effects_given_estimates(setting, fit, data):
    """Posterior means, by a sum over a grid."""
    u, params = np.linspace(-10, 30 if setting == "means" else 10, 2001), fit.params
    prior = np.asarray(pdf(fit.distribution("u"), u))
    if setting == "means":
        weights = stats.norm.pdf(data[0][:, None], u) * prior
    else:
        (x, y), u = data, params["intercept"] + params["sd"] * u
        logits = (2 * y - 1)[..., None] * (params["slope"] * x[..., None] + u)
        weights = special.expit(logits).prod(0) * prior
    return weights @ u / weights.sum(1)


def _one_simulation(setting, truth, seed):
    (data, effects), keys = simulated(setting, truth, seed), jax.random.split(jax.random.key(seed))
    fit, grid = fitted(setting, data, seed), learned_prior.bulk(truth)
    band, warned = _warned(fit.band, "u", grid)
    reference = getattr(shape_posterior, f"learned_{setting}")
    nuts = reference(*data, fit.smoothness["shape_base"], grid, keys[0])
    draws = fit.sample_posterior(keys[0], _DRAWS)
    new = fit.predict(keys[1], *data, redraw=["u"], num_samples=32)
    held_out = simulated(setting, truth, seed + 10**6)[0][-1]
    if setting == "means":
        u, new = draws["u"], new["x"]
    else:
        u = draws["intercept"][:, None] + draws["sd"][:, None] * draws["u"]
        new, held_out = new["y"].sum(1), held_out.sum(0)
    means = u.mean(0), _effects_given_estimates(setting, fit, data)
    row = {
        "warned": [warned],
        "band": _judged(band, truth.pdf(grid)),
        "NUTS's band": _judged(_central(nuts), truth.pdf(grid)),
        "effects": _judged(_central(u), effects),
        "squared errors": [np.mean((x - effects) ** 2) for x in means],
        "KS from held-out data: predictions, fitted data": [
            stats.ks_2samp(np.ravel(x), held_out, method="asymp").statistic
            for x in (new, data[0] if setting == "means" else data[1].sum(0))
        ],
    }
    if truth is PROBLEMS["mixture"]:
        masses = np.asarray(_masses({name: draws[name] for name in fit.params}))
        row["95% of draws dip"] = [np.mean(masses.argmin(1) == 1) >= 0.95]
        for (a, b), mass in zip(_STRETCHES.T, masses.T, strict=True):
            row[f"mass from {a} to {b}"] = _judged(_central(mass), truth.cdf(b) - truth.cdf(a))
    return row


@jax.jit
@jax.vmap
def _masses(params):
    below, above = handlers.substitute(nf.learned_prior, params)("shape").cdf(_STRETCHES)
    return above - below


def uncertainty(count=50, setting="means"):
    """Means over simulations, with their errors. An interval has its coverage, then its width."""
    for name, truth in TRUTHS[setting].items():
        rows = [_one_simulation(setting, truth, seed) for seed in seeds(count)]
        print(f"{setting}, {name} truth, {count} simulations")
        for key in rows[0]:
            columns = np.array([row[key] for row in rows], float).T
            cells = ", ".join(f"{x.mean():.4f} ({stats.sem(x):.4f})" for x in columns)
            print(f"  {key}: {cells}", flush=True)


def fit_prior_bands(count=50):
    """On the data of ``uncertainty``."""
    print("| truth | warned | coverage (error) | mean width |")
    for name, truth in TRUTHS["means"].items():
        grid, rows = learned_prior.bulk(truth), []
        for seed in seeds(count):
            band, warned = _warned(nf.fit_prior(noise, truth.simulate(seed)).band, grid)
            rows.append((warned, *_judged(band, truth.pdf(grid))))
        warned, coverage, width = np.transpose(rows)
        print(
            f"| {name} | {warned.sum():.0f} | {coverage.mean():.3f} ({stats.sem(coverage):.3f}) "
            f"| {width.mean():.3f} |",
            flush=True,
        )


def rejections(name, count, setting):
    """One replicate from each simulation, pooled, stands in for each one's own bootstrap."""
    statistics, pool = [], []
    for seed in seeds(count):
        data = simulated(setting, TRUTHS[setting][name], seed, 500)[0]
        fits = (fitted(setting, data, seed, flexible) for flexible in (False, True))
        test = nf.likelihood_ratio_test(
            jax.random.key(seed + 10**6), *fits, num_replicates=1, progress_bar=False
        )
        statistics.append(test.statistic)
        pool.extend(x for x in test.replicates if np.isfinite(x))
    p_values = (1 + np.sum(np.array(pool) >= np.c_[statistics], axis=1)) / (1 + len(pool))
    print("| model | truth | simulations | failed replicates | rejected at 5% | at 10% |")
    print(
        f"| {setting} | {name} | {count} | {count - len(pool)} | {np.mean(p_values <= 0.05):.3f} "
        f"| {np.mean(p_values <= 0.1):.3f} |"
    )


def size(count=200, setting="means"):
    rejections("normal", count, setting)


def power(count=50, setting="means"):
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


def toenail(path):
    """A first fit, with its compilation."""

    def model(x, patient, y):
        beta, sd = numpyro.param("beta", np.zeros(x.shape[1])), mixed.positive("sd", 1.0)
        prior = nf.learned_prior("shape", standardize=True)
        with numpyro.plate("patients", count):
            u = numpyro.sample("u", prior)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Bernoulli(logits=x @ beta + sd * u[patient]), obs=y)

    x, patient, _, y = mixed.toenail(path).args
    count, started = patient.max() + 1, time.perf_counter()
    print(nf.ALMOND(model).fit(jax.random.key(0), x, patient, y, progress_bar=False))
    print(f"{time.perf_counter() - started:.0f} s")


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
    study.__name__: study
    for study in (accuracy, uncertainty, fit_prior_bands, size, power, intervals, profiles)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="*", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--simulations", type=int, help="in place of each study's own number")
    parser.add_argument("--model", choices=list(TRUTHS), default="means")
    parser.add_argument("--toenail", help="the CSV file of those data, to time a fit to them")
    options = parser.parse_args()
    # Fits that end at a boundary or do not converge stay in every figure.
    warnings.simplefilter("ignore", nf.ConvergenceWarning)
    if options.toenail:
        toenail(options.toenail)
    for name in options.studies:
        given = {"count": options.simulations} if options.simulations and name != "profiles" else {}
        if name in ("uncertainty", "size", "power"):
            given["setting"] = options.model
        print(f"\n{name}", flush=True)
        STUDIES[name](**given)


if __name__ == "__main__":
    main()
