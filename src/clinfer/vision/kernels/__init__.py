"""The OpenCL C of preprocessing and postprocessing, and what launches it."""
