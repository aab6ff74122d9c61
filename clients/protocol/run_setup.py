"""What the app tells a node about the run, so that the node can build its data and model."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from clients.protocol.base_models import Instruction, Listed, Section
from clients.protocol.canaries import CanarySettings
from clients.protocol.instructions import Profile
from clients.protocol.inventory import Inventory, SampleList
from clients.protocol.problems import CLASSIFICATION, LANGUAGE, REGRESSION
from clients.protocol.reader_rules import READER_VERSION, ReaderRules, rules_of
from clients.protocol.recipe import Augmentation

SETUP = "fugas.setup"
"""Config key of a :class:`Setup`."""
HANDSHAKE_REPLY = "fugas.greeting"
"""Properties key of a :class:`HandshakeReply`."""
PARTITION = "fugas.partition"
"""Config key: the client that a simulated node is to play."""
NAME_ONLY = "fugas.name-only"
"""Config key: answer the handshake with the client's id alone, and open no data."""
SAMPLE_LISTS = "fugas.sample-lists"
"""Config key: the files, on this client, that list samples to forget, as JSON."""
PICTURES = "fugas.pictures"
"""Config key that asks for sample images; properties key of the answer, as safetensors bytes."""
TRAINING_ROUND = "fugas.training-round"
"""Config key: the round's number, in the training or in a replay of it."""

TRIAL = "fugas.trial"
"""Config key: try the model on a few real samples, and answer with a `HandshakeReply`."""
RETAINED_FORM = "fugas.retained-form"
"""Config key: answer with a `HandshakeReply` that describes the retained samples alone."""
FAULT = "fugas.fault"
"""Metrics key: why the task failed, and would fail again."""
DEBUGGABLE = "fugas.debuggable"
"""Node config key: the client runs in its user's own process, so a bug is simply raised."""

MOST_CLASSES = 10_000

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


class DataSettings(Section):
    """The `data.*` settings: where the samples come from, and how they are read and split."""

    name: str = "digits"
    path: str | None = None
    split: Literal["iid", "dirichlet", "overlap", "shards", "sites"] = "iid"
    classes_per_client: int = Field(default=2, ge=1)
    alpha: float = Field(default=0.1, gt=0)
    train_size: int | None = Field(default=None, gt=0)
    test_size: int | None = Field(default=None, gt=0)
    holdout: float = Field(default=0.2, gt=0, lt=1)
    merge_test: bool = False
    classes: Annotated[tuple[str, ...], Listed] = ()
    label_column: str = "label"
    ignore_columns: Annotated[tuple[str, ...], Listed] = ()
    columns: Annotated[tuple[str, ...], Listed] = ()
    id_column: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    client_column: str | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    separator: Annotated[str, AfterValidator(_known_separator)] | None = None
    quoting: Literal["double", "single", "none"] | None = None
    categories: Annotated[tuple[str, ...], Listed] = ()
    missing: Annotated[tuple[str, ...], Listed] = ()
    not_missing: Annotated[tuple[str, ...], Listed] = ()
    label_map: Annotated[tuple[str, ...], Listed] = ()
    date_format: str | None = None
    decimal: Literal["point", "comma"] | None = None
    image_size: int = Field(default=32, ge=1, le=2048)
    grey: bool = False
    pixel_range: Annotated[tuple[float, ...], Listed, AfterValidator(_rising_pair)] = ()
    augment: Annotated[tuple[Augmentation, ...], Listed] = ()
    mean: Annotated[tuple[float, ...], Listed] = Field(default=(0.5,), min_length=1)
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
    def rules(self) -> ReaderRules:
        """The rules by which the files are read."""
        return rules_of(self.reader_version)

    def as_read_for(self, schema: "Schema") -> "DataSettings":
        """Return these settings with the reading rules of the run that agreed on `schema`."""
        return self.model_copy(update={"reader_version": schema.reader_version})


def _with_task(data: DataSettings, info: ValidationInfo) -> DataSettings:
    return data.model_copy(update={"task": info.data.get("task", CLASSIFICATION)})


DataOfTask = Annotated[DataSettings, AfterValidator(_with_task), Field(validate_default=True)]
"""A field of data settings, which take over the field `task` that stands before it."""


class FinetuneSettings(Section):
    """The `finetune.*` settings: which parts of a Hugging Face model are trained, and how."""

    mode: Literal["lora", "lora-b", "head", "full"] = "lora"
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


Kind = Literal["number", "truth", "date", "category", "text", "empty"]


class Column(Instruction):
    """What a site says of a table's column. It names no value."""

    kind: Kind
    known: float = Field(default=1, ge=0, le=1)
    """The share of its cells that are not missing."""
    distinct: int = 0
    """How many categories it has."""


class Feature(Instruction):
    """How all sites turn a column into a model's inputs."""

    kind: Kind
    fill: float = 0
    """What stands in for a missing number."""
    width: int = Field(default=1, ge=1, le=1024)
    """For a number, 2 adds an input that says whether it was missing."""


