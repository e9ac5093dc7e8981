"""ONNX Runtime's sessions: as a peer, and as the judge of everybody's outputs."""

import functools
import os
import re
from pathlib import Path
from typing import Any


@functools.cache
def sums_saturate() -> bool:
    """On an x86 CPU without VNNI, ONNX Runtime by default adds pairs of byte products in 16 bits."""
    flags = re.search(r"^flags.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return flags is not None and "vnni" not in flags[0]


def onnxruntime_session(
    model: Path | bytes, threads: int = 0, *, as_written: bool = False, exact: bool = True
) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or len(os.sched_getaffinity(0))  # its default ignores affinity
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if exact and sums_saturate():
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def unrounded_session(path: Path, threads: int = 0) -> Any:
    """Without the `accuracy_level` that lets a 4-bit product round its activations to bytes."""
    import onnx

    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    return onnxruntime_session(model.SerializeToString(), threads)
