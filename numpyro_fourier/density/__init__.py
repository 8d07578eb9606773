"""The Fourier basis density, its model components and its one-call fits."""

from numpyro_fourier.density.censoring import censored
from numpyro_fourier.density.components import fourier_param, fourier_sample
from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.density.fitted import density_draws, fitted_distribution
from numpyro_fourier.density.transform import FourierBasisTransform

__all__ = [
    "FourierBasis",
    "FourierBasisTransform",
    "censored",
    "density_draws",
    "fitted_distribution",
    "fourier_param",
    "fourier_sample",
]
