"""Learned image fusion: a network predicts per-pixel weights that combine the images into the scene."""
