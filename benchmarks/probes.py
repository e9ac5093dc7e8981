"""Measurements of clinfer that are not the time of a repeated call."""

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.catalog import MODELS
from benchmarks.contenders import Contender, Runner, Settings
from benchmarks.engines import open_session
from benchmarks.files import model_path

_FIRST_RESULT = """
import sys, time
import numpy as np
import clinfer

model, device, folder = sys.argv[1:]
session = clinfer.InferenceSession(model, device=device, fallback="error")
outputs = session.run(None, dict(np.load(folder + "/inputs.npz")))
print(time.monotonic())
np.savez(folder + "/outputs.npz", *outputs)
"""
_NEW_SHAPES = 100
_SESSIONS = 9  # to each of which every shape is new


def process_start(contender: Contender, settings: Settings) -> Runner:
    """From starting Python to the first result. The driver's own caches start empty too."""
    folder = Path(tempfile.mkdtemp(dir=settings.scratch))
    np.savez(folder / "inputs.npz", **contender.case.feeds())
    model = model_path(contender.case, settings.folder)

    def start(cache: Path) -> float:
        caches = {
            name: str(cache / name) for name in ("CLINFER_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")
        }
        command = [sys.executable, "-c", _FIRST_RESULT, str(model), settings.device, str(folder)]
        began = time.monotonic()
        child = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
        if child.returncode:
            raise RuntimeError(child.stderr[-2000:])
        return float(child.stdout.split()[-1]) - began

    def facts() -> dict[str, Any]:
        warm = statistics.median(start(folder / "warm") for _ in range(3))
        return {"warm_s": warm, "cold_s": start(folder / "cold")}

    start(folder / "warm")
    return Runner(list, lambda _: list(np.load(folder / "outputs.npz").values()), facts)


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
