"""Read a table: its labels, its rows' names, and its features or its text."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import (
    InputError,
    natural_order,
    quoted,
    quoted_list,
    raise_all,
    suggestion,
)
from clients.data.samples import TEXT, Array, Samples, label_text, require_distinct, texts
from clients.data.shared_cache import shared_arrays
from clients.data.site import Site
from clients.data.tables.columns import Columns, missing_spellings
from clients.data.tables.feature_encoding import common_column
from clients.data.tables.table_file import (
    UNNAMED,
    Cells,
    TableFile,
    as_text,
    column_name,
    read_csv,
    read_parquet,
    where,
)
from clients.protocol.run_setup import MOST_CLASSES, Column, DataSettings

ID_COLUMN = "id"
_LIKE_AN_ID = (
    r"(^|\W)(id|uuid|mrn)$|^index$|^unnamed: 0$"
    r"|^(record|patient|row|sample|subject|case|user|customer)(id|\W(no|nr|number))$"
)
_OR_LIST = "or list the classes in data.classes."


class Table(NamedTuple):
    """The samples in one table file, with what the server needs to know of its columns."""

    samples: Samples
    columns: tuple[str, ...]
    kinds: tuple[Column, ...]
    unignored: tuple[str, ...]
    cautions: tuple[str, ...]


def _positions(path: Path, sheet: TableFile, id_column: str, faults: list[str]) -> dict[str, int]:
    position: dict[str, int] = {}
    for index, name in enumerate(sheet.header):
        if name:
            if position.setdefault(name, index) != index:
                faults.append(
                    f"{path}, line {sheet.header_line}: two columns are named {quoted(name)}."
                )
            continue
        filled = where(pc.not_equal(as_text(sheet.columns[index]), ""))
        # Pandas and R write their row index as a first column without a name.
        if index == 0 and len(filled) == len(sheet.lines):
            position |= {} if id_column in sheet.header else {id_column: 0}
        else:
            faults += [f"{path}, line {sheet.lines[row]}: {UNNAMED}" for row in filled[:3]]
    return position


def _plain(label: str) -> str:
    return re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", label_text(label))


def _label_faults(label: str, others: dict[str, str], data: DataSettings) -> Iterator[str]:
    """A label that data.classes lists is a class, whatever it looks like."""
    first = others.setdefault(label.casefold().rstrip("."), label)
    if not label:
        yield "the label is empty. Mend or drop the row."
    elif label in data.classes:
        return
    elif column_name(label) == column_name(data.label_column):
        yield "this is a header, with its columns in another order. Use one order."
    elif label.casefold() in set(missing_spellings(data)) - {"none", "-"}:
        yield f"the label {quoted(label)} means that it is missing. Drop the row, {_OR_LIST}"
    elif re.fullmatch(r"-?[0-9]*[.,][0-9]*[1-9][0-9]*", label):
        yield f"the label {quoted(label)} is a real number. Check data.label-column, {_OR_LIST}"
    elif first != label and not data.classes:
        yield f"is {quoted(label)} the class {quoted(first)}? Use one spelling, {_OR_LIST}"


def _labels(
    path: Path, cells: Cells, lines: Array, data: DataSettings, faults: list[str]
) -> tuple[Array, Array]:
    """The distinct labels, and each row's place among them."""
    listed = pc.dictionary_encode(as_text(cells))
    places, mapping = listed.indices.to_numpy(), dict(e.partition("=")[::2] for e in data.label_map)
    mapping = {_plain(old).casefold(): new.strip() for old, new in mapping.items()}
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(places), prepend=-1))
    distinct = listed.dictionary[: MOST_CLASSES + 1].to_pylist()
    labels, seen, found = [], dict[str, str](), []
    for cell, row in zip(distinct, first_rows, strict=False):
        labels.append(mapping.get(_plain(cell).casefold(), _plain(cell)))
        found += [f"{path}, line {lines[row]}: {f}" for f in _label_faults(labels[-1], seen, data)]
    if len(labels) > MOST_CLASSES:
        found.append(f"{path} has over {MOST_CLASSES:,} labels. A label must name a class.")
    faults += found[:3] + found[3:][-1:]
    return np.array(labels), places


def _named_columns(path: Path, present: dict[str, int], data: DataSettings) -> Iterator[str]:
    asked = {
        "id-column": [data.id_column],
        "text-column": [data.text_column],
        "categories": data.categories,
    }
    for key, names in asked.items():
        for name in (name for name in names if name and column_name(name) not in present):
            yield f"{path} has no column {quoted(name)} for data.{key}. {suggestion(name, present)}"


