"""What follows the steps: draws, the likelihood, errors, the verdict and the fit object."""
