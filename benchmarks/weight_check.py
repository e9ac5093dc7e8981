"""What torch.compile's back end pays to notice changed weights: `python -m benchmarks.weight_check`.

Calls with and without `frozen_weights` take turns in one process, and each waits for its result.
"""

import argparse
import json
import os
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import clinfer
from benchmarks.catalog import MODELS, Case
from benchmarks.harness import MAX_ERROR, compare
from benchmarks.networks import build_network
from clinfer.engine.trial.run import after_trial


def milliseconds(call: Callable[[], object], calls: int) -> float:
    call()  # the other side's threads may still spin
    times = []
    for _ in range(calls):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


def as_outputs(result: Any) -> list[Any]:
    tensors = result if isinstance(result, tuple) else (result,)
    return [(tuple(each.shape), each.numpy(force=True).ravel()) for each in tensors]


def measure(name: str, device: clinfer.Device, home: str, pairs: int, calls: int) -> dict[str, Any]:
    network, inputs = (
        build_network(name, trained=False),
        [*map(torch.from_numpy, Case(name).feeds().values())],
    )
    expected = as_outputs(network(*inputs))
    network, inputs = network.to(home), [each.to(home) for each in inputs]

    def side(frozen: bool) -> Callable[[], Any]:
        options = {"device": device, "fallback": "error", "frozen_weights": frozen}
        compiled = torch.compile(network, backend="clinfer", options=options, dynamic=False)
        return lambda: compiled(*inputs)

    torch.compiler.reset()
    sides = {"checked": side(False), "frozen": side(True)}
    error = max(compare(as_outputs(call()), expected)[0] for call in sides.values())
    turns: dict[str, list[float]] = {label: [] for label in sides}
    for pair in range(pairs):
        for label in sorted(sides, reverse=pair % 2 == 1):
            turns[label].append(milliseconds(sides[label], calls))
    costs = [checked - frozen for checked, frozen in zip(turns["checked"], turns["frozen"], strict=True)]
    low, median, high = statistics.quantiles(costs, method="inclusive")
    return {
        "model": name,
        "weights_mb": sum(each.nbytes for each in (*network.parameters(), *network.buffers())) / 1e6,
        "checked_ms": statistics.median(turns["checked"]),
        "frozen_ms": statistics.median(turns["frozen"]),
        "cost_ms": median,
        "cost_quartiles_ms": [low, high],
        "error": error,
        "turns_ms": turns,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [name for name, model in MODELS.items() if model.origin == "torch"]
    parser.add_argument("--models", nargs="+", choices=known, default=["resnet50", "bert"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--torch-device", default="cpu", help="where the module's weights lie")
    parser.add_argument("--pairs", type=int, default=10, help="of turns; at least 2")
    parser.add_argument("--calls", type=int, default=5, help="in each turn")
    parser.add_argument("--json", type=Path, help="where to write the record")
    options = parser.parse_args()
    if options.pairs < 2 or options.calls < 1:
        parser.error("give at least 2 pairs and 1 call")
    warnings.filterwarnings("ignore", ".*frozen_weights", clinfer.ClinferWarning)
    device, rows = after_trial(options.device), []
    print("| model | device | weights, MB | default, ms | frozen, ms | the check, ms (quartiles) |")
    print("|---|---|---|---|---|---|")
    for name in options.models:
        with torch.no_grad():
            rows.append(row := measure(name, device, options.torch_device, options.pairs, options.calls))
        low, high = row["cost_quartiles_ms"]
        print(
            f"| {name} | {device.name} | {row['weights_mb']:.0f} | {row['checked_ms']:.1f} | "
            f"{row['frozen_ms']:.1f} | {row['cost_ms']:.1f} ({low:.1f} to {high:.1f}) |"
        )
    record = {
        "pairs": options.pairs,
        "calls": options.calls,
        "clinfer": clinfer.__version__,
        "torch": torch.__version__,
        "system": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
        "torch_threads": torch.get_num_threads(),
        "torch_device": options.torch_device,
        "device": {"name": device.name, "platform": device.platform, "driver": device.driver},
        "rows": rows,
    }
    if options.json:
        options.json.write_text(json.dumps(record, indent=1) + "\n")
    if wrong := [row["model"] for row in rows if row["error"] > MAX_ERROR]:
        sys.exit(f"These differ from eager PyTorch: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
