"""One-call fits that choose their own base, size and smoothness."""

from numpyro_fourier.density.fits.density import DensityFit, fit_density
from numpyro_fourier.density.fits.inputs import FitWarning
from numpyro_fourier.density.fits.posterior import Posterior
from numpyro_fourier.density.fits.prior import PriorFit, fit_prior

__all__ = ["DensityFit", "FitWarning", "Posterior", "PriorFit", "fit_density", "fit_prior"]
