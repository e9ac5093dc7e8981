"""Writes when requests came and their shapes, never their data, as a trace for `clinfer bench`."""

import json
import logging
from pathlib import Path

from clinfer.errors import ClinferError
from clinfer.tools.tensors import Tensors

_OPENING = b'{"version": 1, "time": '  # other JSON starts with a version too


class Recorder:
    """Appends JSON lines, so a restart loses nothing."""

    def __init__(self, path: str | Path) -> None:
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                if file.read(len(_OPENING)) not in (b"", _OPENING):
                    raise ClinferError(f"'{path}' is no recorded trace, and recording would add to it.")
        self._file = Path(path).open("ab", buffering=0)  # noqa: SIM115 - closed by `close`

    def write(self, model: str, inputs: Tensors, arrived: float) -> None:
        if self._file.closed:
            return
        shapes = {name: array.shape for name, array in inputs.items()}
        line = json.dumps({"version": 1, "time": round(arrived, 6), "model": model, "shapes": shapes})
        try:
            self._file.write(line.encode() + b"\n")
        except OSError as error:  # a full disk must not stop the serving
            logging.getLogger("clinfer.serving").warning("Recording has stopped: %s", error)
            self.close()

    def close(self) -> None:
        self._file.close()
