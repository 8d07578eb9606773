"""Warnings that point at the user's own line, however deep in the package they arise."""

import traceback
import warnings
from pathlib import Path

from numpyro_fourier.almond.state.state import ConvergenceWarning

_PACKAGE = str(Path(__file__).parents[2])


def warn(*messages: str | None) -> None:
    frames = reversed(traceback.extract_stack())
    level = next(k for k, frame in enumerate(frames, 1) if not frame.filename.startswith(_PACKAGE))
    for message in filter(None, messages):
        warnings.warn(message, ConvergenceWarning, stacklevel=level)
