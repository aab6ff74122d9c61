"""The names of tables' files and columns. This module is light: it does not import Arrow.

A table may lie in shards, such as train-00000-of-00002.parquet and its sibling. A path with a star
in its name, such as train-*.parquet, stands for all of them.
"""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from clients.common.errors import InputError, natural_order
from clients.protocol.data_settings import DataSettings
from clients.protocol.problems import LANGUAGE

Format = Literal["text", "parquet", "excel", "json"]

SEVERAL_LABELS = " For several labels, give a torch Dataset as data.name, with a task of your own."
_SEVERAL_TEXTS = ' A conversation needs task=language, and a "role" and a "content" in each turn.'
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
_NUMBERED = re.compile(
    r"(?P<prefix>(?P<table>.+?)[-_.])(\d+-of-(?P<count>\d+)(-[0-9a-f]+)?|(part[-_]?)?\d+)"
    r"(?P<suffix>(\.[a-z]\w*)+)",
    re.IGNORECASE,
)


def is_compressed(path: Path) -> bool:
    """Tell by its last suffix whether a file is compressed."""
    return path.suffix.lower() in (".gz", ".bz2", ".xz", ".zip")


def uncompressed(path: Path) -> Path:
    """Return the path without the suffix of its compression: "a.csv" for "a.csv.gz"."""
    return path.with_suffix("") if is_compressed(path) else path


def format_of(path: Path) -> Format | None:
    """Return the format in which the file is read as a table, or None if it is no table."""
    found = _FORMATS.get(uncompressed(path).suffix.lower())
    return None if is_compressed(path) and found in ("parquet", "excel") else found


def settings_not_for(path: Path, data: DataSettings) -> list[str]:
    """List the settings that are given, but mean nothing in the format of this file."""
    keys = ("encoding", "separator", "quoting", "columns")
    idle: dict[object, tuple[str, ...]] = {"parquet": keys, "excel": keys[:3], "json": keys[1:]}
    return [f"data.{key}" for key in idle.get(format_of(path), ()) if getattr(data, key)]


def roles(data: DataSettings) -> list[tuple[str, str]]:
    """List the columns that the settings give a role, each as its role and its name."""
    found = [("label", None if data.task == LANGUAGE else data.label_column)]
    found += [("prompt", name) for name in data.prompt_columns]
    found += [("text", data.text_column), ("client", data.client_column)]
    return [(role, name) for role, name in found if name]


def several_values(role: str) -> str:
    """End a refusal of a column with this role, whose cells hold several values each."""
    ways = {"label": SEVERAL_LABELS, "text": _SEVERAL_TEXTS}
    return (
        f"are lists or objects, and a sample can have only one {role}. Keep one value per cell, "
        f"or change data.{role}-column.{ways.get(role, '')}"
    )


def column_name(cell: str) -> str:
    """Spell a column's name in one way, whatever its case, spaces and underscores."""
    return " ".join(unicodedata.normalize("NFC", cell).casefold().replace("_", " ").split())


def is_named_like_an_id(title: str) -> bool:
    """Tell whether a title is one such as "MemberId" or "uuid". That never makes it the id."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).replace("#", " no")
    return bool(_LIKE_AN_ID.search(" ".join(re.findall(r"[^\W_]+", spaced.casefold()))))


def states_its_count(file: Path) -> bool:
    """Tell whether a file's name says that it is one of so many, as in "-00000-of-00002"."""
    found = _NUMBERED.fullmatch(file.name)
    return bool(found and found["count"])


def grouped(files: Iterable[Path]) -> dict[Path, str]:
    """Return one path for each group of numbered files, with the name that they share."""
    groups: dict[tuple[Path, str], list[Path]] = {}
    for file in files:
        if found := _NUMBERED.fullmatch(file.name):
            starred = file.with_name(f"{found['prefix']}*{found['suffix']}")
            groups.setdefault((starred, found["table"]), []).append(file)
    return {
        own[0] if len(own) == 1 and not states_its_count(own[0]) else starred: table
        for (starred, table), own in groups.items()
    }


def shard_files(path: Path) -> list[Path]:
    """List in order the files for which a path stands, and refuse an incomplete set."""
    if "*" not in path.name or path.exists():
        return [path]
    prefix, _, suffix = path.name.rpartition("*")

    def belongs(name: str) -> bool:
        if not prefix:
            return name.endswith(suffix) and not name.startswith((".", "_"))
        found = _NUMBERED.fullmatch(name)
        return found is not None and (found["prefix"], found["suffix"]) == (prefix, suffix)

    names = sorted(filter(belongs, (f.name for f in path.parent.iterdir())), key=natural_order)
    stated = {int(m["count"]) for m in map(_NUMBERED.fullmatch, names) if m and m["count"]}
    if stated - {len(names)}:
        raise InputError(
            f"{path}: the files' names speak of {max(stated - {len(names)})} shards, and there are "
            f"{len(names)}. Copy the whole set again, and nothing else."
        )
    return [path.with_name(name) for name in names]
