"""Read the tables whose cells have types: Parquet, Excel and JSON."""

import io
import json
import math
import re
import unicodedata
from collections.abc import Iterable
from functools import partial, reduce
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import InputError, quoted_list
from clients.common.text import read_bytes
from clients.data.conversations import as_written, is_conversation, without_nulls
from clients.data.tables.formats import column_name, shard_files
from clients.data.tables.table_file import (
    HEADER_WITHIN,
    MOST_BYTES,
    MOST_CELLS,
    Cells,
    EarlyRow,
    NoLabelColumnError,
    TableFile,
    blank_or_header_rows,
    find_header,
    is_verbatim,
    read_table_text,
    require_label_column,
)
from clients.protocol.data_settings import DataSettings

_UNNAMED_INDEX = "__index_level"
_NO_KEY = object()
"""Stands for a key that a JSON object lacks. Its cell is null, and that of a JSON null is ""."""
_MOST_UNPACKED = 4 * MOST_BYTES
_SPARE_CELLS = 500_000
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?r="([A-Z]+)(\d+)"[^>/]*>(?!</)')


def _trimmed(cells: Cells) -> Cells:
    cells = cells.combine_chunks()
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    return pc.utf8_trim_whitespace(cells) if is_text else cells


def _with_index(table: Any) -> tuple[Any, tuple[str, ...]]:
    """Make pandas' index a column, and return its names. An unnamed one comes first, as in CSV."""
    levels = (table.schema.pandas_metadata or {}).get("index_columns", [])
    names = []
    for level in levels:
        if isinstance(level, str):
            name = level
        else:  # Of an index that counts, such as 1, 2, 3, the file holds only the range.
            name = f"{_UNNAMED_INDEX}_0__" if level["name"] is None else str(level["name"])
            numbers = np.arange(level["start"], level["stop"], level["step"])
            is_plain = level["name"] is None and (level["start"], level["step"]) == (0, 1)
            if is_plain or len(numbers) != len(table) or name in table.column_names:
                continue
            table = table.append_column(name, pa.array(numbers))
        if name not in table.column_names:
            continue
        if not name.startswith(_UNNAMED_INDEX):
            names.append(column_name(name))
        elif len(levels) == 1 and not table.column(name).null_count:
            table = table.add_column(0, "", table.column(name))
    return table, tuple(names)


def _joined(path: Path, shards: list[Any]) -> Any:
    if not all("" in shard.column_names for shard in shards):  # An index from 0 is not kept.
        shards = [shard.select([name for name in shard.column_names if name]) for shard in shards]
    columns = [set(shard.column_names) for shard in shards]
    if differing := set.union(*columns) - set.intersection(*columns):
        raise InputError(f"the files {path} differ in the columns {quoted_list(differing)}.")
    try:
        return pa.concat_tables(shards, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"the files {path} differ in a column's type ({error}).") from None


def read_parquet(path: Path, data: DataSettings) -> TableFile:
    """Read a Parquet file, or its shards in order. The rows are numbered from 0."""
    from pyarrow import parquet

    shards, count = [], 0
    for file in shard_files(path):
        try:
            facts = parquet.read_metadata(file)
            if (count := count + facts.num_rows * facts.num_columns) > MOST_CELLS:
                raise InputError(f"{file} takes its table over the limit of {MOST_CELLS:,} cells.")
            table = parquet.read_table(file)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{file} is damaged or cut short ({error}). Copy it again.") from None
        table, index = _with_index(table) if data.rules.reads_parquet_index else (table, ())
        unnamed = [name for name in table.column_names if name.startswith(_UNNAMED_INDEX)]
        shards.append(table.drop_columns(unnamed))
    table = _joined(path, shards) if len(shards) > 1 else shards[0]
    require_label_column(path, table.column_names, data)
    columns = [
        _column(name, without_nulls(cells.to_pylist()), data)
        if is_verbatim(name, data)
        else _trimmed(cells)
        for name, cells in zip(table.column_names, table.columns, strict=True)
    ]
    return TableFile(table.column_names, 0, columns, np.arange(len(table)), "row", index=index)


def _cell(value: Any, data: DataSettings) -> str:
    """Write a value as a CSV file of this run would have it."""
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        text = repr(float(value)).removesuffix(".0")
        return text.replace(".", ",") if data.decimal == "comma" else text
    text = "" if value is None else str(value).strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def _column(title: str, values: Iterable[Any], data: DataSettings) -> Cells:
    """Convert values to a column of text. Lists and objects stay unreadable, but for turns."""
    values, keeps = list(values), is_verbatim(title, data)
    nested = [value for value in values if isinstance(value, list | dict)]
    if nested and not (keeps and any(is_conversation(as_written(value)) for value in nested)):
        keys = {key: pa.string() for value in nested if isinstance(value, dict) for key in value}
        return pa.nulls(len(values), pa.struct(keys) if keys else pa.list_(pa.string()))

    def written(value: Any) -> bytes:
        is_kept = keeps and isinstance(value, str | list | dict)
        return (as_written(value) if is_kept else _cell(value, data)).encode(errors="replace")

    return pa.array([None if v is _NO_KEY else written(v) for v in values], pa.string())


