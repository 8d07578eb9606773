"""Slow, independent answers in NumPy and SciPy. Nothing here imports the package."""
