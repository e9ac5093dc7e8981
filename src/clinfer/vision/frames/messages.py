"""ROS images as frames. It goes by their fields, and imports no ROS."""

import io
from typing import Any

import numpy as np

from clinfer.errors import ClinferError
from clinfer.vision.frames.frame import Frame
from clinfer.vision.frames.images import read_image

_ENCODINGS = {
    "rgb8": "rgb",
    "bgr8": "bgr",
    "8UC3": "bgr",
    "rgba8": "rgba",
    "bgra8": "bgra",
    "8UC4": "bgra",
    "mono8": "grey",
    "8UC1": "grey",
    "yuv422": "uyvy",
    "uyvy": "uyvy",
    "yuv422_yuy2": "yuyv",
    "yuyv": "yuyv",
    "nv12": "nv12",
    "nv21": "nv21",
}
_WIDE_ENCODINGS = {"mono16": "grey", "rgb16": "rgb", "bgr16": "bgr", "rgba16": "rgba", "bgra16": "bgra"}


def frame_from_message(message: Any) -> Frame:
    """A sensor_msgs Image or CompressedImage."""
    data = np.frombuffer(message.data, np.uint8)
    if not hasattr(message, "encoding"):
        pixels = read_image(io.BytesIO(data.tobytes()), "in a CompressedImage")
        return Frame(pixels, "grey" if pixels.ndim == 2 else "rgb")
    size, step = (message.height, message.width), message.step
    if message.encoding in _WIDE_ENCODINGS:
        high_bytes = data[int(not message.is_bigendian) :: 2]
        return Frame(high_bytes, _WIDE_ENCODINGS[message.encoding], size=size, stride=step // 2 or None)
    if message.encoding not in _ENCODINGS:
        known = ", ".join([*_ENCODINGS, *_WIDE_ENCODINGS])
        raise ClinferError(f"An Image has the encoding {message.encoding!r}. Convert it to one of {known}.")
    return Frame(data, _ENCODINGS[message.encoding], size=size, stride=step or None)


def stamp_of(header: Any) -> tuple[int, int]:
    stamp = header.stamp
    return (stamp.sec, stamp.nanosec) if hasattr(stamp, "sec") else (stamp.secs, stamp.nsecs)
