"""Find the sites' tables: tell them from lists of samples and notes, or share one among sites."""

import re
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from clients.common.errors import InputError, quoted_list
from clients.data.tables.formats import column_name, format_of, is_named_like_an_id, uncompressed
from clients.protocol.data_settings import DataSettings

if TYPE_CHECKING:
    from clients.data.readers.table import Table

_WIDEST_LIST = 3
_SMALL = 1 << 20


@lru_cache(maxsize=4)
def read_shared_table(path: Path, data: DataSettings) -> "Table":
    """Read a table that holds several clients' rows, once for all of them."""
    from clients.data.readers.table import read_table  # Late, since it imports Arrow.

    return read_table(path, data)


def may_be_table(file: Path) -> bool:
    """Tell whether a file in a folder may be a table. Notes end in .txt or .json more often."""
    return bool(format_of(file)) and uncompressed(file).suffix.lower() not in (".txt", ".json")


def stem_of(entry: Path) -> str:
    """Return a file's name without its suffixes of format and compression."""
    return uncompressed(entry).stem if format_of(entry) else entry.stem


def _is_sample_list(file: Path, data: DataSettings) -> bool:
    """Tell whether a CSV file is a narrow list of ids, which has no label column."""
    if format_of(file) != "text" or file.stat().st_size > _SMALL:
        return False
    from clients.data.tables.csv_file import early_rows
    from clients.data.tables.table_file import read_table_text

    try:
        text = read_table_text(file, data).text[:_SMALL]
    except InputError:
        return False
    early = [row for row in early_rows(text, data) if row.filled]
    cells = {column_name(cell) for row in early for cell in row.cells}
    if not early or column_name(data.target_column) in cells:
        return False
    widest = max(early, key=lambda row: row.filled)
    if widest.filled > _WIDEST_LIST or 0 < len(data.columns) <= len(widest.cells):
        return False
    first = next(row.cells for row in early if row.separator == widest.separator)
    begins_with_id = bool(re.search("[0-9]", first[0])) and not re.match(r"-?\d*[.,]\d", first[0])
    # A sentence is no id. It may be all that is left of a site's table, which must not vanish.
    only_names = widest.filled == 1 and all(len(cell.split()) < 4 for cell in first)
    return only_names or begins_with_id or any(map(is_named_like_an_id, first))


def _has_label_column(file: Path, data: DataSettings) -> bool:
    from clients.data.tables.origin import read_table_file
    from clients.data.tables.table_file import NoLabelColumnError

    try:
        read_table_file(file, data)
    except InputError as error:
        # A damaged table counts, so that its site is refused and not left out.
        return not (isinstance(error, NoLabelColumnError) or data.columns)
    return True


def with_tables(usual: list[Path], everything: list[Path], data: DataSettings) -> list[Path]:
    """Choose the data among a folder's entries, given those of its `usual` kind of file.

    A table of another format counts too, unless it is a copy or has no label column. A list of
    samples does not count.
    """
    stems = {stem_of(entry) for entry in usual}
    others = [
        entry
        for entry in (everything if data.rules.finds_sites_in_any_format else [])
        if entry.is_file() and may_be_table(entry) and stem_of(entry) not in stems
    ]
    found = [*usual, *(file for file in others if _has_label_column(file, data))]
    if len(found) < 2:
        return found or others
    kept = [entry for entry in found if entry.is_dir() or not _is_sample_list(entry, data)]
    return sorted(kept or found)


def passed_over(everything: list[Path], used: list[Path]) -> tuple[str, ...]:
    """Warn of the tables in a folder of sites that are neither a client nor a copy of one."""
    stems = {stem_of(entry) for entry in used}
    left = [e.name for e in everything if may_be_table(e) and stem_of(e) not in stems]
    if not left:
        return ()
    return (
        f"No client is read from {quoted_list(left)}. A file beside the sites that has no label "
        "column is taken for a list of samples, or for notes.",
    )
