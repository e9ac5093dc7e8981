"""Jupyter notebooks: each code cell is Python, once its magics and shell lines are taken out."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

_PYTHON_CELL_MAGICS = ("time", "timeit", "capture", "prun")
_TIMING_MAGIC = re.compile(r"^(\s*)%(?:time|timeit|prun)\s+(?:-\w\s*\d*\s+)*")
_ESCAPED = re.compile(r"(\s*)(?:[\w, ]+=\s*)?(?:!(?!=)|%(?=[a-zA-Z]))(.*)|(\s*)(\??[\w.]+\?\??|\?[\w.]+)\s*")


@dataclass(frozen=True)
class Cell:
    """The three texts have the same lines, so a line's number holds in all."""

    number: int
    source: str
    python: str = ""
    shell: str = ""
    file_name: str = ""  # where the whole cell is a file of that kind


def read_cells(content: bytes) -> Iterator[Cell]:
    """Raises ValueError if the content is not a notebook."""
    try:
        document = json.loads(content)
        language = document.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        sources = [
            (number, "".join(cell["source"]))
            for number, cell in enumerate(document["cells"], 1)
            if cell["cell_type"] == "code"
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not a Jupyter notebook of format 4 ({error})") from error
    if not str(language).lower().startswith("python"):
        raise ValueError(f"it is a notebook in {language}, not Python")
    for number, source in sources:
        yield _split(number, source.replace("\r\n", "\n"))


def _split(number: int, source: str) -> Cell:
    lines = source.split("\n")
    if magic := re.match(r"\s*%%(\w+)(.*)", source):
        if magic[1] not in _PYTHON_CELL_MAGICS:
            named = {
                "writefile": magic[2].split()[-1:],
                "cuda": ["cell.cu"],
                "bash": ["cell.sh"],
                "sh": ["cell.sh"],
            }
            return Cell(number, source, file_name="".join(named.get(magic[1], [])))
        lines[magic[0].count("\n")] = ""
    python, shell = [], []
    continued = False
    for line in lines:
        line = _TIMING_MAGIC.sub(r"\1", line)
        escaped = _ESCAPED.fullmatch(line)
        if continued or escaped:
            python.append("" if continued or not escaped else f"{escaped[1] or escaped[3] or ''}pass")
            shell.append(line)
            continued = line.endswith("\\")
        else:
            python.append(line)
            shell.append("")
    return Cell(number, source, "\n".join(python), "\n".join(shell))
