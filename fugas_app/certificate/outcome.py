"""A certificate's first sentence, and its account of what was asked, done and produced.

No sentence of a receipt is copied, since those name other clients and the server's paths.
"""

from collections.abc import Iterable, Iterator

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import EVERY_SITE
from clients.protocol.inventory import share_in
from fugas_app.certificate.case import NOTHING_FOUND, Case, Statement, written_out
from fugas_app.store.inbox import InboxRequest, Person
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest_entries import PROVEN, LedgerRequest
from strategies import CONTINUE, EXACT, METHODS, RETRAININGS

_HEADLINES = {
    "retrained": "The data has been removed from the model, which was trained again without it.",
    "exact": "The data has been removed from the model, which was calculated again without it.",
    "forgotten": (
        "The data has been removed from the model as far as tests can tell: they found signs of it "
        "before, and found none afterwards."
    ),
    NOTHING_FOUND: (
        "No record was found under the id that the operator gave, so this page cannot say that any "
        "was removed."
    ),
    "seen-again": (
        "The removal is in doubt: the tests were passed at first, but a later test found signs of "
        "this data, or of data that overlaps with it."
    ),
    "inconclusive": (
        "The result is inconclusive: {deed}, but it could not be shown that nothing of the data is "
        "left."
    ),
    "backdoor-removed": (
        "The result is inconclusive: {deed}, and a planted test pattern no longer works, but that "
        "does not show that the data itself is gone."
    ),
    "class-removed": (
        "The result is inconclusive: {deed}, and it no longer names the kinds of record that only "
        "this data had, but that does not show that the data itself is gone."
    ),
    "masked": (
        "The removal was not confirmed: {deed}, but a test could still tell this data from data "
        "that the model never saw."
    ),
    "not-forgotten": (
        "The removal was not confirmed: {deed}, but the main test still found signs of the data."
    ),
    "failed": (
        "This attempt failed: the changed model worked too badly to be used, so the attempt "
        "removed nothing from the model in use."
    ),
    "unfinished": "The work was not completed, and has removed nothing from the model in use.",
    "covered": (
        "The result is inconclusive: separate work took in all of this data, but this page has no "
        "test of what that achieved."
    ),
}
_GAPS = {"copies-found", "unmatched", "partly-measured", "vouched", "earlier-part", "repartitioned"}
_GAPS |= {"starting-point", "outlived", "look-alikes", "unchecked"}
"""Reservations by which some of the very records may still be in the model."""


def headline(case: Case, reservations: Iterable[Statement]) -> str:
    """Give the sentence that says how the request ended."""
    deed = "the model was changed to remove the data"
    if case.attempt and case.attempt.method.name == EXACT:
        deed = "the model was calculated again without the data"
    elif case.attempt and case.attempt.started_over:
        deed = "the model was built again without the data"
    text = _HEADLINES[case.outcome].format(deed=deed)
    if case.outcome in PROVEN and _GAPS & {code for code, _ in reservations}:
        return f"{text[:-1]}, but this may not hold for every record, as explained below."
    return text


def _subject(case: Case) -> str:
    removal = case.removal
    if not case.asked.target:  # A rebuild covers everyone's requests, and must name none of them.
        return "all data that earlier requests had named"
    if person := case.person:
        where = (
            "every site"
            if EVERY_SITE in (removal.people or [person.site])
            else f"the site {quoted(person.site)}"
        )
        return f"all records of one person at {where}"
    parts = []
    if removal.clients:
        sites = "site" if len(removal.clients) == 1 else "sites"
        parts.append(f"all records of the {sites} {quoted_list(removal.clients)}")
    if removal.classes:
        parts.append(f"all records labelled {quoted_list(removal.classes)}, at every site")
    for client, marks in removal.samples.items():
        records = "record" if len(marks) == 1 else "records"
        if share_in(case.asked.target.sample_lists.get(client, "")):
            parts.append(f"{len(marks):,} {records} drawn at random from the site {quoted(client)}")
        else:
            parts.append(f"{len(marks):,} chosen {records} of the site {quoted(client)}")
    unread = case.asked.unread() if isinstance(case.asked, InboxRequest) else removal.people
    parts += [f"the records on a list at the site {quoted(client)}" for client in unread]
    return ", and ".join(parts)


def asked(case: Case) -> Iterator[Statement]:
    """Say what was asked, and when."""
    yield Statement(
        "asked",
        f"On {written_out(case.made_at)}, the operator recorded a request to remove from the model "
        f"{_subject(case)}.",
    )
    if case.person:
        yield from _on_the_person(case, case.person)
    elif case.asked.target.sample_lists:
        text = "The request bars those records from all further training at their site."
        yield Statement("barred", text)
    else:
        yield Statement("barred", "The request bars that data from all further training.")


