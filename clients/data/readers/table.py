"""Read a table: its labels, its rows' names, and its features or its text."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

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
from clients.data.conversations import language_samples
from clients.data.readers.held_out import labels_are_hidden, unused_warning
from clients.data.samples import CONVERSATION, PROMPT, TEXT, Array, Samples, require_distinct, texts
from clients.data.shared_cache import shared_arrays
from clients.data.site import Site
from clients.data.tables import formats, labels
from clients.data.tables.columns import Columns
from clients.data.tables.feature_encoding import common_column
from clients.data.tables.formats import column_name, is_named_like_an_id, roles, several_values
from clients.data.tables.origin import TableOrigin, file_state, read_table_file
from clients.data.tables.table_file import (
    ID_COLUMN,
    UNNAMED,
    Cells,
    NoLabelColumnError,
    TableFile,
    any_cell_contains,
    as_text,
    is_flat,
    where,
)
from clients.data.tables.totals import hinted_rows, hinted_totals, named_totals, summed_totals
from clients.protocol.data_settings import DataSettings
from clients.protocol.problems import LANGUAGE
from clients.protocol.schema import Column


class Table(NamedTuple):
    """The samples in one table file, with what the server needs to know of its columns."""

    samples: Samples
    columns: tuple[str, ...]
    kinds: list[Column]
    unignored: tuple[str, ...]
    cautions: tuple[str, ...]
    origin: TableOrigin
    clients: dict[str, Array]
    """With `data.client-column`: each client's rows."""

    def of_client(self, client: str) -> "Table":
        """Copy one client's rows into a table of their own, which holds nothing of the others."""
        rows = self.clients.get(client, np.zeros(0, np.int64))
        whole = self.samples
        assert whole.names is not None
        own = whole[rows]
        source: Any = (inputs := own.inputs())
        if whole.is_text:
            has_prompts = self.origin.data.task == LANGUAGE
            prompts = [item[PROMPT] for item in inputs] if has_prompts else None
            source = texts([item[TEXT] for item in inputs], prompts)
        samples = replace(own, source=source, rows=np.arange(len(rows)), names=own.sample_names())
        return self._replace(samples=samples, origin=replace(self.origin, rows=rows), clients={})


def _positions(path: Path, table: TableFile, faults: list[str]) -> dict[str, int]:
    position: dict[str, int] = {}
    for index, name in enumerate(table.header):
        if name:
            if position.setdefault(name, index) != index:
                line = f", {table.unit} {table.header_line}" if table.header_line else ""
                faults.append(f"{path}{line}: two columns are named {quoted(name)}.")
        elif index or not table.has_unnamed_index:
            cells = table.columns[index]
            filled = where(pc.not_equal(as_text(cells), "")) if is_flat(cells) else [0]
            faults += [f"{path}, {table.at(row)}: {UNNAMED}" for row in filled[:3]]
    return position


def _missing_columns(path: Path, table: TableFile, data: DataSettings) -> Iterator[str]:
    asked = [(f"{role}-column", name) for role, name in roles(data)]
    asked += [("categories", name) for name in data.categories]
    index_serves = data.id_column == ID_COLUMN or not data.rules.requires_id_column
    if data.id_column and not (index_serves and table.has_unnamed_index):
        asked.append(("id-column", data.id_column))
    present = [name for name in table.header if name]
    for key, name in asked:
        if name and column_name(name) not in present:
            yield f"{path} has no column {quoted(name)} for data.{key}. {suggestion(name, present)}"


def _require_text(path: Path, table: TableFile, data: DataSettings) -> None:
    """Refuse a label, id, text or client column that cannot be written as text."""
    for role, name in [*roles(data), ("id", table.id_column(data))]:
        if not name or column_name(name) not in table.header:
            continue
        cells = table.column(name)
        place = f"{path}, column {quoted(name)}"
        if not is_flat(cells):
            raise InputError(f"{place}: its cells {several_values(role)}")
        try:
            cells = as_text(cells)
        except pa.ArrowException:
            raise InputError(f"{place}: {cells.type} cannot be read as a {role}.") from None
        if data.rules.refuses_odd_cells and any_cell_contains(cells, b"\0"):
            row = where(pc.match_substring(cells, "\0"))[0]
            raise InputError(f"{place}, {table.at(row)}: a NUL character is not text.")


def _id_cautions(table: TableFile, features: Sequence[str], data: DataSettings) -> Iterator[str]:
    """Go by the columns' titles alone, since a mileage or a clock has the values of an id."""
    used = set(features) - set(map(column_name, data.categories))
    for name, title, cells in zip(table.header, table.titles, table.columns, strict=True):
        if name not in used:
            continue
        is_index = name in table.index and not pa.types.is_temporal(cells.type)
        if is_index or is_named_like_an_id(title):
            yield (
                f"The column {quoted(name)} is named like an id, but is used as a feature. Make it "
                "data.id-column, or list it in data.ignore-columns."
            )


