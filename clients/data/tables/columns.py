"""Tell what each column of a table holds, and read it as one number per row."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import InputError, quoted, quoted_list
from clients.data.samples import Array
from clients.data.tables.feature_encoding import TRUTHS, category_code
from clients.data.tables.formats import column_name
from clients.data.tables.numbers import NumberFormat, floats, non_numbers, plain_numbers
from clients.data.tables.table_file import Cells, as_text
from clients.protocol.data_settings import DataSettings
from clients.protocol.schema import Column, Kind

MISSING = (
    "",
    "?",
    "-",
    "--",
    ".",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "nat",
    "null",
    "none",
)
MOST_CATEGORIES = 1000
_LINES_SHOWN = 3
_PROBES = 5000
_WITH_UNIT = r"^[<>~$€£(]?\s*[-+−]?[0-9][0-9.,' ]*(%|[€$£)]|\pL{1,4}(/\pL+)?)?$"
_MINUS_LAST = r"^[0-9][0-9.,' ]*[-−]$"
_SERIAL_DATES = 40_000, 48_000
"""The numbers by which a spreadsheet counts the days from 2009 to 2031."""
_WAYS_OUT = "Mend it, or list the column in data.categories or data.ignore-columns"
Place = Callable[[str, int], str]
_LIKE_A_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}"
    r"|\d\d?[- ]\pL{3,9}[- ](\d\d){1,2}|\pL{3,9} \d\d?,? \d{4})([ T]\d\d?:.*)?$"
)
_DATE_FORMATS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%b-%d-%Y")
_YEAR, _START = 365.25 * 86400, 946_684_800


def missing_spellings(data: DataSettings) -> list[str]:
    """Return the texts, in lower case, that mean that a cell is missing."""
    values = {word.casefold() for word in data.not_missing} - {""}
    words = [*MISSING, *(word.casefold() for word in data.missing)]
    return [word for word in words if word not in values]


def _is_typed_number(cells: Cells) -> bool:
    kinds = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal)
    return any(is_kind(cells.type) for is_kind in kinds)


def _loose_code(word: str) -> int:
    return category_code(unicodedata.normalize("NFKC", word).rstrip("."))


def _share(mask: Cells) -> float:
    return float(pc.mean(pc.cast(mask, pa.int8())).as_py() or 0)


class _DateError(InputError):
    """The date in row `row` of a column cannot be read, or can be read in two ways."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def _years(cells: Cells, form: str) -> Array:
    times = pc.strptime(cells, form, "s", error_is_null=True).to_numpy(zero_copy_only=False)
    years = (times - np.datetime64(_START, "s")) / np.timedelta64(1, "s") / _YEAR
    return np.where(years > -1000, years, np.nan).astype(np.float32)  # %Y takes "24" too.


def _read_dates(cells: Cells, form: str | None) -> Array:
    """Read dates as years since 2000, without the time of day.

    `form` is a strptime format. A year of two digits can be read only with one.
    """
    days = pc.replace_substring_regex(cells, r"[ T]\d\d?:.*$", "")
    known = cells.is_valid().to_numpy(zero_copy_only=False)
    dotted = pc.any(pc.match_substring(days, ".")).as_py()  # Nobody puts the month first there.
    dashed = pc.replace_substring_regex(days, r"[/., ]+", "-")
    readings = [_years(dashed, f) for f in _DATE_FORMATS if not (dotted and f.startswith("%m"))]
    if form:  # Another site, or a Parquet file, may have ISO dates, which leave no doubt.
        own = _years(cells if "%H" in form else days, form)
        readings = [np.where(np.isnan(own), readings[0], own)]
    failures = [np.flatnonzero(np.isnan(reading) & known) for reading in readings]
    fitting = [reading for reading, rows in zip(readings, failures, strict=True) if not len(rows)]
    if not fitting:
        raise _DateError(
            int(min(failures, key=len)[0]),
            "it is no date that can be read. Mend it, or set data.date-format",
        )
    if len(differing := np.flatnonzero((fitting[0] != fitting[-1]) & known)):
        raise _DateError(
            int(differing[0]),
            'is the day or the month first? Set data.date-format, as in "%d/%m/%Y"',
        )
    return fitting[0]


