"""How true the profiler's split is, and how much it slows a program: `python -m benchmarks.profiler`.

Each program does a fixed amount of work of known kinds and times every piece itself. Those timers are the
truth for the run that was profiled. For the slowdown, a profiled and a plain copy take short turns, since a
shared host drifts between whole runs by more than the sampler costs.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import math
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the programs that are played must not import clinfer
    from clinfer.assess.profile.result import Profile

MODULE = ("-m", "benchmarks.profiler")
KINDS = ("numeric", "interpreter", "io")
LARGEST_ERROR = 0.07
LARGEST_SLOWDOWN = 0.10
TURNS, TURN_SECONDS = 16, 0.1
PATIENCE_SECONDS = 120
CUDA, CUDA_ROUNDS = "CUDA", 100
Step = Callable[[], object]


def python_loop(folder: Path) -> Step:
    def step() -> int:
        total = 0
        for number in range(100_000):
            total += number * number % 7
        return total

    return step


def tiny_arrays(folder: Path) -> Step:
    import numpy

    vector = numpy.ones(4)

    def step() -> None:
        for _ in range(3000):
            numpy.dot(vector * 2 + vector, vector)

    return step


def numpy_product(folder: Path) -> Step:
    import numpy

    matrix = numpy.random.default_rng(0).random((640, 640), dtype=numpy.float32)
    return lambda: matrix @ matrix


def numpy_short_calls(folder: Path) -> Step:
    import numpy

    values = numpy.random.default_rng(0).random(100_000, dtype=numpy.float32)

    def step() -> None:
        for _ in range(40):
            numpy.tanh(values)
            numpy.exp(values)

    return step


def onnx_runtime(folder: Path) -> Step:
    import numpy
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> square (float[512, 512] x) => (float[512, 512] y)'
        "{ product = MatMul(x, x)  hidden = Tanh(product)  y = MatMul(hidden, x) }"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {"x": numpy.random.default_rng(0).random((512, 512), dtype=numpy.float32)}
    return lambda: session.run(None, feed)


def pytorch(folder: Path) -> Step:
    import torch

    network = torch.nn.Sequential(torch.nn.Conv2d(32, 64, 3), torch.nn.ReLU(), torch.nn.Conv2d(64, 64, 3))
    network.requires_grad_(False)
    images = torch.rand(2, 32, 64, 64)
    return lambda: network(images)


def cuda_product(folder: Path) -> Step:
    import torch

    matrix = torch.ones(8192, 8192, device="cuda")

    def step() -> None:
        torch.mm(matrix, matrix)
        torch.cuda.synchronize()

    return step


def opencv(folder: Path) -> Step:
    import cv2
    import numpy

    image = numpy.random.default_rng(0).integers(0, 255, (1080, 1920, 3), dtype=numpy.uint8)
    return lambda: cv2.GaussianBlur(image, (21, 21), 0)


def files(folder: Path) -> Step:
    content = os.urandom(4 << 20)

    def step() -> None:
        with open(folder / "scratch", "wb") as file:
            file.write(content)
            os.fsync(file.fileno())
        with open(folder / "scratch", "rb") as file:
            file.read()

    return step


def sockets(folder: Path) -> Step:
    near, far = socket.socketpair()
    echo = "import os, time\nwhile data := os.read(0, 64):\n    time.sleep(0.002)\n    os.write(0, data)"
    subprocess.Popen([sys.executable, "-I", "-c", echo], stdin=far)  # isolated, so it is not profiled

    def step() -> None:
        for _ in range(2):
            near.sendall(b"ping")
            near.recv(64)

    return step


def sleeps(folder: Path) -> Step:
    return lambda: time.sleep(0.005)


@dataclasses.dataclass(frozen=True)
class Piece:
    kind: str
    prepare: Callable[[Path], Step]
    needs: str = "numpy"


LOOP, SLEEP = Piece("interpreter", python_loop), Piece("io", sleeps)
PROGRAMS = {
    "numpy": (Piece("numeric", numpy_product), LOOP, SLEEP),
    "numpy, short calls": (Piece("numeric", numpy_short_calls), LOOP, SLEEP),
    "numpy, tiny arrays": (Piece("numeric", numpy_product), Piece("interpreter", tiny_arrays)),
    "ONNX Runtime": (Piece("numeric", onnx_runtime, "onnxruntime"), LOOP, SLEEP),
    "PyTorch": (Piece("numeric", pytorch, "torch"), LOOP, SLEEP),
    "OpenCV": (Piece("numeric", opencv, "cv2"), LOOP, SLEEP),
    "pure Python": (LOOP,),
    "files": (Piece("io", files), LOOP),
    "sockets": (Piece("io", sockets), LOOP),
    "sleeps": (SLEEP, LOOP),
    CUDA: (Piece("gpu", cuda_product, "torch"), LOOP, SLEEP),
}


def program(name: str, folder: Path) -> Callable[[int], dict[str, float]]:
    """A function that plays so many rounds, and returns the seconds spent on each kind of work."""
    steps = [(piece.kind, piece.prepare(folder)) for piece in PROGRAMS[name]]
    order = random.Random(0)

    def play(rounds: int) -> dict[str, float]:
        seconds = dict.fromkeys((*KINDS, "gpu"), 0.0)
        for _ in range(rounds):
            order.shuffle(steps)
            for kind, step in steps:
                began = time.perf_counter()
                step()
                seconds[kind] += time.perf_counter() - began
        return seconds

    return play


def play_turns(name: str, rounds: int, address: Path) -> None:
    play = program(name, address.parent)
    play(rounds)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(str(address))
        line.send(b"%d" % os.getpid())
        cores = os.sched_getaffinity(0)
        for core in itertools.cycle(sorted(cores)):
            if not line.recv(1):
                break
            # Both copies begin a turn on the same core, since a shared host's cores differ in speed.
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, cores)
            line.send(b"%f" % sum(play(rounds).values()))


@contextlib.contextmanager
def player(name: str, rounds: int, launch: Callable[[list[str]], object]) -> Iterator[Callable[[], float]]:
    """A copy of the program that is frozen between its turns, so its sampler can't slow the other copy."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(1) as pool,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(f"{folder}/turns")
        listener.listen()
        listener.settimeout(PATIENCE_SECONDS)
        running = pool.submit(launch, [*MODULE, "--turns", name, str(rounds), f"{folder}/turns"])
        with listener.accept()[0] as line:
            line.settimeout(PATIENCE_SECONDS)
            process = int(line.recv(64))

            def turn() -> float:
                os.kill(process, signal.SIGCONT)
                line.send(b"!")
                seconds = float(line.recv(64))
                os.kill(process, signal.SIGSTOP)
                return seconds

            try:
                turn()
                yield turn
            finally:
                os.kill(process, signal.SIGCONT)
        running.result()


