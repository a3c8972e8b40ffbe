"""Tables of counts as spreadsheets and scripts save them: with titles, headers, labels and totals."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal

from synth.errors import InputError

MAX_COUNT = 1 << 40

_DELIMITERS = {"\t": 12, ";": 11, "|": 10, ",": 9, " ": 8}  # the weight of a line that has it
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019_ \u00a0\u202f])\d{3}(?:\1\d{3})*(?!\1)(?:[.,]0{1,2})?")
_DECIMAL = re.compile(r"[-+]?(?:\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})(?:[eE][-+]?\d{1,3})?")
_NUMBER_LIKE = re.compile(r"[-+\u2212(]?[\d.,'\u2019_ \u00a0\u202f]+(?:[eE][-+]?\d+)?\)?")
_SENDER = re.compile(r"(rank|gpu|src|source|sender|from)([\W_]+(rank|id|dst|to|experts?))?", re.IGNORECASE)
_TOTAL = re.compile(r"(grand |row |column )?(totals?|sum|all)\W?", re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    """Rows of cells, each with the line that it came from. All rows are equally long."""

    source: str
    delimiter: str
    lines: list[int]
    rows: list[list[str]]
    first_column: int  # the number of the file's column in which the cells start

    def count(self, row: int, column: int) -> int:
        cell = self.rows[row][column]
        if len(cell) < 12 and cell.isdecimal():
            return int(cell)
        where = f"{self.source}, row {self.lines[row]}, column {self.first_column + column}"
        if grouped := _GROUPED.fullmatch(cell):
            lone = grouped[1] in ".," and len(re.findall(r"[.,]", cell)) == 1
            if lone and self.delimiter != ",":
                raise InputError(f"{where}: {cell!r} may be fractional. Save counts without separators.")
            cell = cell if lone and grouped[1] == "." else cell.replace(grouped[1], "")
        return whole_count(Decimal(cell.replace(",", ".")) if _DECIMAL.fullmatch(cell) else cell, where)


def whole_count(cell: object, where: str) -> int:
    """The count in a cell, or an error that says where it is and what is wrong with it."""
    if cell is None or cell == "" or cell != cell:
        problem = "the count is missing. Write 0 where nothing is sent"
    elif isinstance(cell, bool) or not isinstance(cell, int | float | Decimal):
        problem = f"{cell!r:.40} is not a count. Write a whole number"
    elif cell < 0:
        problem = f"the count {cell} is negative. Write 0 or more"
    elif cell > MAX_COUNT:
        problem = f"the count is past the limit of {MAX_COUNT:,}. Check its unit"
    elif cell != int(cell):
        problem = f"the count {cell} is fractional. Write a whole number"
    else:
        return int(cell)
    raise InputError(f"{where}: {problem}.")


def read_sheet(text: str, source: str) -> Sheet:
    """The cells of CSV, TSV or aligned text, without comments, notes, and empty rows and margins."""
    lines = ["" if re.match(r'\s*#(\s|$)|"?sep=', line) else line for line in text.split("\n")]
    sample = [re.sub(r'"[^"]*"', "", line).strip(" ") for line in lines if line.strip()][:50]
    delimiter = max(_DELIMITERS, key=lambda mark: _DELIMITERS[mark] * sum(mark in line for line in sample))
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
    try:
        numbered = [(reader.line_num, [cell.strip().lstrip("'") for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{source}, row {reader.line_num}: {error}. Save it as CSV again.") from error
    numbered = [(line, row) for line, row in numbered if any(row)]
    filled = [sum(map(bool, row)) for _, row in numbered]
    tabular = [
        index
        for index, (_, row) in enumerate(numbered)
        if 2 * filled[index] > max(filled) or is_number(next(filter(None, row)))
    ]
    if not tabular:
        raise InputError(f"{source} has no counts. Write one row of numbers for each rank.")
    numbered = numbered[tabular[0] : tabular[-1] + 1]
    used = [column for _, row in numbered for column in _filled_ends(row)]
    start, stop = min(used), max(used) + 1
    if (stop - start) * len(numbered) > 4 * len(text):
        raise InputError(f"{source} has rows of very different lengths. Write a count in every column.")
    rows = [row[start:stop] + [""] * (stop - max(len(row), start)) for _, row in numbered]
    return Sheet(source, delimiter, [line for line, _ in numbered], rows, start + 1)


def counts_in(sheet: Sheet, ranks: int, square: bool) -> list[list[int]]:
    """The numbers without their header, labels and totals. Numbered labels put them in order."""
    rows, columns = list(range(len(sheet.rows))), list(range(len(sheet.rows[0])))
    if len(rows) > 1 and is_total(sheet.rows[-1][0]):
        rows.pop()
    header = sheet.rows[rows.pop(0)] if _is_header(sheet.rows[0], len(rows) > ranks) else []
    if header and is_total(header[-1]):
        columns.pop()
    if not rows:
        raise InputError(f"{sheet.source} has no counts. Write one row of numbers for each rank.")
    if square and len(columns) > ranks and not (header and header[-1]):
        _refuse_stray_cells(sheet, columns[-1])
    if header and not header[-1] and (square or not any(is_number(sheet.rows[row][0]) for row in rows)):
        header = ["", *header[:-1]]  # R and pandas can leave the corner out
    odd = _oddly_named(header[: len(columns)])
    titled = 0 in odd or bool(header and _SENDER.fullmatch(header[0]))
    for column in dict.fromkeys([0, *odd]):
        cells = [sheet.rows[row][column] for row in rows]
        if column:
            labels = not any(map(is_number, cells)) or _counts_up(cells)
        else:
            labels = _are_labels(cells, header, titled, len(columns), ranks, square)
        if labels and len(columns) > 1:
            columns.remove(column)
            rows = _in_order(rows, cells)
    if header:
        columns = _in_order(columns, [header[column] for column in columns])
    return [[sheet.count(row, column) for column in columns] for row in rows]


def is_number(cell: str) -> bool:
    return bool(_NUMBER_LIKE.fullmatch(cell))


def _refuse_stray_cells(sheet: Sheet, column: int) -> None:
    """Where only a few rows reach the last column, they are too long, not the others too short."""
    long = [line for line, row in zip(sheet.lines, sheet.rows, strict=True) if row[column]]
    if long and 2 * len(long) < len(sheet.rows):
        raise InputError(
            f"{sheet.source}, row {long[0]}, column {sheet.first_column + column}: the row is longer than "
            "the others. Write one count for each rank."
        )


def _filled_ends(row: list[str]) -> tuple[int, int]:
    filled = [column for column, cell in enumerate(row) if cell]
    return filled[0], filled[-1]


def is_total(label: str) -> bool:
    return bool(_TOTAL.fullmatch(label))


def _is_header(row: list[str], spare_row: bool) -> bool:
    names = [cell for cell in row if cell and not is_total(cell)]
    numbered = names[bool(names) and not is_number(names[0]) :]
    titled = bool(_SENDER.fullmatch(row[0]))
    return not any(map(is_number, row)) or (spare_row and (titled or _counts_up(numbered)))


def _oddly_named(header: list[str]) -> list[int]:
    """Where most columns are named alike, as e0, e1, ..., the others."""
    patterns = [re.sub(r"\d+", "0", name) for name in header]
    for pattern, count in Counter(patterns).most_common(1):
        if 2 * count > len(header):
            return [column for column, other in enumerate(patterns) if other != pattern]
    return []


def _are_labels(
    cells: list[str], header: list[str], titled: bool, columns: int, ranks: int, square: bool
) -> bool:
    """Whether the first column names the rows. `titled`: its header sets it apart from the others."""
    if any(cells) and not any(map(is_number, cells)):
        return True
    if square:
        return columns == ranks + 1 and (titled or _counts_up(cells))
    if header:
        return titled or (_counts_up(cells) and not re.search(r"\d", header[0]))
    return _counts_up(cells) and cells == sorted(cells, key=int) and columns % ranks == 1


def _counts_up(cells: list[str]) -> bool:
    """Whether they are 0, 1, 2, ... or 1, 2, 3, ..., in any order."""
    return any(set(cells) == {str(first + n) for n in range(len(cells))} for first in (0, 1))


def _in_order(places: list[int], labels: list[str]) -> list[int]:
    """A sheet sorted by name has rank10 before rank2."""
    found = [re.fullmatch(r"(\D*)(\d{1,9})", label) for label in labels]
    numbers = [int(match[2]) for match in found if match and found[0] and match[1] == found[0][1]]
    if len(numbers) < len(labels) or not _counts_up([str(number) for number in numbers]):
        return places
    return [place for _, place in sorted(zip(numbers, places, strict=True))]
