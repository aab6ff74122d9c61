"""Tell what a folder holds: one data set, its training and test parts, or one entry per client."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from clients.common.errors import InputError, natural_order, quoted, quoted_list
from clients.data.readers.arrays import is_idx_folder
from clients.data.readers.documents import are_few_and_long, is_document, may_be_documents
from clients.data.readers.images import entries, is_image
from clients.data.samples import label_text
from clients.data.tables.formats import (
    column_name,
    format_of,
    grouped,
    is_named_like_an_id,
    states_its_count,
    uncompressed,
)
from clients.data.tables.origin import read_table_file
from clients.protocol.data_settings import DataSettings

_WIDEST_LIST, _SMALL = 3, 1 << 20
TABLES = (".csv", ".tsv", ".parquet", ".pq", ".data")
_TRAIN, _TEST, _VALIDATION = "train|training", "test|testing", "val|valid|validation|dev"


@lru_cache(maxsize=4)
def read_shared_table(path: Path, data: DataSettings) -> Any:
    """Read a table that holds several clients' rows, once for all of them."""
    from clients.data.readers.table import read_table  # Late, since it imports Arrow.

    return read_table(path, data)


def may_be_table(file: Path) -> bool:
    """Tell whether a file in a folder may be a table. Notes end in .txt or .json more often."""
    return bool(format_of(file)) and uncompressed(file).suffix.lower() not in (".txt", ".json")


def stem_of(entry: Path) -> str:
    """Return a file's name without its suffixes of format and compression."""
    return uncompressed(entry).stem if format_of(entry) else entry.stem


def _is_sample_list(file: Path, data: DataSettings) -> bool:
    """Tell whether a CSV file is a narrow list of ids, which has no label column."""
    if format_of(file) != "text" or file.stat().st_size > _SMALL:
        return False
    from clients.data.tables.csv_file import early_rows
    from clients.data.tables.table_file import read_table_text

    try:
        text = read_table_text(file, data).text[:_SMALL]
    except InputError:
        return False
    early = [row for row in early_rows(text, data) if row.filled]
    cells = {column_name(cell) for row in early for cell in row.cells}
    if not early or column_name(data.target_column) in cells:
        return False
    widest = max(early, key=lambda row: row.filled)
    if widest.filled > _WIDEST_LIST or 0 < len(data.columns) <= len(widest.cells):
        return False
    first = next(row.cells for row in early if row.separator == widest.separator)
    begins_with_id = bool(re.search("[0-9]", first[0])) and not re.match(r"-?\d*[.,]\d", first[0])
    # A sentence is no id. It may be all that is left of a site's table, which must not vanish.
    only_names = widest.filled == 1 and all(len(cell.split()) < 4 for cell in first)
    return only_names or begins_with_id or any(map(is_named_like_an_id, first))


def _has_label_column(file: Path, data: DataSettings) -> bool:
    from clients.data.tables.table_file import NoLabelColumnError

    try:
        read_table_file(file, data)
    except InputError as error:
        # A damaged table counts, so that its site is refused and not left out.
        return not (isinstance(error, NoLabelColumnError) or data.columns)
    return True


def with_tables(usual: list[Path], everything: list[Path], data: DataSettings) -> list[Path]:
    """Choose the data among a folder's entries, given those of its `usual` kind of file.

    A table of another format counts too, unless it is a copy or has no label column. A list of
    samples does not count.
    """
    stems = {stem_of(entry) for entry in usual}
    others = [
        entry
        for entry in (everything if data.rules.finds_sites_in_any_format else [])
        if entry.is_file() and may_be_table(entry) and stem_of(entry) not in stems
    ]
    found = [*usual, *(file for file in others if _has_label_column(file, data))]
    if len(found) < 2:
        return found or others
    kept = [entry for entry in found if entry.is_dir() or not _is_sample_list(entry, data)]
    return sorted(kept or found)


def passed_over(everything: list[Path], used: list[Path]) -> tuple[str, ...]:
    """Warn of the tables in a folder of sites that are neither a client nor a copy of one."""
    stems = {stem_of(entry) for entry in used}
    left = [e.name for e in everything if may_be_table(e) and stem_of(e) not in stems]
    if not left:
        return ()
    return (
        f"No client is read from {quoted_list(left)}. A file beside the sites that has no label "
        "column is taken for a list of samples, or for notes.",
    )


def data_files(folder: Path, data: DataSettings) -> list[Path]:
    """List a folder's data files. Beside CSV or .npz files, other kinds count as copies."""
    files = [entry for entry in entries(folder) if entry.is_file()]
    usual = [file for file in files if file.suffix.lower() in (".npz", *TABLES[:2])]
    usual = usual or [file for file in files if file.suffix.lower() in TABLES]
    # Notes are .txt files too, so these count only where nothing else could be the data.
    if usual or len(files) < len(entries(folder)) or any(map(may_be_table, files)):
        return usual
    plain = [file for file in files if uncompressed(file).suffix.lower() == ".txt"]
    if not may_be_documents(data) or _parts_among({file: stem_of(file) for file in plain}):
        return plain
    is_top = data.path and Path(data.path).resolve() == folder.resolve()
    if is_top and (data.split == "sites" or are_few_and_long(plain)):
        return plain
    return plain if data.has_classes and len(plain) == 1 else []


