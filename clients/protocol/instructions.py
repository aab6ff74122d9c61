"""The typed messages between a strategy and a client. They travel as JSON in Flower's config."""

import hashlib
import json
import math
from collections.abc import Collection, Iterable
from typing import Any, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveFloat

from clients.protocol.base_models import Instruction
from clients.protocol.recipe import Augmentation, OptimizerSettings

FIT = "fugas.fit"
"""Config key of a :class:`FitOrder`; metrics key of a :class:`FitReport`."""
SCOPE = "fugas.scope"
"""Config key of the :class:`Scope`, which every message carries."""
PROFILE = "fugas.profile"
"""Properties key of a :class:`Profile`."""
MEASURE = "fugas.measure"
"""Config key of a :class:`MeasureOrder`; metrics key of a :class:`Tally`."""
SCORES = "fugas.scores"
"""Metrics key of the per-sample scores, as safetensors bytes."""

MOST_SAMPLES = 100_000_000
"""A client that claims more would drown out all others, and is refused."""
REFERENCE = "reference"
"""The name under which the built-in objectives look for a second model."""
NOT_WHOLE = "canaries speak only for a whole client"
"""The problem of a reading of canaries, at a client that forgets only some samples or classes."""

EVERY_SITE = ""
"""Stands in a client's place for the people who are to be forgotten at all sites."""

Part = Literal["keep", "forget", "all"]


