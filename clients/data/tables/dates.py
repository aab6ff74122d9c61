"""Read a column of dates as years since 2000, without guessing the order of day and month."""

import numpy as np
import pyarrow.compute as pc

from clients.common.errors import InputError
from clients.data.samples import Array
from clients.data.tables.table_file import Cells

LOOKS = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}"
    r"|\d\d?[- ]\pL{3,9}[- ](\d\d){1,2}|\pL{3,9} \d\d?,? \d{4})([ T]\d\d?:.*)?$"
)
_FORMATS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%b-%d-%Y")
_YEAR, _START = 365.25 * 86400, 946_684_800


class DateError(InputError):
    """The date in row `row` of a column cannot be read, or can be read in two ways."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def _years(cells: Cells, form: str) -> Array:
    times = pc.strptime(cells, form, "s", error_is_null=True).to_numpy(zero_copy_only=False)
    years = (times - np.datetime64(_START, "s")) / np.timedelta64(1, "s") / _YEAR
    return np.where(years > -1000, years, np.nan).astype(np.float32)  # %Y takes "24" too.


def read_dates(cells: Cells, form: str | None) -> Array:
    """Read dates as years since 2000, without the time of day.

    `form` is a strptime format. A year of two digits can be read only with one.
    """
    days = pc.replace_substring_regex(cells, r"[ T]\d\d?:.*$", "")
    known = cells.is_valid().to_numpy(zero_copy_only=False)
    dotted = pc.any(pc.match_substring(days, ".")).as_py()  # Nobody puts the month first there.
    dashed = pc.replace_substring_regex(days, r"[/., ]+", "-")
    readings = [_years(dashed, f) for f in _FORMATS if not (dotted and f.startswith("%m"))]
    if form:  # Another site, or a Parquet file, may have ISO dates, which leave no doubt.
        own = _years(cells if "%H" in form else days, form)
        readings = [np.where(np.isnan(own), readings[0], own)]
    failures = [np.flatnonzero(np.isnan(reading) & known) for reading in readings]
    fitting = [reading for reading, rows in zip(readings, failures, strict=True) if not len(rows)]
    if not fitting:
        raise DateError(
            int(min(failures, key=len)[0]),
            "it is no date that can be read. Mend it, or set data.date-format",
        )
    if len(differing := np.flatnonzero((fitting[0] != fitting[-1]) & known)):
        raise DateError(
            int(differing[0]),
            'is the day or the month first? Set data.date-format, as in "%d/%m/%Y"',
        )
    return fitting[0]
