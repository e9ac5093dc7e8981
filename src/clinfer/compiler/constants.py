"""The weights of a plan, packed, each once."""

from collections.abc import Callable

import numpy as np

from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.fingerprints import digest, fingerprint
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.schedule.groups import Buffer
from clinfer.compiler.subnormals import zero_subnormals
from clinfer.device.capabilities import Capabilities
from clinfer.errors import ClinferError
from clinfer.runtime.plan import Weights
from clinfer.runtime.serialisation import page_aligned

Packed = Callable[[str], np.ndarray | None]  # what another of the model's plans has packed, by its digest


class Constants:
    def __init__(self, capabilities: Capabilities, packed: Packed | None) -> None:
        """Without `packed`, nothing is."""
        self.weights: list[Weights] = []
        self.tables: set[Buffer] = set()
        self.without_subnormals: set[Buffer] = set()
        self._capabilities, self._packed = capabilities, packed
        self._numbers: dict[str, int] = {}
        self._fingerprints: dict[Tensor, str] = {}

    def number(self, buffer: Buffer) -> int:
        assert buffer.contents is not None
        made = fingerprint(buffer.contents, self._fingerprints)
        key = digest(made, buffer.dtype.name, buffer in self.without_subnormals)
        if key not in self._numbers:
            self._numbers[key] = len(self.weights)
            self.weights.append(Weights(key, self._pack(buffer, key), buffer in self.tables))
        return self._numbers[key]

    def _pack(self, buffer: Buffer, key: str) -> np.ndarray:
        assert buffer.contents is not None
        nbytes, device = int(buffer.size) * buffer.dtype.itemsize, self._capabilities
        total = nbytes + sum(item.data.nbytes for item in self.weights)
        if nbytes > device.max_allocation or total > device.memory_bytes:
            raise ClinferError(
                f"The model is too large for this device: its weights take over {total / 1e6:,.0f} MB, "
                f"one of them {nbytes / 1e6:,.0f} MB, and the device has {device.memory_bytes / 1e6:,.0f} MB "
                f"in buffers of at most {device.max_allocation / 1e6:,.0f} MB. "
                "Use precision='fp16', a quantised model or another device."
            )
        if self._packed is None:
            return np.broadcast_to(np.uint8(0), nbytes)
        if (data := self._packed(key)) is not None:
            return data
        data, values = page_aligned(nbytes), evaluate(buffer.contents)
        with np.errstate(over="ignore"):
            np.copyto(data.view(buffer.dtype).reshape(values.shape), values, casting="unsafe")
        if buffer in self.without_subnormals:
            zero_subnormals(data.view(buffer.dtype))
        return data
