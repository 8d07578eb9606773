import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import numpyro_fourier as nf

HITS = np.array([3, 9, 4, 12, 7, 1, 15, 6])
TRIALS = np.array([20, 30, 10, 25, 40, 12, 31, 9])


def binomial(u, n):
    return dist.Binomial(n, u)


def fit_noisy(data, *covariates, **options):
    return nf.fit_prior(lambda u, se=1.0: dist.Normal(u, se), data, *covariates, **options)


@pytest.fixture(scope="module")
def clean():
    return nf.fit_prior(binomial, 1.0 * HITS, 1.0 * TRIALS, support=(0, 1), weights=1.0 * TRIALS)


CONTAINERS = {
    "list": lambda x: x.tolist(),
    "small integers": lambda x: x.astype(np.uint8),
    "column": lambda x: x[:, None],
    "series": lambda x: pd.Series(x, index=np.random.default_rng(x[0]).permutation(len(x))),
    "frame": lambda x: pd.DataFrame({"x": x}, index=list("abcdefgh")),
    "nullable": lambda x: pd.Series(x, dtype="Int64"),
    "nullable frame": lambda x: pd.DataFrame({"x": x}, dtype="Float32"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_give_the_same_result(name, clean):
    hits, trials = CONTAINERS[name](HITS), CONTAINERS[name](TRIALS)
    density = nf.fit_density(1.0 * HITS, weights=1.0 * TRIALS)
    assert nf.fit_density(hits, weights=trials).log_likelihood == density.log_likelihood
    np.testing.assert_array_equal(np.squeeze(density.band(hits)), density.band(HITS))
    prior = nf.fit_prior(binomial, hits, trials, support=(0, 1), weights=trials)
    assert prior.log_likelihood == pytest.approx(clean.log_likelihood, abs=1e-6)
    expected = clean.posterior(1.0 * HITS, 1.0 * TRIALS).mean
    np.testing.assert_allclose(prior.posterior(hits, trials).mean, expected, atol=1e-6)


GOOD = [1.0, 2.5, 2.0]


@pytest.mark.parametrize("fit", [nf.fit_density, fit_noisy])
@pytest.mark.parametrize(
    "data, options, message",
    [
        ([], {}, "`data` is empty"),
        ([2.0], {}, "single row"),
        ([2, 2, 2], {}, "`data` is constant"),
        ([2, 2, 3], {"weights": [1, 1, 0]}, "`data` is constant"),
        ([1, 2, np.inf, -np.inf], {}, "infinite value at row 2"),
        ([1, np.nan, 3], {}, "missing value .* at row 1"),
        ([1, 2, None], {}, "missing value .* at row 2"),
        (pd.Series([1, pd.NA, 3], [7, 8, 9], "Int64"), {}, "missing value .* at row 1"),
        (["1", "2"], {}, "not numbers"),
        ([1j, 2], {}, "complex"),
        (GOOD, {"weights": [1, -1, 1]}, "`weights` is negative at row 1"),
        (GOOD, {"weights": [1, 1, np.nan]}, "`weights` has a missing value .* at row 2"),
        (GOOD, {"weights": [0, 0, 0]}, "zero in every row"),
        (GOOD, {"weights": [1, 1]}, "`weights` has length 2 but `data` has length 3"),
        (GOOD, {"num_freqs": 10**9}, "limit of 256"),
        (GOOD, {"num_freqs": 0}, "from 1 to"),
        (GOOD, {"num_freqs": 2.5}, "integer"),
        (GOOD, {"smoothness": -1}, "at least 0"),
        (GOOD, {"smoothness": np.nan}, "finite number"),
        (GOOD, {"support": "unit"}, "'real', 'positive', 'circle' or a pair"),
        (GOOD, {"support": (3, 0)}, "low < high"),
        (GOOD, {"support": (0, 3), "point_mass_at": 4}, "`point_mass_at` is 4, outside"),
        ([[1.0, 2.0], [3.0]], {}, "rows of different lengths"),
        (GOOD, {"period": 24}, "support='circle'"),
        (GOOD, {"support": "circle", "period": 0}, "`period` must be a positive"),
    ],
)
def test_both_fits_refuse(fit, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(data, **options)


@pytest.mark.parametrize(
    "data, options, message",
    [
        ([1, 0, -1], {"support": "positive"}, "outside the support at row 1: 0 is not positive"),
        (GOOD, {"support": (1, np.inf)}, "half-line excludes its end: pass point_mass_at=1"),
        (GOOD, {"support": (-np.inf, 2.2)}, "row 1: 2.5 is not below 2.2"),
        ([0, 0, 3], {"point_mass_at": 0}, "fewer than two distinct values"),
        ([0.5, 1, 1.5], {"support": (0, 1)}, "outside the support at row 2"),
        ([0, 360, 720], {"support": "circle", "period": 360}, "constant"),
        ([[1, 2], [3, 4]], {}, "single column"),
    ],
)
def test_fit_density_refuses(data, options, message):
    with pytest.raises(ValueError, match=message):
        nf.fit_density(data, **options)


def test_doubtful_input_gets_a_warning():
    with pytest.warns(nf.FitWarning, match="sampling weights"):
        nf.fit_density(HITS, weights=100.5 * TRIALS)
    with pytest.warns(nf.FitWarning, match="period=360"):
        nf.fit_density([10, 50, 200, 355], support="circle")


@pytest.mark.parametrize(
    "likelihood, columns, options, message",
    [
        (binomial, (HITS, TRIALS[:5]), {}, r"`covariates\[0\]` has length 5 but .* 8"),
        (binomial, (HITS, TRIALS * [1, 1, 1, np.nan, 1, 1, 1, 1]), {}, r"covariates\[0\].*row 3"),
        (
            binomial,
            ([1, 9, 7], 5),
            {"support": (0, 1)},
            "row 1, 9 with covariates 5, is impossible",
        ),
        (dist.Poisson, ([1, 2, 2.5],), {"support": "positive"}, "row 2, 2.5, is impossible"),
        (dist.Normal, (GOOD, [1, 1, -1]), {}, "row 2.*invalid scale"),
        (dist.Poisson, ([0, 1, 4, 9],), {}, "not defined at u = -1.*'positive'"),
        (binomial, ([0, 1, 4, 9], 9), {}, r"not defined at u = -1.*\(0, 1\)"),
        (lambda u: dist.Normal(u, np.ones(3)), (GOOD,), {}, "as a covariate"),
        (lambda u: dist.Poisson(np.exp(u)), (HITS,), {}, "jax.numpy"),
        (lambda u: -(u**2), (GOOD,), {}, "must return a NumPyro distribution"),
        (dist.Normal(), (GOOD,), {}, "must be a function"),
        (lambda u: dist.Normal(), (GOOD,), {}, "nothing about the latent"),
        (dist.Poisson, (HITS,), {"support": "positive", "point_mass_at": -1}, "outside the"),
    ],
)
def test_fit_prior_refuses(likelihood, columns, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nf.fit_prior(likelihood, *columns, **options)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda fit: fit.posterior(HITS), "fitted with 1 covariates, but 0"),
        (lambda fit: fit.posterior([], []), "empty"),
        (lambda fit: fit.posterior([1, np.nan], [3, 3]), "missing value .* at row 1"),
        (lambda fit: fit.posterior([1, 2, -1], 3), "row 2.*impossible"),
        (lambda fit: fit.posterior(HITS, TRIALS[:2]), "length 2"),
        (lambda fit: fit.posterior([[1, 2], [1, 3]], 5), "first axis must run over rows"),
        (lambda fit: fit.posterior(1, 3).quantile(95), "between 0 and 1"),
        (lambda fit: fit.band([0.5], prob=95), "between 0 and 1"),
        (lambda fit: fit.band([0.5, np.nan]), "`grid` has a missing value .* at row 1"),
    ],
)
def test_results_refuse(clean, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(clean)
