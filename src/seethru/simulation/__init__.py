"""Scenes with a known answer, for the demo, the papers' experiments, tests and benchmarks."""
