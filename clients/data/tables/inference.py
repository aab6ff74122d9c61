"""Prepare new rows for an exported model of tables."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import safe_open

from clients.common.errors import InputError, quoted, quoted_list, raise_all
from clients.data.samples import Array
from clients.data.tables.columns import Columns
from clients.data.tables.feature_encoding import encoded, require_kinds
from clients.data.tables.formats import column_name
from clients.protocol.data_settings import DataSettings
from clients.protocol.schema import Column, Feature, Kind


def _cell(value: Any, kind: str | None) -> str:
    """Write a value as a cell. A number gets no decimal mark, so that none can be misread."""
    if isinstance(value, float | np.floating) and kind != "category" and np.isfinite(value):
        sign, digits, exponent = Decimal(str(value)).as_tuple()
        return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
    return "" if value is None else str(value).strip()


def read_rows(
    rows: Iterable[Mapping[str, Any]],
    names: Sequence[str],
    kinds: Mapping[str, Kind],
    settings: Mapping[str, Any],
) -> tuple[Array, list[Column]]:
    """Read the named cells of new rows as a site reads its file, with its `data.*` settings."""
    given = [{column_name(str(key)): value for key, value in row.items()} for row in rows]
    if lacking := {name for row in given for name in names if name not in row}:
        raise InputError(f"a row lacks the columns {quoted_list(lacking)}.")
    cells = {n: pa.array([_cell(row[n], kinds.get(n)) for row in given]) for n in names}
    reader = Columns(
        DataSettings(**settings), False, lambda name, row: f"row {row}, column {quoted(name)}"
    )
    read = reader.read(cells, kinds)
    raise_all(reader.faults)
    return read


def prepare_rows(model_file: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]]) -> Array:
    """Turn new rows into a float32 array of inputs for the exported model in `model_file`.

    Each row maps column names to values, with None for a missing cell.
    """
    with safe_open(os.fspath(model_file), framework="numpy") as file:
        facts = json.loads(file.metadata()["fugas"])
    if facts.get("mode") == "exact":
        raise InputError(f"{model_file} is an exact head. Give it and the rows to predict_exact.")
    names, features = facts["columns"], [Feature(**f) for f in facts.get("features", ())]
    given = list(rows)
    if not (names and given) or any(feature.kind == "text" for feature in features):
        raise InputError(f"there are no rows, or {model_file} is not a model of a table's columns.")
    agreed = {name: feature.kind for name, feature in zip(names, features, strict=False)}
    raw, kinds = read_rows(given, names, agreed, facts.get("table", {}))
    require_kinds(names, kinds, features)
    return encoded(raw, features) if features else raw
