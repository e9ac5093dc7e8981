import math
import os
import time

import pytest

from clinfer.child import Crashed, Isolated, TimedOut

PATIENCE = 120


def test_one_child_serves_until_it_fails_and_then_another():
    with Isolated() as child:
        first = child.call(os.getpid, seconds=PATIENCE)
        assert first == child.call(os.getpid, seconds=PATIENCE) != os.getpid()
        with pytest.raises(TimedOut):
            child.call(time.sleep, 600, seconds=0.1)
        with pytest.raises(Crashed, match="exit status 3"):
            child.call(os._exit, 3, seconds=PATIENCE)
        with pytest.raises(Crashed, match="ValueError"):
            child.call(math.sqrt, -1, seconds=PATIENCE)
        last = child.call(os.getpid, seconds=PATIENCE)
    for ended in (first, last):
        assert not os.path.exists(f"/proc/{ended}")
