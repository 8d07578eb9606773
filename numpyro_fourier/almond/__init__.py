"""Marginal maximum likelihood with a Langevin inner loop."""

from numpyro_fourier.almond.evidence import MarginalLikelihood
from numpyro_fourier.almond.implicit import implicit_prior
from numpyro_fourier.almond.inference import ALMOND
from numpyro_fourier.almond.kernels import MALA, ULA
from numpyro_fourier.almond.state import (
    ALMONDRunResult,
    ALMONDState,
    ConvergenceWarning,
    Diverged,
    Interrupted,
)
from numpyro_fourier.almond.summary import Summary
from numpyro_fourier.almond.weights import frequency_weights

__all__ = [
    "ALMOND",
    "MALA",
    "ULA",
    "ALMONDRunResult",
    "ALMONDState",
    "ConvergenceWarning",
    "Diverged",
    "Interrupted",
    "MarginalLikelihood",
    "Summary",
    "frequency_weights",
    "implicit_prior",
]
