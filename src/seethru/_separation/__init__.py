"""Linear mixtures: fitting, unmixing, denoising, polarization and show-through."""
