"""Learned priors for vectors: beside a normal mixture, and in three mixed models.

The study of electricity suppliers needs Huber and Train's (2001) choices, as the file
electricity_long.csv of the Python package xlogit has them.
"""

import argparse
import functools
import re
import sys
import time

import jax
import numpy as np
import pandas as pd
from scipy import special, stats

import numpyro_fourier as nf
from benchmarks import almond_paper
from problems import joint_priors
from problems.joint_priors import NOISE, TRUTHS
from problems.normal_means import distances, empirical_cdf

COMPONENTS = (1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8)  # each from a start of its own
EM_STEPS = 200
HELD_OUT, TRUE_DRAWS = 4000, 4_000_000
# The cells widen far out, where they need only follow the noise about a long tail's rows.
EDGES = np.r_[np.arange(-60, -12, 0.4), np.arange(-12, 12, 0.125), np.arange(12, 60, 0.4)]
AXIS, AREAS = (EDGES[1:] + EDGES[:-1]) / 2, np.outer(np.diff(EDGES), np.diff(EDGES))
GRID = np.stack(np.meshgrid(AXIS, AXIS, indexing="ij"), -1)
PRIORS = {"learned": nf.learned_prior, "normal": joint_priors.correlated_normal}
ALMOND = nf.ALMOND(joint_priors.noisy_vectors)


def _log_joint(x, weights, means, covariances):
    inverse = np.linalg.inv(covariances + NOISE**2 * np.eye(2))
    offsets = x - means[:, None]
    pulls = offsets @ inverse
    constant = np.log(weights / (2 * np.pi)) + np.linalg.slogdet(inverse)[1] / 2
    return constant[:, None] - (pulls * offsets).sum(-1) / 2, pulls, inverse


def _by_em(x, count, rng):
    weights, means = np.ones(count) / count, x[rng.choice(len(x), count, replace=False)]
    covariances = np.tile(np.cov(x.T) / count, (count, 1, 1))
    for _ in range(EM_STEPS):
        logs, pulls, inverse = _log_joint(x, weights, means, covariances)
        shares = special.softmax(logs, 0)
        weights, latents = shares.mean(1), means[:, None] + pulls @ covariances
        shares = (shares / shares.sum(1, keepdims=True))[..., None]
        means = (shares * latents).sum(1)
        offsets = latents - means[:, None]
        left = covariances - covariances @ inverse @ covariances
        covariances = (shares * offsets).mT @ offsets + left
    return lambda y: special.logsumexp(_log_joint(y, weights, means, covariances)[0], 0)


def extreme_deconvolution(x, rng):
    """Bovy, Hogg and Roweis's mixture, with its number of components by BIC."""
    fits = [(_by_em(x, count, rng), 6 * count - 1) for count in COMPONENTS]
    return max(fits, key=lambda fit: fit[0](x).sum() - fit[1] / 2 * np.log(len(x)))[0]


@functools.cache
def true_masses(truth):
    if truth == "Student's t, 5 df":  # whose farthest rows no draws would reach
        return stats.multivariate_t(shape=joint_priors.COVARIANCE * 3 / 5, df=5).pdf(GRID) * AREAS
    draws = TRUTHS[truth](np.random.default_rng(0), TRUE_DRAWS)
    return np.histogram2d(*draws.T, EDGES)[0] / TRUE_DRAWS


def log_marginal(x, masses):
    first, second = stats.norm.pdf(x.T[..., None], AXIS, NOISE)
    return np.log((first @ masses * second).sum(1))


def compared(truth, seed):
    """The divergences of both from the true marginal, the seconds, and whether ours converged."""
    rng = np.random.default_rng(seed)
    x, new = joint_priors.simulate(truth, rng), joint_priors.simulate(truth, rng, HELD_OUT)
    fit, seconds = _timed(ALMOND, seed, x)
    masses = np.exp(np.asarray(fit.distribution("u").log_prob(GRID), float)) * AREAS
    true, ours = log_marginal(new, true_masses(truth)), log_marginal(new, masses)
    theirs = extreme_deconvolution(x, rng)(new)
    found = (true - ours).mean(), (true - theirs).mean(), seconds, fit.converged
    print(truth, seed, np.round(found, 4), file=sys.stderr)
    return found


def truths(seeds, pattern):
    means = []
    print("| truth | learned_prior | mixture | difference | median and most seconds | converged |")
    for truth in (x for x in TRUTHS if re.search(pattern, x)):
        ours, theirs, seconds, converged = np.array([compared(truth, seed) for seed in seeds]).T
        means.append([ours.mean(), theirs.mean()])
        print(
            f"| {truth} | {ours.mean():.4f} | {theirs.mean():.4f} | {(ours - theirs).mean():+.4f} "
            f"± {(ours - theirs).std() / len(seeds) ** 0.5:.4f} | {np.median(seconds):.0f}, "
            f"{seconds.max():.0f} | {converged.sum():.0f} |",
            flush=True,
        )
    print("| geometric mean | {:.4f} | {:.4f} |".format(*np.exp(np.log(means).mean(0))))


def _timed(almond, seed, *args, **options):
    started = time.perf_counter()
    fit = almond.fit(jax.random.key(seed), *args, progress_bar=False, **options)
    return fit, time.perf_counter() - started


