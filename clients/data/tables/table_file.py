"""A table's header and cells, in the one form that the readers of all formats return."""

import bz2
import codecs
import gzip
import lzma
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import InputError, may_quote_data, quoted, quoted_list
from clients.common.text import EncodingError, decoded, read_bytes
from clients.data.samples import Array
from clients.data.tables.formats import SEVERAL_LABELS, column_name, is_compressed, roles
from clients.protocol.data_settings import DataSettings

MOST_BYTES = 256 << 20
MOST_CELLS = 250_000_000
HEADER_WITHIN = 50
ID_COLUMN = "id"
"""The column that is the id if `data.id-column` is not set."""
UNNAMED = (
    "a cell lies under no column name. Name it, or quote a value that holds the separator. If "
    "each row begins with its name, begin the header with a separator."
)
_SET_ENCODING = (
    'Mend the line, or name the file\'s encoding in data.encoding, such as "cp1252", "gbk" or '
    '"utf-16-le".'
)
Cells = Any
"""One column, as an Arrow array. From a CSV file it is text, and trimmed."""


class NoLabelColumnError(InputError):
    """A table has no label column. A test file may lack it on purpose."""


@dataclass(frozen=True)
class TableFile:
    """The header and the cells of a table, before any cell is given a meaning."""

    titles: list[str]
    """The columns' names as the file spells them."""
    header_line: int
    columns: list[Cells]
    lines: Array
    """For each row, the number by which a user finds it in the file."""
    unit: str = "line"
    """What those numbers count: "line" or "row"."""
    point_is_usual: bool = True
    """Whether 1.234 can be taken to have a decimal point, with no other sign."""
    index: tuple[str, ...] = ()
    """The columns that pandas saved as its named index."""
    goes_by_place: bool = False
    """Whether no column is the id, since the run began in a release that did not look for one."""
    faults: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    @cached_property
    def header(self) -> list[str]:
        """The columns' names as `column_name` spells them."""
        return [column_name(title) for title in self.titles]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in reversed(list(enumerate(self.header)))}

    def column(self, name: str) -> Cells:
        """Return the cells of the column with this name, however it is spelt."""
        return self.columns[self._places[column_name(name)]]

    def at(self, row: int | np.integer) -> str:
        """Name a row as a user finds it, such as "line 7"."""
        return f"{self.unit} {self.lines[row]}"

    def only(self, rows: Array) -> "TableFile":
        """Return the table of these rows."""
        columns = [column.take(rows) for column in self.columns]
        return replace(self, columns=columns, lines=self.lines[rows])

    @property
    def has_unnamed_index(self) -> bool:
        """Whether the first column is the row index that pandas and R write without a name."""
        if column_name(self.titles[0]) or not is_flat(self.columns[0]):
            return False
        return bool(pc.all(pc.not_equal(as_text(self.columns[0]), "")).as_py())

    def id_column(self, data: DataSettings) -> str | None:
        """Return the column that the user or the file declares to be the id, if there is one."""
        if self.goes_by_place:
            return None
        others = {column_name(name or "") for name in (data.target_column, data.client_column)}
        name = column_name(data.id_column or ID_COLUMN)
        if name in self.header:
            return None if name in others else name
        if data.id_column or len(self.index) != 1:
            return None
        others = {*map(column_name, (*(name for _, name in roles(data)), *data.categories))}
        (name,) = self.index
        return None if name in others or pa.types.is_temporal(self.column(name).type) else name

    def names_column(self, data: DataSettings) -> str | None:
        """Return the id column, or "" for the unnamed index, or None if rows go by their lines."""
        if name := self.id_column(data):
            return name
        if self.goes_by_place or column_name(data.id_column or ID_COLUMN) in self.header:
            return None
        return "" if self.has_unnamed_index else None

    def other_columns(self, data: DataSettings) -> list[str]:
        """List the columns that are not the id, the label, the text or the client."""
        taken = {"", self.id_column(data), *(column_name(name) for _, name in roles(data))}
        return [name for name in dict.fromkeys(self.header) if name not in taken]


class EarlyRow(NamedTuple):
    """One of a file's first rows, as it reads with one separator."""

    separator: str
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many of the cells are not blank."""
        return sum(map(bool, map(str.strip, self.cells)))


def where(mask: Cells) -> Array:
    """Return the rows at which an Arrow mask is true."""
    return np.flatnonzero(np.asarray(mask))


def any_cell_contains(cells: Cells, mark: bytes) -> bool:
    """Search a column of text as one piece, which is much quicker than cell by cell."""
    return mark in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()


def is_flat(cells: Cells) -> bool:
    """Tell whether each cell holds one value, and not a list or an object."""
    return not pa.types.is_nested(cells.type)


def first_cells_as_text(cells: Cells) -> Cells:
    """Return a column's first cells as one array of text, which is empty if they have none."""
    try:
        return pa.array(as_text(cells[:2000]).to_pylist(), pa.string())
    except pa.ArrowException:
        return pa.array([], pa.string())


def as_text(cells: Cells) -> Cells:
    """Convert a column of any flat type to text, with an empty text for a missing cell."""
    return pc.fill_null(pc.cast(cells, pa.string()), "")


