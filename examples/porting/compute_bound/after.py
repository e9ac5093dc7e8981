"""The advice was offload: the same model and calls, on the best OpenCL device."""

from frames import MODEL, process_frames

import clinfer

process_frames(clinfer.InferenceSession(MODEL))
