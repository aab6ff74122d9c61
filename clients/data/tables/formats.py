"""The names of tables' files and columns. This module is light: it does not import Arrow."""

import re
from pathlib import Path
from typing import Literal

Format = Literal["text", "parquet", "excel", "json"]

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zip")
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".data", ".txt"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}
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


def is_compressed(path: Path) -> bool:
    """Tell by its last suffix whether a file is compressed."""
    return path.suffix.lower() in COMPRESSIONS


def uncompressed(path: Path) -> Path:
    """Return the path without the suffix of its compression: "a.csv" for "a.csv.gz"."""
    return path.with_suffix("") if is_compressed(path) else path


def format_of(path: Path) -> Format | None:
    """Return the format in which the file is read as a table, or None if it is no table."""
    found = _FORMATS.get(uncompressed(path).suffix.lower())
    return None if is_compressed(path) and found in ("parquet", "excel") else found


def column_name(cell: str) -> str:
    """Spell a column's name in one way, whatever its case, spaces and underscores."""
    return " ".join(cell.casefold().replace("_", " ").split())


def is_named_like_an_id(title: str) -> bool:
    """Tell whether a title is one such as "MemberId" or "uuid". That never makes it the id."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).replace("#", " no")
    return bool(_LIKE_AN_ID.search(" ".join(re.findall(r"[^\W_]+", spaced.casefold()))))
