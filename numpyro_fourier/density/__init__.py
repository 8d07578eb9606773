"""The Fourier basis density, its model components and its one-call fits."""
