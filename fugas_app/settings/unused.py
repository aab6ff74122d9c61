"""Refuse a new run's settings that nothing in it would read."""

from pathlib import Path

from clients.common.errors import InputError, quoted
from clients.data.tables.formats import column_name, settings_not_for
from clients.protocol.problems import LANGUAGE
from clients.protocol.schema import Schema
from fugas_app.settings.keys import Settings
from fugas_app.settings.loading import implied_by, preset_names, read_source

_OF_TABLES = ("encoding", "separator", "quoting", "columns", "drop-unlabelled", "text-column")
_OF_FEATURES = ("categories", "date-format")


def _readers(settings: Settings, form: Schema) -> list[tuple[list[str], bool, str]]:
    """List groups of keys, each with whether the run reads them, and what does."""
    data, are_images = settings.data, len(form.shape) == 3
    is_tuned = settings.is_pretrained and not settings.is_exact
    has_lora = is_tuned and settings.finetune.mode.startswith("lora")
    return [
        (["finetune.mode", "finetune.head-gain"], is_tuned, "fine-tuning a pretrained model"),
        (["finetune.rank", "finetune.targets"], has_lora, "a pretrained model with LoRA"),
        (["finetune.max-tokens"], settings.is_pretrained and form.is_text, "a model of text"),
        (
            ["finetune.image-size"],
            settings.is_pretrained and are_images,
            "a pretrained image model",
        ),
        (["data.label-column"], form.task != LANGUAGE, "a task with labels"),
        (["data.image-size", "data.grey", "data.pixel-range"], not form.columns, "images"),
        ([f"data.{key}" for key in _OF_TABLES], bool(form.columns), "tables"),
        # In a folder, another site's file may need them.
        (settings_not_for(Path(data.path or ""), data), False, "other formats than data.path's"),
        (
            [f"data.{key}" for key in _OF_FEATURES],
            bool(form.columns) and not form.is_text,
            "a table's feature columns",
        ),
    ]


def _is_same(written: object, checked: object) -> bool:
    return checked in (written, str(written).split(","))


def refuse_unused(settings: Settings, form: Schema) -> None:
    """Name a setting that was given and would be ignored. A preset's own values may be."""
    values, data = settings.flat(), settings.data
    for name in (data.target_column, data.text_column, *data.prompt_columns):
        if name and column_name(name) in map(column_name, data.ignore_columns):
            raise InputError(f"data.ignore-columns lists {quoted(name)}, which the model needs.")
    preset = read_source(settings.preset) if settings.preset in preset_names() else {}
    given = {key for key, value in Settings().flat().items() if value != values[key]}
    given -= {
        key
        for key, value in (implied_by(values) | preset).items()
        if _is_same(value, values.get(key))
    }
    for keys, is_read, reader in _readers(settings, form):
        if not is_read and (unused := given.intersection(keys)):
            raise InputError(f"{min(unused)} is for {reader}, so it would be ignored. Unset it.")
