"""Find the header and the cells of a table that is text, such as a CSV or TSV file."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from clients.common.errors import InputError
from clients.data.samples import TEXT
from clients.data.tables.formats import column_name, is_named_like_an_id, uncompressed
from clients.data.tables.table_file import (
    HEADER_WITHIN,
    UNNAMED,
    Cells,
    EarlyRow,
    TableFile,
    blank_or_header_rows,
    find_header,
    is_verbatim,
    read_table_text,
    where,
)
from clients.protocol.data_settings import SEPARATORS, DataSettings

_QUOTES = {None: '"', "double": '"', "single": "'", "none": ""}
_START = 4 << 20
_LONGEST_ROW = 16 << 20
_IF_QUOTES_ARE_TEXT = 'If quotes are part of the text, set data.quoting="none"'


class _Dialect(NamedTuple):
    """The characters that separate and quote a file's cells. `quote` is empty if none does."""

    separator: str
    quote: str

    def reader(self, lines: Iterable[str], **options: Any) -> Any:
        """Return a reader from the standard library, for the few rows that Arrow does not read."""
        quoting: Any = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        options |= {"delimiter": self.separator, "quotechar": self.quote or None}
        return csv.reader(lines, quoting=quoting, **options)


def early_rows(start: str, data: DataSettings) -> list[EarlyRow]:
    """Read the first rows of a file with each separator that it could have."""
    found: list[EarlyRow] = []
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW))
    for separator in SEPARATORS.get(data.separator or "", data.separator) or ",;\t|":
        dialect = _Dialect(separator, _QUOTES[data.quoting])
        reader = dialect.reader(io.StringIO(start), skipinitialspace=True)
        found += [EarlyRow(separator, reader.line_num, r) for r in islice(reader, HEADER_WITHIN)]
    if not (data.columns and data.rules.votes_on_separator):
        return found
    # With no header, the separator is the one that most often gives a cell for each name.
    votes = Counter(r.separator for r in found if r.filled <= len(data.columns) <= len(r.cells))
    best = max([*"\t|;,", *votes], key=votes.__getitem__)  # In a tie, prose has the commas.
    return [row for row in found if row.separator == best] if votes else found


def _has_row_names(start: str, header: EarlyRow, below: Sequence[EarlyRow]) -> bool:
    """Tell whether each row begins with a name for which the header has no cell, as R writes it."""
    if {len(row.cells) for row in below} != {len(header.cells) + 1}:
        return False
    names = [row.cells[0] for row in below]
    if len(set(names)) < len(names) or not any(row.cells[-1].strip() for row in below):
        return False
    lines = start.split("\n", below[0].line)
    are_quoted = all(lines[line - 1].startswith('"') for line in (header.line, below[0].line))
    are_counted = len(names) > 1 and names == [str(n + 1) for n in range(len(names))]
    # Otherwise it may be the last column that lacks its name.
    return (are_quoted or are_counted) and not is_named_like_an_id(header.cells[0])


def _parse(
    body: bytes, dialect: _Dialect, width: int, has_quotes: bool, block_size: int = 1 << 20
) -> tuple[Any, dict[int, list[str]]]:
    """Return all rows at the usual width, and by its place the cells of each row of another."""
    odd: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(width)))
    reading = arrow_csv.ReadOptions(use_threads=False, column_names=names, block_size=block_size)
    parsing = arrow_csv.ParseOptions(
        delimiter=dialect.separator,
        quote_char=dialect.quote if has_quotes else False,
        newlines_in_values=has_quotes,
        ignore_empty_lines=False,
        invalid_row_handler=set_aside,
    )
    types = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, "string"), check_utf8=False)
    try:
        table = arrow_csv.read_csv(pa.BufferReader(body), reading, parsing, types)
    except pa.ArrowInvalid:
        # A block that fits the processor's cache is a third quicker, but a row must fit in it.
        if block_size == _LONGEST_ROW:
            raise
        return _parse(body, dialect, width, has_quotes, _LONGEST_ROW)
    rows: Any = {place: next(dialect.reader([text]), []) for place, text in odd.items()}
    if rows:
        padded = zip(*([*row, *[""] * width][:width] for row in rows.values()), strict=True)
        places = np.r_[np.delete(np.arange(len(table) + len(rows)), list(rows)), list(rows)]
        table = pa.concat_tables([table, pa.table(list(padded), schema=table.schema)])
        table = table.take(np.argsort(places))
    return table, rows


