"""A thread that wakes at irregular moments and records every other thread's stack and state."""

import _thread
import contextlib
import operator
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from types import FrameType

from . import probe
from .log import Log
from .pace import Pace
from .stacks import Stacks, callers, may_be_in_call, suspended_tasks

# A thread that has the GIL hands it over after the switch interval. The shorter that is, the nearer a sample
# lies to the moment it was due. The longer one lets the sampler finish a probe, and spares threads that
# compete for the GIL, which pay for every switch.
_SWITCH_PROMPTLY = 50e-6  # at 10 µs the sampler never really sleeps, and starves a holder on its own core
_SWITCH_CALMLY = 500e-6
_CONTENTION_MEMORY = 0.25  # seconds
# Native code was keeping the GIL if the sampler timed out on it so often, while its holder computed so long.
_HELD_WAKE_UPS = 8
_HELD_SECONDS = 500e-6
_SHORTEST_PAUSE = 200e-6  # lets the program take the GIL back between two samples
_FLUSH_SECONDS = 0.05
_GPU_CHECK_SECONDS = 1.0
_LIBRARIES_SECONDS = 1.0
_FOLLOW_EVERY = 16  # one sample in so many follows a native call to its end, to learn how long calls are

Leaf = tuple[FrameType, int]  # a thread's innermost frame, and its instruction
Entry = tuple[int, int, str]  # a thread, its stack's number, and its state


