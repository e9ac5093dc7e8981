"""Labels and export settings, which tools append to a .tflite file as a zip archive."""

import ast
import contextlib
import io
import json
import zipfile

from clinfer.files import decode_text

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
                content = file.read(_LARGEST)
            if "meta" in name and name.endswith(".json"):
                metadata |= _as_strings(json.loads(content))
            elif "meta" in name and (text := decode_text(content)).startswith("{"):
                metadata |= _as_strings(ast.literal_eval(text.rstrip()))
            elif "label" in name and name.endswith(".txt"):
                metadata.setdefault("labels", json.dumps(decode_text(content).rstrip().splitlines()))
    return metadata


def _as_strings(settings: object) -> dict[str, str]:
    return {str(key): str(value) for key, value in settings.items()} if isinstance(settings, dict) else {}
