"""Time clinfer beside its peers, and check its outputs in the same run. See `python -m benchmarks -h`."""
