"""Read whom the operator names: in `--person`, or in a table of requests."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from clients.common.errors import InputError, quoted, raise_all
from clients.data.sample_lists import ROUNDED_ID
from clients.data.tables.formats import format_of
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import EVERY_SITE
from clients.protocol.people import MOST_ID_BYTES
from fugas_app.settings.name_checks import require_clients, spelt_as_in

MOST_PEOPLE = 10_000
People = str | os.PathLike[str] | Mapping[Any, Any] | Iterable[Any]


class NamedPerson(NamedTuple):
    """One request as the operator gave it. Its id goes into no file and no message."""

    id: str
    site: str = EVERY_SITE
    reference: str | None = None
    place: str = ""
    """Where in a file it stands."""

    def spellings(self) -> tuple[str, str]:
        """Give the two ways in which `--confirm-absent` may name the person."""
        return self.id.strip(), f"{self.site}={self.id}".strip()

    def title(self) -> str:
        """Name the request for an error on the operator's terminal."""
        name = f"{self.site}={self.id}" if self.site else self.id
        return f"{self.place} ({quoted(name)})" if self.place else f"person {quoted(name)}"


def _from_flag(entry: str) -> NamedPerson:
    """Read `SITE=ID` or `ID`. An id that has a "=" of its own needs one before it, too."""
    site, sign, person = entry.partition("=")
    return NamedPerson(person, site) if sign else NamedPerson(entry)


def _from_row(row: Mapping[str, object], place: str = "") -> NamedPerson:
    """Read a row that has an id, and may have a site and a reference."""
    person, site, reference = (
        str("" if row.get(k) is None else row[k]).strip() for k in ("id", "site", "reference")
    )
    return NamedPerson(person, site, reference or None, place)


def _from_file(path: Path) -> list[NamedPerson]:
    """Read a table with the columns id and reference, and maybe site. Others are passed over."""
    # Late, since they import Arrow.
    from clients.data.tables.origin import read_table_file
    from clients.data.tables.table_file import NoLabelColumnError, as_text, is_flat

    try:
        table = read_table_file(path, DataSettings(label_column="id"))
    except NoLabelColumnError:
        raise InputError(f"{path} needs a header with the columns id and reference.") from None
    raise_all(table.faults)
    if not 0 < len(table.lines) <= MOST_PEOPLE:
        raise InputError(f"{path} must list from 1 to {MOST_PEOPLE:,} people below its header.")
    names = [name for name in ("id", "reference", "site") if name != "site" or name in table.header]
    for name in names:
        if table.header.count(name) != 1 or not is_flat(table.column(name)):
            raise InputError(
                f"{path} needs one column {quoted(name)}, with one value in each cell."
            )
    if "" in table.header[1:] and any(
        any(as_text(c).to_pylist())
        for n, c in list(zip(table.header, table.columns, strict=True))[1:]
        if not n
    ):
        raise InputError(
            f"{path} has cells under no column name. Quote a text that holds the separator."
        )
    rows = zip(*(as_text(table.column(name)).to_pylist() for name in names), strict=True)
    return [
        _from_row(dict(zip(names, cells, strict=True)), f"{path}, {table.unit} {line}")
        for line, cells in zip(table.lines, rows, strict=True)
    ]


def named_in(people: People, reference: str | None) -> list[NamedPerson]:
    """Read a file's path, or entries that are flags' texts or rows, or ids by site."""
    if isinstance(people, os.PathLike) or (isinstance(people, str) and format_of(Path(people))):
        named = _from_file(Path(people))
    elif isinstance(people, Mapping):
        pairs = (
            (s, ids if isinstance(ids, list | tuple | set) else [ids]) for s, ids in people.items()
        )
        named = [NamedPerson(str(person), str(site)) for site, ids in pairs for person in ids]
    else:
        entries = [people] if isinstance(people, str) else people
        named = [_from_row(e) if isinstance(e, Mapping) else _from_flag(str(e)) for e in entries]
    return [person._replace(reference=person.reference or reference or None) for person in named]


def tidied(person: NamedPerson, sites: Collection[str], shared_ids: bool) -> NamedPerson:
    """Spell the site as the run does, or refuse a request that cannot be meant."""
    person = person._replace(id=person.id.strip(), site=spelt_as_in(person.site.strip(), sites))
    if (
        not person.id
        or len(person.id.encode(errors="replace")) > MOST_ID_BYTES
        or "\0" in person.id
    ):
        raise InputError(f"an id must be text of 1 to {MOST_ID_BYTES} bytes.")
    if ROUNDED_ID.fullmatch(person.id):
        raise InputError("a spreadsheet has rounded this id. Write it with all its digits.")
    if person.site:
        require_clients([person.site], list(sites), keep_one=False)
    elif not shared_ids:
        raise InputError(
            "two sites may use one id for different people. Name the site, as in north=P-17. If "
            "an id means the same person at every site, add --set data.shared-ids=true."
        )
    return person
