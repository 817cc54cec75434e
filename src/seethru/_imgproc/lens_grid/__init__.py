"""Lens-grid calibration: locating each lens's image on the sensor, and resampling it.

`rectangular` and `hexagonal` are the entry points. A square grid is detected from its vignetting (`spectrum`), or from
the seams between elemental images (`seams`, which uses `ridges`, `periodicity`, `vignetting` and `regions`).
`photo_detection` tells a photograph through a lens array from an ordinary one.
"""
