"""Text tables and their numbers, as spreadsheets of any locale save them."""

import contextlib
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from clinfer.errors import ClinferError
from clinfer.files import decode_text, read_at_most

MAX_BYTES = 256 << 20
_DELIMITERS = ";\t,|"
_MAX_TITLE_ROWS = 50
_NUMBER = {
    mark: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{group} ']\d{{3}})+|\d+|(?=[{mark}]\d))([{mark}]\d*)?([eE][-+]?\d\d?)?"
    )
    for mark, group in ((".", ","), (",", "."))
}

_CLOCKS = ("%H:%M:%S.%f", "%H:%M:%S,%f", "%H:%M:%S", "%I:%M:%S.%f %p", "%I:%M:%S %p")
_DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d", "%d %b %Y")


class LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]


def read_text(path: Path) -> str:
    data = read_at_most(path, MAX_BYTES, "Use a part of it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ClinferError(f"'{path}' is a workbook or an archive. Save it as CSV.")
    try:
        return decode_text(data)
    except UnicodeError as error:
        raise ClinferError(f"Can't read '{path}': {error}. Save it as CSV in UTF-8.") from None


def is_comment(line: str) -> bool:
    """With its space, since a spreadsheet's errors start with '#' too."""
    return line.lstrip().startswith(("# ", "// "))


def column_key(title: str) -> str:
    """'Time (ms)' and 'time_ms' are one column."""
    return "_".join(re.findall(r"[^\W_]+", title.casefold()))


def read_table(text: str, is_required_column: Callable[[str], object]) -> tuple[str, list[Row]] | None:
    """The delimiter and the rows under the header: the first row that has the required column."""
    lines = text.split("\n", _MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS]
    headers = [_as_header(line, is_required_column) for line in lines]
    for number, found in enumerate(headers, start=1):
        following = zip(lines[number:], headers[number:], strict=True)
        below = next((header for line, header in following if column_key(line)), None)
        if found is None or below not in (None, found):  # a title may be the column's name, too
            continue
        (delimiter, header), rest = found, text.split("\n", number)[number:]
        # One column shows no delimiter. A spreadsheet that quotes its values has commas for one.
        if len(header) == 1 and '"' in "".join(rest):
            delimiter = ","
        return delimiter, list(_rows(rest, number, header, delimiter))
    return None


def _as_header(line: str, is_required_column: Callable[[str], object]) -> tuple[str, list[str]] | None:
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
        keys = [*map(column_key, cells)]
        is_note = any(re.fullmatch(r"\d+([:./-]\d+)+[ \d:APM]*", cell.strip()) for cell in cells)
        if any(map(is_required_column, keys)) and not (is_comment(line) or is_note):
            return delimiter, keys
    return None


def _rows(rest: list[str], header_line: int, header: list[str], delimiter: str) -> Iterator[Row]:
    if twice := [key for key in header if key and header.count(key) > 1]:
        raise LineError(header_line, f"there are two columns named '{twice[0]}'.")
    reader = csv.reader(io.StringIO("".join(rest)), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line
    try:
        for raw in reader:
            line = header_line + reader.line_num
            cells = [cell.strip() for cell in raw]
            if not any(cells) or is_comment(cells[0]) or [*map(column_key, cells)] == header:
                continue
            if any(
                cell and not key
                for cell, key in zip(cells[1:], [*header[1:], *[""] * len(cells)], strict=False)
            ):
                raise LineError(
                    line, "there are more values than column names. Decimal commas need ';' between columns."
                )
            yield Row(line, {key: cell for key, cell in zip(header, cells, strict=False) if key and cell})
    except csv.Error as error:
        raise LineError(line + 1, f"{error}.") from None


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(_plain(text)) for pattern in _NUMBER.values())


def read_numbers(cells: Sequence[tuple[int, str]], delimiter: str) -> list[Decimal]:
    """A column of (line, text). Its decimal mark is the one under which every value reads."""
    for line, text in cells:
        if not is_number(text):
            raise LineError(line, f"{text!r:.40} is not a number.")
    readings = {mark: [_number(text, mark) for _, text in cells] for mark in _NUMBER}
    whole = {mark: values for mark, values in readings.items() if None not in values}
    if not whole:
        line, text = cells[max(values.index(None) for values in readings.values())]
        raise LineError(line, f"{text!r:.40} has another decimal mark than the values above it.")
    if len(whole) == 2 and whole["."] != whole[","]:
        line, text = next(
            cell for cell, one, other in zip(cells, whole["."], whole[","], strict=True) if one != other
        )
        usual = {";": ",", ",": "."}.get(delimiter, ".")
        if usual not in text:
            raise LineError(
                line,
                f"{text!r} may be a fraction or thousands. Save the numbers without thousands separators.",
            )
        whole = {usual: whole[usual]}
    return [value for value in next(iter(whole.values())) if value is not None]


def read_moments(cells: Sequence[tuple[int, str]]) -> list[Decimal]:
    """A column of dates with times, or of times of day, as seconds since its first."""
    readings, furthest = set(), 0
    for day in (None, "", *_DAYS):
        moments = list(takewhile(bool, (_moment(text, day) for _, text in cells)))
        furthest = max(furthest, len(moments))
        if len(moments) == len(cells):
            seconds = tuple(f"{(moment - moments[0]).total_seconds():.6f}" for moment in moments)  # type: ignore[operator]
            if day == "" and (
                apart := [one for one in zip(cells, seconds, strict=True) if float(one[1]) < -43200]
            ):
                raise LineError(apart[0][0][0], "the times seem to pass midnight. Give the dates too.")
            readings.add(seconds)
    if len(readings) == 1:
        return [*map(Decimal, readings.pop())]
    line, text = cells[min(furthest, len(cells) - 1)]
    problem = "may have its day or its month first" if readings else "is no time"
    if not readings and re.fullmatch(r"(\S+ )?\d\d?:\d\d([.,]\d+| [AP]M)?", text):
        problem = "lacks its hours or its seconds, since a spreadsheet saves a time as it shows it"
    raise LineError(line, f"{text!r:.40} {problem}. Use seconds, or the form 2025-01-31T12:00:00.250.")


def _moment(text: str, day: str | None) -> datetime | None:
    """`day` is the date's form: None for ISO 8601, and "" for no date."""
    for clock in ("",) if day is None else _CLOCKS:
        with contextlib.suppress(ValueError):
            if day is None:
                moment = datetime.fromisoformat(text)
            else:
                moment = datetime.strptime(text, f"{day} {clock}".strip())
            return moment.replace(tzinfo=moment.tzinfo or UTC)
    return None


def _plain(text: str) -> str:
    return re.sub(r"[\u00a0\u202f\u2009]", " ", text).replace("’", "'").replace("−", "-").strip()


def _number(text: str, mark: str) -> Decimal | None:
    plain = _plain(text)
    if len(plain) > 40 or not _NUMBER[mark].fullmatch(plain):
        return None
    return Decimal(re.sub(rf"[^-+\deE{mark}]", "", plain).replace(mark, "."))
