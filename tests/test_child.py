import math
import os
import time

import pytest

from clinfer.child import Child, Crashed, Isolated, TimedOut
from clinfer.models.bundle_file import DamagedBundle
from tests.device.rig import run_python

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


def test_a_fork_while_a_child_starts_takes_none_of_its_pipes():
    code = """
        import os, subprocess, threading, time
        from clinfer.child import Child, Crashed
        has_pipes, start = threading.Event(), subprocess.Popen

        def start_slowly(*given, **options):
            has_pipes.set()
            time.sleep(0.3)
            return start(*given, **options)

        subprocess.Popen = start_slowly

        def watch_a_crash():
            try:
                Child().call(os._exit, 3, seconds=10)
            except Crashed as error:
                print(error)

        (thread := threading.Thread(target=watch_a_crash)).start()
        has_pipes.wait()
        if not (fork := os.fork()):
            time.sleep(60)
        thread.join()
        os.kill(fork, 9)
    """
    assert run_python(code) == "crashed (exit status 3)"


def test_a_kept_object_outlives_an_error():
    with Child() as child:
        child.call(list, "ab", keep=True)
        with pytest.raises(Crashed, match="raised IndexError"):
            child.call("pop", 5)
        assert child.call("pop") == "b"


def test_an_error_arrives_with_its_type_and_its_words():
    code = "from clinfer.models.bundle_file import DamagedBundle; raise DamagedBundle('a', 'cut')"
    with Child() as child, pytest.raises(DamagedBundle) as caught:
        child.call(exec, code)
    assert str(caught.value) == str(DamagedBundle("a", "cut"))


def test_a_quiet_child_keeps_only_its_last_words(capfd):
    with Child(quiet=True) as child:
        child.call(os.write, 1, b"x" * 1_000_000)
        child.call(os.write, 2, b"the end")
    assert bytes(child.printed) == b"x" * 393 + b"the end" and capfd.readouterr() == ("", "")


def test_a_probes_child_loads_neither_numpy_nor_pyopencl():
    with Child() as child:
        child.call(exec, "import clinfer.device.probe.process, clinfer.device.probe.child")
        assert not {"numpy", "pyopencl"} & child.call(eval, "set(__import__('sys').modules)")
