"""Show a site's samples to whoever sits at the site. Nothing here is ever sent to the server."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from clients.common.errors import quoted, quoted_list
from clients.data.conversations import as_written
from clients.data.samples import Samples
from clients.data.site import Site
from clients.data.tables.formats import is_named_like_an_id, roles
from clients.protocol.data_settings import DataSettings
from clients.protocol.problems import NO_CLASS

if TYPE_CHECKING:
    from clients.data.tables.table_file import TableFile

Row = dict[str, Any]
"""A sample's "place", which a person can look up, and its "cells" by column."""
_MOST_COLUMNS = 12
_MOST_CHARACTERS = 80
_PROBES = 256


def _parts(site: Site) -> list[Samples]:
    return [site.train, site.test] if site.holds_out else [site.train]


def _described(table: "TableFile", data: DataSettings, rows: Sequence[int]) -> list[Row]:
    header, others = table.header, dict.fromkeys(table.other_columns(data))
    named = zip(header, table.titles, strict=True)
    id_like = [name for name, title in named if name in others and is_named_like_an_id(title)]
    used = [name for name in header if name and name not in others]
    order = list(dict.fromkeys([table.names_column(data), *id_like, *used, *others]))
    places = [header.index(name) for name in order if name is not None][:_MOST_COLUMNS]
    columns = {table.titles[place].strip(): table.columns[place] for place in places}
    return [
        {
            "place": table.at(row),
            "cells": {title: as_written(cells[row].as_py()) for title, cells in columns.items()},
        }
        for row in rows
    ]


def rows_as_read(site: Site, rows: Sequence[int]) -> list[Row]:
    """Describe the samples at these source rows."""
    if site.table is not None:
        return _described(site.table.read(), site.table.data, rows)
    found = {}
    for part in _parts(site):
        for place in np.flatnonzero(np.isin(part.rows, rows)).tolist():
            one = part[place : place + 1]
            cells = {"label": one.classes[one.labels[0]]}
            if one.classes == (NO_CLASS,):
                cells = {} if one.targets is None else {"target": str(one.targets[0].tolist())}
            if one.is_text:
                cells |= one.inputs()[0]
            name = quoted(one.sample_names()[0])
            found[int(one.rows[0])] = {"place": f"sample {name}", "cells": cells}
    return [found[row] for row in rows]


def first_rows(site: Site, count: int) -> tuple[list[Row], dict[str, str]]:
    """Describe the first samples, and for a table, say which column plays which role."""
    rows = np.sort(np.concatenate([part.rows for part in _parts(site)]))[:count].tolist()
    if site.table is None:
        return rows_as_read(site, rows), {}
    table, data = site.table.read(), site.table.data
    if (own := table.names_column(data)) is None:
        names = f"none, so rows go by their {table.unit} numbers"
    else:
        names = quoted(own) if own else "the unnamed first column"
    shown = {"id": names}
    for role, name in roles(data):
        role = "target" if role == "label" and not data.has_classes else role
        shown[role] = quoted(data.prompt_column if role == "prompt" else name)
    if unused := set(table.other_columns(data)) - set(site.columns):
        shown["not used"] = quoted_list(unused)
    return _described(table, data, rows), shown


def row_line(row: Row) -> str:
    """Write a described sample as one line of text, with long cells cut short."""
    cells = (
        f"{title or 'index'}={quoted(cell[:_MOST_CHARACTERS])}"
        + ("..." if len(cell) > _MOST_CHARACTERS else "")
        for title, cell in row["cells"].items()
    )
    return f"{row['place']}: {' '.join(cells)}"


def pixel_range(site: Site) -> tuple[float, float] | None:
    """Return the lowest and the highest value in some of the images, or None for other data."""
    if len(site.train.shape) != 3:
        return None
    # Up to 64 million values, since an image may be large.
    count = int(np.clip((64 << 20) // np.prod(site.train.shape), 1, _PROBES))
    some = site.train[:: 1 + len(site.train) // count]
    images = some.inputs()
    return None if images.dtype == object else (images.min().item(), images.max().item())
