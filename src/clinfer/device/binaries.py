"""One call of the driver's compiler, and the binaries that are kept so as not to repeat it."""

import functools
from collections import defaultdict
from collections.abc import Iterable

import pyopencl as cl

from clinfer.device import api, cache, preloading
from clinfer.device.context import Context
from clinfer.device.probe.vendor import build_options, for_exact_architecture
from clinfer.device.quirks import quirks_of
from clinfer.device.sources import Batch, Program, Source, joined, relay_template, suffixes
from clinfer.errors import ClinferError

Exported = tuple[bytes, str]  # a binary, and the suffix of one source in it

_KIND = "programs"
_imported: dict[str, bytes] = {}  # kept off the disk, so that a bad bundle can't spoil other programs' runs


class BuildError(ClinferError):
    """The driver refused a program."""

    refused: tuple[Source, ...] = ()


def has_relays(context: Context) -> bool:
    return any(quirk.relays for quirk in quirks_of(context.listing))


def source_of(context: Context, batch: Batch, rough: bool = False) -> Source:
    return joined(batch, relayed=len(batch) > 1 and not rough and has_relays(context))


def compile_here(
    context: Context, batch: Batch, *, rough: bool = False, optimised: bool = False
) -> dict[Source, Program]:
    """A rough program is a stopgap even if it is `optimised`, since it is outside its neighbours' relay."""
    source = source_of(context, batch, rough)
    try:
        handle = _built(context, cl._cl._Program(context.cl, source.text), rough and not optimised)
        if source.exact_architecture:
            binary = for_exact_architecture(binary_of(context, handle))
            handle = _from_binary(context, binary)
        else:
            api.finish_building(handle)  # on Mali, a binary taken earlier loads slowly
            binary = binary_of(context, handle)
    except cl.Error as error:
        raise BuildError(f"{context.listing.name} refused a kernel: {error}") from error
    if binary:
        _keep(context, batch, binary, rough=rough)
    return _programs(context, handle, batch_key(context, batch, rough), suffixes(batch), rough)


def build_uncached(context: Context, text: str) -> cl.Program:
    return _built(context, cl._cl._Program(context.cl, text))


def _keep(context: Context, batch: Batch, binary: bytes, *, rough: bool = False) -> None:
    """Each source of a batch gets an entry that leads to it, so other models find their share."""
    key = batch_key(context, batch, rough)
    cache.write(_KIND, key, [binary])
    for source, suffix in suffixes(batch).items():
        if suffix:
            cache.write(_KIND, _part_key(_key(context, source, rough)), [f"{key} {suffix}".encode()])
        else:
            cache.remove(_KIND, _part_key(key))  # it may lead to a batch that is gone


def adopt(
    context: Context, batch: Batch, binary: bytes | None, *, rough: bool = False
) -> dict[Source, Program]:
    """Load and keep what another process has compiled. Empty if there is nothing that the driver takes."""
    key = batch_key(context, batch, rough)
    if not (binary and (programs := _loaded(context, binary, key, suffixes(batch), rough))):
        return {}
    _keep(context, batch, binary, rough=rough)
    return programs


def places_of(context: Context, sources: Iterable[Source], *, rough: bool) -> dict[str, dict[Source, str]]:
    """Where these would be kept: by a binary's key, its sources and their suffixes."""
    places: dict[str, dict[Source, str]] = defaultdict(dict)
    for source in sources:
        own = _key(context, source, rough)
        part = _imported.get(_part_key(own)) or cache.read(_KIND, _part_key(own))
        key, _, suffix = bytes(part).decode().partition(" ") if part else (own, "", "")
        places[key][source] = suffix
    return places


def load_kept(
    context: Context, key: str, members: dict[Source, str], *, rough: bool
) -> dict[Source, Program]:
    if address := preloading.take_program(context.cl.int_ptr, key):
        return _programs(context, cl.Program.from_int_ptr(address, retain=False), key, members, rough)
    binary = cache.read(_KIND, key) or _imported.get(key)
    return _loaded(context, bytes(binary), key, members, rough) if binary else {}


def is_kept(context: Context, source: Source, *, rough: bool) -> bool:
    (key,) = places_of(context, [source], rough=rough)
    return holds(key)


def holds(key: str) -> bool:
    return key in _imported or cache.holds(_KIND, key)


def kept_whole(context: Context, batch: Batch) -> bytes:
    """A binary that holds this batch and nothing else."""
    return bytes(cache.read(_KIND, batch_key(context, batch)) or b"")


def import_binaries(context: Context, sources: Iterable[Source], exported: Iterable[Exported]) -> None:
    """Let `build_programs` use these exported binaries, for the life of this process.

    The caller must have checked that they come from a like device: a driver may crash on another's.
    """
    key_of = functools.cache(cache.cache_key)
    for source, (binary, suffix) in zip(sources, exported, strict=True):
        _imported[key := key_of(binary)] = binary
        _imported[_part_key(_key(context, source))] = f"{key} {suffix}".encode()


def binary_of(context: Context, handle: cl.Program) -> bytes:
    return bytes(handle.binaries[handle.devices.index(context.handle)])  # type: ignore[index, attr-defined]


def batch_key(context: Context, batch: Batch, rough: bool = False) -> str:
    keys = [_key(context, source, rough) for source in batch]
    return cache.cache_key(*keys) if len(keys) > 1 else keys[0]


def _key(context: Context, source: Source, rough: bool = False) -> str:
    options = options_of(context, rough)
    return cache.cache_key(
        context.identity, options, str(source.exact_architecture), relay_template(), source.text
    )


def _part_key(key: str) -> str:
    return f"{key}-part"


def options_of(context: Context, rough: bool = False) -> str:
    return build_options(context.language) + " -cl-opt-disable -DROUGH" * rough


def _loaded(
    context: Context, binary: bytes, key: str, members: dict[Source, str], rough: bool
) -> dict[Source, Program]:
    try:
        api.finish_building(handle := _from_binary(context, binary, rough))
    except (BuildError, cl.Error):
        return {}
    return _programs(context, handle, key, members, rough)


def _programs(
    context: Context, handle: cl.Program, key: str, members: dict[Source, str], rough: bool
) -> dict[Source, Program]:
    relays = not rough and has_relays(context)
    return {
        source: Program(handle, key, suffix, rough, is_relayed=bool(relays and suffix and source.can_relay))
        for source, suffix in members.items()
    }


def _from_binary(context: Context, binary: bytes, rough: bool = False) -> cl.Program:
    return _built(context, cl._cl._Program(context.cl, [context.handle], [binary]), rough)


def _built(context: Context, program: "cl._cl._Program", rough: bool = False) -> cl.Program:
    # Below Program.build, which adds a cache and options of its own, and warns about every build log.
    try:
        program._build(options=options_of(context, rough).encode(), devices=[context.handle])
    except cl.Error as error:
        log = str(program.get_build_info(context.handle, cl.program_build_info.LOG)).strip()
        raise BuildError(
            f"{context.listing.name} could not build a kernel ({error}). "
            f"`clinfer doctor` checks the driver. Its compiler said:\n{log[:4000]}"
        ) from None
    return cl.Program(program)
