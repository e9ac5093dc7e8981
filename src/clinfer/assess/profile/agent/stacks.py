"""Gives each distinct Python stack a number, and describes it in the log once."""

import itertools
import opcode
import sys
from types import CodeType, FrameType

from .log import Log

_ARRAY_PACKAGES = ("numpy", "torch", "pandas", "cupy", "jaxlib")
_OPTIMIZED = 0x1  # a code flag: a function, whose locals are not a real dictionary
_MOST_TASKS = 16
_MOST_FRAMES = 200
_YIELD_POINTS = {code for name, code in opcode.opmap.items() if "BACKWARD" in name or name == "RESUME"}

Key = tuple[tuple[int, int], ...]  # each frame's code and instruction


class Stacks:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._numbers: dict[Key, int] = {}
        self._code: dict[int, CodeType] = {}  # kept alive so that ids stay unique

    def number(self, frames: list[FrameType], instruction: int) -> int:
        """`frames` runs from the innermost, which was at `instruction`, outwards."""
        leaf = frames[0]
        key = ((id(leaf.f_code), instruction), *[(id(frame.f_code), frame.f_lasti) for frame in frames[1:]])
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = len(self._numbers)
            self._code.update((id(frame.f_code), frame.f_code) for frame in frames)
            passed = list(itertools.islice(leaf.f_code.co_positions(), max(instruction, 0) // 2 + 1))
            position = passed[-1]
            # A jump that the compiler added has no line of its own.
            leaf_line = next((place[0] for place in reversed(passed) if place[0]), None)
            lines = [leaf_line] + [frame.f_lineno for frame in frames[1:]]
            described = [
                (frame.f_code.co_filename, frame.f_code.co_qualname, line or 0)
                for frame, line in zip(frames, lines, strict=True)
            ]
            self._log.add(stack=number, frames=described[::-1], position=position, arrays=_arrays_in(leaf))
        return number


def may_be_in_call(frame: FrameType, instruction: int) -> bool:
    """False at the instructions where the interpreter only hands the GIL over, which need no probe."""
    return frame.f_code.co_code[instruction] not in _YIELD_POINTS


def callers(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    if len(frames) > _MOST_FRAMES:  # deep recursion: both ends say all there is to say
        del frames[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
    return frames


def suspended_tasks(frames: list[FrameType]) -> list[list[FrameType]]:
    """The stacks of the tasks that this thread's event loop waits for, if it is waiting."""
    if not frames[0].f_code.co_filename.endswith(("selectors.py", "asyncio/runners.py")):
        return []
    for frame in frames:
        if frame.f_code.co_qualname in ("BaseEventLoop.run_forever", "Runner.run"):
            owner = frame.f_locals["self"]
            tasks = sys.modules["asyncio"].all_tasks(getattr(owner, "_loop", owner))
            chains = [_await_chain(task.get_coro()) for task in itertools.islice(tasks, _MOST_TASKS)]
            return [chain for chain in chains if chain]
    return []


def _await_chain(coroutine: object) -> list[FrameType]:
    frames = []
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None)
    return frames[::-1]


def _arrays_in(frame: FrameType) -> dict[str, tuple[int, int, bool]]:
    """Rank, host bytes and being on a GPU, of the arrays that a frame can name, `self.weights` included."""
    code = frame.f_code
    if code.co_filename.startswith("<frozen"):
        return {}
    names = code.co_names
    local = frame.f_locals
    values = {name: frame.f_globals[name] for name in names if name in frame.f_globals} | dict(local)
    if (
        code.co_flags & _OPTIMIZED
        and sys.version_info < (3, 13)
        and not {"locals", "vars", "exec"} & {*names}
    ):
        local.clear()  # only a snapshot, which would keep the program's arrays alive
    try:
        attributes = object.__getattribute__(values["self"], "__dict__")
        values |= {f"self.{name}": attributes[name] for name in names if name in attributes}
    except (KeyError, AttributeError):
        pass
    arrays = {}
    for name, value in values.items():
        kind = type(value)
        if kind.__name__ in ("ndarray", "Tensor", "Parameter") and kind.__module__.startswith(
            _ARRAY_PACKAGES
        ):
            try:
                on_gpu = kind.__module__.startswith("cupy") or bool(getattr(value, "is_cuda", False))
                arrays[name] = (int(value.ndim), 0 if on_gpu else int(value.nbytes), on_gpu)
            except (AttributeError, RuntimeError):  # sparse tensors have no size in bytes
                continue
    return arrays
