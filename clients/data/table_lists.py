"""Find the rows of a table that a list names.

A list goes by its header, or else by `data.id-column`. With neither, it goes by the rows' own
names, and is refused if another column could be meant. No column is ever chosen by its looks.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import InputError, quoted, quoted_list
from clients.data.sample_lists import (
    ROUNDED_ID,
    Lines,
    Naming,
    Selection,
    cells_of,
    first_cells,
    select,
    separator_in,
)
from clients.data.tables.columns import missing_spellings
from clients.data.tables.formats import column_name, is_named_like_an_id
from clients.data.tables.origin import SideColumns, TableOrigin
from clients.data.tables.table_file import Cells, as_text, first_cells_as_text

_DITTO = ('"', "''", "〃", "ditto", "dito", "do.", "dto.", "idem", "same", "^", "↑")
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


def _has_rounded_ids(cells: Cells) -> bool:
    """Tell whether long ids have lost their last digits, to a spreadsheet or to a float's bits."""
    if pa.types.is_floating(cells.type):
        exact = 2.0 ** {16: 11, 32: 24, 64: 53}[cells.type.bit_width]
        return bool(pc.any(pc.greater(pc.cast(cells, pa.float64()), exact)).as_py())
    return bool(pc.any(pc.match_substring_regex(as_text(cells), f"^{ROUNDED_ID}$")).as_py())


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


class _ListedTable:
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

    def _means_other_rows(self, column: str, names: Collection[str], rows: set[int]) -> bool:
        distinct = set(_texts(self.table.column(column)))
        if not Naming(column, dict(enumerate(distinct))).rows_of_all(names):
            return False  # Most columns end here, with only their distinct values looked at.
        theirs = self.naming(column).rows_of_all(names)
        return bool(theirs and (theirs - rows or self.rows_without_id(column)))

    def doubts_without_header(self, names: Lines) -> Iterator[str]:
        """Say why a list that names no column may not mean the rows' own names."""
        own, rivals = self.naming(self.own), self.candidates()
        if self.own:
            rows = own.rows_of_all(names)
            rivals = [name for name in rivals if self._means_other_rows(name, names, rows)]
        # Against a row's number, a column need not have the names: the person may be deleted.
        if rivals:
            is_index = self.own == "" and "index" not in self.others
            header = self.own or ("index" if is_index else self.numbers_header)
            yield (
                f"{self.file}: its names could go by {own.title}, or by the column "
                f"{quoted_list(rivals, 5)}. If they are ids, name their column in data.id-column. "
                f"Or begin the list with a line that reads {quoted(header)}, or the column's name."
            )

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

    def rows_without_id(self, key: str) -> list[int]:
        """Return the rows whose cell is missing, any of which may be a listed person's."""
        missing = {*missing_spellings(self.data), *_DITTO}
        return [row for row, name in self.naming(key).names.items() if name.casefold() in missing]

    def doubts_of_column(self, key: str) -> Iterator[str]:
        """Say why a column may fail to find all of a listed person's rows, and no others."""
        unit, title = self.table.unit, self.naming(key).title
        by_number = (
            f"or list the rows by {unit} number, under a first line that reads "
            f"{quoted(self.numbers_header)}."
        )
        if rows := self.rows_without_id(key):
            shown = ", ".join(map(str, self.table.lines[rows[:8]])) + ", ..." * (len(rows) > 8)
            yield (
                f"{self.path} has {len(rows):,} rows with no id in {title} ({unit} {shown}), "
                f"which may belong to a listed person. Give each its id, {by_number}"
            )
        if self.naming(key).names and _has_rounded_ids(self.table.column(key)):
            yield (
                f"{self.path} has long ids in {title} that were rounded, so a listed id may miss "
                f"its rows or find someone else's. Save the ids as text, {by_number}"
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
    listed = _ListedTable(origin, rows, file)
    table, own, first = listed.table, listed.own, next(iter(lines))
    stated = column_name(id_column or "")
    stated = stated if stated in table.header and not table.goes_by_place else ""
    ids = [name for name in (stated, own) if name]
    cells = [column_name(cell) for cell in cells_of(first, separator_in(first))]
    header = None if listed.naming(own).rows_of(first) else listed.in_header(cells, ids)
    doubts: list[str] = []
    if header:
        place, key = header
        names = _names_under(first, place, lines, file)
    else:
        key = stated or own
        names = first_cells(lines, listed.naming(key), file)
        if not stated:
            doubts += listed.doubts_without_header(names)
        if key and len(names) > 1 and next(iter(names)) == "0" and listed.naming(key).rows_of("0"):
            doubts.append(
                f'{file} begins with "0", which could be an id, or the header that pandas gives a '
                f"column with no name. Write {quoted(key)} above it, or in its place."
            )
    if key is not None:
        doubts += listed.doubts_of_column(key)
    if doubts and origin.data.rules.refuses_doubtful_lists:
        raise InputError(doubts[0])
    found = select(names, listed.naming(key), file)
    if header and key:
        listed.require_agreement(lines, found.rows, key)
    going_on = "" if header else f" This run has always gone by {found.named_by}, and does now."
    cautions = [doubt + going_on for doubt in doubts]
    if elsewhere := listed.rows_at_other_clients(key, names):
        cautions.append(
            f"{len(elsewhere):,} further rows of {origin.path.name} have a listed name, but were "
            "not dealt to this client, so they stay. Give the other clients the list too."
        )
    return replace(found, by_own_names=key == own, cautions=(*cautions, *found.cautions))
