"""Writes when requests came and their shapes, never their data, as a trace for `clinfer bench`."""

import json
import logging
import time
from pathlib import Path

from clinfer.wire.tensors import Tensors


class Recorder:
    """Appends JSON lines, so a restart loses nothing."""

    def __init__(self, path: str | Path) -> None:
        self._file = Path(path).open("ab", buffering=0)  # noqa: SIM115 - closed by `close`

    def write(self, model: str, inputs: Tensors) -> None:
        if self._file.closed:
            return
        shapes = {name: array.shape for name, array in inputs.items()}
        line = json.dumps({"version": 1, "time": round(time.time(), 6), "model": model, "shapes": shapes})
        try:
            self._file.write(line.encode() + b"\n")
        except OSError as error:  # a full disk must not stop the serving
            logging.getLogger("clinfer.serving").warning("Recording has stopped: %s", error)
            self.close()

    def close(self) -> None:
        self._file.close()
