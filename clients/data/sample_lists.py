"""Work out which samples a list of names means, or refuse the list if that is in doubt."""

import csv
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property

from clients.common.errors import InputError, quoted_data
from clients.common.text import sample_name

Lines = Mapping[str, int]
"""The names in a list, each with the number of its line."""
ROUNDED_ID = re.compile(r"[0-9]([.,][0-9]{1,5})?E\+[0-9]{2}|[0-9.]+e\+(1[6-9]|[2-9][0-9])")
"""How a spreadsheet, or a float, shows a number that has lost its last digits."""
_DITTO = ('"', "''", "〃", "ditto", "dito", "do.", "dto.", "idem", "same", "^", "↑")
_SEPARATORS = "\t;,|"
_UNSEEN = re.compile("[\\s\u00ad\u200b-\u200f\u2060\ufeff='\"]")
"""Spaces, invisible characters, and the marks with which spreadsheets keep a number's zeros."""


def without_fraction(name: str) -> str:
    """Spell a whole number without the ".0" or the exponent that a column of floats gives it."""
    if re.fullmatch(r"[0-9]\.?[0-9]*e\+[0-9]{1,2}", name):
        name = f"{Decimal(name):f}"
    return re.sub(r"^([0-9]+)\.0+$", r"\1", name)


def _without_zeros(name: str) -> str:
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", name)


def spelling_key(name: str) -> str:
    """Reduce a name to what is left once case, spaces and leading zeros are ignored."""
    return _without_zeros(_UNSEEN.sub("", name)).casefold()


def unusable_ids(names: Iterable[str], missing: Iterable[str]) -> set[str]:
    """Pick the cells of an id column that could be anyone's: missing, a ditto, or rounded."""
    blank = {"", *missing, *_DITTO}
    return {n for n in set(names) if n.strip().casefold() in blank or ROUNDED_ID.fullmatch(n)}


