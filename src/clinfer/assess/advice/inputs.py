"""Tells the files given to `clinfer advise` apart by what they hold."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from clinfer.assess.advice.decision import advise
from clinfer.assess.advice.decode import decode
from clinfer.assess.advice.result import Advice
from clinfer.assess.advice.settings import read_settings
from clinfer.assess.profile import result as profile_result
from clinfer.assess.scan import result as scan_result
from clinfer.assess.scan import scan
from clinfer.errors import ClinferError
from clinfer.files import read_at_most

_MOST_BYTES = 100 << 20
_WHAT_IS_READ = (
    "advise reads a .toml file, a folder to scan, and what profile, scan and bench save with --output."
)


def advise_files(paths: Iterable[str | os.PathLike[str]]) -> Advice:
    """In any order: a profile, and optionally a scan or a folder, a TOML file and benchmark records."""
    found: dict[str, list[Any]] = {"profile": [], "scan": [], "TOML file": [], "record": []}
    for path in map(Path, paths):
        role, content = _read(path)
        found[role].append(content)
        if role != "record" and len(found[role]) > 1:
            raise ClinferError(f"{path} is a second {role}. Give one.")
    if not found["profile"]:
        raise ClinferError(
            "advise needs a profile. Make one with: clinfer profile --output profile.json script.py"
        )
    return advise(
        found["profile"][0],
        next(iter(found["TOML file"]), None),
        scan=next(iter(found["scan"]), None),
        records=found["record"],
    )


def _read(path: Path) -> tuple[str, Any]:
    if path.is_dir():
        return "scan", scan(path)
    if path.suffix.lower() == ".toml":
        return "TOML file", read_settings(path)
    try:
        document = json.loads(read_at_most(path, _MOST_BYTES, _WHAT_IS_READ))
    except (ValueError, RecursionError) as error:
        raise ClinferError(f"{path} is not JSON ({error}). {_WHAT_IS_READ}") from error
    kind = document.get("format") if isinstance(document, dict) else None
    if kind == "clinfer-bench":
        from clinfer.assess.bench.record import read_record

        return "record", read_record(path)
    if kind == profile_result.FORMAT:
        _check_version(path, document, profile_result.VERSION)
        return "profile", decode(profile_result.Profile, document, str(path), strict=False)
    if kind == scan_result.FORMAT:
        _check_version(path, document, scan_result.VERSION)
        return "scan", decode(scan_result.Scan, document, str(path), strict=False)
    raise ClinferError(f"{path} is not a file of clinfer's. {_WHAT_IS_READ}")


def _check_version(path: Path, document: dict[str, Any], version: int) -> None:
    if document.get("version") != version:
        raise ClinferError(
            f"{path} is of version {document.get('version')!r}; this clinfer reads version {version}."
        )
