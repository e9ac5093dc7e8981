"""Where a stream's log and videos go. Only what a recording can give again is ever replaced."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from clinfer.errors import import_extra
from clinfer.outputs import Kind, replacing
from clinfer.vision.sources.base import Source

_LINE_START = b'{"version": '
_LONGEST_LINE = 1 << 30
_VIDEO_MARK = "clinfer stream "


class Log:
    """JSON lines. If any source is live, they go after those that are there."""

    def __init__(self, path: Path, sources: Sequence[Source]) -> None:
        self.path = path
        self._recordings = {source.name: source.recording for source in sources}
        self._appends = any(map(_is_fleeting, sources))
        self.kind = (
            Kind("a log of `clinfer stream`", _starts_as_log)
            if self._appends
            else Kind("a log of the same sources", self._is_of_these_sources)
        )

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        with (
            contextlib.nullcontext(self.path) if self._appends else writing(self.path, self.kind) as path,
            path.open("a", encoding="utf-8") as file,
        ):
            if _ends_within_a_line(path):  # as a power cut leaves it
                file.write("\n")
            yield file

    def with_path(self, line: dict[str, Any]) -> dict[str, Any]:
        """A name such as video.mp4 means another file in each folder."""
        recording = self._recordings[line["source"]]
        return line if recording in (None, line["source"]) else line | {"path": recording}

    def _is_of_these_sources(self, path: Path) -> bool:
        recordings = set(self._recordings.values())
        return _starts_as_log(path) and all(
            line["path"] in recordings
            if "path" in line
            else line["source"] in self._recordings or os.path.realpath(line["source"]) in recordings
            for line in _lines_of(path)
        )


def video_paths(path: Path, sources: Sequence[Source]) -> list[Path]:
    """One for each source. A live one can't add to a video, and takes the next free name: seen.2.mp4."""
    paths = []
    for number, source in enumerate(sources, 1):
        first = path.with_stem(f"{path.stem}-{number}") if len(sources) > 1 else path
        later = (first.with_stem(f"{first.stem}.{run}") for run in itertools.count(2))
        is_taken = (
            _is_fleeting(source) and _holds_something(first) and _mark_in(first).startswith(_VIDEO_MARK)
        )
        paths.append(next(name for name in later if not os.path.lexists(name)) if is_taken else first)
    return paths


def video_mark(source: Source) -> str:
    """A video's comment. It is a digest, since people pass videos on."""
    return _VIDEO_MARK + hashlib.sha256(os.fsencode(source.recording or source.name)).hexdigest()[:16]


def video_kind(source: Source) -> Kind:
    return Kind(f"an annotated video of '{source.name}'", lambda path: _mark_in(path) == video_mark(source))


def writing(path: Path, kind: Kind) -> contextlib.AbstractContextManager[Path]:
    """With nothing to lose, the file grows in place: it can be followed, and it outlasts a crash."""
    return replacing(path, kind) if _holds_something(path) else contextlib.nullcontext(path)


def _is_fleeting(source: Source) -> bool:
    return source.is_live or source.recording is None


def _holds_something(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _starts_as_log(path: Path) -> bool:
    return next(_lines_of(path), None) is not None


def _lines_of(path: Path) -> Iterator[dict[str, Any]]:
    """Raises a ValueError at a line that is neither one of ours nor one of ours cut short."""
    with path.open("rb") as file:
        while text := file.readline(_LONGEST_LINE):
            try:
                line = json.loads(text)
            except ValueError:
                if _LINE_START.startswith(text[: len(_LINE_START)].rstrip()):
                    continue
                raise
            if not (isinstance(line, dict) and {"version", "frame"} <= line.keys()):
                raise ValueError("not a frame's line")
            yield {key: str(line[key]) for key in line.keys() & {"source", "path"}}


def _ends_within_a_line(path: Path) -> bool:
    if not _holds_something(path):
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"


def _mark_in(path: Path) -> str:
    av = import_extra("av", "vision")
    options = {"protocol_whitelist": "file"}
    with (
        contextlib.suppress(av.FFmpegError),
        av.open(f"file:{path}", metadata_errors="ignore", options=options) as video,
    ):
        return next((text for key, text in video.metadata.items() if key.lower() == "comment"), "")
    return ""
