"""Decoders and encoders for individual image and video formats."""
