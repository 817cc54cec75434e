"""Layer separation by motion: homographies, optical flow, and removal of reflections and occluders."""
