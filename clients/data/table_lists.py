"""Find the rows of a table that a list names.

A list goes by its header, or else by `data.id-column`. With neither, it goes by the column `id`,
and is refused if another column could be meant. No column is ever chosen by its looks.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import InputError, quoted, quoted_list
from clients.data.sample_lists import (
    Lines,
    Naming,
    Selection,
    cells_of,
    first_cells,
    no_header_error,
    select,
    separator_in,
    unusable_ids,
)
from clients.data.tables.columns import missing_spellings
from clients.data.tables.formats import column_name, is_named_like_an_id
from clients.data.tables.origin import SideColumns, TableOrigin
from clients.data.tables.table_file import HEADER_WITHIN, Cells, as_text, first_cells_as_text

Key = str | None
"""What names the rows: a column, or "" for the unnamed index, or None for the rows' numbers."""


def _texts(cells: Cells) -> list[str]:
    try:
        return list(as_text(cells).to_pylist())
    except pa.ArrowException:  # Lists, objects and bytes name no row.
        return []


def _has_fractions(cells: Cells) -> bool:
    pattern = r"^-?[0-9]*[.,][0-9]*[1-9]0*$"
    return bool(pc.any(pc.match_substring_regex(first_cells_as_text(cells), pattern)).as_py())


def _outgrows_floats(cells: Cells) -> bool:
    if not pa.types.is_floating(cells.type):
        return False
    exact = 2.0 ** {16: 11, 32: 24, 64: 53}[cells.type.bit_width]
    return bool(pc.any(pc.greater(pc.cast(cells, pa.float64()), exact)).as_py())


def _names_under(header: str, place: int, lines: Lines, file: str) -> Lines:
    separator = separator_in(header)
    width = len(cells_of(header, separator))
    is_wide = width > 1
    names: dict[str, int] = {}
    for line, number in lines.items():
        cells = cells_of(line, separator) if is_wide else [line]
        if line == header or not any(cells):
            continue
        if is_wide and line.count('"') % 2:
            raise InputError(f"{file}, line {number}: a quote is not closed on its line.")
        if len(cells) > width and any(cells[width:]):
            raise InputError(
                f"{file}, line {number}: it has more cells than the header, so it is not clear "
                "which is the name. Give each column a title, or quote a text that holds the "
                "separator."
            )
        if place >= len(cells) or not cells[place]:
            raise InputError(f"{file}, line {number}: it has no name under the header.")
        names.setdefault(cells[place], number)
    if not names:
        raise InputError(f"{file} lists no samples below its header.")
    return names


