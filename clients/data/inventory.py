"""What a site tells the server about its data, so that forgotten data cannot return unseen."""

import hashlib
from collections import Counter

import numpy as np

from clients.common.errors import InputError, quoted
from clients.data.samples import Stream, fingerprint
from clients.data.site import Site
from clients.protocol.instructions import Removal, Scope, derive_seed
from clients.protocol.inventory import MOST_ON_ROLL, Inventory, SampleList

BANDS = 64
_MOST_READ_FROM_STREAM = 512


def inventory_of(site: Site, barred: Removal) -> Inventory:
    """Summarise the site's data, and report which of its forgotten samples it cannot find."""
    counts = Counter(site.train.counts()) + Counter(site.test.counts())
    inventory = Inventory(
        counts=counts,
        digest=site.pool or _digest(site),
        sketch=() if site.pool else _sketch(site),
    )
    if site.key is None:
        return inventory
    contents = (content for finder in site.finders for content in finder.contents)
    digests = sorted({site.key.bytes_for(f"roll {content}", 4).hex() for content in contents})
    found = {"key": site.key.name, "roll": " ".join(digests[:MOST_ON_ROLL])}
    missing = site.missing(barred)
    reissued = sum(any(finder.find(mark).places for finder in site.finders) for mark in missing)
    return inventory.model_copy(update=found | {"missing": missing, "reissued": reissued})


def _training_contents(site: Site) -> list[str]:
    streams = isinstance(site.train.source, Stream)
    return site.train[:_MOST_READ_FROM_STREAM].contents() if streams else site.finders[0].contents


def _digest(site: Site) -> str:
    labels = " ".join(site.train.classes[label] for label in site.train.labels).casefold()
    return fingerprint(f"{labels} {_training_contents(site)}".encode(errors="replace"))


def _sketch(site: Site) -> tuple[str, ...]:
    """Compute a MinHash sketch (Broder, 1997), which shows when two sites hold the same data.

    The sketch has no key, so that it is the same at every site. Each band hashes two samples
    together, so the server cannot test for any one sample.
    """
    contents = _training_contents(site)
    if site.holds_out and not isinstance(site.train.source, Stream):
        contents = [*contents, *site.finders[1].contents]
    numbers = np.unique(np.array([int(content, 16) for content in contents], np.uint64))
    if len(numbers) < 2:
        return ()
    orders = (numbers * np.uint64(derive_seed("band", band) | 1) for band in range(BANDS))
    pairs = (np.partition(order, 1)[:2].tobytes() for order in orders)
    return tuple(hashlib.blake2b(pair, digest_size=5).hexdigest() for pair in pairs)


def drawn_names(site: Site, share: float, seed: int, scope: Scope) -> dict[str, int]:
    """Draw the names of a random share of the training samples that no request covers yet."""
    names = site.train[site.divide(site.train, scope).keep].sample_names()
    if not 0 < (count := round(share * len(names))) <= len(names):
        amount = "more than all" if count else "none"
        raise InputError(f"{100 * share:g}% of its {len(names):,} samples is {amount}.")
    order = np.random.default_rng(derive_seed(seed, "request", site.client)).permutation(len(names))
    return {names[place]: 0 for place in order[:count]}


def sample_list_of(site: Site, wanted: dict[str, int], file: str, barred: Removal) -> SampleList:
    """Turn the names in a list of samples into marks, which the server can store but not read.

    `wanted` maps each name to its line in `file`.
    """
    # A test set from a source of its own has its own numbering, and was never trained on.
    finders = site.finders if site.holds_out else site.finders[:1]
    staying: Counter[str] = Counter()
    # Two patients can have the same values. Two equal images are copies of one.
    if site.train.has_ids and len(site.train.shape) == 1:
        for finder in finders:
            pairs = zip(finder.samples.sample_names(), finder.contents, strict=True)
            staying.update(content for name, content in pairs if name not in wanted)
    marks: set[str] = set()
    seen: set[str] = set()
    twins = 0
    for finder in finders:
        matches = ((mark, finder.find(mark)) for mark in barred.samples.get(site.client, ()))
        earlier = {
            place: mark for mark, match in matches if match.certain for place in match.places
        }
        for place, name in enumerate(finder.samples.sample_names()):
            if name in wanted:
                has_duplicate = finder.contents[place] in staying
                marks.add(
                    earlier.get(place) or str(finder.mark(place, by_content=not has_duplicate))
                )
                seen.add(name)
                if has_duplicate:
                    twins += 1
    unknown = [name for name in wanted if name not in seen]
    doubt = ""
    if unknown:
        doubt = (
            f"{file}, line {wanted[unknown[0]]}: this client has no sample {quoted(unknown[0])}. "
            f"Its samples have names like {quoted(site.train[:1].sample_names()[0])}."
        )
    # A name that was forgotten before, and deleted since, keeps the mark that it has.
    by_id = {mark.partition(".")[0]: mark for mark in barred.samples.get(site.client, ())}
    absent = [finders[0].mark_of_name(name) for name in unknown]
    marks |= {by_id[mark.id] for mark in absent if mark.id and mark.id in by_id}
    return SampleList(
        marks=tuple(sorted(marks)),
        absent=tuple(sorted({str(mark) for mark in absent if not (mark.id and mark.id in by_id)})),
        doubt=doubt,
        twins=twins,
        digest=site.key.bytes_for(f"list {sorted(wanted)}", 8).hex() if site.key else "",
    )
