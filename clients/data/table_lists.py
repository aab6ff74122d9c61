"""Decide by which of a table's columns a list names its rows.

A name never means a row's place while a column could be the id. If two readings of a list would
forget different rows, the list is refused until its first line says which is meant.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import pyarrow.compute as pc

from clients.common.errors import InputError, quoted, quoted_list
from clients.data.sample_lists import (
    Lines,
    Naming,
    Selection,
    cells_of,
    first_cells,
    select,
    separator_in,
)
from clients.data.tables import ids
from clients.data.tables.columns import missing_spellings
from clients.data.tables.formats import column_name
from clients.data.tables.origin import SideColumns, TableOrigin
from clients.data.tables.table_file import as_text

_DITTO = ('"', "''", "〃", "ditto")
_FEWEST_IN_RUNS = 3


class TableNames:
    """The ways in which a list can name the rows that a site holds of a table."""

    def __init__(self, origin: TableOrigin | SideColumns, rows: Collection[int]) -> None:
        self._origin, self._data = origin, origin.data
        self._table, self._rows = origin.read(), sorted(rows)
        self._others = ids.other_columns(self._table, self._data)
        self._id_column = ids.id_column(self._table, self._data)
        self._id_like = ids.named_like_ids(self._table, self._data)
        self._namings: dict[int, Naming] = {}

    def _at(self, place: int) -> Naming:
        if place not in self._namings:
            name, cells = self._table.header[place], self._table.columns[place]
            values = as_text(cells).take(self._rows).to_pylist() if ids.is_flat(cells) else []
            title = f"the column {quoted(name)}" if name else "the unnamed first column"
            self._namings[place] = Naming(title, dict(zip(self._rows, values, strict=False)))
        return self._namings[place]

    def _column(self, name: str) -> Naming:
        return self._at(self._table.header.index(name))

    @cached_property
    def _places(self) -> Naming:
        numbers = map(str, self._table.lines[self._rows].tolist())
        names = dict(zip(self._rows, numbers, strict=True))
        return Naming(f"{self._table.unit} number", names, are_places=True)

    @cached_property
    def _own(self) -> Naming:
        place = ids.names_place(self._table, self._data)
        return self._places if place is None else self._at(place)

    @cached_property
    def _own_are_places(self) -> bool:
        """Whether the rows go by their lines, or by an unnamed index of numbers."""
        if self._id_column or self._own is self._places:
            return self._own is self._places
        return ids.has_whole_numbers(self._table.columns[0])

    def _in_header(self, cells: list[str], file: str) -> tuple[int, Naming] | None:
        """If the cells are a header, return the place of the list's names, and their naming."""
        header = [column_name(cell) for cell in cells]
        if self._id_column in header:
            return header.index(self._id_column), self._own
        id_like = [name for name in header if name in self._id_like]
        if len(id_like) > 1:
            raise InputError(
                f"{file}: its header has the columns {quoted_list(id_like)}, and each could name "
                "the rows. Keep one."
            )
        if id_like:
            return header.index(id_like[0]), self._column(id_like[0])
        if header[0] in self._others:
            return 0, self._column(header[0])
        if header[0] in (self._table.unit, self._places.title):
            return 0, self._places
        if header == ["index"] and not self._id_column and self._own is not self._places:
            return 0, self._own
        return None

    def _could_hold(self, name: str, listed: Collection[str]) -> bool:
        """Tell whether a column with an ordinary title has values that could be the listed ids."""
        cells = self._table.columns[self._others[name]]
        if not ids.is_flat(cells) or ids.has_fractions(cells):
            return False
        if ids.has_values_like_ids(cells, _FEWEST_IN_RUNS):
            return bool(self._column(name).rows_of_all(listed))
        # The rows of one person need not stand together.
        fewest = max(ids.FEWEST_IDS, len(cells) / 20)
        if pc.count_distinct(as_text(cells)).as_py() < fewest:
            return False
        # Some of the listed people may be deleted already.
        return 2 * sum(bool(self._column(name).rows_of(one)) for one in listed) >= len(listed)

    def _own_ids_count_rows(self) -> bool:
        """Tell whether the id is only a counter, from 0 or 1, which says little of a person."""
        names = self._own.names.items()
        return any(all(name == str(row + first) for row, name in names) for first in (0, 1))

    def _rivals(self, listed: Collection[str]) -> list[str]:
        """Return the other columns by which the list could name its rows."""
        ordinary = [name for name in self._others if name not in self._id_like]
        if self._own_are_places:
            # A column of ids need not have the names: the person's rows may be deleted already.
            numbered = ids.numbered_like_ids(self._table, self._data)
            holding = (n for n in ordinary if n in numbered or self._could_hold(n, listed))
            return [*self._id_like, *holding]
        own_rows = self._own.rows_of_all(listed)
        if own_rows:
            counts = self._own_ids_count_rows()
            cells = {name: self._table.columns[self._others[name]] for name in ordinary}
            ordinary = [n for n in ordinary if counts and ids.has_values_like_ids(cells[n])]
        candidates = [name for name in ordinary if self._could_hold(name, listed)]
        for name in self._id_like:
            # A column such as "ward id", with a handful of values, names no person.
            is_varied = len(set(self._column(name).names.values())) >= ids.FEWEST_IDS
            if is_varied or ids.is_named_like_a_person(self._table.titles[self._others[name]]):
                candidates.append(name)
        return [
            name
            for name in candidates
            if (rows := self._column(name).rows_of_all(listed))
            and (rows - own_rows or self._rows_without_id(self._column(name)))
        ]

    def _could_be_places(self, listed: Collection[str]) -> bool:
        most = 2 * int(self._table.lines.max()) + 2  # Rows may have been deleted since.
        numbers = (int(name) for name in listed if re.fullmatch(r"0|[1-9][0-9]{0,15}", name))
        return bool(self._own.rows_of_all(listed)) or any(number <= most for number in numbers)

    def _choose(self, listed: Collection[str], file: str) -> tuple[Naming, list[str]]:
        """Choose the naming of a list that has no header, and return it with any warnings."""
        rivals = self._rivals(listed)
        if not rivals:
            return self._own, []
        if self._own_are_places and not self._could_be_places(listed):
            rivals = [name for name in rivals if self._column(name).rows_of_all(listed)] or rivals
            if len(rivals) == 1:
                return self._column(rivals[0]), []
        own_header = self._id_column or (self._table.unit if self._own.are_places else "index")
        doubt = (
            f"{file}: its names could go by {self._own.title}, or by the column "
            f"{quoted_list(rivals)}, and these mean different rows. To say which, write "
            f"{quoted(rivals[0])} or {quoted(own_header)} as the list's first line."
        )
        if not self._data.is_legacy:
            raise InputError(doubt)
        return self._own, [f"{doubt} This run has always gone by {self._own.title}, and does now."]

    def _rows_without_id(self, naming: Naming) -> str | None:
        """Describe the rows whose id is missing, any of which may be a listed person's."""
        missing = {*missing_spellings(self._data), *_DITTO}
        rows = [row for row, name in naming.names.items() if name.casefold() in missing]
        if not rows:
            return None
        unit, lines = self._table.unit, self._table.lines[rows[:8]].tolist()
        shown = ", ".join(map(str, lines)) + (", ..." if len(rows) > len(lines) else "")
        return (
            f"{self._origin.path} has {len(rows):,} rows with no id in {naming.title} ({unit} "
            f"{shown}), which may belong to a listed person. Give each its id, or list the rows "
            f"by {unit} number, under a first line that reads {quoted(unit)}."
        )

    def _count_at_other_clients(self, naming: Naming, names: Lines) -> int:
        """A simulation that splits one table may deal one person's rows to several clients."""
        place = next((place for place, n in self._namings.items() if n is naming), None)
        if place is None or len(self._rows) == len(self._table.lines):
            return 0
        cells = self._table.columns[place]
        values = as_text(cells).to_pylist() if ids.is_flat(cells) else []
        everyone = Naming(naming.title, dict(enumerate(values)))
        return len(everyone.rows_of_all(names) - set(self._rows))

    def _names_under(self, header: str, place: int, lines: Lines, file: str) -> Lines:
        separator = separator_in(header)
        is_wide = len(cells_of(header, separator)) > 1
        names: dict[str, int] = {}
        for line, number in lines.items():
            cells = cells_of(line, separator) if is_wide else [line]
            if line == header or not any(cells):
                continue
            if is_wide and line.count('"') % 2:
                raise InputError(f"{file}, line {number}: a quote is not closed on its line.")
            if place >= len(cells) or not cells[place]:
                raise InputError(f"{file}, line {number}: it has no name under the header.")
            names.setdefault(cells[place], number)
        if not names:
            raise InputError(f"{file} lists no samples below its header.")
        return names

    def select(self, lines: Lines, file: str, id_column: str | None) -> Selection:
        """Find the rows that a list means. `id_column` is the setting, which leaves no doubt."""
        first, cautions = next(iter(lines)), list[str]()
        id_column = None if self._table.goes_by_place else id_column
        cells = cells_of(first, separator_in(first))
        header = None if self._own.rows_of(first) else self._in_header(cells, file)
        if header:
            place, naming = header
            names = self._names_under(first, place, lines, file)
        elif id_column and column_name(id_column) in self._table.header:
            naming = self._column(column_name(id_column))
            names = first_cells(lines, [naming], file)
        else:
            names = first_cells(lines, [self._own, *map(self._column, self._id_like)], file)
            naming, cautions = self._choose(names, file)
        found = select(names, naming, file)
        if elsewhere := self._count_at_other_clients(naming, names):
            cautions.append(
                f"{elsewhere:,} further rows of {self._origin.path.name} have a listed name, but "
                "were not dealt to this client, so they stay. Give the other clients the list too."
            )
        if problem := self._rows_without_id(naming):
            if not self._data.is_legacy:
                raise InputError(problem)
            cautions.append(f"{problem} They stay.")
        return replace(
            found, by_own_names=naming is self._own, cautions=(*cautions, *found.cautions)
        )
