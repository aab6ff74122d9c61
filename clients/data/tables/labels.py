"""Read the columns that sort a table's rows into groups: the label and the client."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clients.common.errors import InputError, may_quote_data, natural_order, quoted, quoted_list
from clients.data.conversations import is_unanswered
from clients.data.samples import Array, label_text
from clients.data.tables.columns import missing_spellings, non_numbers
from clients.data.tables.formats import SEVERAL_LABELS, column_name
from clients.data.tables.table_file import Cells, TableFile, as_text, is_flat, where
from clients.protocol.data_settings import DataSettings
from clients.protocol.schema import MOST_CLASSES

_OR_LIST = "or list the classes in data.classes."
_DROP = "data.drop-unlabelled=true"
_OR_DROP = f", or leave out all with none by {_DROP}."
_MANY = 20


def plain_label(cell: str) -> str:
    """Spell a label or a client's id in one way, whether it was written as "3" or as "3.0"."""
    return re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", label_text(cell))


def _without_exponent(label: str) -> str:
    """Spell a number as "1" or "0.37" if it came as "1.00e+00", the way NumPy saves it."""
    if not re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE][-+][0-9]{2}", label):
        return label
    return f"{Decimal(label).normalize():f}"


def _spelling_key(label: str, data: DataSettings) -> str:
    """Return what two labels share if they differ only in case, width or a full stop."""
    if data.rules.doubts_labels:
        visible = (character for character in label if unicodedata.category(character) != "Cf")
        label = " ".join(unicodedata.normalize("NFKC", "".join(visible)).split())
    return label.casefold().rstrip(".")


def _label_map(data: DataSettings) -> dict[str, str]:
    """A label such as "<=5" holds "=" itself, so any "=" of an entry may be the one that maps."""
    signs = re.compile("=" if data.rules.maps_labels_at_any_sign else "^[^=]*=")
    pairs = ((e[: m.end() - 1], e[m.end() :]) for e in data.label_map for m in signs.finditer(e))
    return {plain_label(a).casefold(): b.strip() for a, b in pairs if a.strip() and b.strip()}


def _is_several(label: str, labels: Collection[str]) -> bool:
    """Tell whether a label lists several classes, as in "a|b", "a;b" or "['a', 'b']"."""
    if re.search(r"[^|]\|[^|]", label):
        return True
    if label.startswith("["):
        return all(other.startswith("[") and other.endswith("]") for other in labels)
    parts = [part.strip() for part in re.split("[,;]", label)]
    return len(parts) > 1 and all(part in labels for part in parts)


def _label_faults(
    label: str, labels: Collection[str], spellings: dict[str, str], data: DataSettings
) -> Iterator[str]:
    """A label that data.classes lists is a class, whatever it looks like."""
    first = spellings.setdefault(_spelling_key(label, data), label)
    if not label:
        yield f"the label is empty. Mend the row{_OR_DROP}"
    elif label in data.classes:
        return
    elif column_name(label) == column_name(data.label_column):
        yield "this is a header, with its columns in another order. Use one order."
    elif label.casefold() in set(missing_spellings(data)) - {"none", "-"}:
        yield f"the label {quoted(label)} means that it is missing. Set {_DROP}, {_OR_LIST}"
    elif re.fullmatch(r"-?[0-9]*[.,][0-9]*[1-9][0-9]*", label):
        yield (
            f"the label {quoted(label)} is a real number. Check data.label-column, set "
            f"task=regression, {_OR_LIST}"
        )
    elif first != label and not data.classes:
        yield f"is {quoted(label)} the class {quoted(first)}? Use one spelling, {_OR_LIST}"
    elif data.rules.doubts_labels and _is_several(label, labels):
        yield (
            f"the label {quoted(label)} looks like a list of several labels, and a sample can "
            f"have only one. Choose one, {_OR_LIST}{SEVERAL_LABELS}"
        )


def read_labels(
    path: Path, table: TableFile, data: DataSettings, faults: list[str]
) -> tuple[Array, Array]:
    """Return the distinct labels and each row's place among them, and add to `faults`."""
    listed = pc.dictionary_encode(as_text(table.column(data.label_column)))
    places = listed.indices.to_numpy()
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(places), prepend=-1))
    mapping = _label_map(data)
    written = map(plain_label, listed.dictionary[: MOST_CLASSES + 1].to_pylist())
    written = map(_without_exponent, written) if data.rules.drops_label_exponents else written
    labels = [mapping.get(label.casefold(), label) for label in written]
    distinct = set(labels)
    spellings: dict[str, str] = {}
    found = [
        f"{path}, {table.at(row)}: {fault}"
        for label, row in zip(labels, first_rows, strict=False)
        for fault in _label_faults(label, distinct, spellings, data)
    ]
    # If a row was taken for the header, or free text for the labels, the faults would quote them.
    names_itself = column_name(data.label_column) in map(column_name, distinct)
    is_misread = (names_itself and (faults or found)) or (found and len(distinct) > _MANY)
    if is_misread and not may_quote_data():
        raise InputError(
            f"{path}: its header or its labels cannot be used, and fugas inspect at the site says "
            "why. Check data.label-column. With no header, set data.columns."
        )
    if len(labels) > MOST_CLASSES:
        found.append(
            f"{path} has over {MOST_CLASSES:,} labels, like a quantity or an id. A label must "
            "name a class."
        )
    faults += found[:3] + found[3:][-1:]
    return np.array(labels), places


