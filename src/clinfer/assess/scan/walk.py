"""Goes through a tree and hands each file to the reader for its kind."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from clinfer.assess.scan import notebook, text
from clinfer.assess.scan.kinds import COMPILED, KINDS, Hit
from clinfer.assess.scan.python import PythonScanner
from clinfer.assess.scan.result import SCAN, Finding, Problem, Scan
from clinfer.assess.scan.secrets import without_secrets
from clinfer.errors import ClinferError
from clinfer.files import decode_text
from clinfer.readable import size_text

MOST_SOURCE_BYTES = 5 << 20
MOST_NOTEBOOK_BYTES = 200 << 20  # notebooks carry their pictures
_SKIPPED_FOLDERS = {
    ".git",
    ".hg",
    ".tox",
    ".ipynb_checkpoints",
    "__pycache__",
    "node_modules",
    "site-packages",
}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_PYTHON_SUFFIXES = (".py", ".pyw")
_QUOTED_CHARACTERS = 160


def scan(path: str | os.PathLike[str]) -> Scan:
    """Scan a file or a folder. Nothing in it is imported or run."""
    root = Path(path)
    if not root.exists():
        raise ClinferError(f"There is no file or folder {root}.")
    problems: list[Problem] = []
    files = [file for file in _files(root, problems) if _is_known(file)]
    if not files and not root.is_dir():
        raise ClinferError(
            f"{root} is not a kind of file that is scanned: Python, a notebook, C or CUDA, a build file, "
            "a list of requirements or a container file."
        )
    top = root if root.is_dir() else root.parent
    results = [result for file in files for result in _scan_file(file, file.relative_to(top).as_posix())]
    findings = tuple(result for result in results if isinstance(result, Finding))
    problems += [result for result in results if isinstance(result, Problem)]
    guarded = sum(finding.guarded for finding in findings)
    hard = len(findings) - guarded
    return Scan(SCAN.tag, SCAN.version, str(root), len(files), hard, guarded, findings, tuple(problems))


def _files(root: Path, problems: list[Problem]) -> Iterator[Path]:
    if not root.is_dir():
        yield root
        return

    def note(error: OSError) -> None:
        problems.append(Problem(str(error.filename), f"Not scanned: {error.strerror}."))

    for folder, folders, names in os.walk(root, onerror=note):
        folders[:] = sorted(
            name
            for name in folders
            if name not in _SKIPPED_FOLDERS
            and not any(os.path.exists(os.path.join(folder, name, mark)) for mark in _ENVIRONMENT_MARKS)
        )
        yield from (Path(folder, name) for name in sorted(names))


def _is_known(file: Path) -> bool:
    by_name = file.suffix.lower() in (".ipynb", *COMPILED) or text.language_of(file.name, file.parent.name)
    return file.is_file() and bool(by_name or _is_python(file))


def _is_python(file: Path) -> bool:
    if file.suffix:
        return file.suffix.lower() in _PYTHON_SUFFIXES
    try:
        with file.open("rb") as stream:
            first = stream.readline(200)
    except OSError:
        return False
    return first.startswith(b"#!") and b"python" in first


def _scan_file(file: Path, name: str) -> Iterator[Finding | Problem]:
    if kind := COMPILED.get(file.suffix.lower()):
        yield from _findings([Hit(1, kind, False)], "the whole file", name)
        return
    try:
        limit = MOST_NOTEBOOK_BYTES if file.suffix.lower() == ".ipynb" else MOST_SOURCE_BYTES
        if file.stat().st_size > limit:
            raise ValueError(f"it is larger than {size_text(limit)}")
        if file.suffix.lower() == ".ipynb":
            yield from _scan_notebook(file.read_bytes(), name)
            return
        source = decode_text(file.read_bytes())
        if _is_python(file):
            hits, faults = PythonScanner(lists_requirements=file.name == "setup.py").scan(source)
            yield from (Problem(name, f"Scanned in part: {_describe(fault)}.") for fault in faults)
            yield from _findings(hits, source, name)
        elif language := text.language_of(file.name, file.parent.name):
            yield from _findings(text.scan_text(source, language), source, name)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        yield Problem(name, f"Not scanned: {_describe(error)}.")


def _scan_notebook(content: bytes, name: str) -> Iterator[Finding | Problem]:
    scanner = PythonScanner()
    for cell in notebook.read_cells(content):
        language = text.language_of(cell.file_name) if cell.file_name else text.SHELL
        hits = text.scan_text(cell.source if cell.file_name else cell.shell, language) if language else []
        written = "\n" + cell.source.partition("\n")[2] if cell.file_name.endswith(".py") else ""
        try:
            in_python, faults = scanner.scan(written or cell.python)
            hits += in_python
            for fault in faults:
                yield Problem(name, f"Cell {cell.number} was scanned in part: {_describe(fault)}.")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            yield Problem(name, f"Cell {cell.number} was not scanned: {_describe(error)}.")
        yield from _findings(hits, cell.source, name, cell.number)


def _describe(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{f'line {error.lineno}' if error.lineno else 'it'} is not valid Python ({error.msg})"
    if isinstance(error, RecursionError | MemoryError):
        return "it is nested too deeply"
    return getattr(error, "strerror", None) or str(error)


def _findings(hits: Sequence[Hit], source: str, name: str, cell: int | None = None) -> Iterator[Finding]:
    """One finding for each kind on a line, which is hard if any use there is."""
    lines = source.split("\n")
    guarded: dict[tuple[int, str], bool] = {}
    for hit in hits:
        guarded[hit.line, hit.kind] = guarded.get((hit.line, hit.kind), True) and hit.guarded
    for (line, kind), is_guarded in sorted(guarded.items()):
        quoted = without_secrets(lines[line - 1].strip())[:_QUOTED_CHARACTERS]
        yield Finding(name, line, cell, kind, is_guarded, quoted, KINDS[kind].opencl, KINDS[kind].hip)
