"""The form of a run's data that all sites have agreed on: its classes, shape and columns."""

import math
from typing import Literal

from pydantic import Field

from clients.protocol.base_models import Instruction
from clients.protocol.problems import CLASSIFICATION, LANGUAGE, REGRESSION
from clients.protocol.reader_rules import ReaderRules, rules_of

MOST_CLASSES = 10_000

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
    tokenizer: str = Field(default="", exclude_if=lambda digest: not digest)
    """For a pretrained model of text: a digest of the server's tokenizer."""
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
