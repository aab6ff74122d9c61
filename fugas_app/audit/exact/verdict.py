"""The verdict on an exact head. Nothing is measured: `exact` holds unless a record casts doubt."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import Removal
from clients.protocol.inventory import Inventory
from fugas_app.settings.keys import Settings
from fugas_app.store.site_sums import SiteEntry
from strategies import EXACT

Sites = Mapping[str, SiteEntry]


def holders(sites: Sites, removal: Removal) -> set[str]:
    """Return the sites that stay, and whose stored sums may depend on some of this data."""
    classes = set(removal.classes)
    by_class = {client for client, site in sites.items() if classes & {*site.facts.classes_read}}
    return (by_class | removal.samples.keys()) - set(removal.clients)


def small_sites(sites: Sites) -> list[str]:
    """List the sites with no more samples than features, whose sums all but show each sample."""
    return [client for client, site in sites.items() if 0 < site.facts.samples <= site.facts.width]


def _is_local(model: str) -> bool:
    return Path(model.partition(":")[2]).is_absolute()


def doubts(
    settings: Settings,
    sites: Sites,
    sketches: Mapping[str, Collection[str]],
    unchecked: Collection[str],
) -> Iterator[str]:
    """Yield each reason why the head of `sites` may still depend on a request's data.

    `sketches` are of the sites that the request names, as a whole or by samples. At the `unchecked`
    sites, the data could not all be found.
    """
    if _is_local(settings.model) and not settings.public_weights:
        yield (
            "The pretrained model is from a folder, and may have learnt this data. If it never saw "
            "it, give the same command with --set public-weights=true."
        )
    for client, sketch in sorted(sketches.items()):
        own = Inventory(sketch=tuple(sketch))
        if alike := [c for c, site in sites.items() if c != client and own.resembles(site.sketch)]:
            yield (
                f"Client {quoted_list(alike)} holds some of the same samples as client "
                f"{quoted(client)}, and they stay in its sums."
            )
    if unchecked:
        yield (
            f"Client {quoted_list(unchecked)} could not find all data that was to be forgotten. "
            "That its sums hold none, under other names or values, rests on the operator's word."
        )
    for client, site in sorted(sites.items()):
        if site.facts.doubt:
            yield (
                f"Forgotten data may have shaped the sums of client {quoted(client)}: "
                f"{site.facts.doubt}."
            )


def verdict(doubted: Collection[str]) -> dict[str, str]:
    """Return the `verdict` and `reason` of a row of results."""
    if doubted:
        return {"verdict": "inconclusive", "reason": " ".join(doubted)}
    reason = (
        "The head was solved anew from the retained sums alone, so it has the same bits as if this "
        "data had never been there."
    )
    return {"verdict": EXACT, "reason": reason}
