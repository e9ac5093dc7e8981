"""Tensors between processes: what the server and the benchmark share."""
