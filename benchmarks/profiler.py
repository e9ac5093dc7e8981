"""How true the profiler's split is, and how much it slows a program: `python -m benchmarks.profiler`.

Each program does a fixed amount of work of known kinds and times every piece itself. Those timers are the
truth for the run that was profiled, and their total with and without the profiler gives the slowdown.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

KINDS = ("numeric", "interpreter", "io")
LARGEST_ERROR = 0.07
LARGEST_SLOWDOWN = 0.10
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
}


def run_program(name: str, rounds: int, report: Path) -> None:
    steps = [(piece.kind, piece.prepare(report.parent)) for piece in PROGRAMS[name]]
    seconds = dict.fromkeys(KINDS, 0.0)
    order = random.Random(0)
    for _ in range(rounds):
        order.shuffle(steps)
        for kind, step in steps:
            began = time.perf_counter()
            step()
            seconds[kind] += time.perf_counter() - began
    report.write_text(json.dumps(seconds))


def measure(name: str, seconds: float, repeats: int, sampler: str) -> dict[str, object]:
    from clinfer.assess.profile import profile_program

    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "seconds.json")

        def arguments(rounds: int) -> list[str]:
            return ["-m", "benchmarks.profiler", "--play", name, str(rounds), str(report)]

        def unprofiled(rounds: int) -> dict[str, float]:
            subprocess.run([sys.executable, *arguments(rounds)], check=True)
            return json.loads(report.read_text())

        rounds = round(20 * seconds / sum(unprofiled(20).values()))
        errors, plain_totals, profiled_totals = [], [], []
        for _ in range(repeats):
            plain_totals.append(sum(unprofiled(rounds).values()))
            profile = profile_program(arguments(rounds), sampler=sampler, device=None)
            truth = json.loads(report.read_text())
            total = sum(truth.values())
            profiled_totals.append(total)
            shares = dataclasses.asdict(profile.shares)
            errors.append(max(abs(shares[kind] - truth[kind] / total) for kind in KINDS))
    # Each side's best, since a shared host slows whole runs by more than the sampler does.
    slowdown = min(profiled_totals) / min(plain_totals) - 1
    return {
        "program": name,
        "truth": [round(truth[kind] / total, 3) for kind in KINDS],
        "profile": [round(shares[kind], 3) for kind in KINDS],
        "worst_error": round(max(errors), 3),
        "slowdown": round(slowdown, 3),
        "met": max(errors) <= LARGEST_ERROR and slowdown < LARGEST_SLOWDOWN,
        "sampler": profile.sampler,
    }


def main() -> int:
    if sys.argv[1:2] == ["--play"]:
        run_program(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS), help=f"from: {'; '.join(PROGRAMS)}")
    parser.add_argument("--seconds", type=float, default=4.0, help="length of each run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sampler", default="auto")
    options = parser.parse_args()
    all_met = True
    for name in options.programs:
        if name not in PROGRAMS:
            parser.error(f"there is no program '{name}'")
        if missing := [piece.needs for piece in PROGRAMS[name] if not importlib.util.find_spec(piece.needs)]:
            print(json.dumps({"program": name, "skipped": f"{missing[0]} is not installed"}))
            continue
        result = measure(name, options.seconds, options.repeats, options.sampler)
        all_met &= bool(result["met"])
        print(json.dumps(result), flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
