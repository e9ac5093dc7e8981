"""Many frames: what to do with them, the threads and queues that keep the device busy, and the figures."""
