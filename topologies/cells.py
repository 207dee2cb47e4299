"""Numbers and dates as people and spreadsheets spell them."""

import json
import re
import warnings
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

_GROUPED = re.compile(r"[1-9]\d{0,2}([,.\s'\u2019])\d{3}(\1\d{3})*")
_DAY_AND_MONTH = re.compile(r"\s*(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")


def parse_number(cell: object, whole: bool, decimal_comma: bool) -> float:
    """Raises a ValueError that says what the cell must be.

    In a `whole` number, 1,234 and 1.234 can only be thousands; but 1.000 may be one.
    """
    text = str(cell).strip()
    if whole and isinstance(cell, str) and _GROUPED.fullmatch(text):
        if re.fullmatch(r"\d+\.000", text):
            raise ValueError("that is ambiguous: write it without separators or decimals")
        return float(re.sub(r"\D", "", text))
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", text)
    if "," in text and "." in text:  # The later of the two is the decimal mark.
        thousands = "," if text.rfind(",") < text.rfind(".") else "."
        text = text.replace(thousands, "")
    elif not decimal_comma and _GROUPED.fullmatch(text) and "," in text:
        text = text.replace(",", "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError("must be a number") from None


def parse_whole_numbers(cell: object) -> list[int]:
    """A JSON list, or its text in a CSV cell."""
    try:
        return _whole_numbers().validate_python(json.loads(cell) if isinstance(cell, str) else cell)
    except ValueError:
        raise ValueError("must be a list of whole numbers") from None


@cache
def _whole_numbers() -> TypeAdapter[list[int]]:
    return TypeAdapter(list[int])


def parse_dates(cells: Sequence[str], fail: Callable[[int, str], NoReturn]) -> NDArray[np.float64]:
    """Seconds from the first. `fail` gets the row and the rule that it breaks."""
    if all(isinstance(cell, str) and cell[4:5] == "-" for cell in cells):
        try:
            with warnings.catch_warnings(action="ignore"):  # that zones are folded into UTC
                moments = np.array(cells, "datetime64[ns]")
            return np.asarray((moments - moments[0]) / np.timedelta64(1, "s"))
        except ValueError:
            pass
    from dateutil import parser

    day_first, parsed = _day_comes_first(cells, fail), []
    for row, cell in enumerate(map(str, cells)):
        try:
            if not re.search(r"\d{1,2}:\d\d", cell) or len(re.findall(r"\d+", cell)) < 4:
                raise ValueError(cell)
            moment = parser.parse(cell, dayfirst=day_first and bool(_DAY_AND_MONTH.match(cell)))
        except (ValueError, OverflowError):
            fail(row, "must be a date and a time, such as 2023-11-16 18:17:03.979")
        parsed.append(moment.replace(tzinfo=moment.tzinfo or UTC))
    first: datetime = parsed[0]
    return np.array([(moment - first).total_seconds() for moment in parsed])


def _day_comes_first(cells: Sequence[str], fail: Callable[[int, str], NoReturn]) -> bool:
    """Only the intervals matter, so rows that all have one date can be read either way."""
    found = (_DAY_AND_MONTH.match(str(cell)) for cell in cells)
    pairs = {(int(m[1]), int(m[3])): row for row, m in enumerate(found) if m}
    day_first = any(first > 12 for first, _ in pairs)
    month_first = any(second > 12 for _, second in pairs)
    if len(pairs) > 1 and day_first == month_first:
        fail(min(pairs.values()), "day and month cannot be told apart: write dates as 2023-11-16")
    return day_first
