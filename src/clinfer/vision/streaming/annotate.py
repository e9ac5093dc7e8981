"""Draws decisions on their frames, and writes them as video."""

import colorsys
import queue
import threading
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from clinfer.errors import ClinferError, import_extra
from clinfer.vision.frames import formats
from clinfer.vision.frames.frame import Frame
from clinfer.vision.postprocessing.results import Classes, Detections, Mask, Result
from clinfer.vision.sources.base import Source
from clinfer.vision.streaming.outputs import video_mark

_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi", ".webm")
_USUAL_RATE = 30
_TICKS = 1000  # a second; MPEG-4 allows no finer
_GOLDEN = 0.618034  # steps of this much round the colour wheel never land close together


def check_video_name(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ClinferError(f"Can't write a video named '{path}'. End it in one of {' '.join(_SUFFIXES)}.")


class VideoWriter:
    """A file for each source. A thread encodes."""

    def __init__(self, paths: Mapping[Source, Path], fps: float | None = None) -> None:
        self._av = import_extra("av", "vision")
        import_extra("PIL.Image", "vision")
        self._rates = {source.name: min(fps or _TICKS, source.rate or fps or _USUAL_RATE) for source in paths}
        self._files = {source.name: self._av.open(f"file:{path}", "w") for source, path in paths.items()}
        for source in paths:
            self._files[source.name].metadata["comment"] = video_mark(source)
        self._last: dict[str, tuple[int, int | None]] = {}  # the latest frame's tick here, and at its source
        self._waiting: queue.Queue[Result | None] = queue.Queue(4)
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="clinfer-video", daemon=True)
        self._thread.start()

    def write(self, result: Result) -> None:
        self._raise_failure()
        self._waiting.put(result)

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()
        for file in self._files.values():
            try:
                for stream in file.streams:
                    file.mux(stream.encode(None))
                file.close()
            except self._av.FFmpegError as error:
                self._failure = self._failure or error
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise ClinferError(f"Can't write the annotated video: {self._failure}") from self._failure

    def _work(self) -> None:
        while (result := self._waiting.get()) is not None:
            try:
                if self._failure is None and result.frame is not None:
                    self._encode(result, draw(result.frame, result.decision))
            except Exception as error:  # raised again on the caller's thread
                self._failure = error

    def _encode(self, result: Result, image: Any) -> None:
        file, rate = self._files[result.source], self._rates[result.source]
        if not file.streams:
            stream = file.add_stream(self._codec(file), Fraction(rate).limit_denominator(1001))
            stream.width, stream.height = (side + side % 2 for side in image.size)
            stream.pix_fmt, stream.codec_context.time_base = "yuv420p", Fraction(1, _TICKS)
            stream.options = {"preset": "veryfast"}
        stream = file.streams[0]
        if image.size != (stream.width, stream.height):
            image = import_extra("PIL.ImageOps", "vision").pad(image, (stream.width, stream.height))
        picture = self._av.VideoFrame.from_image(image)
        picture.pts, picture.time_base = self._tick(result, rate), Fraction(1, _TICKS)
        file.mux(stream.encode(picture))

    def _tick(self, result: Result, rate: float) -> int:
        """Frames keep their spacing, so that dropped ones leave gaps. A clock that restarts is bridged."""
        tick, now = 0, None if result.time is None else round(result.time * _TICKS)
        if result.source in self._last:
            tick, then = self._last[result.source]
            gap = 0 if then is None or now is None else now - then
            tick += gap if gap > 0 else max(round(_TICKS / rate), 1)
        self._last[result.source] = tick, now
        return tick

    def _codec(self, file: Any) -> str:
        has_h264 = "libx264" in self._av.codecs_available and "libx264" in file.supported_codecs
        return "libx264" if has_h264 else file.default_video_codec


def draw(frame: Frame, decision: Any) -> Any:
    """The frame as a Pillow image, with the decision on it."""
    image = _as_image(frame)
    if isinstance(decision, Mask):
        return _tinted(image, decision)
    pen = import_extra("PIL.ImageDraw", "vision").Draw(image)
    text_size = max(frame.height // 45, 10)
    font = import_extra("PIL.ImageFont", "vision").load_default(text_size)
    for place, label in enumerate(decision.labels if isinstance(decision, Classes) else ()):
        colour, corner = _colour(int(decision.classes[place])), (2, 2 + place * (text_size + 4))
        if isinstance(decision, Detections):
            left, top, right, bottom = decision.boxes[place].tolist()
            pen.rectangle(
                (left, top, max(left, right), max(top, bottom)), outline=colour, width=text_size // 5
            )
            corner = left, max(top - text_size - 2, 0)
        caption = f"{' '.join(label.split())} {decision.scores[place]:.2f}"
        pen.rectangle(pen.textbbox(corner, caption, font), colour)
        pen.text(corner, caption, "black", font)
    return image


def _as_image(frame: Frame) -> Any:
    av, layout = import_extra("av", "vision"), formats.FORMATS[frame.format]
    picture = av.VideoFrame(frame.width, frame.height, formats.FFMPEG_NAMES.get(frame.format, frame.format))
    for target, plane in zip(picture.planes, frame.planes, strict=True):
        np.frombuffer(target, np.uint8).reshape(-1, target.line_size)[: len(plane), : plane.shape[1]] = plane
    colour = {
        "src_colorspace": "ITU601" if frame.matrix == "bt601" else "ITU709",
        "src_color_range": "JPEG" if frame.range == "full" else "MPEG",
    }
    return picture.to_image(**colour if layout.is_yuv else {})


def _tinted(image: Any, mask: Mask) -> Any:
    pillow = import_extra("PIL.Image", "vision")
    left, top, right, bottom = map(round, mask.box)
    palette = np.array(
        [(*_colour(number), 128 * bool(number)) for number in range(int(mask.classes.max()) + 1)], np.uint8
    )
    tint = pillow.fromarray(palette[mask.classes]).resize(
        (max(right - left, 1), max(bottom - top, 1)), pillow.NEAREST
    )
    image.paste(tint, (left, top), tint)
    return image


def _colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.6, 1))
