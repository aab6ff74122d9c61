"""What server and site say to each other about an exact head: the order, and the site's sums."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from clients.protocol.base_models import Instruction, Section
from clients.protocol.schema import Kind

EXACT = "fugas.exact"
"""Config key of an `ExactOrder`; metrics key of the `SumsFacts` that go with a site's sums."""
HEAD = "fugas.head"
"""Config key: the names of the head's arrays that follow, and its classes, as JSON."""
REFUSAL = "fugas.refusal"
"""Metrics key: why the settings or the site's data can give no sums."""

MOST_FEATURES = 8192
"""With so many, a site's sums take 268 MB, and a solve takes minutes."""
RANDOM_FOR_COLUMNS, RANDOM_FOR_VECTORS = 256, 2048


class ExactSettings(Section):
    """The `exact.*` settings: the head that `train.mode=exact` solves for."""

    features: int | None = Field(default=None, ge=0, le=MOST_FEATURES)
    """How many random features are added. By default, 256 for columns and 2,048 otherwise."""
    balanced: bool = False
    """Whether probabilities take all classes to be equally common, however rare some are."""


class ExactOrder(Instruction):
    """Asks a site for its sums, or with a head for its hits on held-out data."""

    model: str
    """The pretrained model, or "auto" for the samples' own values."""
    features: int | None = None


class FeatureSpace(Instruction):
    """What the features mean. Sums add only if this is the same at every site."""

    columns: tuple[str, ...] = ()
    """For rows of a table or of an array: the columns' names."""
    shape: tuple[int, ...] = ()
    """Otherwise: the shape of the pretrained model's output, or of the samples themselves."""
    backbone: dict[str, Any] = {}
    """The pretrained model's digests, its preprocessing and its pooling."""
    random: NonNegativeInt
    seed: int


class SumsFacts(Instruction):
    """What a site says about its sums. Nothing in it depends on a forgotten sample."""

    space: FeatureSpace
    inputs: tuple[NonNegativeInt, ...] = Field(max_length=MOST_FEATURES)
    """The inputs that the sums cover, in rising order. Every other input is 0 in all its rows."""
    kinds: tuple[Kind, ...] = ()
    """What each column of its training rows holds."""
    counts: dict[str, PositiveInt]
    """Its training samples per class, in the order of `Sums.by_class`."""
    classes_read: tuple[str, ...]
    """The classes of all samples that it read, since held-out rows shape how cells are read."""
    doubt: str | None = None
    """If set, why a site that never had the forgotten samples might have sent other sums."""
    has_targets: bool = Field(default=False, exclude_if=lambda has_targets: not has_targets)
    """Whether the sums are for a regression. All samples then count as one class."""

    @property
    def width(self) -> int:
        """The number of features: the inputs, followed by the random ones."""
        return len(self.inputs) + self.space.random

    @property
    def samples(self) -> int:
        """The number of training samples behind the sums."""
        return sum(self.counts.values())


@dataclass(frozen=True, eq=False)
class Sums:
    """All that ridge regression needs of some samples, whose features are φ."""

    facts: SumsFacts
    gram: NDArray[np.float64]
    """The lower triangle of Σ φφᵀ, row by row."""
    by_class: NDArray[np.float64]
    """Σ φ over each class's samples: classes × features."""
    by_target: NDArray[np.float64] | None = None
    """In a regression on the target y: Σ yφ, followed by Σ y and Σ y²."""

    def arrays(self) -> dict[str, NDArray[np.float64]]:
        """Return the arrays by their fields' names."""
        more = {} if self.by_target is None else {"by_target": self.by_target}
        return {"gram": self.gram, "by_class": self.by_class} | more

    def fault(self) -> str | None:
        """Say why these arrays cannot be the sums that the facts describe, or return None."""
        width, inputs = self.facts.width, self.facts.inputs
        shapes = [(width * (width + 1) // 2,), (len(self.facts.counts), width)]
        shapes += [(width + 2,)] if self.facts.has_targets else []
        arrays = self.arrays().values()
        if [a.shape for a in arrays] != shapes or list(inputs) != sorted({*inputs}):
            return "its sums have the wrong shape"
        if any(a.dtype != np.float64 or not np.isfinite(a).all() for a in arrays):
            return "its sums are not finite 64-bit numbers"
        if (self.gram[np.cumsum(np.arange(1, width + 1)) - 1] < 0).any():
            return "its sums of squares are negative"
        return None