def _total_faults(path: Path, table: TableFile, rows: set[int]) -> list[str]:
    return [
        f"{path}, {table.at(row)}: this row sums up the others, and is no sample. "
        "Delete it. If it is a sample, move it among them, or give it another id."
        for row in sorted(rows)
    ]


def _texts(path: Path, table: TableFile, data: DataSettings) -> dict[str, Array]:
    said, *prompts = (
        as_text(table.column(n or "")) for n in (data.text_column, *data.prompt_columns)
    )
    if data.verbatim_columns:
        parts = [column.to_pylist() for column in prompts]
        both = language_samples(said.to_pylist(), parts, lambda row: f"{path}, {table.at(row)}")
        said, *prompts = map(pa.array, both)
    return dict(zip(("values", "prompts"), map(_packed, (said, *prompts)), strict=False))


def _decode(path: Path, data: DataSettings) -> dict[str, Array]:
    table = read_table_file(path, data)
    faults, lines = list(table.faults), table.lines
    if not len(lines):
        raise_all(faults or [f"{path} has no rows below its header."])
    position = _positions(path, table, faults)
    faults += _missing_columns(path, table, data)
    _require_text(path, table, data)
    has_numbers = not data.text_column or not (data.has_classes or data.task == LANGUAGE)
    hinted = None
    if data.rules.refuses_totals and has_numbers:
        raise_all(_total_faults(path, table, named_totals(table, data)))
        hinted = hinted_rows(table, data)

    arrays = {"names": lines}
    target = {}
    if data.has_classes:
        arrays["labels"], arrays["places"] = labels.read_labels(path, table, data, faults)
    elif data.task != LANGUAGE:
        raise_all(faults + labels.target_faults(path, table, data))
        target = {column_name(data.label_column): table.column(data.label_column)}
    if (names_column := table.names_column(data)) is not None:
        arrays["names"] = _packed(table.column(names_column))
    # An unnamed index is renumbered by the next export, so only a real id identifies a row.
    has_ids = table.id_column(data) is not None
    if data.client_column and column_name(data.client_column) in position:
        arrays["clients"], arrays["owners"] = labels.read_clients(path, table, data, faults)
    ignored = set(map(column_name, data.ignore_columns))
    features = sorted(set(table.other_columns(data)) - ignored, key=natural_order)
    cautions = table.cautions + [
        f"{key} is not used for {path.name}." for key in formats.settings_not_for(path, data)
    ]
    reader = Columns(
        data,
        table.point_is_usual,
        lambda name, row: f"{path}, {table.at(row)}, column {quoted(name)}",
    )
    numbers, read_kinds = np.zeros((0, 0), np.float32), list[Column]()
    if data.text_column:
        raise_all(faults)
        unused, features, kinds = features, [TEXT], [Column(kind="text")]
        arrays |= _texts(path, table, data)
        if target:
            numbers, read_kinds = reader.read(dict(target))
        if unused and data.verbatim_columns:
            way = "List them in data.prompt-column, or"
            if arrays["prompts"][:3].tobytes() == CONVERSATION.encode():
                way = 'Put what it needs into a first turn of the role "system", and list them'
            cautions.append(
                f"The model does not get the columns {quoted_list(unused)}. {way} in "
                "data.ignore-columns."
            )
        if len(empty := where(pc.equal(as_text(table.column(data.text_column)), ""))):
            cautions.append(
                f"{len(empty):,} rows of {path.name} have no text, first {table.unit} "
                f"{lines[empty[0]]}. They are used as empty texts."
            )
    elif features:
        cautions += _id_cautions(table, features, data)
        # The target is read with the features, since they share the file's decimal mark.
        columns = {name: table.column(name) for name in features} | target
        table.columns.clear()
        numbers, read_kinds = reader.read(columns)
        arrays["values"] = np.ascontiguousarray(numbers[:, : len(features)])
        kinds = read_kinds[: len(features)]
    else:
        faults.append(f"{path} has no column besides the label.")
    faults += reader.faults
    if hinted is not None and len(numbers):
        amounts = numbers[:, [column.kind == "number" for column in read_kinds]]
        faults += _total_faults(
            path, table, summed_totals(amounts) | hinted_totals(amounts, hinted)
        )
    cautions += reader.cautions
    unignored = sorted(ignored - position.keys())
    if faults:  # By itself, a column to ignore that is not there is a fault only if no site has it.
        faults += [
            f"{path} has no column {quoted(name)} to ignore. {suggestion(name, position)}"
            for name in unignored
        ]
    raise_all(faults)
    if target:
        arrays["targets"] = numbers[:, -1].copy()
    facts = [features, [kind.model_dump() for kind in kinds], unignored, has_ids, cautions]
    return arrays | {"facts": np.array(json.dumps(facts))}


def _packed(cells: Cells) -> Array:
    """Texts as one array of bytes, which workers can share. No text holds a NUL."""
    joined_cells = pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], as_text(cells)), "\0")
    return np.frombuffer(joined_cells[0].as_buffer(), np.uint8)


