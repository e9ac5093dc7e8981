"""A ROS node that publishes one picture until it is answered, and prints the answer. Argument: 1 or 2."""

import array
import importlib.util
import json
import sys
import time

from sensor_msgs.msg import Image
from std_msgs.msg import String

from tests.vision.models import scene

answers, kind = [], String
if importlib.util.find_spec("vision_msgs"):
    from vision_msgs.msg import Detection2DArray as kind

picture = Image(height=128, width=256, encoding="bgr8", step=768)
picture.header.frame_id = "lens"
pixels = scene(3)[..., ::-1].tobytes()
if sys.argv[1] == "1":
    import rospy

    rospy.init_node("camera", disable_signals=True)
    picture.data, picture.header.stamp = pixels, rospy.Time(12, 345)
    rospy.Subscriber("detections", kind, answers.append)
    publisher, wait = rospy.Publisher("front", Image, queue_size=1), time.sleep
else:
    import rclpy

    rclpy.init()
    node = rclpy.create_node("camera")
    picture.data, picture.header.stamp.sec, picture.header.stamp.nanosec = array.array("B", pixels), 12, 345
    node.create_subscription(kind, "detections", answers.append, 1)
    publisher = node.create_publisher(Image, "front", 1)

    def wait(seconds):
        rclpy.spin_once(node, timeout_sec=seconds)


while not answers:
    publisher.publish(picture)
    wait(0.2)
if kind is String:
    line = json.loads(answers[0].data)
    (found,) = line["detections"]
    print(
        json.dumps(
            [line["header"]["frame_id"], sum(found["box"][::2]) / 2, line["header"]["stamp"]["nanosec"]]
        )
    )
else:
    header, (found,) = answers[0].header, answers[0].detections
    centre = getattr(found.bbox.center, "position", found.bbox.center)
    print(
        json.dumps([header.frame_id, centre.x, getattr(header.stamp, "nanosec", None) or header.stamp.nsecs])
    )
