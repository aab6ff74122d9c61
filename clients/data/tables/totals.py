"""Find the rows that a spreadsheet's user added to sum up the others, which are no samples."""

import re

import numpy as np
import pyarrow.compute as pc

from clients.data.samples import Array
from clients.data.tables.formats import column_name
from clients.data.tables.table_file import TableFile, as_text, where
from clients.protocol.data_settings import DataSettings

_WORDS = (
    r"((grand|sub|overall|column)[- ]?)?(totals?|sum|average|avg|mean|median|\w*summe|gesamt\w*"
    r"|totale|totaal|итого|合计|合計|总计)"
)
_TOTAL = rf"(?i)^{_WORDS}( général| general| \d{{4}}| ?\(.*\))?[:.]?$"
_HINT = rf"(?i)(^|\PL)({_WORDS}|all|overall|ergebnis|result)($|\PL)"
_FEWEST_SUMMED = 10


def _at_an_end(count: int) -> set[int]:
    return {0, *range(count)[-3:]}


def named_totals(table: TableFile, data: DataSettings) -> set[int]:
    """Find a word such as "Total" among the ids, or once as the first cell of a row at an end."""
    found, count, ids = set(), len(table.lines), table.names_column(data)
    if ids is not None:
        found = {*where(pc.match_substring_regex(as_text(table.column(ids)), _TOTAL))}
    said = (data.target_column, data.text_column, *data.prompt_columns, *data.categories)
    exempt = {column_name(name or "") for name in said}
    for row in _at_an_end(count) if count > 3 else ():
        filled = (n for n, own in enumerate(table.columns) if own[row].as_py() not in ("", None))
        cells = table.columns[place := next(filled, 0)]
        is_named = table.header[place] not in exempt and re.match(_TOTAL, str(cells[row].as_py()))
        if is_named and pc.sum(pc.equal(cells, cells[row])).as_py() == 1:
            found.add(row)
    return found


def hinted_rows(table: TableFile, data: DataSettings) -> Array:
    """Find the rows in whose first cells stands a word such as "Total", as in "North Total"."""
    hinted = np.zeros(len(table.lines), bool)
    for name, cells in zip(table.header[:3], table.columns, strict=False):
        if str(cells.type).endswith("string") and name != column_name(data.text_column or ""):
            hinted[where(pc.match_substring_regex(as_text(cells), _HINT))] = True
    return np.flatnonzero(hinted)


def hinted_totals(numbers: Array, hinted: Array) -> set[int]:
    """Return the `hinted` rows if half of them sum up their group, or all rows, to one percent."""
    if not len(hinted):
        return set()
    own, others = np.nan_to_num(numbers[hinted]), np.nan_to_num(numbers)
    others[hinted] = 0
    sums, parts = (np.add.reduceat(x, np.r_[0, hinted], dtype=float) for x in (others, others != 0))
    groups = (sums[:-1], parts[:-1]), (sums[1:], parts[1:]), (sums.sum(0), parts.sum(0))
    fits = [(np.isclose(own, total, 0.01, 0) & (n > 1) & (own != 0)).sum(1) for total, n in groups]
    are_sums = 2 * np.max(fits, axis=0) >= np.count_nonzero(own, axis=1).clip(1)
    return {*hinted} if are_sums.mean() >= 0.5 else set()


def summed_totals(numbers: Array) -> set[int]:
    """Find a row at an end in which most numbers are sums of many others, whatever its name."""
    found, least = set(), max(len(numbers) / 2, _FEWEST_SUMMED)
    total = np.asarray(np.nansum(numbers, axis=0, dtype=np.float64))
    for row in _at_an_end(len(numbers)):
        own = numbers[row].astype(np.float64)
        is_sum = np.isclose(2 * own, total, rtol=1e-5, atol=0)
        if 2 * is_sum.sum() <= np.isfinite(own).sum():
            continue
        # A column that is mostly 0, has both signs, or has two outliers, can do that by chance.
        for column, value in zip(numbers[:, is_sum].T, own[is_sum], strict=True):
            is_spread = np.sum(column > 0) > least and np.sum(column > value / 2) == 1
            if is_spread and not np.any(column < 0):
                found.add(row)
    return found
