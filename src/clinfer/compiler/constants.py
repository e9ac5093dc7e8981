"""The weights of a plan, packed, each once."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.fingerprints import digest, fingerprint
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.schedule.groups import Buffer
from clinfer.compiler.subnormals import zero_subnormals
from clinfer.device.capabilities import Capabilities
from clinfer.errors import ClinferError
from clinfer.host import usable_cores
from clinfer.runtime.plan import Weights
from clinfer.runtime.serialisation import page_aligned

Packed = Callable[[str], np.ndarray | None]  # what another of the model's plans has packed, by its digest
WhilePacking = Callable[[Mapping[str, Future[np.ndarray]]], object]
_BYTES_A_THREAD = 32 << 20


class Constants:
    def __init__(self, capabilities: Capabilities) -> None:
        self.tables: set[Buffer] = set()
        self.without_subnormals: set[Buffer] = set()
        self._capabilities, self._total = capabilities, 0
        self._numbers: dict[Buffer, int] = {}
        self._distinct: dict[str, tuple[int, Buffer]] = {}
        self._fingerprints: dict[Tensor, str] = {}

    def number(self, buffer: Buffer) -> int:
        if buffer not in self._numbers:
            assert buffer.contents is not None
            made = fingerprint(buffer.contents, self._fingerprints)
            key = digest(made, buffer.dtype.name, buffer in self.without_subnormals)
            if key not in self._distinct:
                self._make_room(_bytes_of(buffer))
                self._distinct[key] = len(self._distinct), buffer
            self._numbers[buffer] = self._distinct[key][0]
        return self._numbers[buffer]

    def pack(self, packed: Packed | None, meanwhile: WhilePacking) -> tuple[Weights, ...]:
        """Without `packed`, they have only their sizes."""
        buffers = {key: buffer for key, (_, buffer) in self._distinct.items()}
        found = {
            key: packed(key) if packed else np.broadcast_to(np.uint8(0), _bytes_of(buffer))
            for key, buffer in buffers.items()
        }
        missing = sorted(
            (key for key, data in found.items() if data is None), key=lambda key: -_bytes_of(buffers[key])
        )
        threads = min(usable_cores(), 1 + self._total // _BYTES_A_THREAD)
        with ThreadPoolExecutor(threads, "clinfer-pack") as pool:
            packing = {key: pool.submit(self._packed, buffers[key]) for key in missing}
            try:
                meanwhile(packing)
                found |= {key: future.result() for key, future in packing.items()}
            finally:
                pool.shutdown(cancel_futures=True)
        return tuple(
            Weights(key, data, buffers[key] in self.tables) for key, data in found.items() if data is not None
        )

    def _make_room(self, nbytes: int) -> None:
        self._total += nbytes
        total, device = self._total, self._capabilities
        if nbytes > device.max_allocation or total > device.memory_bytes:
            raise ClinferError(
                f"The model is too large for this device: its weights take over {total / 1e6:,.0f} MB, "
                f"one of them {nbytes / 1e6:,.0f} MB, and the device has {device.memory_bytes / 1e6:,.0f} MB "
                f"in buffers of at most {device.max_allocation / 1e6:,.0f} MB. "
                "Use precision='fp16', a quantised model or another device."
            )

    def _packed(self, buffer: Buffer) -> np.ndarray:
        assert buffer.contents is not None
        data = page_aligned(_bytes_of(buffer))
        room = data.view(buffer.dtype).reshape([*map(int, buffer.contents.shape)])
        values = evaluate(buffer.contents, room=room)
        if not np.may_share_memory(room, values):
            with np.errstate(over="ignore"):
                np.copyto(room, values, casting="unsafe")
        if buffer in self.without_subnormals:
            zero_subnormals(data.view(buffer.dtype))
        return data


def _bytes_of(buffer: Buffer) -> int:
    return int(buffer.size) * buffer.dtype.itemsize
