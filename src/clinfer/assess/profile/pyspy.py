"""Runs py-spy with native frames, and reads its raw and speedscope files."""

import json
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from clinfer.assess.profile import native_frames, places
from clinfer.assess.profile.source import Sources
from clinfer.assess.profile.spans import Frame, Kind, Recording, Span
from clinfer.errors import ClinferError, install_extra

PYSPY_DEFAULT_RATE = 100
_FRAME = re.compile(r"(?P<function>.*) \((?P<file>[^()]*?)(?::(?P<line>\d+))?\)")
_HEADING = re.compile(r"(process \d+|thread \(\w+\))")

RawStack = tuple[str, tuple[Frame, ...], float]  # thread, Python and native frames, samples


def find_program() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


class PySpy:
    """One py-spy process that records another process and its children."""

    def __init__(self, pid: int, rate: int, folder: Path) -> None:
        program = find_program()
        if program is None:
            raise ClinferError(f"This needs py-spy. Install it with: {install_extra('assess')}")
        self._output, self._messages = folder / "py-spy.txt", folder / "py-spy.log"
        options = ["--idle", "--threads", "--subprocesses", "--full-filenames", "--format", "raw"]
        options += ["--native"] if sys.platform != "darwin" else []
        with self._messages.open("wb") as messages:
            self._process = subprocess.Popen(
                [program, "record", *options, f"--rate={rate}", f"--pid={pid}", f"--output={self._output}"],
                stdin=subprocess.DEVNULL,
                stdout=messages,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is ours to pass on
            )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def finish(self) -> list[RawStack]:
        if self.running:
            self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if not self._output.exists():
            return []
        return list(parse_raw(self._output.read_text(encoding="utf-8", errors="replace"), "py-spy's output"))

    @property
    def complaint(self) -> str:
        """Why py-spy could not record, or nothing."""
        lines = self._messages.read_text(errors="replace").splitlines()
        return " ".join(line for line in lines if line.startswith(("Error", "Permission", "Reason")))


def parse_raw(text: str, name: str) -> Iterator[RawStack]:
    # A process's heading quotes its command line, which may hold semicolons and line breaks.
    text = re.sub(r'(process \d+):".*?"(?=;| \d+$)', r"\1", text, flags=re.DOTALL | re.MULTILINE)
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        stack, _, count = line.rstrip().rpartition(" ")
        if not count.isdecimal() or len(count) > 15:
            raise ClinferError(
                f"{name}, line {number}: expected 'frame;frame;… count', as in py-spy's raw format."
            )
        thread = "/".join(_HEADING.findall(stack))
        found = (_FRAME.fullmatch(part) for part in stack.split(";") if not _HEADING.match(part))
        frames = tuple(
            Frame(part["file"], part["function"], int(part["line"] or 0)) for part in found if part
        )
        yield thread, frames, int(count)


def parse_speedscope(content: bytes, name: str) -> Iterator[RawStack]:
    """Here the third value is seconds, since the file knows its rate."""
    try:
        document = json.loads(content)
        frames = [
            Frame(str(frame.get("file") or ""), str(frame["name"]), int(frame.get("line") or 0))
            for frame in document["shared"]["frames"]
        ]
        for index, profile in enumerate(document["profiles"]):
            scale = {"seconds": 1, "milliseconds": 1e-3}[profile["unit"]]
            for stack, weight in zip(profile["samples"], profile["weights"], strict=True):
                yield str(index), tuple(frames[at] for at in stack if frames[at].file), float(weight) * scale
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ClinferError(
            f"{name} is not a file that `py-spy record --format speedscope` wrote ({error!r})."
        ) from error


def to_recording(stacks: Sequence[RawStack], seconds_each: float, samples: int, sampler: str) -> Recording:
    sources = Sources()
    has_native = any(native_frames.is_native(frame) for _, frames, _ in stacks for frame in frames)
    totals: dict[tuple[str, tuple[Frame, ...]], float] = defaultdict(float)
    for thread, frames, weight in stacks:
        if frames:
            totals[thread, frames] += weight * seconds_each
    spans = tuple(
        Span(native_frames.judge(frames, sources, has_native=has_native), seconds, thread=thread)
        for (thread, frames), seconds in totals.items()
    )
    note = (
        "The file has no native frames, so each line was judged by its source, and operators other than @ "
        "count as interpreter time. Record with `py-spy record --native --idle` for a better split."
    )
    return Recording(spans, sampler, samples, () if has_native or not spans else (note,))


def native_view(stacks: Sequence[RawStack]) -> dict[tuple[str, int], tuple[Kind, str]]:
    """For each Python line, what was most often found beneath it, the interpreter aside."""
    sources = Sources()
    votes: dict[tuple[str, int], Counter[tuple[Kind, str]]] = defaultdict(Counter)
    for _, frames, weight in stacks:
        if frames and not places.is_startup(frames):
            activity = native_frames.judge(frames, sources, has_native=True)
            if activity.stack:
                leaf = activity.stack[-1]
                votes[leaf.file, leaf.line][activity.kind, activity.library] += int(weight)
    return {place: counts.most_common(1)[0][0] for place, counts in votes.items()}
