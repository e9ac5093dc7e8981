"""Saves the programs that `benchmarks.targets` compiles, each set with a list of its kernels."""

import functools
import json
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import numpy as np

import clinfer
from benchmarks import catalog
from benchmarks.catalog import MODELS, Case
from benchmarks.files import make_file, model_path
from benchmarks.target_rules import Kernel, Listing
from clinfer.compiler.graph import load_model
from clinfer.compiler.pipeline import compile_step
from clinfer.compiler.planner import Options
from clinfer.device.records import RECORDS
from clinfer.engine.session import UnbuiltSession
from clinfer.models.sources import resolve_source
from clinfer.runtime.plan import Compiled, launches_in
from clinfer.tools.decoding import loop_of
from clinfer.tools.feeds import Given
from clinfer.tools.source_folders import save_sources
from clinfer.tools.targets import AbsentModel

_PROMPT = {"batch": 1, "sequence": 128, "past": 16, "total": 144}
_STEPS = "-steps"
_HEADS = 3, 64  # of SmolLM2's cache, which the builder's file leaves open


def case_of(model: str, batch: int, open_sizes: bool) -> Case:
    """Between them the models come from both of PyTorch's exporters."""
    exporter = "dynamo" if model in catalog.HEADLINE or MODELS[model].scheme else "script"
    return Case(model, batch or MODELS[model].batch, exporter, open_sizes)


def export(model: str, batch: int, open_sizes: bool, folder: Path, offline: bool) -> Path:
    model = model.removesuffix(_STEPS)
    if model == "smollm2":
        path = folder / "smollm2" / "model.onnx"
        if not path.exists():
            from benchmarks import language_model

            draft = path.with_suffix(".partial")
            language_model.export(language_model.load(trained=False), draft, with_tokenizer=False)
            draft.replace(path)
        return path
    case = case_of(model, batch, open_sizes)
    if not model_path(case, folder).exists():
        make_file(case, folder, offline)
    return model_path(case, folder)


@functools.lru_cache(1)
def _loaded(model: str, batch: int, path: Path) -> AbsentModel:
    if model == "smollm2":
        return AbsentModel(path, sizes=_PROMPT | {"batch": batch or 1})
    feeds = case_of(model, batch, False).feeds()
    return AbsentModel(path, [Given(path, name, array) for name, array in feeds.items()])


def kernels_of(model: AbsentModel, target: str, precision: str) -> list[Kernel]:
    planned = model.kernels(model.plan(RECORDS[target], precision, fallback=False))
    return [
        Kernel(item.source, item.choice, item.kind, item.nodes, item.flops, item.rows) for item in planned
    ]


def step_kernels(
    decoder: Path | bytes, heads: tuple[int, int] | None, target: str, precision: str
) -> list[Kernel]:
    """Those of a decoder's own plans, which `TextModel` runs. Their sizes depend on the chats."""
    model, options = load_model(resolve_source(decoder)), Options(RECORDS[target], precision, packed=None)
    kernels = []
    for step in loop_of(UnbuiltSession(decoder, device=clinfer.devices()[0]), heads).steps():
        compiled = compile_step(model, step, options)
        assert isinstance(compiled, Compiled), "The decoder can't keep its cache in place."
        for item in launches_in(compiled.plan):
            kind = item.kind + " of codes" * any(note.endswith("-bit weights") for note in item.quantisation)
            kernels.append(
                Kernel(compiled.sources[item.source].text, item.choice, kind, item.nodes, None, None)
            )
    return kernels


def save_model(listing: Listing, batch: int, path: Path, folder: Path) -> None:
    if listing.model.endswith(_STEPS):
        kernels = step_kernels(path, _HEADS, listing.target, listing.precision)
    else:
        kernels = kernels_of(_loaded(listing.model, batch, path), listing.target, listing.precision)
    _save(listing, kernels, folder)


