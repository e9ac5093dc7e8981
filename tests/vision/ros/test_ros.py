import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from clinfer.vision import Pipeline
from clinfer.vision.frames.messages import frame_from_message
from clinfer.vision.ros import messages, node
from tests.vision.models import cell_detector, scene

HEADER = SimpleNamespace(stamp=SimpleNamespace(sec=12, nanosec=345), frame_id="lens")


def image(pixels, encoding, is_bigendian=0):
    sizes = {"height": len(pixels), "width": pixels.shape[1], "step": pixels[0].nbytes}
    return SimpleNamespace(
        header=HEADER, encoding=encoding, is_bigendian=is_bigendian, data=pixels.tobytes(), **sizes
    )


@pytest.mark.parametrize("order", ["<", ">"])
def test_sixteen_bit_images_keep_their_high_bytes(order):
    frame = frame_from_message(image(np.array([[0x1234, 0xAB01]], f"{order}u2"), "mono16", order == ">"))
    assert frame.planes[0].tolist() == [[0x12, 0xAB]]


@pytest.mark.parametrize("release", ["noetic", "humble"])
def test_detections_fill_the_fields_of_each_release_of_vision_msgs(detector, release):
    is_old, Fields = release == "noetic", SimpleNamespace
    vision_msgs = Fields(
        Detection2DArray=lambda: Fields(detections=[]),
        Detection2D=lambda: Fields(
            results=[], bbox=Fields(center=Fields() if is_old else Fields(position=Fields()))
        ),
        ObjectHypothesisWithPose=lambda: Fields(id=0) if is_old else Fields(hypothesis=Fields()),
    )
    (result,) = Pipeline(detector, [scene(3, colour=1)])
    (found,) = messages.as_detection_array(result, vision_msgs).detections
    centre = Fields(x=112, y=48)
    assert found.bbox == Fields(center=centre if is_old else Fields(position=centre), size_x=32, size_y=32)
    assert found.results == [
        Fields(id=1, score=1) if is_old else Fields(hypothesis=Fields(class_id="green", score=1))
    ]


def test_the_core_answers_with_the_frames_header_and_outlives_a_bad_message(detector, monkeypatch):
    said, warned, published = [], [], []

    class Middleware:
        inform, warn = said.append, warned.append

        def __init__(self, name, arguments):
            self.close, self.is_up = lambda: None, lambda: True

        def publisher(self, topic, kind):
            return published.append

        def subscribe(self, topic, kind, callback):
            self.deliver = callback

        def spin(self, should_go_on):
            for encoding, answers in ("32FC1", warned), ("rgb8", published):
                self.deliver(image(scene(3), encoding))
                while should_go_on() and not answers:
                    time.sleep(0.01)

    monkeypatch.setattr(node, "find_middleware", lambda: Middleware)
    monkeypatch.setattr(
        node, "_message_module", lambda _: SimpleNamespace(String=SimpleNamespace, Image=None)
    )
    report = node.run_node(detector, as_json=True)
    line = json.loads(published[0].data)
    assert line["header"] == {"stamp": {"sec": 12, "nanosec": 345}, "frame_id": "lens"}
    assert line["detections"][0]["box"] == [96, 32, 128, 64]
    assert "encoding '32FC1'" in warned[0] and any("yolov8" in text for text in said)
    assert (report.frames, report.corrupt) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "module"), [("1", "rospy"), ("2", "rclpy")])
def test_the_node_works_over_real_middleware(tmp_path, version, module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    onnx.save(cell_detector(), model := tmp_path / "cells.onnx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {
        "ROS_VERSION": version,
        "ROS_HOME": str(tmp_path),
        "ROS_IP": "127.0.0.1",
        "ROS_MASTER_URI": f"http://127.0.0.1:{port}",
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
        "ROS_LOCALHOST_ONLY": "1",
    }
    with contextlib.ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, env=environment, **options))
            stack.callback(process.kill)
            return process

        if version == "1":
            start("rosmaster", "--core", "-p", str(port))
        remapping = ["image:=front"] if version == "1" else ["--ros-args", "-r", "image:=front"]
        command = sys.executable, "-m", "clinfer.vision.ros", model, "--device", "cpu", *remapping
        ours = start(*command, stderr=subprocess.PIPE, text=True)
        root = Path(__file__).parents[3]
        camera = start(
            sys.executable, "-m", "tests.vision.ros.ros_camera", version, stdout=subprocess.PIPE, cwd=root
        )
        assert json.loads(camera.communicate(timeout=240)[0].splitlines()[-1]) == ["lens", 112, 345]
        ours.send_signal(signal.SIGINT)
        errors = ours.communicate(timeout=60)[1]
        assert ours.returncode == 0 and "Traceback" not in errors, errors
