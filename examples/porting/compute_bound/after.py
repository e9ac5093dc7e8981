"""The advice was offload: the same model and calls, on the best OpenCL device."""

from frames import build_model, process_frames

import clinfer

process_frames(clinfer.InferenceSession(build_model()))
