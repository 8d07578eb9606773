"""The stand-ins for those of NumPyro's distributions that differentiate badly."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_fourier.almond.model.families import differentiable
from problems.exact import maximise
from problems.mixed import positive
from tests.almond.judged import check_right, fitted

COUNTS = np.array([0, 1, 7, 40, 500])[:, None]
SHAPES = np.array([0.05, 1.0, 29.0, 31.0, 1e4])


def test_counts_have_the_same_probabilities(dtype):
    pairs = [
        (dist.NegativeBinomial2(9.0, SHAPES), stats.nbinom(SHAPES, SHAPES / (SHAPES + 9))),
        (dist.GammaPoisson(SHAPES, 2.0), stats.nbinom(SHAPES, 2 / 3)),
        (dist.NegativeBinomialProbs(SHAPES, 0.3), stats.nbinom(SHAPES, 0.7)),
        (dist.BetaBinomial(SHAPES, 2.0, 500), stats.betabinom(500, SHAPES, 2.0)),
    ]
    tolerance = 1e-3 if dtype == np.float32 else 1e-9
    for fn, exact in pairs:
        assert type(found := differentiable(fn)) is not type(fn)
        values = jax.jit(found.log_prob)(COUNTS)
        np.testing.assert_allclose(values, exact.logpmf(COUNTS), rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_a_censored_gamma_can_learn_its_shape():
    def model(flags, y):
        fn = dist.Gamma(positive("a", 1.0), 1.0)
        numpyro.sample("y", dist.RightCensoredDistribution(fn, flags), obs=y)

    times = np.random.default_rng(0).gamma(2.5, size=200)
    flags, y = times > 3, np.minimum(times, 3)
    exact = maximise(
        lambda a: np.where(flags, stats.gamma.logsf(y, a), stats.gamma.logpdf(y, a)), a=2.0
    )
    fit = fitted(model, flags, y)
    check_right(fit.params, fit.summary, exact)
    with pytest.raises(ValueError, match="site 'y' is censored"):
        fit.bootstrap(jax.random.key(1), 2, progress_bar=False)


@pytest.mark.slow
def test_a_beta_binomial_is_fitted():
    def model(y):
        shapes = positive("shapes", jnp.ones(2))
        numpyro.sample("y", dist.BetaBinomial(shapes[0], shapes[1], 20), obs=y)

    y = stats.betabinom.rvs(20, 2, 5, size=300, random_state=0)
    fit = fitted(model, y)
    exact = maximise(lambda shapes: stats.betabinom.logpmf(y, 20, *shapes), shapes=[2.0, 5.0])
    check_right(fit.params, fit.summary, exact)