class Sampler:
    def __init__(self, log: Log, rate: float) -> None:
        self._log, self._rate = log, rate
        self._stacks, self._probe = Stacks(log), probe.Probe()
        self._own_switch_interval = sys.getswitchinterval()
        self._contended_until = self._flush_due = self._gpu_check_due = 0.0
        self._libraries_due = time.monotonic() + _LIBRARIES_SECONDS
        self._count = 0
        self._threads = [_thread.get_native_id()]
        self._last_in_python: dict[int, Entry] = {}
        self._stopping = False
        self._alive = _thread.allocate_lock()
        self._alive.acquire()
        self._pace = Pace(rate, time.monotonic())
        _thread.start_new_thread(self._run, ())  # unknown to `threading`, so the program never joins it

    def stop(self) -> None:
        self._stopping = True
        self._note_libraries()
        if self._alive.acquire(timeout=1):
            self._alive.release()

    def _run(self) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the program's
            probe.wake_on_time()
            while not self._stopping and self._keep_log():
                if self._rate:
                    self._sample()
                else:
                    time.sleep(_FLUSH_SECONDS)
        finally:
            if self._rate:
                sys.setswitchinterval(self._own_switch_interval)
            self._alive.release()

    def _keep_log(self) -> bool:
        reached = self._pace.slot_end
        if reached >= self._gpu_check_due:
            found = probe.has_gpu_open()
            self._gpu_check_due = float("inf") if found else reached + _GPU_CHECK_SECONDS
            self._log.add(gpu=found)
            if found:
                self._probe.long_call_seconds = probe.LONG_CALL_BESIDE_GPU_SECONDS
        if time.monotonic() >= self._libraries_due:
            self._note_libraries()
        if self._rate and reached < self._flush_due:
            return True
        self._flush_due = reached + _FLUSH_SECONDS
        return self._log.flush()

    def _note_libraries(self) -> None:
        self._libraries_due = time.monotonic() + _LIBRARIES_SECONDS
        imported = {name for name in probe.CUDA_LIBRARIES if sys.modules.get(name)}
        self._log.add(libraries=sorted(imported | probe.cuda_libraries(os.getpid())))

    def _sample(self) -> None:
        pause = max(self._pace.due - time.monotonic(), _SHORTEST_PAUSE)
        cpu_before = {thread: probe.cpu_seconds(thread) for thread in self._threads}
        wake_ups = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        if self._pace.slot_end >= self._contended_until:
            sys.setswitchinterval(_SWITCH_PROMPTLY)
        leaves = _sleep_then_look(pause)
        wake_ups = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - wake_ups
        overran = []  # threads that computed on while we waited for the GIL; one wake-up is the pause's own
        if wake_ups > 1:
            limit = pause + _HELD_SECONDS
            overran = [
                thread for thread, cpu in cpu_before.items() if probe.cpu_seconds(thread) - cpu > limit
            ]
        with contextlib.suppress(KeyError, OSError, RuntimeError):  # a task or variable went while being read
            self._record(leaves, overran, overran if wake_ups > _HELD_WAKE_UPS else [])

    def _record(self, leaves: dict[int, Leaf], overran: list[int], holders: list[int]) -> None:
        now = time.monotonic()
        # A thread that has ended since has no kernel id to ask for.
        threads = {ident: probe.kernel_thread_id(ident) for ident in sys._current_frames() if ident in leaves}
        self._threads = list(threads.values())
        states = self._probe.states([threads[ident] for ident in threads if may_be_in_call(*leaves[ident])])
        latest = sys._current_frames()
        del latest[_thread.get_ident()]
        seen = []
        for ident, thread in threads.items():
            frame, instruction = leaves[ident]
            # Now and then a thread takes the GIL back during the probe, which shows that it wanted it.
            moved = latest.get(ident) is not frame or frame.f_lasti != instruction
            state = probe.PYTHON if moved else states.get(thread, probe.PYTHON)
            if thread in holders and state == probe.PYTHON and may_be_in_call(frame, instruction):
                state = probe.HELD
            stack = callers(frame)
            seen.append((thread, self._stacks.number(stack, instruction), state))
            if state in (probe.BLOCKED, probe.ASLEEP):
                tasks = suspended_tasks(stack)
                seen += [(thread, self._stacks.number(task, task[0].f_lasti), probe.AWAIT) for task in tasks]
        seen = self._as_when_due(seen, overran)
        busy = [entry for entry in seen if entry[2] in (probe.PYTHON, probe.HELD, probe.NATIVE)]
        self._count += 1
        if len(busy) == 1 and busy[0][2] == probe.NATIVE and self._count % _FOLLOW_EVERY == 0:
            self._log.add(followed=busy[0][1], seconds=self._probe.rest_of_call(busy[0][0]))
            now = time.monotonic()
        if sum(state != probe.NATIVE for _, _, state in busy) > 1:
            self._contended_until = now + _CONTENTION_MEMORY
        start, due = self._pace.slot_end, self._pace.due
        slots = self._pace.advance(now)
        # A call that kept the GIL was there at every sample that it held up.
        samples = slots if any(state == probe.HELD for _, _, state in seen) else 1
        self._log.add(start=start, end=self._pace.slot_end, threads=seen, slots=slots, samples=samples)
        # Only a thread that wants the GIL pays. Our own waking stands in for its, which we can't see.
        stopped = any(state == probe.PYTHON for _, _, state in seen)
        self._pace.charge(time.monotonic() - due if stopped else 0)

    def _as_when_due(self, seen: list[Entry], overran: list[int]) -> list[Entry]:
        """A loop of tiny calls that let the GIL go can keep us out until it ends, in a long call or a wait.

        Had the thread been there when the sample was due, the GIL would have been free.
        """
        self._last_in_python.update((entry[0], entry) for entry in seen if entry[2] == probe.PYTHON)
        if len(overran) != 1 or any(state in (probe.PYTHON, probe.HELD) for _, _, state in seen):
            return seen
        return [self._last_in_python.get(entry[0], entry) if entry[0] in overran else entry for entry in seen]


def _sleep_then_look(seconds: float) -> dict[int, Leaf]:
    """Where every other thread stands on waking. No bytecode runs meanwhile, so we keep the GIL."""
    frames: dict[int, FrameType] = {}
    instructions: list[int] = []
    # These two are lazy: each is evaluated by the step that consumes it.
    current = chain.from_iterable(map(dict.items, map(operator.call, [sys._current_frames])))
    last_run = map(operator.attrgetter("f_lasti"), chain.from_iterable(map(dict.values, [frames])))
    steps: list[Callable[[], None]] = [
        partial(time.sleep, seconds),
        partial(sys.setswitchinterval, _SWITCH_CALMLY),
        partial(frames.update, current),
        partial(instructions.extend, last_run),
    ]
    list(map(operator.call, steps))
    leaves = dict(zip(frames, zip(frames.values(), instructions, strict=True), strict=True))
    del leaves[_thread.get_ident()]
    frames.clear()  # it holds this very frame, and the cycle would keep the program's frames alive
    return leaves
