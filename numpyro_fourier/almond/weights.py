"""Frequency weights: one row that stands for many identical units."""

import inspect
from typing import Any

import jax
import numpy as np
from numpyro.infer.autoguide import AutoDelta, AutoGuide
from numpyro.primitives import Messenger

from numpyro_fourier.columns import as_numpy, first_row


def check_counts(counts: np.ndarray, owner: str = "frequency_weights") -> None:
    """Refuse weights that are negative, missing or infinite, or all zero."""
    bad = ~(np.isfinite(counts) & (counts >= 0))
    if bad.any():
        raise ValueError(
            f"{owner}: the count at {first_row(bad)} is {counts[bad].flat[0]:g}. Counts must be "
            "finite and not negative; correct or drop that row."
        )
    if not counts.any():
        raise ValueError(f"{owner}: every count is zero, so there are no data to fit.")


def _read_by_autoguide() -> bool:
    """Whether a guide is being built from the model. No message tells a handler that."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(caller, AutoGuide):
            return not isinstance(caller, AutoDelta)  # a point has no entropy to weight
    return False


class frequency_weights(Messenger):
    """A handler under which each unit stands for ``counts`` identical units.

    Under :class:`ALMOND` a unit's marginal log-likelihood is multiplied by its count and its
    posterior is unchanged. Other inference methods see an ordinary scale. That is right for SVI
    with a guide under the same weights, and for MCMC only if no latent site is inside the handler.
    An automatic guide cannot carry the weights, and is refused. Penalties are never weighted.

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
        self.counts = counts * 1.0  # not made a JAX array, which inside scan would be traced
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or msg["infer"].get("counts_once"):
            return
        if msg["value"] is None and not msg["fn"].support.is_discrete and _read_by_autoguide():
            raise ValueError(
                f"Latent site '{msg['name']}' is under frequency_weights, which an automatic guide "
                "does not carry, so that its fit would collapse. Use ALMOND without a guide, or "
                "write a guide that has the same frequency_weights."
            )
        msg["scale"] = self.counts if msg["scale"] is None else self.counts * msg["scale"]
