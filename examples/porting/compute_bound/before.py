"""Runs a convolutional network over frames with ONNX Runtime on the CPU."""

import onnxruntime
from frames import MODEL, process_frames

process_frames(onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"]))
