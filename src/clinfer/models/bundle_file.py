"""A bundle on disk: an uncompressed zip archive whose first member is its manifest.

Every release keeps the manifest's name and its "model" and "weights" entries, so that any bundle can be
built again from the model inside it.
"""

import contextlib
import json
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from clinfer.errors import ClinferError
from clinfer.models.sources import BUNDLE_MANIFEST, HEAD_BYTES, ModelSource, starts_like_bundle
from clinfer.outputs import Kind, replacing

_BLOCK = 1 << 20
_LARGEST_MANIFEST = 64 << 20

Chunks = Iterable[bytes | memoryview]


class DamagedBundle(ClinferError):
    def __init__(self, label: str, cause: object) -> None:
        super().__init__(f"The bundle '{label}' is truncated or damaged ({cause}). Copy or compile it again.")


def is_bundle(source: ModelSource) -> bool:
    with source.open() as stream:
        return starts_like_bundle(stream.read(HEAD_BYTES))


class BundleReader:
    """Holds no file open, so a bundle can be replaced while a model from it runs.

    Members are read by the places and checksums first found, so that another bundle's are never taken.
    """

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        with self._archive() as archive:
            self._members = {member.filename: member for member in archive.infolist()}
            stored = os.path.getsize(source.path) if source.path else len(source.data)
            packed = any(member.compress_type != zipfile.ZIP_STORED for member in self._members.values())
            if packed or sum(member.file_size for member in self._members.values()) > stored:
                raise ValueError("it has been compressed or repacked")
            if self.size(BUNDLE_MANIFEST) > _LARGEST_MANIFEST:
                raise ValueError("its manifest is too large")
            self.manifest: dict[str, Any] = json.loads(archive.read(BUNDLE_MANIFEST))
            names = [self.manifest["model"], *self.manifest["weights"].values()]
            if len(set(names)) < len(names) or not all(name in self._members for name in names):
                raise ValueError("it lacks its model")

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def size(self, name: str) -> int:
        return self._members[name].file_size

    def chunks(self, name: str) -> Iterator[bytes]:
        """Raises at the end if the checksum is wrong."""
        with self._archive() as archive, archive.open(self._members[name]) as member:
            yield from iter(lambda: member.read(_BLOCK), b"")

    def read(self, name: str) -> bytes:
        return self.read_each([name])[0]

    def read_each(self, names: Iterable[str]) -> list[bytes]:
        with self._archive() as archive:
            return [archive.read(self._members[name]) for name in names]

    @contextlib.contextmanager
    def model(self) -> Iterator[ModelSource]:
        """The model inside. Its external weights are files only for as long as this lasts."""
        label, weights = self.source.label, self.manifest["weights"]
        if not weights:
            yield ModelSource(label, data=self.read(self.manifest["model"]))
            return
        for location in weights:
            if PurePosixPath(location).is_absolute() or ".." in PurePosixPath(location).parts:
                raise DamagedBundle(label, f"it puts weights at {location!r}, outside its folder")
        with contextlib.ExitStack() as cleanup:
            try:
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory())).resolve()
                path = folder / f"{folder.name}.onnx"
                for location, name in {**weights, path.name: self.manifest["model"]}.items():
                    (folder / location).parent.mkdir(parents=True, exist_ok=True)
                    with open(folder / location, "xb") as file:
                        file.writelines(self.chunks(name))
            except (OSError, ValueError) as error:
                raise ClinferError(
                    f"Can't unpack the bundle '{label}' to build it again: {error}. "
                    "Set TMPDIR to a folder with room for the model."
                ) from error
            yield ModelSource(label, path)

    @contextlib.contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        with self.source.reading() as stream:
            try:
                with zipfile.ZipFile(stream) as archive:
                    yield archive
            except Exception as error:  # zipfile and a malformed manifest raise errors of many types
                raise DamagedBundle(self.source.label, error) from error


BUNDLE = Kind("a bundle", lambda path: is_bundle(ModelSource(str(path), path)))


def write_bundle(path: Path, manifest: Mapping[str, Any], members: Mapping[str, Chunks]) -> None:
    """The same content gives the same bytes."""
    contents = {BUNDLE_MANIFEST: [json.dumps(manifest, indent=1).encode()], **members}
    with replacing(path, BUNDLE) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, chunks in contents.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                member.writelines(chunks)
