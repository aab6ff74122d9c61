"""Find a table's header and cells in a CSV or Parquet file. What the cells mean comes later."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from clients.common.errors import InputError, quoted, quoted_list
from clients.common.text import read_text
from clients.data.samples import Array

MOST_BYTES = 256 << 20
MOST_CELLS = 250_000_000
HEADER_WITHIN = 50
UNNAMED = "a cell lies under no column name. Name it, or quote a value that holds the separator."
Cells = Any
"""One column, as an Arrow array. From a CSV file it is text, and trimmed."""


class NoLabelColumnError(InputError):
    """A table has no label column. A test file may lack it on purpose."""


@dataclass(frozen=True)
class TableFile:
    """The header and the cells of a table, before any cell is given a meaning."""

    header: list[str]
    header_line: int
    columns: list[Cells]
    lines: Array
    """For each row, the line on which it ends."""
    point_is_usual: bool
    """Whether 1.234 can be taken to have a decimal point, with no other sign."""
    faults: list[str] = field(default_factory=list)


def column_name(cell: str) -> str:
    """Spell a column's name in one way, whatever its case, spaces and underscores."""
    return " ".join(cell.casefold().replace("_", " ").split())


def where(mask: Cells) -> Array:
    """Return the rows at which an Arrow mask is true."""
    return np.flatnonzero(mask.to_numpy(zero_copy_only=False))


def _early_rows(text: str) -> list[tuple[str, int, list[str]]]:
    """Each way to read each of the first rows: its delimiter, its line and its cells."""
    found, start = [], text[: 4 << 20]
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # A quote that is never closed is found later.
            found += [(delimiter, reader.line_num, row) for row in islice(reader, HEADER_WITHIN)]
    return found


def _find_header(
    path: Path, text: str, label: str, names: Sequence[str]
) -> tuple[str, int, list[str], int]:
    """The widest early row that names the label column, and the width of the rows below it."""
    early = _early_rows(text)

    def filled(row: tuple[str, int, list[str]]) -> int:
        return sum(bool(cell.strip()) for cell in row[2])

    fitting = [row for row in early if label in map(column_name, row[2])]
    widest = max(early, key=filled, default=(",", 0, []))
    if names:
        delimiter, line, header = widest[0], 0, list(names)
        if label not in map(column_name, names):
            raise InputError(
                f"data.columns lacks the label column {quoted(label)}. Set data.label-column."
            )
        if early and len(names) not in range(filled(widest), len(widest[2]) + 1):
            raise InputError(
                f"{path}, line {widest[1]}: {len(widest[2])} cells, and data.columns has "
                f"{len(names)} names."
            )
    elif fitting:
        delimiter, line, header = max(fitting, key=filled)
    else:
        alike = (row[2] for row in early if (row[0], len(row[2])) == (widest[0], len(widest[2])))
        titles = next(alike, [])
        # Rows of data must not be quoted, since the message may go to the server.
        is_data = any(re.match(r"[-+.]?\d", cell) for cell in titles)
        found = "" if is_data else f" (found {quoted_list(titles, 8)})"
        raise NoLabelColumnError(
            f"{path}: none of the first {HEADER_WITHIN} lines names a column {quoted(label)}"
            f"{found}. Set data.label-column. With no header, set data.columns."
        )
    below = [len(row) for own, at, row in early if own == delimiter and at > line and row]
    usual = max(set(below), key=below.count, default=0)
    return delimiter, line, [column_name(cell) for cell in header], max(usual, len(header))


