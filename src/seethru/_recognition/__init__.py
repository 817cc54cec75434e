"""Object recognition: gallery, eigenspace, recursive PCA and open-set template matching."""
