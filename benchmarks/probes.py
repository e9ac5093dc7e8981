"""Measurements of clinfer that are not the time of a repeated call."""

import compileall
import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import clinfer
from benchmarks.catalog import MODELS
from benchmarks.contenders import Contender, Runner, Settings
from benchmarks.engines import open_session
from benchmarks.files import model_path

_START = """
import sys, time
import numpy as np

engine, model, device, folder, runs = sys.argv[1:]
if engine == "onnxruntime":
    import onnxruntime
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
else:
    import clinfer
    session = clinfer.InferenceSession(model, device=device, fallback="error")
feeds = dict(np.load(folder + "/inputs.npz"))
outputs = session.run(None, feeds)
first = time.monotonic()
for _ in range(1, int(runs)):
    session.run(None, feeds)
print(first, time.monotonic())
np.savez(folder + "/outputs.npz", *outputs)
if int(runs) > 1 and engine == "clinfer":
    session.warm_up()
"""
_BARE = """
import sys, time
from clinfer.device.discovery import select_device  # first, or every other driver would be loaded too
import pyopencl as cl

device = select_device(sys.argv[1])
if sys.argv[2] == "build":
    queue = cl.CommandQueue(context := cl.Context([device.handle]))
    program = cl.Program(context, "kernel void fill(global int *out) { out[0] = 1; }").build(cache_dir=False)
    program.fill(queue, (1,), None, cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)).wait()
time.sleep(0.2)
"""
_GPU_START = """
import sys, time
import numpy as np
import clinfer

model, device, folder = sys.argv[1:]
feeds, began = dict(np.load(folder + "/inputs.npz")), time.monotonic()
session = clinfer.InferenceSession(model, device=device, precision="fp16", fallback="error")
outputs = session.run(None, feeds)
first = time.monotonic()
session.warm_up()
print(first - began, time.monotonic() - began)
np.savez(folder + "/outputs.npz", *outputs)
"""
_LONG_JOB, _STARTS = 200, 5
_NEW_SHAPES = 100
_SESSIONS = 9  # to each of which every shape is new


def empty_caches(folder: Path) -> dict[str, str]:
    """An environment for clinfer's, and the drivers' own."""
    return {name: str(folder / name) for name in ("CLINFER_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")}


