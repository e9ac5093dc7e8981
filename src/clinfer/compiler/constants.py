"""The weights of a plan, packed, each once."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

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
from clinfer.threads import Threads

Packed = Callable[[str], np.ndarray | None]  # what another of the model's plans has packed, by its digest
WhilePacking = Callable[[Mapping[str, Future[np.ndarray]]], object]
_BYTES_A_THREAD = 32 << 20


@dataclass(frozen=True)
class Unpacked:
    buffer: Buffer
    is_table: bool
    without_subnormals: bool

    @property
    def nbytes(self) -> int:
        return _bytes_of(self.buffer)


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

    def unpacked(self) -> dict[str, Unpacked]:
        return {
            key: Unpacked(buffer, buffer in self.tables, buffer in self.without_subnormals)
            for key, (_, buffer) in self._distinct.items()
        }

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


def pack(
    unpacked: dict[str, Unpacked], packed: Packed | None, meanwhile: WhilePacking
) -> tuple[Weights, ...]:
    """Empties `unpacked`, so that no weight need outlive its packing. Without `packed`, gives only sizes."""
    tables = {key for key, item in unpacked.items() if item.is_table}
    nbytes = {key: item.nbytes for key, item in unpacked.items()}
    found = {key: packed(key) if packed else np.broadcast_to(np.uint8(0), nbytes[key]) for key in unpacked}
    missing = sorted((key for key, data in found.items() if data is None), key=lambda key: -nbytes[key])
    with Threads(min(usable_cores(), 1 + sum(nbytes.values()) // _BYTES_A_THREAD), "clinfer-pack") as pool:
        packing = {key: pool.submit(_packed, unpacked.pop(key)) for key in missing}
        unpacked.clear()
        try:
            meanwhile(packing)
            found |= {key: future.result() for key, future in packing.items()}
        finally:
            pool.shutdown(cancel_futures=True)
    return tuple(Weights(key, data, key in tables) for key, data in found.items() if data is not None)


def _packed(item: Unpacked) -> np.ndarray:
    contents, dtype = item.buffer.contents, item.buffer.dtype
    assert contents is not None
    data = page_aligned(item.nbytes)
    room = data.view(dtype).reshape([*map(int, contents.shape)])
    values = evaluate(contents, room=room)
    if not np.may_share_memory(room, values):
        with np.errstate(over="ignore"):
            np.copyto(room, values, casting="unsafe")
    if item.without_subnormals:
        zero_subnormals(data.view(dtype))
    return data


def _bytes_of(buffer: Buffer) -> int:
    return int(buffer.size) * buffer.dtype.itemsize
