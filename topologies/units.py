"""Units. Inside the product sizes are bytes, times are seconds and rates are per second."""

import re
from fractions import Fraction
from math import isnan

GB = 10**9
MIB = 2**20
GIB = 2**30
TERA = 1e12
MS = 1e-3
US = 1e-6


def format_bytes(size: float) -> str:
    """A size in decimal units with one decimal, ties rounding up: 1250 is `1.3 KB`."""
    if isnan(size):
        return "NaN"
    whole = max(int(size), 0)
    for unit, name in ((10**12, "TB"), (10**9, "GB"), (10**6, "MB"), (10**3, "KB")):
        if whole >= unit:
            tenths = (whole * 10 + unit // 2) // unit
            return f"{tenths // 10}.{tenths % 10} {name}"
    return f"{whole} B"


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


def power_of_two(least: int) -> int:
    """The smallest that is at least that."""
    return 1 << (least - 1).bit_length()


def parse_size(text: str) -> int | None:
    """The bytes in `4096`, `64MiB` or `1.5 GB`, in any case; None if it is not a size."""
    pattern = r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i?))?b?"
    if not (match := re.fullmatch(pattern, text.strip().lower())):
        return None
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    return int(Fraction(number) * unit)
