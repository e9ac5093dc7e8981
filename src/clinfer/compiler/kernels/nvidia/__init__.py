"""Kernels for tensor cores, through inline PTX."""
