"""Reads a trace of requests: when each came, and how large it was. CSV or JSON lines."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time
from decimal import Decimal
from pathlib import Path

from clinfer.assess.bench import sheets
from clinfer.assess.bench.sheets import LineError, Row, column_key
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.wire.tensors import Shape, TensorSpec

ROWS, LENGTH = "batch", "length"  # the keys in `Arrival.sizes` that need no name from the model

_TIME = re.compile(
    r"(?:t|ts|time|timestamp|arrival|arrival_time|offset|seconds)"
    r"(?:_(?P<unit>s|sec|seconds|ms|milliseconds|us|μs|ns))?"
)
_UNITS = {"ms": "1e-3", "milliseconds": "1e-3", "us": "1e-6", "μs": "1e-6", "ns": "1e-9"}
_SIZE_COLUMNS = {
    **dict.fromkeys(("batch", "batch_size", "rows", "size"), ROWS),
    **dict.fromkeys(("length", "sequence", "sequence_length", "seq_len"), LENGTH),
}


@dataclass(frozen=True)
class Arrival:
    line: int
    seconds: float  # since the first
    shapes: dict[str, Shape]  # by input
    sizes: dict[str, int]  # by the name of an open size, or ROWS, or LENGTH


def read_trace(path: str | Path, model: str, inputs: Sequence[TensorSpec] = ()) -> list[Arrival]:
    """The requests for `model` in order of time. A column may be named after an input or an open size."""
    text = sheets.read_text(Path(path))
    try:
        table = (
            (",", _json_rows(text)) if text.lstrip().startswith("{") else sheets.read_table(text, _is_time)
        )
        if table is None:
            raise ClinferError(
                f"The trace '{path}' has no header with a column named 'time'. "
                "It needs each request's arrival, in seconds or as an ISO 8601 time."
            )
        delimiter, rows = table
        if not rows:
            raise ClinferError(f"The trace '{path}' holds no requests.")
        rows = _rows_of_model(rows, model)
        times = _read_times(rows, delimiter)
        first, columns = min(times), _Columns(inputs)
        arrivals = [
            Arrival(row.line, float(moment - first), *columns.read(row))
            for row, moment in zip(rows, times, strict=True)
        ]
    except LineError as error:
        raise ClinferError(f"The trace '{path}', {error}") from None
    if columns.ignored:
        message = (
            f"The trace's columns {sorted(columns.ignored)!r:.200} are ignored: they name no input or size."
        )
        warnings.warn(message, ClinferWarning, stacklevel=2)
    return sorted(arrivals, key=lambda arrival: arrival.seconds)


def _is_time(key: str) -> bool:
    return _TIME.fullmatch(key) is not None


def _json_rows(text: str) -> list[Row]:
    rows = []
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip():
            continue
        try:
            entry = json.loads(content, parse_float=str, parse_int=str)
        except (ValueError, RecursionError) as error:
            raise LineError(
                line, f"it is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})."
            ) from None
        if not isinstance(entry, dict):
            raise LineError(line, "it is not a JSON object.")
        if entry.pop("version", "1") != "1":
            raise LineError(line, "its version is not 1. Upgrade clinfer to read it.")
        rows.append(Row(line, {column_key(key): value for key, value in entry.items() if value is not None}))
    return rows


def _rows_of_model(rows: list[Row], model: str) -> list[Row]:
    names = {str(row.cells["model"]) for row in rows if "model" in row.cells}
    if len(names) < 2:
        return rows
    if model not in names:
        raise LineError(rows[0].line, f"it records the models {sorted(names)!r:.200}, and none is '{model}'.")
    return [row for row in rows if row.cells.get("model") == model]


def _read_times(rows: list[Row], delimiter: str) -> list[Decimal]:
    keys = [key for key in rows[0].cells if _is_time(key)]
    if len(keys) > 1:
        raise LineError(rows[0].line, f"any of {keys} could be the time of arrival. Keep one.")
    for row in rows:
        if not keys or keys[0] not in row.cells:
            raise LineError(row.line, "the request has no 'time'.")
    cells = [(row.line, str(row.cells[keys[0]])) for row in rows]
    if not sheets.is_number(cells[0][1]):
        return _read_dates(cells)
    values = sheets.read_numbers(cells, delimiter)
    unit = keys[0].rpartition("_")[2]
    scale = Decimal(_UNITS.get(unit, 1))
    if unit not in _UNITS:
        while min(values) * scale > 10**11:  # not seconds since 1970, so a finer unit of them
            scale /= 1000
    return [value * scale for value in values]


def _read_dates(cells: list[tuple[int, str]]) -> list[Decimal]:
    moments: list[Decimal] = []
    of_day = re.match(r"\d?\d:", cells[0][1]) is not None
    for line, text in cells:
        try:
            if of_day:
                clock = time.fromisoformat(re.sub(r"^(\d:)", r"0\1", text) if text.count(":") > 1 else "")
                moment = datetime.combine(datetime(2000, 1, 1), clock)
            else:
                moment = datetime.fromisoformat(text)
        except ValueError:
            raise LineError(
                line,
                f"{text!r:.40} is no time. Use seconds, or the form 2025-01-31T12:00:00.250, throughout.",
            ) from None
        moments.append(Decimal(f"{moment.replace(tzinfo=moment.tzinfo or UTC).timestamp():.6f}"))
        if of_day and len(moments) > 1 and abs(moments[-1] - moments[-2]) > 12 * 3600:
            raise LineError(line, "the trace seems to pass midnight. Give the dates too.")
    return moments


class _Columns:
    """What the columns other than time and model mean for one model."""

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = {column_key(spec.name): spec.name for spec in inputs}
        if inputs:
            self._inputs.setdefault("shape", inputs[0].name)
        open_sizes = {size for spec in inputs for size in spec.shape if isinstance(size, str)}
        self._sizes = _SIZE_COLUMNS | {column_key(name): name for name in open_sizes}
        self.ignored: set[str] = set()

    def read(self, row: Row) -> tuple[dict[str, Shape], dict[str, int]]:
        shapes, sizes = {}, {}
        for key, value in row.cells.items():
            if key == "model" or _is_time(key):
                continue
            if key == "shapes" and isinstance(value, dict):
                shapes.update({name: _shape(row.line, shape) for name, shape in value.items()})
            elif key in self._inputs:
                shapes[self._inputs[key]] = _shape(row.line, value)
            elif key in self._sizes:
                sizes[self._sizes[key]] = _size(row.line, value)
            else:
                self.ignored.add(key)
        return shapes, sizes


def _shape(line: int, value: object) -> Shape:
    parts = value if isinstance(value, list) else re.split(r"[xX×,]", str(value).strip("[]()"))
    return tuple(_size(line, part) for part in parts)


def _size(line: int, value: object) -> int:
    text = str(value).strip()
    if match := re.fullmatch(r"\+?(\d{1,9})([.,]0{1,2})?|([1-9]\d{0,2}([., '\u00a0\u202f]\d{3})+)", text):
        if match[3] and re.fullmatch(r"\d+[.,]000", text):
            raise LineError(line, f"{text!r} may be a fraction or thousands. Write sizes as plain digits.")
        return int(match[1] or re.sub(r"\D", "", match[3]))
    raise LineError(line, f"{text!r:.40} is no size. Use whole numbers, and shapes such as 1x3x224x224.")