def _last_cell(stream: IO[bytes]) -> tuple[int, int]:
    """Find the last row and column that hold a value, in the XML of a sheet."""
    row, columns = 0, {b""}
    for cells in filter(None, map(_FILLED_CELL.findall, iter(lambda: stream.read(1 << 24), b""))):
        row, columns = int(cells[-1][1]), columns | {letters for letters, _ in cells}
    return row, max(reduce(lambda n, letter: 26 * n + letter - 64, own, 0) for own in columns)


def _sheets(content: bytes) -> dict[Any, Any]:
    """Load all sheets, unless that would make room for millions of empty cells."""
    import pandas as pd

    spans = []
    if content.startswith(b"PK"):
        archive = ZipFile(io.BytesIO(content))
        if sum(part.file_size for part in archive.infolist()) > _MOST_UNPACKED:
            raise InputError(f"unpacks to more than the limit of {_MOST_UNPACKED >> 20} MiB.")
        names = filter(re.compile(r"xl/worksheets/.*\.xml$").match, archive.namelist())
        spans = [_last_cell(archive.open(name)) for name in names]
    with pd.ExcelFile(io.BytesIO(content), engine="calamine") as file:
        ends = (file.book.get_sheet_by_name(name).end for name in file.sheet_names)
        for rows, columns in spans or ((end[0] + 1, end[1] + 1) for end in ends if end):
            if rows * columns > _SPARE_CELLS + 20 * len(content):
                raise InputError(
                    f"has a nearly empty sheet that reaches to the cell {_letters(columns)}{rows}. "
                    "Delete the stray cells in that row and that column."
                )
        return pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False)


def _letters(column: int) -> str:
    return _letters((column - 1) // 26) + chr(65 + (column - 1) % 26) if column else ""


def read_excel(path: Path, data: DataSettings) -> TableFile:
    """Read the one sheet that has the label column. Rows have the numbers that Excel shows."""
    content = read_bytes(path, MOST_BYTES)
    try:
        sheets = _sheets(content)
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    except Exception as error:  # The engine has errors of its own.
        raise InputError(
            f"{path} is damaged, cut short or protected by a password ({error}). Save it again."
        ) from None
    headers: dict[str, EarlyRow] = {}
    refusals = []
    for name, sheet in sheets.items():
        rows = enumerate(sheet.head(HEADER_WITHIN).to_numpy().tolist(), start=1)
        early = [EarlyRow("", line, [_cell(value, data) for value in row]) for line, row in rows]
        try:
            if early:
                headers[str(name)] = find_header(path, early, data)
        except InputError as error:
            refusals.append(error)
    if not headers:
        raise refusals[0] if refusals else NoLabelColumnError(f"{path} has no cells.")
    if len(headers) > 1:
        raise InputError(
            f"{path} has a table in each of the sheets {quoted_list(headers)}. Save each as a "
            "file of its own, or join them."
        )
    ((name, header),) = headers.items()
    body = sheets[name].iloc[header.line :]
    titles = [*header.cells, *[""] * (body.shape[1] - len(header.cells))]
    columns = [_column(title, body[key], data) for title, key in zip(titles, body, strict=True)]
    kept = np.delete(np.arange(len(body)), blank_or_header_rows(columns, titles))
    columns = [column.take(kept) for column in columns]
    return TableFile(titles, header.line, columns, header.line + 1 + kept, "row")


def read_json(path: Path, data: DataSettings) -> TableFile:
    """Read JSON Lines, whose rows go by their lines, or a list of objects, numbered from 0."""
    from pandas.io.json import ujson_loads

    loads: Any = json.JSONDecoder(strict=False).decode
    loads = loads if data.rules.reads_standard_json else partial(ujson_loads, precise_float=True)
    text, cautions, _ = read_table_text(path, data)
    is_list, records = text.lstrip().startswith("["), list[dict[str, Any]]()
    parts = {n: p for n, p in enumerate([text] if is_list else text.split("\n"), 1) if p.strip()}
    for line, part in parts.items():
        try:
            records += map(dict.copy, loads(part) if is_list else [loads(part)])
        except (ValueError, TypeError, RecursionError):
            raise InputError(
                f"{path}{'' if is_list else f', line {line}'}: this is not JSON with one object "
                'per row, such as {"dose": 1.5, "label": "a"}.'
            ) from None
    lines = np.arange(len(records)) if is_list else np.array(list(parts))
    titles = list(dict.fromkeys(key for record in records for key in record))
    require_label_column(path, titles, data)
    columns = [_column(key, (row.get(key, _NO_KEY) for row in records), data) for key in titles]
    return TableFile(titles, 0, columns, lines, "row" if is_list else "line", cautions=cautions)
