"""Prepare new rows for an exported model of tables."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
from safetensors import safe_open

from clients.common.errors import InputError, listing, quoted, raise_all
from clients.data.columns import Columns
from clients.data.encoding import encoded, require_kinds
from clients.data.samples import Array
from clients.data.sheet import column_name
from clients.protocol.setup import DataSettings, Feature


def prepare_rows(model_file: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]]) -> Array:
    """A float32 array of the model's inputs. Each row maps column names to values, or to None."""
    with safe_open(os.fspath(model_file), framework="numpy") as file:
        facts = json.loads(file.metadata()["fugas"])
    names, features = facts["columns"], [Feature(**f) for f in facts.get("features", ())]
    given = [{column_name(str(key)): value for key, value in row.items()} for row in rows]
    if lacking := {name for row in given for name in names if name not in row}:
        raise InputError(f"a row lacks the columns {listing(lacking)}.")
    if not (names and given) or any(feature.kind == "text" for feature in features):
        raise InputError(f"there are no rows, or {model_file} is not a model of a table's columns.")
    cells = {n: pa.array(["" if r[n] is None else str(r[n]).strip() for r in given]) for n in names}
    reader = Columns(
        DataSettings(**facts.get("table", {})),
        True,
        lambda name, row: f"row {row}, column {quoted(name)}",
    )
    raw, kinds = reader.read(
        cells, {name: f.kind for name, f in zip(names, features, strict=False)}
    )
    raise_all(reader.faults)
    require_kinds(names, kinds, features)
    return encoded(raw, features) if features else raw
