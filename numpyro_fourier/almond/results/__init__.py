"""The summary, the fit object, and what follows a fit."""
