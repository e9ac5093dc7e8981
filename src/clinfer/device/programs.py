"""Build programs on all cores, and keep their binaries on disk."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import pyopencl as cl

from clinfer.device import cache, host
from clinfer.device.compilers import Compilers
from clinfer.device.context import Context
from clinfer.device.probe.vendor import DriverError, build_options, for_exact_architecture
from clinfer.device.quirks import quirks_of
from clinfer.errors import ClinferError

_KIND = "programs"
_MAX_THREADS = 12  # each holds a compiler of its own, of up to 200 MB
_SOURCES_A_PROCESS = 4  # with fewer, starting the process costs more than it saves
_DEVICE_BYTES_A_PROCESS = 4 << 30  # its context may take an eighth of that
_imported: dict[str, bytes] = {}  # kept off the disk, so that a bad bundle can't spoil other programs' runs


@dataclass(frozen=True)
class Source:
    """OpenCL C that holds one kernel.

    With `exact_architecture`, inline PTX that starts with `//LATE ` is uncommented after compiling, and the
    PTX is loaded again for the GPU's exact architecture (sm_90a), which source can't ask for.
    """

    text: str
    exact_architecture: bool = False


class BuildError(ClinferError):
    """The driver refused a program."""

    refused: tuple[Source, ...] = ()


def build_programs(
    context: Context,
    sources: Sequence[Source],
    progress: Callable[[int, int], None] | None = None,
    compilers: Compilers | None = None,
) -> tuple[list[cl.Program], int]:
    """A program for each source, and how many were compiled from source.

    `progress(done, total)` is called on this thread, and counts only those. A caller who builds many times
    may keep `compilers` running in between.
    """
    context.check_process()
    distinct = list(dict.fromkeys(sources))
    ways = {quirk.builds_in for quirk in quirks_of(context.listing)}
    threads = 1 if "turn" in ways else min(host.usable_cores(), _MAX_THREADS)
    programs = _in_parallel(partial(_from_cache, context), distinct, threads)
    # The longest go first, so that no core is left with one of them at the end.
    missing = [source for source in distinct if source not in programs]
    missing.sort(key=lambda source: -len(source.text))
    processes = min(threads, len(missing) // _SOURCES_A_PROCESS) if "processes" in ways else 0
    if context.listing.kind == "gpu":
        # Each opens a context. Many programs that each start a dozen stall NVIDIA's driver for minutes.
        # So only the tuner, which must have the device to itself anyway, builds in processes.
        processes = (
            min(processes, context.listing.memory_bytes // _DEVICE_BYTES_A_PROCESS) if compilers else 0
        )
    if processes > 1:
        with nullcontext(compilers) if compilers else Compilers(context.library, context.listing) as running:
            programs |= _in_parallel(partial(_compile_apart, context, running), missing, processes, progress)
    else:
        programs |= _in_parallel(partial(_compile, context), missing, threads, progress)
    return [programs[source] for source in sources], len(missing)


def build_uncached(context: Context, text: str) -> cl.Program:
    return _built(context, cl._cl._Program(context.cl, text))


def export_binaries(context: Context, sources: Sequence[Source]) -> list[bytes]:
    """Binaries that a device with the same identity can load."""
    binaries = {source: cache.read(_KIND, _key(context, source)) for source in sources}
    missing = [source for source, binary in binaries.items() if not binary]
    built = dict(zip(missing, build_programs(context, missing)[0], strict=True))
    return [bytes(binaries[source] or _binary_of(context, built[source])) for source in sources]


def import_binaries(context: Context, sources: Sequence[Source], binaries: Sequence[bytes]) -> None:
    """Let `build_programs` use these exported binaries, for the life of this process.

    The caller must have checked that they come from a like device: a driver may crash on another's.
    """
    for source, binary in zip(sources, binaries, strict=True):
        _imported[_key(context, source)] = bytes(binary)


def _key(context: Context, source: Source) -> str:
    options = build_options(context.language)
    return cache.cache_key(context.identity, options, str(source.exact_architecture), source.text)


def _in_parallel(
    make: Callable[[Source], cl.Program | None],
    sources: Sequence[Source],
    threads: int,
    progress: Callable[[int, int], None] | None = None,
) -> dict[Source, cl.Program]:
    """Even one build goes to another thread, which leaves this one free to take Ctrl-C."""
    if progress and sources:
        progress(0, len(sources))
    pool = ThreadPoolExecutor(threads, "clinfer-build")
    try:
        futures = {pool.submit(make, source): source for source in sources}
        programs, refusals = {}, {}
        for done, future in enumerate(as_completed(futures), 1):
            if isinstance(error := future.exception(), BuildError):
                refusals[futures[future]] = error
            elif (program := future.result()) is not None:
                programs[futures[future]] = program
            if progress:
                progress(done, len(sources))
        for error in refusals.values():
            error.refused = tuple(refusals)
            raise error
        return programs
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _from_cache(context: Context, source: Source) -> cl.Program | None:
    key = _key(context, source)
    binary = cache.read(_KIND, key) or _imported.get(key)
    if not binary:
        return None
    try:
        return _from_binary(context, bytes(binary))
    except (BuildError, cl.Error):
        return None


def _compile(context: Context, source: Source) -> cl.Program:
    try:
        program = build_uncached(context, source.text)
        if source.exact_architecture:
            binary = for_exact_architecture(_binary_of(context, program))
            program = _from_binary(context, binary)
        else:
            program.all_kernels()  # Mali finishes compiling only now; a binary taken earlier loads slowly
            binary = _binary_of(context, program)
    except cl.Error as error:
        raise BuildError(f"{context.listing.name} refused a kernel: {error}") from error
    if binary:
        cache.write(_KIND, _key(context, source), [binary])
    return program


def _compile_apart(context: Context, compilers: Compilers, source: Source) -> cl.Program:
    try:
        binary = compilers.compile(source.text, context.language, source.exact_architecture)
    except DriverError as error:
        raise BuildError(f"{context.listing.name} could not build a kernel: {error}.") from None
    if binary is None:
        return _compile(context, source)
    try:
        program = _from_binary(context, binary)
    except (BuildError, cl.Error):
        return _compile(context, source)
    cache.write(_KIND, _key(context, source), [binary])
    return program


def _from_binary(context: Context, binary: bytes) -> cl.Program:
    return _built(context, cl._cl._Program(context.cl, [context.handle], [binary]))


def _built(context: Context, program: "cl._cl._Program") -> cl.Program:
    # Below Program.build, which adds a cache and options of its own, and warns about every build log.
    try:
        program._build(options=build_options(context.language).encode(), devices=[context.handle])
    except cl.Error as error:
        log = str(program.get_build_info(context.handle, cl.program_build_info.LOG)).strip()
        raise BuildError(
            f"{context.listing.name} could not build a kernel ({error}). "
            f"`clinfer doctor` checks the driver. Its compiler said:\n{log[:4000]}"
        ) from None
    return cl.Program(program)


def _binary_of(context: Context, program: cl.Program) -> bytes:
    return bytes(program.binaries[program.devices.index(context.handle)])  # type: ignore[index, attr-defined]
