"""TensorFlow Lite models against LiteRT: `python -m benchmarks.litert MODEL.tflite... [--image FILE]`.

A difference is the largest of any output, as a fraction of that output's largest value. LiteRT's two sets of
kernels (XNNPACK and its own) are compared with each other too. In int8 one rounding leads to others, so each
operator is also given LiteRT's own inputs, and its result is judged in steps of its grid.
"""

import argparse
import copy
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import Image

import clinfer
from clinfer.engine.session import WarmSession

PLAIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
Run = Callable[[], list[np.ndarray]]


def fill(port: dict, image: Path | None) -> np.ndarray:
    shape, (scale, zero_point) = port["shape"], port["quantization"]
    values = np.random.default_rng(0).random(shape)
    if image and len(shape) == 4 and shape[3] == 3:
        values[:] = np.asarray(Image.open(image).convert("RGB").resize((shape[2], shape[1]))) / 255
    if scale:
        limits = np.iinfo(port["dtype"])
        values = np.clip(np.round(values / scale) + zero_point, limits.min, limits.max)
    return values.astype(port["dtype"])


def on_litert(path: Path, kernels: OpResolverType, inputs: list[np.ndarray]) -> Run:
    threads = len(os.sched_getaffinity(0))
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    given, wanted = interpreter.get_input_details(), interpreter.get_output_details()

    def run() -> list[np.ndarray]:
        for port, values in zip(given, inputs, strict=True):
            interpreter.set_tensor(port["index"], values)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in wanted]

    return run


def difference(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs]
    pairs = [(our.astype(float), their.astype(float)) for our, their in zip(ours, theirs, strict=True)]
    return float(f"{max(np.abs(our - their).max() / (np.abs(their).max() or 1) for our, their in pairs):.2g}")


def most_steps(path: Path, inputs: list[np.ndarray], device: str) -> int:
    """Cuts the model between all its operators, and runs the pieces side by side."""
    whole = Interpreter(
        str(path), experimental_op_resolver_type=PLAIN, experimental_preserve_all_tensors=True
    )
    whole.allocate_tensors()
    for port, values in zip(whole.get_input_details(), inputs, strict=True):
        whole.set_tensor(port["index"], values)
    whole.invoke()
    data = path.read_bytes()
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    for buffer in model.buffers:
        if buffer.offset > 1:  # kept after the flatbuffer, which is about to change
            buffer.data, buffer.offset = np.frombuffer(data, np.uint8, buffer.size, buffer.offset), 0
    graph = model.subgraphs[0]
    results = [int(at) for operator in graph.operators for at in operator.outputs]
    graph.outputs = [at for at in results if graph.tensors[at].quantization]
    twins = {at: len(graph.tensors) + number for number, at in enumerate(graph.outputs)}
    graph.tensors += [copy.copy(graph.tensors[at]) for at in twins]
    graph.inputs = [*graph.inputs, *twins.values()]
    for operator in graph.operators:
        operator.inputs = [twins.get(at, at) for at in operator.inputs]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    pieces = WarmSession(builder.Output(), device=device, fallback="error")
    theirs = [whole.get_tensor(at) for at in twins]
    feed = {port.name: values for port, values in zip(pieces.get_inputs(), inputs + theirs, strict=True)}
    pairs = zip(pieces.run(None, feed), theirs, strict=True)
    return max(int(np.abs(our.astype(int) - their).max()) for our, their in pairs if our.dtype.kind in "iu")


def milliseconds(run: Run, seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return round(1e3 * statistics.median(times), 2)


def judge(path: Path, image: Path | None, device: str, seconds: float) -> dict[str, object]:
    session = WarmSession(path, device=device, fallback="error")
    inputs = [fill(port, image) for port in Interpreter(str(path)).get_input_details()]
    feed = {port.name: values for port, values in zip(session.get_inputs(), inputs, strict=True)}
    litert = on_litert(path, OpResolverType.AUTO, inputs)
    result: dict[str, object] = {"difference": difference(session.run(None, feed), litert())}
    try:
        plain = on_litert(path, PLAIN, inputs)
        result["within_litert"] = difference(plain(), litert())
    except RuntimeError:  # only XNNPACK has MediaPipe's operators
        result["within_litert"] = None
    if inputs[0].itemsize == 1:
        result["most_steps"] = most_steps(path, inputs, device)
    if seconds:
        result["ms"] = milliseconds(lambda: session.run(None, feed), seconds)
        result["litert_ms"] = milliseconds(litert, seconds)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--image", type=Path, help="a photograph to feed in place of noise")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing on each side; 0 for none")
    options = parser.parse_args()
    for path in options.models:
        try:
            result = judge(path, options.image, options.device, options.seconds)
        except clinfer.ClinferError as error:
            result = {"refused": str(error)}
        print(json.dumps({"model": path.stem, **result}), flush=True)


if __name__ == "__main__":
    main()
