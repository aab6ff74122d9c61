"""The entries of a manifest: clients, seeds, trainings and requests."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from clients.protocol.base_models import Section
from clients.protocol.instructions import Profile, Removal, Tally
from clients.protocol.inventory import Inventory
from clients.protocol.recipe import Recipe
from clients.protocol.run_setup import KeyFingerprint, Trigger
from clients.protocol.schema import Schema
from fugas_app.settings.job import RequestSpec
from fugas_app.settings.methods import Method
from fugas_app.store.files import digest_of
from strategies import EXACT

RETRAINED, FORGOTTEN, INCONCLUSIVE, DAMAGED = "retrained", "forgotten", "inconclusive", "damaged"
BACKDOOR_REMOVED, CLASS_REMOVED = "backdoor-removed", "class-removed"
"""The best verdicts if the only evidence is that the model no longer gives certain answers."""
CERTAIN = (RETRAINED, EXACT)
"""The verdicts that follow from how the model was made, and need no test."""
PROVEN = (*CERTAIN, FORGOTTEN)
UNDECIDED = (INCONCLUSIVE, BACKDOOR_REMOVED, CLASS_REMOVED)
"""The verdicts that say of the data neither that it is gone nor that it is there."""
STILL_SEEN = ("masked", "not-forgotten")
"""The verdicts that say that the data, or a trace of removing it, is in the model."""


def now() -> str:
    """Return the present time in UTC, in the form in which manifests and receipts store it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class Entry(BaseModel):
    """A stored record that, unlike a section of the settings, can be changed in place."""

    model_config = Section.model_config | ConfigDict(frozen=False)


class ClientRecord(Entry):
    """What a federation remembers about one client between commands."""

    classes: dict[str, int] = {}
    """Its training samples per class, when last seen."""
    former_classes: list[str] = []
    """Classes that it once had, and has deleted. The model learnt them from it all the same."""
    node_key: str | None = None
    """The SHA-256 of the public key that its id is bound to."""
    pool: str | None = None
    """If it is a share of a pooled data set, that pool's digest."""
    seal: KeyFingerprint | None = None
    """The fingerprint of the tracer key that it first trained with."""
    sum_carries: bool = False
    """Whether its recorded sum still holds what forgotten samples or classes added."""
    holding: Inventory | None = None
    """The inventory of its data that it reported when last seen."""
    places: str = ""
    """The version of its data that the run first saw, to which a list of places refers."""
    id_key: str | None = None
    """The public key to which the ids of its people are encrypted."""
    absent: list[str] = []
    """The marks of forgotten samples that are accepted as deleted."""
    lost: int = 0
    """How many samples it has deleted that no request has named."""
    vouched: bool = False
    """Whether only the operator's word says that it holds no forgotten data."""
    trace: float | None = None
    """The tracer's z on its data, at the end of the last training."""
    canary_z: float | None = None
    """The z of its canaries in the current model."""


class SeedRecord(Entry):
    """One request of one seed of a comparison."""

    seed: int
    profiles: list[Profile]
    trigger: Trigger | None = None
    request: int = 0
    """Its number among a seed's several requests. 0 if there is only one."""
    target: RequestSpec | None = None
    listed: str | None = None
    """A digest of the samples that the request names."""
    digests: dict[str, str] = {}
    """For each client, a digest of its training data."""

    def same_data_as(self, other: "SeedRecord") -> bool:
        """Tell whether both had the same data: by digest, or by size if one stored no digests."""
        sizes = [{p.client: p.count("all") for p in r.profiles} for r in (self, other)]
        if self.digests and other.digests:
            return self.digests == other.digests
        return sizes[0] == sizes[1]


class TrainingRecord(Entry):
    """One stretch of training, made by one `fugas train` and any that resumed it."""

    folder: str
    rounds_before: int
    done: bool = False
    recipes: dict[int, Recipe] = {}
    """Its recipes, by the first round that used each. It can be resumed with other settings."""
    assumed: bool = False
    """Whether format 1 left no record of its recipe, so that a later training's stands in."""
    goes_on: bool = Field(default=False, exclude_if=lambda value: not value)
    """In a user's own app: whether its strategy counted on from the earlier trainings' rounds."""


