"""Class names, from a model's metadata or a file. A class that has none is "" until they are fitted."""

import ast
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError, import_extra
from clinfer.files import read_json, read_text
from clinfer.vision.model_files import model_config
from clinfer.vision.postprocessing.label_lines import names_in_lines, names_in_table

GivenLabels = str | os.PathLike[str] | Sequence[str]

_MOST_CLASSES = 1 << 20


class UnreadableLabels(ClinferError):
    pass


def own_labels(session: InferenceSession) -> tuple[str, ...]:
    metadata = session.get_modelmeta().custom_metadata_map
    try:
        attached = parse_literal(metadata.get("labels", ""))  # the lines of a TensorFlow Lite model's file
        if isinstance(attached, list) and "names" not in metadata:
            return labels_in(names_in_lines([*map(str, attached)]))
        found = labels_in(metadata)
    except ClinferError as error:
        raise UnreadableLabels(
            f"Can't read the labels in the model: {error}. Give others with --labels."
        ) from None
    return found or labels_in(model_config(session))


def own_count(session: InferenceSession) -> int:
    """0 if the model has no labels that can be read: the user may be giving others for that reason."""
    try:
        return len(own_labels(session))
    except UnreadableLabels:
        return 0


def read_labels(labels: GivenLabels) -> tuple[str, ...]:
    """A list, or a file: a name a line, CSV, JSON, a hub's config.json, Ultralytics' YAML or a label map."""
    if not isinstance(labels, str | os.PathLike):
        return tuple(map(str, labels))
    suffix = Path(labels).suffix.lower()
    content = read_json(Path(labels)) if suffix == ".json" else read_text(Path(labels))
    try:
        found = labels_in(content if suffix == ".json" else _parsed(content, suffix))
    except ClinferError as error:
        raise ClinferError(f"Can't read the labels in '{labels}': {str(error).rstrip('.')}.") from None
    if not found:
        raise ClinferError(f"'{labels}' holds no labels. Give one a line, a JSON list, or a config.json.")
    return found


def fitted(labels: Sequence[str], count: int | None, read_as: str = "") -> tuple[str, ...]:
    """A name for each of the model's classes. Their count tells whether label 1 is the first class."""
    starts_at_1 = bool(labels) and not labels[0]
    if starts_at_1 and count is None:
        raise ClinferError(
            "The labels are numbered from 1, and the model doesn't tell how many classes it has. "
            "Number them from 0, or add a line for class 0."
        )
    names = labels[1:] if starts_at_1 and count == len(labels) - 1 else labels
    if names and count not in (None, len(names)):
        listed = labels[starts_at_1:]
        raise ClinferError(
            f"There are {len(listed)} labels, from {listed[0][:40]!r} to {listed[-1][:40]!r}, and the model "
            f"has {count} classes{read_as}. Look for a title among them, or a missing line such as the "
            "background's. Blank lines and a heading such as 'name' don't count."
        )
    return tuple(name or str(number) for number, name in enumerate(names))


def _parsed(text: str, suffix: str) -> Any:
    if "\0" in text:
        raise ClinferError("it is not a text file")
    if suffix in (".yaml", ".yml"):
        yaml = import_extra("ruamel.yaml", "vision")
        try:
            return yaml.YAML(typ="base").load(text)
        except (yaml.YAMLError, RecursionError) as error:
            raise ClinferError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    if text.lstrip().startswith(("{", "[")):
        try:
            return parse_literal(text) or json.loads(text)  # the latter names the fault
        except (ValueError, RecursionError) as error:
            raise ClinferError(f"it is not valid JSON: {error}") from None
    if re.search(r"^ *item *:? *\{", text, re.MULTILINE):
        return _from_label_map(text)
    return names_in_lines(text.split("\n"), is_table=suffix in (".csv", ".tsv"))


def _from_label_map(text: str) -> dict[str, str | None]:
    """TensorFlow's `item { id: 1 name: "person" }`."""
    names = {}
    for item in re.findall(r"\{([^{}]*)\}", text):
        pairs = re.findall(r"""(\w+) *: *("[^"]*"|'[^']*'|\w+)""", item)
        fields = {key: value.strip("\"'") for key, value in pairs}
        names[fields.get("id", "")] = fields.get("display_name") or fields.get("name")
    return names


def labels_in(found: Any) -> tuple[str, ...]:
    """From a list, a mapping by class number, or settings that hold one. Empty if there are none."""
    if isinstance(found, list) and found and all(isinstance(entry, Mapping) for entry in found):
        keys = list(found[0])
        rows = [keys, *([entry.get(key, "") for key in keys] for entry in found)]
        found = names_in_table([[*map(str, row)] for row in rows])
    elif isinstance(found, list) and found and all(isinstance(entry, list) for entry in found):
        found = names_in_table([[*map(str, row)] for row in found])
    if isinstance(found, Mapping):
        for key in "id2label", "names", "label_names", "labels":
            if key in found:
                return labels_in(parse_literal(found[key]) if isinstance(found[key], str) else found[key])
        if not found or not all(str(key).isdecimal() and len(str(key)) < 8 for key in found):
            return ()
        named = {int(key): name for key, name in found.items()}
        found = [named.get(number) for number in range(min(max(named) + 1, _MOST_CLASSES))]
    if not isinstance(found, list | tuple):
        return ()
    # ImageNet's usual index pairs each name with its WordNet number.
    names = [name[-1] if isinstance(name, list) and name else name for name in found]
    labels = tuple(" ".join(str("" if name is None else name).split()) for name in names)
    return labels if any(labels) else ()


def parse_literal(text: str) -> Any:
    """JSON, or the Python literals that Ultralytics writes. None if it is neither."""
    for parse in json.loads, ast.literal_eval:
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return None