def _decode(path: Path, data: DataSettings) -> dict[str, Array]:
    label, id_column = column_name(data.label_column), column_name(data.id_column or ID_COLUMN)
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    sheet = read_parquet(path, label) if is_parquet else read_csv(path, label, data.columns)
    faults, lines, unit = list(sheet.faults), sheet.lines, "row" if is_parquet else "line"
    if not len(lines):
        raise_all(faults or [f"{path} has no rows below its header."])
    position = _positions(path, sheet, id_column, faults)
    faults += _named_columns(path, position, data)
    ignored = set(map(column_name, data.ignore_columns))
    names = sorted(position.keys() - {label, id_column, *ignored}, key=natural_order)
    labels, places = _labels(path, sheet.columns[position[label]], lines, data, faults)
    arrays = {"labels": labels, "places": places, "names": lines}
    if by_id := id_column in position and label != id_column:
        arrays["names"] = _packed(sheet.columns[position[id_column]])
    if data.text_column:
        raise_all(faults)
        names, kinds = [TEXT], [Column(kind="text")]
        arrays["values"] = _packed(sheet.columns[position[column_name(data.text_column)]])
    elif names:
        columns = {name: sheet.columns[position[name]] for name in names}
        sheet.columns.clear()
        reader = Columns(
            data,
            sheet.point_is_usual,
            lambda name, row: f"{path}, {unit} {lines[row]}, column {quoted(name)}",
        )
        arrays["values"], kinds = reader.read(columns)
        faults += reader.faults
    else:
        faults.append(f"{path} has no column besides the label.")
    unignored = sorted(ignored - position.keys())
    for name in unignored if faults else ():  # By itself, it is a fault only if no site has it.
        faults.append(
            f"{path} has no column {quoted(name)} to ignore. {suggestion(name, position)}"
        )
    raise_all(faults)
    # An unnamed index is renumbered by the next export, so only a real id identifies a row.
    has_ids = by_id and id_column in sheet.header
    facts = [names, [kind.model_dump() for kind in kinds], unignored, has_ids]
    return arrays | {"facts": np.array(json.dumps(facts))}


def _packed(cells: Cells) -> Array:
    """Texts as one array of bytes, which workers can share. No text file holds a NUL."""
    joined_cells = pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], as_text(cells)), "\0")
    return np.frombuffer(joined_cells[0].as_buffer(), np.uint8)


def _unpacked(array: Array) -> list[str]:
    return array.tobytes().decode().split("\0")


def read_table(path: Path, data: DataSettings) -> Table:
    """Read a table file as samples. Columns are sorted by name, so sites may order them freely."""
    how = data.model_dump_json(exclude={"classes"})  # Those only decide what is refused.
    arrays = shared_arrays(how, [path], lambda: _decode(path, data))
    columns, kinds, unignored, has_ids = json.loads(str(arrays["facts"]))
    names = _unpacked(arrays["names"]) if arrays["names"].dtype == np.uint8 else arrays["names"]
    source = texts(_unpacked(arrays["values"])) if data.text_column else arrays["values"]
    of_labels = Samples.of(source, arrays["labels"], names, has_ids=has_ids)
    places = arrays["places"]
    samples = replace(
        of_labels,
        rows=np.arange(len(places)),
        labels=of_labels.labels[places],
        known_by_name=has_ids and all(names),
    )
    cautions = tuple(
        f"The column {quoted(name)} looks like an id, but is used as a feature. Make it "
        "data.id-column, or list it in data.ignore-columns."
        for name in columns
        if re.search(_LIKE_AN_ID, name)
    )
    return Table(
        samples, tuple(columns), tuple(Column(**kind) for kind in kinds), tuple(unignored), cautions
    )


def site_of_tables(tables: Sequence[Table], data: DataSettings) -> Site:
    """Make a site from a training table, followed by a test table if there is one."""
    train, test = tables[0], tables[-1]
    if train.columns != test.columns:
        differing = quoted_list(set(train.columns) ^ set(test.columns))
        raise InputError(f"the columns of the training and the test table differ in {differing}.")
    kinds = [
        common_column(name, {"the training table": ours, "the test table": theirs})
        for name, ours, theirs in zip(train.columns, train.kinds, test.kinds, strict=True)
    ]
    facts = {"columns": train.columns, "unignored": train.unignored, "cautions": train.cautions}
    held_out = test.samples if len(tables) > 1 else None
    site = Site.of(train.samples, held_out, data.holdout, kinds=tuple(kinds), **facts)
    require_distinct([] if data.classes else site.train.classes)
    return site
