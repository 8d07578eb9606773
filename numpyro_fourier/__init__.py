"""Flexible Fourier densities and exact marginal-likelihood inference for NumPyro."""

from typing import TYPE_CHECKING, Any

from numpyro_fourier.almond.implicit import implicit_prior
from numpyro_fourier.almond.inference import ALMOND
from numpyro_fourier.almond.marginal.protocol import MarginalLikelihood
from numpyro_fourier.almond.mcmc.kernels import MALA, ULA
from numpyro_fourier.almond.results.comparison import compare, likelihood_ratio_test
from numpyro_fourier.almond.results.fitted import ALMONDFit
from numpyro_fourier.almond.results.summary import Summary
from numpyro_fourier.almond.state.state import (
    ALMONDRunResult,
    ALMONDState,
    ConvergenceWarning,
    Diverged,
    Interrupted,
)
from numpyro_fourier.almond.weights import frequency_weights
from numpyro_fourier.density.censoring import censored
from numpyro_fourier.density.components import fourier_param, fourier_sample
from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.density.effects import random_effects
from numpyro_fourier.density.fitted import density_draws, fitted_distribution
from numpyro_fourier.density.learned import learned_prior
from numpyro_fourier.density.multivariate import MultivariateFourierBasis
from numpyro_fourier.density.transform import FourierBasisTransform
from numpyro_fourier.export import to_arviz
from numpyro_fourier.fits.density import DensityFit, fit_density
from numpyro_fourier.fits.inputs import FitWarning
from numpyro_fourier.fits.posterior import Posterior
from numpyro_fourier.fits.prior import PriorFit, fit_prior
from numpyro_fourier.plots.convergence import plot_convergence
from numpyro_fourier.plots.density import plot_density, plot_shrinkage
from numpyro_fourier.plots.residuals import plot_residuals

if TYPE_CHECKING:
    from numpyro_fourier.mixed.fitting import fit_mixed
    from numpyro_fourier.mixed.results import MixedFit

__version__ = "0.1.0"

__all__ = [
    "ALMOND",
    "ALMONDFit",
    "ALMONDRunResult",
    "ALMONDState",
    "ConvergenceWarning",
    "DensityFit",
    "Diverged",
    "FitWarning",
    "FourierBasis",
    "FourierBasisTransform",
    "Interrupted",
    "MALA",
    "MarginalLikelihood",
    "MixedFit",
    "MultivariateFourierBasis",
    "Posterior",
    "PriorFit",
    "Summary",
    "ULA",
    "censored",
    "compare",
    "density_draws",
    "fit_density",
    "fit_mixed",
    "fit_prior",
    "fitted_distribution",
    "fourier_param",
    "fourier_sample",
    "frequency_weights",
    "implicit_prior",
    "learned_prior",
    "likelihood_ratio_test",
    "plot_convergence",
    "plot_density",
    "plot_residuals",
    "plot_shrinkage",
    "random_effects",
    "to_arviz",
]


def __getattr__(name: str) -> Any:
    """Formulas need pandas and formulaic, which are slow to import, so they wait until used."""
    if name not in ("MixedFit", "fit_mixed"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from numpyro_fourier.mixed import fitting

    return getattr(fitting, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
