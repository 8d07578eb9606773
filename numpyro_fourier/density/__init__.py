"""The Fourier basis density, its model components and its one-call fits."""

from numpyro_fourier.density.components import fitted_distribution, fourier_param
from numpyro_fourier.density.distribution import FourierBasis

__all__ = ["FourierBasis", "fitted_distribution", "fourier_param"]
