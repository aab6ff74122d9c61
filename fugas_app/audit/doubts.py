"""A certain verdict needs no measurement. It holds unless something on record casts doubt."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from clients.protocol.instructions import Removal
from clients.protocol.inventory import Inventory
from fugas_app.audit.findings import Finding, finding, for_operator
from fugas_app.audit.verdict import Verdict
from fugas_app.settings.keys import Settings
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import INCONCLUSIVE
from strategies import EXACT

Sketches = Mapping[str, Collection[str]]

EXACTLY = Verdict(
    EXACT,
    "The head was solved anew from the retained sums alone, so it has the same bits as if this "
    "data had never been there.",
)


def unless_doubted(certain: Verdict, doubts: Collection[Finding]) -> Verdict:
    """Return the certain verdict, or `inconclusive` with the doubts as its reason."""
    return Verdict(INCONCLUSIVE, " ".join(map(for_operator, doubts))) if doubts else certain


def copies(removal: Removal, sketches: Sketches, left: Collection[str]) -> Iterator[Finding]:
    """Find the clients that stay, and hold much the same data as one that the request names."""
    for client in (*removal.clients, *removal.samples):
        own = Inventory(sketch=tuple(sketches.get(client, ())))
        others = (other for other in sketches if other != client and other not in left)
        if alike := [other for other in others if own.resembles(sketches[other])]:
            yield finding("copies-found", clients=alike, client=client)


def doubts_about(
    manifest: Manifest, removal: Removal, audited: Removal, sketches: Sketches | None = None
) -> Iterator[Finding]:
    """Yield each sign that the sites which stay may still hold some of this data.

    `audited` is the data that has just been looked for. `sketches` describe the sites' data, where
    that is not as they last reported it.
    """
    # Not the inbox: a site whose request came during the attempt has taken part in its rounds.
    left = {client for request in manifest.ledger for client in request.removal.clients}
    reported = {
        c: record.holding.sketch for c, record in manifest.clients.items() if record.holding
    }
    yield from copies(removal, {**reported, **(sketches or {})}, left)
    unfound = [
        c for c, marks in removal.samples.items() if {*marks} & {*manifest.clients[c].absent}
    ]
    concerned = manifest.clients if removal.classes else unfound  # Any may have relabelled.
    if vouched := [c for c in concerned if manifest.clients[c].vouched and c not in left]:
        yield finding("vouched", clients=vouched)
    for seen in manifest.still_seen():
        if seen.clean and removal.overlaps(seen.unlearned - audited):
            yield finding("outlived", request=seen.number)
    if manifest.app and len(counts := manifest.app.partitions) > 1:
        yield finding("repartitioned", first=counts[0], second=counts[1])


def on_the_word(settings: Settings, way: str = "--set public-weights=true") -> Finding:
    """The finding for first weights of which only the operator can say that they are clean."""
    return finding("pretrained") if settings.public_weights else finding("starting-point", way=way)


def is_from_a_folder(settings: Settings) -> bool:
    """Whether the model is a pretrained one from this machine, and not from the hub."""
    return settings.is_pretrained and Path(settings.model.partition(":")[2]).is_absolute()
