"""Fusion, layout, precision and buffer reuse."""