def _only_member(path: Path) -> IO[bytes]:
    archive = ZipFile(path)
    names = [name for name in archive.namelist() if not re.match(r"__MACOSX/|.*/$", name)]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files, and must hold one")
    return archive.open(names[0])


def _unpacked(path: Path) -> bytes:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    content = bytearray()
    try:  # pandas would unpack all of a ZIP file at once, whatever its size.
        with openers.get(path.suffix.lower(), _only_member)(path) as opened:
            while len(content) <= MOST_BYTES and (piece := opened.read(1 << 20)):
                content += piece
    except Exception as error:  # Each kind of compression has errors of its own.
        raise InputError(f"cannot unpack {path} ({error}). Copy it again, or unpack it.") from None
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MOST_BYTES >> 20} MiB.")
    return bytes(content)


class TableText(NamedTuple):
    """The text of a table's file."""

    text: str
    cautions: list[str]
    is_guessed: bool
    """Whether a stored run read it as Windows-1252, only because it is not Unicode."""


def read_table_text(path: Path, data: DataSettings) -> TableText:
    """Read the text of a file, which may be compressed. A language model's is not normalised."""
    content = _unpacked(path) if is_compressed(path) else read_bytes(path, MOST_BYTES)
    cautions = []
    try:
        text = decoded(content, path, data.encoding, _SET_ENCODING)
    except EncodingError as error:
        if data.encoding or data.rules.refuses_other_encodings:
            raise
        text = decoded(content.removeprefix(codecs.BOM_UTF8), path, "cp1252", _SET_ENCODING)
        refusal = str(error).replace(str(path), path.name)
        cautions = [f"{refusal} This run reads it as Windows-1252."]
    text = text if data.verbatim_columns else unicodedata.normalize("NFC", text)
    return TableText(text, cautions, is_guessed=bool(cautions))


def is_verbatim(title: str, data: DataSettings) -> bool:
    """Tell whether a column's cells are a language model's, which must stay as written."""
    return column_name(title) in map(column_name, data.verbatim_columns)


def _lacking(titles: Sequence[str] | None, data: DataSettings) -> str:
    """Without the label's name among them, what looks like a header may be a person's row."""
    found = f"found {quoted_list(titles or (), 8)}"
    found = found if may_quote_data() else "fugas inspect at the site shows what it has"
    found = "" if titles is None else f" ({found})"
    several = SEVERAL_LABELS if "," in data.label_column else ""
    return f"{quoted(column_name(data.target_column))}{found}. Set {data.target_key}.{several}"


def require_label_column(path: Path, titles: Sequence[str], data: DataSettings) -> None:
    """Refuse a table whose format names its columns, if none of them is the label."""
    if column_name(data.target_column) not in (header := list(map(column_name, titles))):
        raise NoLabelColumnError(f"{path} has no column {_lacking(header, data)}")


def find_header(path: Path, early: Sequence[EarlyRow], data: DataSettings) -> EarlyRow:
    """Return the widest early row that names the label column, or `data.columns` as line 0."""
    label = column_name(data.target_column)
    widest = max(early, key=lambda row: row.filled, default=EarlyRow(",", 0, []))
    if data.columns:
        if label not in map(column_name, data.columns):
            raise InputError(f"data.columns lacks the column {_lacking(None, data)}")
        if early and not widest.filled <= len(data.columns) <= len(widest.cells):
            raise InputError(
                f"{path}, line {widest.line}: {len(widest.cells)} cells, and data.columns has "
                f"{len(data.columns)} names."
            )
        return EarlyRow(widest.separator, 0, list(data.columns))
    likely = (row for row in early if label in column_name(" ".join(row.cells)))
    if fitting := [row for row in likely if label in map(column_name, row.cells)]:
        return max(fitting, key=lambda row: row.filled)
    shape = widest.separator, len(widest.cells)
    titles = next((row.cells for row in early if (row.separator, len(row.cells)) == shape), [])
    is_data = any(re.match(r"[-+.]?\d", cell) for cell in titles)
    raise NoLabelColumnError(
        f"{path}: none of the first {HEADER_WITHIN} lines names a column "
        f"{_lacking(None if is_data else titles, data)} With no header, set data.columns."
    )


def blank_or_header_rows(columns: Sequence[Cells], titles: Sequence[str]) -> list[int]:
    """Find the rows that are blank, or that repeat the header as joined exports do."""
    header = list(map(column_name, titles))
    blank = where(pc.equal(pc.binary_length(columns[0]), 0))
    for column in columns[1:]:
        blank = blank[where(pc.equal(column.take(blank), ""))] if len(blank) else blank
    key = next(place for place, name in enumerate(header) if name)
    alike = where(pc.starts_with(pc.utf8_lower(columns[key]), header[key].split()[0]))
    for column, name in zip(columns, header, strict=False):
        cells = column.take(alike).to_pylist() if len(alike) else []
        alike = alike[np.array([column_name(cell) == name for cell in cells], bool)]
    return [*blank.tolist(), *alike.tolist()]
