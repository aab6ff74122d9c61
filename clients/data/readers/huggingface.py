"""Samples from a Hugging Face data set."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clients.common.errors import InputError, quoted, quoted_list, suggestion
from clients.data.conversations import as_written, is_conversation, language_samples, without_nulls
from clients.data.readers.held_out import labels_are_hidden, unused_warning
from clients.data.readers.pixels import PixelSurvey, pixels_of, refusing_damage, surveyed
from clients.data.samples import TEXT, Array, Samples, Stream, label_text, texts
from clients.data.site import Site
from clients.data.tables.formats import roles, several_values
from clients.data.tables.origin import with_ids
from clients.protocol.data_settings import DataSettings
from clients.protocol.problems import LANGUAGE
from clients.protocol.schema import Column


def is_saved_dataset(folder: Path) -> bool:
    """Tell whether `save_to_disk` wrote this folder."""
    one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return one_split or (folder / "dataset_dict.json").is_file()


def _splits(name: str) -> dict[str, Any]:
    try:
        import datasets
        from huggingface_hub import constants
    except ImportError:
        raise InputError(
            'Hugging Face data needs the "hub" extra: run pip install ".[hub]" in the checkout.'
        ) from None
    # Both would tell a third party which set is in use, and read their variables only on import.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, constants.HF_HUB_DISABLE_TELEMETRY = False, True
    try:
        if is_saved_dataset(Path(name)):
            saved = datasets.load_from_disk(name)
            return dict(saved) if isinstance(saved, datasets.DatasetDict) else {"train": saved}
        # Without the flag, versions before 4 ask whether to run a repository's script.
        return dict(datasets.load_dataset(name, trust_remote_code=False))
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise InputError(
            f"cannot load the Hugging Face data set {quoted(name)}: {error}{cause}"
        ) from None


def read_hub(name: str, data: DataSettings) -> Site:
    """Read a Hugging Face data set of images or text, by its name or from a local folder."""
    splits = _splits(name)
    if "train" not in splits:
        raise InputError(
            f'{quoted(name)} has no split named "train", only {quoted_list(splits)}. Save the '
            "split to train on with save_to_disk, and name that folder."
        )
    where = f'{quoted(name)}, split "train"'
    train = _hub_samples(splits["train"], where, data)
    train, table = with_ids(train, _plain_columns(splits["train"]), Path(name), data)
    split, cautions = splits["train"], []
    if not train.is_text:
        cautions = surveyed(len(split), data, partial(_read_image, split, where, data))[0]
    elif empty := split.data.column(data.text_column).null_count:
        cautions = [
            f"{where}: {empty:,} of {len(split):,} texts are missing, and are read as empty."
        ]
    folded = Counter(label.casefold() for label in train.classes)
    if alike := [label for label in train.classes if folded[label.casefold()] > 1]:
        cautions.append(
            f"The labels {quoted_list(alike)} differ only in case, but are separate classes."
        )
    test = None
    for part in (part for part in ("test", "validation") if part in splits):
        if _is_labelled(splits[part], train, data):
            test = _hub_samples(splits[part], f"{quoted(name)}, split {quoted(part)}", data)
            break
        cautions.append(unused_warning(f"The split {quoted(part)}"))
    site = Site.of(train, test, data.holdout, cautions=tuple(cautions), table=table)
    return replace(site, columns=(TEXT,), kinds=(Column(kind="text"),)) if train.is_text else site


def _plain_columns(split: Any) -> dict[str, Any]:
    """Return the columns of numbers, text or objects, with each class under its name."""
    import pyarrow as pa  # Late, so that a client of other data is spared its import.

    plain = re.compile(r"u?int|halffloat|float|double|decimal|(large_)?string$")
    columns = {}
    for name, feature in split.features.items():
        cells = split.data.column(name)
        if classes := getattr(feature, "names", None):
            columns[name] = pa.array(map(dict(enumerate(classes)).get, cells.to_pylist()), "string")
        elif isinstance(feature, dict) or plain.match(str(cells.type)):
            columns[name] = cells
    return columns


def _is_labelled(split: Any, train: Samples, data: DataSettings) -> bool:
    """A competition's test set hides its labels, usually behind -1."""
    if data.target_column not in split.features or not len(split):
        return False
    if data.task == LANGUAGE:
        return True
    labels = set(split.unique(data.label_column)) - {None}
    if not data.rules.skips_hidden_labels or hasattr(split.features[data.label_column], "names"):
        return bool(labels - {-1})
    return bool(labels) and not labels_are_hidden(train.classes, set(map(label_text, labels)))


def _read_image(
    split: Any, where: str, data: DataSettings, row: int, survey: PixelSurvey | None = None
) -> Array:
    column = _image_column(split, where)
    with refusing_damage(f"{where}, row {row}: cannot read the image", "Mend or drop the row."):
        if (image := split[row][column]) is None:
            raise ValueError("the cell is empty")
        pixels = pixels_of(image, data)
    return survey.note(image, pixels) if survey else pixels


def _image_column(split: Any, where: str) -> str:
    images = [key for key, kind in split.features.items() if type(kind).__name__ == "Image"]
    if len(images) != 1:
        raise InputError(
            f"{where} must have one image column, and has {len(images)}. For text, set "
            "data.text-column."
        )
    return str(images[0])


def _require_columns(split: Any, where: str, data: DataSettings) -> None:
    for role, column in (pair for pair in roles(data) if pair[0] != "client"):
        if column not in split.features:
            raise InputError(
                f"{where} has no column {quoted(column)}; set data.{role}-column. "
                + suggestion(column, split.features)
            )
        nested = split.data.schema.field(column).type.num_fields > 0
        if nested and column in data.verbatim_columns:
            nested = not any(is_conversation(as_written(cell)) for cell in split[column])
        if nested and (role != "text" or data.rules.refuses_odd_cells):
            raise InputError(f"{where}: the cells of {quoted(column)} {several_values(role)}")


def _hub_samples(split: Any, where: str, data: DataSettings) -> Samples:
    _require_columns(split, where, data)
    if data.task == LANGUAGE:
        names = (data.text_column, *data.prompt_columns)
        kept: Any = without_nulls if data.verbatim_columns else lambda cell: cell
        said, *parts = ([as_written(kept(cell)) for cell in split[name]] for name in names)
        both = said, parts[0] if parts else [""] * len(said)
        if data.verbatim_columns:
            both = language_samples(said, parts, lambda row: f"{where}, row {row}")
        return Samples.without_classes(texts(*both), known_by_name=True)
    shape = (len(split), data.image_size, data.image_size, 1 if data.grey else 3)
    stream = Stream(partial(_read_image, split, where, data), shape)
    if data.text_column:
        stream = texts([text or "" for text in split[data.text_column]])
    else:
        _image_column(split, where)
    labels = list(split[data.label_column])
    classes = getattr(split.features[data.label_column], "names", None)
    # A ClassLabel column writes -1 for "no label". In any other, -1 may be a class.
    blank = (None, -1) if classes else (None, "") if data.rules.refuses_odd_cells else (None,)
    if rows := [row for row, label in enumerate(labels) if label in blank or label != label]:
        raise InputError(
            f"{where}: {len(rows):,} samples have no label, the first in row {rows[0]} (counted "
            "from 0). Drop them with Dataset.filter, and save the rest with save_to_disk."
        )
    samples = Samples.of(stream, labels, known_by_name=True)
    if classes:
        return replace(samples, labels=np.array(labels, np.int64), classes=tuple(classes))
    return samples
