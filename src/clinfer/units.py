"""Sizes in bytes as people read them."""

MB, GB = 10**6, 10**9


def size_text(nbytes: float) -> str:
    return f"{nbytes / GB:,.2f} GB" if nbytes >= GB else f"{nbytes / MB:,.1f} MB"
