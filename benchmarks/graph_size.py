"""How the time to plan a model grows with its graph: `python -m benchmarks.graph_size`.

Each graph repeats a product, a bias, an activation and a residual sum, so that its kernels are few. A first,
small one puts those in the cache, which leaves the time of clinfer's own passes.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import clinfer
from benchmarks.harness import MAX_ERROR

_WIDTH, _NODES_A_LAYER = 32, 4


def deep_model(nodes: int, x: np.ndarray) -> tuple[onnx.ModelProto, np.ndarray]:
    """With its answer for `x`."""
    random, steps, weights = np.random.default_rng(0), [], []
    for n in range(layers := nodes // _NODES_A_LAYER):
        matrix, bias = (
            random.standard_normal(shape, np.float32) / layers for shape in ((_WIDTH,) * 2, _WIDTH)
        )
        weights += numpy_helper.from_array(matrix, f"w{n}"), numpy_helper.from_array(bias, f"b{n}")
        steps += [
            helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"p{n}"]),
            helper.make_node("Add", [f"p{n}", f"b{n}"], [f"s{n}"]),
            helper.make_node("Tanh", [f"s{n}"], [f"t{n}"]),
            helper.make_node("Add", [f"t{n}", f"x{n}"], [f"x{n + 1}"]),
        ]
        x = x + np.tanh(x @ matrix + bias)
    ends = [[helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, x.shape)] for n in (0, layers)]
    graph = helper.make_graph(steps, "deep", *ends, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), x


def measure(nodes: int, device: str) -> dict[str, float]:
    x = np.random.default_rng(1).standard_normal((8, _WIDTH), np.float32)
    model, expected = deep_model(nodes, x)
    began = time.perf_counter()
    (y,) = clinfer.InferenceSession(model, device=device, fallback="error").run(None, {"x0": x})
    seconds = time.perf_counter() - began
    return {"nodes": nodes, "seconds": seconds, "error": float(abs(y - expected).max() / abs(expected).max())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--nodes", nargs="+", type=int, default=[1000, 2000, 5000, 20_000])
    parser.add_argument("--json", type=Path, metavar="FILE")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CLINFER_CACHE_DIR"] = cache
        _, *rows = (measure(nodes, asked.device) for nodes in (40, *asked.nodes))
    print("| nodes | first result, s | ms a node |\n|--:|--:|--:|")
    for row in rows:
        print(f"| {row['nodes']:,} | {row['seconds']:.2f} | {1e3 * row['seconds'] / row['nodes']:.2f} |")
    if asked.json:
        asked.json.write_text(json.dumps({"version": 1, "device": asked.device, "rows": rows}, indent=1))
    return int(not all(row["error"] <= MAX_ERROR for row in rows))


if __name__ == "__main__":
    sys.exit(main())