def _on_the_person(case: Case, person: Person) -> Iterator[Statement]:
    if rows := person.rows:
        yield Statement("found", f"{rows:,} {'record was' if rows == 1 else 'records were'} found.")
    elif case.outcome == NOTHING_FOUND:
        text = "The id may be wrong, or the records may have been deleted before the request."
        yield Statement("not-found", text)
    elif person.site and person.site not in case.manifest.staying():
        yield Statement("site-left", "That site has left, with all of its records.")
    where = "at every site, also at one that joins later" if person.everywhere else "at that site"
    yield Statement(
        "barred", f"All records under that id, later ones too, are barred from training {where}."
    )


def _way(attempt: LedgerRequest) -> Statement:
    name = attempt.method.name
    if name == EXACT:
        return Statement(
            "solved",
            "The model is calculated from totals that each site supplies. It was calculated again, "
            "from totals that leave this data out.",
        )
    if name in RETRAININGS:
        text = "The model was trained again from the beginning, with this data left out."
        return Statement("retrained", text)
    # The name of a user's own method can be a path.
    method = f"the method {quoted(name)}" if name in METHODS else "a method of the operator's own"
    if attempt.started_over:
        text = f"The model was built again from its starting point by {method}, without this data."
        return Statement("rebuilt", text)
    if name == CONTINUE:
        text = (
            "The existing model was only trained further without this data, which removes little."
        )
        return Statement("trained-on", text)
    return Statement(
        "adjusted",
        f"The existing model was adjusted by {method}, which aims to take out what it learnt from "
        "this data. That is approximate, unlike training a new model.",
    )


def _since(case: Case) -> Iterator[Statement]:
    """Say what other attempts did about the same data, but nothing of whose requests they were."""
    if case.honoured_by is None:
        return
    number = case.attempt.number if case.attempt else 0
    if case.honoured_by.number < number:
        yield Statement(
            "changed-earlier", "Earlier work had changed the model to remove this data."
        )
    later = [r for r in case.manifest.ledger[number:] if r.status == "done"]
    later = [r for r in later if r.number >= case.honoured_by.number]
    rebuilds = [r for r in later if r.started_over]
    again = [r for r in later if r is case.honoured_by or not case.removal - r.removal]
    if not (last := next(reversed(rebuilds or again), None)):
        return
    when = written_out(read_receipt(case.out, last)["finished-at"])
    code, deed = "changed-since", "changed the model to remove this data"
    if rebuilds:
        code, deed = "rebuilt-since", "built the model again without this data"
    yield Statement(code, f"Separate work, finished on {when}, {deed}. It is not assessed here.")


def done(case: Case) -> Iterator[Statement]:
    """Say what was done for the request."""
    attempt, receipt = case.attempt, case.receipt
    if attempt is None:
        yield Statement("no-attempt", "No attempt has been made for this request by itself.")
    elif receipt is None:
        state = "has not finished" if attempt.status == "pending" else "was given up"
        yield Statement(attempt.status, f"An attempt was entered in the record, and {state}.")
    else:
        if attempt is not case.asked and not case.is_person_removed:
            text = "Separate work took in all of this data, and is described here."
            yield Statement("shared-attempt", text)
        if case.adopted:
            yield _way(attempt)
        else:
            yield Statement("rejected", "A changed model was made and tested, and then set aside.")
        yield Statement("finished", f"The work ended on {written_out(receipt['finished-at'])}.")
        if earlier := len(receipt["earlier-attempts"]) if attempt is case.asked else 0:
            text = f"It was attempt number {earlier + 1} at this data."
            yield Statement("earlier-attempts", text)
    yield from _since(case)


def model_hashes(case: Case) -> dict[str, str | None]:
    """Give the SHA-256 of the certified model as stored and as exported, and of its neighbours."""
    receipt, manifest = case.receipt, case.manifest
    after = receipt["model-after"]["sha256"] if receipt and case.adopted else None
    return {
        "sha256": after,
        "export-sha256": receipt["export-sha256"] if receipt and after else None,
        "before-sha256": receipt["model-before"]["sha256"] if receipt else None,
        "current-sha256": manifest.hashes.get(f"{manifest.current}/model.safetensors"),
    }


def resulting_model(case: Case) -> Iterator[Statement]:
    """Say which model came of the request, and whether that is still the one in use."""
    if not (case.receipt and case.adopted):
        yield Statement("no-model", "None. This certificate vouches for no model.")
        return
    if case.manifest.current == case.receipt["model-after"]["folder"]:
        yield Statement("model-current", "The new model is the operator's current one.")
    else:
        yield Statement(
            "model-replaced",
            "The new model was put into use, and has since been replaced by a later one. This page "
            "is about the model that came of this request.",
        )
    if case.verdict in PROVEN and case.asked.target:
        text = "Each later export says in a signed statement whether it honours this request."
        yield Statement("later-models", text)