def run_plain(arguments: list[str]) -> None:
    subprocess.run([sys.executable, *arguments], check=True)


def run_profiled(arguments: list[str], sampler: str) -> "Profile":
    from clinfer.assess.profile import profile_program

    return profile_program(arguments, sampler=sampler, device=None)


@functools.cache
def round_seconds(name: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "seconds.json")
        run_plain([*MODULE, "--play", name, "20", str(report)])
        return sum(json.loads(report.read_text()).values()) / 20


def slowdown(name: str, launch: Callable[[list[str]], object]) -> float:
    rounds = math.ceil(TURN_SECONDS / round_seconds(name))
    with player(name, rounds, run_plain) as plain, player(name, rounds, launch) as other:
        pairs = [(plain(), other()) for _ in range(TURNS)]
    return sum(seconds for _, seconds in pairs) / sum(seconds for seconds, _ in pairs) - 1


def profile_and_truth(name: str, rounds: int, sampler: str) -> tuple["Profile", dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "seconds.json")
        profile = run_profiled([*MODULE, "--play", name, str(rounds), str(report)], sampler)
        return profile, json.loads(report.read_text())


def share_error(name: str, seconds: float, sampler: str) -> float:
    """How far the profile's worst share lies from the program's own timers."""
    profile, truth = profile_and_truth(name, round(seconds / round_seconds(name)), sampler)
    shares = dataclasses.asdict(profile.shares)
    return max(abs(shares[kind] - truth[kind] / sum(truth.values())) for kind in KINDS)


def measure_gpu_wait(repeats: int, sampler: str) -> dict[str, object]:
    """The wait is no part of the split, so it is compared in seconds."""
    runs = [profile_and_truth(CUDA, CUDA_ROUNDS, sampler) for _ in range(repeats)]
    error = max(abs(profile.gpu_wait_seconds - truth["gpu"]) / sum(truth.values()) for profile, truth in runs)
    return {
        "program": CUDA,
        "profiled_wait": [round(profile.gpu_wait_seconds, 2) for profile, _ in runs],
        "own_timers": [round(truth["gpu"], 2) for _, truth in runs],
        "worst_error": round(error, 3),
        "met": error <= LARGEST_ERROR,
    }


def measure(name: str, seconds: float, repeats: int, pairs: int, sampler: str) -> dict[str, object]:
    error = max(share_error(name, seconds, sampler) for _ in range(repeats))
    profiled = functools.partial(run_profiled, sampler=sampler)
    slowdowns = sorted(slowdown(name, profiled) for _ in range(pairs))
    return {
        "program": name,
        "worst_error": round(error, 3),
        "slowdown": round(statistics.median(slowdowns), 3),
        "each_pair": [round(each, 3) for each in slowdowns],
        "plain_against_plain": round(slowdown(name, run_plain), 3),
        "met": error <= LARGEST_ERROR and statistics.median(slowdowns) < LARGEST_SLOWDOWN,
    }


def main() -> int:
    if sys.argv[1:2] == ["--play"]:
        report = Path(sys.argv[4])
        report.write_text(json.dumps(program(sys.argv[2], report.parent)(int(sys.argv[3]))))
        return 0
    if sys.argv[1:2] == ["--turns"]:
        play_turns(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    on_host = [name for name in PROGRAMS if name != CUDA]
    parser.add_argument("programs", nargs="*", default=on_host, help=f"from: {'; '.join(PROGRAMS)}")
    parser.add_argument("--seconds", type=float, default=4.0, help="length of each run")
    parser.add_argument("--repeats", type=int, default=3, help="runs whose shares are checked")
    parser.add_argument("--pairs", type=int, default=7, help="pairs of copies, for the median slowdown")
    parser.add_argument("--sampler", default="auto")
    options = parser.parse_args()
    all_met = True
    for name in options.programs:
        if name not in PROGRAMS:
            parser.error(f"there is no program '{name}'")
        if missing := [piece.needs for piece in PROGRAMS[name] if not importlib.util.find_spec(piece.needs)]:
            print(json.dumps({"program": name, "skipped": f"{missing[0]} is not installed"}))
            continue
        if name == CUDA:
            result = measure_gpu_wait(options.repeats, options.sampler)
        else:
            result = measure(name, options.seconds, options.repeats, options.pairs, options.sampler)
        all_met &= bool(result["met"])
        print(json.dumps(result), flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
