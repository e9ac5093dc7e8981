"""Video files, V4L2 cameras and network streams, through PyAV."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from clinfer.errors import ClinferError, import_extra
from clinfer.vision.checks import checked_size
from clinfer.vision.frames import formats
from clinfer.vision.frames.frame import Frame
from clinfer.vision.sources.base import Item, Problem, Source
from clinfer.vision.sources.losses import Losses
from clinfer.vision.sources.passwords import without_password

_SILENCE_SECONDS = 5.0  # a stream that says nothing for this long is taken to be lost
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_MATRICES = {1: "bt709", 9: "bt2020", 10: "bt2020"}  # by FFmpeg's numbers; it too takes the rest for BT.601
_FULL_RANGE = 2

Opener = Callable[..., Any]  # av.open, with all but the hardware decoder filled in


def open_file(path: str, *, hardware: bool, live: bool) -> Source:
    """With `live`, the file plays at its own speed, as a camera would."""
    av = import_extra("av", "vision")
    # A playlist in a file must not send us to the network, nor a colon in its name to another protocol.
    opener = _opener(f"file:{os.path.abspath(path)}", options={"protocol_whitelist": "file"})
    rate = None
    if os.path.isfile(path):  # a pipe can be opened only once
        try:
            with opener() as container:
                rate = float(_video_stream(container).guessed_rate or 0) or None
        except (av.FFmpegError, ClinferError) as error:
            raise ClinferError(f"Can't read '{path}' as a video: {_reason(error)}.") from None

    def read(stop: threading.Event) -> Iterator[Item | Problem]:
        try:
            items = _decode(opener, hardware, is_file=True)
            yield from _paced(items, stop) if live else items
        except av.FFmpegError as error:
            yield Problem("corrupt", f"The rest of the file can't be read: {_reason(error)}.")

    return Source(path, read, live, rate, os.path.realpath(path) if os.path.isfile(path) else None)


def open_camera(path: str, size: tuple[int, int] | None, format: str | None, *, hardware: bool) -> Source:
    av = import_extra("av", "vision")
    options = {"input_format": formats.FFMPEG_NAMES.get(format, format)} if format else {}
    if size is not None:
        options["video_size"] = "{1}x{0}".format(*checked_size("The frame size", size))
    opener = _opener(path, format="v4l2", options=options)
    try:
        opener().close()
    except (av.FFmpegError, ValueError) as error:
        raise ClinferError(
            f"Can't open '{path}' as a camera: {_reason(error)}. It must be a V4L2 capture device that is "
            "not in use, and you must be in its group (usually 'video')."
        ) from None
    return Source(path, functools.partial(_reconnecting, path, opener, hardware), is_live=True)


def open_stream(address: str, *, hardware: bool, live: bool | None) -> Source:
    av = import_extra("av", "vision")
    options = {"rtsp_transport": "tcp", "analyzeduration": "500000"}  # UDP loses parts of large frames
    opener = _opener(address, options=options, timeout=_SILENCE_SECONDS)
    name = without_password(address)
    has_end = False
    if not live and address.startswith("http"):  # a file on a web server has an end; a camera has none
        with contextlib.suppress(av.FFmpegError), opener() as container:
            has_end = bool(container.duration)
    if live or (live is None and not has_end):
        return Source(name, functools.partial(_reconnecting, name, opener, hardware), is_live=True)

    def read(stop: threading.Event) -> Iterator[Item | Problem]:
        try:
            yield from _decode(opener, hardware, is_file=True)
        except av.FFmpegError as error:
            raise ClinferError(f"Can't read '{name}': {_reason(error)}.") from None

    # What is hidden of a query may be all that tells two videos apart.
    return Source(name, read, recording=name if has_end and "?" not in address else None)


def frame_from_av(picture: Any) -> Frame:
    """The decoder's own memory, unless its format is a rare one or the camera was held sideways."""
    name = picture.format.name
    if (upright := _upright(picture)) is not None:
        return Frame(upright)
    is_full = name.startswith("yuvj") or picture.color_range == _FULL_RANGE
    name = name.replace("yuvj", "yuv")
    name = formats.ALIASES.get(name, name)
    if name not in formats.FORMATS or any(plane.line_size <= 0 for plane in picture.planes):
        return Frame(picture.to_ndarray(format="rgb24"))
    planes = [np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size) for plane in picture.planes]
    return Frame(
        planes,
        name,
        size=(picture.height, picture.width),
        matrix=_MATRICES.get(picture.colorspace, "bt601"),
        range="full" if is_full else "limited",
    )