class Schema(Instruction):
    """The form of the data, on which all sites must agree."""

    classes: tuple[str, ...] = Field(max_length=MOST_CLASSES)
    shape: tuple[int, ...]
    """Of one sample as the model gets it: (channels, height, width) for an image, and (0,) if
    its length varies."""
    columns: tuple[str, ...] = ()
    features: tuple[Feature, ...] = ()
    """One per column. Empty if they are all numbers, with none missing."""
    reader_version: int = Field(default=1, exclude_if=lambda version: version == 1)
    """The `READER_VERSION` with which the run began. Formats 1 and 2 did not store it."""
    canary_levels: tuple[tuple[float, float], ...] = Field(default=(), exclude_if=lambda v: not v)
    """With canaries, for inputs of floats: each channel's or column's coarse centre and scale."""
    task: str = Field(default=CLASSIFICATION, exclude_if=lambda task: task == CLASSIFICATION)
    target_shape: tuple[int, ...] = Field(default=(), exclude_if=lambda shape: not shape)
    """In a user's own task: the shape of one sample's target."""
    target_centre: float = Field(default=0, exclude_if=lambda centre: centre == 0)
    target_scale: float = Field(default=1, gt=0, exclude_if=lambda scale: scale == 1)
    """With the centre: a regression target's coarse mean and standard deviation."""

    @property
    def has_classes(self) -> bool:
        """Whether each sample's target is a class."""
        return self.task == CLASSIFICATION

    @property
    def canary_labels(self) -> int:
        """How many labels a key chooses among: the classes, 64 words, or low and high."""
        return {LANGUAGE: 64, REGRESSION: 2}.get(self.task, len(self.classes))

    @property
    def outputs(self) -> int:
        """How many outputs a built-in model gets."""
        return len(self.classes) if self.has_classes else math.prod(self.target_shape)

    @property
    def rules(self) -> ReaderRules:
        """The rules with which the run began."""
        return rules_of(self.reader_version)

    @property
    def is_text(self) -> bool:
        """Whether the samples are texts."""
        return any(feature.kind == "text" for feature in self.features)


TriggerPattern = Literal["checkerboard", "grey"]
GREY_MARGIN = 2
"""The pixels between the grey square and an image's upper left edges."""


class Trigger(Instruction):
    """The backdoor probe: a small pattern or a few rare words, and the label that they cause."""

    clients: tuple[str, ...]
    target: str | None
    size: int
    share: float
    spans_data: bool = False
    """Whether the checkerboard spans the range of float images. In format 1 it was 0 and 1."""
    shift: int = 0
    """Without a target: how many classes further on a stamped sample's label lies."""
    start: int = 1
    """The first round of training in which the clients train on the trigger."""
    boost: float = 1
    """The factor on those clients' updates, from round `start` of training on."""
    pattern: TriggerPattern = "checkerboard"
    repeats: int = 1
    """How many times over those clients hold each of their training samples."""


class TracerSettings(Section):
    """The `tracer.*` settings: the secret noise that each site adds to its samples."""

    strength: float = Field(default=0, ge=0, le=2)
    """The noise's standard deviation, as a share of the data's. 0 is off."""
    block: int = Field(default=4, ge=1)
    """In an image, the side of the squares of pixels that share one draw."""


class KeyFingerprint(Instruction):
    """What lets a site recognise its tracer key and its data later. Only the key can test it."""

    key: str = Field(max_length=32)
    witnesses: tuple[Annotated[str, Field(max_length=16)], ...] = Field(max_length=16)
    """Keyed digests of a few of the site's samples."""


class SentLayers(Instruction):
    """Which of a model's arrays are sent in messages. Each site builds the rest for itself."""

    layers: tuple[str, ...]
    digest: str
    """A digest of the arrays that are not sent."""
    sketch: tuple[float, ...] = ()
    """A sketch of the same arrays, for a site whose processor rounds them differently."""
    file: str | None = None
    """In a simulation, a file with the unsent arrays, if the model's code does not give them."""


class Setup(Instruction):
    """All that a node needs to open its data and build the model. Every message carries it."""

    seed: int
    task: str = Field(default=CLASSIFICATION, exclude_if=lambda task: task == CLASSIFICATION)
    data: DataOfTask
    model: str
    device: str
    clients: int | None = None
    """How many clients share a pooled data set. If None, the node's own config says."""
    agreed: Schema | None = None
    """The form of the data. It is None until the first handshake has settled it."""
    barred_classes: tuple[str, ...] = ()
    """The classes that requests have named, as the run spelt them. `agreed` may have lost them."""
    trigger: Trigger | None = None
    tracer: TracerSettings = TracerSettings()
    canaries: CanarySettings = Field(default=CanarySettings(), exclude_if=lambda c: not c.count)
    metrics: tuple[str, ...] = ()
    finetune: FinetuneSettings = FinetuneSettings()
    residence: SentLayers | None = None
    """Set if frozen layers stay at the sites, and are left out of messages."""

    def seen_by(self, client: str) -> "Setup":
        """Return the setup for one client, which need not learn who else plants a backdoor."""
        carries = self.trigger is not None and client in self.trigger.clients
        own = self.trigger and self.trigger.model_copy(update={"clients": (client,)})
        return self.model_copy(update={"trigger": own if carries else None})


class HandshakeReply(Instruction):
    """A node's answer to the app's handshake. With `error` set, its data cannot be used."""

    profile: Profile | None = None
    form: Schema | None = None
    column_means: tuple[tuple[float, float], ...] = ()
    """Per column of a table, its mean and mean square. Sent until the schema is agreed."""
    input_means: tuple[tuple[float, float], ...] = Field(default=(), exclude_if=lambda v: not v)
    """With canaries, the same per channel or column of other inputs of floats."""
    target_means: tuple[float, float] | None = Field(default=None, exclude_if=lambda v: not v)
    """In a regression, the target's mean and mean square. Sent until the schema is agreed."""
    columns: tuple[Column, ...] = ()
    unignored: tuple[str, ...] = ()
    """The names in data.ignore-columns that the site's table lacks."""
    cautions: tuple[str, ...] = ()
    listings: dict[str, SampleList] = {}
    """The lists of samples that the node was asked to read, by file."""
    holding: Inventory | None = None
    pool: str | None = None
    """For a share of a pool: a digest of all that decides who owns which sample."""
    seal: KeyFingerprint | None = None
    error: str | None = None
