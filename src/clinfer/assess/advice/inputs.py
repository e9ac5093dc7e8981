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
from clinfer.assess.bench.record import RECORD, read_record
from clinfer.assess.profile.result import PROFILE, Profile
from clinfer.assess.scan import scan
from clinfer.assess.scan.result import SCAN, Scan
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
    data = read_at_most(path, _MOST_BYTES, _WHAT_IS_READ)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ClinferError(f"{path} is not JSON ({error}). {_WHAT_IS_READ}") from error
    tag = document.get("format") if isinstance(document, dict) else None
    if tag == RECORD.tag:
        return "record", read_record(path)
    for role, format, kind in ("profile", PROFILE, Profile), ("scan", SCAN, Scan):
        if tag == format.tag:
            return role, decode(kind, format.parse(data, str(path)), str(path), strict=False)
    raise ClinferError(f"{path} is not a file of clinfer's. {_WHAT_IS_READ}")
