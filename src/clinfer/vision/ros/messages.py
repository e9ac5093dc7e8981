"""Decisions as ROS messages. It imports no ROS."""

import json
from typing import Any

from clinfer.vision.frames.messages import stamp_of
from clinfer.vision.postprocessing.results import Result


def as_json(result: Result) -> str:
    """For a std_msgs String, which has no header of its own."""
    header = result.origin
    seconds, nanoseconds = stamp_of(header)
    fields = {"stamp": {"sec": seconds, "nanosec": nanoseconds}, "frame_id": header.frame_id}
    if hasattr(header, "seq"):
        fields["seq"] = header.seq
    return json.dumps({"header": fields, **result.to_json()})


def as_detection_array(result: Result, vision_msgs: Any) -> Any:
    """`vision_msgs` is the module vision_msgs.msg, whose fields have changed between releases."""
    array, found = vision_msgs.Detection2DArray(), result.decision
    array.header = result.origin
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.classes.tolist(), found.labels, strict=True)
    for (left, top, right, bottom), score, number, label in rows:
        detection, guess = vision_msgs.Detection2D(), vision_msgs.ObjectHypothesisWithPose()
        detection.header = result.origin
        centre = getattr(detection.bbox.center, "position", detection.bbox.center)
        centre.x, centre.y = (left + right) / 2, (top + bottom) / 2
        detection.bbox.size_x, detection.bbox.size_y = right - left, bottom - top
        if hasattr(guess, "hypothesis"):
            guess.hypothesis.class_id, guess.hypothesis.score = label, score
        else:
            guess.id, guess.score = label if isinstance(guess.id, str) else number, score
        detection.results.append(guess)
        array.detections.append(detection)
    return array
