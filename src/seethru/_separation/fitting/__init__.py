"""Estimation of the linear mixing model from sampled patches: joint diagonalization and the cyclic method."""
