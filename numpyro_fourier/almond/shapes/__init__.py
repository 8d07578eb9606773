"""The posterior of the params under a learned prior, whose shape no normal approximation fits."""