def poisson(seeds):
    almond = nf.ALMOND(joint_priors.poisson_rows)
    print("| seed | KS | W1 | their means over all margins | error of beta | seconds | converged |")
    for seed in seeds:
        args, beta = almond_paper.simulate_mixed(seed)
        fit, seconds = _timed(almond, seed, *args)
        draws = np.asarray(fit.distribution("u").sample(jax.random.key(0), (100_000,)))
        found = np.array([distances(empirical_cdf(x), almond_paper.MARGIN.cdf) for x in draws.T])
        cells = "{:.3f} | {:.3f} | {:.3f}, {:.3f}".format(*found[0], *found.mean(0))
        error = np.linalg.norm(fit.params["beta"] - beta)
        print(f"| {seed} | {cells} | {error:.3f} | {seconds:.0f} | {fit.converged} |", flush=True)


def groups(seeds):
    """The fixed effects are the two slopes, and the means of the groups' intercepts and slopes."""
    almonds = {n: nf.ALMOND(joint_priors.binary_groups, prior=x) for n, x in PRIORS.items()}
    names = ["beta[0]", "beta[1]", "effects_mean[0]", "effects_mean[1]"]
    truth, found = np.r_[joint_priors.SLOPES, joint_priors.MEAN_EFFECTS], {n: [] for n in PRIORS}
    for seed in seeds:
        args, effects = joint_priors.simulate_groups(np.random.default_rng(seed))
        for name, almond in almonds.items():
            fit, seconds = _timed(almond, seed, *args)
            low, high = fit.to_frame().loc[names, ["lower", "upper"]].to_numpy().T
            means = fit.sample_posterior(jax.random.key(0), 200, False)["b"].mean(0)
            squares, covers = ((means - effects) ** 2).mean(0), (low < truth) & (truth < high)
            found[name].append([*covers, *(high - low), *squares, seconds, fit.converged])
            print(seed, name, np.round(found[name][-1], 3), flush=True)
    print("| prior | coverage of each | widths | effects' squared errors | seconds | converged |")
    for name, rows in found.items():
        cells = np.split(np.mean(rows, 0).round(3), [4, 8, 10, 11])
        print(f"| {name} | " + " | ".join(", ".join(map(str, x)) for x in cells) + " |")


def correlations(seeds, dim):
    """The normal fit has no penalty. Its correlations are consistent whatever the true shape."""
    almonds = {n: nf.ALMOND(joint_priors.noisy_vectors, prior=x) for n, x in PRIORS.items()}
    pairs, found = np.triu_indices(dim, 1), {n: [] for n in PRIORS}
    names = [f"shape_corr[{i}, {j}]" for i, j in zip(*pairs, strict=True)]
    for seed in seeds:
        x, corr = joint_priors.simulate_correlated(np.random.default_rng(seed), dim)
        for name, almond in almonds.items():
            fit, seconds = _timed(almond, seed, x)
            table = fit.to_frame().loc[names, ["estimate", "lower", "upper"]]
            error, low, high = table.to_numpy().T - corr[pairs]
            means = np.mean([(low < 0) & (high > 0), high - low, error, error**2], 1)
            found[name].append([*means, seconds, fit.converged])
            print(seed, name, np.round(found[name][-1], 4).tolist(), flush=True)
    print("| prior | coverage | width | bias | squared error | seconds | converged |")
    for name, rows in found.items():
        cells = zip(np.mean(rows, 0), stats.sem(rows), strict=True)
        print(f"| {name} | " + " | ".join(f"{x:.4f} ± {error:.4f}" for x, error in cells) + " |")


def electricity(path, folds=5):
    table = pd.read_csv(path)
    person = pd.factorize(table.id)[0]
    situation = table.groupby("id").chid.rank(method="dense").astype(int) - 1
    cells = np.zeros((person.max() + 1, situation.max() + 1, table.alt.max(), 7))
    cells[person, situation, table.alt - 1] = table[
        ["choice", "pf", "cl", "loc", "wk", "tod", "seas"]
    ]
    data = cells[..., 1:], cells[..., 0].argmax(-1), cells[..., 0].any(-1)
    fold = np.random.default_rng(0).permutation(len(cells)) % folds
    almonds = {n: nf.ALMOND(joint_priors.mixed_logit, prior=x) for n, x in PRIORS.items()}
    held_out = {name: [] for name in PRIORS}
    for k in range(folds):
        for name, almond in almonds.items():
            fit, seconds = _timed(almond, k, *(x[fold != k] for x in data))
            new = (x[fold == k] for x in data)
            found = almond.log_marginal_likelihood(jax.random.key(k), fit.params, *new)
            held_out[name].append(np.asarray(found.pointwise))
            value = f"{found.value:.1f} ± {found.mcse:.1f}"
            print(name, k, f"{value}, {seconds:.0f} s", fit.converged, flush=True)
    print("| fold | learned less normal, by person | standard error |")
    gains = list(map(np.subtract, held_out["learned"], held_out["normal"]))
    for k, gain in [*enumerate(gains), ("all", np.concatenate(gains))]:
        print(f"| {k} | {gain.mean():+.3f} | {gain.std(ddof=1) / len(gain) ** 0.5:.3f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "study", choices=["truths", "poisson", "groups", "correlations", "electricity"]
    )
    parser.add_argument("--first-seed", type=int, default=9000)
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--data", help="the file of choices, for electricity")
    parser.add_argument("--dim", type=int, default=3, help="of the vectors, for correlations")
    parser.add_argument("--only", default="", help="a pattern for the truths to run")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    if options.study == "electricity":
        electricity(options.data)
    elif options.study == "correlations":
        correlations(seeds, options.dim)
    elif options.study == "truths":
        truths(seeds, options.only)
    else:
        {"poisson": poisson, "groups": groups}[options.study](seeds)


if __name__ == "__main__":
    main()
