"""The little that differs between ROS 2 and ROS 1. Each takes ROS's own arguments, such as remappings."""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

from clinfer.errors import ClinferError

_QUEUE = 10
_BUFFER_BYTES = 1 << 26  # rospy lags behind if a frame doesn't fit its socket buffer


class Ros2:
    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self._rclpy = importlib.import_module("rclpy")
        self._rclpy.init(args=[name, *arguments])
        self._node = self._rclpy.create_node(name)
        self.inform, self.warn = self._node.get_logger().info, self._node.get_logger().warning

    def subscribe(self, topic: str, kind: type, callback: Callable[[Any], None]) -> None:
        # Best effort hears both reliable publishers and cameras that are not.
        qos = importlib.import_module("rclpy.qos")
        newest = qos.QoSProfile(depth=1, reliability=qos.ReliabilityPolicy.BEST_EFFORT)
        self._node.create_subscription(kind, topic, callback, newest)

    def publisher(self, topic: str, kind: type) -> Callable[[Any], None]:
        return self._node.create_publisher(kind, topic, _QUEUE).publish

    def spin(self, should_go_on: Callable[[], bool]) -> None:
        ended = importlib.import_module("rclpy.executors").ExternalShutdownException
        with contextlib.suppress(KeyboardInterrupt, ended):
            while self.is_up() and should_go_on():
                self._rclpy.spin_once(self._node, timeout_sec=0.2)

    def is_up(self) -> bool:
        return self._rclpy.ok()

    def close(self) -> None:
        self._node.destroy_node()
        self._rclpy.try_shutdown()


class Ros1:
    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self._rospy = importlib.import_module("rospy")
        self._rospy.init_node(name, argv=[name, *arguments])
        self.inform = lambda text: self._rospy.loginfo("%s", text)
        self.warn = lambda text: self._rospy.logwarn("%s", text)

    def subscribe(self, topic: str, kind: type, callback: Callable[[Any], None]) -> None:
        self._rospy.Subscriber(topic, kind, callback, queue_size=1, buff_size=_BUFFER_BYTES, tcp_nodelay=True)

    def publisher(self, topic: str, kind: type) -> Callable[[Any], None]:
        return self._rospy.Publisher(topic, kind, queue_size=_QUEUE).publish

    def spin(self, should_go_on: Callable[[], bool]) -> None:
        while self.is_up() and should_go_on():
            self._rospy.rostime.wallsleep(0.2)

    def is_up(self) -> bool:
        return not self._rospy.is_shutdown()

    def close(self) -> None:
        self._rospy.signal_shutdown("done")


def find_middleware() -> type[Ros2] | type[Ros1]:
    """The one that ROS_VERSION names, or else the newer of those installed."""
    kinds: dict[str, tuple[str, type[Ros2] | type[Ros1]]] = {"2": ("rclpy", Ros2), "1": ("rospy", Ros1)}
    for version, (module, kind) in kinds.items():
        if os.environ.get("ROS_VERSION", version) == version and importlib.util.find_spec(module):
            return kind
    raise ClinferError(
        "Python can import neither rclpy nor rospy (or not the one that ROS_VERSION names). Source your "
        "ROS installation's setup.bash, and use a virtual environment made with --system-site-packages."
    )
