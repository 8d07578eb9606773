"""Pictures of fits. Matplotlib is imported only when one is drawn."""

from numpyro_fourier.plots.convergence import plot_convergence
from numpyro_fourier.plots.density import plot_density, plot_shrinkage

__all__ = ["plot_convergence", "plot_density", "plot_shrinkage"]
