"""Tables of counts as spreadsheets and scripts save them: with titles, headers, labels and totals."""

from __future__ import annotations

import csv
import io
import re
from dataclasses import dataclass
from decimal import Decimal

from synth.errors import InputError

MAX_COUNT = 1 << 40

_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019_ \u00a0\u202f])\d{3}(?:\1\d{3})*(?!\1)(?:[.,]0{1,2})?")
_DECIMAL = re.compile(r"[-+]?(?:\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})(?:[eE][-+]?\d{1,3})?")
_NUMBER_LIKE = re.compile(r"[-+\u2212(]?[\d.,'\u2019_ \u00a0\u202f]+(?:[eE][-+]?\d+)?\)?")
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
    lines = ["" if re.match(r'\s*"?(#|sep=)(?![,;\t])|sep=', line) else line for line in text.split("\n")]
    sample = [line for line in lines if line.strip()][:50]
    delimiter = max(
        "\t;|, ",
        key=lambda mark: sum(_splits(line, mark) for line in sample) * (1.2 - 0.1 * "\t;|, ".index(mark)),
    )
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
    if len(rows) > 1 and _is_total(sheet.rows[-1][0]):
        rows.pop()
    header = sheet.rows[rows.pop(0)] if _is_header(sheet.rows[0], len(rows) > ranks) else []
    if header and _is_total(header[-1]):
        columns.pop()
    labels = [sheet.rows[row][0] for row in rows]
    if header and not header[-1] and (square or not any(map(is_number, labels))):
        header = ["", *header[:-1]]  # R and pandas can leave the corner out
    if len(columns) > 1 and _are_labels(labels, header, len(columns), ranks, square):
        columns.pop(0)
        rows = _in_order(rows, labels)
    if header:
        columns = _in_order(columns, [header[column] for column in columns])
    return [[sheet.count(row, column) for column in columns] for row in rows]


def is_number(cell: str) -> bool:
    return bool(_NUMBER_LIKE.fullmatch(cell))


def _splits(line: str, delimiter: str) -> bool:
    return delimiter in re.sub(r'"[^"]*"', "", line.strip(" "))


def _filled_ends(row: list[str]) -> tuple[int, int]:
    filled = [column for column, cell in enumerate(row) if cell]
    return filled[0], filled[-1]


def _is_total(label: str) -> bool:
    return bool(_TOTAL.fullmatch(label))


def _is_header(row: list[str], spare_row: bool) -> bool:
    names = [cell for cell in row if cell and not _is_total(cell)]
    return not any(map(is_number, row)) or (spare_row and (_counts_up(names) or _counts_up(names[1:])))


def _are_labels(cells: list[str], header: list[str], columns: int, ranks: int, square: bool) -> bool:
    if any(cells) and not any(map(is_number, cells)):
        return True
    if square:
        return columns == ranks + 1 and (bool(header) or _counts_up(cells))
    if len(header) > 2:
        first, second, last = (re.sub(r"\d+", "0", header[column]) for column in (0, 1, columns - 1))
        return first != second if second == last else _counts_up(cells)
    return _counts_up(cells) and columns % ranks == 1


def _counts_up(cells: list[str]) -> bool:
    return any(cells == [str(first + n) for n in range(len(cells))] for first in (0, 1))


def _in_order(places: list[int], labels: list[str]) -> list[int]:
    """A sheet sorted by name has rank10 before rank2."""
    found = [re.fullmatch(r"(\D*)(\d{1,9})", label) for label in labels]
    numbers = [int(match[2]) for match in found if match and found[0] and match[1] == found[0][1]]
    if len(numbers) < len(labels) or not _counts_up([str(number) for number in sorted(numbers)]):
        return places
    return [place for _, place in sorted(zip(numbers, places, strict=True))]