def is_missing(cells: Cells, data: DataSettings) -> Array:
    """Tell for each cell whether it is empty, "?" or the like, and no class of `data.classes`."""
    words = set(missing_spellings(data)) - {name.casefold() for name in data.classes}
    return np.asarray(pc.is_in(pc.utf8_lower(as_text(cells)), pa.array(words, pa.string())))


def without_unlabelled(path: Path, table: TableFile, data: DataSettings) -> TableFile:
    """Leave out the rows that have no label or target. The others keep their lines."""
    cells = table.column(data.target_column)
    # As labels, these two are classes.
    data = data.model_copy(update={"classes": (*data.classes, *["none", "-"] * data.has_classes)})
    missing = is_missing(cells, data) if is_flat(cells) else np.zeros(0, bool)
    if data.verbatim_columns and len(missing):
        missing = missing | list(map(is_unanswered, as_text(cells).to_pylist()))
    if missing.all() or not missing.any():
        return table
    table.cautions.append(
        f"{missing.sum():,} rows of {path.name} have no {quoted(data.target_column)}, and are left "
        f"out, first {table.at(missing.argmax())}."
    )
    return table.only(np.flatnonzero(~missing))


def target_faults(path: Path, table: TableFile, data: DataSettings) -> list[str]:
    """Name the first rows whose target is missing or is not a number."""
    cells = table.column(data.label_column)
    rows = np.union1d(non_numbers(as_text(cells)), np.flatnonzero(is_missing(cells, data)))
    more = f" ({len(rows):,} rows in all)" if len(rows) > 3 else ""
    return [
        f"{path}, {table.at(row)}, column {quoted(data.label_column)}: the target "
        f"is missing, or is not a number{more}. Mend the row{_OR_DROP}"
        for row in rows[:3]
    ]


def read_clients(
    path: Path, table: TableFile, data: DataSettings, faults: list[str]
) -> tuple[Array, Array]:
    """Return the clients' ids and each row's place among them, and add to `faults`."""
    listed = pc.dictionary_encode(as_text(table.column(data.client_column or "")))
    written = [plain_label(cell) for cell in listed.dictionary.to_pylist()]
    missing = missing_spellings(data)
    spellings: dict[str, str] = {}
    for index, client in enumerate(written):
        if client.casefold() in missing:
            fault = "the row names no client. Mend or drop it, or see data.not-missing"
        elif (first := spellings.setdefault(client.casefold(), client)) != client:
            fault = f"is {quoted(client)} the client {quoted(first)}? Use one spelling"
        else:
            continue
        line = table.lines[where(pc.equal(listed.indices, index))[0]]
        faults.append(f"{path}, {table.unit} {line}, column {quoted(data.client_column)}: {fault}.")
    clients = sorted(set(written), key=natural_order)
    place = {client: index for index, client in enumerate(clients)}
    return np.array(clients), np.array([place[c] for c in written])[listed.indices.to_numpy()]


def _whole_numbers(classes: Collection[str]) -> list[int]:
    """Return the classes as numbers, if there are many and all are whole numbers."""
    if len(classes) > _MANY and all(re.fullmatch("-?[0-9]{1,30}", name) for name in classes):
        return [int(name) for name in classes]
    return []


def class_count_fault(classes: Collection[str], rows: int, data: DataSettings) -> str | None:
    """Describe why a training table's labels cannot be classes, if nearly each row has its own."""
    if data.classes or not data.rules.doubts_labels:
        return None
    numbers = _whole_numbers(classes)
    are_spread = bool(numbers) and max(numbers) - min(numbers) > 10 * len(numbers)
    if len(classes) <= (rows / 2 if are_spread else max(0.9 * rows, 50)):
        return None
    likeness = "a quantity to predict (regression), or an id" if numbers else "an id, or free text"
    return (
        f"the label has {len(classes):,} different values in {rows:,} rows, so it looks like "
        f"{likeness}. Check data.label-column, set task=regression, group the values into a few "
        f"classes, {_OR_LIST}"
    )


def class_cautions(counts: Mapping[str, int], data: DataSettings) -> Iterator[str]:
    """Warn of labels that were taken for classes, but may be a quantity or a stray word."""
    if data.classes:
        return
    numbers = _whole_numbers(counts)
    # The numbers of classes count from 0 or 1.
    if numbers and not (min(numbers) in (0, 1) and max(numbers) < 2 * len(numbers)):
        yield (
            f"The label has {len(numbers):,} different whole numbers, like a quantity such as an "
            "age. Each is taken for a class of its own, with no order among them. To predict the "
            "number, set task=regression."
        )
    words = [name for name in counts if not re.fullmatch("-?[0-9]+", name)]
    if words and 10 * sum(counts[name] for name in words) <= sum(counts.values()):
        yield (
            f"Nearly all labels are numbers, but {quoted_list(words, 5)} is taken for a class too. "
            "If that is a slip or a row of units, mend or drop those rows."
        )
