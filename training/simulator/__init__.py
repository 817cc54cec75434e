"""Random captures with the effects that make real ones deviate from a linear mixture.

The fusion network is trained on these, and the quality benchmarks are measured on them. The package does not import
PyTorch. Each scene is determined by its sampler's seed, so reordering the random draws changes the benchmarks.
"""