def _upright(picture: Any) -> np.ndarray | None:
    """Turned and mirrored as a player would show it, or None if it is stored that way."""
    if (matrix := picture.side_data.get("DISPLAYMATRIX")) is None:
        return None
    # A pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_sideways = abs(b) > abs(a)
    across, down = (c, b) if is_sideways else (a, d)
    if not is_sideways and min(across, down) >= 0:
        return None
    pixels: np.ndarray = picture.to_ndarray(format="rgb24")
    pixels = pixels.swapaxes(0, 1) if is_sideways else pixels
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


def _opener(address: str, **options: Any) -> Opener:
    # Titles and such are often in some old encoding. A closure, unlike a partial, shows no address.
    av = import_extra("av", "vision")
    return lambda hwaccel=None: av.open(address, metadata_errors="ignore", hwaccel=hwaccel, **options)


def _reconnecting(
    name: str, opener: Opener, hardware: bool, stop: threading.Event
) -> Iterator[Item | Problem]:
    av, pause, has_worked = import_extra("av", "vision"), _FIRST_PAUSE, False
    while True:
        reason = "the stream ended"
        try:
            for item in _decode(opener, hardware):
                pause, has_worked = _FIRST_PAUSE, True
                yield item
        except (av.FFmpegError, ClinferError) as error:
            reason = "it fell silent" if isinstance(error, av.ExitError) else _reason(error)
            # Cameras lock out whoever keeps trying a wrong password.
            if isinstance(error, av.HTTPUnauthorizedError) and not has_worked:
                raise ClinferError(
                    f"'{name}' refused the user name or password. In an address, write any @ : / ? # % in "
                    "them as %40 %3A %2F %3F %23 %25."
                ) from None
        yield Problem("disconnected", f"No frames: {reason}. Trying again in {pause:g} s.")
        if stop.wait(pause):
            return
        pause = min(2 * pause, _LONGEST_PAUSE)


def _decode(opener: Opener, hardware: bool, *, is_file: bool = False) -> Iterator[Item | Problem]:
    av = import_extra("av", "vision")
    kind = _hardware_decoder() if hardware else None
    accelerator = kind and av.codec.hwaccel.HWAccel(kind, allow_software_fallback=True)
    with opener(hwaccel=accelerator) as container:
        stream = _video_stream(container)
        # Threads that each take a frame delay all by their number, and lose good frames after a bad one.
        stream.thread_type = "SLICE"
        losses = Losses(container, stream)
        packets = losses.packets() if is_file else container.demux(stream)
        for packet in map(_detached, packets) if "v4l2" in container.format.name else packets:
            try:
                pictures = stream.decode(packet)
            except av.FFmpegError as error:
                losses.note_reported()
                yield Problem("corrupt", f"A frame can't be decoded: {_reason(error)}.")
                continue
            for picture in pictures:
                yield from losses.before(picture.time) if is_file else ()
                try:
                    if picture.is_corrupt:
                        raise ClinferError("The decoder found a frame damaged.")
                    yield Item(frame_from_av(picture), picture.time)
                except (ClinferError, av.FFmpegError) as error:
                    yield Problem("corrupt", f"{_reason(error)}.")
        yield from losses.at_end() if is_file else ()


def _detached(packet: Any) -> Any:
    """A camera's packets, and raw frames made of them, are the driver's memory, which goes when it closes."""
    copy = type(packet)(packet.size)
    copy.update(packet)
    copy.pts, copy.dts, copy.time_base = packet.pts, packet.dts, packet.time_base
    return copy


@functools.cache
def _hardware_decoder() -> str | None:
    """The first kind that this FFmpeg knows and this machine has."""
    av = import_extra("av", "vision")
    for kind in import_extra("av.codec.hwaccel", "vision").hwdevices_available():
        try:
            accelerator = av.codec.hwaccel.HWAccel(kind, allow_software_fallback=False)
            if av.CodecContext.create("h264", "r", hwaccel=accelerator).is_hwaccel:
                return str(kind)
        except (av.FFmpegError, RuntimeError, ValueError):
            continue
    return None


def _paced(items: Iterator[Item | Problem], stop: threading.Event) -> Iterator[Item | Problem]:
    zero = None
    for item in items:
        if isinstance(item, Item) and item.time is not None:
            zero = time.monotonic() - item.time if zero is None else zero
            stop.wait(zero + item.time - time.monotonic())
        yield item


def _video_stream(container: Any) -> Any:
    stream = container.streams.best("video")  # the first may be a cover picture
    if stream is None or stream.codec_context is None:
        raise ClinferError("it holds no video that FFmpeg can decode")
    return stream


def _reason(error: Exception) -> str:
    """PyAV's full message quotes the address, password and all."""
    if hasattr(error, "strerror"):
        return str(error.strerror or type(error).__name__)
    return str(error).rstrip(".")
