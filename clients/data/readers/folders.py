"""Tell what a folder holds: one data set, its training and test parts, or one entry per client."""

import re
from functools import lru_cache
from pathlib import Path

from clients.common.errors import InputError, natural_order, quoted
from clients.data.readers.arrays import is_idx_folder
from clients.data.readers.images import entries, is_image
from clients.data.samples import label_text
from clients.protocol.run_setup import DataSettings

TABLES = (".csv", ".tsv", ".parquet", ".pq", ".data")


def data_files(folder: Path) -> list[Path]:
    """List a folder's data files. Beside CSV or .npz files, other kinds count as copies."""
    files = [entry for entry in entries(folder) if entry.is_file()]
    usual = [file for file in files if file.suffix.lower() in (".npz", *TABLES[:2])]
    return usual or [file for file in files if file.suffix.lower() in TABLES]


def _candidates(folder: Path) -> list[Path]:
    return sorted([*(entry for entry in entries(folder) if entry.is_dir()), *data_files(folder)])


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_image, entries(folder)))


def parts_of(folder: Path) -> list[Path]:
    """Return a folder's training part, and then the parts that could be held out, best first.

    The list is empty if the folder is not divided into such parts.
    """
    found = _candidates(folder)

    def named(words: str, exactly: bool = False) -> list[Path]:
        pattern = words if exactly else rf"(.*[-_. ])?({words})([-_. ]?(set|data))?"
        return [entry for entry in found if re.fullmatch(pattern, entry.stem.lower())]

    held_out = [*named("test", True), *named("test|testing"), *named("val|valid|validation|dev")]
    train = named("train", True) or (named("train|training") if held_out else [])
    # A folder of images named "train" is a class: the kind that runs on rails.
    return (
        [train[0], *dict.fromkeys(held_out)]
        if len(train) == 1 and not _holds_images(train[0])
        else []
    )


@lru_cache(maxsize=4)
def site_entries(data: DataSettings) -> dict[str, Path]:
    """Return each client's file or folder by its id, if `data.path` has one entry per client."""
    folder = Path(data.path or "")
    insisted = data.split == "sites"
    found = []
    if data.path and folder.is_dir() and not is_idx_folder(folder):
        found = _candidates(folder)
    if insisted and not found:
        raise InputError(f"{data.path or 'data.path'} must be a folder with one entry per client.")
    if not insisted and (len(found) < 2 or any(map(_holds_images, found)) or parts_of(folder)):
        return {}
    sites: dict[str, Path] = {}
    for entry in found:
        client = label_text(entry.name if entry.is_dir() else entry.stem)
        if sites.setdefault(client, entry) != entry:
            raise InputError(
                f"{sites[client]} and {entry} would both be the client {quoted(client)}. "
                "Rename or remove one."
            )
    return dict(sorted(sites.items(), key=lambda item: natural_order(item[0])))
