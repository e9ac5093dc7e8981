"""The weights of a plan, packed, each once."""

import hashlib

import numpy as np

from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.schedule.groups import Buffer
from clinfer.compiler.subnormals import zero_subnormals
from clinfer.device.capabilities import Capabilities
from clinfer.errors import ClinferError
from clinfer.runtime.plan import Weights
from clinfer.runtime.serialisation import page_aligned


class Constants:
    def __init__(self, capabilities: Capabilities, *, packs: bool = True) -> None:
        self.weights: list[Weights] = []
        self.tables: set[Buffer] = set()
        self.without_subnormals: set[Buffer] = set()
        self._capabilities, self._packs = capabilities, packs
        self._numbers: dict[Buffer | str, int] = {}

    def number(self, buffer: Buffer) -> int:
        if buffer not in self._numbers:
            weights = self._pack(buffer)
            self._numbers[buffer] = self._numbers.setdefault(weights.digest, len(self.weights))
            if self._numbers[buffer] == len(self.weights):
                self.weights.append(weights)
        return self._numbers[buffer]

    def _pack(self, buffer: Buffer) -> Weights:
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
        if not self._packs:
            return Weights(str(len(self.weights)), np.broadcast_to(np.uint8(0), nbytes), False)
        data, values = page_aligned(nbytes), evaluate(buffer.contents)
        with np.errstate(over="ignore"):
            np.copyto(data.view(buffer.dtype).reshape(values.shape), values, casting="unsafe")
        if buffer in self.without_subnormals:
            zero_subnormals(data.view(buffer.dtype))
        return Weights(hashlib.sha256(data.data).hexdigest(), data, buffer in self.tables)
