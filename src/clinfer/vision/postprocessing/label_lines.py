"""Class names that were typed a line each, or saved from a spreadsheet."""

import csv
import re
from collections import Counter
from collections.abc import Sequence

from clinfer.errors import ClinferError

Names = list[str] | dict[int, str]  # in the classes' order, or by their numbers

_TITLE_ROWS = 5  # how far down a heading or the first numbered line may be
# Without spaces or signs. Of several columns, the earlier here has the names.
_NAME_HEADINGS = (
    *("displayname", "classname", "labelname", "categoryname", "name", "label", "class", "category"),
    *("classnames", "names", "labels", "classes", "categories"),
)
_NUMBER_HEADING = re.compile(r"(class|label|category)?(index|idx|id|number|no|nr)?")
_NUMBER = re.compile(r"([0-9]{1,7})(\.0+)?")
_CODE = re.compile(r"[/#]\S*|[a-z]?[-0-9.,% ]*")  # /m/09x0r, #ff8800, n01440764, 0.25, or nothing
_TITLE = re.compile(r"^#|:$|\b(labels|classes|categories|names)\b", re.IGNORECASE)
_NUMBERED_LINES = (
    re.compile(r"(?P<number>[0-9]{1,7})[.)]?(\s*[:=]\s*|\s+-\s+|\s+)(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*?\S)(\s*[:=]\s*|\s+)(?P<number>[0-9]{1,7})"),
)


def names_in_lines(lines: Sequence[str], *, is_table: bool = False) -> Names:
    """`is_table` says that a comma parts columns even where it could be part of a name."""
    lines = [line for line in lines if line.strip() and not line.startswith("# ")]
    if declared := lines and re.match(r'"?sep=(.)', lines[0]):
        return names_in_table(_rows(lines[1:], declared[1]))
    for separator in "\t;,|":
        rows = _rows(lines, separator)
        if _has_columns(rows, lines, separator, is_table):
            return names_in_table(rows)
    lines = [_unquoted(line.strip().rstrip(",;") or line) for line in lines]
    return _numbered(lines) or _without_title(lines)


def names_in_table(rows: Sequence[Sequence[str]]) -> Names:
    rows = [row for row in rows if any(row)]
    heading, body = _heading_and_body(rows)
    if heading and (overlong := next((row for row in body if any(row[len(heading) :])), None)):
        raise ClinferError(f"the row {_shown(overlong)} is wider than its heading. Put its name in quotes")
    width = max(map(len, [heading, *body]))
    columns = [[row[at] if at < len(row) else "" for row in body] for at in range(width)]
    titles = [*map(_letters, heading)] or [""] * width
    words = [at for at, column in enumerate(columns) if not all(map(_CODE.fullmatch, column))]
    filled = words or [at for at, column in enumerate(columns) if any(column)][-1:]
    titled = (at for title in _NAME_HEADINGS for at in range(width) if titles[at] == title)
    named = next((at for at in titled if at in words or not words), None)
    if named is None and len(filled) > 1:
        widest = max(body, key=lambda row: sum(map(bool, row)))
        raise ClinferError(
            f"several columns hold words, as in {_shown(widest)}. Add a heading that calls one of them "
            "'name', and put any name that holds a comma in quotes"
        )
    if not filled:
        return []
    named = filled[0] if named is None else named
    others = [(titles[at], column) for at, column in enumerate(columns) if at != named]
    numbers = _class_numbers(others, body)
    return columns[named] if numbers is None else _by_number(numbers, columns[named])


def _rows(lines: Sequence[str], separator: str) -> list[list[str]]:
    try:
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    except csv.Error as error:
        raise ClinferError(str(error)) from None
    return [[cell.strip() for cell in row] for row in rows]


def _has_columns(rows: list[list[str]], lines: Sequence[str], separator: str, is_table: bool) -> bool:
    """Names hold separators too: "tench, Tinca tinca"."""
    parted = [row for row in rows if len(row) > 1]
    if 2 * len(parted) <= len(rows):
        return False
    heading, _ = _heading_and_body(parted)
    numbered = sum(any(map(_NUMBER.fullmatch, row)) for row in parted)
    is_grid = len({*map(len, rows)}) == 1 and not any(f"{separator} " in line for line in lines)
    return is_table or is_grid or bool(heading) or 2 * numbered > len(parted)


