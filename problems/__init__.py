"""Models, data and reference answers that the tests and the benchmarks share."""