def _times_of(script: str, cache: Path, *arguments: object) -> list[float]:
    command = [sys.executable, "-c", script, *map(str, arguments)]
    child = subprocess.run(command, env=os.environ | empty_caches(cache), capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(child.stderr[-2000:])
    return [*map(float, child.stdout.split()[-2:])]


def _peak_bytes(work: Callable[[], object]) -> int:
    """Of the processes that it starts, together. A page that several share counts once."""

    def held(pid: str, parents: tuple[str, ...] = ()) -> int:
        command = Path(f"/proc/{pid}/cmdline").read_text()
        if command in parents[:2]:  # between vfork and exec, it shows its parent's memory
            return 0
        children = (file.read_text().split() for file in Path(f"/proc/{pid}/task").glob("*/children"))
        share = re.search(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
        own = 1024 * int(share[1]) if share and pid != "self" else 0
        return own + sum(held(child, (*parents, command)) for child in itertools.chain(*children))

    peak = 0
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(work)
        while not wait([outcome], 0.02).done:
            with contextlib.suppress(OSError):  # one has just ended
                peak = max(peak, held("self"))
    outcome.result()
    return peak


def _with_inputs(contender: Contender, settings: Settings) -> tuple[Path, Path]:
    compileall.compile_dir(clinfer.__path__[0], quiet=2)  # as pip has for the peer; a checkout may have none
    folder = Path(tempfile.mkdtemp(dir=settings.scratch))
    np.savez(folder / "inputs.npz", **contender.case.feeds())
    return folder, model_path(contender.case, settings.folder)


def gpu_start(contender: Contender, settings: Settings) -> Runner:
    """From opening a session, once, when its outputs are asked for: all else is idle then."""
    folder, model = _with_inputs(contender, settings)
    facts: dict[str, Any] = {}

    def start(_: object) -> list[np.ndarray]:
        facts["first_s"], facts["full_s"] = _times_of(_GPU_START, folder, model, settings.device, folder)
        return list(np.load(folder / "outputs.npz").values())

    return Runner(list, start, facts.copy)


def _start(
    engine: str, model: Path, settings: Settings, folder: Path, cache: str, runs: int = 1
) -> list[float]:
    """From starting Python, to the first result and to the last."""
    began = time.monotonic()
    moments = _times_of(_START, folder / cache, engine, model, settings.device, folder, runs)
    if cache == "cold":
        shutil.rmtree(folder / cache, ignore_errors=True)
    return [moment - began for moment in moments]


def process_start(contender: Contender, settings: Settings) -> Runner:
    """ONNX Runtime's starts take turns with ours, since the machine's speed drifts."""
    folder, model = _with_inputs(contender, settings)
    ours, peer = (partial(_start, engine, model, settings, folder) for engine in ("clinfer", "onnxruntime"))

    def facts() -> dict[str, Any]:
        jobs = {"peer_job_s": peer("cold", _LONG_JOB)[1], "job_s": ours("warm", _LONG_JOB)[1]}
        turns = [(ours("cold")[0], peer("cold")[0], ours("warm")[0]) for _ in range(_STARTS)]
        medians = dict(zip(("cold_s", "peer_s", "warm_s"), np.median(turns, 0).tolist(), strict=True))
        built, idle = (
            _peak_bytes(partial(_times_of, _BARE, folder / "warm", settings.device, work))
            for work in ("build", "idle")
        )
        shutil.rmtree(folder / "warm", ignore_errors=True)
        peaks = {
            "cold_bytes": _peak_bytes(partial(ours, "cold", 2)),
            "peer_bytes": _peak_bytes(partial(peer, "cold", 2)),
            "runtime_bytes": built - idle,
        }
        return jobs | medians | peaks

    ours("cold")
    return Runner(list, lambda _: list(np.load(folder / "outputs.npz").values()), facts)


def long_job(contender: Contender, settings: Settings) -> Runner:
    """A cold start's last result alone, for a checkout that may be from before `warm_up`."""
    folder, model = _with_inputs(contender, settings)
    facts: dict[str, Any] = {}

    def start(_: object) -> list[np.ndarray]:
        facts["job_s"] = _start("earlier", model, settings, folder, "cold", _LONG_JOB)[1]
        return list(np.load(folder / "outputs.npz").values())

    return Runner(list, start, facts.copy)


def new_shapes(contender: Contender, settings: Settings) -> Runner:
    """After a first run at the largest shape, what a hundred shapes not seen before cost."""
    session = open_session(contender, settings)
    case = contender.case
    longest = case.length or MODELS[case.model].length
    step = MODELS[case.model].step
    sizes = [
        (batch, length) for batch in range(1, case.batch + 1) for length in range(2 * step, longest, step)
    ]
    chosen = np.random.default_rng(0).permutation(sizes)[:_NEW_SHAPES].tolist()
    largest = case.feeds()

    def one_pass(session: Any) -> list[list[float]]:
        """For each shape, the milliseconds of its first run and of two repeats."""
        session.run(None, largest)
        times = []
        for batch, length in chosen:
            feeds = dataclasses.replace(case, batch=batch, length=length).feeds()
            times.append(timeit.repeat(partial(session.run, None, feeds), repeat=3, number=1))
        return (np.array(times) * 1e3).tolist()

    def facts() -> dict[str, Any]:
        before = session.stats
        passes = [
            one_pass(session),
            *(one_pass(open_session(contender, settings)) for _ in range(_SESSIONS - 1)),
        ]
        # A run's own jitter is more than a shape costs, so each difference is the median of the sessions'.
        first, repeat, another = np.transpose(passes)
        extras, noises = np.median([first - repeat, repeat - another], axis=2).tolist()
        return {
            "shapes": len(chosen),
            "kernels_built": session.stats.kernels_built - before.kernels_built,
            "median_extra_ms": statistics.median(extras),
            "p95_extra_ms": float(np.percentile(extras, 95)),
            "largest_extra_ms": max(extras),
            "largest_single_extra_ms": max(first - repeat for first, repeat, _ in passes[0]),
            "largest_noise_ms": max(map(abs, noises)),
            "memory_growth_bytes": session.stats.device_bytes - before.device_bytes,
        }

    return Runner(lambda: session.run(None, largest), facts=facts)
