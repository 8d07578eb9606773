"""Exact marginal likelihoods of models with coupled latents, in NumPy."""

import math

import numpy as np
from scipy import linalg, sparse, special, stats

from problems.exact import Exact


def derivatives(fn, x, steps):
    """The gradient and Hessian of ``fn`` by central differences."""
    h = np.diag(steps)
    centre = fn(x)
    up, down = (np.array([fn(x + sign * a) for a in h]) for sign in (1, -1))
    bend = up + down - 2 * centre
    hessian = np.diag(bend)
    for i, j in zip(*np.tril_indices(len(x), -1), strict=True):
        both = fn(x + h[i] + h[j]) + fn(x - h[i] - h[j]) - 2 * centre
        hessian[i, j] = hessian[j, i] = (both - bend[i] - bend[j]) / 2
    return (up - down) / (2 * steps), hessian / np.outer(steps, steps)


def climb(fn, x):
    """A maximum near ``x`` by Newton's method, and the inverse of the curvature there."""
    steps = 1e-3 * np.maximum(np.abs(x), 0.1)
    for _ in range(30):
        gradient, hessian = derivatives(fn, x, steps)
        covariance = linalg.cho_solve(linalg.cho_factor(-hessian), np.eye(len(x)))
        move = covariance @ gradient
        x = x + move
        if gradient @ move < 1e-6:
            return x, covariance
        steps = 0.02 / np.sqrt(-np.diag(hessian))
    raise RuntimeError("Newton's method did not settle. Start nearer.")


def refine(log_likelihood, **start):
    """As ``exact.maximise`` in far fewer evaluations, given a start within a few errors."""
    cuts = np.cumsum([np.size(x) for x in start.values()])[:-1]

    def named(x):
        pieces = zip(start, np.split(x, cuts), strict=True)
        return {name: piece.reshape(np.shape(start[name])) for name, piece in pieces}

    x, covariance = climb(lambda x: log_likelihood(**named(x)), np.hstack(list(start.values())))
    return Exact(named(x), named(np.sqrt(np.diag(covariance))), log_likelihood(**named(x)))


def proposal(log_density, start, size, seed):
    """Mirrored draws from a normal about the mode of ``log_density``, and their log density.

    ``log_density`` takes one point a row. The normal is widened a little, for lighter weights.
    """
    mode, covariance = climb(lambda x: log_density(x[None])[0], start)
    normal = stats.multivariate_normal(mode, 1.03 * covariance)
    half = normal.rvs(size // 2, random_state=np.random.default_rng(seed))
    draws = np.vstack([half, 2 * mode - half])
    return draws, normal.logpdf(draws)


def kalman(y, sd, sigma, first_sd):
    """The log-likelihood of a random walk seen in noise. Its first level is N(0, first_sd)."""
    step, noise = float(sd) ** 2, float(sigma) ** 2
    level, variance, total = 0.0, first_sd**2, 0.0
    for value in y.tolist():
        surprise, spread = value - level, variance + noise
        total += math.log(2 * math.pi * spread) + surprise**2 / spread
        level += variance / spread * surprise
        variance = variance * noise / spread + step
    return -total / 2


def volatility(y):
    """The log-likelihood of stochastic volatility, by filtering on a grid of log variances."""
    h, width = np.linspace(-6, 5, 161, retstep=True)
    emissions = stats.norm.pdf(y[:, None], 0, np.exp(h / 2))

    def log_likelihood(mean, phi, sd):
        transition = width * stats.norm.pdf(h, mean + phi * (h[:, None] - mean), sd)
        belief, total = width * stats.norm.pdf(h, mean, sd / np.sqrt(1 - phi**2)), 0.0
        for emission in emissions:
            belief = belief * emission
            total += math.log(mass := belief.sum())
            belief = belief @ transition / mass
        return total

    return log_likelihood


def indicators(group):
    """The sparse matrix that sums rows by group."""
    return sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group)))))


