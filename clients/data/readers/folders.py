"""Tell what a folder holds: one data set, its training and test parts, or one entry per client."""

import re
from functools import lru_cache
from pathlib import Path

from clients.common.errors import InputError, natural_order, quoted
from clients.data.readers.arrays import is_idx_folder
from clients.data.readers.documents import are_few_and_long, is_document, may_be_documents
from clients.data.readers.images import entries, is_image
from clients.data.readers.table_folders import may_be_table, read_shared_table, stem_of, with_tables
from clients.data.samples import label_text
from clients.data.tables.formats import format_of, grouped, states_its_count, uncompressed
from clients.protocol.data_settings import DataSettings

TABLES = (".csv", ".tsv", ".parquet", ".pq", ".data")
_TRAIN, _TEST, _VALIDATION = "train|training", "test|testing", "val|valid|validation|dev"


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
    def with_word(words: str) -> list[str]:
        return [
            name for name in clients if re.search(rf"(^|[\W_])({words})($|[\W_\d])", name.lower())
        ]

    train, held_out = with_word(_TRAIN), with_word(f"{_TEST}|{_VALIDATION}")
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
