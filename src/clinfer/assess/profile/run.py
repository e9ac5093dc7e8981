"""The four ways to get a profile: start a program, attach to one, wrap a block, or read a file."""

import contextlib
import dataclasses
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from clinfer.assess.profile import agent_logs, files, launch, offload, pyspy, summary, timeline
from clinfer.assess.profile.agent import Agent, probe
from clinfer.assess.profile.launch import Ending
from clinfer.assess.profile.load import STARTUP_PATIENCE_SECONDS, Load
from clinfer.assess.profile.models import read_models
from clinfer.assess.profile.result import Profile, Requests
from clinfer.assess.profile.scout import Scout
from clinfer.assess.profile.spans import Recording
from clinfer.errors import ClinferError

SAMPLERS = ("auto", "py-spy", "in-process")
IN_PROCESS_RATE = 150
PYSPY_RATE = 25  # py-spy stops the program for milliseconds to unwind native frames
HIGHEST_RATE = 2000
LOAD_SECONDS = 10.0


def profile_program(
    arguments: Sequence[str],
    *,
    seconds: float | None = None,
    load: str | None = None,
    load_body: bytes | None = None,
    sampler: str = "auto",
    rate: int | None = None,
    device: str | None = "auto",
    python: str = sys.executable,
    stdout_to_stderr: bool = False,
) -> Profile:
    """Profile `python *arguments`: a script or `-m module`, with its own arguments.

    Offloading is judged on `device`; None leaves that out.
    """
    _check(seconds, rate)
    if sampler not in SAMPLERS:
        raise ClinferError(f"There is no sampler '{sampler}'. Choose from {', '.join(SAMPLERS)}.")
    if not arguments[0].startswith("-") and not Path(arguments[0]).exists():
        raise ClinferError(f"There is no script {arguments[0]}. For a module, write -m {arguments[0]}.")
    traffic = Load(load, load_body) if load else None
    with_pyspy = sampler == "py-spy" or (sampler == "auto" and pyspy.find_program() is not None)
    own_rate = 0 if sampler == "py-spy" else rate or IN_PROCESS_RATE
    with _scratch() as folder, contextlib.ExitStack() as running:
        environment = launch.agent_environment(folder, own_rate, traced=with_pyspy)
        program = launch.Program([python, *arguments], environment, stdout=2 if stdout_to_stderr else None)
        running.callback(program.stop)
        log = folder / f"{program.pid}.jsonl"
        launch.watch(program.ending, log.exists, patience=1.0)
        spy = pyspy.PySpy(program.pid, rate or PYSPY_RATE, folder) if sampler == "py-spy" else None
        scout = Scout(program, folder) if with_pyspy and not spy else None
        ending = _watch(scout.ending if scout else program.ending, seconds, traffic)
        stopped_at = time.monotonic()
        spy = scout.spy if scout else spy
        stacks = spy.finish() if spy else []
        running.close()

        if sampler == "py-spy":
            assert spy
            if not stacks and spy.complaint and ending.how in ("stopped", "interrupted", "finished"):
                raise ClinferError(
                    f"py-spy could not sample the program: {spy.complaint} Try --sampler auto."
                )
            recording = _from_pyspy(stacks, rate or PYSPY_RATE)
        elif not log.exists() and ending.how != "crashed":
            raise ClinferError(
                f"The sampler did not start in {python}. It needs CPython 3.11 or later on Linux. "
                "For other Pythons, use --sampler py-spy."
            )
        else:
            recording = _from_agent(folder, program.pid, pyspy.native_view(stacks))
            spans = tuple(span for span in recording.spans if (span.start or 0) < stopped_at)
            recording = dataclasses.replace(recording, spans=spans)
        command = arguments[: 2 if arguments[0] == "-m" else 1]  # any of its own arguments may be a secret
        return _conclude(recording, tuple(command), ending, traffic, folder, device)


def profile_process(
    pid: int,
    *,
    seconds: float | None = None,
    load: str | None = None,
    load_body: bytes | None = None,
    rate: int | None = None,
    device: str | None = "auto",
) -> Profile:
    """Profile a Python process that is already running, and leave it running."""
    _check(seconds, rate)
    if not Path(f"/proc/{pid}").exists():
        raise ClinferError(f"There is no process {pid}.")
    traffic = Load(load, load_body) if load else None
    with _scratch() as folder:
        libraries = probe.cuda_libraries(pid)
        spy = pyspy.PySpy(pid, rate or PYSPY_RATE, folder)
        ending = _watch(lambda: None if spy.running else Ending("finished"), seconds, traffic)
        stacks = spy.finish()
        if not stacks and spy.complaint:
            raise ClinferError(
                f"py-spy could not sample process {pid}: {spy.complaint} Attaching needs a Python process "
                "and the right to trace it (root, or SYS_PTRACE in a container). Starting the program with "
                "`clinfer profile script.py` needs no such right."
            )
        recording = _from_pyspy(stacks, rate or PYSPY_RATE)
        return _conclude(recording, ("--pid", str(pid)), ending, traffic, folder, device, libraries)