class AppRecord(Entry):
    """What a federation remembers about the user's own Flower app that trains it."""

    strategy: str
    """The name of its strategy's class."""
    state: list[str] = []
    """The strategy's attributes that training has changed."""
    trained_without_hook: list[str] = []
    """The sites that added to the model while they had no audit hook, and so perhaps no trace."""
    partitions: list[int] = []
    """Each `num-partitions` with which sites have trained, in the order of first use."""


class RetainedForm(Entry):
    """A manifest's `form` and `scaling`, as a retraining has taken them from the retained data."""

    form: Schema
    scaling: list[tuple[float, float]]
    is_whole: bool = False
    """Whether the classes and the columns' encoding were taken anew too, beside the scale."""
    in_doubt: list[str] = []
    """The clients at which forgotten rows may have shaped the way in which others are read."""


class Utility(Entry):
    """How the last training's model did on held-out data. Retrainings must get back to it."""

    tallies: dict[str, Tally]
    samples: int
    """How many samples it was trained on."""


class LedgerRequest(Entry):
    """One attempt to honour a request: what it covers, its method, and how it ended."""

    number: int
    folder: str
    target: RequestSpec
    removal: Removal
    method: Method
    schedule: dict[str, Any]
    """The settings that shape this request's rounds."""
    before: str
    """The folder of the model that was current."""
    trainings: int
    """How many trainings came before it."""
    status: Literal["pending", "done", "rejected", "abandoned"] = "pending"
    started_over: bool = False
    requested_at: str
    notice: str | None = None
    """The name of its file in the inbox."""
    reference: str | None = None
    receipt_sha256: str | None = None
    method_reason: str | None = None
    """If the method was chosen for the user, a sentence that says why."""
    scope: Removal | None = None
    """What it unlearned and audited. That leaves out what `removal` names but was gone already."""
    holders: tuple[str, ...] = ()
    """The clients that held any of the data."""
    earlier_attempts: tuple[int, ...] = ()
    """The numbers of the attempts at the same data that this one follows."""
    looks: int = 1
    """How many attempts the audit allows for, since each is a chance to pass by luck."""
    clean: bool = False
    """Whether it trains anew, from weights that never saw the sites' data."""
    without: tuple[str, ...] = ()
    """The retained clients that the operator let it do without."""
    verdict: str | None = None
    proves: Removal = Removal()
    """The data that it showed to be gone. A retraining can do that for other requests too."""
    sees: tuple[int, ...] = ()
    """The numbers of the requests whose data its audit saw, its own included."""
    harmed: bool = False
    """Whether utility fell past the audit's limit."""
    purges: bool = False
    """Whether the old models are to go by themselves, once its model is stored."""
    keeps_old: bool = False
    """Whether the operator asked to keep them."""
    certified: bool = False
    """Whether `certificates/` has got its certificate, in a form that no later work improves."""
    scale: RetainedForm | None = Field(default=None, exclude_if=lambda scale: scale is None)
    """While a retraining runs: the form that becomes the run's if its model is adopted."""

    @property
    def unlearned(self) -> Removal:
        """The data that this attempt worked on. Formats 1 and 2 stored only what it named."""
        return self.removal if self.scope is None else self.scope

    @property
    def removal_digest(self) -> str:
        """A hash of what it removes. This ties a receipt to samples that it does not name."""
        return digest_of(self.removal.model_dump(mode="json"))

    @property
    def is_certain(self) -> bool:
        """Whether what it `proves` follows from how its model was made."""
        return self.clean or self.verdict in CERTAIN or self.method.name == EXACT

    @property
    def closed(self) -> bool:
        """Whether the attempt ran to its end, and so has a receipt."""
        return self.status in ("done", "rejected")

    @property
    def receipt_file(self) -> str:
        """The path of its receipt, relative to the federation's folder."""
        return f"receipts/{self.folder}.json"


class PurgeRecord(Entry):
    """One purge: which requests it covered, and what it deleted."""

    number: int
    last_request: int = 0
    """It covered the honoured requests up to this number."""
    begun_at: str = Field(default_factory=now)
    finished_at: str | None = None
    deleted: dict[str, list[str]] = {}
    """By kind, the paths within the folder, or for class counts the clients' ids."""
    receipt_sha256: str | None = None

    @property
    def closed(self) -> bool:
        """Whether it ran to its end. Until then, some of `deleted` may still be there."""
        return self.receipt_sha256 is not None

    @property
    def receipt_file(self) -> str:
        """The path of its signed receipt, relative to the federation's folder."""
        return f"receipts/purge-{self.number}.json"
