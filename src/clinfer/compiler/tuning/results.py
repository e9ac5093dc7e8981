"""Tuning results: for each device and driver, the best choice for each kind and amount of work."""

import json
import re
from pathlib import Path
from typing import Any

from clinfer.compiler.tuning import Results
from clinfer.device import cache
from clinfer.device.discovery import Device
from clinfer.errors import ClinferError
from clinfer.formats import Format

FORMAT = Format("clinfer-tuning", 1, "a file of tuning results", "clinfer tune --export")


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
    identity, found = _contents(FORMAT.read(path), str(path))
    _merge(identity, found)
    return _count(found)


def _count(found: Results) -> int:
    return sum(map(len, found.values()))


def _document(identity: str, found: Results) -> dict[str, object]:
    return {**FORMAT.header, "identity": identity, "results": found}


def _contents(document: dict[str, Any], label: str) -> tuple[str, Results]:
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
    data = cache.read(cache.KEPT_KIND, cache.cache_key(FORMAT.tag, identity))
    label = "The tuning entry in the cache"
    return {} if data is None else _contents(FORMAT.parse(bytes(data), label), label)[1]


def _merge(identity: str, found: Results) -> None:
    from filelock import FileLock

    key = cache.cache_key(FORMAT.tag, identity)
    cache.cache_dir().mkdir(parents=True, exist_ok=True)
    with FileLock(cache.cache_dir() / "tuning.lock", timeout=60):
        merged = _load(identity)
        for description, entries in found.items():
            merged[description] = merged.get(description, {}) | entries
        cache.write(cache.KEPT_KIND, key, [json.dumps(_document(identity, merged)).encode()])
