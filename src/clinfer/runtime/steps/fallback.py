"""Runs a piece of a model on ONNX Runtime if that is installed and takes it, else on ONNX's evaluator."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.errors import ClinferError, UnsupportedError
from clinfer.runtime.host_engines import ENGINES, Engine
from clinfer.runtime.steps.host import Host, Step, on_host


def _complaint(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _engines(model: bytes, complaints: list[str]) -> Iterator[tuple[str, Engine]]:
    for name, opener in ENGINES.items():
        try:
            yield name, opener(model)
        except Exception as error:  # each engine has errors of its own
            complaints.append(f"{name}: {_complaint(error)}")


def open_fallback(options: Mapping[str, Any]) -> Step:
    complaints: list[str] = []
    name, engine = next(_engines(options["model"], complaints), ("", None))
    if engine is None:
        raise UnsupportedError(
            f"Neither the device nor the host can run {options['reason']}. {'. '.join(complaints)}. "
            "Install onnxruntime if it is missing, or add a kernel with clinfer.register_kernel."
        )
    nodes = ", ".join(map(repr, options["nodes"][:4]))

    def step(inputs: list[Any], host: Host) -> list[Any]:
        arrays = [on_host(item, host) for item in inputs]
        try:
            results = engine(arrays)
        except Exception as error:
            raise ClinferError(f"The nodes {nodes} failed on {name}: {_complaint(error)}") from error
        return [
            result if dtype == "object" else host.upload(_as_declared(result, shape, dtype, nodes))
            for result, (shape, dtype) in zip(results, options["results"], strict=True)
        ]

    return step


def _as_declared(result: Any, shape: Sequence[int | None], dtype: str, nodes: str) -> np.ndarray:
    """Kernels were built for this shape and type, and would read past the end of anything smaller."""
    array = np.asarray(result)
    sizes_fit = all(size in (None, actual) for size, actual in zip(shape, array.shape, strict=False))
    if array.ndim != len(shape) or not sizes_fit or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise ClinferError(
            f"The nodes {nodes} gave {array.dtype} {list(array.shape)} where the model says "
            f"{dtype} {list(shape)}. Mend the types that the model declares."
        )
    return array.astype(dtype, copy=False)
