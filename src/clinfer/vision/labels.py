"""Class names, from a model's metadata or a file."""

import ast
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError
from clinfer.vision.hub_config import read_text

_MOST_CLASSES = 1 << 20


def read_labels(labels: str | os.PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """A list; or a file of a name a line, of a JSON list or object, or a hub's config.json."""
    if not isinstance(labels, str | os.PathLike):
        return tuple(map(str, labels))
    text = read_text(Path(labels)).rstrip()
    if text.lstrip().startswith(("{", "[")) or Path(labels).suffix.lower() == ".json":
        found = labels_in(parse_literal(text))
    else:
        found = tuple(line.strip() for line in text.splitlines())
    if not found:
        raise ClinferError(f"'{labels}' holds no labels. Give one a line, a JSON list, or a config.json.")
    return found


def labels_in(found: Any) -> tuple[str, ...]:
    """From a list, a mapping by class number, or settings that hold one. Empty if there are none."""
    if isinstance(found, Mapping):
        for key in "id2label", "names", "label_names", "labels":
            if key in found:
                return labels_in(parse_literal(found[key]) if isinstance(found[key], str) else found[key])
        if not found or not all(str(key).isdecimal() and len(str(key)) < 8 for key in found):
            return ()
        named = {int(key): name for key, name in found.items()}
        found = [named.get(number, number) for number in range(min(max(named) + 1, _MOST_CLASSES))]
    if not isinstance(found, list | tuple):
        return ()
    # ImageNet's usual index pairs each name with its WordNet number.
    return tuple(str(name[-1] if isinstance(name, list) and name else name) for name in found)


def parse_literal(text: str) -> Any:
    """JSON, or the Python literals that Ultralytics writes. None if it is neither."""
    for parse in json.loads, ast.literal_eval:
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return None
