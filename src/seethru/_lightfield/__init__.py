"""Light-field reconstruction: projection, refocusing, rig calibration, stereo matching, disparity and de-occlusion."""
