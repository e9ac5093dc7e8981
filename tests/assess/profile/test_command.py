import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.assess.profile.programs import clinfer, free_port, write_script


def test_with_json_the_programs_output_goes_to_standard_error(tmp_path):
    write_script(tmp_path, "import sys\nprint('got', *sys.argv[1:])\nrepeat(spin)", "job.py")
    done = clinfer("profile", "--json", "-m", "job", "--seconds", "9", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert done.returncode == 0 and "got --seconds 9" in done.stderr.splitlines()
    assert set(result["shares"]) == {"numeric", "interpreter", "io"}
    assert sum(result["shares"].values()) == pytest.approx(1)


def test_a_last_json_is_ours_unless_the_script_knows_it(tmp_path):
    assert json.loads(clinfer("profile", write_script(tmp_path, ""), "--json").stdout)["exit_code"] == 0
    script = write_script(tmp_path, "import sys\nprint('mine' * ('--json' in sys.argv))")
    assert clinfer("profile", script, "--json").stdout.startswith("mine")


def test_an_option_of_ours_after_the_script_goes_to_it_with_a_note(tmp_path):
    script = write_script(tmp_path, "import sys\nprint('got', *sys.argv[1:])")
    done = clinfer("profile", script, "--seconds=3")
    assert done.stdout.startswith("got --seconds=3") and "--seconds follows the script" in done.stderr


def test_a_crash_is_reported_and_the_profile_is_still_printed_and_saved(tmp_path):
    script = write_script(tmp_path, "repeat(spin)\nraise SystemExit(3)")
    done = clinfer("profile", "--output", tmp_path / "saved.json", script)
    assert done.returncode == 1
    assert "exit status 3" in done.stderr
    assert "exit status 3" in done.stdout
    assert json.loads((tmp_path / "saved.json").read_text())["exit_code"] == 3


def test_no_report_holds_the_programs_arguments_or_the_loads_password(tmp_path):
    write_script(tmp_path, "")
    load = f"--load=http://me:secret@127.0.0.1:{free_port()}/secret?key=secret x"
    done = clinfer(
        "profile", "-o", "saved", "--html", "page", load, "program.py", "--key", "secret", cwd=tmp_path
    )
    saved, page = ((tmp_path / name).read_text() for name in ("saved", "page"))
    assert json.loads(saved)["command"] == ["program.py"] and "never answered" in page
    assert "secret" not in saved + page + done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_program_and_gives_the_profile(tmp_path, number):
    script = write_script(
        tmp_path, "import os\nrepeat(spin)\nprint(os.getpid(), flush=True)\nrepeat(spin, 60)"
    )
    command = [sys.executable, "-m", "clinfer", "profile", "--json", script]

    def hear_it():  # a shell's background job may ignore it
        signal.signal(number, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, preexec_fn=hear_it, **pipes) as profiler:
        program = int(profiler.stderr.readline())
        profiler.send_signal(number)
        result = json.loads(profiler.communicate(timeout=50)[0])
    assert (result["ending"], profiler.returncode) == ("interrupted", 0)
    assert result["seconds"] > 0
    assert not Path(f"/proc/{program}").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Give one thing"), (["missing.py"], "no script"), (["missing.prof"], "No such file")],
)
def test_a_mistake_is_one_message(arguments, message):
    done = clinfer("profile", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


@pytest.mark.slow
def test_the_worked_examples_get_their_verdicts_and_keep_their_answers():
    """The script's exit status also judges the speed-ups, which takes an idle machine."""
    pytest.importorskip("Cython")
    examples = Path(__file__).parents[3] / "examples" / "porting" / "run.py"
    done = subprocess.run([sys.executable, examples], capture_output=True, text=True)
    for verdict in ("io_bound: fix-io", "interpreter_bound: cython", "compute_bound: offload"):
        assert verdict in done.stdout, done.stdout + done.stderr
    assert done.stdout.count("same answers") == 3, done.stdout + done.stderr
