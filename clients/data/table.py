"""Read a CSV table with a label column and columns of numbers."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from clients.common.errors import InputError, listing, natural_order, quoted
from clients.common.text import read_text
from clients.data.numbers import parse_numbers
from clients.data.samples import Samples, label_text
from clients.protocol.setup import DataSettings

SUFFIXES = (".csv", ".tsv")
MOST_BYTES = 256 << 20
HEADER_WITHIN = 50
ID_COLUMN = "id"

Row = tuple[int, list[str]]


def read_table(path: Path, data: DataSettings) -> tuple[Samples, tuple[str, ...]]:
    """The samples and their columns. Columns are sorted by name, so sites may order them freely."""
    text = read_text(path, MOST_BYTES)
    label = _column_name(data.label_column)
    delimiter, (header_line, cells) = _find_header(path, text, label)
    header = [_column_name(cell) for cell in cells]
    rows = [
        (line, cells)
        for line, cells in _rows(path, text, delimiter)
        if line > header_line and any(cells) and not _is_header(cells, header)
    ]
    if not rows:
        raise InputError(f"{path} has no rows below its header.")
    position = _positions(path, header_line, header, rows)
    ignored = {label, ID_COLUMN, *map(_column_name, data.ignore_columns)}
    columns = tuple(sorted(position.keys() - ignored, key=natural_order))
    if not columns:
        raise InputError(f"{path} has no column besides the label.")

    def place(index: int) -> str:
        row, column = divmod(index, len(columns))
        return f"{path}, line {rows[row][0]}, column {quoted(columns[column])}"

    labels = _labels(path, [(line, cells[position[label]]) for line, cells in rows], data)
    values = parse_numbers(
        [cells[position[column]] for _, cells in rows for column in columns],
        place,
        data.decimal,
        usual="point" if delimiter == "," else None,
    )
    by_id = ID_COLUMN in position and label != ID_COLUMN
    names = [cells[position[ID_COLUMN]] if by_id else str(line) for line, cells in rows]
    # An unnamed index is renumbered by the next export, so only a real id identifies a row.
    ids = by_id and ID_COLUMN in header
    values = values.reshape(len(rows), -1)
    return Samples.of(values, labels, names, known_by_name=ids and all(names), has_ids=ids), columns


def _column_name(cell: str) -> str:
    return " ".join(cell.casefold().replace("_", " ").split())


def _is_header(cells: list[str], header: list[str]) -> bool:
    """Joined exports repeat their header."""
    return _column_name(cells[0]) == header[0] and list(map(_column_name, cells)) == header


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check the quotes.") from None


def _find_header(path: Path, text: str, label: str) -> tuple[str, Row]:
    """The widest early row that names the label column. Titles above it are passed over."""
    early = [
        (delimiter, row)
        for delimiter in ",;\t|"
        for row in islice(_rows(path, text[: 4 << 20], delimiter), HEADER_WITHIN)
    ]

    def width(candidate: tuple[str, Row]) -> int:
        return sum(map(bool, candidate[1][1]))

    if headers := [c for c in early if label in map(_column_name, c[1][1])]:
        return max(headers, key=width)
    seen = max(early, key=width)[1][1] if early else []
    raise InputError(
        f"{path}: none of the first {HEADER_WITHIN} lines names a column {quoted(label)} "
        f"(found {listing(seen, 8)}). Set data.label-column."
    )


def _positions(path: Path, header_line: int, header: list[str], rows: list[Row]) -> dict[str, int]:
    position: dict[str, int] = {}
    for index, name in enumerate(header):
        if name and position.setdefault(name, index) != index:
            raise InputError(f"{path}, line {header_line}: two columns are named {quoted(name)}.")
    # Pandas and R write their row index as a first column without a name.
    if not header[0] and ID_COLUMN not in position and all(cells[0] for _, cells in rows):
        position[ID_COLUMN] = 0
    named, width = set(position.values()), max(position.values()) + 1
    for line, cells in rows:
        if len(cells) < width:
            raise InputError(
                f"{path}, line {line}: {len(cells)} of {width} cells. Complete or drop the row."
            )
        if len(cells) > len(named) and any(c for i, c in enumerate(cells) if i not in named):
            raise InputError(
                f"{path}, line {line}: a cell lies under no column name. "
                "Name the column, or quote a value that holds the separator."
            )
    return position


def _labels(path: Path, cells: list[tuple[int, str]], data: DataSettings) -> list[str]:
    labels = []
    spelt: dict[str, str] = {}
    for line, cell in cells:
        label = re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", label_text(cell))
        if not label:
            raise InputError(f"{path}, line {line}: the label is empty. Mend or drop the row.")
        first = spelt.setdefault(label.casefold(), label)
        if first != label and not data.classes:
            raise InputError(
                f"{path}, line {line}: is {quoted(label)} the class {quoted(first)}? "
                "Use one spelling, or list the classes in data.classes."
            )
        labels.append(label)
    return labels
