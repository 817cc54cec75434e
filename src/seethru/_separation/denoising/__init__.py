"""Joint Wiener denoising of separated layers."""
