"""Tell what each column of a table holds, and read it as one number per row."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import quoted, quoted_data, quoted_list
from clients.data.samples import Array
from clients.data.tables.feature_encoding import TRUTHS, category_code
from clients.data.tables.formats import column_name
from clients.data.tables.table_file import Cells, any_cell_contains, as_text, where
from clients.protocol.data_settings import DataSettings
from clients.protocol.schema import Column, Kind

_MISSING = "|?|-|--|.|na|n/a|n.a.|#n/a|<na>|nan|nat|null|none"
NUMBER_TYPES = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal)
MOST_CATEGORIES = 1000
_LINES_SHOWN = 3
_PROBES = 5000
_WITH_UNIT = r"^[<>~$€£(]?\s*[-+−]?[0-9][0-9.,' ]*(%|[€$£)]|\pL{1,4}(/\pL+)?)?$"
_MINUS_LAST = r"^[0-9][0-9.,' ]*[-−]$"
_DAY_2009, _DAY_2031 = 40_000, 48_000
"""As a spreadsheet counts the days."""
_WAYS_OUT = "Mend it, or list the column in data.categories or data.ignore-columns"
_IGNORE = "List it in data.ignore-columns"
Place = Callable[[str, int], str]
_LIKE_A_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}"
    r"|\d\d?[- ]\pL{3,9}[- ](\d\d){1,2}|\pL{3,9} \d\d?,? \d{4})([ T]\d\d?:.*)?$"
)
_DATE_FORMATS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%b-%d-%Y")
_YEAR, _START = 365.25 * 86400, 946_684_800
_SPACES = "'’ \u00a0\u202f"
_MARKS = {"point": (".", ","), "comma": (",", ".")}
"""By style, the decimal mark and the thousands mark."""
_OTHER = {"point": "comma", "comma": "point"}


def missing_spellings(data: DataSettings) -> list[str]:
    """Return the texts, in lower case, that mean that a cell is missing."""
    values = {word.casefold() for word in data.not_missing} - {""}
    words = [*_MISSING.split("|"), *(word.casefold() for word in data.missing)]
    return [word for word in words if word not in values]


def _share(mask: Cells) -> float:
    return float(pc.mean(pc.cast(mask, pa.int8())).as_py() or 0)


def _fits(cells: Cells, style: str) -> Cells:
    decimal, thousands = _MARKS[style]
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+"
    digits = rf"(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    pattern = rf"^[-+−]?(?:{digits})(?:[eE][-+]?[0-9]+)?$"
    return pc.fill_null(pc.match_substring_regex(cells, pattern), True)


def floats(cells: Cells) -> Array:
    """Convert numbers, or texts that Arrow can parse as numbers, to float32."""
    with np.errstate(over="ignore"):
        return np.asarray(pc.cast(cells, pa.float64(), safe=False)).astype(np.float32)


def plain_numbers(cells: Cells) -> tuple[Array, str] | None:
    """Read a column of numbers that have no thousands marks, or return None.

    The result also names the decimal mark that was seen: "point", "comma", or "" for none.
    """
    with suppress(pa.ArrowInvalid):
        point, comma = any_cell_contains(cells, b"."), any_cell_contains(cells, b",")
        if len(cells) > 1000:  # Arrow is slow to fail at length.
            floats(pc.replace_substring(cells[:1000], ",", "."))
        if not comma:
            return floats(cells), "point" if point else ""
        if not point:
            return floats(pc.replace_substring(cells, ",", ".")), "comma"
    return None


def non_numbers(cells: Cells) -> Array:
    """Return the rows whose cells are numbers neither with a decimal point nor with a comma."""
    return where(pc.invert(pc.or_(_fits(cells, "point"), _fits(cells, "comma"))))


@dataclass
class NumberFormat:
    """Tracks a file's decimal mark: the one in `data.decimal`, or the one that its cells prove."""

    name: str | None
    usual: str | None
    """Where nothing is proved, this settles cells that hold only its own mark, such as 1.234."""
    proof: str = "data.decimal"
    doubts: list[str] = field(default_factory=list)

    def learn_from(
        self, cells: Cells, plain: str | None, place: Callable[[int], str]
    ) -> Iterator[str]:
        """Learn the decimal mark from a column, and yield a fault for a cell that has the other.

        `plain` is the mark that `plain_numbers` found in the column, if it could read it.
        """
        if plain == "" or (plain and plain == self.name):
            return
        if plain and self.name is None and not pc.all(_fits(cells[:1000], _OTHER[plain])).as_py():
            cells = cells[:1000]
        fits = {style: _fits(cells, style) for style in _MARKS}
        proving = {s: where(pc.and_not(fits[s], fits[other])) for s, other in _OTHER.items()}
        for row, style in sorted((int(rows[0]), s) for s, rows in proving.items() if len(rows)):
            cell = quoted_data(cells[row].as_py(), "the number")
            if self.name is None:
                self.name, self.proof = style, f"{cell} at {place(row)}"
            elif self.name != style:
                yield (
                    f"{place(row)}: {cell} has a decimal {style}, but {self.proof} has a decimal "
                    f"{self.name}. Use one style in the file."
                )
        marked = "[,]" if self.usual == "point" else "[,.]"
        if self.name is None and len(
            rows := where(pc.match_substring_regex(cells, marked).fill_null(False))
        ):
            cell = quoted_data(cells[int(rows[0])].as_py(), "the number")
            self.doubts.append(
                f"{place(int(rows[0]))}: {cell} could have a "
                'decimal mark or a thousands mark. Set data.decimal to "point" or "comma".'
            )

    def read(self, cells: Cells) -> Array:
        """Read a column's numbers with the file's decimal and thousands marks."""
        decimal, thousands = _MARKS[self.name or "point"]
        bare = pc.replace_substring_regex(cells, f"[+{thousands}{_SPACES}]", "")
        return floats(pc.replace_substring(pc.replace_substring(bare, decimal, "."), "−", "-"))


