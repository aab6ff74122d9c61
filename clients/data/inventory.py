"""What a site tells the server about its data, so that forgotten data cannot return unseen."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from clients.common.errors import InputError, quoted_data, quoted_list
from clients.data.sample_lists import (
    Lines,
    Naming,
    Selection,
    cells_of,
    first_cells,
    no_header_error,
    select,
    separator_in,
    spelling_key,
    without_fraction,
    without_version,
)
from clients.data.sample_marks import MarkFinder
from clients.data.samples import Stream, fingerprint
from clients.data.site import Site
from clients.data.tables.formats import shard_files
from clients.data.tables.origin import TableOrigin
from clients.protocol.instructions import Removal, Scope, derive_seed
from clients.protocol.inventory import MOST_ON_ROLL, Inventory, SampleList
from clients.protocol.problems import NO_CLASS

BANDS = 64
_MOST_IDS = 64
_MOST_READ_FROM_STREAM = 512


def inventory_of(site: Site, barred: Removal) -> Inventory:
    """Summarise the site's data, and report which of its forgotten samples it cannot find."""
    counts = Counter(site.train.counts()) + Counter(site.test.counts())
    inventory = Inventory(
        counts=counts,
        digest=site.pool or _digest(site),
        places=_places(site),
        ids=_some_ids(site),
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


def _about_names(site: Site, quote_ids: bool) -> Iterator[str]:
    if not site.train.has_ids:
        yield (
            "Samples are named by their place, which shifts when one is deleted. With a column "
            "named id, or data.id-column, a request can name them for good."
        )
        return
    names = Counter(site.train.sample_names())
    names.update(site.test.sample_names() if site.holds_out else ())
    if blank := len(site.people.unnamed) if site.people else names.pop("", 0):
        yield (
            f"{blank:,} samples have no usable id, and could be anyone's. So they are left out "
            "once a person has asked to be forgotten. If an id stands only in a person's first "
            "row, fill it down."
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


def _training_contents(site: Site) -> list[str]:
    streams = isinstance(site.train.source, Stream)
    return site.train[:_MOST_READ_FROM_STREAM].contents() if streams else site.finders[0].contents


def _digest(site: Site) -> str:
    labels = " ".join(site.train.classes[label] for label in site.train.labels).casefold()
    if site.train.targets is not None:
        labels = fingerprint(site.train.targets.tobytes())
    return fingerprint(f"{labels} {_training_contents(site)}".encode(errors="replace"))


def _some_ids(site: Site) -> str:
    key = site.people.key if site.people else site.key
    if not (key and site.table and site.train.has_ids):
        return ""
    ids = map(spelling_key, map(without_fraction, set(site.train.sample_names())))
    digests = sorted({key.bytes_for(f"some {name}", 3).hex() for name in ids})
    return " ".join([key.name, *digests[:_MOST_IDS]])


def _places(site: Site) -> str:
    if site.pool:
        return site.pool[:8]
    if isinstance(site.table, TableOrigin):
        return _file_digest(site.table.path, site.table.state)
    order = site.train.rows.tobytes() + site.test.rows.tobytes()
    return fingerprint(_digest(site).encode() + order)[:8]


@lru_cache(maxsize=4)
def _file_digest(path: Path, state: tuple[int, ...]) -> str:
    """Many simulated clients may share one file. Its `state` serves only as the cache's key."""
    digests = []
    for shard in shard_files(path):
        with shard.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return fingerprint(b"".join(digests))[:8]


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


def drawn_share(site: Site, share: float, seed: int, scope: Scope) -> Selection:
    """Draw a random share of the training samples that no request covers yet."""
    names = site.retained(scope.barred)[0].sample_names()
    if not 0 < (count := round(share * len(names))) <= len(names):
        amount = "more than all" if count else "none"
        raise InputError(f"{100 * share:g}% of its {len(names):,} samples is {amount}.")
    order = np.random.default_rng(derive_seed(seed, "request", site.client)).permutation(len(names))
    drawn = {names[place] for place in order[:count]}
    rows = {row for row, name in _names_by_row(site).items() if name in drawn}
    return Selection(rows, "a random draw", lines=tuple(drawn))


def _named_finders(site: Site) -> tuple[MarkFinder, ...]:
    # A test set from a source of its own has its own numbering, and was never trained on.
    return site.finders if site.holds_out else site.finders[:1]


def _names_by_row(site: Site) -> dict[int, str]:
    parts = [finder.samples for finder in _named_finders(site)]
    return {
        row: name
        for part in parts
        for row, name in zip(part.rows.tolist(), part.sample_names(), strict=True)
    }


def listed_samples(site: Site, lines: Lines, file: str, id_column: str | None = None) -> Selection:
    """Find the samples that the lines of the list in `file` mean, or refuse a list in doubt."""
    names, places = _names_by_row(site), _places(site)
    listed, is_stated = without_version(lines, places, file)
    if site.table is not None:
        from clients.data.table_lists import listed_rows  # Late, since it imports Arrow.

        found = listed_rows(site.table, names, listed, file, id_column)
    elif site.train.has_ids:
        example = quoted_data(site.train[:1].sample_names()[0], "CLASS/FILE")
        naming = Naming(f"paths like {example}", names)
        found = select(first_cells(listed, naming, file), naming, file)
    else:
        (header, _), *below = listed.items()
        if not below or cells_of(header, separator_in(header))[0].casefold() != "index":
            raise no_header_error(file, "index")
        naming = Naming("index", names, are_places=True)
        found = replace(
            select(first_cells(dict(below), naming, file), naming, file), places_header="index"
        )
    header = f"{found.places_header}@{places}" if found.places_header and not is_stated else ""
    return replace(found, lines=tuple(lines), places_header=header)


def people_in_doubt(site: Site, ids: Collection[str], id_column: str | None) -> dict[str, str]:
    """Unless the run names its id column, find the ids that another column gives to other rows."""
    if id_column or site.table is None or not ids:
        return {}
    from clients.data.table_lists import ListedTable  # Late, since it imports Arrow.

    return ListedTable(site.table, _names_by_row(site), "").rivals(ids)


def rows_covered(site: Site, marks: Iterable[str]) -> list[int]:
    """Return the source rows that these marks keep out of training and of the held-out data."""
    finders = _named_finders(site)
    return sorted({int(row) for m in marks for f in finders for row in f.rows_of(m)})


def _marks_of(site: Site, rows: set[int], barred: Removal) -> tuple[set[str], int]:
    """Return the marks of these source rows, and how many have the values of a row that stays."""
    finders = _named_finders(site)
    staying: set[str] = set()
    # Two patients can have the same values. Two equal images are copies of one.
    if site.train.has_ids and len(site.train.shape) == 1:
        for finder in finders:
            pairs = zip(finder.samples.rows.tolist(), finder.contents, strict=True)
            staying.update(content for row, content in pairs if row not in rows)
    marks: set[str] = set()
    twins = 0
    for finder in finders:
        matches = ((mark, finder.find(mark)) for mark in barred.samples.get(site.client, ()))
        earlier = {
            place: mark for mark, match in matches if match.certain for place in match.places
        }
        for place in np.flatnonzero(np.isin(finder.samples.rows, list(rows))).tolist():
            # A row with no id can be found again only by its content.
            stays_apart = finder.contents[place] in staying and bool(finder.name_at(place))
            marks.add(earlier.get(place) or str(finder.mark(place, by_content=not stays_apart)))
            if stays_apart:
                twins += 1
    return marks, twins


def sample_list_of(site: Site, found: Selection, file: str, barred: Removal) -> SampleList:
    """Turn the samples that a list means into marks, which the server can store but not read."""
    marks, twins = _marks_of(site, found.rows, barred)
    cautions = list(found.cautions)
    # Marks of earlier requests are left aside, since their rows have gone already.
    new = marks - set(barred.samples.get(site.client, ()))
    if further := len(set(rows_covered(site, new)) - found.rows):
        cautions.append(
            f"{further:,} samples that are not listed go too, since they have the id or all the "
            "values of a listed one."
        )
    doubt = ""
    if found.unknown:
        name, line = next(iter(found.unknown.items()))
        shown = quoted_data(name, "of that name")
        doubt = (
            f"{file}, line {line}: this client has no sample {shown}. Its samples are "
            f"named by {found.named_by}."
        )
    # A value of another column must never be taken for a row's own id.
    prefix = "" if found.by_own_names else f"{found.named_by}: "
    absent = [site.finders[0].mark_of_name(prefix + name) for name in found.unknown]
    # A name that was forgotten before, and deleted since, keeps the mark that it has.
    by_id = {mark.partition(".")[0]: mark for mark in barred.samples.get(site.client, ())}
    marks |= {by_id[mark.id] for mark in absent if mark.id and mark.id in by_id}
    return SampleList(
        marks=tuple(sorted(marks)),
        absent=tuple(sorted({str(mark) for mark in absent if not (mark.id and mark.id in by_id)})),
        doubt=doubt,
        twins=twins,
        digest=site.key.bytes_for(f"list {sorted(found.lines)}", 8).hex() if site.key else "",
        named_by=found.named_by,
        unstated_places=found.places_header,
        count=len(found.rows),
        cautions=tuple(cautions),
    )
