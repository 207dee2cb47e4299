"""Reading tables as people and spreadsheets save them: CSV with any separator, or JSON lines.

Values are checked by column. A fault is reported with its line, and nothing is repaired by guess.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from topologies.cells import parse_dates, parse_number, parse_whole_numbers
from topologies.documents import MAX_DATA_BYTES, read_text
from topologies.errors import SuperchipError

T = TypeVar("T")

HEADER_SEARCH_LINES = 50
JSON_CHARACTERS_AT_ONCE = 2**15


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


class Table:
    """Columns by name, whatever the case, spacing or punctuation of the name."""

    def __init__(
        self, path: Path, columns: dict[str, list[Any]], lines: Sequence[int], separator: str = ""
    ) -> None:
        if not lines:
            raise SuperchipError(f"{path} has a header and no rows.")
        self.path, self.lines, self._separator = path, lines, separator
        self.names = list(columns)
        self._columns = {_key(name): cells for name, cells in columns.items()}

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._columns

    def besides(self, *names: str) -> list[str]:
        return [name for name in self.names if _key(name) not in map(_key, names)]

    def cells(self, name: str) -> list[Any]:
        if name not in self:
            raise SuperchipError(
                f"{self.path} has no column {name}; it has {', '.join(self.names)}."
            )
        return self._columns[_key(name)]

    def numbers(
        self, name: str, *, whole: bool = False, blank: bool = False
    ) -> NDArray[np.float64]:
        """With `blank`, an empty cell is allowed, and is NaN."""
        cells = self.cells(name)
        if blank:
            rows = [row for row, cell in enumerate(cells) if cell is not None and str(cell).strip()]
            numbers = np.full(len(cells), np.nan)
            if rows:
                columns, lines = {name: [cells[r] for r in rows]}, [self.lines[r] for r in rows]
                filled = Table(self.path, columns, lines, self._separator)
                numbers[rows] = filled.numbers(name, whole=whole)
            return numbers
        kinds = set(map(type, cells))
        plain = kinds <= {int, float} or (
            kinds == {str} and bool(re.fullmatch(self._plain_pattern(whole), "".join(cells)))
        )
        try:
            values = np.fromiter(cells, np.float64, len(cells)) if plain else None
        except (ValueError, OverflowError):
            values = None
        if values is None:
            comma = self._separator != "," and any("," in str(cell) for cell in cells)
            values = np.array(self._each(name, lambda cell: parse_number(cell, whole, comma)))
        self.refuse(~np.isfinite(values), name, "must be a finite number")
        return values

    def counts(self, name: str, most: int) -> NDArray[np.int64]:
        values = self.numbers(name, whole=True)
        wrong = (values < 0) | (values > most) | (values != np.floor(values))
        self.refuse(wrong, name, f"must be a whole number from 0 to {most:,}")
        return values.astype(np.int64)

    def dates(self, name: str) -> NDArray[np.float64]:
        """Seconds from the first row's moment."""
        return parse_dates(self.cells(name), lambda row, why: self._fail(row, name, why))

    def lists(self, name: str) -> list[list[int]]:
        cells = self.cells(name)
        if set(map(type, cells)) == {list} and set(map(type, chain.from_iterable(cells))) <= {int}:
            return cells
        return self._each(name, parse_whole_numbers)

    def refuse(self, wrong: NDArray[np.bool_], name: str, rule: str) -> None:
        if wrong.any():
            self._fail(int(wrong.argmax()), name, rule)

    @staticmethod
    def _plain_pattern(whole: bool) -> str:
        return r"[0-9]*" if whole else r"[0-9.eE+-]*"

    def _each(self, name: str, parse: Callable[[Any], T]) -> list[T]:
        values = []
        for row, cell in enumerate(self.cells(name)):
            try:
                values.append(parse(cell))
            except ValueError as error:
                self._fail(row, name, str(error))
        return values

    def _fail(self, row: int, name: str, rule: str) -> NoReturn:
        cell = self.cells(name)[row]
        found = "is missing" if cell in (None, "") else f"is {cell!r:.60}, but {rule}"
        raise SuperchipError(f"{self.path}, line {self.lines[row]}: {name} {found}.")


