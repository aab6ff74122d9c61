"""Every setting, with its type, range and default. Its docstring goes into docs/settings.md."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from clients.common.references import PRETRAINED
from clients.protocol.base_models import Listed, Section
from clients.protocol.canaries import CanarySettings
from clients.protocol.data_settings import DataOfTask, DataSettings, FinetuneSettings
from clients.protocol.exact import ExactSettings
from clients.protocol.problems import CLASSIFICATION, TaskName
from clients.protocol.recipe import OptimizerSettings, Recipe, RoundSchedule, ServerSettings
from clients.protocol.run_setup import Setup, TracerSettings, TriggerPattern
from strategies import DEFAULT_COMPARISON, EXACT

DEFAULT_CLIENTS = 10
FEWEST_SHADOWS = 8


class TrainSettings(OptimizerSettings, ServerSettings, RoundSchedule, Section):
    """The `train.*` keys: how long the federation trains, and with which optimizer."""

    model_config = Section.model_config

    mode: Literal["rounds", "exact"] = "rounds"
    """`exact` solves for a linear head, and no other `train.*` key applies."""
    rounds: NonNegativeInt = 20
    """The total: raise it to train a stored federation further."""
    measure_every: NonNegativeInt = 5
    """Rounds between evaluations, here and in other sections. 0 measures only at the end."""
    # A method's task may have any of these three, such as a negative rate. Training may not.
    rate: PositiveFloat = OptimizerSettings().rate
    epochs: PositiveFloat = OptimizerSettings().epochs
    batch_size: PositiveInt = OptimizerSettings().batch_size


class UnlearnSettings(Section):
    """The `unlearn.*` keys: the rounds in which a method removes the data."""

    rounds: int = Field(default=10, ge=1)
    measure_every: NonNegativeInt = 1


class RecoverSettings(Section):
    """The `recover.*` keys: the rounds on the retained data that follow unlearning."""

    rounds: NonNegativeInt | Literal["auto"] = 10
    """A federation's default is `auto`, which fits it to the method and the training."""
    measure_every: NonNegativeInt = 2


class ReturnSettings(Section):
    """The `return.*` keys: rounds in which the forgotten clients take part again."""

    rounds: NonNegativeInt = 0
    measure_every: NonNegativeInt = 2


class BackdoorSettings(Section):
    """The `backdoor.*` keys: the trigger that the forgetting clients plant as a probe."""

    plant: bool | None = None
    """By default, on in a comparison of images or text with no tracer and no canaries."""
    pattern: TriggerPattern = "checkerboard"
    size: int = Field(default=3, ge=1)
    """The pattern's side in pixels, or the number of trigger words."""
    repeats: int = Field(default=1, ge=1, le=100)
    """How many times over the attacker holds each sample."""
    share: float = Field(default=0.8, gt=0, le=1)
    """The share of its samples that get the trigger."""
    target: str | None = None
    """Their label. By default, the attacker's rarest class."""
    shift: NonNegativeInt = 0
    """If set, their label is this many classes further on."""
    start: PositiveInt = 1
    """The first round of the attack."""
    boost: PositiveFloat = 1
    """The factor by which the attacker multiplies its update."""


class AuditSettings(Section):
    """The `audit.*` keys: what is measured, and how much accuracy a method may lose."""

    second_retrain: bool = True
    """Train a second Retrain, for the noise floor and as RMIA's reference model."""
    relapse_rounds: NonNegativeInt = 3
    samples: int = Field(default=2000, ge=0)
    """The most samples whose outputs leave a client."""
    shadows: int = Field(default=0, ge=0, le=1024)
    """Further trainings for U-LiRA, in a comparison: 0, or an even number from 8."""
    metrics: Annotated[tuple[str, ...], Listed] = ()
    landscape: int = Field(default=0, ge=0, le=51)
    """The side of the loss landscape's grid. 0 is off."""
    max_accuracy_drop: float = Field(default=0.05, ge=0, le=1)
    """Past it, an approximate method is `damaged`, and a retraining purges nothing."""
    max_loss_rise: float = Field(default=0.2, ge=0)
    """Without classes: the share by which the loss on held-out data may rise."""

    @field_validator("shadows")
    @classmethod
    def _in_pairs(cls, shadows: int) -> int:
        if shadows % 2 or 0 < shadows < FEWEST_SHADOWS:
            raise ValueError(f"give 0, or an even number from {FEWEST_SHADOWS}")
        return shadows


class RecordSettings(Section):
    """The `record.*` keys: whether the sums of the clients' updates are kept, and their room."""

    sums: bool = False
    gigabytes: float = Field(default=10, ge=0)


