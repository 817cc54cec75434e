"""File input and output: images, video, light fields, rig files and previews."""
