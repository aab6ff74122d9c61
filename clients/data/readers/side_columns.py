"""Name samples by the ids that a Hugging Face set or an archive keeps beside its inputs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from clients.common.errors import InputError, quoted, suggestion
from clients.data.samples import Samples
from clients.data.tables.formats import column_name
from clients.data.tables.origin import SideColumns
from clients.protocol.run_setup import DataSettings


def with_ids(
    samples: Samples, columns: Mapping[str, Any], source: Path, data: DataSettings
) -> tuple[Samples, SideColumns]:
    """Name the samples as a table with these Arrow `columns` would name its rows."""
    # Late, so that a client of images is spared Arrow's import.
    from clients.data.tables.table_file import TableFile, as_text

    table = TableFile(
        list(columns),
        0,
        list(columns.values()),
        np.arange(len(samples)),
        "row",
        goes_by_place=not data.rules.names_by_side_ids,
    )
    if name := table.id_column(data):
        cells = as_text(table.column(name)).to_pylist()
        names = [cell.strip() for cell in cells]
        samples = replace(samples, names=names, has_ids=True, known_by_name=all(names))
    elif (
        data.id_column
        and column_name(data.id_column) not in table.header
        and not table.goes_by_place
    ):
        raise InputError(
            f"{source} has no column {quoted(data.id_column)} for data.id-column. "
            + suggestion(data.id_column, columns)
        )
    return samples, SideColumns(source, data, table)