class ListedTable:
    """The rows that a site holds of a table, and the list in `file` that names some of them."""

    def __init__(self, origin: TableOrigin | SideColumns, rows: Collection[int], file: str) -> None:
        self.path, self.data, self.table = origin.path, origin.data, origin.read()
        self.rows, self.file = sorted(rows), file
        self.own, self.others = (
            self.table.names_column(self.data),
            self.table.other_columns(self.data),
        )
        unit = self.table.unit
        self.numbers_header = f"{unit} number" if unit in self.others else unit
        self.naming = cache(self._naming)

    def _naming(self, key: Key) -> Naming:
        if key is None:
            numbers = map(str, self.table.lines[self.rows].tolist())
            names = dict(zip(self.rows, numbers, strict=True))
            return Naming(f"{self.table.unit} number", names, are_places=True)
        title = f"the column {quoted(key)}" if key else "the unnamed first column"
        values = _texts(self.table.column(key).take(self.rows))
        return Naming(title, dict(zip(self.rows, values, strict=False)))

    def in_header(self, header: list[str], ids: list[str]) -> tuple[int, Key] | None:
        """If a list's first cells are a header, return the place of its names, and their key."""
        for name in ids:
            if name in header:
                return header.index(name), name
        first, unit = header[0], self.table.unit
        if first == unit and unit in self.others:
            raise InputError(
                f"{self.file}: its header could mean the column {quoted(unit)}, or the rows' "
                f"numbers. Write {quoted(self.numbers_header)} for the numbers, or make the column "
                "data.id-column."
            )
        if header == ["index"] and self.own == "" and first not in self.others:
            return 0, ""
        # The first cell names the rows, so no further one may be a column that could.
        if further := [name for name in header[1:] if name in self.candidates()]:
            raise InputError(
                f"{self.file}: it is not clear whether its first column names the rows, or "
                f"{quoted_list(further)}. Keep only the one that does, or set data.id-column."
            )
        if first in self.others:
            return 0, first
        return (0, None) if first in (unit, f"{unit} number") else None

    def candidates(self) -> list[str]:
        """List the other columns that could name rows: all but measurements with decimals."""
        table = self.table
        return [
            name
            for name, title, cells in zip(table.header, table.titles, table.columns, strict=True)
            if name in self.others and (is_named_like_an_id(title) or not _has_fractions(cells))
        ]

    def rivals(self, names: Collection[str]) -> dict[str, str]:
        """For each name that another column than the id has in other rows, give that column."""
        found: dict[str, str] = {}
        for column in self.candidates():
            distinct = Naming(column, dict(enumerate(set(_texts(self.table.column(column))))))
            for name in filter(distinct.rows_of, names):  # Most columns have none of them.
                if set(self.naming(column).rows_of(name)) - set(
                    self.naming(self.own).rows_of(name)
                ):
                    found.setdefault(name, column)
        return found

    def require_agreement(self, lines: Lines, rows: set[int], key: str) -> None:
        """Refuse a list with a further column of the table's, by which it means other rows."""
        header, *others = lines
        separator = separator_in(header)
        listed = [cells_of(line, separator) for line in others]
        candidates = set(self.candidates()) - {key}
        for place, name in enumerate(map(column_name, cells_of(header, separator))):
            if name in candidates:
                other = self.naming(name)
                theirs = other.rows_of_all(cells[place] for cells in listed if place < len(cells))
                # With no such row, a column such as "date" may be the day of the request.
                if theirs and any(other.names.get(row) for row in rows - theirs):
                    raise InputError(
                        f"{self.file}: it means other rows by {self.naming(key).title} than by "
                        f"{other.title}. Keep only the column that names the rows."
                    )

    def require_whole_ids(self, key: str) -> None:
        """Refuse a column that may fail to find all of a listed person's rows, and no others."""
        names, unit = self.naming(key).names, self.table.unit
        unusable = unusable_ids(names.values(), missing_spellings(self.data))
        rows = [row for row, name in names.items() if name in unusable]
        if rows := list(names) if _outgrows_floats(self.table.column(key)) else rows:
            shown = ", ".join(map(str, self.table.lines[rows[:8]])) + ", ..." * (len(rows) > 8)
            raise InputError(
                f"{self.path} has {len(rows):,} rows with no id or a rounded one in "
                f"{self.naming(key).title} ({unit} {shown}), which may be a listed person's. Give "
                f"each its id as text, or list the rows under {quoted(self.numbers_header)}."
            )

    def rows_at_other_clients(self, key: Key, names: Lines) -> set[int]:
        """A simulation that splits one table may deal one person's rows to several clients."""
        if key is None or len(self.rows) == len(self.table.lines):
            return set()
        everyone = Naming(key, dict(enumerate(_texts(self.table.column(key)))))
        return everyone.rows_of_all(names) - set(self.rows)


def listed_rows(
    origin: TableOrigin | SideColumns,
    rows: Collection[int],
    lines: Lines,
    file: str,
    id_column: str | None,
) -> Selection:
    """Find which of a site's `rows` a list means. `id_column` is the setting."""
    listed = ListedTable(origin, rows, file)
    table, own, first = listed.table, listed.own, next(iter(lines))
    stated = column_name(id_column or "")
    stated = stated if stated in table.header and not table.goes_by_place else ""
    ids = [name for name in (stated, own) if name]
    cells = [column_name(cell) for cell in cells_of(first, separator_in(first))]
    header = None if listed.naming(own).rows_of(first) else listed.in_header(cells, ids)
    if header:
        place, key = header
        names = _names_under(first, place, lines, file)
    else:
        key = stated or own
        for line, number in islice(lines.items(), 1, HEADER_WITHIN):
            if {*map(column_name, cells_of(line, separator_in(line)))} & {
                *ids,
                listed.numbers_header,
            }:
                raise InputError(
                    f"{file}, line {number}: this is a header. Remove the lines above."
                )
        if not key:
            is_index = own == "" and "index" not in listed.others
            raise no_header_error(file, "index" if is_index else listed.numbers_header)
        names = first_cells(lines, listed.naming(key), file)
        if not stated and (rivals := set(listed.rivals(names).values())):
            raise InputError(
                f"{file}: its names could go by {listed.naming(key).title}, or by the column "
                f"{quoted_list(rivals, 5)}. Name the right one in data.id-column, or in the "
                "list's first line."
            )
        if len(names) > 1 and next(iter(names)) == "0" and listed.naming(key).rows_of("0"):
            raise InputError(
                f'{file} begins with "0", which could be an id, or the header that pandas gives a '
                f"column with no name. Write {quoted(key)} above it, or in its place."
            )
    if key is not None:
        listed.require_whole_ids(key)
    found = select(names, listed.naming(key), file)
    if header and key:
        listed.require_agreement(lines, found.rows, key)
    if not key:  # The next export numbers an unnamed index anew, so it too counts as places.
        found = replace(found, places_header=listed.numbers_header if key is None else "index")
    cautions = []
    if elsewhere := listed.rows_at_other_clients(key, names):
        cautions.append(
            f"{len(elsewhere):,} further rows of {origin.path.name} have a listed name, but were "
            "not dealt to this client, so they stay. Give the other clients the list too."
        )
    return replace(found, by_own_names=key == own, cautions=(*cautions, *found.cautions))
