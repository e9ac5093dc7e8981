"""Reads profiles that cProfile and py-spy wrote earlier."""

import marshal
import re
from pathlib import Path
from typing import Any

from clinfer.assess.profile import places, pyspy
from clinfer.assess.profile.result import PROFILE
from clinfer.assess.profile.source import Sources
from clinfer.assess.profile.spans import Activity, Cause, Claim, Frame, Kind, Recording, Span
from clinfer.errors import ClinferError
from clinfer.files import decode_text, read_at_most

_SUFFIXES = (".prof", ".pstats", ".out", ".txt", ".raw", ".folded", ".json", ".speedscope", ".svg")
MOST_BYTES = 256 << 20
_TINY_CALL_SECONDS = 20e-6
_LONGEST_STRAIGHT_SECONDS = 200e-6  # Python without a loop takes less, so the rest is operators and ufuncs
_CALL_DEPTH = 30
_MARSHALLED_DICTIONARY = (b"{", b"\xfb")
_WHAT_IS_READ = (
    "Give a file from `python -m cProfile -o FILE`, or from `py-spy record --native --idle --format raw` "
    "(or speedscope). Flame graphs won't do."
)

Function = tuple[str, int, str]  # cProfile's key: file, first line, name


def is_recording(path: Path) -> bool:
    """As against a script. cProfile's files go by many names, so their first byte counts too."""
    if path.suffix.lower() in _SUFFIXES or not path.is_file():
        return path.suffix.lower() in _SUFFIXES
    with path.open("rb") as file:
        return _is_cprofile(file.read(4096))


def _is_cprofile(content: bytes) -> bool:
    return content[:1] in _MARSHALLED_DICTIONARY and b"\0" in content


def read_recording(path: Path, rate: int) -> Recording:
    content = read_at_most(path, MOST_BYTES, "Record a shorter run.")
    if _is_cprofile(content):
        return _read_cprofile(content, path)
    try:
        text = decode_text(content).lstrip()
    except UnicodeError as error:
        raise ClinferError(f"Can't read {path}: {error}. {_WHAT_IS_READ}") from None
    if not text or text[0] in "<[":
        raise ClinferError(f"{path} holds no samples that can be read. {_WHAT_IS_READ}")
    if text[0] == "{":
        if f'"{PROFILE.tag}"' in text[:100]:
            raise ClinferError(f"{path} is a finished profile. Give it to `clinfer advise`.")
        stacks = list(pyspy.parse_speedscope(content, str(path)))
        return pyspy.to_recording(stacks, 1.0, len(stacks), "py-spy file")
    stacks = list(pyspy.parse_raw(text, str(path)))
    return pyspy.to_recording(stacks, 1 / rate, round(sum(count for _, _, count in stacks)), "py-spy file")


def _read_cprofile(content: bytes, path: Path) -> Recording:
    try:
        spans = _cprofile_spans(marshal.loads(content))
    except (EOFError, ValueError, TypeError, AttributeError, LookupError, MemoryError) as error:
        raise ClinferError(f"{path} is cut short, or is not a file that cProfile wrote ({error}).") from error
    note = (
        "cProfile sees neither operators nor numpy's ufuncs, and slows Python calls down. Only slow "
        "functions that use @ or have no loop are credited with them. Profile the program itself for a "
        "better split."
    )
    return Recording(tuple(spans), "cProfile file", None, (note,))


def _cprofile_spans(stats: dict[Function, Any]) -> list[Span]:
    sources = Sources()
    importing = _fraction_under_startup(stats)
    spans = []
    for function, (_, calls, own_seconds, _, callers) in stats.items():
        for caller, (caller_calls, _, seconds, _) in (callers or {None: (calls, 0, own_seconds, 0)}).items():
            stack = _stack(function, caller, stats)
            startup = importing[function] if _is_program(function) else importing.get(caller or function, 0.0)
            startup = 1.0 if places.is_startup(stack) else startup
            activity = _judge(function, stack, seconds / max(caller_calls, 1), sources)
            spans += [
                Span(Activity(stack, Kind.STARTUP), seconds * startup),
                Span(activity, seconds * (1 - startup)),
            ]
    return spans


def _frame(function: Function) -> Frame:
    file, line, name = function
    return Frame(str(file), str(name), int(line))


def _is_program(function: Function) -> bool:
    return function[2] == "<module>" and places.is_own(_frame(function))


def _stack(function: Function, caller: Function | None, stats: dict[Function, Any]) -> tuple[Frame, ...]:
    """cProfile keeps only pairs of calls, so the way to the user's code follows the costliest callers."""
    chain = [function]
    if function[0] != "~" and places.is_own(_frame(function)):
        caller = None
    while caller in stats and caller not in chain and caller is not None:
        chain.append(caller)
        if caller[0] != "~" and places.is_own(_frame(caller)):
            break
        callers = stats[caller][4]
        caller = max(callers, key=lambda above: callers[above][3], default=None)
    return tuple(_frame(link) for link in reversed(chain) if link[0] != "~")


def _fraction_under_startup(stats: dict[Function, Any]) -> dict[Function, float]:
    fractions = {
        function: float(function[0] != "~" and places.is_startup([_frame(function)])) for function in stats
    }
    # The program is started by the same built-in `exec` that runs imported modules, so it inherits nothing.
    undecided = [
        function for function, fraction in fractions.items() if not fraction and not _is_program(function)
    ]
    for _ in range(_CALL_DEPTH):
        for function in undecided:
            callers = stats[function][4]
            total = sum(times[3] for times in callers.values())
            inherited = sum(times[3] * fractions.get(caller, 0.0) for caller, times in callers.items())
            fractions[function] = inherited / total if total else 0.0
    return fractions


def _judge(function: Function, stack: tuple[Frame, ...], call_seconds: float, sources: Sources) -> Activity:
    file, _, name = function
    is_long = call_seconds >= _TINY_CALL_SECONDS
    if not stack:
        return Activity(stack, Kind.STARTUP)
    package = places.package_of(stack[-1].file)
    if (
        file == "~"
    ):  # a built-in, named as <method 'read' of '_io.FileIO' objects> or <built-in method time.sleep>
        words = re.findall(r"\w+", re.sub(r"^<(built-in )?(method|function)| objects>$| of ", " ", name))
        callee = words[0] if name.startswith("<method") else words[-1]
        package = next((word for word in words if word in places.NUMERIC_PACKAGES), package)
        if callee in places.IO_CALLS or (callee == "acquire" and is_long):
            return Activity(stack, Kind.IO, Claim.WAITING_FOR_IO)
    if package in places.NUMERIC_PACKAGES:
        if is_long:
            return Activity(stack, Kind.NUMERIC, library=package, call_seconds=call_seconds)
        return Activity(stack, Kind.INTERPRETER, cause=Cause.TINY_CALLS)
    if file == "~" or not places.is_own(stack[-1]):
        own_builtin = not is_long and places.is_own(stack[-1])
        return Activity(stack, Kind.INTERPRETER, cause=Cause.OBJECTS if own_builtin else Cause.OTHERS)
    if sources.has_matrix_product(stack[-1]):
        if is_long:
            return Activity(stack, Kind.NUMERIC)
        return Activity(stack, Kind.INTERPRETER, cause=Cause.TINY_CALLS)
    if call_seconds > _LONGEST_STRAIGHT_SECONDS and sources.is_straight_array_code(stack[-1]):
        return Activity(stack, Kind.NUMERIC)
    return Activity(stack, Kind.INTERPRETER, cause=Cause.OBJECTS)
