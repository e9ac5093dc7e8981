"""Reads a trace of requests: when each came, and how large it was. CSV or JSON lines."""

import json
import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from clinfer.assess.bench import sheets
from clinfer.assess.bench.sheets import LineError, Row, column_key
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.tools.tensors import Shape, TensorSpec

ROWS, LENGTH = "batch", "length"  # the keys in `Arrival.sizes` that need no name from the model

_TIME = re.compile(
    r"(?:t|ts|seconds|arrival|date_?time|(?:sent|arrived|created|received)_at"
    r"|(?:(?:arrival|send|start|scheduled)_)?(?:time|time_?stamp|(?:time_)?offset))"
    r"(?:_(?P<unit>s|sec|seconds|ms|milliseconds|us|μs|ns|days))?"
)
_UNITS = {"ms": "1e-3", "milliseconds": "1e-3", "us": "1e-6", "μs": "1e-6", "ns": "1e-9", "days": "86400"}
_SERIAL_DATES = (36_526, 73_050)  # the years 2000 to 2099, in the days that a spreadsheet counts
_SIZE_COLUMNS = {
    **dict.fromkeys(("batch", "batch_size", "batchsize", "rows", "size", "request_size"), ROWS),
    **dict.fromkeys(("length", "sequence", "sequence_length", "seq_len", "seq_length"), LENGTH),
    **dict.fromkeys(("prompt_tokens", "input_tokens"), LENGTH),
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
        lines = (line for line in text.split("\n", 100) if line.strip() and not sheets.is_comment(line))
        opening = next(lines, "").strip()
        if re.match(r"\[\s*(\{|$)", opening):
            raise ClinferError(
                f"The trace '{path}' is one JSON list. Write one object a line, without the list."
            )
        is_json = opening.startswith("{")
        table = ("", _json_rows(text)) if is_json else sheets.read_table(text, _TIME.fullmatch)
        if table is None:
            raise ClinferError(
                f"The trace '{path}' has no header with a column named 'time'. "
                "Give CSV, or one JSON object a line, with each request's arrival in seconds or as a date."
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
        bare = [arrival for arrival in arrivals if not (arrival.shapes or arrival.sizes)]
        if 0 < len(bare) < len(arrivals):
            raise LineError(bare[0].line, "the request has no size, and others have one.")
    except LineError as error:
        raise ClinferError(f"The trace '{path}', {error}") from None
    if columns.ignored:
        message = (
            f"The trace's columns {sorted(columns.ignored)!r:.200} are ignored: they name no input or size."
        )
        warnings.warn(message, ClinferWarning, stacklevel=2)
    return sorted(arrivals, key=lambda arrival: arrival.seconds)


def _json_rows(text: str) -> list[Row]:
    rows = []
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip() or sheets.is_comment(content):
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
    keys = [_model_key(row.cells.get("model", "")) for row in rows]
    names, wanted = sorted(set(keys) - {""}), _model_key(model)
    if len(names) < 2:
        return rows
    if wanted not in names:
        raise LineError(rows[0].line, f"it records the models {names!r:.200}, and none is '{model}'.")
    if "" in keys:
        raise LineError(rows[keys.index("")].line, "the request names no model, and others name several.")
    return [row for row, key in zip(rows, keys, strict=True) if key == wanted]


def _model_key(name: object) -> str:
    letters = "".join(unicodedata.normalize("NFKC", str(name)).casefold().split())
    return letters.rstrip(".").removesuffix(".onnx")


def _read_times(rows: list[Row], delimiter: str) -> list[Decimal]:
    keys = [key for key in rows[0].cells if _TIME.fullmatch(key)]
    if len(keys) > 1:
        raise LineError(rows[0].line, f"any of {keys} could be the time of arrival. Keep one.")
    for row in rows:
        if not keys or keys[0] not in row.cells:
            raise LineError(row.line, "the request has no 'time'.")
    cells = [(row.line, str(row.cells[keys[0]])) for row in rows]
    if not sheets.is_number(cells[0][1]):
        if "date" in rows[0].cells and re.match(r"\d\d?:", cells[0][1]):  # the day has a column of its own
            cells = [(row.line, f"{row.cells.pop('date', '')} {row.cells[keys[0]]}") for row in rows]
        return sheets.read_moments(cells)
    values = sheets.read_numbers(cells, delimiter)
    unit = keys[0].rpartition("_")[2]
    scale = Decimal(_UNITS.get(unit, 1))
    if unit not in (*_UNITS, "s", "sec", "seconds"):
        like_dates = _SERIAL_DATES[0] < min(values) < _SERIAL_DATES[1] and max(values) - min(values) < 31
        if like_dates and delimiter:  # JSON has no delimiter, and no spreadsheet wrote it
            raise LineError(
                cells[0][0], f"{cells[0][1]} may be seconds or a date. Name the column time_s or time_days."
            )
        while min(values) * scale > 10**11:  # not seconds since 1970, so a finer unit of them
            scale /= 1000
    return [value * scale for value in values]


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
            if key == "model" or _TIME.fullmatch(key):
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
    if re.fullmatch(r"\d([.,]\d{1,15})?[eE]\+?0?\d", text):
        text = f"{float(text.replace(',', '.')):.2f}"
    if match := re.fullmatch(r"\+?(\d{1,9})([.,]0{1,2})?|([1-9]\d{0,2}([., '\u00a0\u202f]\d{3})+)", text):
        if match[3] and re.fullmatch(r"\d+[.,]000", text):
            raise LineError(line, f"{text!r} may be a fraction or thousands. Write sizes as plain digits.")
        return int(match[1] or re.sub(r"\D", "", match[3]))
    raise LineError(line, f"{text!r:.40} is no size. Use whole numbers, and shapes such as 1x3x224x224.")
