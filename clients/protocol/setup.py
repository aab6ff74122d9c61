"""What the app tells a node about the run, so that the node can build its data and model."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from clients.protocol.instructions import Instruction, Profile

SETUP = "fugas.setup"
"""Config key of a :class:`Setup`."""
GREETING = "fugas.greeting"
"""Properties key of a :class:`Greeting`."""
PARTITION = "fugas.partition"
"""Config key: the client that a simulated node is to play."""
SAMPLE_LISTS = "fugas.sample-lists"
"""Config key: JSON from client id to the file, on that client, that lists samples to forget."""
PICTURES = "fugas.pictures"
"""Config key that asks for sample images; properties key of the answer, as safetensors bytes."""

MOST_CLASSES = 10_000


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [value]


Listed = BeforeValidator(_as_list)
"""Lets a list be written as ``a,b``, or as its only item."""


class Section(BaseModel):
    """A group of settings, with keys in kebab case."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        alias_generator=lambda name: name.rstrip("_").replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _keep_booleans_from_numbers(cls, values: Any) -> Any:
        # Pydantic would take `rounds = true` for 1. As text, only a boolean field accepts it.
        def spelt(value: Any) -> Any:
            if isinstance(value, list):
                return [spelt(item) for item in value]
            return str(value).lower() if isinstance(value, bool) else value

        return {k: spelt(v) for k, v in values.items()} if isinstance(values, dict) else values


class DataSettings(Section):
    name: str = "digits"
    path: str | None = None
    split: Literal["iid", "dirichlet", "overlap", "sites"] = "iid"
    alpha: float = Field(default=0.1, gt=0)
    train_size: int | None = Field(default=None, gt=0)
    test_size: int | None = Field(default=None, gt=0)
    holdout: float = Field(default=0.2, gt=0, lt=1)
    classes: Annotated[tuple[str, ...], Listed] = ()
    label_column: str = "label"
    ignore_columns: Annotated[tuple[str, ...], Listed] = ()
    decimal: Literal["point", "comma"] | None = None
    image_size: int = Field(default=32, ge=1, le=2048)
    grey: bool = False
    mean: Annotated[tuple[float, ...], Listed] = Field(default=(0.5,), min_length=1)
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Listed] = Field(
        default=(0.25,), min_length=1
    )


class Schema(Instruction):
    """The form of the data, on which all sites must agree."""

    classes: tuple[str, ...] = Field(max_length=MOST_CLASSES)
    shape: tuple[int, ...]
    """Of one sample as the model gets it: (channels, height, width) for an image."""
    columns: tuple[str, ...] = ()


class Trigger(Instruction):
    """The backdoor probe: a checker in the lower right corner, and the label that it calls up."""

    clients: tuple[str, ...]
    target: str
    size: int
    share: float


class Setup(Instruction):
    seed: int
    data: DataSettings
    model: str
    device: str
    clients: int | None = None
    """How many clients share a pooled data set. If None, the node's own config says."""
    agreed: Schema | None = None
    trigger: Trigger | None = None


class Greeting(Instruction):
    """A node's answer to the app's handshake. With `error` set, its data cannot be used."""

    profile: Profile | None = None
    form: Schema | None = None
    column_means: tuple[tuple[float, float], ...] = ()
    """Per column of a table, its mean and mean square. Sent until the schema is agreed."""
    listed: tuple[str, ...] = ()
    """Fingerprints of the samples that a sample request names."""
    pool: str | None = None
    """As `Site.pool`."""
    error: str | None = None
