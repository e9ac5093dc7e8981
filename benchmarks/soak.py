"""Does memory stay flat over many runs, shapes and openings? Run `python -m benchmarks.soak`."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import onnx

from clinfer.engine.session import WarmSession
from clinfer.host import release_free_memory

RUNS, SHAPES, OPENINGS = 100_000, 1_000, 200
ALLOWED_HOST_GROWTH = 4 << 20  # allocators settle slowly; 50 bytes lost in each run would pass this
_WIDTH = 512


@dataclass(frozen=True)
class Growth:
    """Over the counted repeats, which follow a warm-up."""

    repeats: int
    host_bytes: int
    device_bytes: int
    python_objects: int
    threads: int
    open_files: int

    @property
    def is_flat(self) -> bool:
        counts_flat = (
            self.python_objects < max(200, self.repeats // 2) and self.threads <= 0 >= self.open_files
        )
        return counts_flat and self.host_bytes < ALLOWED_HOST_GROWTH and self.device_bytes <= 0


def make_model() -> bytes:
    """An index that is checked, a product and a reduction, with 2 MB of weights and an open size."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        soak (int64[rows] ids) => (float[rows, width] shares) {
            embedded = Gather(table, ids)
            scores = MatMul(embedded, matrix)
            shares = Softmax(scores)
        }""")
    random = np.random.default_rng(0)
    for name in ("table", "matrix"):
        values = random.standard_normal((_WIDTH, _WIDTH), np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model.SerializeToString()


def growth_over(step: Callable[[int], object], repeats: int, device_bytes: Callable[[], int]) -> Growth:
    def state() -> np.ndarray:
        while gc.collect():  # what one pass finalises may free more
            pass
        release_free_memory()  # what glibc keeps of it depends on which thread happened to free it
        with open("/proc/self/statm") as pages:
            resident = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
        return np.array([resident, device_bytes(), len(gc.get_objects()), *counts])

    warm_up = max(repeats // 5, 10)
    for number in range(warm_up):
        step(number)
    before = state()
    for number in range(warm_up, warm_up + repeats):
        step(number)
    return Growth(repeats, *(state() - before).tolist())


def soak(device: object, scale: float = 1.0) -> dict[str, Growth]:
    model = make_model()
    session = WarmSession(model, device=device)
    shapes = int(SHAPES * scale)
    lengths = [*range(2 * shapes, 0, -1)]  # the largest first: memory may grow to what that needs

    def feeds(rows: int) -> dict[str, np.ndarray]:
        return {"ids": np.arange(rows) % _WIDTH}

    def run(number: int) -> None:
        if number % 2:
            session.run(None, feeds(2))
        else:
            session.run_on_device(None, {"ids": session.to_device(feeds(2)["ids"])})

    def reopen(number: int) -> None:
        WarmSession(model, device=device).run(None, feeds(2))

    def used() -> int:
        return session.stats.device_bytes

    return {
        "runs": growth_over(run, int(RUNS * scale), used),
        "shapes": growth_over(lambda number: session.run(None, feeds(lengths[number])), shapes, used),
        "openings": growth_over(reopen, int(OPENINGS * scale), used),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full counts, 0.01 or more")
    options = parser.parse_args()
    found = soak(options.device, options.scale)
    print(json.dumps({name: asdict(growth) | {"flat": growth.is_flat} for name, growth in found.items()}))
    sys.exit(0 if all(growth.is_flat for growth in found.values()) else 1)


if __name__ == "__main__":
    main()