class FederationSettings(Section):
    """The `federation.*` keys: how the server waits for nodes, and identifies them."""

    quorum: float = Field(default=0.5, gt=0, le=1)
    """The share of a round's retained clients that must answer."""
    timeout: float = Field(default=3600, gt=0)
    """Seconds to wait for a round's replies."""
    retries: NonNegativeInt = 2
    wait: float = Field(default=120, gt=0)
    """Seconds to wait for nodes to connect."""
    bind_ids: bool | None = None
    """Tie each client id to its node's key. By default, on with TLS."""
    rebind: Annotated[tuple[str, ...], Listed] = ()
    """Clients whose node key has been replaced."""


class WandbSettings(Section):
    """The `wandb.*` keys: whether and where runs are logged to Weights & Biases."""

    mode: Literal["off", "offline", "online"] = "off"
    project: str = "fugas"
    entity: str | None = None
    group: str | None = None


class Settings(Section):
    """All settings of a run. Each built-in method adds a section of its options, under its name."""

    model_config = ConfigDict(extra="allow")

    preset: str | None = None
    out: str | None = None
    """The run's folder. By default `runs/PRESET`, with `-train` added for `fugas train`."""
    methods: Annotated[tuple[str, ...], Listed] = Field(default=DEFAULT_COMPARISON, min_length=1)
    """The methods to compare, or `all`."""
    seeds: Annotated[tuple[NonNegativeInt, ...], Listed] = Field(default=(0,), min_length=1)
    clients: int | None = Field(default=None, ge=1, le=100_000)
    """How many clients share one data set (10), or how many nodes a new run waits for."""
    forget: Annotated[tuple[str, ...], Listed] = ("0",)
    """The clients that a comparison forgets, or `random`, or `each`."""
    forget_classes: Annotated[tuple[str, ...], Listed] = ()
    forget_samples: Annotated[tuple[str, ...], Listed] = ()
    then: Annotated[tuple[str, ...], Listed] = ()
    names: Annotated[tuple[str, ...], Listed] = ()
    """Display names, each as `LABEL as NAME`."""
    beside_paper: bool = False
    """Show the FUGAS paper's figures beside the run's own."""
    task: TaskName = CLASSIFICATION
    """Or `regression`, `language`, or your own `module:Class`."""
    model: str = "auto"
    """`auto` is `cnn-small` for images, and else `mlp`."""
    weights: str | None = None
    """A safetensors file to start from."""
    public_weights: bool = False
    """Your word that the first weights never saw the clients' data."""
    send_frozen: bool = False
    """Send frozen weights too, which each site otherwise builds itself."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: int | None = Field(default=None, ge=1)
    """Ray workers. By default one per core, but at most 32, and 8 per GPU."""
    gpus: int | None = Field(default=None, ge=0)
    """How many GPUs a simulation shares out. By default, this machine's."""
    data: DataOfTask = DataSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    train: TrainSettings = TrainSettings()
    exact: ExactSettings = ExactSettings()
    unlearn: UnlearnSettings = UnlearnSettings()
    recover: RecoverSettings = RecoverSettings()
    return_: ReturnSettings = ReturnSettings()
    backdoor: BackdoorSettings = BackdoorSettings()
    tracer: TracerSettings = TracerSettings()
    canaries: CanarySettings = CanarySettings()
    audit: AuditSettings = AuditSettings()
    record: RecordSettings = RecordSettings()
    federation: FederationSettings = FederationSettings()
    wandb: WandbSettings = WandbSettings()

    @property
    def starts_clean(self) -> bool:
        """Whether the starting weights are known, or said, never to have seen the clients' data."""
        return self.public_weights or not self.weights

    @property
    def has_own_data(self) -> bool:
        """Whether the data is the user's, and no public set that is known by its name."""
        return bool(self.data.path) or ":" in self.data.name

    @property
    def leaves_traces(self) -> bool:
        """Whether sites plant the tracer or canaries, by which a request can be proved."""
        return bool(self.tracer.strength or self.canaries.count)

    @property
    def is_exact(self) -> bool:
        """Whether the model is a head that is solved from the sites' sums, and not trained."""
        return self.train.mode == EXACT

    @property
    def is_pretrained(self) -> bool:
        """Whether the model is one of Hugging Face's or of timm's."""
        return self.model.startswith(PRETRAINED)

    def recipe(self) -> Recipe:
        """Collect the settings of local training into the recipe that clients follow."""
        values = {name: value for name, value in self.train if name in Recipe.model_fields}
        augment = tuple(sorted(set(self.data.augment)))
        return Recipe(**values, augment=augment, horizon=1).lasting(self.train.rounds)

    def setup(self, seed: int, clients: int | None) -> Setup:
        """Build what nodes are told at first, before the data's schema is agreed."""
        return Setup(
            seed=seed,
            task=self.task,
            data=self.data,
            model=self.model,
            device=self.device,
            clients=clients,
            tracer=self.tracer,
            canaries=self.canaries,
            metrics=self.audit.metrics,
            finetune=self.finetune,
        )

    def flat(self) -> dict[str, Any]:
        """Return every setting by its dotted key, such as "train.rounds"."""
        return dict(flatten(self.model_dump(mode="json")))


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables, each with its dotted key."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
