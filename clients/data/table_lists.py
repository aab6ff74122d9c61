"""Decide by which of a table's columns a list names its rows.

A name never means a row's place while a column could be the id. If two readings of a list would
forget different rows, the list is refused until its first line says which is meant.
"""

import re
from collections.abc import Collection, Iterable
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
from clients.data.tables.table_file import Cells, as_text

_DITTO = ('"', "''", "〃", "ditto", "dito", "do.", "dto.", "idem", "same", "^", "↑")
_FEWEST_IN_RUNS = 3


def _numbers_in(names: Iterable[str]) -> list[int]:
    return [int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]{0,15}", name)]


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

    @cached_property
    def _places_header(self) -> str:
        """The first line that makes a list go by the rows' numbers."""
        unit = self._table.unit
        return self._places.title if unit in self._others else unit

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
        if header[0] == self._table.unit and header[0] in self._others:
            raise InputError(
                f"{file}: its header could mean {self._column(header[0]).title}, or the rows' "
                f"numbers. Write {quoted(self._places_header)} for the numbers, or make the column "
                "data.id-column."
            )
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

    def _spans(self, name: str, listed: Collection[str]) -> bool:
        """Tell whether a listed number is of the size of a column's whole numbers."""
        low, high = ids.number_range(self._table.columns[self._others[name]]) or (0, 0)
        # The rows with the first or the last id may be deleted already. 0 and 1 are a truth value.
        return high > 1 and any(low // 2 <= number <= 2 * high for number in _numbers_in(listed))

    def _is_surely_an_id(self, name: str, listed: Collection[str]) -> bool:
        """A mistyped line number may be someone's age, but "P-17" is no measurement."""
        cells = self._table.columns[self._others[name]]
        return name in self._id_like or not _numbers_in(listed) or ids.has_values_like_ids(cells)

    def _rivals(self, listed: Collection[str]) -> list[str]:
        """Return the other columns by which the list could name its rows."""
        ordinary = [name for name in self._others if name not in self._id_like]
        if self._own_are_places:
            # A column of ids need not have the names: the person's rows may be deleted already.
            numbered = ids.numbered_like_ids(self._table, self._data)
            return self._id_like + [
                name
                for name in ordinary
                if name in numbered or self._spans(name, listed) or self._could_hold(name, listed)
            ]
        own_rows = self._own.rows_of_all(listed)
        if own_rows:
            cells = {name: self._table.columns[self._others[name]] for name in ordinary}
            ordinary = [n for n in ordinary if ids.has_values_like_ids(cells[n])]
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
        return bool(self._own.rows_of_all(listed)) or any(n <= most for n in _numbers_in(listed))

    def _choose(self, listed: Collection[str], file: str) -> tuple[Naming, list[str]]:
        """Choose the naming of a list that has no header, and return it with any warnings."""
        rivals = self._rivals(listed)
        if not rivals:
            return self._own, []
        if self._own_are_places and not self._could_be_places(listed):
            rivals = [name for name in rivals if self._column(name).rows_of_all(listed)] or rivals
            if len(rivals) == 1 and self._is_surely_an_id(rivals[0], listed):
                return self._column(rivals[0]), []
        is_index = not self._own.are_places and "index" not in self._others
        own_header = self._id_column or ("index" if is_index else self._places_header)
        doubt = (
            f"{file}: its names could go by {self._own.title}, or by the column "
            f"{quoted_list(rivals)}, and these mean different rows. To say which, write "
            f"{quoted(rivals[0])} or {quoted(own_header)} as the list's first line."
        )
        if self._data.rules.refuses_doubtful_lists:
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
            f"by {unit} number, under a first line that reads {quoted(self._places_header)}."
        )

    def _cells_of(self, naming: Naming) -> Cells | None:
        place = next((place for place, n in self._namings.items() if n is naming), None)
        return None if place is None else self._table.columns[place]

    def _rounded_ids(self, naming: Naming) -> str | None:
        cells = self._cells_of(naming)
        if cells is None or not ids.is_flat(cells) or not ids.has_rounded_ids(cells):
            return None
        return (
            f"{self._origin.path} has long ids in {naming.title} that were rounded, so a listed id "
            "may miss its rows or find someone else's. Save the ids as text, or list the rows by "
            f"{self._table.unit} number, under a first line that reads "
            f"{quoted(self._places_header)}."
        )

    def _count_at_other_clients(self, naming: Naming, names: Lines) -> int:
        """A simulation that splits one table may deal one person's rows to several clients."""
        cells = self._cells_of(naming)
        if cells is None or len(self._rows) == len(self._table.lines):
            return 0
        values = as_text(cells).to_pylist() if ids.is_flat(cells) else []
        everyone = Naming(naming.title, dict(enumerate(values)))
        return len(everyone.rows_of_all(names) - set(self._rows))

    def _names_under(self, header: str, place: int, lines: Lines, file: str) -> Lines:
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

    def _require_agreement(self, lines: Lines, rows: set[int], naming: Naming, file: str) -> None:
        """Refuse a list with a further column of the table's, by which it means other rows."""
        header, *others = lines
        separator = separator_in(header)
        listed = [cells_of(line, separator) for line in others]
        for place, name in enumerate(map(column_name, cells_of(header, separator))):
            if name not in self._others or (other := self._column(name)) is naming:
                continue
            if ids.has_fractions(self._table.columns[self._others[name]]):
                continue  # A copy of a measurement may be rounded.
            theirs = other.rows_of_all(cells[place] for cells in listed if place < len(cells))
            differing = any(other.names.get(row) for row in rows - theirs)
            # Beside an id, a column such as "date" may be the day of the request.
            is_id = naming is self._own or any(naming is self._column(n) for n in self._id_like)
            if differing and (theirs or not is_id):
                raise InputError(
                    f"{file}: it means other rows by {naming.title} than by {other.title}. Keep "
                    "only the column that names the rows."
                )

    def _zero_may_be_a_header(self, names: Lines, naming: Naming, file: str) -> str | None:
        first, *others = names
        if first != "0" or not others or not self._id_column or not naming.rows_of(first):
            return None
        return (
            f'{file} begins with "0", which could be an id, or the header that pandas gives a '
            f"column with no name. Write {quoted(self._id_column)} above it, or in its place."
        )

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
        if header:
            self._require_agreement(lines, found.rows, naming, file)
        if elsewhere := self._count_at_other_clients(naming, names):
            cautions.append(
                f"{elsewhere:,} further rows of {self._origin.path.name} have a listed name, but "
                "were not dealt to this client, so they stay. Give the other clients the list too."
            )
        problems = (
            (self._rows_without_id(naming), " They stay."),
            (self._rounded_ids(naming), ""),
            (None if header else self._zero_may_be_a_header(names, naming, file), ""),
        )
        for problem, outcome in problems:
            if problem and self._data.rules.refuses_doubtful_lists:
                raise InputError(problem)
            if problem:
                cautions.append(problem + outcome)
        return replace(
            found, by_own_names=naming is self._own, cautions=(*cautions, *found.cautions)
        )