def own_files(folder: Path, data: DataSettings) -> list[Path]:
    """List the data files in one site's folder, without any list of samples that lies there."""
    return with_tables(data_files(folder, data), entries(folder), data)


def _candidates(folder: Path, data: DataSettings) -> list[Path]:
    folders = [entry for entry in entries(folder) if entry.is_dir()]
    return sorted([*folders, *data_files(folder, data)])


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_image, entries(folder)))


def _is_a_class(folder: Path, data: DataSettings) -> bool:
    if not (data.has_classes and may_be_documents(data) and folder.is_dir()):
        return _holds_images(folder)
    has_texts = any(map(is_document, entries(folder))) and not _candidates(folder, data)
    return has_texts and not own_files(folder, data)


def _parts_among(names: dict[Path, str]) -> list[Path]:
    def named(words: str, exactly: bool = False) -> list[Path]:
        pattern = words if exactly else rf"(.*[-_. ])?({words})([-_. ]?(set|data))?"
        return [entry for entry, name in names.items() if re.fullmatch(pattern, name.lower())]

    held_out = [*named("test", True), *named(_TEST), *named(_VALIDATION)]
    train = named("train", True) or (named(_TRAIN) if held_out else [])
    # A folder of images named "train" is a class: the kind that runs on rails.
    if len(train) != 1 or _holds_images(train[0]):
        return []
    return [train[0], *dict.fromkeys(held_out)]


def _as_shards(part: Path) -> Path:
    """Spark, Dask and the Hugging Face hub write a table as a folder of Parquet files."""
    files = [entry for entry in entries(part) if entry.name[0] != "_"] if part.is_dir() else []
    is_table = files and all(file.suffix == ".parquet" and file.is_file() for file in files)
    return part / "*.parquet" if is_table else part


def parts_of(folder: Path, data: DataSettings) -> list[Path]:
    """Return a folder's training part, and then the parts that could be held out, best first.

    The list is empty if the folder is not divided into such parts. A part may be in shards.
    """
    # With no subfolder and no file of a usual kind, the parts may be tables of any format.
    found = _candidates(folder, data) or [entry for entry in entries(folder) if may_be_table(entry)]
    names = {entry: stem_of(entry) for entry in found}
    parts = _parts_among(names)
    if not data.rules.finds_nested_parts:
        return parts
    if len(parts) < 2:
        tables = [entry for entry in found if entry.is_file() and format_of(entry)]
        with_shards = _parts_among(names | grouped(tables))
        # Files such as train_1.csv and train_2.csv, with no test part, may well be clients.
        if len(with_shards) > 1 or (not parts and any(map(states_its_count, tables))):
            parts = with_shards
    if not parts and found == [folder / "data"]:  # As in a copy of a Hugging Face repository.
        return parts_of(found[0], data) if found[0].is_dir() else []
    return [_as_shards(part) for part in parts]


def _refuse_parts_as_clients(folder: Path, clients: list[str]) -> None:
    train, held_out = (
        [name for name in clients if re.search(rf"(^|[\W_])({words})($|[\W_\d])", name.lower())]
        for words in (_TRAIN, f"{_TEST}|{_VALIDATION}")
    )
    if train and set(held_out) - set(train):
        raise InputError(
            f"{folder}: {quoted(train[0])} and {quoted(min(set(held_out) - set(train)))} look like "
            "training and test data, but would be read as two clients. Give each client a folder "
            "with its train and test. If they are clients, set data.split=sites."
        )


def _clients_in_table(path: Path, data: DataSettings) -> list[str]:
    files = [path] if data.path else []
    if data.path and path.is_dir():
        files = parts_of(path, data)[:1] or own_files(path, data)
    if len(files) != 1 or files[0].is_dir() or not format_of(files[0]):
        raise InputError(
            "data.client-column needs data.path to be one table, or a folder with a training and "
            "a test table."
        )
    return list(read_shared_table(files[0], data).clients)


@lru_cache(maxsize=4)
def site_entries(data: DataSettings) -> dict[str, Path]:
    """Return each client's file or folder by its id, if `data.path` holds several clients."""
    folder = Path(data.path or "")
    if data.client_column:
        return dict.fromkeys(_clients_in_table(folder, data), folder)
    insisted = data.split == "sites"
    found = []
    if data.path and folder.is_dir() and not is_idx_folder(folder):
        found = with_tables(_candidates(folder, data), entries(folder), data)
    if insisted and not found:
        raise InputError(f"{data.path or 'data.path'} must be a folder with one entry per client.")
    if not insisted and (
        len(found) < 2 or any(_is_a_class(entry, data) for entry in found) or parts_of(folder, data)
    ):
        return {}
    sites: dict[str, Path] = {}
    for entry in found:
        client = label_text(entry.name if entry.is_dir() else stem_of(entry))
        if sites.setdefault(client, entry) != entry:
            raise InputError(
                f"{sites[client]} and {entry} would both be the client {quoted(client)}. "
                "Rename or remove one."
            )
    if data.rules.refuses_parts_as_clients and not insisted:
        _refuse_parts_as_clients(folder, list(sites))
    return dict(sorted(sites.items(), key=lambda item: natural_order(item[0])))
