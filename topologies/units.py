"""Units. Inside the product sizes are bytes, times are seconds and rates are per second."""

GB = 10**9
MIB = 2**20
TERA = 1e12
MS = 1e-3
US = 1e-6


def format_bytes(size: float) -> str:
    """A size in decimal units with one decimal, ties rounding up: 1250 is `1.3 KB`."""
    whole = int(size)
    for unit, name in ((10**12, "TB"), (10**9, "GB"), (10**6, "MB"), (10**3, "KB")):
        if whole >= unit:
            tenths = (whole * 10 + unit // 2) // unit
            return f"{tenths // 10}.{tenths % 10} {name}"
    return f"{whole} B"


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit
