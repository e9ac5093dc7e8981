"""A node for ROS 2 and ROS 1: `python -m clinfer.vision.ros MODEL`."""
