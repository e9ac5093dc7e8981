"""Kernels for CPUs: a work-item owns a register tile of wide vectors."""