def save_camera(listing: Listing, folder: Path) -> None:
    _save(listing, camera_kernels(listing.target, listing.precision), folder)


def _save(listing: Listing, kernels: list[Kernel], folder: Path) -> None:
    sources = list(dict.fromkeys(kernel.source for kernel in kernels))
    paths = save_sources(listing.folder(folder), sources, RECORDS[listing.target].language)
    names = {source: path.name for source, path in zip(sources, paths, strict=True)}
    listed = [asdict(kernel) | {"source": names[kernel.source]} for kernel in kernels]
    listing.file(folder).write_text(json.dumps(listed))


def camera_kernels(target: str, precision: str) -> list[Kernel]:
    """What `clinfer.vision` asks for under the target's record. Any device will do to ask."""
    from clinfer import vision
    from clinfer.assess.selftest.cases import parse_model
    from clinfer.device.kernel import Kernel as DeviceKernel
    from clinfer.vision.frames import formats

    found: dict[str, Kernel] = {}

    def note(kernel: DeviceKernel, link: object, source: str, name: str) -> None:
        kernel.largest_group = RECORDS[target].max_work_group
        found.setdefault(source, Kernel(source, name, "other", (doing,), None, None))

    def session(declared: str, **metadata: str) -> clinfer.InferenceSession:
        model = parse_model(f"{declared} x", "y = Identity(x)", f"{declared} y")
        for key, value in metadata.items():
            model.metadata_props.add(key=key, value=value)
        return clinfer.InferenceSession(model, device=clinfer.devices()[0].restricted(RECORDS[target]))

    def frame(name: str) -> vision.Frame:
        planes = [np.zeros(shape, np.uint8) for shape in formats.plane_shapes(name, 1080, 1920)]
        return vision.Frame(planes, format=name, size=(1080, 1920))

    element, dtype = ("float16", np.float16) if precision == "fp16" else ("float", np.float32)
    planar, packed = session(f"{element}[1, 3, 640, 640]"), session("uint8[1, 320, 320, 3]")
    quantised = session("int8[1, 1000]", **{"y.scale": "0.1", "y.zero_point": "0"})
    # The kernels are neither built nor launched, so no result is read.
    unbuilt = {"__init__": note, "launch": mock.Mock(), "launch_exactly": mock.Mock()}
    with mock.patch.multiple(DeviceKernel, **unbuilt):
        for name in formats.FORMATS:
            doing = f"{name} to planes"
            vision.Preprocess(planar, fit="letterbox")(frame(name))
        for name in ("nv12", "bgr"):
            doing = f"{name} to interleaved bytes"
            vision.Preprocess(packed)(frame(name))
        doing, prepare = "filters", vision.Preprocess(planar)
        vision.Preprocess(planar, steps=[vision.Gaussian(1.5), vision.Sobel("magnitude")])(frame("nv12"))
        detectors = {
            "yolov5": [(1, 25200, 85)],
            "yolov8": [(1, 84, 8400)],
            "nms-free": [(1, 300, 6)],
            "yolo-nas": [(1, 8400, 80), (1, 8400, 4)],
            "detr": [(1, 100, 92), (1, 100, 4)],
            "detr-sigmoid": [(1, 300, 91), (1, 300, 4)],
            "rt-detr": [(1, 300, 84)],
        }
        readers = {name: (vision.Detect(planar, name), shapes) for name, shapes in detectors.items()}
        readers["classes"] = vision.TopK(planar), [(1, 1000)]
        readers["mask"] = vision.Segment(planar), [(1, 21, 160, 160)]
        for name, (reader, shapes) in readers.items():
            doing = name
            reader.start([np.zeros(shape, dtype) for shape in shapes], prepare.placement(frame("nv12")))
        doing = "quantised classes"
        vision.TopK(quantised).start([np.zeros((1, 1000), np.int8)], None)
    for opened in (planar, packed, quantised):
        opened.synchronize()
    return list(found.values())
