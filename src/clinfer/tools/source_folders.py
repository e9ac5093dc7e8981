"""A folder of a model's programs. Each file's name ends in its hash, which tells it from a user's own."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from clinfer.device.probe.vendor import build_options
from clinfer.errors import ClinferError
from clinfer.outputs import Kind, check_output, write_text

OPTIONS_FILE = "options.txt"
_NAME = re.compile(r"\d{3,}-\w+-([0-9a-f]{8})\.cl", re.ASCII)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _holds_options(path: Path) -> bool:
    text = path.read_text()
    language = re.match(r"-cl-std=(CL\d\.\d)", text)
    return language is not None and text == build_options(language[1]) + "\n"


_PROGRAM = Kind("a program as clinfer saved it", lambda path: path.stem.endswith(_hash(path.read_bytes())))
_OPTIONS = Kind("clinfer's list of build options", _holds_options)


def check_folder(folder: Path) -> list[Path]:
    """The programs of an earlier run. One that was edited is refused, and other files are left alone."""
    try:
        if not folder.exists():
            return []
        earlier = [path for path in sorted(folder.iterdir()) if _NAME.fullmatch(path.name)]
    except OSError as error:
        raise ClinferError(f"Can't save programs in '{folder}': {error.strerror}.") from None
    check_output(folder / OPTIONS_FILE, _OPTIONS)
    for path in earlier:
        check_output(path, _PROGRAM)
    return earlier


def save_sources(folder: Path, sources: Sequence[str], language: str) -> list[Path]:
    """The file of each source. They replace those of an earlier run."""
    earlier, paths = check_folder(folder), []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in earlier:
            path.unlink()
        for number, source in enumerate(sources, 1):
            kernel, data = (
                re.search(r"kernel\b[^;{]*?\bvoid\s+(\w{1,60})", source, re.ASCII),
                source.encode(),
            )
            paths.append(folder / f"{number:03}-{kernel[1] if kernel else 'program'}-{_hash(data)}.cl")
            paths[-1].write_bytes(data)
    except OSError as error:
        raise ClinferError(f"Can't save programs in '{folder}': {error.strerror}.") from None
    write_text(folder / OPTIONS_FILE, _OPTIONS, build_options(language) + "\n")
    return paths
