"""The marginal likelihood and its derivatives from Markov chains."""
