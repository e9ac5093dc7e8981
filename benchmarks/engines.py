"""Set up clinfer and its peers. Each engine is imported only in the process that times it."""

import dataclasses
import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.catalog import Feeds
from benchmarks.contenders import Contender, Runner, Settings
from benchmarks.files import feeds_of, model_path
from benchmarks.references import onnxruntime_session, unrounded_session

FRAMES_A_SECOND = 30
_LISTED_LOCAL_MEMORY = 47 << 10  # what NVIDIA's driver admits to, less its compiler's share


def portable_record(real: Any) -> Any:
    """Without all that goes beyond documented OpenCL on NVIDIA's GPUs."""
    changes = dict.fromkeys(("ptx", "tensor_cores", "warpgroup_mma", "chains"), False)
    if hasattr(real, "half_sums"):  # the checkout at --against may be older
        changes["half_sums"] = True
    local_memory = min(real.local_memory, _LISTED_LOCAL_MEMORY) if real.ptx else real.local_memory
    return dataclasses.replace(real, local_memory=local_memory, **changes)


def open_session(contender: Contender, settings: Settings) -> Any:
    from clinfer import InferenceSession
    from clinfer.device.discovery import select_device

    device = select_device(settings.device)
    if contender.portable:
        device = device.restricted(portable_record(device.capabilities))
    if contender.record:
        from clinfer.device.records import RECORDS

        device = device.restricted(RECORDS[contender.record])
    options: dict[str, Any] = {"wait": contender.wait} if contender.wait else {}
    if contender.fixed:
        options["shapes"] = {name: array.shape for name, array in contender.case.feeds().items()}
    path = model_path(contender.case, settings.folder)
    # The checkout at --against may be from before sessions answered early.
    kind = getattr(sys.modules[InferenceSession.__module__], "WarmSession", InferenceSession)
    return kind(path, device=device, precision=contender.precision, fallback="error", **options)


def _clinfer(contender: Contender, settings: Settings) -> Runner:
    session = open_session(contender, settings)
    feeds = feeds_of(contender.case, settings.folder)
    weight_facts = {"weight_bytes": _weight_bytes(session, feeds)} if contender.case.scheme else {}
    resident = {name: session.to_device(array) for name, array in feeds.items() if contender.on_device}

    def on_device() -> Any:
        for _ in range(contender.burst):
            outputs = session.run_on_device(None, resident)
        session.synchronize()
        return outputs

    def host_to_host() -> Any:
        return session.run(None, feeds)

    def paced() -> Any:
        time.sleep(-time.perf_counter() % (1 / FRAMES_A_SECOND))
        return session.run(None, feeds)

    call = on_device if contender.on_device else paced if contender.wait else host_to_host

    def facts() -> dict[str, Any]:
        before = session.stats.launches
        call()
        path = model_path(contender.case, settings.folder)
        return {
            "batch": contender.case.batch,
            "launches": (session.stats.launches - before) // contender.burst,
            "device_bytes": session.stats.device_bytes,
            "file_bytes": sum(file.stat().st_size for file in path.parent.glob(path.name + "*")),
            **weight_facts,
        }

    if contender.on_device:
        return Runner(call, lambda outputs: [output.numpy() for output in outputs], facts)
    return Runner(call, facts=facts)


def _weight_bytes(session: Any, feeds: Feeds) -> int:
    """What goes to the device up to the end of a session's first run, and not again in the second."""
    session.run(None, feeds)
    first = session.stats.bytes_to_device
    session.run(None, feeds)
    return first - (session.stats.bytes_to_device - first)


def _onnxruntime(contender: Contender, settings: Settings) -> Runner:
    path = model_path(contender.case, settings.folder)
    session = onnxruntime_session(path, exact=contender.engine != "onnxruntime-default")
    feeds = feeds_of(contender.case, settings.folder)
    return Runner(lambda: session.run(None, feeds))


def _litert(contender: Contender, settings: Settings) -> Runner:
    from benchmarks.litert import OpResolverType, on_litert

    path = model_path(contender.case, settings.folder)
    return Runner(on_litert(path, OpResolverType.AUTO, list(contender.case.feeds().values())))


def _reference(contender: Contender, settings: Settings) -> Runner:
    case, path = contender.case, model_path(contender.case, settings.folder)
    threads = 2  # references are computed many at a time
    if case.scheme == "tflite":
        return _litert(contender, settings)
    if case.scheme.startswith("q4"):
        session = unrounded_session(path, threads)
    else:
        # Its optimiser changes a quantised model's answer: MiniLM's by 7% of the largest output.
        # QLinear operators keep theirs, and without VNNI only the optimiser stops their sums saturating.
        session = onnxruntime_session(path, threads, as_written=case.scheme in ("qdq", "dynamic"))
    feeds = feeds_of(case, settings.folder)
    if case.scheme != "dynamic":  # whose ranges come from the whole batch
        feeds = {name: case.checked_rows(array) for name, array in feeds.items()}
    return Runner(lambda: session.run(None, feeds))


