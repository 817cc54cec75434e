"""The quality benchmark: seeded scenes with ground truth, for each type of capture."""
