"""Mixed models from formulas, built on the package's public names alone."""
