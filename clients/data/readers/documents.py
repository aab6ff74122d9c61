"""Read a folder of .txt files, each of which is one text."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from clients.common.errors import InputError
from clients.data.readers.images import entries, files_below, files_unnamed, unread_warnings
from clients.data.samples import TEXT, Samples, texts
from clients.data.site import Site
from clients.protocol.data_settings import DataSettings
from clients.protocol.problems import LANGUAGE
from clients.protocol.schema import Column

_FEW = 10


def is_document(file: Path) -> bool:
    """Tell by its suffix whether a file is plain text."""
    return file.suffix.lower() == ".txt"


def may_be_documents(data: DataSettings) -> bool:
    """Tell whether a .txt file can be one text. Some settings say that it is a table."""
    return bool(data.text_column) and not (data.columns or data.separator or data.prompt_column)


def are_few_and_long(files: Sequence[Path]) -> bool:
    """Tell whether these files are too few to share out as texts, and have lines that could be."""

    def lines(file: Path) -> int:
        with file.open("rb") as opened:
            return len(opened.read(1 << 20).splitlines())

    return len(files) < _FEW and all(lines(file) >= _FEW for file in files)


def documents_below(folder: Path, data: DataSettings) -> list[Path]:
    """List the texts below a folder. For a classifier, each lies in the folder of its class."""
    found = filter(is_document, files_below(folder) if may_be_documents(data) else ())
    return [file for file in found if file.parent != folder or not data.has_classes]


def unread_beside(read: Sequence[Path], data: DataSettings) -> tuple[str, ...]:
    """Warn of the other files in the folder of these, if these are a language model's texts."""
    if data.task != LANGUAGE or not all(map(is_document, read)):
        return ()
    return tuple(
        unread_warnings({*filter(Path.is_file, entries(read[0].parent))} - {*read}, ".txt")
    )


def _samples(folder: Path, data: DataSettings, cautions: list[str]) -> Samples:
    from clients.data.tables.table_file import read_table_text  # Late, since it imports Arrow.

    files = documents_below(folder, data)
    form = ".txt in a class's folder" if data.has_classes else ".txt"
    cautions += unread_warnings({*files_below(folder)} - {*files}, form)
    names = [unicodedata.normalize("NFC", file.relative_to(folder).as_posix()) for file in files]
    with files_unnamed(folder):
        said = [read_table_text(file, data).text for file in files]
    if data.task == LANGUAGE:
        source = texts(said, [""] * len(said))
        return Samples.without_classes(source, names=names, known_by_name=True, has_ids=True)
    labels = [name.partition("/")[0] for name in names]
    return Samples.of(texts(said), labels, names, known_by_name=True, has_ids=True)


def read_documents(folder: Path, held_out: Sequence[Path], data: DataSettings) -> Site:
    """Read the texts below a folder, and any held-out part. Their paths are their ids."""
    parts = (part for part in held_out if part.is_dir() and documents_below(part, data))
    train = _samples(folder, data, cautions := list[str]())
    test = next((_samples(part, data, cautions) for part in parts), None)
    few = "Each .txt file is one text, and there are few. For a text per line, use train.txt."
    cautions += [few] * (len(train) < _FEW)
    form = {"columns": (TEXT,), "kinds": (Column(kind="text"),)}
    try:
        return Site.of(train, test, data.holdout, cautions=tuple(cautions), **form)
    except InputError as error:
        raise InputError(f"{folder}: {error} {few}") from None
