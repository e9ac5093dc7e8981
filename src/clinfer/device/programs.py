"""Build programs on all cores, and wait for them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import pairwise

from clinfer import host
from clinfer.device import binaries
from clinfer.device.binaries import BuildError, Exported
from clinfer.device.compilers import Compilers
from clinfer.device.context import Context
from clinfer.device.probe.vendor import DriverError
from clinfer.device.quirks import quirks_of
from clinfer.device.sources import Batch, Program, Source, in_batches, suffixes
from clinfer.threads import Threads

Built = dict[Source, Program]
Progress = Callable[[int, int], None]

_MAX_THREADS = 12  # each holds a compiler of its own, of up to 200 MB
_SOURCES_A_PROCESS = 4  # with fewer, starting the process costs more than it saves
_SOURCES_A_BATCH = 8  # more save little, and leave a core idle for longer at the end
_SOURCES_A_RELAY = 10, 40  # the fewest and the most: a run needs a launch wherever it changes programs
_WORTH_SHARING = 2 / 3  # of a relay's sources
_MOST_CHANGES = 3  # between programs, that sharing may add to a run
_DEVICE_BYTES_A_PROCESS = 4 << 30  # its context may take an eighth of that


def build_programs(
    context: Context,
    sources: Sequence[Source],
    progress: Progress | None = None,
    compilers: Compilers | None = None,
) -> tuple[list[Program], int]:
    """A program for each source, and how many were compiled from source.

    `progress(done, total)` is called on this thread, and counts only those. A caller who builds many times
    may keep `compilers` running in between.
    """
    context.check_process()
    programs = find_kept(context, sources)
    missing = [source for source in dict.fromkeys(sources) if source not in programs]
    programs |= _compile(context, batches_of(context, missing), progress, compilers)
    return [programs[source] for source in sources], len(missing)


def export_binaries(context: Context, sources: Sequence[Source]) -> list[Exported]:
    """Binaries of these sources and no others, which a device with the same identity can load."""
    kept = {batch: binaries.kept_whole(context, batch) for batch in batches_of(context, sources)}
    exported = {
        source: (binary, suffix)
        for batch, binary in kept.items()
        for source, suffix in suffixes(batch).items()
    }
    binary_of = cache(partial(binaries.binary_of, context))
    for source, program in _compile(context, [batch for batch, binary in kept.items() if not binary]).items():
        exported[source] = binary_of(program.handle), program.suffix
    return [exported[source] for source in sources]


def find_kept(context: Context, sources: Sequence[Source], *, rough: bool = False) -> Built:
    sources = [*dict.fromkeys(sources)]
    if rough or not binaries.has_relays(context):
        places = binaries.places_of(context, sources, rough=rough)
    else:
        places = _places_for_relays(context, sources)
    with _pool(_threads(context)) as pool:
        found = pool.map(partial(binaries.load_kept, context, rough=rough), places, places.values())
        return {source: program for some in found for source, program in some.items()}


def _places_for_relays(context: Context, sources: Sequence[Source]) -> dict[str, dict[Source, str]]:
    """A few kernels from other models' programs would cut each run into pieces, so they are built again."""
    places: dict[str, dict[Source, str]] = defaultdict(dict)
    for batch in batches_of(context, sources):
        if len(batch) > 1 and binaries.holds(whole := binaries.batch_key(context, batch)):
            places[whole] |= suffixes(batch)
            continue
        parts = binaries.places_of(context, batch, rough=False)
        owners = {source: key for key, members in parts.items() if binaries.holds(key) for source in members}
        cuts = (after for before, after in pairwise(batch) if owners.get(before) != owners.get(after))
        is_cheap = sum(max(source.crossings, 1) for source in cuts) <= _MOST_CHANGES
        is_worthy = len(owners) >= (_WORTH_SHARING if is_cheap else 1) * len(batch)
        if len(batch) < _SOURCES_A_RELAY[0] or is_worthy:
            for key, members in parts.items():
                places[key] |= members
    return places