def _parse(content: bytes, delimiter: str, width: int) -> tuple[Any, dict[int, str]]:
    """The rows of the usual width, and by its place from 0 the text of each other one."""
    odd: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(width)))
    table = arrow_csv.read_csv(
        pa.BufferReader(content),
        arrow_csv.ReadOptions(use_threads=False, column_names=names, block_size=16 << 20),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=b'"' in content,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    return table, odd


def _require_closed_quotes(
    path: Path, content: bytes, delimiter: str, lines: Array, before: int
) -> None:
    """A row of several lines may be a quote that swallowed the rows below it."""
    text = content.split(b"\n")
    starts, ends = np.r_[before, lines[:-1]] - before, lines - before
    for start, end in np.c_[starts, ends][ends - starts > 1]:
        try:
            next(
                csv.reader([b"\n".join(text[start:end]).decode()], delimiter=delimiter, strict=True)
            )
        except csv.Error:
            raise InputError(
                f"{path}, line {start + before + 1}: a quote is not closed. Close or remove it."
            ) from None


def _blank_or_header(columns: Sequence[Cells], header: Sequence[str]) -> list[int]:
    """Find the rows that are blank, or that repeat the header as joined exports do."""
    blank = where(pc.equal(columns[0], ""))
    for column in columns[1:]:
        blank = blank[where(pc.equal(column.take(blank), ""))]
    key = next(place for place, name in enumerate(header) if name)
    alike = where(pc.starts_with(pc.utf8_lower(columns[key]), header[key].split()[0]))
    for column, name in zip(columns, header, strict=False):
        cells = column.take(alike).to_pylist()
        alike = alike[np.array([column_name(cell) == name for cell in cells], bool)]
    return [*blank.tolist(), *alike.tolist()]


def any_cell_contains(cells: Cells, mark: bytes) -> bool:
    """Search a column of text as one piece, which is much quicker than cell by cell."""
    return mark in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()


def read_csv(path: Path, label: str, names: Sequence[str]) -> TableFile:
    """Read a text table. `names` are its columns' names, if the file has no header."""
    text = read_text(path, MOST_BYTES)
    delimiter, header_line, header, width = _find_header(path, text, label, names)
    *_, content = text.encode().split(b"\n", header_line)
    if text.count("\n", 0, 4 << 20) < header_line or not content:
        content = b"\n"
    spaced = not text.isascii() or any(space in text for space in set(" \t\v\f") - {delimiter})
    del text
    if spaced and b'"' in content and b' "' in content:
        content = re.sub(re.escape(delimiter.encode()) + b' +"', f'{delimiter}"'.encode(), content)
    try:
        table, odd = _parse(content, delimiter, width)
    except pa.ArrowInvalid:
        raise InputError(
            f"{path} has a row of over 16 MiB. Look for a quote that is not closed."
        ) from None
    rows = {place: next(csv.reader([text], delimiter=delimiter), []) for place, text in odd.items()}
    if rows:
        padded = zip(*([*row, *[""] * width][:width] for row in rows.values()), strict=True)
        places = np.r_[np.delete(np.arange(len(table) + len(rows)), list(rows)), list(rows)]
        table = pa.concat_tables([table, pa.table(list(padded), schema=table.schema)]).take(
            np.argsort(places)
        )
    spans = np.ones(len(table), np.int64)
    if quoted_lines := b'"' in content and len(table) != content.count(b"\n", 0, -1) + 1:
        spans += sum(pc.count_substring(column, "\n").to_numpy() for column in table.columns)
        _require_closed_quotes(
            path, content, delimiter, header_line + np.cumsum(spans), header_line
        )
    lines, columns = header_line + np.cumsum(spans), table.columns
    del table, content
    for place, column in enumerate(columns):
        trimmed = pc.utf8_trim_whitespace(column) if spaced or quoted_lines else column
        columns[place] = trimmed.combine_chunks()
    needed = max(place for place, name in enumerate(header) if name) + 1
    faults = {}
    for place, row in rows.items():
        if len(row) < needed and "".join(row).strip():
            faults[place] = f"{len(row)} of {needed} cells. Complete or drop the row."
        elif "".join(row[width:]).strip():
            faults[place] = UNNAMED
    kept = np.delete(np.arange(len(lines)), [*_blank_or_header(columns, header), *faults])
    if len(kept) < len(lines):
        columns = [column.take(kept) for column in columns]
    said = [f"{path}, line {lines[place]}: {fault}" for place, fault in faults.items()]
    padded_header = [*header, *[""] * (width - len(header))]
    return TableFile(padded_header, header_line, columns, lines[kept], delimiter == ",", said)


def _trimmed(cells: Cells) -> Cells:
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    return pc.utf8_trim_whitespace(cells) if is_text else cells


def read_parquet(path: Path, label: str) -> TableFile:
    """Read a Parquet table, which must have the column `label`."""
    from pyarrow import parquet

    try:
        facts = parquet.read_metadata(path)
        if facts.num_rows * facts.num_columns > MOST_CELLS:
            raise InputError(f"{path} is larger than the limit of {MOST_CELLS:,} cells.")
        table = parquet.read_table(path)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Copy it again.") from None
    table = table.drop_columns(
        [name for name in table.column_names if name.startswith("__index_level")]
    )
    header = list(map(column_name, table.column_names))
    if label not in header:
        raise NoLabelColumnError(
            f"{path} has no column {quoted(label)} (found {quoted_list(header, 8)}). "
            "Set data.label-column."
        )
    return TableFile(
        header,
        0,
        [_trimmed(c.combine_chunks()) for c in table.columns],
        np.arange(len(table)),
        True,
    )


def as_text(cells: Cells) -> Cells:
    """Convert a column of any type to text, with an empty text for a missing cell."""
    return pc.fill_null(pc.cast(cells, pa.string()), "")
