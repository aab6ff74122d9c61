"""A table that lies in several files, such as train-00000-of-00002.parquet and its sibling.

A path with a star in its name, such as train-*.parquet, stands for all of them.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from clients.common.errors import InputError, natural_order

_NUMBERED = re.compile(
    r"(?P<prefix>(?P<table>.+?)[-_.])(\d+-of-(?P<count>\d+)(-[0-9a-f]+)?|(part[-_]?)?\d+)"
    r"(?P<suffix>(\.[a-z]\w*)+)",
    re.IGNORECASE,
)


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
