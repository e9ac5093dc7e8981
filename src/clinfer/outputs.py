"""Writing the files that users name. An output replaces only an earlier one of its kind, all at once."""

import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from clinfer.errors import ClinferError
from clinfer.files import read_at_most

_LARGEST_DOCUMENT = 256 << 20

Inputs = Iterable[str | os.PathLike[str] | None]  # those that name no file, such as addresses, are skipped


@dataclass(frozen=True)
class Kind:
    """`recognises` is shown a file that isn't empty. It may also say no by failing to parse it."""

    name: str  # completes "it is not …"
    recognises: Callable[[Path], bool]


def json_kind(name: str, **fields: object) -> Kind:
    """JSON objects that have these fields."""

    def recognises(path: Path) -> bool:
        document = json.loads(read_at_most(path, _LARGEST_DOCUMENT, ""))
        return isinstance(document, dict) and all(document.get(key) == fields[key] for key in fields)

    return Kind(name, recognises)


def check_outputs(outputs: Mapping[str, tuple[Path | None, Kind]], inputs: Inputs = ()) -> None:
    """For a command, before any work: each flag's file passes `check_output`, and is no other flag's."""
    inputs = list(inputs)
    taken: dict[str, str] = {}
    for flag, (path, kind) in outputs.items():
        if path is None:
            continue
        check_output(path, kind, inputs)
        if (other := taken.setdefault(os.path.realpath(path), flag)) != flag and not _is_stream(path):
            raise ClinferError(f"{other} and {flag} name the same file.")


def check_output(path: Path, kind: Kind, inputs: Inputs = ()) -> None:
    """The file can be written, is no input, and holds nothing or an earlier output of this kind."""
    if path.is_dir():
        raise ClinferError(f"Can't write '{path}': it is a folder.")
    if _is_stream(path):
        return
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise ClinferError(f"Can't write '{path}': there is no folder '{folder}'.")
    if not os.access(folder, os.W_OK):
        raise ClinferError(f"Can't write '{path}': its folder is read-only.")
    if not path.exists():
        return
    if any(name and os.path.isfile(name) and path.samefile(name) for name in inputs):
        raise ClinferError(f"'{path}' is an input, and the output would overwrite it. Choose another name.")
    if not (path.is_file() and (path.stat().st_size == 0 or _is_of_kind(path, kind))):
        raise ClinferError(
            f"'{path}' is not {kind.name}, and the output would overwrite it. "
            "Choose another name, or delete the file first."
        )
    if not os.access(path, os.W_OK):
        raise ClinferError(f"Can't write '{path}': it is read-only.")


@contextmanager
def replacing(path: Path, kind: Kind, inputs: Inputs = ()) -> Iterator[Path]:
    """Gives an empty file with the same suffix, which becomes `path` if the block ends without an error."""
    check_output(path, kind, inputs)
    if _is_stream(path):
        yield path
        return
    target = Path(os.path.realpath(path))  # a link stays a link
    partial = target.with_name(f".clinfer-{os.urandom(4).hex()}.partial{path.suffix}")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield partial
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise ClinferError(f"Can't write '{path}': {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, kind: Kind, text: str) -> None:
    with replacing(path, kind) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, kind: Kind, document: object) -> None:
    write_text(path, kind, json.dumps(document, indent=2, allow_nan=False) + "\n")


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or a pipe, which hold nothing to lose."""
    return path.is_char_device() or path.is_fifo()


def _is_of_kind(path: Path, kind: Kind) -> bool:
    try:
        return kind.recognises(path)
    except (ClinferError, OSError, ValueError, LookupError, RecursionError, zipfile.BadZipFile):
        return False
