"""Builds dataclasses from parsed TOML or JSON, and says exactly which key is wrong."""

import dataclasses
import difflib
import math
import types
import typing
from typing import Any, TypeVar

from clinfer.errors import ClinferError

Record = TypeVar("Record")
_DESCRIPTIONS = {float: "a number", int: "a whole number", bool: "true or false", str: "text in quotes"}
_LARGEST = 1e15


def decode(kind: type[Record], data: object, file: str, *, strict: bool, path: str = "") -> Record:
    """With `strict`, unknown keys are mistakes; without, they are what a later clinfer added."""
    if not isinstance(data, dict):
        raise ClinferError(f"{file}: {path or 'the file'} must be a table of keys and values.")
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    prefix = f"{path}." if path else ""
    for key in data if strict else ():
        if key not in fields:
            close = difflib.get_close_matches(key.lower(), fields, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else f"The keys here are: {', '.join(fields)}."
            raise ClinferError(f"{file}: unknown key '{prefix}{key}'. {hint}")
    values = {}
    for name, field in fields.items():
        if name in data:
            values[name] = _value(field.type, data[name], file, strict, prefix + name)
            _check_limits(values[name], field.metadata, file, prefix + name)
        elif field.default is dataclasses.MISSING:
            raise ClinferError(f"{file}: the key '{prefix}{name}' is missing.")
    return kind(**values)


def check_limits(record: Any, source: str) -> None:
    """For a dataclass that was built in Python, and so never passed `decode`."""
    for field in dataclasses.fields(record):
        _check_limits(getattr(record, field.name), field.metadata, source, field.name)


def _value(kind: Any, value: Any, file: str, strict: bool, path: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _value(arguments[0], value, file, strict, path)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise ClinferError(
                f"{file}: '{path}' must be a list. In TOML, each entry starts with [[{path}]]."
            )
        return tuple(
            _value(arguments[0], item, file, strict, f"{path}[{at}]") for at, item in enumerate(value, 1)
        )
    if origin is dict and isinstance(value, dict):
        return {key: _value(arguments[1], item, file, strict, f"{path}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return decode(kind, value, file, strict=strict, path=path)
    is_number = type(value) in (int, float) and abs(value) < _LARGEST and math.isfinite(value)
    if is_number and (kind is float or (kind is int and value == int(value))):
        return kind(value)
    if kind in (bool, str) and type(value) is kind:
        return value
    raise ClinferError(f"{file}: '{path}' must be {_DESCRIPTIONS.get(kind, 'a table')}, not {value!r:.60}.")


def _check_limits(value: Any, limits: typing.Mapping[str, Any], file: str, path: str) -> None:
    if "range" in limits and value is not None and not limits["range"][0] <= value <= limits["range"][1]:
        low, high = limits["range"]
        raise ClinferError(f"{file}: '{path}' must be from {low:g} to {high:g}, not {value:g}.")
    if "choices" in limits and value.lower() not in limits["choices"]:
        raise ClinferError(f"{file}: '{path}' must be one of {', '.join(limits['choices'])}, not '{value}'.")
