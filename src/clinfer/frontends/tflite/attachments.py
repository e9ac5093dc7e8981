"""Labels and export settings, which tools append to a .tflite file as a zip archive."""

import ast
import contextlib
import io
import json
import zipfile

from clinfer.storage.files import decode_text

_LARGEST = 1 << 20


def read_attachments(data: bytes) -> dict[str, str]:
    """Ultralytics' settings as its ONNX files have them, and a list of names as `labels`, in JSON."""
    metadata: dict[str, str] = {}
    # The model runs without them, however they are damaged.
    with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            name = member.filename.lower()
            if member.file_size > _LARGEST or not name.endswith((".txt", ".json")):
                continue
            with archive.open(member) as file:
                text = decode_text(file.read(_LARGEST)).rstrip()
            if text.startswith("{") and "meta" in name:
                settings = json.loads(text) if name.endswith(".json") else ast.literal_eval(text)
                metadata |= {str(key): str(value) for key, value in settings.items()}
            elif "label" in name and name.endswith(".txt"):
                metadata.setdefault("labels", json.dumps(text.splitlines()))
    return metadata
