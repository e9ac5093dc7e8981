"""A model and a device's record in, a plan out: graph, ops, ir, schedule and kernels, in that order."""