def insteval(x, student, lecturer, y):
    """The normal log-likelihood, with the students eliminated to leave one small dense factor."""
    a, b = indicators(student), indicators(lecturer)
    shared = b @ a.T

    def log_likelihood(beta, sd_student, sd_lecturer, sigma):
        own = a.sum(1) + (sigma / sd_student) ** 2
        rest = np.diag(b.sum(1) + (sigma / sd_lecturer) ** 2)
        root = linalg.cholesky(rest - (shared / own @ shared.T).toarray(), lower=True)
        r = y - x @ beta
        white = linalg.solve_triangular(root, b @ r - shared @ (a @ r / own), lower=True)
        squares = r @ r - np.sum((a @ r) ** 2 / own) - white @ white
        half_log_det = np.log(np.sqrt(own) * sd_student / sigma).sum()
        half_log_det += np.log(np.diag(root) * sd_lecturer / sigma).sum()
        return len(y) * stats.norm.logpdf(0, 0, sigma) - half_log_det - squares / sigma**2 / 2

    return log_likelihood


def first_rows(group):
    return np.unique(group, return_index=True)[1]


def grouseticks(x, brood, location, y, width=0.1):
    """The log-likelihood by three nested sums on grids: over chicks, broods and locations."""
    rows = first_rows(brood)
    if not (np.array_equal(x[rows][brood], x) and np.array_equal(location[rows][brood], location)):
        raise ValueError("The covariates and the location must be constant within a brood.")
    # A count of 85 has a narrower likelihood than any effect's prior, so its grid is the finest.
    log_rates, centres = np.arange(-14, 7, width / 2), np.arange(-11, 7, width)
    sites = np.arange(-6, 6.01, 3 * width)
    counts = stats.poisson.pmf(y[:, None], np.exp(log_rates))
    by_brood, by_location = indicators(brood), indicators(location[rows])

    def log_likelihood(beta, sd_brood, sd_chick, sd_location):
        chicks = counts @ stats.norm.pdf(log_rates[:, None], centres, sd_chick) * width / 2
        given_centre = np.exp(by_brood @ np.log(chicks))
        means = (x[rows] @ beta)[:, None, None] + sd_location * sites[:, None]
        kernel = np.exp(-(((centres - means) / sd_brood) ** 2) / 2) / np.sqrt(2 * np.pi) / sd_brood
        broods = np.einsum("bsc,bc->bs", kernel, given_centre) * width
        terms = by_location @ np.log(broods) + stats.norm.logpdf(sites) + np.log(3 * width)
        return special.logsumexp(terms, axis=1).sum()

    return log_likelihood


def verbagg(x, person, item, y, near, size=4000, seed=0):
    """The log-likelihood by quadrature over each person and importance sampling over the items.

    The draws suit the params ``near``, and serve all others, so the result is smooth.
    """
    of_person = np.array([np.array_equal(c[first_rows(person)][person], c) for c in x.T])
    of_person[0] = False
    # The items carry the persons' average, so that a person's coefficient leaves the draws apt.
    average = x.mean(0) * of_person
    x_person = (x * of_person - average)[first_rows(person)]
    x_item = (x * ~of_person + average)[first_rows(item)]
    ability, width = np.linspace(-9, 9, 61, retstep=True)
    scores, totals = np.bincount(person, y), np.bincount(item, y)

    def given(easiness):
        # Everyone answers every item, so a person's answers count only through their sum.
        normaliser = np.logaddexp(0, easiness[:, :, None] + ability).sum(1)
        typical = normaliser.mean(0)
        relative = np.exp(typical - normaliser)

        def log_joint(beta, sd_person, sd_item):
            prior = width * stats.norm.pdf(ability[:, None], x_person @ beta, sd_person)
            persons = relative @ (prior * np.exp(ability[:, None] * scores - typical[:, None]))
            items = stats.norm.logpdf(easiness, x_item @ beta, sd_item)
            return np.log(persons).sum(1) + items.sum(1) + easiness @ totals

        return log_joint

    near = {name: np.asarray(value) for name, value in near.items()}
    start = 1.3 * special.logit(totals / len(scores))
    draws, log_proposal = proposal(lambda d: given(d)(**near), start, size, seed)
    log_joint = given(draws)
    return lambda **params: special.logsumexp(log_joint(**params) - log_proposal) - np.log(size)
