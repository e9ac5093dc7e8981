"""Find drivers, describe a device, build and cache programs, allocate and launch."""

import sys

# A program that uses pyopencl itself expects it to list every platform, not only the one that we open.
CALLER_USES_PYOPENCL = "pyopencl" in sys.modules
