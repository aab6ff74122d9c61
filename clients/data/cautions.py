"""Warnings about a site's data, which could be read but perhaps not as its user meant."""

from collections import Counter
from collections.abc import Iterator

from clients.common.errors import quoted_list
from clients.data.site import Site
from clients.protocol.problems import NO_CLASS


def _about_names(site: Site, quote_ids: bool) -> Iterator[str]:
    if not site.train.has_ids:
        yield (
            "Samples are named by their place, which shifts when one is deleted. With a column "
            "named id, or data.id-column, a request can name them for good."
        )
        return
    names = Counter(site.train.sample_names())
    names.update(site.test.sample_names() if site.holds_out else ())
    if blank := names.pop("", 0):
        yield (
            f"{blank:,} samples have no id, so a request by id is refused: they could be anyone's. "
            "If an id stands only in a person's first row, fill it down before training."
        )
    if shared := [name for name, count in names.items() if count > 1]:
        examples = f" They are {quoted_list(shared, 5)}." if quote_ids else ""
        yield f"{len(shared):,} ids each have several samples, which go together.{examples}"


def cautions_of(site: Site, quote_ids: bool = False) -> list[str]:
    """Return what both `fugas inspect` and a training warn of.

    Without `quote_ids`, the warnings hold none of the data, so the server may have them.
    """
    found = list(site.cautions)
    if site.table is not None:
        found += _about_names(site, quote_ids)
    untested = site.train.counts().keys() - site.test.counts().keys()
    if untested and site.train.classes == (NO_CLASS,):
        found.append("No sample is held out, so the model cannot be measured here.")
    elif untested and not site.pool:  # A pool's other shares measure the class.
        found.append(
            f"No sample of class {quoted_list(untested)} is held out, so it cannot be measured "
            "here."
        )
    return found
