import json
import marshal
import subprocess
import sys

import pytest

from clinfer import ClinferError
from clinfer.assess.profile import profile_file
from tests.assess.profile.programs import clinfer, write_script

MAIN = "thread (1): MainThread;<module> (/app/main.py:9)"
NUMPY = "numpy/_core/_multiarray_umath.cpython-311-x86_64-linux-gnu.so"
RAW = f"""\
{MAIN};infer (/app/main.py:3);sgemm_kernel_HASWELL (numpy.libs/libscipy_openblas64_.so) 200
{MAIN};infer (/app/main.py:4);Session.run (/site-packages/onnxruntime/x.py:9);0x7f (onnxruntime/x.so) 100
{MAIN};tiny (/app/main.py:5);array_add ({NUMPY});PyArray_NewFromDescr ({NUMPY}) 100
{MAIN};fetch (/app/main.py:6);sock_recv (/usr/lib/libpython3.11.so.1.0);recv (/usr/lib/libc.so.6) 100
{MAIN};wait (/app/main.py:7);cuStreamSynchronize (/usr/lib/libcuda.so.1) 50
{MAIN};_find_and_load (<frozen importlib._bootstrap>:1176) 70
thread (2): Idle;run (/app/main.py:8);PyThread_acquire_lock_timed (/usr/lib/libpython3.11.so.1.0) 620
"""


def read(tmp_path, content, **options):
    path = tmp_path / "saved"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return profile_file(path, device=None, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_native_frames_decide_the_split_and_gpu_waits_and_imports_are_apart(tmp_path, encoding):
    result = read(tmp_path, RAW.replace("\n", "\r\n").encode(encoding))
    assert (result.shares.numeric, result.shares.interpreter, result.shares.io) == pytest.approx(
        (0.6, 0.2, 0.2)
    )
    assert (result.gpu_wait_seconds, result.startup_seconds) == pytest.approx((0.5, 0.7))
    assert result.ceilings["numeric"] == pytest.approx(550 / 250)
    assert result.interpreter_causes["tiny_calls"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("beneath", "numeric"),
    [
        (["array_subscript", "array_boolean_subscript"], 1),
        (["array_where", "PyArray_Where"], 1),
        (["array_where", "PyArray_Where", "PyArray_FromAny"], 0),
    ],
)
def test_a_function_of_numpys_that_holds_its_own_loop_is_numeric(tmp_path, beneath, numeric):
    stack = ";".join([MAIN, *(f"{name} ({NUMPY})" for name in beneath)])
    assert read(tmp_path, f"{stack} 100").shares.numeric == numeric


@pytest.mark.parametrize(
    ("body", "verdict"), [("numpy.exp(x) * x", "offload"), ("[value * 2 for value in x]", "cython")]
)
def test_cprofiles_slow_function_without_a_loop_is_numeric_under_any_file_name(tmp_path, body, verdict):
    source, saved = tmp_path / "main.py", tmp_path / "timings"
    source.write_text(f"import numpy\ndef step(x):\n    return {body}")
    saved.write_bytes(marshal.dumps({(str(source), 2, "step"): (100, 100, 1.0, 1.0, {})}))
    assert json.loads(clinfer("profile", "--json", "--no-offload", saved).stdout)["verdict"] == verdict


def test_a_woken_thread_that_wants_the_gil_takes_no_time_from_the_one_that_works(tmp_path):
    python = "/usr/lib/libpython3.11.so.1.0"
    heartbeat = f"thread (2): Beat;beat (/app/main.py:8);time_sleep ({python});take_gil ({python}) 100"
    result = read(tmp_path, f"{MAIN};work (/app/main.py:3) 100\n{heartbeat}")
    assert [spot.function for spot in result.functions] == ["work"]


def test_a_program_that_mostly_waits_for_its_gpu_stays(tmp_path):
    result = read(tmp_path, RAW.replace("libcuda.so.1) 50", "libcuda.so.1) 5000"))
    assert result.verdict == "stay"
    assert "GPU" in result.reason


def test_a_command_line_with_semicolons_and_line_breaks_is_not_taken_for_frames(tmp_path):
    result = read(tmp_path, f'process 7:"python -c a; b (c.py:1)\nd";{MAIN} 100\n')
    assert [spot.file for spot in result.lines] == ["/app/main.py"]


def test_shortened_paths_and_pythons_own_source_files_are_recognised(tmp_path):
    decoding = "main (app.py:3);loads (json/__init__.py:346);scan_once_unicode (_json.c:1050) 300\n"
    sleeping = (
        "main (app.py:4);time_sleep (timemodule.c:370);__GI___clock_nanosleep (clock_nanosleep.c:48) 100"
    )
    result = read(tmp_path, decoding + sleeping)
    assert (result.verdict, result.shares.io, result.lines[0].file) == ("restructure", 0.25, "app.py")


def test_only_requests_count_in_a_servers_file(tmp_path):
    serving = f"{MAIN};serve_forever (/usr/lib/python3.11/socketserver.py:233)"
    idle = f"{serving};select (/usr/lib/python3.11/selectors.py:415);poll (/usr/lib/libc.so.6) 900\n"
    busy = (
        f"{serving};handle_one_request (/usr/lib/python3.11/http/server.py:420);do_GET (/app/main.py:3) 100\n"
    )
    result = read(tmp_path, idle + busy)
    assert (result.verdict, result.idle_seconds) == ("cython", pytest.approx(9))


def test_speedscope_without_native_frames_is_judged_by_the_source(tmp_path):
    source = tmp_path / "main.py"
    source.write_text("import time\nproduct = left @ right\ntime.sleep(1)\n")
    frames = [{"name": "<module>", "file": str(source), "line": line} for line in (2, 3)]
    thread = {"unit": "seconds", "samples": [[0]] * 75 + [[1]] * 25, "weights": [0.01] * 100}
    result = read(tmp_path, json.dumps({"shared": {"frames": frames}, "profiles": [thread]}))
    assert (result.shares.numeric, result.shares.io) == pytest.approx((0.75, 0.25))
    assert "--native" in result.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("import numpy\nrepeat(spin, 0.4)", "cython"),
        ("repeat(lambda: time.sleep(0.05), 0.4)", "fix-io"),
        (
            "import numpy\nones = numpy.ones((500, 500))\ndef step():\n    ones @ ones\nrepeat(step, 0.4)",
            "offload",
        ),
    ],
)
def test_a_real_cprofile_file_is_judged(tmp_path, body, verdict):
    saved = tmp_path / "saved.prof"
    subprocess.run([sys.executable, "-m", "cProfile", "-o", saved, write_script(tmp_path, body)], check=True)
    result = profile_file(saved, device=None)
    assert result.verdict == verdict
    assert max(vars(result.shares).values()) > 0.85


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no samples"),
        ("<svg>", "Flame graphs"),
        ("a (b.py:1) 3\nhello world", "line 2"),
        ('{"format": "other"}', "speedscope"),
        ('{"format": "clinfer-profile"}', "clinfer advise"),
        (b"\xfb\xa9\x03\x00", "cut short"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(ClinferError, match=message):
        read(tmp_path, content)