def _heading_and_body(rows: Sequence[Sequence[str]]) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
    """Titles come before both. The heading is empty if none says where the names are."""
    top = rows[:_TITLE_ROWS]
    numbered = [any(map(_NUMBER.fullmatch, row)) for row in rows]
    least_cells = min(2, sum(map(bool, rows[-1]))) if rows else 0
    headings = [
        at
        for at, row in enumerate(top)
        if not numbered[at] and sum(map(bool, row)) >= least_cells and any(map(_is_name_heading, row))
    ]
    if headings:
        return rows[headings[0]], rows[headings[0] + 1 :]
    starts = (at for at, row in enumerate(top) if numbered[at] and row[0] and all(numbered[at:]))
    return (), rows[next(starts, 0) :]


def _class_numbers(columns: list[tuple[str, list[str]]], body: Sequence[Sequence[str]]) -> list[int] | None:
    """From the columns beside the names, each with its title. None if the rows aren't numbered."""
    titled: set[tuple[int, ...]] = set()
    untitled: set[tuple[int, ...]] = set()
    doubtful = ""
    for title, column in columns:
        found = [*map(_NUMBER.fullmatch, column)]
        numbers = tuple(int(number[1]) for number in found if number)
        is_titled = title and _NUMBER_HEADING.fullmatch(title) and numbers
        if not (is_titled or (not title and numbers and min(numbers) <= 1 and 2 * len(numbers) > len(body))):
            if sorted(numbers) not in ([*range(len(body))], [*range(1, len(body) + 1)]):
                continue
            if title and [*numbers] != sorted(numbers):  # a count or a rank looks the same
                doubtful = title
        elif not all(found):
            raise ClinferError(f"the row {_shown(body[found.index(None)])} has no class number")
        (titled if is_titled else untitled).add(numbers)
    if doubtful and not titled:
        raise ClinferError(
            f"the column {doubtful!r} may hold the classes' numbers. Call it 'id' if so, or else delete it"
        )
    if len(candidates := titled or untitled) > 1:
        raise ClinferError("several columns could hold the classes' numbers. Call only the right one 'id'")
    return list(candidates.pop()) if candidates else None


def _numbered(lines: list[str]) -> dict[int, str]:
    """As in "0 person" or "person: 0". Names such as "20 mph" and "1 star" are left alone."""
    for pattern in _NUMBERED_LINES:
        found = [*map(pattern.fullmatch, lines)]
        rows = [row for row in found if row]
        titles = len(found) - len(rows)
        if not rows or titles >= min(_TITLE_ROWS, len(rows)) or any(found[:titles]):
            continue
        numbers, names = [int(row["number"]) for row in rows], [_unquoted(row["name"]) for row in rows]
        are_units = max(Counter(name.removesuffix("s") for name in names).values()) > max(len(names) / 2, 1)
        if min(numbers) <= 1 and not are_units:
            return _by_number(numbers, names)
    return {}


def _without_title(lines: list[str]) -> list[str]:
    """A count would give a title away, but not every detector tells how many classes it has."""
    if lines and _TITLE.search(lines[0]) and not any(map(_TITLE.search, lines[2:])):
        lines = lines[1:]
    return lines[1:] if lines and _is_name_heading(lines[0]) else lines


def _by_number(numbers: list[int], names: list[str]) -> dict[int, str]:
    if repeated := [number for number, count in Counter(numbers).items() if count > 1]:
        raise ClinferError(f"several lines have the number {repeated[0]}")
    return dict(zip(numbers, names, strict=True))


def _is_name_heading(cell: str) -> bool:
    return _letters(cell) in _NAME_HEADINGS


def _letters(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _unquoted(name: str) -> str:
    return found[2] if (found := re.fullmatch(r"""(["'])(.+)\1""", name)) else name


def _shown(row: Sequence[str]) -> str:
    return repr(" | ".join(filter(None, row))[:80])
