"""Finds the frames of a damaged video file that FFmpeg passes over without a word."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from clinfer.vision.sources.base import Problem

_HOLE_BYTES = 4096  # more than a container puts between two packets
_RECENT_PACKETS = 256  # a decoder holds some back, and sound lies between them
_MOST_NUMBERED = 100_000  # a longer jump is a damaged timestamp
_SLACK_SECONDS = 0.5


class Losses:
    """A jump in time alone is no loss, since frame rates vary. Beside bytes that were skipped, it is."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream = container, stream
        self._formats = set(container.format.name.split(","))
        self._rate = float(stream.guessed_rate or 0)
        self._spans: deque[list[int]] = deque(maxlen=_RECENT_PACKETS)  # each packet's place and size
        self._video_place = 0
        self._video_bytes = self._video_packets = 0
        self._end_seconds = 0.0
        self._latest: float | None = None
        self._reported = 0  # since the last picture

    def packets(self) -> Iterator[Any]:
        """The video's. Those of other streams are read too, since their bytes are no holes."""
        for packet in self._container.demux():
            is_video = packet.stream.index == self._stream.index
            if packet.pos is not None:
                self._spans.append([packet.pos, packet.size])
            elif self._spans:  # a further part of the one before
                self._spans[-1][1] += packet.size
            if is_video:
                self._video_place = packet.pos or self._video_place
                self._video_bytes += packet.size
                self._video_packets += 1
            moment = packet.dts if packet.pts is None else packet.pts
            if moment is not None and (is_video or "avi" not in self._formats):
                end = float((moment + (packet.duration or 0)) * packet.time_base)
                self._end_seconds = max(self._end_seconds, end)
            if is_video:
                yield packet

    def note_reported(self) -> None:
        self._reported += 1

    def before(self, time: float | None) -> list[Problem]:
        """One for each frame that is missing just before the picture of this time."""
        last = self._latest
        if time is not None:
            self._latest = time if last is None else max(last, time)  # damage upsets their order
        reported, self._reported = self._reported, 0
        if last is None or time is None or "mp4" in self._formats:  # its index leads to every frame
            return []
        missing = round((time - last) * self._rate) - 1 - reported
        if not 0 < missing <= _MOST_NUMBERED:
            return []
        least = max(_HOLE_BYTES, missing * self._video_bytes / self._video_packets / 16)
        if self._largest_hole() < least:
            return []
        return [Problem("corrupt", "A frame is lost in a damaged part of the file.")] * missing

    def _largest_hole(self) -> int:
        """Streams come out of step, so only what lies before the video's place is complete."""
        spans = sorted(span for span in self._spans if span[0] <= self._video_place)
        # Some neighbours of the oldest have been forgotten.
        pairs = pairwise(spans[len(spans) // 4 :] if len(self._spans) == _RECENT_PACKETS else spans)
        return max((after[0] - place - size for (place, size), after in pairs), default=0)

    def at_end(self) -> list[Problem]:
        """Only these two containers state a length. Others' is a guess."""
        declared = 0.0
        if "avi" in self._formats:
            declared = float(self._stream.frames * self._stream.time_base)
        elif "matroska" in self._formats:
            declared = (self._container.duration or 0) / 1e6
        if declared - self._end_seconds <= _SLACK_SECONDS:
            return []
        lengths = f"it holds {self._end_seconds:.1f} s of the {declared:.1f} s that it declares"
        return [Problem("corrupt", f"The file is damaged or cut short: {lengths}.")]
