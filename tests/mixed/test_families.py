"""Each family, against a likelihood by SciPy's distributions and a grid over the effects."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import numpyro_fourier as nf
from tests.almond.models import KEY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::numpyro_fourier.ConvergenceWarning"),
]

GROUPS, ROWS = 30, 8
GRID = np.linspace(-7, 7, 281)
MASSES = stats.norm.pdf(GRID) / stats.norm.pdf(GRID).sum()
X = np.tile(np.linspace(-1, 1, ROWS), GROUPS)
GROUP = np.repeat(np.arange(GROUPS), ROWS)
INVERSES = {
    "identity": lambda x: x,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda x: -np.expm1(-np.exp(x)),
}
# By the mean and the dispersion. The degrees of freedom come last.
SCIPY = {
    "normal": lambda m, s, _: stats.norm(m, s),
    "student_t": lambda m, s, df: stats.t(df, m, s),
    "bernoulli": lambda m, *_: stats.bernoulli(m),
    "binomial": lambda m, *_: stats.binom(5, m),
    "poisson": lambda m, *_: stats.poisson(m),
    "negative_binomial": lambda m, k, _: stats.nbinom(k, k / (k + m)),
    "gamma": lambda m, k, _: stats.gamma(k, scale=m / k),
    "beta": lambda m, k, _: stats.beta(m * k, (1 - m) * k),
    "lognormal": lambda m, s, _: stats.lognorm(s, scale=m),
}


def fit(*args, **options):
    return nf.fit_mixed(*args, progress_bar=False, **options)


def distribution(family, link, p, effects):
    """The response's before any inflation, and the chance of an extra zero."""
    mean = INVERSES[link](p["Intercept"] + p["x"] * X + p["sd"] * effects)
    slope = p.get("dispersion[Intercept]", 0) + p.get("dispersion[x]", 0) * X
    dispersion = p.get("sigma", p.get("concentration", np.exp(slope)))
    gate = p.get("zero_inflation[Intercept]", -np.inf) + p.get("zero_inflation[x]", 0) * X
    return SCIPY[family](mean, dispersion, p.get("df")), special.expit(gate)


def log_likelihood(family, link, p, y):
    found, gate = distribution(family, link, p, GRID[:, None])
    base = found.pmf(y) if hasattr(found, "pmf") else np.where(y == 0, 0, found.pdf(y))
    rows = (1 - gate) * base + gate * (y == 0)
    return np.log(MASSES @ rows.reshape(-1, GROUPS, ROWS).prod(2)).sum()


ZEROS = {"zero_inflation[Intercept]": -1.0, "zero_inflation[x]": 1.0}
SPREAD = {"dispersion[Intercept]": 0.5, "dispersion[x]": 0.5}


@pytest.mark.parametrize(
    ("family", "link", "more"),
    [
        ("normal", "identity", SPREAD),
        ("student_t", "identity", {"sigma": 0.5, "df": 3.0}),
        ("bernoulli", "probit", {}),
        ("binomial", "cloglog", ZEROS),
        ("poisson", "log", {}),
        ("negative_binomial", "log", SPREAD | ZEROS),
        ("gamma", "log", {"concentration": 3.0} | ZEROS),
        ("beta", "logit", {"concentration": 8.0}),
        ("lognormal", "log", {"sigma": 0.5}),
    ],
)
def test_the_maximum_the_mean_and_the_residuals(family, link, more):
    rng, level = np.random.default_rng(3), 1.5 if link == "log" else 0.0
    truth = {"Intercept": level, "x": 0.6, "sd": 0.8} | more
    source, gate = distribution(family, link, truth, rng.standard_normal(GROUPS)[GROUP])
    y = source.rvs(random_state=rng) * (rng.random(len(X)) > gate)
    options = {x: "x" for x in ("dispersion", "zero_inflation") if f"{x}[x]" in more}
    left = "cbind(y, 5 - y)" if family == "binomial" else "y"
    data = pd.DataFrame({"y": y, "x": X, "g": GROUP})
    found = fit(f"{left} ~ x + (1 | g)", data, family, link=link, **options)

    spread = found.variance_components[:1].set_axis(["sd"])
    table = pd.concat([found.fixed_effects, spread, found.family_params])
    p, errors = table.estimate.to_dict(), table.std_error
    assert found.converged and p.keys() == truth.keys()
    assert_allclose(found.log_likelihood, log_likelihood(family, link, p, y), atol=0.005)
    for name, error in errors.items():
        ends = (p | {name: p[name] + side * error / 100} for side in (1, -1))
        assert abs(np.subtract(*(log_likelihood(family, link, x, y) for x in ends))) * 50 < 0.05
    source, gate = distribution(family, link, p, GRID[:, None])
    mean = (1 - gate) * (MASSES @ source.mean()) / (5 if family == "binomial" else 1)
    assert_allclose(found.predict(effects="average").estimate, mean, rtol=1e-6, atol=1e-9)
    assert stats.kstest(found.fit.residuals(KEY), "uniform").pvalue > 0.001


