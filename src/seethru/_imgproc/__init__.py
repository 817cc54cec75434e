"""Filters, warping, inpainting, registration, perspective rectification and capture layout detection."""
