"""One seed of each kind of model in benchmarks/kinds.py, against that kind's own likelihood."""

import jax
import pytest

from problems import kinds
from problems.judging import TOLERANCE, judge
from tests.almond.judged import fitted

# Scales that start far from the data's units, beside one another, and a very weak maximum.
HARD = [65, 93, 117, 252, 260, 281, 326, 378, 450, 518, 20127]
# A saturated ordinal model, and correlations of the wrong sign or of none.
HARD += [10037, 10071, 10191, 30063]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(len(kinds.KINDS)), *HARD])
def test_the_verdict_and_the_errors_are_right(seed):
    name, args, _ = kinds.draw(seed)
    fit = fitted(kinds.KINDS[name].model, *args, key=jax.random.key(seed))
    faults, misses, _ = judge(seed, fit.summary)
    assert not faults, (name, fit.summary.messages)
    assert misses.max() < TOLERANCE


@pytest.mark.slow
def test_a_correlation_of_one_beside_a_scale_that_is_barely_above_zero():
    """The centred effects' precision is then so ill-conditioned that rounding hid that scale."""
    name, args, _ = kinds.draw(182)
    fit = fitted(kinds.KINDS[name].model, *args, key=jax.random.key(182))
    faults, misses, _ = judge(182, fit.summary)
    assert not faults
    assert not any("rough" in x for x in fit.summary.messages)
    # The last is that scale, which is a sixteenth of its own standard error.
    assert misses[:-1].max() < TOLERANCE
