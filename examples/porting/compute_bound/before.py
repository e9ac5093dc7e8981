"""Runs a convolutional network over frames with ONNX Runtime on the CPU."""

import onnxruntime
from frames import build_model, process_frames

process_frames(onnxruntime.InferenceSession(build_model(), providers=["CPUExecutionProvider"]))