def profile_file(
    path: str | os.PathLike[str], *, rate: int | None = None, device: str | None = "auto"
) -> Profile:
    """Judge a file from cProfile or py-spy. py-spy's raw format doesn't keep its `rate`."""
    _check(None, rate)
    recording = files.read_recording(Path(path), rate or pyspy.PYSPY_DEFAULT_RATE)
    with _scratch() as folder:
        return _conclude(recording, (str(path),), Ending("read"), None, folder, device)


class Profiling:
    """What `profiling` gives. `profile` is there once the block has ended, even by an exception."""

    profile: Profile


@contextlib.contextmanager
def profiling(*, rate: int = IN_PROCESS_RATE, device: str | None = "auto") -> Iterator[Profiling]:
    """Profile a block of code, with the threads and Python processes that it starts."""
    _check(None, rate)
    outcome, ending = Profiling(), Ending("crashed")
    with _scratch() as folder:
        environment = launch.agent_environment(folder, rate, traced=False)
        earlier = {name: os.environ[name] for name in environment if name in os.environ}
        os.environ.update(environment)
        agent = Agent(str(folder), rate)
        try:
            yield outcome
            ending = Ending("finished")
        finally:
            agent.stop()
            for name in environment:
                os.environ.pop(name, None)
            os.environ.update(earlier)
            recording = _from_agent(folder, os.getpid(), {})
            outcome.profile = _conclude(recording, (), ending, None, folder, device)


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """It holds the user's real inputs, so a shell that waits on a pipe deletes it if we are killed."""
    with tempfile.TemporaryDirectory(prefix="clinfer-profile-", ignore_cleanup_errors=True) as folder:
        command = ["/bin/sh", "-c", 'trap "" TERM; read -r line; rm -rf -- "$0"', folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as sweeper:
            try:
                yield Path(folder)
            finally:
                sweeper.kill()  # a forked child may hold the pipe open


def _check(seconds: float | None, rate: int | None) -> None:
    if seconds is not None and not seconds > 0:
        raise ClinferError(f"--seconds must be more than 0, not {seconds:g}.")
    if rate is not None and not 1 <= rate <= HIGHEST_RATE:
        raise ClinferError(f"--rate must be from 1 to {HIGHEST_RATE} samples a second, not {rate}.")


def _watch(ending: Callable[[], Ending | None], seconds: float | None, traffic: Load | None) -> Ending:
    if traffic is None:
        return launch.watch(ending, patience=seconds)
    traffic.start()
    try:  # the time asked for starts with the first answer, after the server has loaded its model
        ready = launch.watch(ending, lambda: bool(traffic.latencies), patience=STARTUP_PATIENCE_SECONDS)
        if ready.how != "stopped" or not traffic.latencies:
            return ready
        return launch.watch(ending, patience=seconds or LOAD_SECONDS)
    finally:
        traffic.stop()


def _from_agent(folder: Path, pid: int, native: agent_logs.NativeView) -> Recording:
    on_gpu = any(model.on_gpu for model in read_models(folder))
    return agent_logs.read_samples(folder, pid, native, gpu_models=on_gpu)


def _from_pyspy(stacks: Sequence[pyspy.RawStack], rate: int) -> Recording:
    by_thread: dict[str, float] = {}
    for thread, _, count in stacks:
        by_thread[thread] = by_thread.get(thread, 0) + count
    return pyspy.to_recording(stacks, 1 / rate, round(max(by_thread.values(), default=0)), "py-spy")


def _conclude(
    recording: Recording,
    command: tuple[str, ...],
    ending: Ending,
    traffic: Load | None,
    folder: Path,
    device: str | None,
    libraries: Iterable[str] | None = None,
) -> Profile:
    wall = timeline.share_out(recording.spans, under_load=traffic is not None)
    profile = summary.summarise(recording, wall, command, ending)
    notes = [*profile.notes, *(traffic.notes() if traffic else ())]
    if ending.how == "crashed":
        notes.insert(0, f"The program {_describe_crash(ending.exit_code)}. This covers the time until then.")
    libraries = agent_logs.cuda_libraries(folder) if libraries is None else libraries
    profile = dataclasses.replace(
        profile,
        notes=tuple(notes),
        requests=_requests(traffic),
        cuda_libraries=None if libraries is None else tuple(sorted(libraries)),
    )
    if device is None:
        return profile
    return offload.add_offload(profile, wall.seconds, read_models(folder), device)


def _describe_crash(exit_code: int | None) -> str:
    if exit_code is None:
        return "raised an exception"
    if exit_code < 0:
        return f"crashed with signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"failed with exit status {exit_code}"


def _requests(traffic: Load | None) -> Requests | None:
    if traffic is None or not traffic.latencies:
        return None
    ordered = sorted(traffic.latencies)
    return Requests(len(ordered), 1e3 * statistics.median(ordered), 1e3 * ordered[int(0.95 * len(ordered))])
