"""Kernels for any GPU, in OpenCL C 1.2."""
