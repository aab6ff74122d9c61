"""Find the rows that a spreadsheet's user added to sum up the others, which are no samples."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.data.samples import Array
from clients.data.tables.formats import column_name
from clients.data.tables.table_file import TableFile, where
from clients.protocol.data_settings import DataSettings

_TOTAL = re.compile(
    r"(?i)^((grand|sub|overall|column)[- ]?)?(totals?|sum|average|avg|mean|median|summe|gesamt\w*"
    r"|totale|totaal|итого|合计|合計|总计)( général| general)?[:.]?$"
)
_FEWEST_SUMMED = 5


def _at_an_end(rows: Array, count: int) -> Array:
    return rows[(rows == 0) | (rows >= count - 3)]


def named_totals(table: TableFile, data: DataSettings) -> set[int]:
    """Find a word such as "Total" among the ids, or once in another column and at its end."""
    exempt = {column_name(name or "") for name in (data.text_column, *data.categories)}
    exempt |= {column_name(name) for name in data.prompt_columns}
    if data.has_classes:
        exempt.add(column_name(data.label_column))
    found, count, ids = set(), len(table.lines), table.names_column(data)
    ends = _at_an_end(np.arange(count), count).tolist() if count > _FEWEST_SUMMED else []
    for name, cells in zip(table.header, table.columns, strict=True):
        if name in exempt or cells.type not in (pa.string(), pa.large_string()):
            continue
        if name == ids:
            found |= {*where(pc.fill_null(pc.match_substring_regex(cells, _TOTAL.pattern), False))}
        else:
            named = (row for row in ends if _TOTAL.match(cells[row].as_py() or ""))
            found |= {row for row in named if pc.sum(pc.equal(cells, cells[row])).as_py() == 1}
    return found


def summed_totals(numbers: Array) -> set[int]:
    """Find a first or last row that holds the sums of the others, whatever it is called."""
    found, total = set(), np.nansum(numbers, axis=0, dtype=np.float64)
    for row in _at_an_end(np.arange(len(numbers)), len(numbers)):
        sums = np.isclose(2 * numbers[row].astype(np.float64), total, rtol=1e-5, atol=0)
        # In a column that is mostly 0, or has both signs, chance could do that.
        least = max(len(numbers) / 2, 2 * _FEWEST_SUMMED)
        if any(
            np.sum(own > 0) > least and not np.any(own < 0)
            for own in numbers[:, sums & np.isfinite(total)].T
        ):
            found.add(row)
    return found