def read_table(path: Path, known: Iterable[str], otherwise: str) -> Table:
    """The header is the first line that has one of the `known` columns."""
    text = read_text(path, MAX_DATA_BYTES)
    keys = set(map(_key, known))
    if re.match(r"\s*\[\s*\{", text):
        raise SuperchipError(f"{path} is one JSON array. Write each object on a line of its own.")
    is_json = re.search(r'^\s*\{\s*"', text[:4096], re.MULTILINE)
    table = _json_lines(path, text) if is_json else _csv(path, text, keys)
    if table is None or keys.isdisjoint(map(_key, table.names)):
        raise SuperchipError(f"{path} has none of the expected columns. {otherwise}.")
    return table


def _csv(path: Path, text: str, keys: set[str]) -> Table | None:
    stream = io.StringIO(text)
    for number, line in enumerate(islice(stream, HEADER_SEARCH_LINES), 1):
        separator = max(",;\t|", key=line.count)
        header = [name.strip(' "') for name in line.rstrip("\n").split(separator)]
        if not keys.isdisjoint(map(_key, header)):
            return _rows(path, stream, header, number, separator)
    return None


def _rows(path: Path, stream: io.StringIO, header: list[str], start: int, separator: str) -> Table:
    named = [_key(name) for name in header if name]
    if len(set(named)) < len(named):
        raise SuperchipError(f"{path}, line {start}: two columns have the same name.")
    columns: list[list[str]] = [[] for _ in header]
    lines = []
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            lines.append(start + reader.line_num)
            if len(row) != len(header):
                if "".join(row[len(header) :]).strip():
                    raise csv.Error(f"{len(row)} values under {len(header)} columns")
                row += [""] * len(header)
            for column, cell in zip(columns, row, strict=False):
                column.append(cell)
    except csv.Error as error:
        raise SuperchipError(f"{path}, line {start + reader.line_num}: {error}.") from error
    return Table(path, {n: c for n, c in zip(header, columns, strict=True) if n}, lines, separator)


def _json_lines(path: Path, text: str) -> Table:
    columns: dict[str, list[Any]] = {}
    lines: list[int] = []
    for numbers, rows in _json_rows(path, text):
        if not columns.keys() >= set().union(*rows):
            names = dict.fromkeys(chain(columns, *rows))
            columns = {name: columns.get(name) or [None] * len(lines) for name in names}
        for name, cells in columns.items():
            cells += [row.get(name) for row in rows]
        lines += numbers
    return Table(path, columns, lines)


def _json_rows(path: Path, text: str) -> Iterator[tuple[Sequence[int], list[dict[str, Any]]]]:
    """Line numbers and their objects: many at once, or singly near a blank or faulty line."""
    start, first = 0, 1
    while start < len(text):
        stop = text.find("\n", start + JSON_CHARACTERS_AT_ONCE) + 1 or len(text)
        piece = text[start:stop].removesuffix("\n")
        numbers = range(first, first + piece.count("\n") + 1)
        start, first = stop, numbers.stop
        if rows := _objects(piece.replace("\n", ","), len(numbers)):
            yield numbers, rows
            continue
        for number, line in zip(numbers, piece.split("\n"), strict=True):
            if rows := _objects(line, 1):
                yield [number], rows
            elif line.strip():
                raise SuperchipError(f"{path}, line {number}: each line must be one JSON object.")


def _objects(joined: str, count: int) -> list[dict[str, Any]] | None:
    try:
        rows: list[dict[str, Any]] = from_json(f"[{joined}]")
    except ValueError:
        return None
    return rows if len(rows) == count and set(map(type, rows)) == {dict} else None
