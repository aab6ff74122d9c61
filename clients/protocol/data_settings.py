"""The `data.*` and `finetune.*` settings, by which a site reads its data and builds its model."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from clients.protocol.base_models import Listed, Section
from clients.protocol.problems import CLASSIFICATION, LANGUAGE
from clients.protocol.reader_rules import READER_VERSION, ReaderRules, rules_of
from clients.protocol.recipe import Augmentation
from clients.protocol.schema import Schema

SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
"""The values of `data.separator` that stand for a character which is awkward to type."""


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise ValueError("name an encoding that Python knows, such as gbk or cp1250") from None
    return name


def _known_separator(name: str) -> str:
    if name not in SEPARATORS and (len(name) != 1 or not name.isascii() or name in '"\r\n\0'):
        raise ValueError("give one ASCII character, or tab or space")
    return name


def _rising_pair(values: tuple[float, ...]) -> tuple[float, ...]:
    if values and not (len(values) == 2 and values[0] < values[1]):
        raise ValueError("give two numbers, the lower first, such as 0,4095")
    return values


def _with_commas(names: Any) -> Any:
    return ",".join(map(str, names)) or None if isinstance(names, list | tuple) else names


class DataSettings(Section):
    """The `data.*` settings: where the samples come from, and how they are read and split."""

    name: str = "digits"
    """A built-in data set, `module:function` or `hf:NAME`."""
    path: str | None = None
    """Your file or folder, in place of `data.name`."""
    split: Literal["iid", "dirichlet", "overlap", "shards", "sites"] = "iid"
    """`shards` uses `classes-per-client`, `dirichlet` `alpha`, and `sites` one file per client."""
    classes_per_client: int = Field(default=2, ge=1)
    alpha: float = Field(default=0.1, gt=0)
    train_size: int | None = Field(default=None, gt=0)
    """Samples drawn from a pooled data set. By default, all."""
    test_size: int | None = Field(default=None, gt=0)
    holdout: float = Field(default=0.2, gt=0, lt=1)
    """The share held out for testing, where the data has no test part."""
    merge_test: bool = False
    """Join a pool's training and test parts, and hold out a share of the whole."""
    classes: Annotated[tuple[str, ...], Listed] = ()
    """The labels, in the order of the model's outputs. By default, those found."""
    label_column: str = "label"
    drop_unlabelled: bool = False
    """Leave out a table's rows that have no label or target."""
    ignore_columns: Annotated[tuple[str, ...], Listed] = ()
    columns: Annotated[tuple[str, ...], Listed] = ()
    """The columns' names, for a table with no header."""
    id_column: str | None = None
    """The column with each person's id. By default, `id`."""
    shared_ids: bool = False
    """An id means the same person at every site, and the sites share one key for ids."""
    text_column: str | None = None
    prompt_column: Annotated[str | None, BeforeValidator(_with_commas)] = None
    client_column: str | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """Such as `cp1252` or `gbk`. By default UTF-8, or UTF-16 with a byte order mark."""
    separator: Annotated[str, AfterValidator(_known_separator)] | None = None
    """One character, `tab` or `space`. By default, as the file shows."""
    quoting: Literal["double", "single", "none"] | None = None
    categories: Annotated[tuple[str, ...], Listed] = ()
    """Columns to read as categories, even if they hold numbers."""
    missing: Annotated[tuple[str, ...], Listed] = ()
    """Further words that mean a missing cell."""
    not_missing: Annotated[tuple[str, ...], Listed] = ()
    """Words such as `none` or `-` that are real values in your data."""
    label_map: Annotated[tuple[str, ...], Listed] = ()
    """Labels to rename, each as `OLD=NEW`."""
    date_format: str | None = None
    """Such as `%d/%m/%Y`."""
    decimal: Literal["point", "comma"] | None = None
    image_size: int = Field(default=32, ge=1, le=2048)
    """The side to which image files are resized; 256 for a pretrained model."""
    grey: bool = False
    pixel_range: Annotated[tuple[float, ...], Listed, AfterValidator(_rising_pair)] = ()
    """The two values that mean black and white, such as `0,4095`."""
    augment: Annotated[tuple[Augmentation, ...], Listed] = ()
    mean: Annotated[tuple[float, ...], Listed] = Field(default=(0.5,), min_length=1)
    """8-bit images become (x / 255 − mean) / std. One value, or one per channel."""
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Listed] = Field(
        default=(0.25,), min_length=1
    )
    reader_version: int = Field(default=READER_VERSION, exclude_if=lambda v: v == READER_VERSION)
    """Not a setting: it is copied from a stored run's schema, and left out of any other dump."""
    task: str = Field(default=CLASSIFICATION, exclude=True)
    """Not a setting: it is copied from `task`, which decides how the targets are read."""

    @property
    def has_classes(self) -> bool:
        """Whether each sample's target is a class."""
        return self.task == CLASSIFICATION

    @property
    def target_column(self) -> str:
        """The column that the model learns to predict. A table's header is found by its name."""
        return (self.text_column or "") if self.task == LANGUAGE else self.label_column

    @property
    def target_key(self) -> str:
        """The setting that names `target_column`."""
        return "data.text-column" if self.task == LANGUAGE else "data.label-column"

    @property
    def prompt_columns(self) -> list[str]:
        """The columns that form a prompt, in their order."""
        names = self.prompt_column or ""
        listed = names.split(",") if self.rules.keeps_text_as_written else [names]
        return [name.strip() for name in listed if name.strip()]

    @property
    def verbatim_columns(self) -> list[str]:
        """The columns whose cells a language model gets as they were written."""
        is_kept = self.task == LANGUAGE and self.rules.keeps_text_as_written
        return [self.target_column, *self.prompt_columns] if is_kept else []

    @property
    def rules(self) -> ReaderRules:
        """The rules by which the files are read."""
        return rules_of(self.reader_version)

    def as_read_for(self, schema: Schema) -> "DataSettings":
        """Return these settings with the reading rules of the run that agreed on `schema`."""
        return self.model_copy(update={"reader_version": schema.reader_version})


def _with_task(data: DataSettings, info: ValidationInfo) -> DataSettings:
    return data.model_copy(update={"task": info.data.get("task", CLASSIFICATION)})


DataOfTask = Annotated[DataSettings, AfterValidator(_with_task), Field(validate_default=True)]
"""A field of data settings, which take over the field `task` that stands before it."""


class FinetuneSettings(Section):
    """The `finetune.*` settings: which parts of a Hugging Face model are trained, and how."""

    mode: Literal["lora", "lora-b", "head", "full"] = "lora"
    """For images, the default is `full`."""
    rank: int = Field(default=8, ge=1)
    targets: Annotated[tuple[str, ...], Listed] = ()
    """The layers that get LoRA's factors. By default, those that peft picks for the model."""
    last_blocks: int | None = Field(default=None, ge=1)
    """In a language model, only so many of the last blocks are trained. By default, all."""
    head_gain: float = Field(default=1, gt=0)
    """How much faster the last layer learns than the rest."""
    max_tokens: int = Field(default=128, ge=4)
    image_size: int | None = Field(default=None, ge=8, le=2048)
    """The side of the pictures that an image model is fed. By default, the model's own."""
