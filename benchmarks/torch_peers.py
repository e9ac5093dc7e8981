"""PyTorch as a peer, at its best: channels last, cuDNN tuned, inputs already in its type and layout."""

import functools
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from benchmarks.catalog import MODELS
from benchmarks.contenders import Contender, Runner, Settings
from benchmarks.files import is_trained, model_path, product_weights
from benchmarks.networks import build_network, skip_attention_masks


def network(contender: Contender, settings: Settings) -> Runner:
    device = _set_up(settings)
    dtype = torch.float16 if contender.precision == "fp16" else torch.float32
    path = model_path(contender.case, settings.folder)
    trained = is_trained(path) if path.exists() else not settings.offline
    module = _placed(contender.case.model, trained, device, dtype)
    inputs = []
    for array in contender.case.feeds().values():
        tensor = torch.from_numpy(array).to(device)
        layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        inputs.append(tensor.to(dtype, memory_format=layout) if tensor.is_floating_point() else tensor)
    if contender.engine == "compile":
        from torch._inductor import config

        config.freezing = True
        module = torch.compile(module, dynamic=False)

    def forward() -> Any:
        return module(*inputs)

    return _runner(forward if contender.engine == "eager" else _captured(forward, device), contender, device)


def product(contender: Contender, settings: Settings) -> Runner:
    device = _set_up(settings)
    left = torch.from_numpy(contender.case.feeds()["x"]).to(device)
    right = torch.from_numpy(product_weights(len(left))).to(device)
    result = torch.empty_like(left)
    return _runner(lambda: torch.matmul(left, right, out=result), contender, device)


def copy(contender: Contender, settings: Settings) -> Runner:
    device = _set_up(settings)
    source = torch.from_numpy(contender.case.feeds()["x"]).to(device)
    target = torch.empty_like(source)
    return Runner(_runner(lambda: target.copy_(source), contender, device).call, lambda _: [])


def _set_up(settings: Settings) -> torch.device:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    return torch.device(settings.torch_device)


@functools.cache
def _built(name: str, trained: bool) -> torch.nn.Module:
    try:
        module = build_network(name, trained=trained and bool(MODELS[name].address))
    except OSError:  # the export meets the same refusal, and the same seed
        module = build_network(name, trained=False)
    skip_attention_masks(module)
    return module


@functools.cache
def _placed(name: str, trained: bool, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    return deepcopy(_built(name, trained)).to(device, dtype, memory_format=torch.channels_last)


def _captured(forward: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Replay `forward` as a CUDA graph. A trial of the benchmark on a CPU just calls it."""
    if device.type != "cuda":
        return forward
    # Compiling and searching must be over before the capture, and must not run on the default stream.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            forward()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = forward()

    # The graph holds only addresses, so this keeps the weights and inputs behind `forward` alive.
    def replay(_alive: object = forward) -> Any:
        graph.replay()
        return outputs

    return replay


def _runner(forward: Callable[[], Any], contender: Contender, device: torch.device) -> Runner:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def call() -> Any:
        for _ in range(contender.burst):
            outputs = forward()
        wait()
        return outputs

    def read(outputs: Any) -> list[np.ndarray]:
        return [
            tensor.float().cpu().numpy() for tensor in (outputs if isinstance(outputs, tuple) else [outputs])
        ]

    return Runner(
        call, read, lambda: {"device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU"}
    )
