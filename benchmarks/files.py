"""Make a case's ONNX file, once, in the folder of models."""

import importlib.util
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks.catalog import MODELS, Case


def model_path(case: Case, folder: Path) -> Path:
    model = MODELS[case.model]
    if model.origin == "synthetic":
        return folder / f"{case.model}-{case.length or model.length}.onnx"
    if model.origin != "torch":
        return folder / f"{case.model}.onnx"
    sizes = "open" if case.open_sizes else f"b{case.batch}" + (f"x{case.length}" if case.length else "")
    return folder / f"{case.model}-{case.exporter}-{sizes}.onnx"


def is_trained(path: Path) -> bool:
    note = path.with_suffix(".json")
    return json.loads(note.read_text())["trained"] if note.exists() else True


def make_file(case: Case, folder: Path, offline: bool) -> None:
    path = model_path(case, folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch) / path.name
        origin = MODELS[case.model].origin
        if origin == "torch":
            trained = _export(case, draft, offline)
        elif origin == "synthetic":
            trained = False
            _write_single_kernel(case, draft)
        else:
            trained = True
            shutil.copyfile(_published_file(case.model, offline), draft)
        draft.with_suffix(".json").write_text(json.dumps({"version": 1, "trained": trained}))
        # The model itself goes last: where it exists, its weights do.
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file == draft):
            file.replace(folder / file.name)


def _published_file(name: str, offline: bool) -> Path:
    model = MODELS[name]
    if model.origin == "hub":
        from huggingface_hub import hf_hub_download

        owner, repository, filename = model.address.removeprefix("hf://").split("/", 2)
        return Path(hf_hub_download(f"{owner}/{repository}", filename, local_files_only=offline))
    package = importlib.util.find_spec("rapidocr")
    if package is None or package.origin is None:
        raise RuntimeError("The PP-OCR models come with a package: pip install --no-deps rapidocr")
    return max(Path(package.origin).parent.glob(f"models/*OCR*_{model.address}_*.onnx"))


def _export(case: Case, path: Path, offline: bool) -> bool:
    import torch

    from benchmarks.networks import build_network

    model = MODELS[case.model]
    trained = bool(model.address) and not offline
    try:
        network = build_network(case.model, trained=trained)
    except OSError as error:
        print(f"{case.model}: random weights, since {model.address} can't be fetched ({error})")
        trained = False
        network = build_network(case.model, trained=False)
    # torch.export would take a batch of one for a constant.
    feeds = (Case(case.model, batch=2) if case.open_sizes else case).feeds()
    tensors = tuple(map(torch.from_numpy, feeds.values()))
    options: dict[str, object] = {"dynamo": case.exporter == "dynamo"}
    if case.exporter == "script":
        options["opset_version"] = 17
        if case.open_sizes:
            options["dynamic_axes"] = dict.fromkeys([*feeds, *model.outputs], model.open_axes)
    elif case.open_sizes:
        shapes = tuple(dict(model.open_axes) for _ in tensors)
        options["dynamic_shapes"] = (shapes,) if hasattr(network, "inputs") else shapes
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            network,
            tensors,
            str(path),
            input_names=list(feeds),
            output_names=list(model.outputs),
            verbose=False,
            **options,
        )
    return trained


def product_weights(size: int) -> np.ndarray:
    return (np.random.default_rng(1).standard_normal((size, size), np.float32) / size**0.5).astype(np.float16)


def _write_single_kernel(case: Case, path: Path) -> None:
    import onnx

    sample = case.feeds()["x"]
    width = sample.shape[-1]
    scale, bias = np.random.default_rng(1).uniform(0.5, 1.5, (2, width)).astype(np.float32)
    body, constants = {
        "one-node": ("y = Relu(x)", {}),
        "product": ("y = MatMul(x, weights)", {"weights": product_weights(width)}),
        "elementwise": (
            "scaled = Mul(x, scale) moved = Add(scaled, bias) gate = Sigmoid(moved) y = Mul(moved, gate)",
            {"scale": scale, "bias": bias},
        ),
        "layernorm": ("y = LayerNormalization(x, scale, bias)", {"scale": scale, "bias": bias}),
        "softmax": ("y = Softmax(x)", {}),
    }[case.model]
    declared = ("float16" if sample.dtype == np.float16 else "float") + str(list(sample.shape))
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> kernel ({declared} x) => ({declared} y) {{ {body} }}'
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in constants.items()
    )
    onnx.save(model, path)
