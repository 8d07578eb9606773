"""Input as users hold it, and errors that name the cause."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import numpyro_fourier as nf
from numpyro_fourier import FourierBasis

PAIRS = np.array([[2.0, 0], [1, -1], [0, 1]])


def test_lists_integers_and_pandas_give_the_same_result():
    density = FourierBasis.on_real(PAIRS, 1.0, 2.0)
    expected = density.log_prob(np.array([3.0, -1, 0]))
    values = [3, -1, 0]
    for form in (
        values,
        tuple(values),
        np.array(values, np.int8),
        pd.Series(values, index=[7, 2, 5]),
        pd.Series(values, dtype="Int64"),
        pd.Series(values, dtype="Float64"),
        pd.DataFrame({"y": values}),
    ):
        assert_array_equal(density.log_prob(form), expected)
        assert_array_equal(density.expand((3,)).log_prob(form), expected)
    for coefs in (PAIRS.astype(int).tolist(), [2, 1 - 1j, 1j], pd.DataFrame(PAIRS)):
        assert_array_equal(FourierBasis.on_real(coefs, 1, 2).log_prob(values), expected)


class Undeclared(dist.Normal):
    def __init__(self):
        self.shift = 1.0
        super().__init__()


def standard():
    return FourierBasis(PAIRS)


BAD = {
    r"`coefs` has shape \(3,\).*coefs \+ 0j": lambda: FourierBasis([1.0, 0.5, 0.2]),
    r"`coefs` has shape \(2, 3\)": lambda: FourierBasis(PAIRS.T),
    r"`coefs` has shape \(0, 2\)": lambda: FourierBasis(np.zeros((0, 2))),
    "`coefs` is all zero.* at row 1": lambda: FourierBasis([PAIRS, 0 * PAIRS]),
    "`coefs` is all zero in float32": lambda: FourierBasis(1e-60 * PAIRS),
    "`coefs` is not finite": lambda: FourierBasis(np.nan * PAIRS),
    "from 0 to 1024": lambda: FourierBasis(np.ones((1026, 2))),
    "`num_freqs` asks for 1000000000": lambda: nf.fourier_param("a", 10**9),
    "`num_freqs` must be a Python integer": lambda: nf.fourier_sample("a", 2.5),
    "`smoothness` is not positive": lambda: nf.fourier_param("a", 2, smoothness=-1),
    "`base_dist` is a discrete": lambda: FourierBasis(PAIRS, dist.Poisson(1.0)),
    "`base_dist` is multivariate": lambda: FourierBasis(PAIRS, dist.Dirichlet(np.ones(2))),
    "VonMises, which has no cdf": lambda: FourierBasis(PAIRS, dist.VonMises(0.0, 1.0)),
    "not a NumPyro distribution": lambda: FourierBasis(PAIRS, "normal"),
    r"loses \['shift'\]": lambda: FourierBasis(PAIRS, Undeclared()),
    "`low` is above `high` at row 1": lambda: FourierBasis.on_interval(PAIRS, [0, 3], 2),
    "float32 cannot tell": lambda: FourierBasis.on_interval(PAIRS, 1e9, 1e9 + 1),
    "`high` is not finite": lambda: FourierBasis.on_interval(PAIRS, 0, np.inf),
    "`scale` is not positive": lambda: FourierBasis.on_real(PAIRS, 0, -1),
    "`period` is not positive": lambda: FourierBasis.on_circle(PAIRS, 0),
    "do not broadcast": lambda: FourierBasis.on_real([PAIRS] * 3, [0, 1]),
    "`value` is NaN at row 1.*mask": lambda: standard().log_prob(
        pd.Series([0, None], dtype="Int64")
    ),
    "`value` holds values that are not numbers": lambda: standard().cdf(["a"]),
    r"`q` is outside \[0, 1\]": lambda: standard().icdf(95),
    "Swap the bounds": lambda: standard().log_mass(0.5, 0),
    "`low` is above `high`. Swap": lambda: standard().truncated(0.5, 0),
    "misses the support": lambda: standard().truncated(2, 3),
    "`edges` is not strictly increasing.* at row 1": lambda: standard().binned([0, 1, 1]),
    "spans more than the circle": lambda: FourierBasis.on_circle(PAIRS).binned([0, 90, 360]),
    "not a whole number": lambda: standard().binned([-1, 0, 1]).log_prob(0.3),
    "`censored` is neither true nor false at row 1": lambda: nf.censored(standard(), [1, 2]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()


def test_nan_that_cannot_be_checked_stays_nan():
    assert np.isnan(jax.jit(standard().log_prob)(np.nan))
    assert np.isnan(jax.jit(lambda a: FourierBasis(a).log_prob(0.0))(0 * PAIRS))
