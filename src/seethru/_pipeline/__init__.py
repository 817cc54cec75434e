"""The one route from inputs to a reconstruction: `load`, `classify`, `methods` and `postprocess`."""
