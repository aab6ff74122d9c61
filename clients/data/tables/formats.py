"""The names of tables' files and columns. This module is light: it does not import Arrow."""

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