def test_students_t_ends_at_the_normal_if_the_data_are_no_heavier():
    rng = np.random.default_rng(0)
    data = {"y": X + rng.normal(size=GROUPS)[GROUP] + rng.uniform(size=len(X)), "x": X, "g": GROUP}
    with pytest.warns(nf.ConvergenceWarning, match="boundary.*inverse_df"):
        found = fit("y ~ x + (1 | g)", data, "student_t")
    assert found.converged and found.family_params.estimate["df"] > 1e3
    assert_allclose(found.log_likelihood, fit("y ~ x + (1 | g)", data).log_likelihood, atol=0.01)


def test_weights_are_repeated_rows():
    rng = np.random.default_rng(0)
    y, counts = rng.poisson(np.exp(rng.normal(size=GROUPS)[GROUP])), rng.integers(0, 4, len(X))
    data = pd.DataFrame({"y": y, "x": X, "g": GROUP, "n": counts})
    weighted = fit("y ~ x + (1 | g)", data, "poisson", weights="n")
    repeated = fit("y ~ x + (1 | g)", data.loc[data.index.repeat(counts)], "poisson")
    assert_allclose(weighted.log_likelihood, repeated.log_likelihood, atol=1e-3)
    assert_allclose(
        weighted.fixed_effects.iloc[:, :2], repeated.fixed_effects.iloc[:, :2], atol=1e-4
    )
    assert_allclose(weighted.means([]).estimate, repeated.means([]).estimate, rtol=1e-3)


def test_a_learned_shape_is_the_one_that_is_averaged_over():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(150), 4)
    effects = rng.normal(rng.choice([-1.0, 2.0], 150, p=[2 / 3, 1 / 3]), 0.3)
    data = {"y": rng.poisson(np.exp(effects[group])), "g": group}
    learned, normal = (fit("y ~ (1 | g)", data, "poisson", shape=x) for x in ("learned", "normal"))
    assert nf.compare({"normal": normal, "learned": learned}).index[0] == "learned"
    grid = np.linspace(-10, 10, 2001)
    density = np.exp(learned.fit.distribution("g").log_prob(grid))
    mean = np.exp(learned.fixed_effects.estimate.item() + grid) @ density * 0.01
    assert_allclose(learned.means([], effects="average").estimate, mean, rtol=1e-3)
    assert_allclose(mean, data["y"].mean(), rtol=0.05)


def test_the_inflation_may_have_effects_of_its_own():
    rng = np.random.default_rng(0)
    first, second = rng.standard_normal((2, GROUPS))[:, GROUP]
    y = rng.poisson(np.exp(2 + first / 2)) * (rng.random(len(X)) > special.expit(1.5 * second))
    found = fit("y ~ (1 | g)", {"y": y, "g": GROUP}, "poisson", zero_inflation="(1 | g)")
    sd = found.variance_components.set_index("group").estimate
    rate = np.exp(found.fixed_effects.estimate.item() + sd["g"] * GRID)
    gate = special.expit(found.family_params.estimate.item() + sd["g (zero_inflation)"] * GRID)
    rows = [(1 - gate) * stats.poisson.pmf(k, rate[:, None]) + gate * (k == 0) for k in y]
    groups = np.reshape(rows, (GROUPS, ROWS, len(GRID), -1)).prod(1)
    assert_allclose(found.log_likelihood, np.log(groups @ MASSES @ MASSES).sum(), atol=0.01)
    mean = (MASSES @ rate) * (1 - MASSES @ gate)
    assert_allclose(found.means([], effects="average").estimate, mean, rtol=1e-5)
