"""OpenCL C for a fused group."""
