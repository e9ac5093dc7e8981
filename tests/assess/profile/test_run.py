import os
import shutil
import subprocess
import sys
import time

import pytest

from clinfer import ClinferError
from clinfer.assess.profile import profile_process, profile_program, profiling, pyspy
from tests.assess.profile.programs import free_port, line_of, write_script

needs_pyspy = pytest.mark.skipif(pyspy.find_program() is None, reason="py-spy is not installed")
PRODUCT = """
import numpy
matrix = numpy.ones((700, 700))
def multiply():
    return matrix @ matrix
repeat(multiply)
"""


def profile(folder, body, *arguments, **options):
    return profile_program([write_script(folder, body), *arguments], **{"device": None} | options)


@pytest.mark.slow
def test_an_operator_counts_as_numeric_on_its_own_line(tmp_path):
    result = profile(tmp_path, PRODUCT)
    assert result.verdict == "offload"
    assert result.shares.numeric > 0.85
    assert result.lines[0].line == line_of(result.command[0], "matrix @ matrix")
    assert result.functions[0].function == "multiply"
    assert result.startup_seconds > 0


@pytest.mark.slow
def test_a_python_loop_gets_cython_with_its_function_named(tmp_path):
    result = profile(tmp_path, "repeat(spin)")
    assert result.verdict == "cython"
    assert [spot.function for spot in result.compile] == ["spin"]
    assert result.interpreter_causes["own_arithmetic"] > 0.85


