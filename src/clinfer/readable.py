"""Numbers and names as people read them. A missing number is a dash."""

import math

MISSING = "–"
MB, GB = 10**6, 10**9


def significant(value: float | None, digits: int = 3) -> str:
    """Rounded to `digits` significant digits, or to a whole number if larger; never with an exponent."""
    if value is None or not math.isfinite(value):
        return MISSING
    if value == 0:
        return "0"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}"


def duration(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return MISSING
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if abs(seconds) >= size:
            return f"{significant(seconds / size)} {unit}"
    return f"{significant(seconds * 1e6)} µs"


def percent(fraction: float | None, decimals: int = 0) -> str:
    return MISSING if fraction is None else f"{fraction:.{decimals}%}"


def money(amount: float | None) -> str:
    if amount is None or not math.isfinite(amount):
        return MISSING
    size = abs(amount)
    digits = f"{size:,.2f}" if 1 <= size < 1000 else significant(size)
    return f"{'−' if amount < 0 else ''}${digits}"


def size_text(nbytes: float) -> str:
    return f"{nbytes / GB:,.2f} GB" if nbytes >= GB else f"{nbytes / MB:,.1f} MB"


def printable(text: object) -> str:
    """With control and direction characters spelled out, which could drive a terminal or disguise a name."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))
