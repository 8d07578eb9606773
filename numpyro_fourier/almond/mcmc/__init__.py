"""Langevin chains: kernels, their tuning, and preconditioners."""
