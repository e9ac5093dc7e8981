"""Recorded ROS 1 and ROS 2 bags, through `rosbags`, which needs no ROS."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError, import_extra
from clinfer.vision.frames.messages import frame_from_message, stamp_of
from clinfer.vision.sources.base import Item, Problem, Source

_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")


def is_bag(path: Path) -> bool:
    return (path / "metadata.yaml").is_file() or path.suffix in (".bag", ".mcap", ".db3")


def open_bag(path: Path, topic: str | None) -> Source:
    with _reading(path) as reader:
        topics = sorted({link.topic for link in reader.connections if link.msgtype in _IMAGE_TYPES})
    if not topics:
        raise ClinferError(f"The bag '{path}' holds no Image or CompressedImage messages.")
    if topic not in topics and (topic is not None or len(topics) > 1):
        raise ClinferError(f"The bag '{path}' has images on {', '.join(topics)}. Choose one with --topic.")
    chosen = topic or topics[0]

    def read(stop: threading.Event) -> Iterator[Item | Problem]:
        with _reading(path) as reader:
            links = [
                link for link in reader.connections if link.topic == chosen and link.msgtype in _IMAGE_TYPES
            ]
            for link, recorded, data in reader.messages(links):
                try:
                    message = reader.deserialize(data, link.msgtype)
                    seconds, nanoseconds = stamp_of(message.header)
                    time = seconds + nanoseconds / 1e9 or recorded / 1e9
                    yield Item(frame_from_message(message), time, message.header.frame_id)
                except Exception as error:  # a damaged message can fail in any way
                    yield Problem("corrupt", str(error) or type(error).__name__)

    return Source(f"{path}:{chosen}", read, recording=f"{path.resolve()}:{chosen}")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Any]:
    readers, types = import_extra("rosbags.highlevel", "vision"), import_extra("rosbags.typesys", "vision")
    try:
        # Older ROS 2 bags don't describe their own message types.
        with readers.AnyReader([path], default_typestore=types.get_typestore(types.Stores.LATEST)) as reader:
            yield reader
    except Exception as error:  # rosbags' own errors, and those of its storage libraries
        raise ClinferError(f"Can't read the bag '{path}': {error}") from error
