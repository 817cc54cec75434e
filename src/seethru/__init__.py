"""Recover what is behind glass or an occluder from several captures of it."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, which keeps `import seethru` instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.2.0"
