"""Marginal maximum likelihood with a Langevin inner loop."""

from numpyro_fourier.almond.inference import ALMOND
from numpyro_fourier.almond.kernels import MALA, ULA
from numpyro_fourier.almond.state import ALMONDRunResult, ALMONDState, Diverged, Interrupted
from numpyro_fourier.almond.weights import frequency_weights

__all__ = [
    "ALMOND",
    "MALA",
    "ULA",
    "ALMONDRunResult",
    "ALMONDState",
    "Diverged",
    "Interrupted",
    "frequency_weights",
]
