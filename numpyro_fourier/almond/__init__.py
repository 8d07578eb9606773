"""Marginal maximum likelihood with a Langevin inner loop."""