def _shape(name: str) -> str:
    """Reduce a name to its kinds of character, so that "P-017" and "Q-5" are both "a-9"."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d_]+", "a", name))


@dataclass(frozen=True, eq=False)
class Naming:
    """One way to name a site's samples: by a column, by their files, or by their places."""

    title: str
    """For messages, such as 'the column "id"' or "line number"."""
    names: Mapping[int, str]
    """By source row."""
    are_places: bool = False

    @cached_property
    def _rows(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, name in self.names.items():
            rows.setdefault(without_fraction(sample_name(name)), []).append(row)
        return rows

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self._rows:
            spellings.setdefault(spelling_key(name), []).append(name)
        return spellings

    def spellings_of(self, name: str) -> list[str]:
        """Return the samples' names that equal `name` but for case, spaces or leading zeros."""
        if self.are_places:
            return []
        return self._spellings.get(spelling_key(without_fraction(name)), [])

    def rows_of(self, name: str) -> list[int]:
        """Return the rows with this name, or with the one number that differs in leading zeros."""
        name = without_fraction(name)
        if name not in self._rows and name.isdecimal():
            spellings = self.spellings_of(name)
            if len(spellings) == 1 and spellings[0].isdecimal():
                name = spellings[0]
        return self._rows.get(name, []) if name else []

    def rows_of_all(self, names: Iterable[str]) -> set[int]:
        """Return the rows that have any of these names."""
        return {row for name in names for row in self.rows_of(name)}

    @cached_property
    def shapes(self) -> set[str]:
        """The kinds of name that the samples have."""
        return {_shape(name) for name in self._rows}


@dataclass(frozen=True)
class Selection:
    """The samples that a list means."""

    rows: set[int]
    """Their source rows."""
    named_by: str
    unknown: Lines = field(default_factory=dict)
    """The listed names that no sample has."""
    by_own_names: bool = True
    """Whether the list used the samples' own names, and not another column."""
    places_header: str = ""
    """If the list goes by places: the word with which it says so."""
    cautions: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    """The list as it was written, by which a later command can tell that it has changed."""


def cells_of(line: str, separator: str) -> list[str]:
    """Split a list's line into its cells."""
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


def separator_in(line: str) -> str:
    """Return the separator that splits a list's line into the most cells."""
    return max(_SEPARATORS, key=lambda separator: len(cells_of(line, separator)))


def without_version(lines: Lines, places: str, file: str) -> tuple[Lines, bool]:
    """Take the data's version out of a header such as "line@3fa9c2d1", and say if there was one."""
    (first, number), *others = lines.items()
    if not (stated := re.match(r"((?:line|row|index)(?: number)?)@([0-9a-f]{8})\b", first, re.I)):
        return lines, False
    if stated[2] != places:
        raise InputError(
            f"{file} was made for another version of the data, whose samples may have moved. "
            f'Check its numbers, and then begin it with "{stated[1]}@{places}".'
        )
    return {stated[1] + first[stated.end() :]: number, **dict(others)}, True


def no_header_error(file: str, header: str) -> InputError:
    """The refusal of a list that does not say what it goes by, where samples have no ids."""
    return InputError(
        f"{file} does not say what it lists, and the samples have no ids. If it lists their "
        f'places, begin it with the line "{header}". If it lists ids, begin it with their '
        "column's name, or set data.id-column."
    )


def first_cells(lines: Lines, naming: Naming, file: str) -> Lines:
    """Take the name from each line of a list with no header, such as "007" from "007,withdrew"."""
    names: dict[str, int] = {}
    for line, number in lines.items():
        name, *rest = cells_of(line, separator_in(line))
        if not rest or naming.rows_of(line):
            names.setdefault(line, number)
            continue
        if _shape(line) in naming.shapes:  # A name such as "Smith, Ann" that no sample has.
            name = line
        elif not name or any(_shape(cell) == _shape(name) or naming.rows_of(cell) for cell in rest):
            raise InputError(
                f"{file}, line {number}: it is not clear which of its cells is the name. Write one "
                "name per line, or begin the list with a header that names the table's id column."
            )
        names.setdefault(name, number)
    return names


def _fault(name: str, naming: Naming, any_found: bool) -> str | None:
    """Say why a name cannot be used, if the reason is not that its sample was deleted."""
    if ROUNDED_ID.fullmatch(name):
        return "a spreadsheet has rounded this id. Write it with all its digits."
    if naming.rows_of(name):
        return None
    if naming.spellings_of(name):
        shown = quoted_data(name, "exactly so")
        return (
            f"no sample is named {shown}, but some are with another case, other spaces "
            "or other leading zeros. Spell it as the data does."
        )
    if _shape(name) in naming.shapes:
        return None
    if naming.rows_of_all(re.split(r"[\s:]+", name)):
        return "it holds more than a sample's name. Write one name per line."
    if any_found and not re.search(r"\d", name):
        shown = quoted_data(name, "of that name")
        return (
            f"this client has no sample {shown}, which looks like a header or a note. "
            f"Remove the line. Samples are named by {naming.title}."
        )
    return None


def select(names: Lines, naming: Naming, file: str) -> Selection:
    """Look the listed names up, in the one way that the list is known to mean."""
    rows = naming.rows_of_all(names)
    for name, number in names.items():
        if fault := _fault(name, naming, bool(rows)):
            raise InputError(f"{file}, line {number}: {fault}")
    unknown = {name: number for name, number in names.items() if not naming.rows_of(name)}
    similar = naming.rows_of_all(other for name in names for other in naming.spellings_of(name))
    cautions = []
    if staying := len(similar - rows):
        cautions.append(
            f"{staying:,} samples stay whose names differ from a listed one only in case, in "
            "spaces or in leading zeros. If they are the same person's, list those spellings too."
        )
    return Selection(rows, naming.title, unknown, cautions=tuple(cautions))
