"""A user's function of the params, evaluated at many values of them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from numpyro_fourier.almond.model.compilation import to_model
from numpyro_fourier.almond.model.params import ParamSpace
from numpyro_fourier.almond.model.sites import Params


class Function:
    """It compiles once for each number of rows. ``layout`` is the last result, as a pytree."""

    def __init__(self, fn: Callable[[Params], Any], space: ParamSpace) -> None:
        self.fn, self.space = fn, space
        self.traced = jax.jit(lambda params: jax.lax.map(fn, params))
        self.layout: Any = None

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        """A row of numbers for each row of params."""
        rows = jax.tree.map(to_model, self.space.params(thetas))
        try:
            self.layout = self.traced(rows)
        except jax.errors.JAXTypeError:  # written in NumPy
            each = [self.fn(jax.tree.map(lambda x, k=k: x[k], rows)) for k in range(len(thetas))]
            self.layout = jax.tree.map(lambda *x: np.array(x), *each)
        leaves = jax.tree.leaves(self.layout)
        return np.hstack([np.asarray(x, float).reshape(len(thetas), -1) for x in leaves])
