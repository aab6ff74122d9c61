"""Notice what other rows have decided about a whole file, which reading cells again cannot undo."""

import codecs
from collections.abc import Sequence

from clients.common.text import READ_AS_WINDOWS
from clients.data.samples import Array
from clients.data.site import Site
from clients.data.tables.formats import format_of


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
    assert site.table is not None
    if any(READ_AS_WINDOWS in caution for caution in site.cautions):
        table = site.table.read()
        cells = [cell for column in table.columns for cell in column.take(rows).to_pylist()]
        if _are_utf8([*table.titles, *cells]):
            return "without the other rows, its file would be read as UTF-8"
    if format_of(site.table.path) == "json" and not site.train.is_text:
        # A JSON file has a column only as long as one of its rows has that key.
        table = site.table.read()
        columns = (table.columns[table.header.index(name)] for name in site.columns)
        if any(column.take(rows).null_count == len(rows) for column in columns):
            return "without the other rows, its file would lack a column"
    return None