class Columns:
    """Reads a table's columns as numbers, and collects every fault in `faults`."""

    def __init__(self, data: DataSettings, point_is_usual: bool, place: Place) -> None:
        self._data, self._place = data, place
        self._style = NumberFormat(data.decimal, "point" if point_is_usual else None)
        numeric = (word for word in data.missing if re.fullmatch(r"-?[0-9]+(\.[0-9]*)?", word))
        self._missing = np.array(list(map(float, numeric)), np.float32)
        self.faults: list[str] = []
        self.cautions: list[str] = []

    def _report(self, name: str, rows: Sequence[int] | Array, problem: str) -> None:
        more = f" ({len(rows):,} cells in all)" if len(rows) > _LINES_SHOWN else ""
        self.faults += [
            f"{self._place(name, int(row))}: {problem}{more}." for row in rows[:_LINES_SHOWN]
        ]

    def _with_gaps(self, cells: Cells) -> Cells:
        spelt = pc.is_in(pc.utf8_lower(cells), pa.array(missing_spellings(self._data)))
        return pc.if_else(spelt, None, cells) if pc.any(spelt).as_py() else cells

    def _kind(self, cells: Cells) -> Kind:
        """Tell the kind of a column that is not plain numbers, by most of its cells or values."""
        first = cells.drop_null()[:_PROBES]
        if len(first) and not _share(pc.match_substring_regex(first, "[0-9]")):
            return "category"  # The patterns below all need a digit, and are slow to compile.
        if _share(pc.match_substring_regex(first, _LIKE_A_DATE)) > 0.5:
            return "date"
        odd_numbers = _WITH_UNIT + (
            f"|{_MINUS_LAST}" if self._data.rules.knows_trailing_minus else ""
        )
        for some in (first, pc.unique(first)):
            with_units = _share(pc.match_substring_regex(some, odd_numbers))
            if with_units >= 0.5 or len(non_numbers(some)) < len(some) / 2:
                return "number"
        return "category"

    def _categories(self, name: str, cells: Cells, forced: bool) -> tuple[Array, Kind, int]:
        listed = pc.dictionary_encode(cells)
        places = listed.indices.to_numpy()
        is_word = self._with_gaps(listed.dictionary).is_valid().to_numpy(zero_copy_only=False)
        words = listed.dictionary.filter(is_word).to_pylist()
        self._warn_of_gaps(name, listed.dictionary.filter(~is_word).to_pylist())
        known = is_word[places]
        if not forced and (len(words) > MOST_CATEGORIES or len(words) > max(30, known.sum() / 2)):
            self._report(
                name,
                np.flatnonzero(known)[:1],
                f"the column has {len(words):,} different values, like names or free text. List "
                "it in data.ignore-columns or data.categories, or make it data.id-column or "
                "data.text-column",
            )
            return np.zeros(len(cells), np.float32), "category", 0
        if len({*map(category_code, words)}) > len({*map(_loose_code, words)}):
            self.cautions.append(
                f"The column {quoted(name)} has categories that differ only in a full stop or in "
                "the width of their letters, and they count as different. Use one spelling."
            )
        codes = np.full(len(is_word), np.nan, np.float32)
        codes[is_word] = [category_code(word) for word in words]
        truth = not forced and all(word.casefold() in TRUTHS for word in words)
        return codes[places], "truth" if truth else "category", len(np.unique(codes[is_word]))

    def _warn_of_gaps(self, name: str, spellings: list[str]) -> None:
        """Beside another way to write a missing cell, "None" or "-" may well be a category."""
        distinct = {spelling.casefold() for spelling in spellings}
        if len(distinct) > 1 and (doubtful := distinct & {"none", "-", "na"}):
            self.cautions.append(
                f"In the column {quoted(name)}, {quoted_list(doubtful)} counts as missing, like "
                "other cells there. If it is a value, list it in data.not-missing."
            )

    def _read_column(
        self, name: str, cells: Cells, forced: bool
    ) -> tuple[Array | Cells, Kind, int]:
        """Read one column. Numbers stay text until the file's decimal mark is known."""
        place = partial(self._place, name)
        if forced:
            return self._categories(name, cells, forced=True)
        plain = plain_numbers(cells)
        if plain is None:
            # The first known cells tell the kind, which spares a pass over a long column.
            first = self._with_gaps(cells[: 4 * _PROBES])
            if len(first) - first.null_count < _PROBES:
                first = self._with_gaps(cells)
            kind = "number" if plain_numbers(first) else self._kind(first)
            if kind == "category":
                return self._categories(name, cells, forced=False)
            if kind == "date":
                return self._dates(name, cells), "date", 0
            cells = self._with_gaps(cells)
            plain = plain_numbers(cells)
        if plain is None and len(bad := non_numbers(cells)):
            # The cell could hold a name, and this message may go to the server.
            self._report(name, bad, f"it is not a number. {_WAYS_OUT}")
            return np.zeros(len(cells), np.float32), "number", 0
        self.faults += self._style.learn_from(cells, plain[1] if plain else None, place)
        settled = plain is not None and plain[1] in ("", self._style.name)
        return plain[0] if plain and settled else cells, "number", 0

    def _warn_of_serial_dates(self, name: str, values: Array) -> None:
        distinct = np.unique(values[~np.isnan(values)])
        low, high = _SERIAL_DATES
        if (
            len(distinct) >= 10
            and low < distinct[0] < distinct[-1] < high
            and not (distinct % 1).any()
        ):
            self.cautions.append(
                f"The column {quoted(name)} is read as numbers, but looks like a spreadsheet's "
                "count of days. If it holds dates, save them as dates."
            )

    def _warn_of_rounding(self, name: str, cells: Cells, values: Array) -> None:
        """A model takes 32 bits, which hold seven digits."""
        low, high = (float(end.reduce(values, initial=np.nan)) for end in (np.fmin, np.fmax))
        is_narrow = high - low < 1e-6 * abs(high)
        written = self._with_gaps(pc.unique(as_text(cells))).drop_null() if is_narrow else []
        if len({float(cell.as_py().replace(",", ".")) for cell in written[:_PROBES]}) > 1:
            self.cautions.append(
                f"The values of the column {quoted(name)} share their first six digits, and a "
                "model sees only seven. Subtract what they share, at all sites alike."
            )

    def _dates(self, name: str, cells: Cells) -> Array:
        days = pc.dictionary_encode(cells)
        places = days.indices.to_numpy()
        try:
            years = _read_dates(self._with_gaps(days.dictionary), self._data.date_format)
        except _DateError as error:
            self._report(name, np.flatnonzero(places == error.row)[:1], str(error))
            return np.zeros(len(cells), np.float32)
        return years[places]

    def read(
        self, columns: dict[str, Cells], kinds: Mapping[str, Kind] | None = None
    ) -> tuple[Array, list[Column]]:
        """Return the table's values as one array, and a description of each column.

        `columns` is emptied on the way, to save memory. `kinds` are the kinds that the sites have
        already agreed on.
        """
        forced: dict[str, Kind] = dict.fromkeys(map(column_name, self._data.categories), "category")
        found: dict[str, tuple[Any, Kind, int]] = {}
        for name in list(columns):
            cells, kind = columns.pop(name), (forced | dict(kinds or {})).get(name)
            try:
                if kind != "category" and _is_typed_number(cells):
                    found[name] = floats(cells), "number", 0
                else:
                    found[name] = self._read_column(name, as_text(cells), kind == "category")
                if found[name][1] == "number" and isinstance(found[name][0], np.ndarray):
                    self._warn_of_rounding(name, cells, found[name][0])
            except pa.ArrowException:
                self._report(
                    name, [0], f"{cells.type} cannot be read. List it in data.ignore-columns"
                )
        if self._style.name is None:
            self.faults += self._style.doubts[:1]
        if self.faults:
            return np.zeros((0, 0), np.float32), []
        result, facts = [], []
        for name, (values, kind, distinct) in found.items():
            result.append(values if isinstance(values, np.ndarray) else self._style.read(values))
            self._report(
                name, np.flatnonzero(np.isinf(result[-1])), "the number is too large for 32 bits"
            )
            gaps = np.isnan(result[-1]) | np.isin(
                result[-1], self._missing if kind == "number" else []
            )
            result[-1][gaps] = np.nan  # One pattern of bits, since rows are known by their bytes.
            if kind == "number":
                self._warn_of_serial_dates(name, result[-1][:_PROBES])
            known = 1 - float(gaps.mean())
            facts.append(
                Column(
                    kind=kind if known or name in forced else "empty",
                    known=known,
                    distinct=distinct,
                )
            )
        return np.ascontiguousarray(np.stack(result).T), facts