def batches_of(context: Context, sources: Sequence[Source]) -> list[Batch]:
    if not any(quirk.joins_sources for quirk in quirks_of(context.listing)):
        return in_batches(sources, len(sources))
    fewest, most = (
        _SOURCES_A_RELAY if binaries.has_relays(context) else (_SOURCES_A_PROCESS, _SOURCES_A_BATCH)
    )
    lanes = min(_threads(context), len(sources) // fewest) or 1
    return in_batches(sources, -(-len(sources) // (most * lanes)) * lanes)


def most_processes(context: Context) -> int:
    room = context.listing.memory_bytes // _DEVICE_BYTES_A_PROCESS
    return min(_threads(context), room) if context.listing.kind == "gpu" else _threads(context)


def needs_processes(context: Context) -> bool:
    """Whether its driver builds one program at a time in each."""
    return "processes" in _ways(context)


def _threads(context: Context) -> int:
    return 1 if "turn" in _ways(context) else min(host.usable_cores(), _MAX_THREADS)


def _ways(context: Context) -> set[str]:
    return {quirk.builds_in for quirk in quirks_of(context.listing)}


def _compile(
    context: Context,
    batches: Sequence[Batch],
    progress: Progress | None = None,
    kept: Compilers | None = None,
) -> Built:
    processes = min(most_processes(context), len(batches), sum(map(len, batches)) // _SOURCES_A_PROCESS)
    # On a GPU they come from a `Crew`, or from the tuner, which must have the device to itself anyway.
    if processes < 2 or not needs_processes(context) or (context.listing.kind == "gpu" and not kept):
        return _in_parallel(partial(binaries.compile_here, context), batches, _threads(context), progress)
    with nullcontext(kept) if kept else Compilers(context.library, context.listing) as running:
        return _in_parallel(partial(_compile_apart, context, running), batches, processes, progress)


@contextmanager
def _pool(threads: int) -> Iterator[Threads]:
    """Even one build goes to another thread, which leaves this one free to take Ctrl-C."""
    pool = Threads(threads, "clinfer-build")
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _in_parallel(
    make: Callable[[Batch], Built], batches: Sequence[Batch], threads: int, progress: Progress | None
) -> Built:
    """The sources of a batch that is refused are tried alone, which shows whose fault it is."""
    programs: Built = {}
    refusals: dict[Source, BuildError] = {}
    with _pool(threads) as pool:
        waiting, total = {pool.submit(make, batch): batch for batch in batches}, sum(map(len, batches))
        while waiting:
            if progress:
                progress(len(programs) + len(refusals), total)
            future = wait(waiting, return_when=FIRST_COMPLETED).done.pop()
            batch = waiting.pop(future)
            if not isinstance(error := future.exception(), BuildError):
                programs |= future.result()
            elif len(batch) > 1:
                waiting |= {pool.submit(make, (source,)): (source,) for source in batch}
            else:
                refusals[batch[0]] = error
    if progress and total:
        progress(total, total)
    for error in refusals.values():
        error.refused = tuple(refusals)
        raise error
    return programs


def compile_in_child(context: Context, compilers: Compilers, batch: Batch) -> Built:
    """Empty where only a build in this process can go on. Raises DriverError as `Compilers.compile` does."""
    source = binaries.source_of(context, batch)
    binary = compilers.compile(source.text, binaries.options_of(context), source.exact_architecture)
    return binaries.adopt(context, batch, binary)


def crashed_build(context: Context, error: DriverError) -> BuildError:
    return BuildError(f"{context.listing.name} could not build a kernel: {error}.")


def _compile_apart(context: Context, compilers: Compilers, batch: Batch) -> Built:
    try:
        programs = compile_in_child(context, compilers, batch)
    except DriverError as error:
        raise crashed_build(context, error) from None
    return programs or binaries.compile_here(context, batch)
