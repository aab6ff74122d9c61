"""Each method's settings. They live apart from the methods so that checking them is quick."""

from typing import Literal

from pydantic import Field

from clients.protocol.setup import Section


class Options(Section):
    """A method's settings. Subclass it with typed fields and their defaults."""


class RetrainOptions(Options):
    rounds: int | None = Field(default=None, ge=1)


class FugasOptions(Options):
    rate: float = Field(default=0.005, gt=0)
    tau: float = Field(default=1.0, gt=0)
    floor: float = Field(default=1.0, ge=0)
    output: Literal["probabilities", "logits"] = "probabilities"
    reference: Literal["original", "round", "label"] = "original"
    positive: Literal["none", "uniform", "augmented"] = "none"
    projection: Literal["cone", "orthogonal", "none"] = "cone"


class FugasPaperOptions(FugasOptions):
    rate: float = Field(default=1e-4, gt=0)
    floor: float = Field(default=0.0, ge=0)
    output: Literal["probabilities", "logits"] = "logits"
    reference: Literal["original", "round", "label"] = "round"


class FedOsdOptions(Options):
    rate: float = Field(default=0.001, gt=0)


class FedEraserOptions(Options):
    interval: int = Field(default=1, ge=1)
    calibration: float = Field(default=0.5, gt=0, le=1)


class PgdOptions(Options):
    rate: float = Field(default=0.01, gt=0)
    epochs: int = Field(default=5, ge=1)
    clip: float = Field(default=5.0, gt=0)
    radius_scale: float = Field(default=0.04, gt=0)
    stop_accuracy: float = Field(default=0.12, ge=0, le=1)
    validation_share: float = Field(default=0.3, gt=0, lt=1)


class FedBuOptions(Options):
    rate: float = Field(default=0.001, gt=0)
    steps: int = Field(default=6, ge=1)
    alpha: float = Field(default=1.0, ge=0)
    beta: float = Field(default=1.0, ge=0)
    gamma: float = Field(default=3.0, ge=0)
    halving_rounds: int = Field(default=10, ge=1)


class GdfaOptions(Options):
    scale: float = Field(default=1.5, gt=0)
    copies: int = Field(default=4, ge=2, multiple_of=2)
    rho: float = Field(default=0.5, ge=0)
    epochs: int = Field(default=1, ge=1)


class AscentOptions(Options):
    rate: float = Field(default=0.0004, gt=0)


class FlipOptions(Options):
    rate: float = Field(default=0.15, gt=0)


METHODS: dict[str, tuple[str, type[Options]]] = {
    "retrain": ("Retrain", RetrainOptions),
    "continue": ("Continue", Options),
    "fugas": ("Fugas", FugasOptions),
    "fugas-auto": ("FugasAuto", Options),
    "fugas-paper": ("FugasPaper", FugasPaperOptions),
    "fedosd": ("FedOsd", FedOsdOptions),
    "federaser": ("FedEraser", FedEraserOptions),
    "pgd": ("Pgd", PgdOptions),
    "fedbu": ("FedBu", FedBuOptions),
    "gdfa": ("Gdfa", GdfaOptions),
    "ascent": ("Ascent", AscentOptions),
    "flip": ("Flip", FlipOptions),
}
"""By name: the strategy's class in this package, and its settings."""
