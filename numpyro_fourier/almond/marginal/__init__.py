"""The marginal likelihood, and each way to compute it."""
