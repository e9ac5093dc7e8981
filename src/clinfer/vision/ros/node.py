"""The core that both versions of ROS share: images in, a Pipeline, decisions out."""

import contextlib
import importlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.threads import Threads
from clinfer.vision.frames.messages import frame_from_message, stamp_of
from clinfer.vision.postprocessing.detect import Detect
from clinfer.vision.power.adaptive import AdaptiveSession
from clinfer.vision.ros import messages
from clinfer.vision.ros.middleware import find_middleware
from clinfer.vision.sources.base import Item, Problem, Source
from clinfer.vision.streaming.pipeline import Pipeline
from clinfer.vision.streaming.statistics import Report


def run_node(
    session: InferenceSession | AdaptiveSession,
    *,
    image_topic: str = "image",
    output_topic: str = "detections",
    name: str = "clinfer",
    compressed: bool = False,
    as_json: bool = False,
    ros_arguments: Sequence[str] = (),
    **choices: Any,
) -> Report:
    """Serve until ROS shuts down. Call it on the main thread. `choices` are Pipeline's.

    Detections go out as vision_msgs/Detection2DArray where that is installed, unless `as_json`. All else
    goes out as JSON in a std_msgs/String. Either way it carries the header of its frame.
    """
    middleware, inbox = find_middleware(), _Inbox()
    sensor_msgs, std_msgs = _message_module("sensor_msgs"), _message_module("std_msgs")
    pipeline = Pipeline(
        session,
        Source(image_topic, inbox.read, is_live=True),
        on_problem=lambda topic, _, problem: ros.warn(f"{topic}: {problem.message}"),
        **choices,
    )
    vision_msgs = None
    if not as_json and isinstance(pipeline.postprocess, Detect):
        with contextlib.suppress(ClinferError):
            vision_msgs = _message_module("vision_msgs")
    kind = vision_msgs.Detection2DArray if vision_msgs else std_msgs.String

    def publish_all(publish: Callable[[Any], None]) -> None:
        for result in pipeline:
            if vision_msgs:
                publish(messages.as_detection_array(result, vision_msgs))
            else:
                publish(std_msgs.String(data=messages.as_json(result)))

    with contextlib.closing(middleware(name, ros_arguments)) as ros, Threads(1, "clinfer-ros") as thread:
        for subject, choice in (pipeline.chosen | {"output": kind.__name__}).items():
            ros.inform(f"{subject}: {choice}")
        work = thread.submit(publish_all, ros.publisher(output_topic, kind))
        try:
            ros.subscribe(
                image_topic, sensor_msgs.CompressedImage if compressed else sensor_msgs.Image, inbox.put
            )
            ros.spin(lambda: not work.done())
        finally:
            pipeline.stop()
        if work.exception() and ros.is_up():  # at shutdown, a last publish may fail
            work.result()
    return pipeline.report()


class _Inbox:
    """Holds the newest message, so that ROS's own thread is never kept waiting."""

    def __init__(self) -> None:
        self._newest: deque[Any] = deque(maxlen=1)
        self._has_news = threading.Event()

    def put(self, message: Any) -> None:
        self._newest.append(message)
        self._has_news.set()

    def read(self, stop: threading.Event) -> Iterator[Item | Problem]:
        while not stop.is_set():
            self._has_news.wait(0.1)
            self._has_news.clear()
            if not self._newest:
                continue
            message = self._newest.pop()
            seconds, nanoseconds = stamp_of(message.header)
            try:
                yield Item(frame_from_message(message), seconds + nanoseconds / 1e9, message.header)
            except ClinferError as error:
                yield Problem("corrupt", str(error))


def _message_module(package: str) -> Any:
    try:
        return importlib.import_module(f"{package}.msg")
    except ImportError as error:
        raise ClinferError(f"The ROS package {package} is not installed ({error}).") from error