def _quote_fault(
    lines: list[str], dialect: _Dialect, width: int, label: int, labels: set[str]
) -> str | None:
    """Check a row of several lines, which may be a stray quote that swallowed the rows below."""
    try:
        next(dialect.reader(["\n".join(lines)], strict=True))
    except csv.Error:
        return f"a quote is not closed. Close or remove it. {_IF_QUOTES_ARE_TEXT}."
    rows = [line.split(dialect.separator) for line in lines if line.strip()]
    labelled = [row for row in rows if len(row) >= width and row[label].strip() in labels]
    if len(labelled) > 1 and 2 * len(labelled) > len(rows):
        return (
            f"a quote joins {len(lines)} lines into one row, though they look like rows of their "
            f'own. {_IF_QUOTES_ARE_TEXT}. If not, set it to "double".'
        )
    return None


def _dropped_quotes(path: Path, text: str, dialect: _Dialect, before: int) -> list[str]:
    """Warn of a cell that goes on after its closing quote, which shows that quotes are text."""
    reader = dialect.reader(io.StringIO(text), strict=True)
    try:
        deque(reader, maxlen=0)
    except csv.Error as error:
        if "expected after" in str(error):
            return [
                f"{path.name}, line {before + reader.line_num}: a cell goes on after its closing "
                f"quote, and its quotes were dropped. {_IF_QUOTES_ARE_TEXT}."
            ]
    return []


def _without_spaces_before_quotes(body: bytes, dialect: _Dialect, spare_cells: bool) -> bytes:
    """Arrow takes a quote for one only directly after the separator, and people write `1, "a"`."""
    separator, quote = re.escape(dialect.separator), dialect.quote
    spaced = f"({separator}) +({quote})".encode()
    if not re.search(spaced, body):
        return body
    # Matching whole cells spares the spaces inside them.
    cell = f"{quote}[^{quote}]*+(?:{quote}{quote}[^{quote}]*+)*+{quote}"
    pattern = f"(?m)(^|{separator}) *({cell})".encode() if spare_cells else spaced
    return re.sub(pattern, rb"\1\2", body)


def _width_faults(odd: dict[int, list[str]], titles: Sequence[str]) -> dict[int, str]:
    needed = max(place for place, title in enumerate(titles) if column_name(title)) + 1
    faults = {}
    for place, row in odd.items():
        if len(row) < needed and "".join(row).strip():
            faults[place] = f"{len(row)} of {needed} cells. Complete or drop the row."
        elif "".join(row[len(titles) :]).strip():
            faults[place] = UNNAMED
    return faults


def _layout(path: Path, start: str, data: DataSettings) -> tuple[_Dialect, int, list[str]]:
    """Return the dialect, the header's line, and a title for each cell of a usual row."""
    early = early_rows(start, data)
    header = find_header(path, early, data)
    below = [r for r in early if r.separator == header.separator and r.line > header.line]
    below = [row for row in below if row.cells]
    titles = header.cells
    if header.line and _has_row_names(start, header, below):
        titles = ["", *titles]
    widths = [len(row.cells) for row in below]
    usual = max(set(widths), key=widths.count, default=0)
    dialect = _Dialect(header.separator, _QUOTES[data.quoting])
    return dialect, header.line, [*titles, *[""] * (usual - len(titles))]


