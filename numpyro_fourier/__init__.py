"""Flexible Fourier densities and exact marginal-likelihood inference for NumPyro."""

from numpyro_fourier.almond import *  # noqa: F403
from numpyro_fourier.density import *  # noqa: F403
from numpyro_fourier.density.fits import *  # noqa: F403
from numpyro_fourier.plots import *  # noqa: F403

from numpyro_fourier.export import to_arviz  # noqa

from numpyro_fourier.plots.convergence import plot_convergence  # noqa

__version__ = "0.1.0"
