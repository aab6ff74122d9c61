"""Find the column that names a table's rows, and the other columns that could be an id."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from clients.data.sample_lists import ROUNDED_ID
from clients.data.tables.columns import MISSING
from clients.data.tables.formats import column_name
from clients.data.tables.table_file import Cells, TableFile, as_text
from clients.protocol.run_setup import DataSettings

ID_COLUMN = "id"
FEWEST_IDS = 10
_PROBES = 2000
_PERSON = (
    "patient|member|subject|participant|person|user|customer|client|student|employee|donor"
    "|author|owner|respondent|applicant"
)
_RECORD = "record|row|sample|case|study|account|visit|encounter|admission|order|serial|subj|pat"
_LIKE_AN_ID = re.compile(
    r"\b(ids?|uuid|guid|uid|mrn|ssn|identifier)\b"
    rf"|\b({_PERSON}|{_RECORD}) ?(id|no|nr|num|number|key|code|ref|name)$"
    rf"|^({_PERSON}|e ?mail|name|key|no|nr|index|idx|unnamed 0|[peucrs]id|ptid|usubjid)$"
)
_WHOLE_NUMBER = r"^[0-9]+([.,]0*)?$"
_NUMBERED = r"^\pL*[-_ #]?(?P<digits>[0-9]+)(?:[.,]0*)?$"


def _words(title: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).replace("#", " no")
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def is_named_like_an_id(title: str) -> bool:
    """Tell whether a column's title is one such as "MemberId", "Patient No." or "uuid"."""
    return bool(_LIKE_AN_ID.search(_words(title)))


def is_named_like_a_person(title: str) -> bool:
    """Tell whether an id column's title speaks of people, and not of wards or products."""
    return bool(re.search(f"{_PERSON}|mrn|ssn", _words(title)))


def is_flat(cells: Cells) -> bool:
    """Tell whether each cell holds one value, and not a list or an object."""
    return not pa.types.is_nested(cells.type)


def _first_values(cells: Cells) -> Cells:
    try:
        first = as_text(cells[:_PROBES])
    except pa.ArrowException:
        return pa.array([], pa.string())
    first = first.combine_chunks() if isinstance(first, pa.ChunkedArray) else first
    return first.filter(pc.invert(pc.is_in(pc.utf8_lower(first), pa.array(MISSING))))


def has_whole_numbers(cells: Cells) -> bool:
    """Tell whether a column begins with whole numbers, and nothing else."""
    return bool(pc.all(pc.match_substring_regex(_first_values(cells), _WHOLE_NUMBER)).as_py())


def has_fractions(cells: Cells) -> bool:
    """Tell whether any of a column's first cells is a number with decimals, as no id is."""
    first = _first_values(cells)
    return bool(pc.any(pc.match_substring_regex(first, r"^-?[0-9]*[.,][0-9]*[1-9]0*$")).as_py())


def has_values_like_ids(cells: Cells, fewest: int = FEWEST_IDS) -> bool:
    """Tell whether a column has many values, each in one row or in rows that stand together."""
    first = _first_values(cells)
    distinct = len(pc.unique(first))
    return distinct >= fewest and distinct == len(pc.run_end_encode(first).values)


def number_range(cells: Cells) -> tuple[float, float] | None:
    """Return the least and the greatest number of a column of values such as 7 or "K-007"."""
    if not is_flat(cells):
        return None
    if not pc.all(pc.match_substring_regex(_first_values(cells), _NUMBERED)).as_py():
        return None
    digits = pc.extract_regex(pc.unique(as_text(cells)), _NUMBERED).drop_null().field("digits")
    low, high = pc.min_max(pc.cast(digits, pa.float64())).as_py().values()
    return None if low == high else (low, high)


def has_rounded_ids(cells: Cells) -> bool:
    """Tell whether long ids have lost their last digits, to a spreadsheet or to a float's bits."""
    if pa.types.is_floating(cells.type):
        exact = 2.0 ** {16: 11, 32: 24, 64: 53}[cells.type.bit_width]
        return bool(pc.any(pc.greater(pc.cast(cells, pa.float64()), exact)).as_py())
    return bool(pc.any(pc.match_substring_regex(as_text(cells), f"^{ROUNDED_ID}$")).as_py())


def id_column(table: TableFile, data: DataSettings) -> str | None:
    """Return the column that the user or the file declares to be the rows' id, if there is one."""
    if table.goes_by_place:
        return None
    header = table.header
    others = {column_name(name or "") for name in (data.target_column, data.client_column)}
    name = column_name(data.id_column or ID_COLUMN)
    if name in header:
        return None if name in others else name
    if data.id_column or len(table.index) != 1:
        return None
    others |= {column_name(name or "") for name in (data.text_column, data.prompt_column)}
    others |= set(map(column_name, data.categories))
    name = table.index[0]
    is_time = pa.types.is_temporal(table.columns[header.index(name)].type)
    return None if is_time or name in others else name


def has_unnamed_index(table: TableFile) -> bool:
    """Tell whether the first column is the row index that pandas and R write without a name."""
    if column_name(table.titles[0]) or not is_flat(table.columns[0]):
        return False
    return bool(pc.all(pc.not_equal(as_text(table.columns[0]), "")).as_py())


def names_place(table: TableFile, data: DataSettings) -> int | None:
    """Return the place of the column that names the rows, or None if they go by their lines."""
    if name := id_column(table, data):
        return table.header.index(name)
    is_taken = column_name(data.id_column or ID_COLUMN) in table.header
    return 0 if has_unnamed_index(table) and not (is_taken or table.goes_by_place) else None


def other_columns(table: TableFile, data: DataSettings) -> dict[str, int]:
    """Return the place of each column that is not the id, the label, the text or the client."""
    roles = [data.target_column, data.text_column, data.prompt_column, data.client_column]
    roles += [id_column(table, data), ""]
    taken = {column_name(name or "") for name in roles}
    return {name: place for place, name in enumerate(table.header) if name not in taken}


def _has_id_inside(cells: Cells) -> bool:
    """Tell whether the cells are objects such as {"id": 7}."""
    return pa.types.is_struct(cells.type) and any(is_named_like_an_id(f.name) for f in cells.type)


def named_like_ids(table: TableFile, data: DataSettings) -> list[str]:
    """Return the other columns whose titles, keys or place in pandas' index suggest an id."""
    return [
        name
        for name, place in other_columns(table, data).items()
        if is_named_like_an_id(table.titles[place])
        or _has_id_inside(table.columns[place])
        or (name in table.index and not pa.types.is_temporal(table.columns[place].type))
    ]


def numbered_like_ids(table: TableFile, data: DataSettings) -> list[str]:
    """Return the other columns of whole numbers that could be ids, if no column is the id."""
    if id_column(table, data):
        return []
    return [
        name
        for name, place in other_columns(table, data).items()
        if has_values_like_ids(table.columns[place]) and has_whole_numbers(table.columns[place])
    ]
