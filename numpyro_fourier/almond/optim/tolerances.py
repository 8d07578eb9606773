"""When a search stops, and when its end counts as converged."""

import math
from typing import NamedTuple


class Goal(NamedTuple):
    """Monte Carlo errors to aim for. Somewhat more is acceptable, if that saves much work."""

    errors: float  # relative, of standard errors
    estimates: float  # in standard errors
    effort: float = 1.0


PRECISE, ROUGH = Goal(0.005, 0.012), Goal(0.1, 0.04)


class Distance(NamedTuple):
    """How far from the maximum the params may be."""

    estimates: float  # standard errors
    nuisances: float  # nats
    logs: float = math.inf  # in a logarithm or logit, which is the share of its error that changes


CONVERGED = Distance(0.2, 1.0)  # the verdict's
CONFIRMED = 0.28  # standard errors that may be left, should the noise have flattered the estimates
TOLERABLE = Distance(0.1, 0.3)  # where a search that gets no nearer may stop
# A last Newton step from these changes a standard error by well under its own error.
SETTLED_BY_COMPUTING, SETTLED_BY_NEWTON = Distance(0.02, 0.01), Distance(0.03, 0.03, 0.003)
SETTLED_BY_AVERAGING = Distance(0.07, 0.5)

NETWORK_SLACK = 5  # times those nats, since a network can always fit a little more of the noise
# Its likelihood is measured to so many nats, and may go on gaining this much for each unit
# as the steps double: a Kullback-Leibler divergence that moves the data's cdf by 0.02 at most.
NETWORK_NOISE, NETWORK_DRIFT = 0.5, 1e-3

# Nats that a quasi-Newton step promises when it is not worth taking, if it is cheap and if not.
NO_GAIN, LITTLE_GAIN = 1e-7, 1e-4
STAGE_GAIN = 1e-3  # likewise, on the way to a maximum that only leads to another
RIDGE_GAIN = 0.01  # and there along the curved ridge on which a vector's base and series trade off
SAFE_GAIN = 0.05  # nats promised by a step that is too short to need a check

# The error in standard errors from which they may be 2% off, and are called rough.
ROUGH_ERRORS = 0.008

PATIENCE = 3  # tolerable rounds, after which no more is asked
MAX_ROUNDS, MAX_SETBACKS = 60, 3
MOST_EFFORT = 8.0  # times the usual work, for a gradient too noisy to confirm convergence