def derive_seed(*coordinates: int | str) -> int:
    """Return a seed that depends only on its coordinates, not on the process or order of work."""
    digest = hashlib.sha256(json.dumps(coordinates).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def batches_per_epoch(samples: int, size: int) -> int:
    """Count the batches of this size in one pass over the samples."""
    # BatchNorm cannot train on one sample, so a lone last one joins the batch before it.
    count = math.ceil(samples / size)
    return count - 1 if count > 1 and samples % size == 1 else count


ByClient = dict[str, tuple[str, ...]]


def _joined(parts: Iterable[ByClient]) -> ByClient:
    joined: dict[str, set[str]] = {}
    for part in parts:
        for client, names in part.items():
            joined.setdefault(client, set()).update(names)
    return {client: tuple(sorted(joined[client])) for client in sorted(joined)}


def _less(own: ByClient, other: ByClient, clients: Collection[str]) -> ByClient:
    left = {c: set(names).difference(other.get(c, ())) for c, names in own.items()}
    return {c: tuple(sorted(names)) for c, names in left.items() if names and c not in clients}


class Removal(Instruction):
    """Data to remove: whole clients, whole classes, and by client, samples and people."""

    clients: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    samples: ByClient = {}
    """The samples' marks."""
    people: ByClient = Field(default={}, exclude_if=lambda people: not people)
    """The names of the people's requests."""

    @classmethod
    def union(cls, removals: Iterable["Removal"]) -> "Removal":
        """Return all data that any of these covers."""
        parts = list(removals)
        return cls(
            clients=tuple(sorted({client for part in parts for client in part.clients})),
            classes=tuple(sorted({name for part in parts for name in part.classes})),
            samples=_joined(part.samples for part in parts),
            people=_joined(part.people for part in parts),
        )

    @property
    def is_partial(self) -> bool:
        """Whether it takes some of a client's data, and leaves the rest."""
        return bool(self.classes or self.samples or self.people)

    @property
    def partly_at(self) -> set[str]:
        """The clients that it names for some of their samples or people."""
        return {*self.samples, *self.people} - {EVERY_SITE}

    def people_at(self, client: str) -> tuple[str, ...]:
        """Return the requests of the people who are to be forgotten at one client."""
        return (*self.people.get(client, ()), *self.people.get(EVERY_SITE, ()))

    def __bool__(self) -> bool:
        return bool(self.clients) or self.is_partial

    def __or__(self, other: "Removal") -> "Removal":
        return Removal.union([self, other])

    def __sub__(self, other: "Removal") -> "Removal":
        return Removal(
            clients=tuple(sorted(set(self.clients) - set(other.clients))),
            classes=tuple(sorted(set(self.classes) - set(other.classes))),
            samples=_less(self.samples, other.samples, other.clients),
            people=_less(self.people, other.people, other.clients),
        )

    def overlaps(self, other: "Removal") -> bool:
        """Whether `other` covers any of this data by the same client, class, sample or person."""
        return self - other != self - Removal()

    def seen_by(self, client: str) -> "Removal":
        """Return only what concerns one client, which need not learn who else is leaving."""
        return Removal(
            clients=(client,) if client in self.clients else (),
            classes=self.classes,
            samples={client: self.samples[client]} if client in self.samples else {},
            people={client: own} if (own := self.people_at(client)) else {},
        )


class Scope(Instruction):
    """What is being forgotten now, and what earlier requests keep out of every round."""

    request: Removal = Removal()
    excluded: Removal = Removal()
    withheld: Removal = Removal()
    """Data of requests that failed. It is not kept, but this request may still unlearn it."""

    @property
    def barred(self) -> Removal:
        """All the data that ordinary training must leave out."""
        return self.request | self.excluded | self.withheld

    def seen_by(self, client: str) -> "Scope":
        """Return only what concerns one client, which need not learn who else is leaving."""
        return Scope(**{name: removal.seen_by(client) for name, removal in self})


class Profile(Instruction):
    """A client's answer to the handshake: its stable id, and its training samples per class."""

    client: str = Field(min_length=1, max_length=200)
    keep: dict[str, NonNegativeInt] = {}
    forget: dict[str, NonNegativeInt] = {}

    def count(self, part: Part) -> int:
        """Count the client's training samples to keep, to forget, or in all."""
        keep, forget = sum(self.keep.values()), sum(self.forget.values())
        return {"keep": keep, "forget": forget, "all": keep + forget}[part]


class Task(OptimizerSettings):
    """One piece of local work: which samples, which loss, and how to step."""

    part: Part = "keep"
    objective: str = "cross-entropy"
    """A built-in objective's name, or ``module:Class``."""
    options: dict[str, Any] = {}
    """Keyword arguments of the objective."""
    augment: tuple[Augmentation, ...] = ()
    steps: int | None = None
    """If set, the number of steps to take, in place of ``epochs``."""
    reveal_poison: bool = False
    """Forget only the poisoned samples and keep the rest. FedBU's source assumes this knowledge."""

    def steps_on(self, samples: int) -> int:
        """Count the optimizer's steps that this task takes on that many samples."""
        if self.steps is not None:
            return self.steps
        return math.ceil(self.epochs * batches_per_epoch(samples, self.batch_size))

    def samples_on(self, samples: int) -> int:
        """Count the samples in those steps."""
        epochs, steps = divmod(
            self.steps_on(samples), max(batches_per_epoch(samples, self.batch_size), 1)
        )
        return epochs * samples + steps * self.batch_size


class FitOrder(Instruction):
    """What a `fit` message asks of a client: a task, and the seed for its random draws."""

    task: Task
    seed: int
    slot: int
    """Echoed in the report, since one client may get several tasks in a round."""
    references: tuple[str, ...] = ()
    """The names of the models whose arrays follow the starting weights."""


class CanaryDose(Instruction):
    """How a client used its canaries in one task."""

    z: FiniteFloat | None
    """The canaries' z in the model that the task started from."""
    repeats: NonNegativeInt
    rows: int = Field(ge=0, le=MOST_SAMPLES)
    """How many samples that added to an epoch. They are in no other count of the client's."""


class FitReport(Instruction):
    """What a client says about a finished task, beside the arrays that it returns."""

    slot: int
    loss: float
    processed: NonNegativeInt
    seconds: float
    trainable: tuple[bool | None, ...]
    """Per array: True for a trainable parameter, False for a frozen one, None for a buffer."""
    device: str = "cpu"
    told_poison: bool = False
    """Whether the task picked out the poisoned samples, which only the audit should know."""
    canaries: CanaryDose | None = Field(default=None, exclude_if=lambda dose: dose is None)


class MeasureOrder(Instruction):
    """What an `evaluate` message asks a client to measure, beyond its accuracy."""

    scores: int = 0
    """Most samples of each kind whose outputs may be sent, for the audit. 0 sends counts only."""
    final: bool = False
    """Whether this is the end of a phase, and not a round on the way."""
    forecast: bool = False
    """Also read the trace of the data that stays, which tells what a request could show."""
    landscape: NonNegativeInt = 0
    """If set, also measure the loss on a grid of this many by this many nearby models."""
    earlier: dict[int, Removal] = {}
    """By the number of an earlier request: data whose trace is to be read once more."""
    continuations: NonNegativeInt = Field(default=0, exclude_if=lambda count: not count)
    """How many texts to forget a language model is to continue. Only a simulated client does."""


class Trace(Instruction):
    """A reading of the tracer, or of canaries. Both sums add across clients."""

    score: FiniteFloat = 0
    """Σ ⟨h, ξ⟩."""
    variance: FiniteFloat = Field(default=0, ge=0)
    """Σ ‖h‖²: the score's variance in a model that never saw the noise."""
    samples: NonNegativeInt = 0
    basis: str = ""
    """A keyed digest of the samples. Two readings compare only if it is the same."""
    problem: str | None = None
    """If set, there is no reading, and this is why."""


class Tally(Instruction):
    """Counts on a client's held-out data. They add across clients."""

    keep: dict[str, tuple[int, int]] = {}
    """Per class that stays: (correct, total)."""
    forget: dict[str, tuple[int, int]] = {}
    """The same, for held-out data that the request covers."""
    stamped: int = 0
    """Held-out samples that got the backdoor's trigger. The next four fields count among them."""
    stamped_as_target: int = 0
    stamped_correct: int = 0
    plain_as_target: int = 0
    """Plain samples are the same samples without the trigger."""
    plain_correct: int = 0
    unlike: bool = False
    """True if training samples cannot be read with the held-out samples' transforms."""
    trace: Trace | None = None
    """The tracer's reading of the data to forget."""
    kept_trace: Trace | None = None
    """The tracer's reading of the retained data, if a forecast was asked for."""
    earlier_traces: dict[int, Trace] = {}
    canaries: Trace | None = Field(default=None, exclude_if=lambda trace: trace is None)
    """The reading of its canaries, if the request covers any of the client's data."""
    kept_canaries: Trace | None = Field(default=None, exclude_if=lambda trace: trace is None)
    """The same at the end of a phase, if the client stays."""
    earlier_canaries: dict[int, Trace] = Field(default={}, exclude_if=lambda traces: not traces)
    means: dict[str, tuple[FiniteFloat, PositiveFloat]] = Field(
        default={}, exclude_if=lambda means: not means
    )
    """Without classes: figures such as the loss on retained held-out data, each with its weight."""
    quantised_canaries: Trace | None = Field(default=None, exclude_if=lambda trace: trace is None)
    """`canaries` again, with a language model's weights rounded to 4 bits."""
    continuations: tuple[tuple[str, str, str], ...] = Field(default=(), exclude_if=lambda c: not c)
    """For some texts to forget: their start, how they go on, and how the model goes on."""
    own: dict[str, tuple[FiniteFloat, PositiveFloat]] = {}
    """The user's own metrics, each with its weight."""
    own_problems: tuple[str, ...] = ()
    landscape: dict[str, list[float]] = {}
    """For "keep" and "forget", the mean training loss at each point of the grid."""
    seconds: float = 0.0