def _years(cells: Cells, form: str) -> Array:
    times = pc.strptime(cells, form, "s", error_is_null=True).to_numpy(zero_copy_only=False)
    years = (times - np.datetime64(_START, "s")) / np.timedelta64(1, "s") / _YEAR
    return np.where(years > -1000, years, np.nan).astype(np.float32)  # %Y takes "24" too.


def _readings(cells: Cells, form: str | None) -> list[Array]:
    """Read dates in each way that they may be meant, as years since 2000 without the time of day.

    `form` is a strptime format. A year of two digits can be read only with one.
    """
    days = pc.replace_substring_regex(cells, r"[ T]\d\d?:.*$", "")
    dotted = pc.any(pc.match_substring(days, ".")).as_py()  # Nobody puts the month first there.
    dashed = pc.replace_substring_regex(days, r"[/., ]+", "-")
    readings = [_years(dashed, f) for f in _DATE_FORMATS if not (dotted and f.startswith("%m"))]
    if form:  # Another site, or a Parquet file, may have ISO dates, which leave no doubt.
        own = _years(cells if "%H" in form else days, form)
        readings = [np.where(np.isnan(own), readings[0], own)]
    return readings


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
        places = (self._place(name, int(row)) for row in rows[:_LINES_SHOWN])
        self.faults += [f"{place}: {problem}{more}." for place in places]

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
        odd_numbers = _WITH_UNIT + f"|{_MINUS_LAST}" * self._data.rules.knows_trailing_minus
        for some in (first, pc.unique(first)):
            with_units = _share(pc.match_substring_regex(some, odd_numbers))
            if with_units >= 0.5 or len(non_numbers(some)) < len(some) / 2:
                return "number"
        return "category"

    def _categories(self, name: str, cells: Cells, forced: bool) -> tuple[Array, Kind, int]:
        listed = pc.dictionary_encode(cells)
        places = listed.indices.to_numpy()
        is_word = np.asarray(self._with_gaps(listed.dictionary).is_valid())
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
        loose = {category_code(unicodedata.normalize("NFKC", word).rstrip(".")) for word in words}
        if len({*map(category_code, words)}) > len(loose):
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

    def _read_column(self, name: str, cells: Cells, forced: bool) -> tuple[Any, Kind, int]:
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
        is_within = len(distinct) >= 10 and _DAY_2009 < distinct[0] < distinct[-1] < _DAY_2031
        if is_within and not (distinct % 1).any():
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
        listed = pc.dictionary_encode(cells)
        places, days = listed.indices.to_numpy(), self._with_gaps(listed.dictionary)
        readings, known = _readings(days, self._data.date_format), np.asarray(days.is_valid())
        failures = [np.flatnonzero(np.isnan(reading) & known) for reading in readings]
        bad, problem = (
            min(failures, key=len),
            "it is no date that can be read. Mend it, or set data.date-format",
        )
        if fitting := [r for r, rows in zip(readings, failures, strict=True) if not len(rows)]:
            bad = np.flatnonzero((fitting[0] != fitting[-1]) & known)
            problem = 'is the day or the month first? Set data.date-format, as in "%d/%m/%Y"'
        self._report(name, np.flatnonzero(np.isin(places, bad[:1]))[:1], problem)
        return (fitting or readings)[0][places]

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
                if kind != "category" and any(is_kind(cells.type) for is_kind in NUMBER_TYPES):
                    found[name] = floats(cells), "number", 0
                else:
                    found[name] = self._read_column(name, as_text(cells), kind == "category")
                if found[name][1] == "number" and isinstance(found[name][0], np.ndarray):
                    self._warn_of_rounding(name, cells, found[name][0])
            except pa.ArrowException:
                self._report(name, [0], f"{cells.type} cannot be read. {_IGNORE}")
        if self._style.name is None:
            self.faults += self._style.doubts[:1]
        if self.faults:
            return np.zeros((0, 0), np.float32), []
        result, facts = [], []
        for name, (cells, kind, distinct) in found.items():
            own = cells if isinstance(cells, np.ndarray) else self._style.read(cells)
            result.append(own)
            self._report(name, np.flatnonzero(np.isinf(own)), "the number is too large for 32 bits")
            gaps = np.isnan(own) | np.isin(own, self._missing if kind == "number" else [])
            own[gaps] = np.nan  # One pattern of bits, since rows are known by their bytes.
            if kind == "number":
                self._warn_of_serial_dates(name, own[:_PROBES])
            known = 1 - float(gaps.mean())
            kind = kind if known or name in forced else "empty"
            facts.append(Column(kind=kind, known=known, distinct=distinct))
        return np.ascontiguousarray(np.stack(result).T), facts
