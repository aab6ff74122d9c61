"""Find the rows that a spreadsheet's user added to sum up the others, which are no samples."""

import re

import numpy as np
import pyarrow.compute as pc

from clients.data.samples import Array
from clients.data.tables.formats import column_name
from clients.data.tables.table_file import TableFile, as_text, where
from clients.protocol.data_settings import DataSettings

_TOTAL = re.compile(
    r"(?i)^((grand|sub|overall|column)[- ]?)?(totals?|sum|average|avg|mean|median|summe|gesamt\w*"
    r"|totale|totaal|итого|合计|合計|总计)( général| general)?[:.]?$"
)
_FEWEST_SUMMED = 10


def _at_an_end(count: int) -> set[int]:
    return {0, *range(count)[-3:]}


def named_totals(table: TableFile, data: DataSettings) -> set[int]:
    """Find a word such as "Total" among the ids, or once as the first cell of a row at an end."""
    found, count, ids = set(), len(table.lines), table.names_column(data)
    if ids is not None:
        found = {*where(pc.match_substring_regex(as_text(table.column(ids)), _TOTAL.pattern))}
    said = (data.target_column, data.text_column, *data.prompt_columns, *data.categories)
    exempt = {column_name(name or "") for name in said}
    for row in _at_an_end(count) if count > 3 else ():
        filled = (
            n for n, cells in enumerate(table.columns) if cells[row].as_py() not in ("", None)
        )
        cells = table.columns[place := next(filled, 0)]
        is_named = table.header[place] not in exempt and _TOTAL.match(str(cells[row].as_py()))
        if is_named and pc.sum(pc.equal(cells, cells[row])).as_py() == 1:
            found.add(row)
    return found


def summed_totals(numbers: Array) -> set[int]:
    """Find a row at an end in which each number is the sum of many others, whatever its name."""
    found, least = set(), max(len(numbers) / 2, _FEWEST_SUMMED)
    total = np.asarray(np.nansum(numbers, axis=0, dtype=np.float64))
    for row in _at_an_end(len(numbers)):
        own = numbers[row].astype(np.float64)
        has_one = np.isfinite(own)
        if not np.allclose(2 * own[has_one], total[has_one], rtol=1e-5, atol=0):
            continue
        # A column that is mostly 0, has both signs, or has two outliers, can do that by chance.
        for column, value in zip(numbers[:, has_one].T, own[has_one], strict=True):
            is_spread = np.sum(column > 0) > least and np.sum(column > value / 2) == 1
            if is_spread and not np.any(column < 0):
                found.add(row)
    return found
