"""Holds a server to the model that it started with, whatever becomes of the files."""

import contextlib
from pathlib import Path

from clinfer.errors import ClinferError
from clinfer.models.bundle_file import is_bundle
from clinfer.models.sources import _external_locations, fingerprint_weights, resolve_source, weights_path

Fingerprint = dict[str, str]  # a hash for each file, by its name in the model's folder


class ModelChanged(ClinferError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The file '{name}' has changed since the server started. Put it back, or restart the server."
        )


class ModelFiles:
    """A model's file and those of its external weights, as they are now."""

    def __init__(self, model: str) -> None:
        source = resolve_source(model)
        assert source.path is not None
        locations = [] if is_bundle(source) else _external_locations(source)  # a bundle holds its own
        files = [source.path]
        for location in locations:
            with contextlib.suppress(ClinferError):  # if the model needs it, loading complains
                files.append(weights_path(source, location))
        self._stamps = {file: _stamp(file) for file in files}
        self.fingerprint: Fingerprint = fingerprint_weights(source, files)

    def check_untouched(self) -> None:
        """What was read since they were hashed is then what was hashed."""
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp:
                raise ClinferError(f"The file '{file}' changed while the model was loading.")


class Pin:
    """Shared by a model's workers. The first fingerprint that it is given is the only one that it accepts."""

    def __init__(self, fingerprint: Fingerprint | None = None) -> None:
        self._fingerprint = fingerprint

    def check(self, found: Fingerprint) -> None:
        self._fingerprint = self._fingerprint or found
        if differences := found.items() ^ self._fingerprint.items():
            raise ModelChanged(min(differences)[0])


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
