"""Class names, from a model's metadata or a file."""

import ast
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError, import_extra
from clinfer.storage.files import read_json_object, read_text

_MOST_CLASSES = 1 << 20


def read_labels(labels: str | os.PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """A list, or a file: a name a line, JSON, a hub's config.json, Ultralytics' YAML or a label map."""
    if not isinstance(labels, str | os.PathLike):
        return tuple(map(str, labels))
    text = read_text(Path(labels)).rstrip()
    if "\0" in text:
        raise ClinferError(f"'{labels}' is not a text file. Give one label a line.")
    suffix = Path(labels).suffix.lower()
    if suffix in (".yaml", ".yml"):
        yaml = import_extra("ruamel.yaml", "vision")
        try:
            found = labels_in(yaml.YAML(typ="base").load(text))
        except (yaml.YAMLError, RecursionError) as error:
            raise ClinferError(f"'{labels}' is not valid YAML: {' '.join(str(error).split())}") from None
    elif text.lstrip().startswith(("{", "[")) or suffix == ".json":
        found = labels_in(parse_literal(text) or read_json_object(Path(labels)))  # the latter names the fault
    elif re.search(r"^ *item *:? *\{", text, re.MULTILINE):
        found = _from_label_map(text)
    else:
        found = _from_lines([line.strip() for line in text.splitlines()])
    if not found:
        raise ClinferError(f"'{labels}' holds no labels. Give one a line, a JSON list, or a config.json.")
    return found


def _from_lines(lines: list[str]) -> tuple[str, ...]:
    """Lines may be numbered from 0, with gaps and under a heading, as in "0  person" or "0,person".

    Names such as "20 mph" are left alone.
    """
    numbered = [re.fullmatch(r'"?([0-9]+)"?[\s:,;]+"?(.+?)"?', line) for line in lines if line]
    has_heading = len(numbered) > 2 and not numbered[0] and re.search(r"[,;\t]", lines[0])
    rows = numbered[1:] if has_heading else numbered
    names = {found[1]: found[2] for found in rows if found}
    return (labels_in(names) if "0" in names and len(names) == len(rows) else ()) or labels_in(lines)


def _from_label_map(text: str) -> tuple[str, ...]:
    """TensorFlow's `item { id: 1 name: "person" }`."""
    names = {}
    for item in re.findall(r"\{([^{}]*)\}", text):
        pairs = re.findall(r"""(\w+) *: *("[^"]*"|'[^']*'|\w+)""", item)
        fields = {key: value.strip("\"'") for key, value in pairs}
        names[fields.get("id", "")] = fields.get("display_name") or fields.get("name")
    return labels_in(names)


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
    names = [name[-1] if isinstance(name, list) and name else name for name in found]
    return tuple(
        " ".join(str("" if name is None else name).split()) or str(at) for at, name in enumerate(names)
    )


def parse_literal(text: str) -> Any:
    """JSON, or the Python literals that Ultralytics writes. None if it is neither."""
    for parse in json.loads, ast.literal_eval:
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return None
