"""Studies too long or too noisy for the test suite. Run as `python -m benchmarks.NAME`."""
