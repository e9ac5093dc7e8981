"""The stored result of a benchmark."""

from pathlib import Path
from typing import Any, NamedTuple

from clinfer.errors import ClinferError
from clinfer.formats import Format

Record = dict[str, Any]
RECORD = Format("clinfer-bench", 1, "a benchmark record", "clinfer bench --output")

_LARGEST = 1e300


class _OrNull(NamedTuple):
    form: Any


_NUMBER, _TEXT = _OrNull(float), _OrNull(str)
_PERCENTILE = {"ms": _NUMBER, "low": _NUMBER, "high": _NUMBER}
_LOAD = {
    "rate": _NUMBER,
    "throughput": float,
    "requests": float,
    "errors": float,
    **dict.fromkeys(("p50", "p95", "p99"), _PERCENTILE),
}
_COST = dict.fromkeys(
    (
        "price_per_hour",
        "per_request_at_load",
        "per_request_at_capacity",
        "per_token_at_load",
        "per_token_at_capacity",
    ),
    _NUMBER,
)
# What readers may rely on. A record may hold more, and may leave out what can be null.
_RECORD = {
    "created": str,
    "clinfer": str,
    "model": {"name": str, "sha256": str, "weights_hash": _TEXT},
    "machine": {"host": _TEXT, "cpu": _TEXT, "cores": _NUMBER, "system": _TEXT, "background_load": _NUMBER},
    "workload": {
        "kind": str,
        "rate": _NUMBER,
        "concurrency": _NUMBER,
        "seconds": float,
        "sha256": str,
        "real_inputs": bool,
    },
    "slo_ms": _NUMBER,
    "sides": [
        {
            **dict.fromkeys(("name", "backend", "status", "precision"), str),
            **dict.fromkeys(("api", "reason", "version"), _TEXT),
            **dict.fromkeys(("service_ms", "capacity", "slo_rate"), _NUMBER),
            "device": _OrNull({"name": _TEXT, "kind": _TEXT, "driver": _TEXT}),
            "load": _OrNull(_LOAD),
            "curve": _OrNull([_LOAD]),
            "cost": _OrNull(_COST),
        }
    ],
    "criteria": [{"name": str, "met": bool, "why": str}],
}


def read_record(path: str | Path) -> Record:
    record = RECORD.read(path)
    if problem := _find_problem(record, _RECORD, ""):
        raise ClinferError(f"The record '{path}' is damaged: {problem.lstrip('.')} is missing or malformed.")
    return record


def _find_problem(value: Any, form: Any, place: str) -> str | None:
    """The first place where `value` hasn't the form. Fills in the nulls that were left out."""
    if isinstance(form, _OrNull):
        return None if value is None else _find_problem(value, form.form, place)
    if isinstance(form, dict) and isinstance(value, dict):
        problems = (_find_problem(value.setdefault(key, None), form[key], f"{place}.{key}") for key in form)
        return next(filter(None, problems), None)
    if isinstance(form, list) and isinstance(value, list):
        problems = (_find_problem(item, form[0], f"{place}[{index}]") for index, item in enumerate(value))
        return next(filter(None, problems), None)
    fits = type(value) in (int, float) and 0 <= value < _LARGEST if form is float else type(value) is form
    return None if fits else place
