"""What every backend offers, and how a side is named on the command line."""

import importlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from clinfer.assess.bench.machine import cpu_name
from clinfer.assess.bench.model import ModelFacts
from clinfer.errors import ClinferError
from clinfer.tools.tensors import Shape, Tensors

_BACKENDS = ("clinfer", "onnxruntime", "openvino", "torch")
_TORCH_FLAGS = ("cpu", "graph", "compile")
_FORMS = (
    "clinfer:DEVICE, onnxruntime[:cpu|cuda|tensorrt|migraphx], openvino[:DEVICE], "
    "torch:FILE.py:FUNCTION, or a server's URL"
)


class Missing(ClinferError):
    """The backend, or the device that it needs, is not on this machine."""


@dataclass(frozen=True)
class Configuration:
    name: str
    backend: str
    target: str = ""
    precision: str = "fp32"
    flags: frozenset[str] = frozenset()
    token: str | None = field(default=None, repr=False)


def parse_configuration(text: str, token: str | None = None) -> Configuration:
    """BACKEND[:TARGET][@FLAG]..."""
    parts = re.fullmatch(r"(?s)(.*?)((?:@[a-z]+(?:16|32)?)*)", text.strip())
    assert parts is not None
    flags = frozenset(parts[2].split("@")[1:])
    backend, _, target = parts[1].partition(":")
    backend = backend.lower()
    if backend in ("http", "https"):
        backend, target = "server", parts[1]
        _check_url(target)
        if token and not (token.isascii() and token.isprintable()):  # the HTTP client's error would quote it
            raise ClinferError("The token holds a line break, or another character that HTTP can't send.")
    elif backend not in _BACKENDS or (backend == "torch" and not target):
        raise ClinferError(f"--against '{text}' is none of: {_FORMS}.")
    allowed = ("fp32", "fp16", *(_TORCH_FLAGS if backend == "torch" else ()))
    if not flags <= set(allowed):
        raise ClinferError(f"--against '{text}' can end only in {', '.join('@' + flag for flag in allowed)}.")
    precision = "fp16" if "fp16" in flags else "fp32"
    return Configuration(
        text.strip(), backend, target, precision, flags, token if backend == "server" else None
    )


def _check_url(url: str) -> None:
    try:
        address = urlsplit(url)
        valid = address.hostname and address.port != 0 and not address.query and address.username is None
    except ValueError:
        valid = False
    if not valid:
        raise ClinferError(
            "A server's URL has the form http://HOST:PORT[/v2/models/NAME]. Give a token with --token."
        )


def require(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Missing(
            f"'{package}' is not installed ({error}). Install it with: pip install {package}"
        ) from None


def host_device(driver: str | None = None) -> dict[str, str | None]:
    return {"name": cpu_name(), "kind": "cpu", "driver": driver}


class Backend:
    api = "cpu"
    lanes = 1  # requests that it takes at once
    version: str | None = None
    device: dict[str, str | None]

    def __init__(self, configuration: Configuration, model: ModelFacts, shapes: Mapping[str, Shape]) -> None:
        """`shapes` hold for every request, so a backend may compile for them."""
        raise NotImplementedError

    def run(self, inputs: Tensors) -> Tensors:
        """From arrays on the host to arrays on the host."""
        raise NotImplementedError

    def step(self, inputs: dict[str, Any], carried: Collection[str]) -> dict[str, Any]:
        """Like `run`, but the `carried` outputs come back as inputs, so they may stay on the device."""
        return self.run(inputs)
