"""Tells what kind of source an address names."""

import os
import re
import sys
from pathlib import Path

from clinfer.errors import ClinferError
from clinfer.files import read_text
from clinfer.vision.checks import checked_name
from clinfer.vision.frames import images
from clinfer.vision.frames.formats import MATRICES
from clinfer.vision.sources import bag, files, video
from clinfer.vision.sources.base import Source
from clinfer.vision.sources.passwords import without_password

_LIVE_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "rtp", "srt", "udp", "tcp", "http", "https")
_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")


def open_source(
    address: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    format: str | None = None,
    matrix: str = "bt601",
    range: str = "limited",
    topic: str | None = None,
    hardware: bool = True,
    live: bool | None = None,
) -> Source:
    """
    address: a video, an image, a folder of images, a ROS bag, /dev/videoN, a stream's URL, or "-" for raw
        frames on standard input. "env:NAME" and "@FILE" stand for the address that they hold.
    size, format: those of raw frames, or those to ask a V4L2 camera for. `size` is (height, width).
    matrix, range: of raw YUV frames, as for Frame. Videos and cameras tell their own.
    topic: the one to read from a bag that has several with images.
    hardware: decode video in hardware where there is any.
    live: drop frames rather than lag. By default cameras and streams do.
    """
    if not isinstance(address, str | os.PathLike):
        raise ClinferError(f"A source's address is text or a path, not a {type(address).__name__}.")
    name = _looked_up(os.fspath(address))
    checked_name("matrix", matrix, MATRICES)
    checked_name("range", range, ("limited", "full"))
    if name == "-":
        # Unbuffered, since Python can't exit while another thread waits in a buffered read.
        stream = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
        return files.raw_frames(stream, size, format or "rgb", live=bool(live), matrix=matrix, range=range)
    if scheme := _SCHEME.match(name):
        if scheme[1].lower() not in _LIVE_SCHEMES:
            raise ClinferError(
                f"Can't read '{without_password(name)}'. Streams may be {', '.join(_LIVE_SCHEMES)}."
            )
        return video.open_stream(scheme[0].lower() + name[scheme.end() :], hardware=hardware, live=live)
    path = Path(name)
    if not name or not os.path.exists(name):
        raise ClinferError(f"There is no file, folder or camera at '{without_password(name)}'.")
    if path.is_char_device():
        return video.open_camera(name, size, format, hardware=hardware)
    if bag.is_bag(path):
        return bag.open_bag(path, topic)
    if path.is_dir() or path.suffix.lower() in images.SUFFIXES - {".gif"}:
        return files.open_images(path)
    return video.open_file(name, hardware=hardware, live=bool(live))


def _looked_up(name: str) -> str:
    """Other users can read a command line. No message may quote what the variable or the file holds."""
    if os.path.exists(name):
        return name
    if variable := re.fullmatch(r"env:(\w+)", name):
        holder, text = f"The environment variable {variable[1]}", os.environ.get(variable[1])
        if text is None:
            raise ClinferError(f"{holder} is not set.")
    elif name.startswith("@") and "://" not in name:
        holder, text = f"The file '{name[1:]}'", read_text(Path(os.path.expanduser(name[1:])))
    else:
        return name
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    address = re.sub(r"""^(["'])(.*)\1$""", r"\2", lines[0]) if len(lines) == 1 else ""
    if not (_SCHEME.match(address) or os.path.exists(address)):
        raise ClinferError(
            f"{holder} should hold only one address, such as rtsp://user:password@camera/live."
        )
    return address
