"""Every setting, with its type, range and default. docs/settings.md explains them."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from clients.protocol.setup import DataSettings, Listed, Section
from strategies.core import options

DEFAULT_CLIENTS = 10


class TrainSettings(Section):
    rounds: NonNegativeInt = 20
    rate: float = Field(default=0.05, gt=0)
    epochs: float = Field(default=1, gt=0)
    batch_size: int = Field(default=32, ge=1)
    clients_per_round: int | None = Field(default=None, ge=1)
    measure_every: NonNegativeInt = 5


class UnlearnSettings(Section):
    rounds: int = Field(default=10, ge=1)
    measure_every: NonNegativeInt = 1


class RecoverSettings(Section):
    rounds: NonNegativeInt = 10
    measure_every: NonNegativeInt = 2


class ReturnSettings(RecoverSettings):
    rounds: NonNegativeInt = 0


class BackdoorSettings(Section):
    plant: bool | None = None
    size: int = Field(default=3, ge=1)
    share: float = Field(default=0.8, gt=0, le=1)
    target: str | None = None


class AuditSettings(Section):
    second_retrain: bool = True
    relapse_rounds: NonNegativeInt = 3
    samples: int = Field(default=2000, ge=0)
    max_accuracy_drop: float = Field(default=0.05, ge=0, le=1)


class FederationSettings(Section):
    quorum: float = Field(default=0.5, gt=0, le=1)
    timeout: float = Field(default=3600, gt=0)
    retries: NonNegativeInt = 2
    wait: float = Field(default=120, gt=0)
    bind_ids: bool | None = None
    rebind: Annotated[tuple[str, ...], Listed] = ()


class WandbSettings(Section):
    mode: Literal["off", "offline", "online"] = "off"
    project: str = "fugas"
    entity: str | None = None
    group: str | None = None


class Settings(Section):
    preset: str | None = None
    out: str | None = None
    methods: Annotated[tuple[str, ...], Listed] = Field(
        default=("retrain", "continue", "fugas"), min_length=1
    )
    seeds: Annotated[tuple[NonNegativeInt, ...], Listed] = Field(default=(0,), min_length=1)
    clients: int | None = Field(default=None, ge=1, le=100_000)
    forget: Annotated[tuple[str, ...], Listed] = Field(default=("0",), min_length=1)
    model: str = "auto"
    weights: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: int | None = Field(default=None, ge=1)
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    unlearn: UnlearnSettings = UnlearnSettings()
    recover: RecoverSettings = RecoverSettings()
    return_: ReturnSettings = ReturnSettings()
    backdoor: BackdoorSettings = BackdoorSettings()
    audit: AuditSettings = AuditSettings()
    federation: FederationSettings = FederationSettings()
    wandb: WandbSettings = WandbSettings()
    fugas: options.FugasOptions = options.FugasOptions()
    fugas_paper: options.FugasPaperOptions = options.FugasPaperOptions()
    fedosd: options.FedOsdOptions = options.FedOsdOptions()
    federaser: options.FedEraserOptions = options.FedEraserOptions()
    pgd: options.PgdOptions = options.PgdOptions()
    fedbu: options.FedBuOptions = options.FedBuOptions()
    gdfa: options.GdfaOptions = options.GdfaOptions()
    ascent: options.AscentOptions = options.AscentOptions()
    flip: options.FlipOptions = options.FlipOptions()

    def flat(self) -> dict[str, Any]:
        """By dotted key, such as "train.rounds"."""
        return dict(flatten(self.model_dump(mode="json")))


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