def _unpacked(array: Array) -> list[str]:
    return array.tobytes().decode().split("\0")


def _samples(arrays: dict[str, Array], data: DataSettings) -> Samples:
    source: Any = arrays["values"]
    if data.text_column:
        values, prompts = _unpacked(arrays["values"]), None
        if data.task == LANGUAGE:
            prompts = _unpacked(arrays["prompts"]) if "prompts" in arrays else [""] * len(values)
        source = texts(values, prompts)
    if not data.has_classes:
        return Samples.without_classes(source, arrays.get("targets"))
    distinct, places = Samples.of(source, arrays["labels"]), arrays["places"]
    return replace(distinct, rows=np.arange(len(places)), labels=distinct.labels[places])


def read_table(path: Path, data: DataSettings) -> Table:
    """Read a table file as samples. Columns are sorted by name, so sites may order them freely."""
    origin = TableOrigin(path, data, file_state(path))
    how = data.task + data.model_dump_json(exclude={"classes"})  # Those only decide refusals.
    arrays = shared_arrays(how, formats.shard_files(path), lambda: _decode(path, data))
    columns, kinds, unignored, has_ids, cautions = json.loads(str(arrays["facts"]))
    names = _unpacked(arrays["names"]) if arrays["names"].dtype == np.uint8 else arrays["names"]
    samples = replace(
        _samples(arrays, data), names=names, has_ids=has_ids, known_by_name=has_ids and all(names)
    )
    clients = {}
    if "clients" in arrays:
        order = np.argsort(arrays["owners"], kind="stable")
        groups = np.split(order, np.cumsum(np.bincount(arrays["owners"]))[:-1])
        clients = dict(zip(arrays["clients"].tolist(), groups, strict=True))
    kinds = [Column(**kind) for kind in kinds]
    return Table(samples, tuple(columns), kinds, tuple(unignored), tuple(cautions), origin, clients)


def _site_of(tables: Sequence[Table], data: DataSettings, client: str, unused: list[str]) -> Site:
    """Make a site from a training table, followed by a test table if there is one."""
    whole = tables[0]
    if fault := labels.class_count_fault(whole.samples.classes, len(whole.samples), data):
        raise InputError(f"{whole.origin.path}: {fault}")
    if data.client_column:
        if client not in whole.clients:
            raise InputError(
                f"{whole.origin.path} has no row with {quoted(client)} in the column "
                f"{quoted(data.client_column)}. A client's id must be one of that column's values."
            )
        tables = [table.of_client(client) for table in tables]
    train, test = tables[0], tables[-1]
    if train.columns != test.columns:
        differing = quoted_list(set(train.columns) ^ set(test.columns))
        raise InputError(f"the columns of the training and the test table differ in {differing}.")
    kinds = [
        common_column(name, {"the training table": ours, "the test table": theirs})
        for name, ours, theirs in zip(train.columns, train.kinds, test.kinds, strict=True)
    ]
    cautions = [
        *train.cautions,
        *test.cautions,
        *labels.class_cautions(train.samples.counts(), data),
    ]
    site = Site.of(
        train.samples,
        test.samples if len(tables) > 1 else None,
        data.holdout,
        columns=train.columns,
        kinds=tuple(kinds),
        unignored=train.unignored,
        cautions=tuple(dict.fromkeys(cautions + unused)),
        table=train.origin,
    )
    require_distinct([] if data.classes else site.train.classes)
    return site


def _has_no_labels(path: Path, data: DataSettings) -> bool:
    with suppress(InputError):
        cells = read_table_file(path, data).column(data.target_column)
        return is_flat(cells) and len(cells) > 0 and bool(labels.is_missing(cells, data).all())
    return False


def open_tables(parts: Sequence[Path], data: DataSettings, client: str, read: Any) -> Site:
    """Make a site of the first table, and hold out the next that has labels. `read` reads one."""
    tables: list[Table] = []
    unused, faults = list[str](), list[str]()
    for path in parts:
        if not formats.format_of(path):
            raise InputError(
                f"cannot read {path} as data. Use one .npz with x_train and y_train, a table "
                "(.csv, .tsv, .parquet, .xlsx or .jsonl), a folder of IDX files, or a folder of "
                "images by class."
            )
        is_test = path != parts[0]
        try:
            table = read(path, data)
            may_hide = tables and data.rules.skips_hidden_labels
            if may_hide and labels_are_hidden(tables[0].samples.classes, table.samples.classes):
                raise NoLabelColumnError
            tables.append(table)
        except InputError as error:
            if is_test and (isinstance(error, NoLabelColumnError) or _has_no_labels(path, data)):
                unused.append(unused_warning(path.name))
                continue
            faults += getattr(error, "faults", [str(error)])
        if is_test:
            break
    raise_all(faults)
    return _site_of(tables, data, client, unused)