def _is_prose(path: Path, text: str, data: DataSettings) -> bool:
    """Tell whether a language model's .txt file is no table, by the settings and its first line."""
    others = (data.columns, data.separator, data.id_column, data.client_column)
    is_txt = uncompressed(path).suffix.lower() == ".txt"
    if data.verbatim_columns != [TEXT] or any(others) or not is_txt:
        return False
    first = early_rows(text[:_START].lstrip().partition("\n")[0], data)
    return not any(TEXT in map(column_name, row.cells) for row in first)


def read_csv(path: Path, data: DataSettings) -> TableFile:
    """Read a table of text. A row's number is that of the line on which it ends."""
    text, cautions, _ = read_table_text(path, data)
    if _is_prose(path, text, data):
        said = pa.array(text.split("\n"), pa.string())
        table = TableFile([TEXT], 0, [said], 1 + np.arange(len(said)))
        return table.only(where(pc.not_equal(pc.utf8_trim_whitespace(said), "")))
    body = text.encode(errors="replace")
    del text  # A table can be large.
    dialect, header_line, titles = _layout(path, body[:_START].decode(errors="ignore"), data)
    *above, body = body.split(b"\n", header_line)
    header_text = b"".join(above[-1:]).decode()
    if len(above) < header_line or not body:
        body = b"\n"
    spaces = set(" \t\v\f") - {dialect.separator}
    spaced = not body.isascii() or any(space.encode() in body for space in spaces)
    has_quotes = bool(dialect.quote) and dialect.quote.encode() in body
    if spaced and has_quotes and dialect.separator != " ":
        body = _without_spaces_before_quotes(body, dialect, data.rules.keeps_spaces_in_quotes)
    try:
        table, odd = _parse(body, dialect, len(titles), has_quotes)
    except pa.ArrowInvalid:
        raise InputError(
            f"{path} has a row of over 16 MiB. Look for a quote that is not closed. "
            f"{_IF_QUOTES_ARE_TEXT}."
        ) from None
    doubt_quotes = has_quotes and data.quoting is None and data.rules.doubts_quotes
    spans = np.ones(len(table), np.int64)
    if has_quotes and len(table) != body.count(b"\n", 0, -1) + 1:
        spaced = True
        spans += sum(pc.count_substring(column, "\n").to_numpy() for column in table.columns)
        header = [column_name(title) for title in titles]
        label = header.index(column_name(data.target_column))
        labels = pc.unique(table.column(label)).to_pylist() if doubt_quotes else []
        known = {cell.strip() for cell in labels}
        raw, ends = body.split(b"\n"), np.cumsum(spans)
        for start, end in np.c_[ends - spans, ends][spans > 1].tolist():
            row = [line.decode() for line in raw[start:end]]
            if fault := _quote_fault(row, dialect, len(header), label, known):
                raise InputError(f"{path}, line {header_line + start + 1}: {fault}")
        del raw
    if doubt_quotes:
        searched = body if data.text_column else body[:_START]
        cautions += _dropped_quotes(path, searched.decode(errors="ignore"), dialect, header_line)
    lines = header_line + np.cumsum(spans)
    columns: list[Cells] = table.columns
    del table, body  # A table can be large.
    # Spaces around the header's names show that the file's are no part of its cells.
    is_padded = any(name != name.strip() for name in header_text.split(dialect.separator))
    written = {n: c for n, c in enumerate(columns) if is_verbatim(titles[n], data)}
    for place, column in enumerate(columns):
        columns[place] = (pc.utf8_trim_whitespace(column) if spaced else column).combine_chunks()
        if written and place not in written:
            columns[place] = pc.utf8_normalize(columns[place], "NFC")
    faults = _width_faults(odd, titles)
    kept = np.delete(np.arange(len(lines)), [*blank_or_header_rows(columns, titles), *faults])
    for place, column in enumerate(columns):
        if place in written and not is_padded:
            column = written[place].combine_chunks()
        columns[place] = column.take(kept) if len(kept) < len(lines) else column
    found = [f"{path}, line {lines[place]}: {fault}" for place, fault in faults.items()]
    table = TableFile(titles, header_line, columns, lines[kept], faults=found, cautions=cautions)
    return replace(table, point_is_usual=dialect.separator == ",")