@pytest.mark.slow
def test_a_loop_over_array_elements_gets_cython(tmp_path):
    body = """
    import numpy
    def largest(values):
        top = 0.0
        for row in range(300):
            for column in range(300):
                if values[row, column] > top:
                    top = values[row, column]
    repeat(lambda: largest(numpy.zeros((300, 300))))
    """
    assert profile(tmp_path, body).interpreter_causes["own_arithmetic"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("step", ["vector * vector + vector", "numpy.dot(vector, vector)", "vector.sum()"])
def test_a_loop_over_tiny_arrays_is_interpreter_time_that_cython_cannot_help(tmp_path, step):
    body = f"""
    import numpy
    def tiny(vector=numpy.ones(4)):
        for _ in range(5000):
            {step}
    repeat(tiny)
    """
    result = profile(tmp_path, body)
    assert result.shares.interpreter > 0.85
    assert result.verdict == "restructure"


@pytest.mark.slow
def test_turning_arrays_into_lists_and_back_is_no_work_for_a_device(tmp_path):
    body = "import numpy\nvalues = numpy.ones(300_000)\nrepeat(lambda: numpy.array(values.tolist()))"
    assert profile(tmp_path, body).verdict == "restructure"


@pytest.mark.slow
def test_time_in_others_code_gets_restructure_and_is_charged_to_the_calling_line(tmp_path):
    body = """
    import copy
    nested = [{"key": [number]} for number in range(2000)]
    repeat(lambda: copy.deepcopy(nested))
    """
    result = profile(tmp_path, body)
    assert result.verdict == "restructure"
    assert result.lines[0].line == line_of(result.command[0], "deepcopy")


@pytest.mark.slow
def test_compression_is_library_work_that_no_device_takes(tmp_path):
    result = profile(
        tmp_path, "import os, zlib\ndata = os.urandom(1 << 20)\nrepeat(lambda: zlib.compress(data))"
    )
    assert result.shares.numeric > 0.85
    assert result.verdict == "stay"


WAITS = {
    "sleep": "repeat(lambda: time.sleep(0.05))",
    "cached file": """
        import pathlib
        path = pathlib.Path(__file__).with_name("data")
        path.write_bytes(bytes(8 << 20))
        repeat(path.read_bytes)
    """,
    "asyncio": """
        import asyncio
        async def fetch():
            await asyncio.sleep(0.7)
        async def main():
            await asyncio.gather(fetch(), fetch())
        asyncio.run(main())
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("wait", WAITS)
def test_waiting_gets_fix_io_and_is_charged_to_the_users_code(tmp_path, wait):
    result = profile(tmp_path, WAITS[wait])
    assert result.shares.io > 0.85
    assert result.verdict == "fix-io"
    assert (
        result.functions[0].function
        == {"sleep": "<lambda>", "cached file": "repeat", "asyncio": "fetch"}[wait]
    )


ELSEWHERE = {
    "threads": """
        import threading
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        workers = [threading.Thread(target=repeat, args=(spin,)) for _ in range(2)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
    """,
    **{
        method: f"""
        import multiprocessing
        if __name__ == "__main__":
            child = multiprocessing.get_context("{method}").Process(target=repeat, args=(spin, 1.2))
            child.start()
            child.join()
        """
        for method in ("fork", "spawn")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("place", ELSEWHERE)
def test_waiting_for_a_worker_counts_as_what_the_worker_does(tmp_path, place):
    result = profile(tmp_path, ELSEWHERE[place])
    assert (result.verdict, result.functions[0].function) == ("cython", "spin")


@pytest.mark.slow
def test_slow_imports_are_counted_apart(tmp_path):
    (tmp_path / "heavy.py").write_text("import time\ntime.sleep(1)")
    result = profile(tmp_path, "import heavy\nrepeat(spin, 0.5)")
    assert result.startup_seconds > 0.9
    assert result.shares.io < 0.1


SERVERS = {
    "http.server": """
        import http.server, sys
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                WORK
                self.send_response(200)
                self.end_headers()
        http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
    """,
    "uvicorn": """
        import asyncio, sys, uvicorn
        from starlette.applications import Starlette
        from starlette.responses import Response
        from starlette.routing import Route
        KIND handle(request):
            WORK
            return Response()
        uvicorn.run(Starlette(routes=[Route("/", handle)]), port=int(sys.argv[1]), log_level="error")
    """,
    "socket": """
        import socket, sys
        listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
        while True:
            with listener.accept()[0] as connection:
                connection.recv(4096)
                WORK
                connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "kind", "work", "verdict"),
    [
        ("uvicorn", "def", "spin(500_000)", "cython"),
        ("uvicorn", "async def", "await asyncio.sleep(0.05)", "fix-io"),
        ("socket", "", "time.sleep(0.05)", "fix-io"),
    ],
)
def test_a_server_under_load_is_judged_by_its_handler(tmp_path, server, kind, work, verdict):
    pytest.importorskip(server)
    port = free_port()
    body = SERVERS[server].replace("KIND", kind).replace("WORK", work)
    result = profile(tmp_path, body, str(port), load=f"http://127.0.0.1:{port}/", seconds=1.5)
    assert (result.verdict, result.ending, result.server) == (verdict, "stopped", True)
    assert result.requests.count > 0


@pytest.mark.slow
def test_a_mostly_idle_server_with_a_hot_handler_is_interpreter_bound(tmp_path):
    client = """
        import http.server, os, sys, threading, urllib.request
        def call():
            for _ in range(3):
                time.sleep(1.3)
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{sys.argv[1]}")
            os._exit(0)
        threading.Thread(target=call, daemon=True).start()
    """
    body = client + SERVERS["http.server"].replace("WORK", "repeat(lambda: spin(9999), 0.25)")
    result = profile(tmp_path, body, str(free_port()), seconds=60)
    assert result.verdict == "cython"
    assert result.idle_seconds > 2 * result.seconds


@pytest.mark.slow
def test_a_server_without_requests_is_told_to_get_some(tmp_path):
    ending = "\n        import http.server, os, threading\n        threading.Timer(1, os._exit, [0]).start()"
    result = profile(tmp_path, ending + SERVERS["http.server"].replace("WORK", "pass"), str(free_port()))
    assert result.verdict is None
    assert "--load" in result.reason


@pytest.mark.slow
def test_a_run_too_short_to_judge_says_so(tmp_path):
    result = profile(tmp_path, "print('done')")
    assert result.verdict is None
    assert result.reason.startswith("Too short to judge")


@pytest.mark.slow
def test_one_long_call_that_keeps_the_gil_is_long_enough_to_judge(tmp_path):
    assert profile(tmp_path, "time.sleep(0.13)\nsum(range(50_000_000))\ntime.sleep(0.05)").verdict in (
        "cython",
        "restructure",
    )


@pytest.mark.slow
def test_what_was_gathered_survives_a_segmentation_fault(tmp_path):
    result = profile(tmp_path, "import os, signal\nrepeat(spin)\nos.kill(os.getpid(), signal.SIGSEGV)")
    assert (result.ending, result.verdict) == ("crashed", "cython")
    assert "Segmentation fault" in result.notes[0]


def test_the_program_sees_its_own_arguments_threads_and_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MARK = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    body = """
    import sitecustomize, sys, threading
    assert sys.argv[1:] == ["--json", "a b"] and __name__ == "__main__"
    assert sitecustomize.MARK and threading.active_count() == 1
    """
    assert profile(tmp_path, body, "--json", "a b").exit_code == 0


@pytest.mark.slow
def test_without_pyspy_the_in_process_sampler_works_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(pyspy, "find_program", lambda: None)
    result = profile(tmp_path, PRODUCT)
    assert (result.sampler, result.verdict) == ("in-process", "offload")


@pytest.mark.slow
@needs_pyspy
def test_pyspy_joins_in_to_explain_an_unknown_extension_that_keeps_the_gil(tmp_path):
    compiler = shutil.which("cc") or pytest.skip("there is no C compiler")
    source = "void crunch(void) { volatile double x = 1; for (int i = 0; i < 20000000; i++) x *= 1.0000001; }"
    subprocess.run(
        [compiler, "-shared", "-o", tmp_path / "crunch.so", "-xc", "-"], input=source.encode(), check=True
    )
    body = (
        f"import ctypes\nlibrary = ctypes.PyDLL('{tmp_path}/crunch.so')\nrepeat(lambda: library.crunch(), 5)"
    )
    result = profile(tmp_path, body)
    assert (result.sampler, result.verdict) == ("in-process + py-spy", "offload")


@pytest.mark.slow
@needs_pyspy
@pytest.mark.parametrize(("body", "verdict"), [(PRODUCT, "offload"), ("repeat(spin)", "cython")])
def test_a_running_process_is_sampled_and_left_running(tmp_path, body, verdict):
    script = write_script(tmp_path, body.replace("repeat(", "print(flush=True)\nwhile True: repeat("))
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            try:
                result = profile_process(process.pid, seconds=2.5, rate=50, device=None)
            except ClinferError as error:
                if "Permission" not in str(error):
                    raise
                pytest.skip("this user may not trace other processes")
            assert process.poll() is None
        finally:
            process.kill()
    assert (result.verdict, result.sampler) == (verdict, "py-spy")


@pytest.mark.slow
def test_a_block_is_profiled_even_if_it_raises_and_leaves_nothing_behind():
    before = dict(os.environ), sys.getswitchinterval(), list(sys.meta_path)
    with pytest.raises(KeyError), profiling(device=None) as block:
        time.sleep(0.6)
        raise KeyError
    assert (block.profile.verdict, block.profile.ending) == ("fix-io", "crashed")
    assert (dict(os.environ), pytest.approx(sys.getswitchinterval(), abs=2e-6), sys.meta_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "--seconds"),
        ({"rate": 10**6}, "--rate"),
        ({"load": "8000"}, "URL"),
        ({"sampler": "x"}, "auto"),
    ],
)
def test_bad_options_are_refused_before_the_program_starts(tmp_path, options, message):
    with pytest.raises(ClinferError, match=message):
        profile(tmp_path, "open(__file__ + '.ran', 'w')", **options)
    assert not list(tmp_path.glob("*.ran"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["numpy", "numpy, tiny arrays", "files", "sockets"])
def test_each_share_is_within_seven_points_of_the_programs_own_timers(name):
    from benchmarks import profiler

    assert profiler.share_error(name, seconds=5, sampler="auto") <= profiler.LARGEST_ERROR


def test_an_installed_command_is_charged_to_its_packages_functions(tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    body = """
    import copy
    def tidy():
        repeat(lambda: copy.deepcopy([[0]] * 10_000), 0.6)
    def main():
        repeat(spin, 0.6)
        tidy()
    """
    write_script(packages, body, "tool.py")
    (tmp_path / "tool").write_text("import sys\nfrom tool import main\nsys.exit(main())\n")
    monkeypatch.setenv("PYTHONPATH", str(packages))
    result = profile_program([str(tmp_path / "tool")], device=None)
    assert {spot.function for spot in result.functions[:2]} == {"spin", "tidy"}


@pytest.mark.parametrize(
    ("loaded", "expected"),
    [([], ()), (["libnccl.so.2"], ()), (["libcuda.so.1", "libnvinfer.so.10"], ("cuda", "tensorrt"))],
)
def test_the_profile_says_which_of_cudas_libraries_the_run_loaded(tmp_path, loaded, expected):
    for name in loaded:
        (tmp_path / name).write_text("a stand-in")
    body = f"""
    import mmap, os
    files = [open(os.path.join({str(tmp_path)!r}, name)) for name in {loaded}]
    mapped = [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) for file in files]
    """
    assert profile_program([write_script(tmp_path, body)], device=None).cuda_libraries == expected
