"""`python -m clinfer.vision.ros MODEL`"""

import argparse
import sys

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.vision.ros.middleware import find_middleware
from clinfer.vision.ros.node import run_node


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m clinfer.vision.ros",
        description="Subscribe to images and publish a model's decisions. ROS's own arguments are passed on.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("model")
    add("--image-topic", help="default: image")
    add("--output-topic", help="default: detections")
    add("--name", help="the node's; default: clinfer")
    add("--compressed", action="store_true", help="the topic has CompressedImage messages")
    add(
        "--json", dest="as_json", action="store_true", help="publish JSON even where vision_msgs is installed"
    )
    add("--device", default="auto")
    add("--precision")
    for name in "task", "layout", "labels", "config", "preset", "activation", "fit":
        add(f"--{name}", help="as for `clinfer stream`")
    for name in "threshold", "iou", "fps", "scale":
        add(f"--{name}", type=float, help="as for `clinfer stream`")
    for name in "mean", "std":
        add(f"--{name}", type=numbers, help="one number, or three with commas")
    add("--classes", type=lambda text: [name.strip() for name in text.split(",")], help="labels or numbers")
    words = sys.argv[1:]
    end = words.index("--ros-args") if "--ros-args" in words else len(words)
    options = vars(parser.parse_args([word for word in words[:end] if ":=" not in word]))
    for_ros = [word for word in words[:end] if ":=" in word] + words[end:]
    try:
        find_middleware()  # before the wait for the model
        opening = {name: options.pop(name) for name in ("model", "device", "precision")}
        run_node(InferenceSession(**opening, wait="sleep"), ros_arguments=for_ros, **options)
    except ClinferError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
