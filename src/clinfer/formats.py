"""The one check of a stored document's format and version. docs/file-formats.md lists them all."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError
from clinfer.files import read_at_most
from clinfer.outputs import Kind, json_kind

_LARGEST = 100 << 20


def check_version(label: str, found: object, known: object) -> None:
    if found != known:
        raise ClinferError(
            f"{label} is of version {found!r:.20}, and this clinfer reads version {known}. Upgrade clinfer."
        )


@dataclass(frozen=True)
class Format:
    """Of JSON objects that say so in their fields "format" and "version"."""

    tag: str
    version: int
    name: str  # completes "it is not …"
    made_by: str

    @property
    def header(self) -> dict[str, Any]:
        return {"format": self.tag, "version": self.version}

    @property
    def kind(self) -> Kind:
        return json_kind(self.name, format=self.tag)

    def read(self, path: str | Path) -> dict[str, Any]:
        return self.parse(read_at_most(Path(path), _LARGEST, f"It is not {self.name}."), f"'{path}'")

    def parse(self, data: bytes | str, label: str) -> dict[str, Any]:
        remedy = f"Make one with `{self.made_by}`."
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ClinferError(
                f"{label} is not {self.name}: it is not valid JSON ({error}). {remedy}"
            ) from None
        if not isinstance(document, dict) or document.get("format") != self.tag:
            raise ClinferError(f"{label} is not {self.name}. {remedy}")
        check_version(label, document.get("version"), self.version)
        return document
