"""Frequency weights: one row that stands for many identical units."""

from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from numpyro_fourier.columns import as_numpy, first_row

# Set while ALMOND reads a model. It applies the counts itself, outside each unit's integral.
APPLIED_BY_READER: ContextVar[bool] = ContextVar("applied_by_reader", default=False)


def check_counts(counts: np.ndarray) -> None:
    """Refuse weights that are negative, missing or infinite, or all zero."""
    bad = ~(np.isfinite(counts) & (counts >= 0))
    if bad.any():
        raise ValueError(
            f"frequency_weights: the count at {first_row(bad)} is {counts[bad].flat[0]}. Counts "
            "must be finite and not negative; correct or drop that row."
        )
    if not counts.any():
        raise ValueError("frequency_weights: every count is zero, so there are no data to fit.")


class frequency_weights(Messenger):
    """A handler under which each unit stands for ``counts`` identical units.

    Under :class:`ALMOND` a unit's marginal log-likelihood is multiplied by its count and its
    posterior is unchanged, whereas ``numpyro.handlers.scale`` would also temper that posterior.
    Other inference methods see an ordinary scale, which is right for SVI, and for MCMC only if
    no latent site is inside the handler. Penalties are never weighted.

    Args:
        counts: One non-negative number for each element of the plate. In a subsampled plate,
            pass those of the batch.

    Example::

        with numpyro.plate("cells", len(y)), nf.frequency_weights(counts):
            rate = numpyro.sample("rate", prior)
            numpyro.sample("y", dist.Poisson(rate), obs=y)
    """

    def __init__(self, counts: Any) -> None:
        if not isinstance(counts, jax.core.Tracer):
            counts = as_numpy(counts, "counts")
            check_counts(counts)
        self.counts = jnp.asarray(counts, dtype=float)
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or msg["infer"].get("counts_once"):
            return
        if APPLIED_BY_READER.get():
            counts = self.counts * msg["infer"].get("frequency_weights", 1.0)
            msg["infer"] = {**msg["infer"], "frequency_weights": counts}
        else:
            msg["scale"] = self.counts if msg["scale"] is None else self.counts * msg["scale"]