def _webgpu(contender: Contender, settings: Settings) -> Runner:
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    adapters = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    if not adapters:
        raise RuntimeError("WebGPU finds no adapter. It needs a Vulkan loader and driver.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices(adapters[:1], {})
    session = onnxruntime.InferenceSession(model_path(contender.case, settings.folder), options)
    if session.get_providers()[0] != plugin.get_ep_name():
        raise RuntimeError(f"ONNX Runtime fell back to {session.get_providers()[0]}.")
    session.disable_fallback()
    feeds = contender.case.feeds()
    return Runner(lambda: session.run(None, feeds))


def _openvino(contender: Contender, settings: Settings) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import reports home
    import openvino

    configuration = {
        "INFERENCE_PRECISION_HINT": "f32",  # its default is bf16 where the CPU has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
        "ENABLE_HYPER_THREADING": True,
    }
    path = model_path(contender.case, settings.folder)
    request = openvino.Core().compile_model(str(path), "CPU", configuration).create_infer_request()
    feeds = contender.case.feeds()
    return Runner(lambda: request.infer(feeds), lambda results: list(results.to_tuple()))


def _tinygrad(contender: Contender, settings: Settings) -> Runner:
    import pyopencl

    # It takes platform 0, and pyopencl's loader puts those with a GPU first.
    package = Path(pyopencl.__file__).parent
    for loader in itertools.chain(
        package.glob(".libs/libOpenCL*"), package.parent.glob("pyopencl.libs/libOpenCL*")
    ):
        os.environ.setdefault("OPENCL_PATH", str(loader))
    os.environ["DEV"] = "CL"
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    model = OnnxRunner(model_path(contender.case, settings.folder))
    compiled = TinyJit(lambda **inputs: [output.realize() for output in model(inputs).values()], prune=True)
    feeds = contender.case.feeds()

    def call() -> list[np.ndarray]:
        inputs = {name: Tensor(array).realize() for name, array in feeds.items()}
        return [output.numpy() for output in compiled(**inputs)]

    for _ in range(3):  # it runs, then captures, then replays
        call()
    return Runner(call, facts=lambda: {"device": Device["CL"].device_name})


def _bare_opencl(contender: Contender, settings: Settings) -> Runner:
    """The OpenCL runtime alone, running one kernel from a saved binary as a warm start does."""
    import pyopencl

    from clinfer.device.discovery import select_device

    handle = select_device(settings.device).handle
    context = pyopencl.Context([handle])
    queue = pyopencl.CommandQueue(context)
    saved = settings.scratch / "bare.bin"
    if saved.exists():
        program = pyopencl.Program(context, [handle], [saved.read_bytes()]).build()
    else:
        program = pyopencl.Program(context, "kernel void fill(global int *out) { out[0] = 1; }").build()
        saved.write_bytes(program.binaries[0])
    kernel = pyopencl.Kernel(program, "fill")
    buffer = pyopencl.Buffer(context, pyopencl.mem_flags.READ_WRITE, 4)
    return Runner(lambda: kernel(queue, (1,), None, buffer).wait(), lambda _: [])


def _late(module: str, function: str) -> Callable[[Contender, Settings], Runner]:
    def prepare(contender: Contender, settings: Settings) -> Runner:
        imported = importlib.import_module(f"benchmarks.{module}")
        return getattr(imported, function)(contender, settings)

    return prepare


ENGINES: dict[str, Callable[[Contender, Settings], Runner]] = {
    "clinfer": _clinfer,
    "clinfer-start": _late("probes", "process_start"),
    "earlier-start": _late("probes", "long_job"),
    "clinfer-gpu-start": _late("probes", "gpu_start"),
    "clinfer-shapes": _late("probes", "new_shapes"),
    "reference": _reference,
    "onnxruntime": _onnxruntime,
    "onnxruntime-default": _onnxruntime,
    "litert": _litert,
    "openvino": _openvino,
    "webgpu": _webgpu,
    "tinygrad": _tinygrad,
    "eager": _late("torch_peers", "network"),
    "cuda-graph": _late("torch_peers", "network"),
    "compile": _late("torch_peers", "network"),
    "cublas": _late("torch_peers", "product"),
    "copy": _late("torch_peers", "copy"),
    "bare-python": lambda contender, settings: Runner(list),
    "bare-opencl": _bare_opencl,
}
