"""One seed of each kind of model in benchmarks/kinds.py, against that kind's own likelihood."""

import jax
import pytest

from problems import kinds
from problems.judging import TOLERANCE, judge
from tests.almond.judged import fitted


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(kinds.KINDS)), ids=list(kinds.KINDS))
def test_the_verdict_and_the_errors_are_right(seed):
    name, args, _ = kinds.draw(seed)
    fit = fitted(kinds.KINDS[name].model, *args, key=jax.random.key(seed))
    faults, misses, _ = judge(seed, fit.summary)
    assert not faults, fit.summary.messages
    assert misses.max() < TOLERANCE
