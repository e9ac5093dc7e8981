"""The ONNX models that the program ran, as the agent's logs tell of them."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clinfer.assess.profile.agent_logs import read_log

_GPU_PROVIDERS = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX", "Dml", "WebGpu")
COLD_CALLS = 2  # ONNX Runtime allocates in the first, and lays its memory out afresh in the second


@dataclass
class Shape:
    """The calls made with one set of input shapes."""

    file: str | None = None  # real inputs and their outputs
    batches: list[tuple[int, float]] = field(default_factory=list)  # calls and their seconds, in order

    @property
    def calls(self) -> int:
        return sum(calls for calls, _ in self.batches)

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.batches)

    @property
    def warm_call_seconds(self) -> float | None:
        warm = self.batches[COLD_CALLS:]
        return sum(seconds for _, seconds in warm) / sum(calls for calls, _ in warm) if warm else None


@dataclass
class CapturedModel:
    name: str
    path: str
    provider: str
    engine: dict[str, Any]  # ONNX Runtime's version, and the session's settings
    shapes: dict[tuple[str, int], Shape] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(shape.seconds for shape in self.shapes.values())

    @property
    def files(self) -> list[str]:
        return [shape.file for shape in self.shapes.values() if shape.file]

    @property
    def on_gpu(self) -> bool:
        return self.provider.startswith(_GPU_PROVIDERS)

    def sha256(self) -> str:
        try:
            with open(self.path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return ""


def read_models(folder: Path) -> list[CapturedModel]:
    """Costliest first. Sessions of the same file, as worker processes open, are one model."""
    by_path: dict[str, CapturedModel] = {}
    by_session: dict[str, CapturedModel] = {}
    for log in sorted(folder.glob("*.jsonl")):
        for record in read_log(log):
            if "model" in record:
                path = record["path"] or record["model"] + ".onnx"
                name = Path(path).stem if record["path"] else "model"
                model = CapturedModel(name, path, record["provider"], record["engine"])
                by_session[record["model"]] = by_path.setdefault(path, model)
            elif (session := record.get("ran") or record.get("saved")) in by_session:
                shape = by_session[session].shapes.setdefault((session, record["shape"]), Shape())
                if "saved" in record:
                    shape.file = record["file"]
                else:
                    shape.batches.append((record["calls"], record["seconds"]))
    return sorted((model for model in by_path.values() if model.seconds), key=lambda model: -model.seconds)
