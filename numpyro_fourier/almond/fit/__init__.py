"""Fitting: the chains, the steps of the params, and the state that holds both."""
