"""Tuning results: for each device and driver, the best choice for each kind and amount of work."""

import json
import re
from pathlib import Path

from clinfer.compiler.tuning import Results
from clinfer.device import cache
from clinfer.device.discovery import Device
from clinfer.errors import ClinferError
from clinfer.files import read_at_most

FORMAT, VERSION = "clinfer-tuning", 1
_LARGEST_FILE = 64 << 20


def load(device: Device) -> Results:
    return _load(device.identity)


def store(device: Device, found: Results) -> None:
    _merge(device.identity, found)


def export_results(device: Device, path: Path) -> int:
    """Write a device's results for other machines with the same device and driver. Returns how many."""
    found = load(device)
    path.write_text(
        json.dumps(
            _document(device.identity, found) | {"device": device.name, "driver": device.driver}, indent=1
        )
    )
    return _count(found)


def import_results(path: Path) -> int:
    """They are filed under the device that they came from, which need not be present."""
    data = read_at_most(path, _LARGEST_FILE, "It can't be a file of tuning results.")
    identity, found = _parse(data, str(path))
    _merge(identity, found)
    return _count(found)


def _count(found: Results) -> int:
    return sum(map(len, found.values()))


def _document(identity: str, found: Results) -> dict[str, object]:
    return {"format": FORMAT, "version": VERSION, "identity": identity, "results": found}


def _parse(data: bytes, label: str) -> tuple[str, Results]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ClinferError(
            f"{label} is not valid JSON ({error}). Export it again with `clinfer tune --export`."
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ClinferError(f"{label} holds no tuning results. `clinfer tune --export` writes them.")
    if document.get("version") != VERSION:
        raise ClinferError(
            f"{label} has format version {document.get('version')!r}, and this clinfer reads {VERSION}. "
            "Upgrade clinfer."
        )
    identity, found = document.get("identity"), document.get("results")
    sound = isinstance(found, dict) and all(
        isinstance(entries, dict)
        and all(
            re.fullmatch(r"[0-9]{1,18}", work) and isinstance(choice, str) for work, choice in entries.items()
        )
        for entries in found.values()
    )
    if not (sound and isinstance(identity, str) and isinstance(found, dict)):
        raise ClinferError(f"{label} is damaged. Export it again with `clinfer tune --export`.")
    return identity, found


def _load(identity: str) -> Results:
    data = cache.read(cache.KEPT_KIND, cache.cache_key(FORMAT, identity))
    return {} if data is None else _parse(bytes(data), "The tuning entry in the cache")[1]


def _merge(identity: str, found: Results) -> None:
    from filelock import FileLock

    key = cache.cache_key(FORMAT, identity)
    cache.cache_dir().mkdir(parents=True, exist_ok=True)
    with FileLock(cache.cache_dir() / "tuning.lock", timeout=60):
        merged = _load(identity)
        for description, entries in found.items():
            merged[description] = merged.get(description, {}) | entries
        cache.write(cache.KEPT_KIND, key, [json.dumps(_document(identity, merged)).encode()])
