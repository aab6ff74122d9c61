"""Notice what other rows have decided about a whole file, which reading cells again cannot undo."""

import codecs
from collections.abc import Sequence

from clients.data.samples import Array
from clients.data.site import Site
from clients.data.tables.formats import format_of
from clients.data.tables.shards import shard_files


def _are_utf8(cells: Sequence[object]) -> bool:
    """Tell whether cells that were read as Windows-1252 have accents, and all of them in UTF-8."""
    accented = [cell for cell in cells if isinstance(cell, str) and not cell.isascii()]
    try:
        for cell in accented:  # Not as final, since trimming may have cut a character's last byte.
            codecs.getincrementaldecoder("utf-8")().decode(cell.encode("cp1252"))
    except UnicodeError:
        return False
    return bool(accented)


def file_doubt(site: Site, rows: Array) -> str | None:
    """Say how a file of these `rows` alone might be read otherwise."""
    from clients.data.tables.table_file import read_table_text  # Late, since it imports Arrow.

    assert site.table is not None
    path, data = site.table.path, site.table.data
    may_guess = format_of(path) in ("text", "json") and not data.rules.refuses_other_encodings
    if may_guess and read_table_text(shard_files(path)[0], data).is_guessed:
        table = site.table.read()
        cells = [cell for column in table.columns for cell in column.take(rows).to_pylist()]
        if _are_utf8([*table.titles, *cells]):
            return "without the other rows, its file would be read as UTF-8"
    if format_of(path) == "json" and not site.train.is_text:
        # A JSON file has a column only as long as one of its rows has that key.
        table = site.table.read()
        columns = map(table.column, site.columns)
        if any(column.take(rows).null_count == len(rows) for column in columns):
            return "without the other rows, its file would lack a column"
    return None
