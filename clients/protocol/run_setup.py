"""What the app tells a node about the run, so that the node can build its data and model."""

from typing import Annotated, Literal

from pydantic import Field

from clients.protocol.base_models import Instruction, Section
from clients.protocol.canaries import CanarySettings
from clients.protocol.data_settings import DataOfTask, FinetuneSettings
from clients.protocol.instructions import EVERY_SITE, Profile
from clients.protocol.inventory import Inventory, SampleList
from clients.protocol.people import Sighting
from clients.protocol.problems import CLASSIFICATION
from clients.protocol.schema import Column, Schema

SETUP = "fugas.setup"
"""Config key of a :class:`Setup`."""
HANDSHAKE_REPLY = "fugas.greeting"
"""Properties key of a :class:`HandshakeReply`."""
PARTITION = "fugas.partition"
"""Config key: the client that a simulated node is to play."""
SITE_COUNT = "fugas.site-count"
"""Config key of a `Setup`; properties key of how many sites its data has, or 0 for a pool."""
NAME_ONLY = "fugas.name-only"
"""Config key: answer the handshake with the client's id alone, and open no data."""
SAMPLE_LISTS = "fugas.sample-lists"
"""Config key: as JSON, the files that list samples to forget, each with its request's age."""
PICTURES = "fugas.pictures"
"""Config key that asks for sample images; properties key of the answer, as safetensors bytes."""
TRAINING_ROUND = "fugas.training-round"
"""Config key: the round's number, in the training or in a replay of it."""

TRIAL = "fugas.trial"
"""Config key: try the model on a few real samples, and answer with a `HandshakeReply`."""
RETAINED_FORM = "fugas.retained-form"
"""Config key: answer with a `HandshakeReply` that describes the retained samples alone."""
SHADOW = "fugas.shadow"
"""Config key: a whole shadow training, for a simulation's worker to run."""
FAULT = "fugas.fault"
"""Metrics key: why the task failed, and would fail again."""
DEBUGGABLE = "fugas.debuggable"
"""Node config key: the client runs in its user's own process, so a bug is simply raised."""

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
    secret_keys: bool = Field(default=False, exclude_if=lambda secret: not secret)
    """Whether simulated sites take their keys from the user's own, and not from the seed."""
    residence: SentLayers | None = None
    """Set if frozen layers stay at the sites, and are left out of messages."""
    agrees_anew: bool = Field(default=False, exclude_if=lambda anew: not anew)
    """Whether nothing will train under `agreed`, so that a new label or missing cell may pass."""
    people: tuple[tuple[str, str], ...] | None = Field(default=None, exclude_if=lambda p: p is None)
    """In a federation: each client's `Barred`, as JSON, which is parsed only if it changes."""

    def seen_by(self, client: str) -> "Setup":
        """Return the setup for one client, without other clients' backdoors and people."""
        carries = self.trigger is not None and client in self.trigger.clients
        own = self.trigger and self.trigger.model_copy(update={"clients": (client,)})
        people = self.people and tuple(p for p in self.people if p[0] in (client, EVERY_SITE))
        return self.model_copy(update={"trigger": own if carries else None, "people": people})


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
    id_key: str | None = None
    """If its samples have ids: the public key to which a person's id is to be encrypted."""
    sightings: dict[str, Sighting] = {}
    """The people that the node was asked to look for, by request."""
    holding: Inventory | None = None
    pool: str | None = None
    """For a share of a pool: a digest of all that decides who owns which sample."""
    seal: KeyFingerprint | None = None
    error: str | None = None
