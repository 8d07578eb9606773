"""The default optimiser's part of the state."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from numpyro_fourier.almond.backend import Array
from numpyro_fourier.almond.mcmc import schedules
from numpyro_fourier.almond.model.params import ParamSpace

ADAM = optax.adam(schedules.learning_rate, b2=0.99)  # for params that take no Newton steps


class NewtonState(NamedTuple):
    information: Array  # positive definite, averaged over refreshes
    inverse: Array  # a square root of its inverse
    trust: Array  # for each param, how much of the latents' predicted response is real
    velocity: Array
    displacement: Array  # the sum of the steps that the latents have been asked to follow
    bounded: Array  # the params that act as logarithms or logits
    remaining: Array  # the nats that the last full step promised
    adam: Any


def init(space: ParamSpace) -> NewtonState:
    size = space.newton.size
    matrix, vector, rest = np.zeros((size, size)), np.zeros(size), np.zeros(space.size - size)
    shapes = jax.eval_shape(ADAM.init, rest) if rest.size else ()
    adam = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return NewtonState(matrix, matrix, vector, vector, vector, vector > 0, np.array(np.inf), adam)
